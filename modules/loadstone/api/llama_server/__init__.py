"""llama-server's own protocol, which SillyTavern, Continue and llama.cpp's editor plug-ins speak."""
