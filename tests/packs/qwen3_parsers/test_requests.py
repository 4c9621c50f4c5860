"""What becomes of a request's fields on the way to the prompt, with the `openai` client."""

import openai
import pytest

from files.packs.qwen3_parsers.qwen3_parsers.messages import fit_system_messages, tidy
from tests.packs.qwen3_parsers.outputs import TOOLS
from tests.packs.qwen3_parsers.scripted import TEMPLATE, last_prompt, script
from tests.packs.qwen3_parsers.test_http import CODER, REASONING, Server

pytestmark = pytest.mark.slow

# As Qwen3.5's does, it lists the tools, and refuses a system message that is not the first.
ONE_SYSTEM = (
    "{% for message in messages[1:] if message.role == 'system' %}{{ raise_exception('Not first') }}{% endfor %}"
    "{% if not messages | selectattr('role', 'eq', 'user') | list %}{{ raise_exception('No user query') }}{% endif %}"
    "{% if tools %}{{ tools | tojson }}{% endif %}{% if reasoning_effort %}[{{ reasoning_effort }}]{% endif %}"
) + TEMPLATE
USER = {"role": "user", "content": "Hi"}
OPEN, CLOSED = "<think>\n", "<think>\n\n</think>\n\n"
ON, OFF = {"type": "enabled"}, {"type": "disabled"}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "integer"}}}


@pytest.fixture(scope="module")
def server(patched, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text(ONE_SYSTEM)
    return Server(patched, *REASONING, *CODER, "--chat-template", str(template))


def chat_prompt(server, messages=(USER,), **fields):
    server.process.run(script, [["Yes."]], "stop")
    server.client.chat.completions.create(model="qwen", messages=messages, extra_body=fields)
    return server.process.run(last_prompt)


def tokenize(server, messages=(USER,), **fields):
    root = server.client.with_options(base_url=str(server.client.base_url).removesuffix("v1/"))
    body = {"model": "qwen", "messages": list(messages), **fields}
    tokens = root.post("/tokenize", body=body, cast_to=object)["tokens"]
    return root.post("/detokenize", body={"model": "qwen", "tokens": tokens}, cast_to=object)["prompt"]


def prompt(server, messages=(USER,), **fields):
    """Requires the same of /tokenize."""
    made = chat_prompt(server, messages, **fields)
    assert tokenize(server, messages, **fields) == made
    return made


def system(content, role="system"):
    return {"role": role, "content": content}


def calling(arguments, **more):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "write", "arguments": arguments}, **more}]}


def test_system_messages_are_joined_at_the_start_if_the_template_needs_that(server):
    messages = [system("A"), system([{"type": "text", "text": "B"}]), USER, system("C", "developer"), USER]
    assert prompt(server, messages) == prompt(server, [system("A\n\nB\n\nC"), USER, USER])
    assert prompt(server, [USER, system("A")]) == prompt(server, [system("A"), USER])
    assert "Hi<|im_end|>\n<|im_start|>system\nC" in chat_prompt(server, messages, chat_template=TEMPLATE)
    drops_them = "{{ messages[0].content }}{% for each in messages if each.role == 'user' %}/{% endfor %}"
    assert chat_prompt(server, messages, chat_template=drops_them) == "A\n\nB\n\nC//"


def test_content_parts_pass_unharmed():
    text, image = {"type": "text", "text": "B"}, {"type": "image_url", "image_url": {"url": "data:,", "detail": "low"}}
    seen = {"role": "tool", "content": [image, text, image]}
    messages = tidy([system("A"), seen, system([image, text]), system([text, image])], pass_unknown=False)
    parts = [{**text, "text": "A"}, image, {**text, "text": "B\n\nB"}, image]
    assert fit_system_messages(messages, object(), "{{ raise_exception('Not first') }}") == [system(parts), seen]


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, "assistant\n"),
        ({"thinking": OFF}, CLOSED),
        ({"thinking": ON}, OPEN),
        ({"thinking": False}, CLOSED),
        ({"enable_thinking": False}, CLOSED),
        ({"chat_template_kwargs": {"enable_thinking": False}}, CLOSED),
        ({"reasoning_effort": "none"}, CLOSED),
        ({"reasoning_effort": "low"}, OPEN),
        ({"reasoning_effort": "low", "thinking": OFF}, CLOSED),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}, CLOSED),
    ],
    ids=str,
)
def test_the_switches_for_thinking(server, fields, ending):
    made = prompt(server, **fields)
    assert made.endswith(ending)
    assert "reasoning_effort" not in fields or made.startswith(f"[{fields['reasoning_effort']}]")


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        (calling({"count": 1}), 'write{"count": 1}'),
        (calling('{"count": 1}', index=0, id="a", type="function"), 'write{"count": 1}'),
        (calling(""), "write{}"),
        (calling(None), "write{}"),
        (calling("[]"), "write{}"),
        ({"content": "A", "tool_calls": None, "function_call": None, "annotations": [], "audio": None}, "A"),
        ({"content": None, "refusal": "No"}, "No"),
        ({"content": "A", "reasoning": "Hm."}, "<think>Hm.</think>A"),
        ({"content": "A", "reasoning": "Hm.", "reasoning_content": "Hm."}, "<think>Hm.</think>A"),
        ({"content": "A", "reasoning": "", "reasoning_content": "Hm."}, "<think>Hm.</think>A"),
    ],
    ids=str,
)
def test_an_earlier_turn(server, message, shown):
    result = {"role": "tool", "name": "write", "content": [{"type": "text", "text": "Done"}]}
    turns = f"assistant\n{shown}<|im_end|>\n<|im_start|>tool\nDone"
    assert turns in prompt(server, [USER, {"role": "assistant", **message}, result])


def test_fields_about_tools_leave_the_prompt_as_it_is(server):
    with_tools, without = prompt(server, tools=TOOLS), prompt(server)
    assert '"name": "write"' in with_tools
    assert "strict" not in with_tools
    for strict in (True, False):
        assert prompt(server, tools=[{"function": {**TOOLS[0]["function"], "strict": strict}}]) == with_tools
    for choice in ("none", "auto", None):
        assert chat_prompt(server, tools=TOOLS, tool_choice=choice) == with_tools
        assert chat_prompt(server, tools=[], tool_choice=choice) == chat_prompt(server, tool_choice=choice) == without


@pytest.mark.parametrize("ask", [chat_prompt, tokenize])
@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"thinking": OFF, "chat_template_kwargs": {"enable_thinking": True}}, "disagree on whether to think"),
        ({"chat_template_kwargs": {"enable_thinking": "false"}}, "Send true or false"),
        ({"thinking": {"type": "off"}}, "'enabled', 'adaptive' or 'disabled'"),
        ({"messages": [USER, calling("{")]}, r"The arguments of messages\[1\].tool_calls\[0\] are not JSON"),
        ({"messages": [{**USER, "contnet": "A"}]}, r"messages\[0\] has the field .*contnet"),
        ({"messages": [{**USER, "reasoning": "A", "reasoning_content": "B"}]}, "different texts"),
        ({"messages": [{**calling("{}"), "role": "user"}]}, "has tool_calls, but its role"),
        ({"messages": [system("A")]}, "No user query"),
        ({"messages": []}, "at least 1 item"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_prompt_that_cannot_be_made_is_refused(server, ask, fields, reason):
    with pytest.raises(openai.BadRequestError, match=reason):
        ask(server, **fields)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"thinking": OFF, "chat_template": "{{ '<think>' }}"}, "cannot switch thinking off"),
        ({"thinking": {**ON, "budget_tokens": 0}}, "at least 1"),
        ({"documents": [{"text": "A"}]}, "does not show documents"),
        ({"tool_choice": "required"}, "has no tools"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "read"}}}, "read.*is not in tools"),
        ({"tools": TOOLS, "tool_choice": {}}, "Field required"),
        ({"response_format": {"type": "json_schema"}}, "but no schema"),
        ({"response_format": SCHEMA, "guided_regex": "a"}, "each set the form"),
        ({"response_format": SCHEMA, "min_tokens": 5}, "min_tokens cannot go with"),
        (
            {"tools": [{"function": {"name": "wait", "strict": True}}], "parallel_tool_calls": False, "min_tokens": 5},
            "min_tokens cannot go with",
        ),
        ({"response_format": SCHEMA, "use_beam_search": True}, "use_beam_search cannot go with"),
        ({"response_format": SCHEMA, "continue_final_message": True, "add_generation_prompt": False}, "cannot go with"),
        ({"guided_json": "{"}, "guided_json is not JSON"),
        ({"guided_json": {"not": {}}}, "cannot enforce the keyword"),
        ({"guided_regex": "("}, "guided_regex cannot be enforced"),
        ({"guided_choice": []}, "no answer fits"),
        ({"guided_grammar": "start: /a/"}, "needs the package outlines"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_answer_that_cannot_be_promised_is_refused(server, fields, reason):
    with pytest.raises(openai.BadRequestError, match=reason):
        chat_prompt(server, **fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": TOOLS, "tool_choice": "required"},
        {"tools": TOOLS, "response_format": SCHEMA},
        {"tools": [{"function": {"name": "write", "strict": True}}]},
    ],
    ids=["required", "schema", "strict"],
)
def test_calls_are_guided_only_in_the_format_of_qwen3_coder(patched, fields):
    hermes = Server(patched, "--enable-auto-tool-choice", "--tool-call-parser", "hermes")
    with pytest.raises(openai.BadRequestError, match="--tool-call-parser qwen3_coder"):
        chat_prompt(hermes, **fields)
