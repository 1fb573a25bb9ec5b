"""The first run and the background installs, with the real venv and pip, on wheels made here."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from scripts.harness import ROOT

pytestmark = pytest.mark.slow

# Stands in for the app, so that these tests need none of its requirements.
REPORTER = """
def run(arguments):
    import sys, needed
    print("started", sys.prefix, sys.argv[1:], needed.VERSION)
"""
INSTALLS = """
from loadstone.install.installer import Installer, managed_records
from loadstone.install.packages import Package
def run(arguments):
    import sys
    from loadstone.tasks import Task
    packages = [Package(n, "1", n, "", "Fetch a compiler.", on_demand=n == "good") for n in ("broken", "good")]
    installer = Installer(managed_records(), packages)
    installer.on_ready = lambda package: print("ready:", package.name)
    tasks = installer.start(retry="retry" in sys.argv)
    print("at first:", [installer.status(package).state for package in installer.packages])
    print("needed:", installer.provide(packages[1], Task("Loading")))
    for task in tasks:
        task.ended.wait()
    for package in installer.packages:
        print(package.name, installer.status(package))
"""
AUTOGROUP = Path("/proc/self/autogroup")
TELLS_PRIORITY = f"import os; print(os.nice(0), open('{AUTOGROUP}').read().strip())" if AUTOGROUP.exists() else ""


def make_wheel(folder, name, version="1", code=""):
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", f"VERSION = {version}\n{code}")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "a checkout"
    shutil.copytree(ROOT / "modules", root / "modules", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "server.py", root)
    (root / "modules/loadstone/cli/__init__.py").write_text(REPORTER)
    (root / "requirements.txt").write_text("needed==1\n")
    (root / "wheels").mkdir()
    return root


def run_server(root, *arguments, **environment):
    own = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": (root / "wheels").as_uri(), "PYTHONPATH": "", **environment}
    command = [sys._base_executable, root / "server.py", *arguments]
    done = subprocess.run(command, env=os.environ | own, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    return done.stdout


def test_the_first_run_installs_resumes_and_is_then_skipped(checkout):
    failed = run_server(checkout)
    assert "run the same command again: it resumes" in failed
    assert "started" not in failed

    # What a killed pip leaves: a package that looks installed, and is not.
    site = next(checkout.glob(".venv/**/site-packages"))
    (site / "needed-1.dist-info").mkdir()
    (site / "needed-1.dist-info" / "METADATA").write_text("Metadata-Version: 2.1\nName: needed\nVersion: 1\n")
    make_wheel(checkout / "wheels", "needed")
    started = f"started {checkout / '.venv'} ['--model', 'a b'] 1\n"
    resumed = run_server(checkout, "--model", "a b")
    assert "Successfully installed needed-1" in (checkout / ".venv/loadstone/requirements.log").read_text()
    assert len(resumed.splitlines()) < 6
    assert resumed.endswith(started)
    assert run_server(checkout, "--model", "a b") == started

    make_wheel(checkout / "wheels", "needed", "2")
    (checkout / "requirements.txt").write_text("needed==2\n")
    assert run_server(checkout).endswith("[] 2\n")


def test_a_package_that_fails_holds_up_nothing_and_names_its_cure(checkout):
    import psutil

    shutil.copytree(psutil.__path__[0], checkout / "modules" / "psutil")
    (checkout / "modules/loadstone/cli/__init__.py").write_text(INSTALLS)
    for name, code in (("needed", ""), ("good", TELLS_PRIORITY), ("broken", "raise OSError('no libfoo')")):
        make_wheel(checkout / "wheels", name, code=code)
    own_priority = AUTOGROUP.exists() and AUTOGROUP.read_text()
    first = run_server(checkout)
    if own_priority:
        told = (checkout / ".venv/loadstone/good.log").read_text().splitlines()[-1]
        assert re.fullmatch(r"19 /autogroup-\d+ nice 19", told)
        assert AUTOGROUP.read_text() == own_priority
    assert "at first: ['installing', 'deferred']" in first
    assert "broken PackageStatus(state='failed', detail='OSError: no libfoo. Fetch a compiler." in first
    assert "ready: good" in first
    assert "needed: None" in first
    make_wheel(checkout / "wheels", "broken")
    assert "at first: ['failed', 'ready']" in run_server(checkout)
    assert "broken PackageStatus(state='ready'" in run_server(checkout, "retry")
