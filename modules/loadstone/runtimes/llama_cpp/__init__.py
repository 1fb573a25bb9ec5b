"""GGUF files, on llama.cpp. Importing this package chooses the libraries, so it comes before any `import llama_cpp`."""

from loadstone.runtimes.llama_cpp.libraries import load_prebuilt

load_prebuilt()
