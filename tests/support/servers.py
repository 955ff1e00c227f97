"""Servers on loopback that stand in for a mirror, a proxy and the Hugging Face Hub."""

import hashlib
from base64 import b64encode
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

PASSWORD = "s3cret-pass"
CREDENTIALS = f"alice:{PASSWORD}"
_BASIC = f"Basic {b64encode(CREDENTIALS.encode()).decode()}"


@contextmanager
def serving(files, needs=None, headers=lambda path: {}):
    """Serves `files` by path, also when asked as a proxy, and never passes a request on.

    `needs` is the header that must hold the credentials.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.path)
            path = unquote(urlsplit(self.path).path)
            body, status, extra = files.get(path, b""), 200 if path in files else 404, headers(path)
            if needs and self.headers[needs] != _BASIC:
                body, status = b"", 407 if "Proxy" in needs else 401
                extra = {"Proxy-Authenticate" if "Proxy" in needs else "WWW-Authenticate": "Basic"}
            elif path.endswith("/"):
                extra = {"Content-Type": "text/html"}
            self.send_response(status)
            sizes = {"Content-Length": len(body), "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
            for name, value in (sizes | extra).items():
                self.send_header(name, value)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        do_CONNECT = do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"127.0.0.1:{server.server_port}"
        try:
            yield SimpleNamespace(
                url=f"http://{address}",
                private_url=f"http://{CREDENTIALS}@{address}",
                requests=requests,
            )
        finally:
            server.shutdown()
