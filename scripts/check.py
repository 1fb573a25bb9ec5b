"""Sets up everything, waits for it, and runs every check. `--quick` leaves out the slow tests.

Any other arguments go to pytest.
"""

import compileall
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / "modules"), str(ROOT)]


def install_packages(*, only_pytorch: bool) -> bool:
    """Whether all of them are there afterwards. The tests of a loader need its real library."""
    from loadstone.cli.common import follow, start_logging
    from loadstone.install.installer import Installer, managed_records
    from loadstone.install.packages import PACKAGES, TORCH

    start_logging(verbose=False)
    installer, packages = Installer(managed_records()), (TORCH,) if only_pytorch else PACKAGES
    for task in installer.start(*packages, retry=True):
        follow(task)
    statuses = {package.title: installer.status(package) for package in packages}
    for name, status in statuses.items():
        if status.state != "ready":
            print(status.explain(name))
    return all(status.state in ("ready", "unsupported") for status in statuses.values())


def install_browser() -> bool:
    from scripts.harness import system_chromium

    return bool(system_chromium()) or subprocess.call([sys.executable, "-m", "playwright", "install", "chromium"]) == 0


def run(title: str, *command: str | Path) -> bool:
    print(f"\n== {title}", flush=True)
    return subprocess.call(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(ROOT / "modules")}) == 0


def main() -> int:
    from loadstone.install.environment import enter_environment

    enter_environment(ROOT, ["requirements.txt"])
    if not install_packages(only_pytorch=True):  # first, or the tools below would bring whichever build pip likes
        return 1
    enter_environment(ROOT, ["requirements-dev.txt"])
    # The tests start hundreds of processes. Where Python may not write bytecode, each would compile the source again.
    compileall.compile_dir(ROOT / "modules", quiet=2)
    tools = Path(sys.executable).parent
    outcomes = {"packages": install_packages(only_pytorch=False)}
    for_pytest = [word for word in sys.argv[1:] if word != "--quick"]
    if "--quick" in sys.argv:
        for_pytest = ["-m", "not slow", *for_pytest]
    else:
        outcomes["browser"] = install_browser()
    for title, program, *arguments in (
        ("ruff", "ruff", "check"),
        ("ruff format", "ruff", "format", "--check"),
        ("mypy", "mypy"),
        ("import-linter", "lint-imports"),
        ("pytest", "pytest", "--numprocesses=2", "--dist=loadfile", "--no-loadscope-reorder", *for_pytest),
    ):
        outcomes[title] = run(title, tools / program, *arguments)
    failed = [title for title, passed in outcomes.items() if not passed]
    print(f"\nFailed: {', '.join(failed)}." if failed else "\nEvery check passed.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
