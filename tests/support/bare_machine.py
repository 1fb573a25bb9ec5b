"""Runs pytest as if nothing were installed but it, torch, transformers, accelerate and what those require."""

import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement


def with_requirements(names):
    found, waiting = set(), [*names]
    while waiting:
        distribution = metadata.distribution(waiting.pop())
        if distribution.name not in found:
            found.add(distribution.name)
            needs = map(Requirement, distribution.requires or ())
            waiting += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return found


if __name__ == "__main__":
    kept = with_requirements(["pytest", "torch", "transformers", "accelerate"])
    for module, owners in metadata.packages_distributions().items():
        # Some packages install stray folders with names such as `tests`.
        if kept.isdisjoint(owners) and module not in {*sys.stdlib_module_names, "loadstone", "scripts", "tests"}:
            sys.modules.setdefault(module, None)  # an import then fails, and `find_spec` finds nothing
    sys.exit(pytest.main(["--disable-plugin-autoload", *sys.argv[1:]]))
