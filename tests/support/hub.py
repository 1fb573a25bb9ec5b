"""A stand-in for Hugging Face on loopback, which the real huggingface_hub client talks to."""

import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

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
        self.facts = {}  # what it says of a repository, such as its downloads
        self.ranges = []  # each Range header
        self.heeds_ranges = True
        self.fault = None  # for large files: "drop" or "stall" halfway, or "damage"
        self.interruptions = {}  # a part of a path -> the (status, body, headers) of the next answers to it
        self.asked = []  # each request's path and time
        self.released = threading.Event()

    def publish(self, name, folder):
        self.repositories[name] = {path.name: path.read_bytes() for path in folder.iterdir()}

    def about(self, name):
        return {"id": name, "sha": "c" * 40, "gated": name in self.gated and "auto"} | self.facts.get(name, {})

    def search(self, query):
        """As the hub does, it gives only the fields that were asked for."""
        found = [
            self.about(name)
            for name, files in self.repositories.items()
            if all(word in name.lower() for word in query["search"][0].lower().split())
            and ("filter" not in query or any(file.endswith(".gguf") for file in files))
        ]
        found.sort(key=lambda model: model.get(query["sort"][0], 0), reverse=True)
        return [{key: model[key] for key in ("id", *query["expand"]) if key in model} for model in found]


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
        elif self.path.startswith("/api/models?"):
            self._send(200, json.dumps(self.server.search(parse_qs(urlsplit(self.path).query))).encode())
        elif files is None:
            self._send(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif kind is None:
            self._send(200, json.dumps(self.server.about(name)).encode())
        elif kind == "tree":
            self._send(200, json.dumps([_listed(*item) for item in files.items()]).encode())
        elif name in self.server.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            self._send(401, b"{}", {"X-Error-Code": "GatedRepo"})
        else:
            self._send_file(file, files[file])

    def _send_file(self, name, data):
        wanted = self.headers["Range"] if self.server.heeds_ranges else None
        start, last = map(int, wanted.removeprefix("bytes=").split("-")) if wanted else (0, len(data) - 1)
        self.server.fetched.append((name, start))
        self.server.ranges += [wanted] if wanted else []
        fault = self.server.fault if _is_large(data) and not start else None
        headers = {"Content-Range": f"bytes {start}-{last}/{len(data)}"} if wanted else {}
        self._send(206 if wanted else 200, data[start : last + 1], headers, fault)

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
