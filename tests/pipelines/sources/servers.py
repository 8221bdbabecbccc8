"""A folder on loopback: as a web site, as a data set on the hub, and as a bucket of Google's."""

import hashlib
import json
import re
import subprocess
import sys
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

OWNER = "someone"
FAILURES = 3  # of each distinct request, during an outage


@contextmanager
def serving(folder):
    """Yields its address. Each folder in `folder` is a data set of OWNER's, and a bucket."""
    # In a process of its own, since Arrow's client may wait for it while it holds the GIL.
    with subprocess.Popen(
        [sys.executable, "-I", __file__, folder], stdout=subprocess.PIPE
    ) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        self.query = {key: values[0] for key, values in parse_qs(url.query).items()}
        if (outage := Path(sys.argv[1], "outage")).exists() and self.fails(outage):
            return None
        routes = {
            rf"/api/datasets/{OWNER}/([^/]+)/tree/main/?(.*)": self.hub_tree,
            rf"/api/datasets/{OWNER}/([^/]+)/paths-info/main()": self.hub_paths,
            rf"/api/datasets/{OWNER}/([^/]+)(?:/revision/main)?()": self.hub_repository,
            rf"/datasets/{OWNER}/([^/]+)/resolve/main/(.+)": self.in_ranges,
            r"/storage/v1/b/([^/]+)/o/(.+)": self.gcs_object,
            r"/storage/v1/b/([^/]+)/o()": self.gcs_list,
            r"/storage/v1/b/([^/]+)()": lambda root, _: self.reply({"name": root.name}),
            r"/web/([^/]+)/(.+)": self.whole,
        }
        for pattern, route in routes.items():
            found = re.fullmatch(pattern, unquote(url.path))
            if found and (root := Path(sys.argv[1]) / found[1]).exists():
                if (path := root / found[2]).exists():
                    return route(root, path)
                return self.reply({}, 404, {"X-Error-Code": "EntryNotFound"})
        return self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})

    do_POST = do_GET

    def fails(self, outage):
        """The file holds a status, and gains a line for each request that got it."""
        status, *failed = outage.read_text().splitlines()
        if failed.count(request := f"{self.path} {self.headers['Range']}") >= FAILURES:
            return False
        with outage.open("a") as log:
            log.write(f"{request}\n")
        self.reply({}, int(status))
        return True

    def whole(self, _, path):
        """It takes no ranges, and says nothing of a file's version."""
        if path.is_dir():
            return self.reply(b"<html>", headers={"Content-Type": "text/html"})
        content = path.read_bytes()
        return self.reply(content[:-9] if "cut" in self.query else content, length=len(content))

    def in_ranges(self, _, path):
        content = path.read_bytes()
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return self.reply(content)
        part = content[int(asked[1]) : int(asked[2] or len(content)) + 1]
        span = f"bytes {asked[1]}-{int(asked[1]) + len(part) - 1}/{len(content)}"
        return self.reply(part, 206, {"Content-Range": span})

    def hub_repository(self, root, _):
        self.reply({"id": f"{OWNER}/{root.name}", "sha": "0" * 40})

    def hub_tree(self, root, path):
        if not path.is_dir():
            return self.reply({}, 404, {"X-Error-Code": "EntryNotFound"})
        paths = path.glob("**/*" if self.query.get("recursive", "").lower() == "true" else "*")
        return self.reply([on_the_hub(root, one) for one in paths])

    def hub_paths(self, root, _):
        asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
        self.reply([on_the_hub(root, root / name) for name in asked if (root / name).exists()])

    def gcs_object(self, root, path):
        if path.is_dir():
            return self.reply({}, 404)
        if self.query.get("alt") == "media":
            return self.in_ranges(root, path)
        return self.reply(in_a_bucket(root, path))

    def gcs_list(self, root, _):
        prefix, files = self.query.get("prefix", ""), (p for p in root.rglob("*") if p.is_file())
        items = [i for i in (in_a_bucket(root, p) for p in files) if i["name"].startswith(prefix)]
        rests = {item["name"]: item["name"].removeprefix(prefix).partition("/") for item in items}
        deeper = {
            n: prefix + r[0] + "/" for n, r in rests.items() if r[1] and "delimiter" in self.query
        }
        kept = [item for item in items if item["name"] not in deeper]
        self.reply({"items": kept, "prefixes": sorted(set(deeper.values()))})

    def reply(self, content, status=200, headers=None, length=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": length or len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


def on_the_hub(root, path):
    content = path.read_bytes() if path.is_file() else b""
    kind, digest = "file" if path.is_file() else "directory", hashlib.sha1(content).hexdigest()
    return {"type": kind, "path": str(path.relative_to(root)), "size": len(content), "oid": digest}


def in_a_bucket(root, path):
    stat = path.stat()
    return {
        "bucket": root.name,
        "name": str(path.relative_to(root)),
        "size": str(stat.st_size),
        "generation": str(stat.st_mtime_ns),
        "updated": "2024-01-01T00:00:00Z",
    }


if __name__ == "__main__":
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        print(server.server_port, flush=True)
        server.serve_forever()
