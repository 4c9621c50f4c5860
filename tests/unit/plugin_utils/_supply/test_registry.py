"""The controller's client, against a registry that hands out tokens and redirects its layers, as the public ones do."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from ansible_collections.fleetops.vllm.plugins.plugin_utils._supply.registry import NoAnswer, Registry, parse

from tests.support.pack_files import refusal, sha

DIGEST, LOGIN = "sha256:" + "0" * 64, "dXNlcjpyaWdodA=="


@pytest.mark.parametrize(
    ("written", "host", "path", "version"),
    [
        ("vllm/vllm-openai:v0.36.0", "docker.io", "vllm/vllm-openai", ":v0.36.0"),
        ("docker.io/python", "docker.io", "library/python", ":latest"),
        (f"harbor.example.com:8443/a/b:1@{DIGEST}", "harbor.example.com:8443", "a/b", f"@{DIGEST}"),
        ("localhost:5000/vllm", "localhost:5000", "vllm", ":latest"),
        ("localhost/team/vllm:dev", "", "team/vllm", ":dev"),
        ("bi100-3.2.3-x86:v1.2", "", "bi100-3.2.3-x86", ":v1.2"),
    ],
)
def test_a_name_is_read_as_an_engine_reads_it(written, host, path, version):
    assert parse(written) == (host, path, version)


@pytest.mark.parametrize(
    "written", ["-v", "a b", "Team/VLLM", "a/../b", "https://a.example/b", "me:s3cret@a.example/b"]
)
def test_anything_else_is_refused_without_its_password(written):
    message = refusal(parse, written)
    assert "is no image's name" in message and "s3cret" not in message


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        given, name = self.headers.get("Authorization"), self.path.rpartition("/")[2]
        self.server.given.add(given)
        if self.path.startswith("/token"):
            self.reply(
                200 if given in (None, f"Basic {LOGIN}") else 401, json.dumps({"token": str(bool(given))}).encode()
            )
        elif self.path.startswith("/storage"):
            self.reply(400 if given else 200, self.server.files[name])
        elif given not in ("Bearer True", "public" in self.path and "Bearer False") or not given:
            self.reply(401, **{"WWW-Authenticate": f'Bearer realm="http://{self.server.host}/token",service="s"'})
        elif "/blobs/" in self.path:
            self.reply(307, Location=f"/storage/{name}")
        else:
            self.reply(200 if name in self.server.files else 404, self.server.files.get(name, b""))

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for pair in {**headers, "Content-Length": len(body)}.items():
            self.send_header(*pair)
        self.end_headers()
        self.wfile.write(body)

    def handle(self):
        if self.rfile.peek(1).startswith(b"G"):
            super().handle()
        else:  # a greeting of TLS
            self.wfile.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.given = set()
    server.files, server.host = {}, f"127.0.0.1:{server.server_port}"

    def put(value, **more):
        content = value if isinstance(value, bytes) else json.dumps(value).encode()
        server.files[f"sha256:{sha(content)}"] = content
        return {"digest": f"sha256:{sha(content)}", "size": len(content), **more}

    def image(architecture, system="linux"):
        settings = put({"architecture": architecture, "rootfs": {"diff_ids": [DIGEST]}})
        return put({"config": settings, "layers": [put(architecture.encode())]}, platform={"os": system})

    server.files["1"] = json.dumps(
        {"manifests": [image("amd64"), image("arm64"), image("unknown", "unknown")]}
    ).encode()
    server.client = lambda version=":1", login=LOGIN: Registry(parse(f"{server.host}/team/vllm{version}"), login)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_tag_stands_for_an_image_on_each_architecture_whose_layers_come_without_the_token(hub, tmp_path):
    variants = hub.client().resolve()
    assert sorted(variants) == ["amd64", "arm64"]
    arm = variants["arm64"]
    assert hub.client("@" + arm.source.partition("@")[2]).resolve() == {"arm64": arm}
    hub.client().download(arm.blobs[1].sha, tmp_path / "layer")
    assert (tmp_path / "layer").read_bytes() == b"arm64"


def test_a_public_image_is_read_without_the_login(hub):
    public, private = Registry(parse(f"{hub.host}/public/vllm:1"), LOGIN), hub.client()
    assert public.resolve() and f"Basic {LOGIN}" not in hub.given and not public.has_sent_login
    assert private.resolve() and private.has_sent_login


def test_an_index_without_an_image_for_linux_is_refused(hub):
    hub.files["windows"] = json.dumps({"manifests": [{"digest": DIGEST, "platform": {"os": "windows"}}]}).encode()
    assert "has no image for Linux" in refusal(hub.client(":windows").resolve)


def test_content_that_is_not_what_was_announced_is_refused(hub, tmp_path):
    hub.files[DIGEST] = hub.files["1"]
    assert "sent other content" in refusal(hub.client(f"@{DIGEST}").resolve)
    assert "sent other content" in refusal(hub.client().download, DIGEST[7:], tmp_path / "layer")


def test_a_wrong_login_is_an_error_and_any_other_silence_is_left_to_the_nodes(hub):
    assert "refused the login" in refusal(hub.client(login="d3Jvbmc=").resolve)
    hub.files["page"] = b"<html>"
    for client in (hub.client(login=None), hub.client(":absent"), hub.client(":page")):
        with pytest.raises(NoAnswer):
            client.resolve()
