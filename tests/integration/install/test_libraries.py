import sys

import pytest

from tests.support.pack_files import write_files
from tests.support.user import User

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("playbook", ["deploy", "verify"])
def test_a_missing_library_is_named_with_its_pip_command(host, home, tmp_path, playbook):
    user = User(host, home)
    hiding = write_files(tmp_path / "hiding", {"sitecustomize.py": "import sys\nsys.modules['jmespath'] = None\n"})
    user.env["PYTHONPATH"] = str(hiding)
    host.variables["vllm_packs"] = []

    output = user.play(f"fleetops.vllm.{playbook}", status=2)
    assert "lacks jmespath" in output and " -m pip install jmespath`" in output
    assert sys.prefix in output.partition("Run `")[2].split()[0]
    assert "Traceback" not in output and not host.state.exists()
