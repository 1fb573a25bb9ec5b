"""`--share`: a public link, through Gradio's tunnel."""

import logging
import secrets
from urllib.parse import urlsplit

from gradio import networking

from loadstone.errors import LoadstoneError

log = logging.getLogger(__name__)


def open_public_link(port: int) -> str:
    """Returns its host name. Gradio ends the tunnel when this process does."""
    try:
        address = networking.setup_tunnel("127.0.0.1", port, secrets.token_urlsafe(32), None, None)
    except Exception as error:  # it raises whatever the network and its helper program do
        raise LoadstoneError(
            f"Gradio could not make a public link ({str(error).strip()[:300]}). Check the network, or use --listen."
        ) from None
    host = str(urlsplit(address).hostname)
    log.warning("The public link is https://%s. All that is sent through it passes Gradio's servers.", host)
    return host
