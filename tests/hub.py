"""A stand-in for the Hugging Face hub, on loopback."""

import hashlib
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" + "0" * 34


@contextmanager
def serving(home, body_at, refusal_at, fetched=lambda path: None):
    """Gives the environment for a client's process. `body_at(path)` is empty where `refusal_at(path)` says why."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.body = body_at(self.path)
            self.send_response(200 if self.body else 404)
            if not self.body:
                self.send_header("X-Error-Code", refusal_at(self.path))
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", f'"{hashlib.sha256(self.body).hexdigest()}"')
            self.send_header("Content-Length", str(len(self.body)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.body)
            fetched(self.path)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        settings = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        settings |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(home)}
        yield settings | {"HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
        server.shutdown()
