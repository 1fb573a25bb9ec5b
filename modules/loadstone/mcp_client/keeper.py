"""Runs a server's command, and ends it with all that it has started when Loadstone has gone, however that went.

It is a script for the standard library alone, which the SDK starts as the leader of a new process group. A server
should end when its input does, but one that is busy or careless does not. On Windows, the SDK's job object sees to it.
"""

import os
import signal
import subprocess
import sys
from contextlib import suppress

_LOOK_SECONDS = 0.5
_GRACE_SECONDS = 2


def main(parent: int, command: list[str]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # the whole group is sent it, and this one must outlast the server
    try:
        server = subprocess.Popen(command)
    except OSError as error:
        sys.exit(f"It cannot be run: {error.strerror}.")
    for pipe in (0, 1):  # so that Loadstone sees the server's end at once
        os.close(pipe)
    while server.returncode is None and os.getppid() == parent:
        with suppress(subprocess.TimeoutExpired):
            server.wait(_LOOK_SECONDS)
    os.killpg(0, signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired, OSError):
        print(f"(It ended with status {server.wait(_GRACE_SECONDS)}.)", file=sys.stderr, flush=True)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
