"""A git payload whose URL has a login, from a server on loopback that asks for it."""

import base64
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.support.pack_files import GIT_ENV, commit_all, load, refusal, write_files, write_pack

TOKEN = "t0ken-of-the-team"


def command_lines(below):
    """Of a process and of all that it has started."""
    try:
        yield Path(f"/proc/{below}/cmdline").read_text()
        for children in list(Path(f"/proc/{below}/task").glob("*/children")):
            for child in children.read_text().split():
                yield from command_lines(child)
    except (FileNotFoundError, ProcessLookupError):
        return


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen += command_lines(os.getpid())
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Authorization") != "Basic " + base64.b64encode(self.server.login.encode()).decode():
            self.wfile.write(b"HTTP/1.0 401 No\r\nWWW-Authenticate: Basic realm=git\r\n\r\n")
            return
        path, __, query = self.path.partition("?")
        env = {**GIT_ENV, "GIT_PROJECT_ROOT": str(self.server.folder), "GIT_HTTP_EXPORT_ALL": "1", "PATH_INFO": path}
        env.update(QUERY_STRING=query, REQUEST_METHOD=self.command, CONTENT_TYPE=self.headers.get("Content-Type", ""))
        self.wfile.write(b"HTTP/1.0 200 OK\r\n" + subprocess.check_output(["git", "http-backend"], input=body, env=env))

    do_POST = do_GET


@pytest.fixture
def server(tmp_path, monkeypatch):
    commit_all(write_files(tmp_path / "checkout", {"a.py": ""}))
    write_files(tmp_path, {"home/.gitconfig": "[credential]\nhelper = store\n"})
    for name, value in {"HOME": tmp_path / "home", "no_proxy": "*", "GIT_CONFIG_NOSYSTEM": 1}.items():
        monkeypatch.setenv(name, str(value))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.seen = tmp_path, []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def fetch(server, login):
    pack = write_pack(server.folder / "p", [{"copy": {"src": "a.py", "dest": "vllm/"}}])
    payload = {"git": f"http://{login}@127.0.0.1:{server.server_port}/checkout", "ref": "main"}
    return load({"path": str(pack), "payload": payload})


@pytest.mark.parametrize(
    ("given", "sent"),
    [(f"me:{TOKEN}", f"me:{TOKEN}"), (TOKEN, f"{TOKEN}:"), (f"m%40e:a/{TOKEN}%25'$x", f"m@e:a/{TOKEN}%'$x")],
)
def test_the_token_reaches_the_server_and_nothing_else(server, given, sent):
    server.login = sent
    assert TOKEN not in str(fetch(server, given))
    assert not [file for file in server.folder.rglob("*") if file.is_file() and TOKEN.encode() in file.read_bytes()]
    assert any("remote-http" in line for line in server.seen) and TOKEN not in str(server.seen)


@pytest.mark.parametrize("given", [f"me:{TOKEN}", TOKEN])
def test_a_wrong_token_is_in_no_message(server, given):
    server.login = "me:another"
    message = refusal(fetch, server, given)
    assert "Cannot fetch 'main'" in message and TOKEN not in message + str(server.seen)


def test_a_name_alone_finds_its_password_on_the_controller(server):
    server.login = f"me:{TOKEN}"
    stored = "".join(f"http://{login}@127.0.0.1:{server.server_port}\n" for login in ("other:word", server.login))
    write_files(server.folder, {"home/.git-credentials": stored})
    assert fetch(server, "me").packs[0]["commit"]
