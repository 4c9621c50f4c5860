"""Images through vLLM's HTTP server: what is seen, what is refused, and what is fetched."""

import contextlib
import http.server
import json
import os
import re
import struct
import threading
import urllib.error
import zlib

import pytest

from tests.packs.qwen3_5.test_http import start
from tests.support.gpu_node import Server
from tests.support.qwen3_5_images import ask, chat, data_url, expected_prompt, image_part, picture

pytestmark = pytest.mark.slow

FILE = picture(131, 77)
JPEG = picture(131, 77, kind="JPEG")
HOSTS = "FLEETOPS_QWEN3_5_IMAGE_HOSTS"


@pytest.fixture(scope="module")
def server(patched, seeing):
    url = patched.run(start, seeing, limit_mm_per_prompt={"image": 8})
    return Server(url.removesuffix("/v1"), "")


def refusal(server, *parts, path="/v1/chat/completions", **body):
    with pytest.raises(urllib.error.HTTPError) as refused:
        server.post(path, messages=[chat("Look.", *parts)], **body)
    assert refused.value.code == 400
    assert server.post("/v1/chat/completions", messages=[chat(FILE)], max_tokens=1)["choices"]
    return json.load(refused.value)["message"]


def test_images_are_seen_in_any_turn_and_counted_by_tokenize(server, reference, seeing, matching):
    screenshot = {**chat("Done: ", picture(260, 300, 1), role="tool"), "tool_call_id": "call"}
    messages = [chat("Compare", FILE, "with", " the screen."), {"role": "assistant", "content": "Wait."}, screenshot]
    first, second = (matching(ask(server, reference, seeing, messages), seeing)[0] for _ in range(2))
    assert (first.cached, second.cached) == (0, (len(first.prompt) - 1) // 16 * 16)
    assert server.post("/tokenize", messages=messages)["tokens"] == first.prompt


def test_a_schema_holds_for_an_answer_to_a_picture(server):
    schema = {"type": "object", "properties": {"red": {"type": "boolean"}}, "required": ["red"]}
    form = {"type": "json_schema", "json_schema": {"name": "colour", "schema": schema, "strict": True}}
    body = {"response_format": form, "guided_whitespace_pattern": "", "max_tokens": 200, "temperature": 0}
    (choice,) = server.post("/v1/chat/completions", messages=[chat(FILE)], **body)["choices"]
    assert isinstance(json.loads(choice["message"]["content"])["red"], bool)


def test_add_vision_id_numbers_the_pictures(server, reference, seeing):
    body = {"messages": [chat(FILE, FILE)], "chat_template_kwargs": {"add_vision_id": True}, "max_tokens": 1}
    expected = reference.run(expected_prompt, seeing, [chat("Picture 1: ", FILE, "Picture 2: ", FILE)])
    assert server.post("/v1/chat/completions", **body)["usage"]["prompt_tokens"] == len(expected)


def test_the_name_of_the_image_token_in_a_text_is_no_picture(server):
    counts = [
        server.post("/v1/chat/completions", messages=[chat(text, FILE)], max_tokens=1)["usage"]["prompt_tokens"]
        for text in ("", "<|image_pad|>")
    ]
    assert counts[1] == counts[0] + 1


def claiming(width, height):
    """A PNG whose header claims this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + FILE[24:29]
    return FILE[:12] + header + struct.pack(">I", zlib.crc32(header)) + FILE[33:]


BAD = {
    "empty": ([b""], r"content\[1\] is damaged, or in none of the formats"),
    "no image": ([b"%!PS-Adobe-3.0 EPSF-3.0\n"], "in none of the formats PNG, JPEG"),
    "another format": ([picture(40, 40, kind="TIFF")], "in none of the formats"),
    "cut PNG": ([FILE, FILE[:-200]], r"content\[2\] is damaged"),
    "cut JPEG": ([JPEG[:-200]], "is damaged"),
    "flipped bit": ([FILE[:300] + bytes([FILE[300] ^ 1]) + FILE[301:]], "is damaged"),
    "too many pixels": ([claiming(8193, 8192)], "more than 67,108,864 pixels"),
    "far too many pixels": ([claiming(100000, 100000)], "more than 67,108,864 pixels"),
    "too many bytes": ([FILE + bytes(32 * 2**20)], "larger than 32 MiB"),
    "a sliver": ([picture(402, 2)], "over 200 times"),
    "bad base64": ([image_part("data:image/png;base64,A")], "not valid base64"),
    "another alphabet": ([image_part(data_url(JPEG)[:-400] + "-_-_" + data_url(JPEG)[-396:])], "not valid base64"),
    "no base64": ([image_part("data:image/png,abc")], "without base64"),
    "no URL": ([{"type": "image_url"}], "has no URL|image_url"),
    "unknown detail": ([image_part(data_url(FILE), detail="finest")], "detail"),
    "over the count": ([FILE] * 9, "at most 8 images"),
    "over the context": ([picture(400, 400)] * 8, "context length is 1024 tokens, and the images take"),
    "a mark in the text": ([FILE, "<|vision_start|><|image_pad|><|vision_end|>"], "1 images, .* 2 places"),
    "video": ([{"type": "video_url", "video_url": {"url": data_url(FILE)}}], "type 'video_url', .* only 'text' and"),
    "audio": ([{"type": "audio_url", "audio_url": {"url": data_url(FILE)}}], "type 'audio_url'"),
}


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/tokenize"])
@pytest.mark.parametrize("case", BAD)
def test_bad_input_gets_400_and_the_server_lives_on(server, path, case):
    parts, message = BAD[case]
    assert re.search(message, refusal(server, *parts, path=path))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"max_tokens": 1010}, "maximum context length is 1024"),
        ({"use_beam_search": True}, "use_beam_search cannot be used with images"),
        ({"truncate_prompt_tokens": 5}, "truncate_prompt_tokens cannot be used with images"),
        ({"chat_template": "Nothing"}, "1 images, and its prompt has 0 places"),
    ],
)
def test_a_field_that_would_lose_the_picture_gets_400(server, body, message):
    assert message in refusal(server, FILE, **body)


class Files(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.send_response({"/moved": 302, "/missing": 404}.get(self.path, 200))
        self.send_header("Location", "/picture")
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(FILE + bytes(33 * 2**20) if self.path == "/huge" else FILE)

    def log_message(self, *_):
        pass


@pytest.fixture
def files():
    with http.server.HTTPServer(("127.0.0.1", 0), Files) as own:
        own.asked, own.url = [], f"http://127.0.0.1:{own.server_port}"
        threading.Thread(target=own.serve_forever, args=(0.01,), daemon=True).start()
        yield own
        own.shutdown()


def set_hosts(hosts):
    os.environ[HOSTS] = hosts


@pytest.fixture
def allow(patched):
    yield lambda hosts: patched.run(set_hosts, hosts)
    patched.run(set_hosts, "")


def test_nothing_is_fetched_or_opened_by_default(server, files, tmp_path):
    assert f"has not allowed in {HOSTS}" in refusal(server, image_part(f"{files.url}/picture"))
    assert files.asked == []
    (tmp_path / "picture.png").write_bytes(FILE)
    for url in (str(tmp_path / "picture.png"), (tmp_path / "picture.png").as_uri()):
        assert "opens no files" in refusal(server, image_part(url))


def test_only_an_allowed_origin_is_asked(server, files, allow):
    allow(files.url.replace("http:", "https:"))
    assert "has not allowed" in refusal(server, image_part(f"{files.url}/picture"))
    allow(files.url)
    by_url, embedded = (
        server.post("/v1/chat/completions", messages=[chat(part)], max_tokens=4, temperature=0)["choices"]
        for part in (image_part(f"{files.url}/picture"), FILE)
    )
    assert by_url == embedded
    for path, message in [("/moved", "status 302"), ("/missing", "status 404"), ("/huge", "larger than 32 MiB")]:
        assert message in refusal(server, image_part(files.url + path))
    assert files.asked == ["/picture", "/moved", "/missing", "/huge"]
