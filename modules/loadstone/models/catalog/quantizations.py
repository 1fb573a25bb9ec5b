"""What a model's name says of its quantization, and what is left of the name without that."""

import re

_TAG = re.compile(
    r"(?<![a-z0-9])(?:(?:ud|i1)-)?([it]?q\d(?:_[a-z0-9]{1,3})*|(?:mx|nv)fp4(?:_moe)?|bf16|fp?(?:8|16|32))(?![a-z0-9])",
    re.IGNORECASE,
)
_PACKAGING = re.compile(
    r"[-_.](gguf|gptq|awq|bnb|nf4|int\d|\dbit|w\d(a\d+)?|g\d+|\d+g|gemm|gemv(-fast)?|actorder)(?![a-z0-9])",
    re.IGNORECASE,
)
_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.(gguf|safetensors|pth?|bin)$|:latest$", re.IGNORECASE)
_SAYS_NOTHING = ("", "model", "ggml-model", "pytorch_model")


def quantization_of(name: str) -> str:
    """Such as Q4_K_M or UD-IQ2_XXS. Empty if the file's name has none."""
    found = [match[0] for match in _TAG.finditer(name.rpartition("/")[2])]
    return found[-1].upper().replace("I1-", "i1-") if found else ""


def plain_tag(quantization: str) -> str:
    """Without the mark of how it was made, so that Q4_K_M also stands for UD-Q4_K_M."""
    return quantization.upper().rpartition("-")[2].replace("FP16", "F16").replace("FP32", "F32")


def bits_of(quantization: str) -> int | None:
    found = re.search(r"\d+", plain_tag(quantization))
    return int(found[0]) if found else None


def family_of(name: str) -> str:
    """What a model's quantizations have in common: Qwen3.5-4B, for org/repo/Qwen3.5-4B-Q4_K_M.gguf."""
    for part in reversed(name.split("/")):
        stem = _PACKAGING.sub("", _TAG.sub("\0", _ENDING.sub("", part)))
        if (stem := re.sub(r"[-_. ]?\0", "", stem).strip("-_.: ")).lower() not in _SAYS_NOTHING:
            return stem
    return name
