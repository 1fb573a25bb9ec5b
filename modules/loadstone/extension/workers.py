"""An extension's own models, each in a process that starts when it is needed and ends when it is idle."""

import threading
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from loadstone.errors import LoadstoneError
from loadstone.extension import Refusal
from loadstone.extension.script import Script, describe, extension_in, import_script
from loadstone.process.child import Parent
from loadstone.process.parent import Child

IDLE_SECONDS = 300


class WorkerFailure(Exception):
    """What went wrong in the other process, in words."""


class Worker:
    def __init__(self, script: Script, number: int) -> None:
        self._serve = partial(_serve, script, number)
        self._child: Child | None = None
        self._timer: threading.Timer | None = None
        self._turn = threading.Lock()  # one call at a time

    def call(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        with self._turn:
            if self._timer:
                self._timer.cancel()
            if self._child is None or not self._child.is_running:
                self._child = Child(self._serve, "extension", online=True)
            child = self._child
            try:
                child.send((arguments, options))
                failure, result = child.wait()
            except LoadstoneError as error:
                failure, result = WorkerFailure, str(error)
            finally:
                self._timer = threading.Timer(IDLE_SECONDS, self._rest)
                self._timer.daemon = True
                self._timer.start()
            if failure is WorkerFailure:
                self.close()
        if failure:
            raise failure(result)
        return result

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.close()

    def _rest(self) -> None:
        with self._turn:
            if threading.current_thread() is self._timer:
                self.close()


def _serve(script: Script, number: int, parent: Parent) -> None:
    work: Callable[..., Any] | None = None
    while True:
        try:
            module = import_script(script)  # first: the arguments may be of its own classes
            arguments, options = parent.receive()
            work = work or extension_in(module).hooks.workers[number]()
            parent.send((None, work(*arguments, **options)))
        except Refusal as refusal:
            parent.send((Refusal, str(refusal)))
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            parent.send((WorkerFailure, describe(error)))
            return
