"""Whether a request comes from a browser on this machine, the only one from which a command to run is taken."""

import re
from collections.abc import Mapping

_LOOPBACK = re.compile(r"localhost|127(\.\d{1,3}){3}|\[?::1\]?")
_BY_A_PROXY = re.compile(r"forwarded|via|x-forwarded-.*|x-real-ip|cf-connecting-ip|true-client-ip")
_FOR_A_PROXY = {"share": "--share", "allow_host": "--allow-host", "allow_origin": "--allow-origin"}


def is_loopback(host: str) -> bool:
    return bool(_LOOPBACK.fullmatch(host.lower()))


def refusal_of_commands(peer: str, headers: Mapping[str, str], flags: Mapping[str, object]) -> str:
    """Why no command is taken from this request, with the cure. Empty if one is. The headers' names are in lower case.

    A proxy or a tunnel connects from this machine too, and need not say that it is one. But a browser gets through
    one only by way of these flags, so with any of them, no request counts as local.
    """
    if given := [flag for name, flag in _FOR_A_PROXY.items() if flags.get(name)]:
        return f"With {given[0]}, no browser can be known to be on that machine, so put it in the settings file."
    host = headers.get("host", "")
    is_local = is_loopback(peer) and is_loopback(re.sub(r":\d+$", "", host))
    if not is_local or any(map(_BY_A_PROXY.fullmatch, headers)):
        return "Add it from a browser on that machine, at http://127.0.0.1, or put it in the settings file."
    return ""
