from ansible_collections.fleetops.vllm.plugins.plugin_utils._supply import transfer

from tests.support.pack_files import refusal


def test_a_full_disk_on_the_controller_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(transfer.tempfile, "NamedTemporaryFile", lambda dir: open("/dev/full", "wb"))  # noqa: SIM115
    message = refusal(transfer.along, None, {"a" * 64: b"content"}, "parcel")
    assert "No space left" in message and "ANSIBLE_LOCAL_TEMP" in message
