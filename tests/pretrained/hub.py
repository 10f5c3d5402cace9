"""A small Hugging Face Hub on 127.0.0.1, which serves one folder under every name."""

import hashlib
import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

COMMIT = "a" * 40
REFUSALS = {"org/unknown": (401, "RepoNotFound"), "org/down": (403, "")}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = self.path.partition("?")[0], {each.name: each for each in self.server.folder.iterdir()}
        name = "/".join(path.removeprefix("/api/models").split("/")[1:3])
        if name in REFUSALS or (name == "org/gated" and "/resolve/" in path):
            status, code = REFUSALS.get(name, (401, "GatedRepo"))
            return self.answer(b"", status, {"X-Error-Code": code})
        if "/tree/" in path:
            tree = [{"type": "file", "path": key, "size": files[key].stat().st_size, "oid": COMMIT} for key in files]
            return self.answer(json.dumps(tree).encode())
        if "/resolve/" not in path:
            return self.answer(json.dumps({"id": name, "sha": COMMIT}).encode())
        file = files[path.rpartition("/")[2]]
        content, is_weights = file.read_bytes(), file.suffix == ".safetensors"
        self.server.sent += [file.name] * (self.command == "GET")
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(content).hexdigest()}
        if is_weights and name == "org/garbled" and self.command == "GET":
            headers["Content-Encoding"] = "gzip"
        return self.answer(content, 200, headers, self.server.seconds * is_weights)

    do_HEAD = do_GET

    def answer(self, content, status=200, headers=(), seconds=0):
        self.send_response(status)
        for header in {"Content-Length": len(content), **dict(headers)}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            time.sleep(seconds)
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(folder, seconds=0):
    """Its `sent` lists the files that were downloaded. A file of weights takes `seconds`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(folder=folder, seconds=seconds, sent=[], url=f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def use(url, cache, change=setattr):
    """The client reads its environment variables when it is imported, so it is too late to set those."""
    change(constants, "ENDPOINT", url)
    change(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    change(constants, "HF_HUB_CACHE", str(cache))
    change(constants, "HF_HUB_OFFLINE", False)
    change(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    change(constants, "HF_HUB_DISABLE_TELEMETRY", True)


def on_nodes(nodes, rank):
    """A hook that gives each rank its node's hub and cache."""
    use(*nodes[rank])
