"""What the warm worker imports: all that a load of a common model would."""

import transformers.models.llama.modeling_llama  # noqa: F401

import loadstone.engine.worker
import loadstone.runtimes.torch.runtime  # noqa: F401
from loadstone.files import decode_text

decode_text(b"{}", "")  # its first call loads chardet's tables
