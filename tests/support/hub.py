"""A stand-in for a model hub on loopback, with as much of its HTTP API as huggingface_hub needs for a download."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NAME = "org/tiny"
LARGE = (".bin", ".safetensors")


class Hub:
    def __init__(self):
        self.commits, self.branches = {}, {}
        self.sent, self.token, self.spoilt = [], None, set()
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (_Handler,), {"hub": self}))
        self.endpoint = f"http://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=(0.02,), daemon=True).start()

    def push(self, files, branch="main"):
        commit = self.branches[branch] = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = {name: text.encode() for name, text in files.items()}
        return commit

    def stop(self):
        self.server.shutdown()
        self.server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.hub
        asked = re.fullmatch(rf"/(?:api/models/{NAME}/revision|{NAME}/resolve)/(\w+)(?:/([^?]+))?(\?.*)?", self.path)
        if not asked:
            return self._answer(404, **{"X-Error-Code": "RepoNotFound"})
        commit, name = hub.branches.get(asked[1], asked[1]), asked[2]
        if commit not in hub.commits:
            return self._answer(404, **{"X-Error-Code": "RevisionNotFound"})
        if name is None:
            siblings = [{"rfilename": name} for name in hub.commits[commit]]
            return self._answer(200, json.dumps({"id": NAME, "sha": commit, "siblings": siblings}).encode())
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self._answer(401, **{"X-Error-Code": "GatedRepo"})
        content = hub.commits[commit][name]
        etag = (hashlib.sha256 if name.endswith(LARGE) else hashlib.sha1)(content).hexdigest()
        hub.sent += [name] * (self.command == "GET")
        content = content.swapcase() if name in hub.spoilt else content
        return self._answer(200, content, **{"ETag": f'"{etag}"', "X-Repo-Commit": commit})

    do_HEAD = do_GET

    def _answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass
