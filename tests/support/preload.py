"""What the interpreter that `warm_start` forks has imported."""

from loadstone.files import decode_text
from loadstone.imports import quick_imports

with quick_imports():
    import loadstone.cli.web
    import loadstone.ui.app  # noqa: F401
    import tests.support.warm_start  # noqa: F401

    decode_text(b"{}", "")  # its first call loads chardet's tables
