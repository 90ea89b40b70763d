"""A stand-in for the Hugging Face Hub and its CDN, on loopback under two host names."""

import hashlib
import json
import select
import shutil
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

REPOSITORY = "owner/repo"
REPOSITORIES = [REPOSITORY, f"datasets/{REPOSITORY}", f"spaces/{REPOSITORY}"]
LARGE_BYTES = 10_000
STALL_SECONDS = 5
# Only Linux has a second loopback address without set-up.
HUB_HOST, CDN_HOST = "127.0.0.1", "localhost"


@dataclass
class Request:
    host: str
    method: str
    path: str
    authorization: str | None
    range: str | None


class Hub:
    def __init__(self, tls=None, cdn_host=CDN_HOST):
        self.commits, self.refs, self.large, self.requests = {}, {}, {}, []
        self.token = None
        self.faults = []  # One for each coming download: "short", "corrupt", "stall" or a status.
        self.status = None  # If set, the answer to everything.
        self.intercept = lambda request: None  # May return a status and headers to answer with.
        self.etag = None  # If set, gives a file's ETag from its content, as on a mirror without a CDN.
        self.honours_ranges = True
        self.hung_up = threading.Event()
        self.hosts = [HUB_HOST, cdn_host]
        self.servers = [ThreadingHTTPServer((host, 0), Handler) for host in self.hosts]
        scheme = "https" if tls else "http"
        for server, host in zip(self.servers, self.hosts, strict=True):
            server.hub, server.host = self, host
            if tls:
                server.socket = tls.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.url, self.cdn = (f"{scheme}://{server.host}:{server.server_port}" for server in self.servers)

    def ranges(self):
        """The Range header of each download from the CDN."""
        return [request.range for request in self.requests if (request.host, request.method) == (self.hosts[1], "GET")]

    def push(self, files, ref="main"):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit], self.refs[ref] = files, commit
        return commit

    def close(self):
        for server in self.servers:
            server.shutdown()
            server.server_close()


def use_files(project, hub, files, repository=REPOSITORY):
    """Pushes files, and writes a recipe that only copies them."""
    project.recipe("\n".join(f'files."{name}" = "hf://{repository}/{name}"' for name in files))
    return hub.push(files)


def cached_repository(project):
    return project.folder / "home/hub/models--owner--repo"


def start_anew(project):
    """Leaves the recipe and the hub cache, as another project on the machine would find them."""
    (project.folder / "recipe.lock").unlink()
    shutil.rmtree(project.out)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, authorization = self.server.hub, self.headers["authorization"]
        request = Request(self.server.host, self.command, self.path, authorization, self.headers["range"])
        hub.requests.append(request)
        if answer := hub.intercept(request):
            return self.answer(*answer)
        if self.server is hub.servers[1] and self.path[1:] in hub.large:
            return self.send_file(hub.large[self.path[1:]], {"etag": '"of-the-cdn"'})
        if hub.status or (hub.token and authorization != f"Bearer {hub.token}"):
            return self.answer(hub.status or 401, {})
        # The same is served under /mirror, for redirects to lead to.
        path = self.path.removeprefix("/mirror").split("?")[0]
        if path.startswith("/api/") and "/revision/" in path:
            return self.send_listing(*path.removeprefix("/api/").removeprefix("models/").split("/revision/"))
        repository, _, rest = path[1:].partition("/resolve/")
        if repository == "owner/renamed":
            location = self.path.replace(repository, REPOSITORY)
            return self.answer(307, {"location": location, "etag": 'W/"of-the-redirect"'})
        if repository not in REPOSITORIES:
            return self.answer(404, {"x-error-code": "RepoNotFound"})
        revision, name = map(unquote, rest.split("/", 1))
        commit = hub.refs.get(revision, revision)
        if commit not in hub.commits:
            return self.answer(404, {"x-error-code": "RevisionNotFound"})
        headers, content = {"x-repo-commit": commit}, hub.commits[commit].get(name)
        if content is None:
            return self.answer(404, headers | {"x-error-code": "EntryNotFound"})
        if hub.etag:
            return self.send_file(content, headers | {"etag": f'"{hub.etag(content)}"'})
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
        if repository not in REPOSITORIES:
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
        status = 200
        if self.headers["range"] and hub.honours_ranges:
            start, size = int(self.headers["range"].removeprefix("bytes=").removesuffix("-")), len(content)
            if start >= size:
                self.answer(416, {"content-range": f"bytes */{size}"})
                return
            status, content = 206, content[start:]
            headers = headers | {"content-range": f"bytes {start}-{size - 1}/{size}"}
        self.answer(status, headers | {"content-length": len(content)})
        if self.command == "GET":
            spoilt = {"short": content[:100], "stall": content[:100], "corrupt": content[::-1]}
            self.wfile.write(spoilt.get(fault, content))
        if fault == "stall" and select.select([self.connection], [], [], STALL_SECONDS)[0]:
            hub.hung_up.set()

    def log_message(self, *_):
        pass
