"""Loadstone runs language models on your own machine.

The public Python API is `load` with the `Model` that it returns, `Studio` with its `TrainedRun` and `Evaluation`,
`LoadstoneError`, `main`, `__version__` and the module `loadstone.extension`. Every other submodule is private and may
change in any release.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from loadstone.errors import LoadstoneError

if TYPE_CHECKING:
    from loadstone._python_api import Evaluation, Model, Studio, TrainedRun, load

__all__ = ["Evaluation", "LoadstoneError", "Model", "Studio", "TrainedRun", "__version__", "load", "main"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'loadstone' has no attribute '{name}'")
    from loadstone import _python_api

    return getattr(_python_api, name)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the `loadstone` command and return its exit status."""
    # Imported late: workers and the first-run installer load this package too, and must stay light.
    from loadstone import cli

    return cli.run(arguments)
