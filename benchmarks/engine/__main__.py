"""Runs the comparisons, all of them or those named, and exits with 1 if any target is missed."""

import argparse

from benchmarks.engine import latency, pytorch, sampling, throughput
from benchmarks.engine.files import subjects
from benchmarks.report import print_machine
from scripts.harness import ROOT

MEASURES = {
    measure.__name__: measure
    for measure in (
        latency.turn, latency.attachment, pytorch.generate, pytorch.beside_a_busy_program,
        throughput.reply, throughput.long_chat, throughput.streams, throughput.speculation, throughput.browser,
        latency.switch, pytorch.torch_switch, latency.stop, sampling.sampler,
    )
}  # fmt: skip

parser = argparse.ArgumentParser(prog="python -m benchmarks.engine", description=__doc__)
parser.add_argument("--only", nargs="+", choices=[*MEASURES], default=[*MEASURES])
parser.add_argument("--model", nargs="+", choices=["starter", "random"], default=["starter", "random"])
flags, missed = parser.parse_args(), 0
print_machine()
for subject in subjects(ROOT / "data" / "benchmarks" / "engine"):
    for name in flags.only if subject.gguf.stem in flags.model else ():
        print(f"\n{subject.title}. {MEASURES[name].__doc__}", flush=True)
        missed |= MEASURES[name](subject)
raise SystemExit(missed)
