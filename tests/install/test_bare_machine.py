"""tests/gpu must run on a borrowed machine, where Loadstone's other requirements cannot be installed."""

import subprocess
import sys

import pytest

from scripts.harness import ROOT


@pytest.mark.slow
def test_the_gpu_tests_need_only_pytorch_and_transformers():
    chosen = ["tests/gpu", "-m", "not gpu", "-k", "(placements and not flexgen) or overflows"]
    command = [sys.executable, "-m", "tests.support.bare_machine", *chosen]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout
