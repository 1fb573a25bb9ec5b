"""What the spare worker imports: all that a load of a common model would."""

import transformers.models.llama.modeling_llama  # noqa: F401

import loadstone.engine.runtimes.pytorch  # noqa: F401
