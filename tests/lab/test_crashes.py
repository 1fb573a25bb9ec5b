"""A job that is killed leaves none of its files."""

import psutil
import pytest

from scripts.harness import role_of
from tests.support.client import wait_until


@pytest.mark.no_torch
def test_neither_a_killed_worker_nor_a_killed_server_leaves_files(start_server):
    server = start_server()
    calibrations = server.home / "data" / "lab" / "calibrations"

    def start(home, role, **job):
        """Returns its worker, held still once the job has a folder."""
        server.http.post("/v1/internal/jobs", json={"model": "endless", **job}).raise_for_status()
        children = psutil.Process(server.process.pid).children
        (worker,) = wait_until(lambda: [one for one in children() if role_of(one) == role], 90)
        worker.suspend()
        assert [*home.iterdir()]
        return worker

    start(server.models, "quantizer", kind="quantize", method="gguf").kill()
    wait_until(lambda: not [*server.models.iterdir()])

    for home, role, job in (
        (server.models, "quantizer", {"kind": "quantize", "method": "gguf"}),
        (calibrations, "lab", {"kind": "calibrate", "text": "Some words to read. " * 999}),
    ):
        wait_until(
            lambda: all(one["state"] != "running" for one in server.http.get("/v1/internal/jobs").json()["data"])
        )
        worker = start(home, role, **job)
        server.kill()
        worker.kill()
        server.start()
        assert [*home.iterdir()] == []
