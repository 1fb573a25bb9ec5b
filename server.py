"""Starts Loadstone. On the first run it creates .venv and installs requirements.txt into it."""

import sys

if sys.version_info < (3, 11):  # noqa: UP036 (older versions must get this far, to be told so)
    sys.exit("Loadstone needs Python 3.11 or newer, and this is " + sys.version.split()[0] + ".")

from pathlib import Path

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT / "modules"))

if __name__ == "__main__":
    from loadstone import main
    from loadstone.install.environment import enter_environment

    enter_environment(ROOT, ["requirements.txt"])
    sys.exit(main())
