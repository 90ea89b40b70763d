"""A proxy on loopback that speaks CONNECT and SOCKS 5, and leads only to a stand-in hub."""

import select
import socket
import struct
import threading
from socketserver import StreamRequestHandler, ThreadingTCPServer


class Proxy(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, hub):
        super().__init__(("127.0.0.1", 0), Tunnel)
        self.allowed = [server.server_address for server in hub.servers]
        self.address = "{}:{}".format(*self.server_address)
        self.hosts = set()  # Those that it was asked for.
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class Tunnel(StreamRequestHandler):
    def handle(self):
        is_socks = self.rfile.peek(1)[:1] == b"\x05"
        host, port = self.read_socks() if is_socks else self.read_connect()
        self.server.hosts.add(host)
        if (host, port) not in self.server.allowed:
            return
        with socket.create_connection((host, port)) as upstream:
            self.wfile.write(b"\x05\x00\x00\x01" + bytes(6) if is_socks else b"HTTP/1.1 200 OK\r\n\r\n")
            other_end = {upstream: self.connection, self.connection: upstream}
            while True:
                ready = select.select(list(other_end), [], [])[0][0]
                if not (data := ready.recv(1 << 16)):
                    return
                other_end[ready].sendall(data)

    def read_connect(self):
        host, port = self.rfile.readline().split()[1].decode().split(":")
        while self.rfile.readline().strip():
            pass
        return host, int(port)

    def read_socks(self):
        _, method_count = self.rfile.read(2)
        self.rfile.read(method_count)
        self.wfile.write(b"\x05\x00")
        address, port = struct.unpack("!4x4sH", self.rfile.read(10))
        return socket.inet_ntoa(address), port
