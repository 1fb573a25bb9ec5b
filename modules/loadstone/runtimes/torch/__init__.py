"""Any transformers decoder, on PyTorch."""
