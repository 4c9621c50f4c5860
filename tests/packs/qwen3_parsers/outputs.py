"""Model outputs, built from their meaning, and ways to cut them into chunks."""

import json

SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "count": {"type": "integer"}, "tags": {"type": "array"}},
}
TOOLS = [{"type": "function", "function": {"name": "write", "parameters": SCHEMA}}]

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<function=write>", "</function>", "</parameter>"]
WORDS = ["a", "é😀", "7", " ", "\n", "\n\n", "<", "</", "<tool", "</thin", ">", '"', "\\", "a < b"]


def call(name="write", **arguments):
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def prose(rng):
    return "x" + "".join(rng.choices(WORDS, k=rng.randrange(8))) + "x"


def well_formed(rng, opened):
    """An output, and the reasoning, content and calls that it stands for."""
    reasoning = prose(rng) if opened or rng.random() < 0.5 else ""
    content = prose(rng) if rng.random() < 0.6 else ""
    calls = [
        {"path": rng.choice(["", " ", "\n"]) + prose(rng) + rng.choice(["", "\n"]), "count": n, "tags": [prose(rng)]}
        for n in range(rng.randrange(4))
    ]
    thinking = ("" if opened else "<think>\n") + f"{reasoning}\n</think>\n\n" if reasoning else ""
    answer = "\n".join(filter(None, [content, *(call(**arguments) for arguments in calls)]))
    return thinking + answer, (reasoning, content, [("write", arguments) for arguments in calls])


def mangled(rng, opened):
    """A well-formed output with stray tags and gaps, perhaps cut off."""
    text, _ = well_formed(rng, opened)
    for _ in range(rng.randrange(4)):
        at = rng.choice([0, *(index + 1 for index, character in enumerate(text) if character in ">\n")])
        text = text[:at] + rng.choice(TAGS + WORDS) + text[at + rng.choice([0, 0, 1, 11, 12]) :]
    return text[: rng.randrange(len(text) + 1)] if rng.random() < 0.4 else text


def chunks_of(rng, text):
    """Some are empty, as when the engine holds back half a character."""
    longest = rng.choice([1, 3, 12, 80])
    chunks = []
    while text:
        size = rng.randint(0, longest)
        chunks.append(text[:size])
        text = text[size:]
    return chunks + [""] * (not chunks or rng.random() < 0.5)
