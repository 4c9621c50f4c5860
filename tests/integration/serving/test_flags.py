"""What staging and the rehearsal make of the server's flags."""

import json
import os

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._engine import argv, reading

from tests.support.nodes import nvidia_smi
from tests.support.pack_files import refusal, write_pack
from tests.support.patch_node import edit
from tests.support.played_fleet import PlayedFleet

UNCLOSED = "{% for message in messages %}{{ message.content }}"
SOUND = UNCLOSED + "{% endfor %}"


def add_flags(node, *calls):
    path = node.site / "vllm/entrypoints/openai/api_server.py"
    last = "    args = parser.parse_args()\n"
    path.write_text(path.read_text().replace(last, "".join(f"    parser.add_argument({c})\n" for c in calls) + last))


def rehearse(node, *packs, **args):
    return node.rehearse(*packs, vllm_args=args)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"enforce_eagre": False}, "no flag enforce-eagre. Did you mean enforce-eager?"),
        ({"max_model_lne": 9}, "Did you mean max-model-len?"),
        ({"unheard_of": False}, "no flag unheard-of. Take it out of vllm_args"),
        ({"always": False}, "always: false does not turn it off in this vLLM. Nothing does"),
        ({"enforce_eager": "never"}, "enforce-eager is a switch. Set it to true or false"),
        ({"dtype": ["half", "full"]}, "dtype takes one value, and has 2"),
        ({"made_at_run": 1}, "Did you mean made-at-run-time?"),
        ({"chat_template": "/none.jinja"}, "names /none.jinja, which is no file"),
        ({"chat_template": UNCLOSED}, "The chat template in vllm_args does not compile. Line 1"),
        ({"tls_certfile": os.devnull}, f"TLS cannot use ssl-certfile {os.devnull}"),
        ({"socket": None, "uds": "/run/s"}, "uds makes the server listen on a socket file"),
        ({"chat_template": "./t.jinja"}, "depends on the working folder"),
    ],
)
def test_a_mistake_is_named_before_the_stop(node, args, message):
    add_flags(
        node,
        '"--always", action="store_true", default=True',
        '"-" * 2 + "made-at-run-time"',
        '"--tls-certfile", dest="ssl_certfile"',
    )
    assert message in refusal(lambda: rehearse(node, **args))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer_config.json", "chat_template.json"])
def test_the_models_own_template_must_compile_unless_another_replaces_it(node, name):
    (node.model / name).write_text(json.dumps({"chat_template": UNCLOSED}) if name.endswith("json") else UNCLOSED)
    assert f"{node.model / name} does not compile" in refusal(rehearse, node)
    mine = node.model.with_name("mine.jinja")
    mine.write_text(SOUND)
    assert rehearse(node, chat_template=str(mine))["result"] == "rehearsed"
    mine.write_text(UNCLOSED)
    assert f"{mine} does not compile" in refusal(lambda: rehearse(node, chat_template=str(mine)))


def test_a_template_is_judged_as_the_packs_leave_it(node):
    (node.model / "chat_template.jinja").write_text(SOUND)
    pack = write_pack(node.folder / "breaks", [edit("model:chat_template.jinja", "{% endfor %}", ".")])
    assert "chat_template.jinja does not compile" in refusal(rehearse, node, str(pack))


def test_a_server_claims_the_gpus_that_its_flags_name(fleet_of):
    pair = fleet_of(2, PlayedFleet)
    first, second = pair.hosts.values()
    for host in (first, second):
        add_flags(host, '"--device-ids"')
        nvidia_smi(host, 4)
    first.variables["vllm_args"] = {"device_id": "2,3", "tensor_parallel": 2}
    second.variables["vllm_args"] = {"tensor_parallel": 2}
    assert pair.play("deploy", check_mode=True).failed == []
    second.variables["vllm_args"] = {"device_id": "3"}
    assert "GPU 3 is also that of node2" in pair.play("deploy", check_mode=True).summary("node1")


@pytest.mark.slow
def test_a_pasted_commands_model_may_follow_a_flag(single):
    command = f"vllm serve --dtype float16 {single.node.model} --enforce-eager"
    env = [{"name": name, "value": value} for name, value in single.node.env.items()]
    assert single.deploy(1, vllm_command=command, vllm_model=None, vllm_env=env).results == {"node1": "deployed"}
    assert single.deploy(1, vllm_args={"dtype": "float16", "enforce_eager": True}).results == {"node1": "unchanged"}


@pytest.mark.slow
def test_a_server_whose_flags_were_stored_unread_keeps_running(node, monkeypatch):
    add_flags(node, '"--name", "--alias"')
    node.variables["vllm_args"] = {"alias": 1}
    with monkeypatch.context() as earlier:
        earlier.setattr(reading, "read", lambda args, dialect: reading.Flags(*[argv.normalise(args)] * 2))
        first = node.deploy()
    again = node.deploy()
    assert (again["release"], again["result"]) == (first["release"], "unchanged")
