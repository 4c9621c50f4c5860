import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base.blanking import Blanker
from ansible_collections.fleetops.vllm.plugins.module_utils._verify import evidence

from tests.support.records import release


def problems(log, size=1000, **texts):
    pieces = [log[start : start + size] for start in range(0, len(log), size)]
    return [each.splitlines()[0] for each in evidence.log_problems(pieces, release(**texts), Blanker({"A": "s3cret"}))]


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_a_forbidden_text_is_reported_once(size):
    log = b"INFO ready\nWARNING NaN s3cret\nWARNING NaN there\n\xff Inf"
    assert problems(log, size, forbid_log=["NaN", "Inf", "absent"], require_log=["ready"]) == [
        "The log has the forbidden text 'NaN': WARNING NaN ********",
        "The log has the forbidden text 'Inf': \ufffd Inf",
    ]


@pytest.mark.parametrize(
    "line",
    [
        "INFO logger.py:37] Received request cmpl-1: prompt: 'what is NaN?'",
        "(APIServer pid=7) INFO [logger.py:71] Generated response chatcmpl-1: output: 'NaN is', output_token_ids: [1]",
        "DEBUG Request cmpl-1 details: prompt: 'NaN', prompt_token_ids: [1]",
        "ERROR Error with model error=ErrorInfo(message='The model `NaN` does not exist.')",
        'INFO:     10.0.0.7:4711 - "GET /NaN HTTP/1.1" 404 Not Found',
    ],
)
def test_a_clients_text_is_no_evidence_either_way(line):
    assert problems(line.encode(), forbid_log=["NaN"]) == []
    assert "lacks the text 'NaN'" in problems(line.encode(), require_log=["NaN"])[0]


def test_an_allowed_text_lifts_its_own_lines_and_no_others():
    log = b"WARNING extra.so: undefined symbol: a\nERROR core.so: undefined symbol: b\n"
    forbidden = {"forbid_log": ["undefined symbol:"]}
    assert problems(log, **forbidden, allow_log=["undefined symbol:"]) == []
    (left,) = problems(log, **forbidden, allow_log=["extra.so"])
    assert left.endswith("core.so: undefined symbol: b")
