import pytest
from ansible_collections.fleetops.vllm.plugins.plugin_utils._inputs.variables import Variables
from ansible_collections.fleetops.vllm.plugins.plugin_utils._reports import report
from ansible_collections.fleetops.vllm.plugins.plugin_utils._rollout.outcome import Failure, Outcome
from ansible_collections.fleetops.vllm.plugins.plugin_utils._rollout.plan import Plan


@pytest.mark.parametrize(
    ("failure", "summary", "below"),
    [
        ("No vLLM.\nMore.", "No vLLM.", ["    More."]),
        ("Refused:\n- The first.\n- The second.", "Refused: The first.", ["    - The second."]),
        ("Refused:\n- These match no pin:\n    a.py", "Refused: These match no pin.", ["        a.py"]),
    ],
)
def test_a_failure_is_one_whole_line_and_the_data_keeps_the_rest(failure, summary, below):
    built = report.build([Outcome("node", failure=Failure(failure))], Plan(), Variables({}))
    assert built["lines"] == [f"node  failed  {summary}", *below]
    assert built["data"]["nodes"]["node"]["failure"] == failure
