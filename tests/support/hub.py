"""A stand-in for Hugging Face on loopback, which the real huggingface_hub client talks to."""

import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_secret"
_ROUTE = re.compile(r"/(api/models/)?([^/]+/[^/]+)(?:/(tree|resolve)/[^/]+/?(.*))?")


class Hub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(home),
            "HF_TOKEN": "",
            "NO_PROXY": "127.0.0.1",
        }
        self.repositories, self.gated, self.fetched = {}, set(), []
        self.fault = None  # for large files: "drop" or "stall" halfway, or "damage"
        self.interruptions = {}  # a part of a path -> the (status, body, headers) of the next answers to it
        self.asked = []  # each request's path and time
        self.released = threading.Event()

    def publish(self, name, folder):
        self.repositories[name] = {path.name: path.read_bytes() for path in folder.iterdir()}


@contextmanager
def running_hub(home):
    with Hub(home) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.released.set()
            hub.shutdown()


def _is_large(data):
    return len(data) > 100_000


def _listed(name, data):
    entry = {"type": "file", "path": name, "size": len(data)}
    entry["oid"] = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    if _is_large(data):
        entry["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
    return entry


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        route = _ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        _, name, kind, file = route.groups() if route else [None] * 4
        files = self.server.repositories.get(name)
        self.server.asked.append((self.path, time.monotonic()))
        waiting = [answers for part, answers in self.server.interruptions.items() if part in self.path and answers]
        if waiting:
            self._send(*waiting[0].pop(0))
        elif files is None:
            self._send(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif kind is None:
            self._send(200, json.dumps({"id": name, "sha": "c" * 40}).encode())
        elif kind == "tree":
            self._send(200, json.dumps([_listed(*item) for item in files.items()]).encode())
        elif name in self.server.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            self._send(401, b"{}", {"X-Error-Code": "GatedRepo"})
        else:
            start = int(self.headers.get("Range", "bytes=0-")[6:-1])
            self.server.fetched.append((file, start))
            fault = self.server.fault if _is_large(files[file]) and not start else None
            self._send(206 if start else 200, files[file][start:], fault=fault)

    def _send(self, status, body, headers=None, fault=None):
        self.send_response(status)
        for header in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(*header)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body[::-1] if fault == "damage" else body[: len(body) // 2] if fault else body)
        if fault == "stall":
            self.server.released.wait()

    def log_message(self, *_):
        pass
