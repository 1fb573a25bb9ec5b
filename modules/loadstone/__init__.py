"""Loadstone runs language models on your own machine.

The public Python API is `main`, `__version__` and the module `loadstone.extension`. Every other submodule is private
and may change in any release.
"""

from collections.abc import Sequence

__all__ = ["__version__", "main"]
__version__ = "0.1.0"


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the `loadstone` command and return its exit status."""
    # Imported late: workers and the first-run installer load this package too, and must stay light.
    from loadstone import cli

    return cli.run(arguments)
