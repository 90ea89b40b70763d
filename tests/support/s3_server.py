"""A real S3 server (SeaweedFS) on loopback, a relay that watches and picks moments, and a stand-in that misbehaves."""

import contextlib
import hashlib
import hmac
import http.client
import http.server
import json
import re
import select
import shutil
import socket
import socketserver
import struct
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from support.project import ROOT
from support.rules import require_marker

HOST = "127.0.0.1"
KEY, SECRET, REGION, BUCKET = "QBUILDTESTKEY", "quiet0secret0of0the0tests", "us-east-1", "models"
# SeaweedFS makes a missing bucket for an administrator, as S3 never does, so qbuild is not one.
ADMIN = "QBUILDTESTADMIN"
READER = "QBUILDTESTREADER"
RIGHTS = {KEY: ["Read", "Write", "List"], READER: ["Read", "List"], ADMIN: ["Admin"]}
STORAGE = """
-filer -filer.localSocket=filer.sock -master.telemetry=false -master.peers=none -master.volumeSizeLimitMB=1024
-volume.minFreeSpace=64MiB
"""
S3 = "-config=s3.json -localSocket=s3.sock -port.iceberg=0"


def isolated(env):
    """Without anything that could send a request elsewhere, or sign it with someone's real keys."""
    prefixes = ("AWS_", "WEED_", "SLURM", "SBATCH_", "SQUEUE_", "SCANCEL_")
    return {k: v for k, v in env.items() if not k.startswith(prefixes) and not k.lower().endswith("_proxy")}


def credentials(port):
    endpoint = f"http://{HOST}:{port}"
    return {"AWS_ENDPOINT_URL": endpoint, "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}


def port_pairs(count):
    """Free ports for HTTP and gRPC."""
    with contextlib.ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(2 * count)]
    return list(zip(ports[:count], ports[count:], strict=True))


class S3Server:
    """`process` speaks S3, and tests may kill it. `storage` keeps the objects, and is slow to start."""

    def __init__(self, folder):
        require_marker("integration")
        self.folder, self.process, self.storage, self.ports = folder, None, None, {}
        identities = [
            {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": actions}
            for key, actions in RIGHTS.items()
        ]
        (folder / "s3.json").write_text(json.dumps({"identities": identities}))

    @property
    def port(self):
        return self.ports["s3"][0]

    def is_running(self):
        return self.process is not None and self.process.poll() is None

    def ensure_running(self):
        # Another process may take a port between its being found free and the server's binding it.
        for _ in range(3):
            if self.is_running() or self.start():
                return
            self.stop()
        raise RuntimeError(f"SeaweedFS did not start:\n{(self.folder / 'log').read_text()[-3000:]}")

    def start(self):
        if self.storage is None:
            options = [f"-dir={tempfile.mkdtemp(dir=self.folder)}", *STORAGE.split()]
            for part, ports in zip(["master", "volume", "filer"], port_pairs(3), strict=True):
                self.ports[part] = ports
                options += [f"-{part}.port={ports[0]}", f"-{part}.port.grpc={ports[1]}"]
            self.storage = self.weed("server", f"-ip={HOST}", *options)
            if not self.wait_for(self.add_volume):
                return False
        (self.ports["s3"],) = port_pairs(1)
        filer = "-filer={}:{}.{}".format(HOST, *self.ports["filer"])
        self.process = self.weed("s3", filer, f"-port={self.port}", f"-port.grpc={self.ports['s3'][1]}", *S3.split())
        # New storage takes no upload in its first 15 s.
        steps = [(f"/{BUCKET}", b""), (f"/{BUCKET}/ready", b"ready")]
        return self.wait_for(lambda: all(self.request("PUT", *step)[0] in (200, 409) for step in steps))

    def weed(self, command, *options):
        weed = shutil.which("weed", path=ROOT / "target/servers/seaweedfs/bin") or shutil.which("weed")
        assert weed, "SeaweedFS is missing; run scripts/install-servers"
        # The signal ends the server even if pytest is killed.
        arguments = [shutil.which("setpriv"), "--pdeathsig=KILL", weed, command, f"-ip.bind={HOST}", *options]
        with (self.folder / "log").open("a") as log:
            return subprocess.Popen(arguments, cwd=self.folder, env={"HOME": self.folder}, stdout=log, stderr=log)

    def wait_for(self, condition):
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline and all(p.poll() is None for p in (self.storage, self.process) if p):
            with contextlib.suppress(OSError, http.client.HTTPException):
                if condition():
                    return True
            time.sleep(0.05)
        return False

    def add_volume(self):
        """Left to itself, the server makes seven, and takes longer."""
        socket.create_connection((HOST, self.ports["filer"][1])).close()  # The last part to come up.
        with contextlib.closing(http.client.HTTPConnection(HOST, self.ports["master"][0], timeout=30)) as master:
            master.request("GET", f"/vol/grow?collection={BUCKET}&count=1")
            return master.getresponse().status == 200

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        for process in filter(None, [self.process, self.storage]):
            process.kill()
            process.wait()
        self.process = self.storage = None
        # No option moves these sockets.
        for part, (_, port) in self.ports.items():
            Path(f"/tmp/seaweedfs-{part}-grpc-{port}.sock").unlink(missing_ok=True)

    def listeners(self):
        """The addresses on which the server takes connections."""
        lines = subprocess.check_output(["ss", "-Hlntup"], text=True).splitlines()
        owners = [f"pid={process.pid}," for process in (self.process, self.storage)]
        return {line.split()[4].rsplit(":", 1)[0] for line in lines if any(owner in line for owner in owners)}

    def request(self, method, path, body=b"", query=""):
        """Signs by itself, so that what the tests see does not pass through qbuild's client."""
        now, digest = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()), hashlib.sha256(body).hexdigest()
        headers = {"host": f"{HOST}:{self.port}", "x-amz-content-sha256": digest, "x-amz-date": now}
        names, scope = ";".join(headers), f"{now[:8]}/{REGION}/s3/aws4_request"
        canonical = "\n".join([method, path, query, *(f"{k}:{v}" for k, v in headers.items()), "", names, digest])
        text = "\n".join(["AWS4-HMAC-SHA256", now, scope, hashlib.sha256(canonical.encode()).hexdigest()])
        signature = f"AWS4{SECRET}".encode()
        for part in [*scope.split("/"), text]:
            signature = hmac.digest(signature, part.encode(), "sha256")
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={ADMIN}/{scope}, SignedHeaders={names}, Signature={signature.hex()}"
        )
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port, timeout=30)) as connection:
            connection.request(method, f"{path}?{query}" if query else path, body, headers)
            response = connection.getresponse()
            return response.status, response.read()


class S3Remote:
    """One prefix of the bucket."""

    def __init__(self, server, prefix, port):
        self.server, self.prefix, self.env = server, prefix, credentials(port)
        self.address = f"s3://{BUCKET}/{prefix}"

    def ask(self, method, name, body=b""):
        status, answer = self.server.request(method, f"/{BUCKET}/{self.prefix}/{name}", body)
        assert status in (200, 204), answer
        return answer

    def names(self):
        query = f"list-type=2&prefix={quote(self.prefix + '/', safe='')}"
        status, answer = self.server.request("GET", f"/{BUCKET}", query=query)
        assert status == 200 and b"<IsTruncated>true" not in answer, answer
        return set(re.findall(rf"<Key>{self.prefix}/([^<]*[^/<])</Key>", answer.decode()))

    def read(self, name):
        return self.ask("GET", name)

    def write(self, name, content):
        self.ask("PUT", name, content)

    def delete(self, name):
        self.ask("DELETE", name)


class Relay(socketserver.ThreadingTCPServer):
    """Passes bytes on unchanged. `on_request` and `on_bytes` run before what they are told of is passed on."""

    def __init__(self, server):
        super().__init__((HOST, 0), None)
        self.s3, self.port, self.requests = server, self.server_address[1], []
        self.on_request = lambda method, target: None
        self.on_bytes = lambda direction, count: None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def finish_request(self, client, _):
        with contextlib.suppress(OSError), socket.create_connection((HOST, self.s3.port)) as upstream:
            for end in (client, upstream):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                source = select.select([client, upstream], [], [])[0][0]
                chunk = source.recv(1 << 16)
                if source is client and (line := re.match(rb"([A-Z]+) (/\S*) HTTP/1.1\r\n", chunk)):
                    self.requests.append((line[1].decode(), line[2].decode()))
                    self.on_request(line[1].decode(), line[2].decode())
                self.on_bytes("up" if source is client else "down", len(chunk))
                # What a dead server left in the socket's buffer must not complete the transfer.
                if not chunk or not self.s3.is_running():
                    return
                (upstream if source is client else client).sendall(chunk)

    def after(self, direction, limit, act):
        """Calls `act` on each chunk once `limit` bytes have gone that way."""
        counts = []

        def on_bytes(way, count):
            if way == direction:
                counts.append(count)
                if sum(counts) > limit:
                    act()

        self.on_bytes = on_bytes

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


@dataclass
class Request:
    method: str
    path: str
    headers: http.client.HTTPMessage


@dataclass
class Answer:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)


# In an answer's place, this resets the connection.
RESET = Answer(0)


def error_answer(status, code, message, **more):
    elements = "".join(f"<{name}>{text}</{name}>" for name, text in {"Code": code, "Message": message, **more}.items())
    return Answer(status, f'<?xml version="1.0" encoding="UTF-8"?>\n<Error>{elements}</Error>'.encode())


class StandIn(http.server.ThreadingHTTPServer):
    """A bucket of small objects in memory. `interfere` may give a request another answer."""

    def __init__(self):
        super().__init__((HOST, 0), StandInHandler)
        self.objects, self.requests, self.interfere = {}, [], lambda request: None
        self.url = f"http://{HOST}:{self.server_port}"
        self.address, self.env = f"s3://{BUCKET}/team", credentials(self.server_port)
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def answer(self, request, body):
        self.requests.append(request)
        if answer := self.interfere(request):
            return answer
        if request.method == "PUT":
            self.objects[request.path] = body
            return Answer(200)
        if request.path in self.objects:
            return Answer(200, self.objects[request.path])
        return error_answer(404, "NoSuchKey", "There is no such key.")

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class StandInHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        answer = self.server.answer(Request(self.command, self.path, self.headers), body)
        if answer is RESET:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
            return
        self.send_response(answer.status)
        for name, value in {"content-length": len(answer.body), "etag": '"1"', **answer.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(answer.body)

    do_HEAD = do_PUT = do_GET

    def log_message(self, *_):
        pass
