"""Loadstone from a Python program, with no server."""

from loadstone._python_api.model import Model, load
from loadstone._python_api.studio import Evaluation, Studio, TrainedRun

__all__ = ["Evaluation", "Model", "Studio", "TrainedRun", "load"]
