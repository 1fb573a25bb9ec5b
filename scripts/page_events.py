"""Fires the page's events over HTTP, as a browser would, for tests and benchmarks that need no browser."""

from typing import Any

import httpx2


def fire(client: httpx2.Client, source: str, **values: object) -> httpx2.Response:
    """The first event of a signal or a button. `values` are by signal or element id, and the rest keep their first."""
    config = client.get("/config").json()
    numbers = {_name(one["props"]): one["id"] for one in config["components"]}
    event = next(
        one for one in config["dependencies"] if any(target == numbers[source] for target, _ in one["targets"])
    )
    data = {one["id"]: one["props"].get("value") for one in config["components"]}
    data |= {numbers[name.replace("_", "-")]: value for name, value in values.items()}
    body = {"fn_index": event["id"], "data": [data[number] for number in event["inputs"]], "session_hash": "script"}
    return client.post("/gradio_api/run/predict", json=body)


def _name(properties: dict[str, Any]) -> str:
    script = properties.get("js_on_load") or ""
    return str(script.split("'")[1] if "_register" in script else properties.get("elem_id"))
