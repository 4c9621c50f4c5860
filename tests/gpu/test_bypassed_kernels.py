"""A release whose kernels are bound, but not called, fails verification."""

import hashlib
import json

import pytest

from tests.support.gpu_node import PACKS, PRISTINE_SITE, Node

pytestmark = pytest.mark.slow

APPENDED = {
    "vllm/_custom_ops.py": "from vllm.hot_path.reference import rms_norm\n",
    "vllm/attention/ops/paged_attn.py": """
def _own_way_when_long(query, *args, _through_ops=PagedAttention.forward_decode, **kwargs):
    return query.clone() if args[4] > 32768 else _through_ops(query, *args, **kwargs)

PagedAttention.forward_decode = staticmethod(_own_way_when_long)
""",
}


def test_a_rebound_op_and_a_long_context_that_leaves_the_ops_are_reported(seeded_model, tmp_path, capsys):
    pack = tmp_path / "bypass"
    pack.mkdir()
    steps = [{"append": {"path": path, "content": content}} for path, content in APPENDED.items()]
    (pack / "pack.yml").write_text(json.dumps({"format": 1, "name": "bypass", "steps": steps}))
    pins = (f"{hashlib.sha256((PRISTINE_SITE / path).read_bytes()).hexdigest()}  {path}\n" for path in APPENDED)
    (pack / "pins.sha256").write_text("".join(pins))
    node = Node(tmp_path, seeded_model)
    with pytest.raises(AssertionError, match=r"deploy\.yml failed"):
        node.deploy({"max_model_len": 40000}, packs=[*PACKS, str(pack)])
        node.stop()  # a deploy that fails, as it should, stops the server itself
    report = capsys.readouterr().out
    assert "Check hot_path_called failed" in report
    assert "Check paged_attention_v2_longer_context_called failed" in report
    assert "Check paged_attention_v2_long_context_called failed" not in report
