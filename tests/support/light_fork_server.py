"""A program: the warm worker's loop, with the imports of the children that need no PyTorch.

llama.cpp is not among them. It reads its variables, which a load plan sets, as it is imported.
"""

import os
import socket

from loadstone.imports import quick_imports

with quick_imports():
    import loadstone.engine.tokenizers.huggingface
    import loadstone.engine.worker
    import loadstone.formats.repack
    import loadstone.generation.sandbox
    import loadstone.models.local
    import loadstone.runtimes.opening  # noqa: F401
    from loadstone.files import decode_text
    from loadstone.process.fork_server import serve

    decode_text(b"{}", "")  # its first call loads chardet's tables

serve(socket.socket(fileno=os.dup(0)))
