"""Reads and prunes Gradio's config: the description of the components and events that each browser is sent."""

import hashlib
import json
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

Config = dict[str, Any]


def fingerprint(config: Config, sources: Iterable[Path]) -> str:
    """The same after a restart only if a page from before it still fits the server."""
    # An event's targets may come from a set, in any order.
    events = [event | {"targets": sorted(map(str, event["targets"]))} for event in config["dependencies"]]
    described = [config["version"], config["head"], config["layout"], config["components"], events]
    digest = hashlib.sha256(json.dumps(described, default=str).encode())
    for path in sources:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def without_boxes(config: Config, boxes: Collection[int]) -> Config:
    """Leaves out the containers with these ids, all that is in them, and their events."""
    removed: set[int] = set()

    def prune(node: Config, inside: bool = False) -> Config:
        if inside := inside or node["id"] in boxes:
            removed.add(node["id"])
        if "children" not in node:
            return node
        children = [prune(child, inside) for child in node["children"]]
        return node | {"children": [child for child in children if child["id"] not in removed]}

    layout = prune(config["layout"])
    components = [one for one in config["components"] if one["id"] not in removed]
    events = [event for event in config["dependencies"] if removed.isdisjoint(_components_of(event))]
    pages = {name: page | {"layout": prune(page["layout"])} for name, page in config["page"].items()}
    return config | {"layout": layout, "components": components, "dependencies": events, "page": pages}


def _components_of(event: Config) -> list[int]:
    return [*(target for target, _ in event["targets"]), *event["inputs"], *event["outputs"]]
