import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._slot import secrets

from tests.support.pack_files import refusal


def test_sealing_keeps_values_as_text_and_leaves_out_an_empty_key():
    assert secrets.unseal(secrets.seal({"api_key": 1234, "env": {"A": 1}})) == {"A": "1", "VLLM_API_KEY": "1234"}
    assert secrets.unseal(secrets.seal({"api_key": "", "env": None})) == {}


@pytest.mark.parametrize("key", ["from-a-file\n", " padded", "schlüssel"])
def test_a_key_that_no_client_could_send_is_refused_without_being_shown(key):
    message = refusal(secrets.seal, {"api_key": key})
    assert "no client could" in message
    assert key.strip() not in message


@pytest.mark.parametrize("env", [{"A=s3cret": ""}, {"": "s3cret"}, {"A": "s3cret\0"}])
def test_what_cannot_be_a_variable_is_refused_without_being_shown(env):
    message = refusal(secrets.seal, {"env": env})
    assert "cannot be a variable" in message and "s3cret" not in message
