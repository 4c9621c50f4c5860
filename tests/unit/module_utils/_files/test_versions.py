"""The node's version comparison, against the `packaging` library that it cannot use."""

from ansible_collections.fleetops.vllm.plugins.module_utils._files import versions
from hypothesis import assume, given
from hypothesis import strategies as st
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from tests.support.patch_node import seeded


def joined(*choices):
    return st.tuples(*map(st.sampled_from, choices)).map("".join)


VERSIONS = joined(
    ["", "", "", "1!"],
    ["1", "1.0", "1.0.0", "1.0.1", "1.1", "0.9"],
    ["", "", "a1", "rc1", "rc2", "-beta.1", "c1", "pre1"],
    ["", "", ".post1", ".post2", "-1", ".rev1"],
    ["", "", ".dev0", ".dev1"],
    ["", "", "+corex.3.2.3", "+COREX-03_2.3", "+cpu"],
)


@seeded(500)
@given(VERSIONS, st.sampled_from(["==", "!=", "~=", "<", "<=", ">", ">="]), VERSIONS | joined(["1", "1.0"], [".*"]))
def test_agrees_with_packaging(version, sign, bound):
    try:
        specifier = SpecifierSet(sign + bound)
    except InvalidSpecifier:
        assume(False)
    assert versions.satisfies(version, str(specifier)) == specifier.contains(version, prereleases=True)


def test_a_vendors_build_meets_its_public_version():
    assert versions.satisfies("0.6.3+corex.3.2.3", "==0.6.3")
    assert not versions.satisfies("0.6.3", "==0.6.3+corex.3.2.3")
    assert versions.satisfies("nightly", "===nightly")
