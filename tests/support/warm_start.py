"""Servers and commands that start in a fraction of a second, as forks of an interpreter that has imported Loadstone.

They all borrow one warm worker, so a test process imports PyTorch for them once, and a light one for the children that
need none. Their workers are therefore not their own children: a test of that, or of how a server starts, is marked
`cold_start`.
"""

import importlib
import multiprocessing
import os
import subprocess
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import loadstone
from loadstone.process import parent, warm_worker
from scripts import harness
from scripts.harness import Server, command_environment

CAN_FORK = sys.platform == "linux"
# Libraries read variables on import, so whichever test comes first must not lend its own to the rest.
_FIRST_ENVIRONMENT = command_environment()
_OwnForkServer = warm_worker._ForkServer
# Jobs that are mostly imports on a tiny model, which may need PyTorch.
_SHORT_JOBS = {"repack", "tokenizer", "inspection", "move"}
# These never run beside PyTorch, unless a model's worker imports it for itself.
_LIGHT_CHILDREN = {"model", "template", "llama.cpp", *_SHORT_JOBS}


class _BorrowedForkServer(_OwnForkServer):
    def __init__(self, control):
        self._control, self.was_ready = control, True  # early requests wait in the socket

    def close(self):
        pass


@cache
def _torch_server():
    """It ends when this process and its servers have closed their ends of the socket."""
    with patch.dict(os.environ, _FIRST_ENVIRONMENT, clear=True):
        return _OwnForkServer()


@cache
def _light_server():
    def launch(_module, _role, environment, **streams):
        program = Path(__file__).with_name("light_fork_server.py")
        return subprocess.Popen([sys.executable, "-P", program], env=environment, process_group=0, **streams)

    with patch.dict(os.environ, _FIRST_ENVIRONMENT, clear=True), patch.object(warm_worker, "launch", launch):
        return _OwnForkServer()


def borrowing_warm_worker(control=None):
    """While this patch holds, every `WarmWorker` of the process forks from the shared one."""
    return patch.object(warm_worker, "_ForkServer", lambda: _BorrowedForkServer(control or _torch_server()._control))


def forking_children(controls=None):
    """While this patch holds, other children are forks too. `controls` are the two fork servers' sockets."""
    launch = parent.launch

    def fork_or_launch(module, role, environment, **options):
        if not (CAN_FORK and role in _LIGHT_CHILDREN and not options["own_session"]):
            return launch(module, role, environment, **options)
        with_torch, light = controls or (role in _SHORT_JOBS and _torch_server()._control, _light_server()._control)
        control = with_torch if with_torch and role in _SHORT_JOBS else light
        return _BorrowedForkServer(control).fork(role, environment, None)

    return patch.object(parent, "launch", fork_or_launch)


@cache
def _forking_context():
    from multiprocessing import forkserver

    forkserver.set_forkserver_preload(["tests.support.preload"])
    with patch.dict(os.environ, _FIRST_ENVIRONMENT, clear=True):
        forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


def _run(arguments, environment, outputs, controls):
    for stream, path in enumerate(outputs, 1):
        with path.open("ab") as file:
            os.dup2(file.fileno(), stream)
    os.environ.update(environment)
    importlib.reload(importlib.import_module("huggingface_hub.constants"))  # it has read where the hub is
    with borrowing_warm_worker(controls[0]), forking_children(controls):
        sys.exit(loadstone.main(arguments))


class _Forked:
    """As much of Popen as `Server` and the tests use."""

    def __init__(self, *arguments):
        self._process = _forking_context().Process(target=_run, args=arguments)
        self._process.start()
        self.pid, self.terminate, self.kill = self._process.pid, self._process.terminate, self._process.kill

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def send_signal(self, number):
        os.kill(self.pid, number)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("loadstone", timeout)
        return self.poll()


class WarmServer(Server):
    def launch(self, arguments):
        if not CAN_FORK:
            return super().launch(arguments)
        with_torch = None if "--no-spare-worker" in arguments else _torch_server()._control
        return _Forked(arguments, self.environment, (self.log, self.log), (with_torch, _light_server()._control))


def run_command(home, *arguments):
    """As the harness's, which starts a new interpreter."""
    if not CAN_FORK:
        return harness.run_command(home, *arguments)
    words, controls = (
        harness.command(home, *arguments, program=()),
        (_torch_server()._control, _light_server()._control),
    )
    with TemporaryDirectory() as folder:
        outputs = Path(folder, "stdout"), Path(folder, "stderr")
        process = _Forked(words, command_environment(), outputs, controls)
        try:
            return subprocess.CompletedProcess(words, process.wait(), *(path.read_text() for path in outputs))
        finally:
            process.kill()
