"""A proxy to put before a real server, which fails in the ways that networks and servers do."""

import http.client
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # boto3 waits a second for the "100 Continue" of this version

    def serve(self):
        self.close_connection = True
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.asked.append((time.monotonic(), self.command, self.path))
        fault = self.server.fault(self)
        if fault == "drop":
            return
        status, headers, content = fault if isinstance(fault, tuple) else self.forward(body)
        if fault == "lose the answer":
            return
        headers = {"Content-Length": len(content)} | headers | {"Connection": "close"}
        with suppress(OSError):
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content[: len(content) // 2] if fault == "cut short" else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def forward(self, body):
        if self.server.target is None:
            return 200, {"ETag": "one"}, self.path.encode()
        connection = http.client.HTTPConnection(urlsplit(self.server.target).netloc)
        connection.request(self.command, self.path, body, dict(self.headers))
        with connection.getresponse() as answer:
            headers = {name.title(): value for name, value in answer.getheaders()}
            headers.pop("Transfer-Encoding", None)
            return answer.status, headers, answer.read()

    def log_message(self, *args):
        pass


class Proxy(ThreadingHTTPServer):
    """`fault(request)` gives None, "drop", "cut short", "lose the answer", or an answer of its own
    as (status, headers, body). With no target, each path's content is the path itself."""

    request_queue_size = 64

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), Handler)
        self.target = target
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.asked = []
        self.mend()

    def mend(self):
        self.fault = lambda request: None

    def fail_next(self, *faults):
        self.waiting = list(faults)
        self.fault = lambda request: self.waiting.pop(0) if self.waiting else None

    def fail_for(self, seconds, fault="drop"):
        until = time.monotonic() + seconds
        self.fault = lambda request: fault if time.monotonic() < until else None


@contextmanager
def proxy_to(url=None):
    with Proxy(url) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


def s3_error(status, code, **headers):
    body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
    return status, {name.replace("_", "-"): value for name, value in headers.items()}, body
