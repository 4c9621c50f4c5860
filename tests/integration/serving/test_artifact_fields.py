"""The fields of a run's artifact that the manual of the second release shows. Workflows of users read them."""

EVERY_NODE = {"result", "summary", "release", "health"}


def test_each_is_there(trio):
    deployed, status, failed = trio.deploy(2, vllm_label="two"), trio.play("status"), trio.deploy(3, "nonsense")
    assert (deployed.data["label"], deployed.data["failed"], failed.data["failed"]) == ("two", [], ["node1"])
    assert EVERY_NODE | {"differences", "payloads", "speed"} <= set(deployed.data["nodes"]["node1"])
    assert EVERY_NODE | {"status"} <= set(status.data["nodes"]["node1"])
    assert EVERY_NODE | {"failure"} <= set(failed.data["nodes"]["node1"])
