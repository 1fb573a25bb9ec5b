"""Turns a transformers checkpoint into GGUF with llama.cpp's own converter, and checks the result.

`job` is all that the web process imports. The rest runs in a child process, with PyTorch.
"""
