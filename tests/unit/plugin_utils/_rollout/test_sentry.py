import os
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from ansible_collections.fleetops.vllm.plugins.plugin_utils._rollout import sentry

from tests.support.fleet import is_alive, wait_for


@pytest.fixture(autouse=True)
def under_nohup():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    yield
    signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize("is_slim", [False, True])
@pytest.mark.parametrize("ending", ["the call returns", "the post is gone"])
def test_a_sentry_stands_as_long_as_its_call_and_leaves_no_process(tmp_path, monkeypatch, is_slim, ending):
    monkeypatch.setattr(sentry, "SENDING_SECONDS", 0 if is_slim else 60)
    post, noted = tmp_path / "post", tmp_path / "pids"
    call = ["sh", "-c", 'echo $$ $PPID > "$0.new"; mv "$0.new" "$0"; exec sleep 60', noted]
    sentry.place(
        post, SimpleNamespace(call_apart=lambda args: subprocess.run(call, capture_output=True, check=False)), {}
    )
    wait_for(noted.exists)
    ssh, own = map(int, noted.read_text().split())
    wait_for(lambda: (b"sentry.py\0" + os.fsencode(post) in Path(f"/proc/{own}/cmdline").read_bytes()) == is_slim, 10)
    assert sentry.stands(post) and is_alive(ssh)
    os.kill(ssh, signal.SIGKILL) if ending == "the call returns" else post.unlink()
    wait_for(lambda: not (is_alive(own) or is_alive(ssh) or sentry.stands(post)), 10)
    os.waitpid(own, 0)
