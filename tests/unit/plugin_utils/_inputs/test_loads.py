import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._verify.load import Load
from ansible_collections.fleetops.vllm.plugins.plugin_utils._inputs import loads

from tests.support.pack_files import refusal

GOOD = (
    '{"prompt": "caf\u00e9\u2028"}\n\n{"messages": [{}]}\n'
    '{"custom_id": "1", "method": "POST", "url": "/v1/embeddings", "body": {"input": "a"}}\n'
)


def read(tmp_path, content):
    (tmp_path / "requests.jsonl").write_bytes(content)
    return loads.with_lines(Load(file=str(tmp_path / "requests.jsonl")), str).lines


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, end):
    lines = read(tmp_path, GOOD.replace("\n", end).encode(encoding))
    assert [(line.number, line.path) for line in lines] == [
        (1, "/v1/completions"),
        (3, "/v1/chat/completions"),
        (4, "/v1/embeddings"),
    ]
    assert lines[0].body == {"prompt": "caf\u00e9\u2028"}


@pytest.mark.parametrize(
    "line",
    [
        b'{"prompt": "a"',
        b'[{"prompt": "a"}]',
        b'{"text": "a"}',
        b'{"messages": "a"}',
        b'{"prompt": ""}',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "\xe9"}',
        b'{"url": "https://example.invalid/v1/completions", "body": {"prompt": "a"}}',
        b'{"path": "/v1/completions", "body": "a"}',
        pytest.param(b"[" * 100_000, id="deep"),
    ],
)
def test_a_malformed_line_is_named(tmp_path, line):
    assert "requests.jsonl, line 5: " in refusal(read, tmp_path, GOOD.encode() + line)


@pytest.mark.parametrize("count", [0, 10_001])
def test_the_count_is_bounded(tmp_path, count):
    assert f"has {count} requests" in refusal(read, tmp_path, b'{"prompt": "a"}\n' * count)


@pytest.mark.parametrize(
    ("given", "load"), [("false", None), (None, None), ("yes", Load()), ({"concurrency": "2"}, Load(concurrency=2))]
)
def test_the_variable_as_a_survey_gives_it(given, load):
    assert loads.settings(given) == load


@pytest.mark.parametrize(
    "given", ["a.jsonl", {"concurency": 2}, {"requests": 0}, {"concurrency": 999}, {"file": "a", "max_tokens": 1}]
)
def test_a_wrong_setting_is_refused(given):
    assert "vllm_load is" in refusal(loads.settings, given)


@pytest.mark.parametrize(("tokens", "said"), [(5, "Raise prompt_tokens"), (4000, "max_model_len of 2048")])
def test_a_load_that_no_such_server_can_take_is_refused(tokens, said):
    assert said in refusal(loads.refuse_unfit, Load(prompt_tokens=tokens), {"max-model-len": 2048})
