"""The Hugging Face hub on loopback, with one model."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME = "someone/model"
COMMIT = "c" * 40


class FakeHub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.folder = folder
        self.token = None  # which makes the model gated
        self.failure = lambda path: None  # or the status with which to fail that request
        self.asked = []


@contextmanager
def fake_hub(folder):
    with FakeHub(folder) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.asked.append(path)
        if status := hub.failure(path):
            return self.reply(b"", status)
        api = rf"/api/models/{NAME}(?:/(revision|tree)/(\w+))?()"
        found = re.fullmatch(api, path) or re.fullmatch(rf"/{NAME}/(resolve)/(\w+)/(.+)", path)
        if not found:
            return self.reply(b"", 401, {"X-Error-Code": "RepoNotFound"})
        kind, revision, name = found.groups()
        if revision not in (None, "main", COMMIT):
            return self.reply(b"", 404, {"X-Error-Code": "RevisionNotFound"})
        if kind == "resolve":
            return self.send_file(hub.folder / name)
        files = sorted(hub.folder.iterdir())
        if kind == "tree":
            listed = [{"path": f.name, "size": f.stat().st_size, "oid": etag(f)} for f in files]
            return self.reply(json.dumps([one | {"type": "file"} for one in listed]).encode())
        siblings = [{"rfilename": file.name} for file in files]
        return self.reply(json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode())

    do_HEAD = do_GET

    def send_file(self, file):
        token = self.server.token
        if token and self.headers["Authorization"] != f"Bearer {token}":
            return self.reply(b"", 401, {"X-Error-Code": "GatedRepo"})
        if not file.exists():
            return self.reply(b"", 404, {"X-Error-Code": "EntryNotFound"})
        return self.reply(file.read_bytes(), 200, {"X-Repo-Commit": COMMIT, "ETag": etag(file)})

    def reply(self, content, status=200, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


def etag(file):
    return hashlib.sha1(file.read_bytes()).hexdigest()


def use(hub, cache, monkeypatch):
    """The client reads HF_ENDPOINT and its other variables only when it is imported."""
    settings = {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(cache),
        "HF_TOKEN_PATH": str(cache / "token"),
        "HF_HUB_OFFLINE": False,
    }
    for name, value in settings.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    monkeypatch.delenv("HF_TOKEN", raising=False)
