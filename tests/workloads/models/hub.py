"""As much of the Hugging Face hub as serves files, on loopback."""

import hashlib
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}  # By their name in the one model, owner/model.
        self.requests = []
        self.sent_bytes = 0


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        whole = self.server.files.get(re.sub(r"^/owner/model/resolve/\w+/", "", self.path))
        body, status = whole or b"", 404 if whole is None else 200
        if whole and (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            body, status = whole[int(span[1]) : int(span[2]) + 1], 206
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(whole or b"").hexdigest())
        self.send_header("X-Repo-Commit", "0" * 40)
        if whole is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        return body

    def do_GET(self):
        body = self.do_HEAD()
        self.server.sent_bytes += len(body)
        self.wfile.write(body)

    def log_message(self, *_):
        pass
