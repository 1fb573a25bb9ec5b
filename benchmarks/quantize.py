"""Has GPTQModel quantize the starter model, once, for the benchmarks. Run as `quantize METHOD SOURCE TARGET`."""

import os
import pydoc_data.topics
import sys
from importlib import import_module


def quantize(method: str, source: str, target: str) -> None:
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")
    library = import_module("gptqmodel")
    config = library.GPTQConfig if method == "gptq" else library.AWQConfig
    # As most published checkpoints are: GPTQ symmetric, AWQ with zero points.
    model = library.GPTQModel.load(source, config(bits=4, group_size=64, desc_act=False, sym=method == "gptq"))
    # Speed does not depend on how good the calibration is, so it is brief.
    texts = sorted(pydoc_data.topics.topics.values(), key=len)[-4:]
    model.quantize([" ".join(text.split())[:500] for text in texts])
    model.save(target)


if __name__ == "__main__":
    quantize(*sys.argv[1:])
