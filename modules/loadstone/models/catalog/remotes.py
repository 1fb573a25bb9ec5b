"""The models of other servers. Their lists are fetched aside, so that a server that is down holds up nothing."""

import ipaddress
import json
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx2

from loadstone.errors import RemoteError
from loadstone.models.catalog.entry import ModelEntry, Served, first_count
from loadstone.settings import Remote
from loadstone.units import MIB

CONNECT_SECONDS = 5
_FRESH_SECONDS = 10
_LARGEST_LISTING = 16 * MIB


def client_options(remote: Remote, patience: float) -> dict[str, Any]:
    """Redirects are not followed: they would take the key, and the chat, to an address that nobody gave."""
    return {
        "base_url": remote.url,
        "headers": {"Authorization": f"Bearer {remote.api_key}"} if remote.api_key else {},
        "timeout": httpx2.Timeout(patience, connect=min(patience, CONNECT_SECONDS)),
        "trust_env": not _is_loopback(urlsplit(remote.url).hostname or ""),
    }


def unreachable(remote: Remote, error: httpx2.HTTPError) -> RemoteError:
    if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout):
        why = str(error) or f"no answer in {CONNECT_SECONDS} s"
        return RemoteError(f"{remote.url} cannot be reached ({why}). Check that its server runs, and the address.")
    return RemoteError(f"The connection to {remote.url} broke ({str(error) or 'it timed out'}). See that server's log.")


def refusal(remote: Remote, status: int, body: bytes) -> RemoteError:
    cure = {
        401: "Check its api_key.", 403: "Check its api_key.",
        404: "Check the model, and that the address ends as that server's API begins, such as with /v1.",
    }.get(status, "It sends requests elsewhere: give that address." if 300 <= status < 400 else "")  # fmt: skip
    words = words_of(body)
    error = RemoteError(f"The server {remote.name} answered {status}{f': {words}' if words else ''}. {cure}".strip())
    if status in (400, 413, 422, 429):  # the request's fault, or a reason to try again
        error.status = status
    if status == 400 and "context" in words.lower():
        error.code = "context_length_exceeded"
    return error


def words_of(body: bytes) -> str:
    try:
        found = json.loads(body)
        while isinstance(found, dict):
            found = found.get("error") or found.get("message") or found.get("detail") or ""
    except (ValueError, RecursionError):
        found = "" if body.lstrip().startswith(b"<") else body.decode(errors="replace")
    return " ".join(str(found).split())[:400].rstrip(".")


def list_models(remote: Remote) -> list[ModelEntry]:
    try:
        with httpx2.Client(**client_options(remote, CONNECT_SECONDS)) as client:
            listing = _get(client, remote, "models")
            listed = [
                one for one in listing.get("data") or () if isinstance(one, dict) and isinstance(one.get("id"), str)
            ]
            if not listed:
                raise RemoteError(f"{remote.url} lists no models. Load or pull one there, or check the address.")
            return [_entry(remote, one) for one in listed]
    except httpx2.HTTPError as error:
        raise unreachable(remote, error) from None


class RemoteCatalog:
    def __init__(self, remotes: Sequence[Remote]) -> None:
        self._lists = [_List(remote) for remote in remotes]

    def entries(self) -> list[ModelEntry]:
        """As they were a moment ago. Only the first call waits."""
        for one in self._lists:
            one.refresh_if_stale()
        return [entry for one in self._lists for entry in one.wait()]


class _List:
    def __init__(self, remote: Remote) -> None:
        self._remote, self._asked = remote, -float("inf")
        self._entries = [self._unusable("It has not answered yet.")]
        self._answered, self._asking = threading.Event(), threading.Lock()

    def refresh_if_stale(self) -> None:
        fresh_for = _FRESH_SECONDS if not self._entries[0].problem else 1
        if time.monotonic() - self._asked > fresh_for and self._asking.acquire(blocking=False):
            threading.Thread(target=self._refresh, daemon=True).start()

    def wait(self) -> list[ModelEntry]:
        self._answered.wait(2 * CONNECT_SECONDS)
        self._answered.set()
        return self._entries

    def _refresh(self) -> None:
        try:
            self._entries = list_models(self._remote)
        except RemoteError as error:
            # Its models keep their names, so that a request for one is not given to another model.
            known = [replace(entry, problem=str(error)) for entry in self._entries if entry.served]
            self._entries = known or [self._unusable(str(error))]
        finally:
            self._asked = time.monotonic()
            self._answered.set()
            self._asking.release()

    def _unusable(self, problem: str) -> ModelEntry:
        return ModelEntry(self._remote.name, Path(), "remote", problem=problem)


def _get(client: httpx2.Client, remote: Remote, path: str) -> dict[str, Any]:
    body = b""
    with client.stream("GET", path) as response:
        for part in response.iter_bytes():
            if len(body := body + part) > _LARGEST_LISTING:
                break
    if not response.is_success:
        raise refusal(remote, response.status_code, body)
    try:
        return dict(json.loads(body))
    except (ValueError, TypeError, RecursionError):
        raise RemoteError(f"{remote.url} does not answer as an OpenAI-compatible server. Check the address.") from None


def _entry(remote: Remote, listed: dict[str, Any]) -> ModelEntry:
    facts = listed | (listed["meta"] if isinstance(listed.get("meta"), dict) else {})
    # llama-server may name a model by its file's path.
    name = listed["id"].replace("\\", "/")
    name = name.rpartition("/")[2] if name.startswith(("/", ".")) or name[1:3] == ":/" else name
    return ModelEntry(
        f"{remote.name}/{name}", Path(), "remote", parameters=first_count(facts, "n_params") or None,
        context_length=first_count(facts, "max_model_len", "n_ctx", "context_length") or None,
        sees=isinstance(able := listed.get("capabilities"), list) and "vision" in able,
        served=Served(remote, listed["id"], str(listed.get("owned_by"))),
    )  # fmt: skip


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
