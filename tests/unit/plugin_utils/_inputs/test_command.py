import json
import subprocess

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base.errors import FleetError
from ansible_collections.fleetops.vllm.plugins.module_utils._engine import argv
from ansible_collections.fleetops.vllm.plugins.plugin_utils._inputs import command_words as words
from ansible_collections.fleetops.vllm.plugins.plugin_utils._inputs import requests
from ansible_collections.fleetops.vllm.plugins.plugin_utils._inputs.variables import Variables
from hypothesis import given, settings
from hypothesis import strategies as st

MODULE = "-m vllm.entrypoints.openai.api_server"
PASTED = """\
# from the wiki
$PREFIX A=1 B='two words' vllm serve /m \\
  --max-model-len 8192 --rope-scaling '{"factor": 4.0}' \\
  --port=9000 --enforce-eager  # for now
"""


def staged(command, inventory=(), **others):
    given = {f"vllm_{name}": value for name, value in {"command": command, **others}.items()}
    request = requests.read(Variables({**given, "hostvars": {"": dict.fromkeys(inventory)}}))
    server = {name: getattr(request.server, name) for name in ("model", "host", "port", "args")}
    return {"python": request.interpreter, "env": request.env, **server}


@pytest.mark.parametrize("prefix", ["", "env", "export", "exec env", "nohup"])
@pytest.mark.parametrize(
    "saved",
    [
        str,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\\\n", "\\  \n"),
        lambda text: text.replace("\\\n", "\n"),
        lambda text: text.replace("\\\n  ", "\\ "),
        lambda text: text.replace(" \\\n  ", "\\\n  ").replace(" vllm", "\nvllm"),
        lambda text: text.replace("vllm serve", f"python3 -u {MODULE} --model"),
        lambda text: text.replace("vllm serve", "python -m vllm.entrypoints.cli.main serve --model"),
        lambda text: list(map(str, words.split(text))),
        lambda text: json.dumps(words.split(text)),
    ],
)
def test_every_way_to_paste_one_command(prefix, saved):
    assert staged(saved(PASTED.replace("$PREFIX", prefix))) == {
        "python": None,
        "env": {"A": "1", "B": "two words"},
        "model": "/m",
        "host": "127.0.0.1",
        "port": 9000,
        "args": {"--max-model-len": 8192, "--rope-scaling": {"factor": 4.0}, "--enforce-eager": True},
    }


@pytest.mark.parametrize(
    ("flags", "args"),
    [
        ("--served-model-name a 007 1e3 3", {"served-model-name": ["a", "007", "1e3", 3]}),
        ("--seed -1 --x=-y --empty= --util 0.90", {"seed": -1, "x": "-y", "empty": "", "util": "0.90"}),
        ("""--allowed-origins '["*"]' --x true --y NaN""", {"allowed-origins": '["*"]', "x": "true", "y": "NaN"}),
        ("--speculative-model [ngram] --lora-modules a=/a", {"speculative-model": "[ngram]", "lora-modules": "a=/a"}),
        ("--max_model_len=9 --a.b_c 1 --no-x", {"max-model-len": 9, "a.b_c": 1, "no-x": True}),
        ("""--t '$HOME; `x` | ~' --u "\\$a & b" --v a#b""", {"t": "$HOME; `x` | ~", "u": "$a & b", "v": "a#b"}),
        ("-tp 4 -pp=2 -O3", {"tensor-parallel-size": 4, "pipeline-parallel-size": 2, "-O3": True}),
    ],
)
def test_flags_become_what_vllm_args_would_hold(flags, args):
    assert argv.normalise(staged(f"vllm serve /m {flags}")["args"]) == argv.normalise(args)


def test_a_list_may_have_what_yaml_makes_of_numbers_and_json():
    found = staged(["vllm", "serve", "/a b", "--n", 4, "--j", {"a": None}, "--t", "$x > 'y'"])
    assert (found["model"], found["args"]) == ("/a b", {"--n": 4, "--j": {"a": None}, "--t": "$x > 'y'"})


PIECES = [
    "a",
    "-",
    "=",
    "a#",
    " ",
    "''",
    "' $x\\'",
    '"\\"\\\\\\$\\a\'"',
    '"a\\\nb"',
    "\\'",
    "\\$",
    "a\\ b",
    "\\\n",
    "'\n'",
]


@settings(deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(PIECES), max_size=8))
def test_words_are_those_of_a_shell(pieces):
    line = f"x{''.join(pieces)}z"
    printed = subprocess.check_output(["sh", "-c", f"printf '%s\\0' {line}"], text=True)
    assert words.split(line) == printed.split("\0")[:-1]


@pytest.mark.parametrize(
    ("program", "python", "expected"),
    [
        (f"python3 {MODULE}", None, None),
        (f"python3.10 {MODULE}", None, "python3.10"),
        (f"python3.10 {MODULE}", "/mine", "/mine"),
        (f"/opt/bin/python {MODULE}", None, "/opt/bin/python"),
        (f"/opt/bin/python {MODULE}", "/opt/bin/python", "/opt/bin/python"),
        ("/opt/bin/vllm serve", None, "/opt/bin/python3"),
        ("/opt/bin/vllm serve", "/mine", "/mine"),
    ],
)
def test_the_interpreter(program, python, expected):
    assert staged(program, python=python)["python"] == expected


@pytest.mark.parametrize(
    "command",
    [
        "A=1 vllm serve --port 9 /m --dtype=half",
        "A=1 vllm serve --dtype=half /m --por 9",
        "env -- A=1 vllm serve --dtype half --port=9 /m",
        ["A=1", "--model", "/m", "--dtype", "half", "--port", 9],
        {"env": [{"name": "A", "value": "1"}], "args": ["--model", "/m", "--dtype", "half", "--port", 9]},
        {"env": {"A": 1}, "args": ["/m", "--dtype", "half", "--port", 9]},
        {"env": {"A": 1}, "args": ["vllm", "serve", "/m", "--dtype", "half", "--port", 9]},
        {"env": {"A": 1}, "command": ["vllm"], "args": ["serve", "/m", "--dtype", "half", "--port", 9]},
    ],
)
def test_the_model_need_not_come_first_and_an_images_arguments_need_no_program(command):
    found = staged(command)
    assert [found[name] for name in ("model", "port", "args", "env")] == ["/m", 9, {"--dtype": "half"}, {"A": "1"}]


@pytest.mark.parametrize("command", [None, ["--model", "/m"]])
def test_the_environment_may_be_a_list_of_names_and_values(command):
    assert staged(command, env=[{"name": "A", "value": "1"}, {"name": "B"}])["env"] == {"A": "1", "B": ""}


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (["A=s3cret"], "Item 1 of vllm_env must have a `name` and a `value`"),
        ([{"name": "A"}, {"name": "B", "valueFrom": {}}], "Item 2 of vllm_env"),
        ([{"name": "A"}, {"name": "A"}], "vllm_env sets A twice"),
        (7, "vllm_env is no mapping, and no list"),
    ],
)
def test_an_environment_of_another_shape_is_refused(env, message):
    with pytest.raises(FleetError, match=message) as refusal:
        staged(None, env=env)
    assert "s3cret" not in str(refusal.value)


def test_the_other_variables_add_to_it():
    found = staged("A=1 vllm serve --x 1 --port 9", ["vllm_port"], env={"B": 2}, model="/m", args={"y": 2}, port=9)
    assert (found["env"], found["model"], found["args"]) == ({"A": "1", "B": 2}, "/m", {"--x": 1, "y": 2})


@pytest.mark.parametrize(
    ("command", "beside", "message"),
    [
        ("vllm serve /m --a-b 1 --a_b=1", {}, "sets a-b twice"),
        ("vllm serve /m -tp 2 --tensor-parallel-size 2", {}, "sets tensor-parallel-size twice"),
        ("vllm serve /m --x --no-x", {}, "sets x twice"),
        ("vllm serve /m --model /m", {}, "sets model twice"),
        ("A=1 A=2 vllm serve /m", {}, "sets A twice"),
        ("vllm serve /m", {"model": "/m"}, "sets the model, and so does vllm_model"),
        ("vllm serve /m --no-a-b", {"args": {"a_b": True}}, "sets a-b, and so does vllm_args"),
        ("A=1 vllm serve /m", {"env": {"A": 2}}, "sets A, and so does vllm_env"),
        (f"/a/python {MODULE}", {"python": "/b/python"}, "the interpreter, and so does vllm_python"),
        ("vllm serve /m --port 1", {"port": 2}, "--port 1, and vllm_port is 2"),
        ("vllm serve /m --host 0.0.0.0", {"inventory": ["vllm_host"]}, "vllm_host is 127.0.0.1"),
        ("vllm serve --port 1 /m /n", {}, "gives --port 3 values"),
        ("vllm serve /m --port 1 /n", {}, "a word after --port"),
        ("vllm serve /m --api-k s3cret", {}, "Set vllm_api_key"),
        ({"command": ["vllm", "serve"], "env": [{"name": "HF_TOKEN", "value": "s3cret"}]}, {}, "vllm_secret_env"),
        ("vllm serve /m --port x", {}, "--port x. Give a number"),
        ("vllm serve /m --api-key s3cret", {}, "Set vllm_api_key"),
        ("vllm serve /m --hf_token=s3cret x", {}, "vllm_secret_env"),
        ("VLLM_API_KEY=s3cret vllm serve /m", {}, "Set it with vllm_api_key"),
        ("HF_TOKEN=s3cret vllm serve /m", {}, "Set it with vllm_secret_env"),
        ("vllm serve /m --config a.yml", {}, "config does not belong"),
        ("vllm serve $MODEL", {}, r"has \$MODEL, and no shell"),
        ('PATH="/a:${PATH}" vllm serve /m', {}, r"has \${PATH}"),
        ("vllm serve $(pwd)", {}, r"has \$\("),
        ("vllm serve /m --t $'a'", {}, r"has \$'"),
        ("vllm serve `pwd`", {}, "has `"),
        ("vllm serve --model=~/m", {}, "starts with ~"),
        ("vllm serve /m > log 2>&1 &", {}, "has >, and is never given to a shell"),
        ("cd /a && vllm serve /m", {}, "has &&"),
        ("vllm serve /m --x\necho done", {}, "a second command"),
        ("vllm serve /m \\\n --api-key 's3cret", {}, "' on line 2 that is never closed"),
        ('vllm serve /m --j {"a":1}', {}, "JSON outside quotes"),
        ("vllm serve /m \u2013port 1", {}, r"U\+2013"),
        ("vllm serve /m /n", {}, "a word after the program"),
        (f"python {MODULE} /m", {}, "a word after the program"),
        (["vllm", "serve", "/m", "--port 1"], {}, "one item for each word"),
        (["vllm serve /m --api-key s3cret"], {}, "one item for each word"),
        (["vllm", "serve", "/m", "--x", True], {}, "YAML has read as true"),
        ("[vllm, serve]", {}, "no JSON"),
        ("docker compose up", {}, "the program docker"),
        ("python launch_server.py", {}, "the program python, and does not start"),
        ("vllm chat", {}, "the program vllm, and does not start"),
        ("bin/vllm serve /m", {}, "depends on the working folder"),
        ("A=1", {}, "no program"),
        ([], {}, "no program"),
        ({"a": 1}, {}, "as text, or a list"),
        pytest.param("x" * (words.LIMIT + 1), {}, "more than 1048576 characters", id="long"),
    ],
)
def test_refusals(command, beside, message):
    with pytest.raises(FleetError, match=f"^vllm_command .*{message}") as refusal:
        staged(command, **beside)
    assert "s3cret" not in str(refusal.value)
