"""What the soft-prompt benchmarks share."""

import json
import time
from pathlib import Path

from scripts.harness import STARTER, run_command

DATA = Path(__file__).parent / "data"
# Questions that no training has seen, each with a pattern for its right answer if it has one.
UNSEEN: dict[str, str | None] = json.loads((DATA / "unseen.json").read_text("utf-8"))


def timed_training(home: Path, name: str, *flags: str) -> float:
    """The seconds that the whole command takes, with its default options."""
    started = time.perf_counter()
    done = run_command(home, "softprompt", "train", name, f"--model={STARTER}", *flags)
    if done.returncode:
        raise RuntimeError(done.stderr)
    print(*done.stdout.splitlines()[-2:-1])
    return time.perf_counter() - started
