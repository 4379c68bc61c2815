"""A stand-in on loopback for the part of the Hugging Face Hub that takes uploads."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

USER = "ada"
WRITER, READER = "hf_writer", "hf_reader"  # the tokens that it knows
_COMMIT = "a" * 40
_IN_LFS = (".safetensors", ".gguf", ".onnx")


@dataclass
class Repository:
    private: bool
    files: dict[str, bytes] = field(default_factory=dict)


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Request)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.blobs = {}
        self.is_full = False  # and so refuses large files


class _Request(BaseHTTPRequestHandler):
    def answer(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, content = self.route(urlparse(self.path).path)
        body = json.dumps(content).encode()
        self.send_response(status)
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = answer

    def route(self, path):
        if path.startswith("/blobs/"):
            self.server.blobs[hashlib.sha256(self.body).hexdigest()] = self.body
            return 200, {}
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if token not in (WRITER, READER):
            return 401, {"error": "Invalid credentials"}
        if path == "/api/whoami-v2":
            return 200, {"name": USER}
        if path == "/api/validate-yaml":
            return 200, {}
        if token == READER and (self.command == "POST" or path.endswith("/write")):
            return 403, {"error": "This token may only read"}
        if path == "/api/repos/create":
            return self.create(json.loads(self.body))
        found = re.fullmatch(r"(?:/api/models)?/([\w-]+/[\w-]+)(.*)", path)
        if not found or found[1] not in self.server.repositories:
            return 404, {"error": "Repository not found"}
        return self.of_repository(*found.groups())

    def create(self, asked):
        name = f"{asked['organization'] or USER}/{asked['name']}"
        if not name.startswith(f"{USER}/"):
            return 403, {"error": "You have no rights in this namespace"}
        status = 409 if name in self.server.repositories else 200
        self.server.repositories.setdefault(name, Repository(asked.get("visibility") == "private"))
        return status, {"url": f"{self.server.url}/{name}"}

    def of_repository(self, name, action):
        repository = self.server.repositories[name]
        if action.startswith("/tree/"):
            listed = {"type": "file", "size": 1, "oid": _COMMIT}
            return 200, [{"path": path, **listed} for path in repository.files]
        if action.startswith("/preupload/"):
            return 200, {"files": list(map(_upload_mode, json.loads(self.body)["files"]))}
        if action.endswith("/objects/batch"):
            if self.server.is_full:
                return 403, {"error": "Storage limit reached"}
            actions = {"upload": {"href": f"{self.server.url}/blobs/new"}}
            objects = json.loads(self.body)["objects"]
            return 200, {"objects": [{**blob, "actions": actions} for blob in objects]}
        if action.startswith("/commit/"):
            for line in map(json.loads, self.body.splitlines()):
                self.apply(line["key"], line["value"], repository.files)
            commit = f"{self.server.url}/{name}/commit/{_COMMIT}"
            return 200, {"commitUrl": commit, "commitOid": _COMMIT}
        siblings = [{"rfilename": path} for path in repository.files]
        return 200, {"id": name, "private": repository.private, "siblings": siblings}

    def apply(self, kind, change, files):
        if kind == "file":
            files[change["path"]] = base64.b64decode(change["content"])
        elif kind == "lfsFile":
            files[change["path"]] = self.server.blobs[change["oid"]]
        elif kind == "deletedFile":
            del files[change["path"]]

    def log_message(self, *_):
        pass


def _upload_mode(file):
    mode = "lfs" if file["path"].endswith(_IN_LFS) else "regular"
    return {"path": file["path"], "uploadMode": mode, "shouldIgnore": False}
