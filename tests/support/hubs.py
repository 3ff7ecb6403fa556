"""Stand-ins for the model hub: its cache as the client lays it out, and a server on 127.0.0.1."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from huggingface_hub import constants

COMMIT = "0123456789" * 4


def _files(folder):
    return {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.is_file()}


def offline(cache, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def add(repo, folder):
        home = cache / f"models--{repo.replace('/', '--')}"
        for name in ("refs", "blobs"):
            (home / name).mkdir(parents=True)
        (home / "refs/main").write_text(COMMIT)
        for name, path in _files(folder).items():
            blob = home / "blobs" / hashlib.sha256(data := path.read_bytes()).hexdigest()
            blob.write_bytes(data)
            (link := home / "snapshots" / COMMIT / name).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(blob)
        return repo

    return add


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        headers |= {"Content-Length": len(body), "X-Repo-Commit": COMMIT}
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def do_GET(self):
        path = unquote(self.path.partition("?")[0])
        self.server.requests.append(path)
        match = re.fullmatch(r"(/api/models)?/([^/]+/[^/]+)(?:/(\w+)/\w+/?(.*))?", path)
        _, repo, verb, name = match.groups() if match else [None] * 4
        if (held := self.server.repos.get(repo)) in (None, "gated"):
            return self.reply(401, X_Error_Code="GatedRepo" if held else "RepoNotFound")
        files = _files(held)
        if verb == "tree":
            entries = [
                {"type": "file", "path": name, "size": file.stat().st_size, "oid": COMMIT}
                for name, file in files.items()
            ]
            return self.reply(200, json.dumps(entries).encode())
        if verb != "resolve":
            info = {"id": repo, "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
            return self.reply(200, json.dumps(info).encode())
        if name not in files:
            return self.reply(404, X_Error_Code="EntryNotFound")
        self.server.downloads += [name] * (self.command == "GET")
        data = files[name].read_bytes()
        return self.reply(200, data, ETag=f'"{hashlib.sha256(data).hexdigest()}"')

    do_HEAD = do_GET


@contextmanager
def serving(cache, monkeypatch):
    """Fill its `repos` with a folder, or "gated", for each id."""
    from huggingface_hub import hf_api

    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.repos, server.requests, server.downloads = {}, [], []
    url = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
    settings = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
    settings |= {"HF_HUB_CACHE": str(cache), "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", url)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
