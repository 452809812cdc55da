"""The servers of the tests' "internet". It runs in a network namespace of its own until its input ends.

It serves `www` over HTTP and TLS, reads its names from `zone`, and logs each DNS query in `queries`.
"""

import hashlib
import http.server
import ipaddress
import socket
import socketserver
import ssl
import struct
import sys
import threading
from pathlib import Path

A, TXT, AAAA = 1, 16, 28
NO_SUCH_NAME = 3


class Web(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, *arguments):
        super().__init__(*arguments, directory="www")

    def log_message(self, *_):
        pass

    def reply(self, *parts):
        self.send_response(200)
        self.send_header("Content-Length", str(sum(map(len, parts))))
        self.end_headers()
        for part in parts:
            self.wfile.write(part)

    def do_GET(self):
        if self.path == "/address":
            self.reply(self.connection.getsockname()[0].removeprefix("::ffff:").encode())
        elif self.path == "/large":
            self.reply(*[bytes(1 << 20)] * 256)
        else:
            super().do_GET()

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.reply(hashlib.sha256(body).hexdigest().encode())


class Echo(socketserver.BaseRequestHandler):
    """It speaks first, and says goodbye after the client's end."""

    def handle(self):
        self.request.sendall(b"hello\n")
        while data := self.request.recv(1 << 16):
            self.request.sendall(data)
        self.request.sendall(b"bye\n")


class Names(socketserver.BaseRequestHandler):
    def handle(self):
        query, server = self.request
        labels, end = [], 12
        while length := query[end]:
            labels.append(query[end + 1 : end + 1 + length].decode())
            end += 1 + length
        name, (kind,) = ".".join(labels), struct.unpack_from("!H", query, end + 1)
        with open("queries", "a") as log:
            print(name, file=log)
        zone = {words[0]: words[1:] for words in map(str.split, Path("zone").read_text().splitlines())}
        addresses = [ipaddress.ip_address(text).packed for text in zone.get(name, [])]
        values = [packed for packed in addresses if len(packed) == {A: 4, AAAA: 16}.get(kind)]
        if kind == TXT and name in zone:
            values = [b"\x09some text"]
        flags = 0x8180 | (0 if name in zone else NO_SUCH_NAME)
        reply = query[:2] + struct.pack("!5H", flags, 1, len(values), 0, 0) + query[12 : end + 5]
        for value in values:
            reply += struct.pack("!3HIH", 0xC00C, kind, 1, 60, len(value)) + value
        server.sendto(reply, self.client_address)


class Ipv4Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def handle_error(self, *_):
        """The tests cut connections on purpose."""


class Server(Ipv4Server):
    address_family = socket.AF_INET6


context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("certificate.pem", "key.pem")
secure = Server(("::", 443), Web)
secure.socket = context.wrap_socket(secure.socket, server_side=True, do_handshake_on_connect=False)
for each in [
    secure,
    Server(("::", 80), Web),
    Ipv4Server(("", 8004), Web),
    Server(("::", 7), Echo),
    socketserver.UDPServer(("", 53), Names),
]:
    threading.Thread(target=each.serve_forever, daemon=True).start()
print("ready", flush=True)
sys.stdin.read()
