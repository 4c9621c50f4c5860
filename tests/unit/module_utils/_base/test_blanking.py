import json

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base.blanking import BLANK, Blanker, looks_secret
from hypothesis import given, settings
from hypothesis import strategies as st


def test_a_secret_that_contains_another_is_blanked_whole():
    blanked = Blanker({"A": "key-"}, {"B": "key-and-more"})({"log": ["key-and-more, key-"], "pid": 1})
    assert blanked == {"log": ["********, ********"], "pid": 1}


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.text("\\'\" \t\r\né中", max_size=3), min_size=3, max_size=3))
def test_however_a_program_prints_a_secret_no_line_shows_it(around):
    secret = "s3cret".join(around)
    for printed in (
        secret,
        repr(secret),
        ascii(secret),
        json.dumps(secret),
        repr({"A": secret + "'\""}),
        str(secret.encode()),
    ):
        assert "s3cret" not in str(Blanker({"A": secret})(printed.splitlines()))


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        ("HF_TOKEN", "hf_ab", True),
        ("AWS_SECRET_ACCESS_KEY", "/k3y+text", True),
        ("PGPASSWORD", "12345678", True),
        ("https_proxy", "http://ann:pw@proxy:3128", True),
        ("HF_ENDPOINT", "https://t0ken@mirror.example/hub", True),
        ("WEIGHTS_URL", "https://store.example/w?sv=1&sig=abc", True),
        ("OTEL_EXPORTER_OTLP_HEADERS", "Authorization=Bearer abc", True),
        ("HF_ENDPOINT", "https://mirror.example/a@b", False),
        ("HF_TOKEN_PATH", "/etc/hub/token", False),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1", False),
        ("TOKENIZERS_PARALLELISM", "false", False),
        ("VLLM_MAX_TOKENS", "100000000", False),
        ("HF_TOKEN", "", False),
        ("TLS_KEY", "/etc/ssl/a.key", False),
        ("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:512", False),
        ("VAULT_SECRET_ID", "a-b", True),
        ("HTTPS_PROXY", "http://ann:pa#ss99@proxy", True),
        ("HTTPS_PROXY", "ann:pw@proxy:3128", True),
        ("OTEL_EXPORTER_OTLP_HEADERS", "team=a,api-key=abc", True),
        ("REDIS_PASSWORD", "123456", True),
        ("GITHUB_TOKEN_RO", "ghp_" + "a" * 36, True),
    ],
)
def test_tokens_and_logins_are_told_from_settings(name, value, is_secret):
    assert looks_secret(name, value) is is_secret


def test_the_password_of_a_url_is_blanked_alone_too():
    assert Blanker({"PROXY": "http://ann:hunter22@proxy"})("ann:hunter22@proxy refused") == f"ann:{BLANK}@proxy refused"
