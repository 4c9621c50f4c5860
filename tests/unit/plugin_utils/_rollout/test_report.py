import pytest
from ansible_collections.fleetops.vllm.plugins.plugin_utils._reports import report
from ansible_collections.fleetops.vllm.plugins.plugin_utils._rollout.outcome import Failure, Outcome
from ansible_collections.fleetops.vllm.plugins.plugin_utils._rollout.plan import Plan


@pytest.mark.parametrize(
    ("failure", "summary"),
    [
        ("No vLLM.\nMore.", "No vLLM."),
        ("Refused:\n- The first.\n- The second.", "Refused: The first."),
        ("Refused:\n- These match no pin:\n    a.py", "Refused: These match no pin."),
    ],
)
def test_a_failure_is_one_whole_line_and_the_data_keeps_the_rest(failure, summary):
    built = report.build([Outcome("node", failure=Failure(failure))], Plan())
    assert built["lines"] == [f"node  failed  {summary}"]
    assert built["data"]["nodes"]["node"]["failure"] == failure
