"""Binaries are not reproducible, so one release may have several records."""

import shutil

import pytest

from tests.integration.serving.test_stored_state import beside, releases, results, version


@pytest.mark.slow
def test_a_kernel_that_is_built_again_is_the_one_that_serves_beside(fleet):
    """The release keeps its id, and gets a second record with another view."""
    beside(fleet.node)
    variables = version(fleet, 1)
    first = releases(fleet.play("deploy", **variables))
    shutil.rmtree(fleet.node.state / "kernels")
    again = fleet.play("deploy", **variables)
    assert (results(again), releases(again)) == ({"deployed"}, first)
