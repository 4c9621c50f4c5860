"""upgrade_check on real vLLM releases, with git as the judge.

The pack has a step for each Python file that differs between two releases, so the later one has every step.
"""

import re
import shutil
from collections import Counter

import pytest

from tests.support import downloads
from tests.support.fleet import Fleet
from tests.support.pack_files import commit_all, git, write_pack

EARLIER, WRITTEN_FOR, MERGED = "0.33.0", "0.34.0", "0.35.0"


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    repository = tmp_path_factory.mktemp("repository")
    for version in (WRITTEN_FOR, MERGED):
        shutil.rmtree(repository / "vllm", ignore_errors=True)
        shutil.copytree(downloads.python_tree("vllm", version) / "vllm", repository / "vllm")
        commit_all(repository)
    sections = (b"\n" + git(repository, "diff", "--no-renames", "HEAD~")).rstrip(b"\n").split(b"\ndiff --git ")[1:]
    files = {f"{number}.patch": b"diff --git %s\n" % section for number, section in enumerate(sections)}
    return write_pack(tmp_path_factory.mktemp("pack"), [{"diff": {"src": name}} for name in files], files)


def git_applies(folder, *words):
    return git(folder, "apply", "--check", *words, check=False).returncode == 0


@pytest.mark.parametrize("version", [EARLIER, WRITTEN_FOR, MERGED])
def test_the_verdicts_agree_with_git(pack, tmp_path, version):
    site = downloads.python_tree("vllm", version)
    run = Fleet(tmp_path, 1).run("upgrade_check", vllm_packs=[str(pack)], vllm_upgrade_to=str(site))
    findings = run.data["nodes"]["node1"]["upgrade"]["findings"]
    verdicts = Counter(finding["verdict"] for finding in findings)
    print(version, dict(verdicts))
    assert len(findings) > 100
    if version == MERGED:
        assert verdicts == {"upstream": len(findings)}
    elif version == WRITTEN_FOR:
        assert set(verdicts) == {"applies", "new pins"}
    else:
        copy = shutil.copytree(site, tmp_path / "site")
        for number, finding in enumerate(findings):
            patch, first = pack / f"{number}.patch", finding.get("details", [""])[0]
            if finding["verdict"] == "upstream":  # the release between them added it, and the next took it back
                assert git_applies(copy, "--reverse", "-C1", patch), finding
            else:
                only_imports = re.match(r"\S+ imports ", first)
                assert git_applies(copy, patch) == bool(finding["verdict"] != "conflicts" or only_imports), finding
