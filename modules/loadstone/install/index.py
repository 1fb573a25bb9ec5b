"""Finds a file on the package index that the user has set for pip.

`pip download` will not do: it unpacks all of a source distribution, in paths too long for Windows, and runs its build.
"""

import ast
import html
import os
import re
import ssl
import subprocess
import sys
from collections.abc import Mapping
from urllib.parse import urljoin, urlsplit

import httpx2

from loadstone.install.archives import TIMEOUT, host_of, local_path
from loadstone.install.errors import PassingInstallError


def pip_settings() -> dict[str, str]:
    """From pip's files and variables."""
    listing = subprocess.run([sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True).stdout
    settings = {"index-url": os.environ["UV_DEFAULT_INDEX"]} if os.environ.get("UV_DEFAULT_INDEX") else {}
    for section in ("global", "install"):
        for name, value in re.findall(rf"^{section}\.([\w-]+)=(.*)$", listing, re.MULTILINE):
            settings[name] = ast.literal_eval(value)
    variables = {name: value for name, value in os.environ.items() if name.startswith("PIP_") and value}
    return settings | {name[4:].lower().replace("_", "-"): value for name, value in variables.items()}


def client_for(settings: Mapping[str, str]) -> httpx2.Client:
    """With pip's proxy and certificates, which a company's network needs for any download."""
    try:
        verify = ssl.create_default_context(cafile=settings["cert"]) if "cert" in settings else True
        return httpx2.Client(verify=verify, proxy=settings.get("proxy"), follow_redirects=True, timeout=TIMEOUT)
    except (OSError, ValueError, ImportError) as error:
        raise PassingInstallError(f"The proxy or pip's cert setting cannot be used ({error}). Correct it.") from None


def find_file(client: httpx2.Client, settings: Mapping[str, str], project: str, file_name: str) -> str:
    pages = settings.get("find-links", "").split()
    if settings.get("no-index", "").lower() not in ("1", "true", "yes", "on"):
        indexes = [settings.get("index-url") or _default_index(), *settings.get("extra-index-url", "").split()]
        pages += [f"{index.rstrip('/')}/{project}/" for index in indexes]
    problem = f"The package index has no {file_name}."
    for page in pages:
        try:
            if url := _link(client, page, file_name):
                return url
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            why = error.response.status_code if isinstance(error, httpx2.HTTPStatusError) else error
            problem = f"The package index at {host_of(page)} cannot be reached ({why})."
    raise PassingInstallError(f"{problem} Check the network and pip's index-url.")


def _default_index() -> str:
    command = [sys.executable, "-m", "pip", "install", "--help"]
    usage = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "COLUMNS": "1000"}).stdout
    if found := re.search(r"--index-url .*?\(default:? (\w+://[^\s)]+)", usage):
        return found[1]
    raise PassingInstallError("pip does not say which package index it uses. Set PIP_INDEX_URL.")


def _link(client: httpx2.Client, page: str, file_name: str) -> str | None:
    if folder := local_path(page):
        if (folder / file_name).is_file():
            return str(folder / file_name)
        listing = (folder / "index.html").absolute()
        base, text = listing.as_uri(), listing.read_text("utf-8", "replace") if listing.is_file() else ""
    else:
        response = client.get(page, headers={"Accept": "text/html"})
        if response.status_code == httpx2.codes.NOT_FOUND:
            return None
        base, text = str(response.raise_for_status().url), response.text
    for link in re.findall(r"""href=["']([^"'#]+)""", text):
        url, index = urlsplit(urljoin(base, html.unescape(link))), urlsplit(page)
        if url.path.endswith(f"/{file_name}"):
            # The index's password goes to the index alone.
            is_on_index = (url.scheme, url.hostname, url.port) == (index.scheme, index.hostname, index.port)
            return (url._replace(netloc=index.netloc) if is_on_index else url).geturl()
    return None
