"""A stand-in for the Hugging Face Hub and its CDN, on two loopback addresses."""

import hashlib
import json
import select
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

REPOSITORY = "owner/repo"
LARGE_BYTES = 10_000
STALL_SECONDS = 5


@dataclass
class Request:
    host: str
    method: str
    path: str
    authorization: str | None


class Hub:
    def __init__(self):
        self.commits, self.refs, self.large, self.requests = {}, {}, {}, []
        self.token = None
        self.faults = []  # One for each coming download: "short", "corrupt", "stall" or a status.
        self.status = None  # If set, the answer to everything.
        self.hung_up = threading.Event()
        self.servers = [ThreadingHTTPServer((host, 0), Handler) for host in ("127.0.0.1", "127.0.0.2")]
        self.url, self.cdn = ("http://{}:{}".format(*server.server_address) for server in self.servers)
        for server in self.servers:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, files, ref="main"):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit], self.refs[ref] = files, commit
        return commit

    def close(self):
        for server in self.servers:
            server.shutdown()
            server.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, authorization = self.server.hub, self.headers["authorization"]
        hub.requests.append(Request(self.server.server_address[0], self.command, self.path, authorization))
        if self.server is hub.servers[1]:
            return self.send_file(hub.large[self.path[1:]], {})
        if hub.status or (hub.token and authorization != f"Bearer {hub.token}"):
            return self.answer(hub.status or 401, {})
        if self.path.startswith("/api/models/"):
            return self.send_listing(*self.path.removeprefix("/api/models/").split("/revision/"))
        repository, rest = self.path[1:].split("/resolve/")
        if repository == "owner/renamed":
            return self.answer(307, {"location": f"/{REPOSITORY}/resolve/{rest}"})
        if repository != REPOSITORY:
            return self.answer(404, {"x-error-code": "RepoNotFound"})
        revision, name = map(unquote, rest.split("/", 1))
        commit = hub.refs.get(revision, revision)
        if commit not in hub.commits:
            return self.answer(404, {"x-error-code": "RevisionNotFound"})
        headers, content = {"x-repo-commit": commit}, hub.commits[commit].get(name)
        if content is None:
            return self.answer(404, headers | {"x-error-code": "EntryNotFound"})
        if len(content) < LARGE_BYTES:
            git_hash = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
            return self.send_file(content, headers | {"etag": f'"{git_hash}"'})
        digest = hashlib.sha256(content).hexdigest()
        hub.large[digest] = content
        linked = {"x-linked-etag": f'"{digest}"', "x-linked-size": len(content), "location": f"{hub.cdn}/{digest}"}
        return self.answer(302, headers | linked)

    do_HEAD = do_GET

    def answer(self, status, headers):
        self.send_response(status)
        for name, text in ({"content-length": 0, "connection": "close"} | headers).items():
            self.send_header(name, str(text))
        self.end_headers()

    def send_listing(self, repository, revision):
        hub = self.server.hub
        commit = hub.refs.get(unquote(revision), revision)
        if repository != REPOSITORY:
            return self.answer(404, {"x-error-code": "RepoNotFound"})
        if commit not in hub.commits:
            return self.answer(404, {"x-error-code": "RevisionNotFound"})
        listing = {"sha": commit, "siblings": [{"rfilename": name} for name in hub.commits[commit]]}
        return self.send_file(json.dumps(listing).encode(), {})

    def send_file(self, content, headers):
        hub = self.server.hub
        fault = hub.faults.pop(0) if hub.faults and self.command == "GET" else None
        if isinstance(fault, int):
            self.answer(fault, {})
            return
        self.answer(200, headers | {"content-length": len(content)})
        if self.command == "GET":
            spoilt = {"short": content[:100], "stall": content[:100], "corrupt": content[::-1]}
            self.wfile.write(spoilt.get(fault, content))
        if fault == "stall" and select.select([self.connection], [], [], STALL_SECONDS)[0]:
            hub.hung_up.set()

    def log_message(self, *_):
        pass
