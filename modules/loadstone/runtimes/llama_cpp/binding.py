"""llama-cpp-python, for code outside this package. A plain import would miss the prebuilt libraries."""

import llama_cpp as llama

__all__ = ["llama"]
