import hashlib
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest


class OneFile(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(self.server.length))
        self.end_headers()
        self.wfile.write(self.server.body)

    def log_message(self, *args):
        pass


class Server(HTTPServer):
    status = 200
    requests = 0

    def serve(self, body):
        """Answer every request with `body`: (its address, its checksum)."""
        self.body = body
        self.length = len(body)
        return f"http://127.0.0.1:{self.server_port}/file", hashlib.sha256(body).hexdigest()


@pytest.fixture
def server(monkeypatch, tmp_path):
    """A local server, an empty data folder, and downloads allowed."""
    server = Server(("127.0.0.1", 0), OneFile)
    threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("OPEGYM_DATA", str(tmp_path / "data"))
    monkeypatch.delenv("OPEGYM_OFFLINE", raising=False)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(scope="session")
def icu_file():
    file = Path(os.environ.get("OPEGYM_DATA", ""), "icu-sepsis/dynamics.npz")
    if not file.exists():
        pytest.skip("needs icu-sepsis/dynamics.npz in $OPEGYM_DATA")
    return file
