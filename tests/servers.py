"""Loopback stand-ins for the Hub and for an OpenAI-compatible server."""

import base64
import hashlib
import io
import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from PIL import Image

TOKEN = "hf_loopback_secret"
COMMIT = "a" * 40


@contextmanager
def serving(handler, **state):
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    vars(server).update(state, url=f"http://127.0.0.1:{server.server_port}", handle_error=lambda *_: None)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def reply(self, content, status=200, **headers):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(content), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)


class Hub(Handler):
    """It keeps `repos`, from "models/me/name" to its files, and `private`. Only `me` may be written to."""

    def do_POST(self):
        server, path, body = self.server, urlsplit(self.path).path, self.body()
        if path == "/api/validate-yaml":
            return self.reply({})
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid credentials"}, 401)
        if path == "/api/repos/create":
            asked = json.loads(body)
            kind, name = asked.get("type") or "model", f"{asked['organization'] or 'me'}/{asked['name']}"
            if not name.startswith("me/"):
                return self.reply({"error": "Forbidden"}, 403)
            server.repos.setdefault(f"{kind}s/{name}", {})
            server.private.setdefault(name, bool(asked.get("private") or asked.get("visibility") == "private"))
            return self.reply({"url": f"{server.url}/{'datasets/' * (kind == 'dataset')}{name}"})
        if path.endswith("/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            uploads = [each | {"actions": {"upload": {"href": f"{server.url}/{each['oid']}"}}} for each in objects]
            return self.reply({"objects": uploads})
        repo, action = re.match(r"/api/(\w+/[^/]+/[^/]+)/([\w-]+)", path).groups()
        if action == "preupload":
            modes = {file["path"]: "lfs" if file["size"] > 50_000 else "regular" for file in json.loads(body)["files"]}
            files = [{"path": name, "uploadMode": mode, "shouldIgnore": False} for name, mode in modes.items()]
            return self.reply({"files": files})
        if action == "paths-info":
            return self.reply([entry for entry in self.tree(repo) if entry["path"] in unquote(body.decode())])
        if server.failing:
            return self.reply({"error": "Try later"}, 400)
        for line in map(json.loads, body.splitlines()):
            if line["key"] in ("file", "lfsFile"):
                file = line["value"]
                content = server.blobs[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
                server.repos[repo][file["path"]] = content
        self.reply({"commitUrl": f"{server.url}/{repo.removeprefix('models/')}/commit/{COMMIT}", "commitOid": COMMIT})

    def do_PUT(self):
        self.server.blobs[self.path[1:]] = self.body()
        self.reply({})

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        found = re.match(r"/(api/)?(?:(models|datasets)/)?([^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?", path)
        api, kind, name, action, revision, file = found.groups() if found else [None] * 6
        repo = f"{kind or 'models'}/{name}"
        if repo not in self.server.repos:
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        if revision not in (None, "main", COMMIT):
            return self.reply({}, 404, X_Error_Code="RevisionNotFound")
        files = self.server.repos[repo]
        if api and action != "tree":
            siblings = [{"rfilename": each} for each in files]
            return self.reply({"id": name, "sha": COMMIT, "private": self.server.private[name], "siblings": siblings})
        if api and not file:
            return self.reply(self.tree(repo))
        if api or file not in files:
            return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=COMMIT)
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.reply(files[file][int(span[1]) : int(span[2]) + 1], 206)
        self.reply(files[file], ETag=f'"{hashlib.sha1(files[file]).hexdigest()}"', X_Repo_Commit=COMMIT)

    do_HEAD = do_GET

    def tree(self, repo):
        return [
            {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for name, content in self.server.repos[repo].items()
        ]


class Chat(Handler):
    """It answers with the image's mean colour, after committing each of its `faults` once."""

    def do_GET(self):
        self.reply({"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        server, question = self.server, json.loads(self.body())
        with server.lock:
            server.seen.append((time.monotonic(), self.headers.get("Authorization"), question))
            fault = server.faults.pop(0) if server.faults else None
            server.open += 1
            server.most_open = max(server.most_open, server.open)
        time.sleep(1 if fault == "slow" else 0.01)
        with server.lock:
            server.open -= 1
        if isinstance(fault, int):
            headers = {429: {"Retry_After": 1}, 307: {"Location": f"{server.url}/elsewhere"}}.get(fault, {})
            self.reply({"error": f"no, {self.headers.get('Authorization')}"}, fault, **headers)
        elif refused := question.keys() & server.unsupported:
            self.reply({"error": {"message": f"Unsupported parameter: {min(refused)!r}"}}, 400)
        elif isinstance(fault, dict):
            self.reply({"choices": [fault]})
        elif fault == "html":
            self.reply(b"<html>")
        elif fault != "hang up":
            address = question["messages"][0]["content"][0]["image_url"]["url"]
            image = Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2])))
            self.reply({"choices": [{"message": {"content": f" a\n{image.resize((1, 1)).getpixel((0, 0))} "}}]})
