"""A Hugging Face hub on loopback, which serves one folder as a repository."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REPO, COMMIT = "someone/tiny-GGUF", "c0ffee" + "0" * 34


@contextmanager
def serving_hub(folder, monkeypatch):
    """Point the processes that the test starts at the hub, with an empty cache in ./hub."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            file = folder / self.path.partition("/resolve/")[2].partition("/")[2]
            if self.path.startswith(f"/api/models/{REPO}"):
                files = [{"rfilename": str(it.relative_to(folder))} for it in folder.rglob("*.*")]
                self.send(json.dumps({"id": REPO, "sha": COMMIT, "siblings": files}).encode())
            elif self.path.startswith(f"/{REPO}/") and file.is_file():
                self.send(file.read_bytes())
            else:
                self.send_error(404)

        do_HEAD = do_GET

        def send(self, content):
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            with suppress(ConnectionError):  # A plan hangs up after the header.
                self.wfile.write(content * (self.command == "GET"))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(folder.parent / "hub"))
        for name in ("HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
