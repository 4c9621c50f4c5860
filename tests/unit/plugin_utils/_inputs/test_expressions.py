from ansible_collections.fleetops.vllm.plugins.plugin_utils._inputs import expressions


class Tainted(str):
    """As a module's strings are before ansible-core 2.19."""

    def __str__(self):
        return self


def test_functions_take_the_strings_of_an_older_ansible():
    expression = Tainted("contains(lower(text), 'paris')")
    assert expressions.problem(expression) is None
    assert expressions.evaluate(expression, {"text": Tainted("Paris")}) is True
