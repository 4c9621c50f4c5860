import sys

import pytest

from tests.support.pack_files import write_files, write_pack
from tests.support.user import User

pytestmark = pytest.mark.slow
DIFF = "--- /dev/null\n+++ b/vllm/new.py\n@@ -0,0 +1 @@\n+NEW = 1\n"


@pytest.mark.parametrize(
    ("library", "playbook"), [("jmespath", "deploy"), ("jmespath", "verify"), ("unidiff", "deploy")]
)
def test_a_missing_library_is_named_with_its_pip_command(host, home, tmp_path, library, playbook):
    user = User(host, home)
    hiding = write_files(tmp_path / "hiding", {"sitecustomize.py": f"import sys\nsys.modules[{library!r}] = None\n"})
    user.env["PYTHONPATH"] = str(hiding)
    pack = write_pack(tmp_path / "fix", [{"diff": {"src": "fix.diff"}}] * (library == "unidiff"), {"fix.diff": DIFF})
    host.variables["vllm_packs"] = [str(pack)]

    output = user.play(f"fleetops.vllm.{playbook}", status=2)
    assert f"lacks {library}" in output and " -m pip install jmespath unidiff`" in output
    assert sys.prefix in output.partition("Run `")[2].split()[0]
    assert "Traceback" not in output and not host.state.exists()
