"""A Hugging Face hub on this machine."""

import hashlib
import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

COMMIT = "a" * 40


@contextmanager
def mock_hub(repositories, cache, *, claims=None):
    """Yields the environment for it. Each repository is `someone/NAME`, and maps names to bytes.

    A file that has None is only listed. `claims` gives files other sizes than their own.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            _, _, repository, _, revision, name = self.path.split("/", 5)
            data = repositories.get(repository, {}).get(name)
            found = {"Repo": repository in repositories, "Revision": revision in ("main", COMMIT)}
            found["Entry"] = data is not None
            missing = next((what for what in found if not found[what]), None)
            data = b"" if missing else data
            self.send_response(404 if missing else 200)
            if missing:
                self.send_header("X-Error-Code", f"{missing}NotFound")
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(data).hexdigest())
            self.send_header("Content-Length", str((claims or {}).get(name, len(data))))
            self.end_headers()
            return data

        def do_GET(self):
            if not self.path.startswith("/api/models/"):
                return self.wfile.write(self.do_HEAD())
            _, _, _, _, repository, *rest = urlsplit(self.path).path.split("/")
            files = repositories.get(repository, {})
            answer = {"id": "a", "sha": COMMIT, "siblings": [{"rfilename": it} for it in files]}
            if rest[:1] == ["tree"]:
                answer = [
                    {"type": "file", "path": name, "size": len(data or b""), "oid": COMMIT}
                    for name, data in files.items()
                ]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        try:
            yield os.environ | {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": str(cache)}
        finally:
            server.shutdown()
