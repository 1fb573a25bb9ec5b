"""Servers that start in a fraction of a second, as forks of an interpreter that has imported Loadstone and Gradio.

They all borrow one warm worker, so a test process imports PyTorch for them once. Their PyTorch workers are therefore
not their own children: a test of that, or of how a server starts, is marked `cold_start`.
"""

import multiprocessing
import os
import subprocess
import sys
from contextlib import nullcontext
from functools import cache, partial
from unittest.mock import patch

import loadstone
from loadstone.process import parent, warm_worker
from scripts.harness import Server, command_environment

CAN_FORK = sys.platform == "linux"
# Libraries read variables on import, so whichever test comes first must not lend its own to the rest.
_FIRST_ENVIRONMENT = command_environment()
_OwnForkServer = warm_worker._ForkServer
# Jobs that are mostly imports on a tiny model. llama.cpp's workers are not among them: they never run beside PyTorch.
_SHORT_JOBS = {"repack", "tokenizer", "inspection", "move"}


class _BorrowedForkServer(_OwnForkServer):
    def __init__(self, control):
        self._control, self.was_ready = control, True  # early requests wait in the socket

    def close(self):
        pass


@cache
def _shared_fork_server():
    """It ends when this process and its servers have closed their ends of the socket."""
    with patch.dict(os.environ, _FIRST_ENVIRONMENT, clear=True):
        return _OwnForkServer()


def _borrow(control):
    return _BorrowedForkServer(control or _shared_fork_server()._control)


def borrowing_warm_worker(control=None):
    """While this patch holds, every `WarmWorker` of the process forks from the shared one."""
    return patch.object(warm_worker, "_ForkServer", partial(_borrow, control))


def forking_short_jobs(control=None):
    """While this patch holds, conversions fork from it too."""
    launch = parent.launch

    def fork_or_launch(module, role, environment, **options):
        forked = CAN_FORK and role in _SHORT_JOBS and _borrow(control).fork(role, environment, None)
        return forked or launch(module, role, environment, **options)

    return patch.object(parent, "launch", fork_or_launch)


@cache
def _forking_context():
    from multiprocessing import forkserver

    forkserver.set_forkserver_preload(["tests.support.preload"])
    with patch.dict(os.environ, _FIRST_ENVIRONMENT, clear=True):
        forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


def _serve(arguments, environment, log, control):
    with log.open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    os.environ.update(environment)
    with borrowing_warm_worker(control), forking_short_jobs(control) if control else nullcontext():
        sys.exit(loadstone.main(arguments))


class _Forked:
    """As much of Popen as `Server` and the tests use."""

    def __init__(self, *arguments):
        self._process = _forking_context().Process(target=_serve, args=arguments)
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
        control = None if "--no-spare-worker" in arguments else _shared_fork_server()._control
        return _Forked(arguments, self.environment, self.log, control)
