"""Run each with `.venv/bin/python -m benchmarks.NAME`, on a quiet machine."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "modules"))
