"""Text, its end, stop strings, token counts and schemas. Each trial returns whether it has shown that firmly."""

from __future__ import annotations

from contextlib import suppress

from ..._base.json_text import parsed
from .. import replies, texts
from ..asking import Declined, Unsuitable
from ..replies import Reply
from .talk import (
    BRIEF,
    FORCED,
    QUESTIONS,
    SCHEMA,
    SPACE_MARKS,
    THINKING_FLAG,
    Excused,
    Talk,
    Wrong,
    refuse_empty,
    user,
)

_COUNTING = "Count from one to twenty: one, two, three,"


def _questions(talk: Talk) -> list[Reply]:
    return talk.asker.together(talk.ask, [talk.chat(question) for question in QUESTIONS])


def plain_text(talk: Talk) -> bool:
    for question in (next(iter(QUESTIONS)), "Repeat this: café, 你好"):
        for reply in talk.both(talk.chat(question, BRIEF // 2)):
            if SPACE_MARKS.search(reply.text) or (talk.model.eos and talk.model.eos in reply.text):
                raise Wrong(f"asked {question!r}, a client gets the tokenizer's own marks: {reply}")
    with suppress(Declined):  # not every server has these routes
        prompt = talk.asker.rendered(user("Who was Odrun?"))
        if "odrun" not in prompt.lower():
            raise Wrong(f"the chat template leaves out the question 'Who was Odrun?'. The model gets {prompt!r}")
    return True


def right_answers(talk: Talk) -> bool:
    question, answers = next(iter(QUESTIONS)), _questions(talk)
    refuse_empty(question, answers)
    shown = [reply.has_ended and word in reply.content.lower() for reply, word in zip(answers, QUESTIONS.values())]
    return talk.firmly(shown, f"asked {question!r}, a client gets {answers[0]}", answers)


def turns(talk: Talk) -> bool:
    messages = [{"role": "system", "content": "You are a gardener."}, *texts.CHAT]
    talk.ask(talk.chat("", 1, messages=messages))
    prompt = talk.asker.rendered(messages)
    for message in messages:
        if message["content"] not in prompt:
            raise Unsuitable(f"the template leaves out {message['content']!r}. The model gets {prompt!r}")
    return True


def natural_end(talk: Talk) -> bool:
    question, answers = next(iter(QUESTIONS)), _questions(talk)
    if talk.model.eos and not answers[0].has_ended:
        raw = talk.ask(talk.chat(question, skip_special_tokens=False))
        if raw.text.partition(talk.model.eos)[2]:
            raise Wrong(f"asked {question!r}, the model ends with {talk.model.eos}, and the answer goes on: {raw}")
    shown = [each.has_ended for each in answers]
    return talk.firmly(shown, f"asked {question!r}, a client gets {answers[0]}", answers)


def forced_end(talk: Talk) -> bool:
    """The model is made to choose each token that ends an answer."""
    ends = {talk.token(talk.model.eos) if talk.model.eos else None, *talk.model.eos_ids[:3]} - {None}
    if not ends:
        raise Unsuitable("the model's files name no token that ends an answer")
    for token in ends:
        body = {"prompt": "Hello", "max_tokens": 4, "logit_bias": {str(token): FORCED}}
        reply = talk.both({**body, "skip_special_tokens": False})[0]
        if not reply.has_ended:
            mark = str(talk.asker.post("/detokenize", {"tokens": [token]}).get("prompt"))
            if mark and reply.text.count(mark) > 1:
                raise Wrong(f"the model ends its answer with {mark}, and the answer goes on: {reply}")
            kind = Excused if talk.flags.get("speculative-config") else Unsuitable
            raise kind(f"made to choose {mark}, it answers {reply}")
    return True


def stop_strings(talk: Talk) -> bool:
    """Not past a chat's end or in its reasoning, where a parser's text is not the one that the engine stops in."""
    is_firm = True
    completion, *chats = talk.each_route(_COUNTING, BRIEF // 2)
    for body in ({**completion, "ignore_eos": True}, *chats):
        whole = talk.ask(body)
        text = whole.content.strip()
        stop = text[len(text) // 2 :][:5]  # which seldom begins or ends with a token
        if "messages" in body and (whole.reasoning.strip() or len(stop) < 3):
            continue
        if len(stop) < 3:
            raise Unsuitable(f"its answer is too short to stop: {whole}")
        for reply in talk.both({**body, "stop": [stop]}):
            if stop in reply.text or (not reply.has_ended and whole.text.startswith(reply.text + stop)):
                raise Wrong(f"with the stop string {stop!r}, a client gets {reply}")
            if not whole.text.strip().startswith(reply.text.strip()):  # a rounding has led it elsewhere
                is_firm = False
            elif not (reply.has_ended and reply.text.strip().endswith(text.partition(stop)[0].strip())):
                raise Unsuitable(f"with the stop string {stop!r}, a client gets {reply}, and without it {whole}")
    return is_firm


def token_counts(talk: Talk) -> bool:
    prompt, wanted = list(range(100, 107)), 5
    completion, *chats = talk.each_route(_COUNTING, wanted, ignore_eos=True)
    for body in ({**completion, "prompt": prompt}, *chats):
        plain, streamed = talk.pair(body)
        for reply in (plain, streamed):
            read = len(prompt) if "prompt" in body else plain.prompt_tokens or 1
            counts = [reply.prompt_tokens, reply.tokens, reply.total_tokens]
            ends_early = "messages" in body and reply.has_ended and (reply.tokens or wanted) < wanted
            if not ends_early and (counts != [read, wanted, read + wanted] or reply.endings != ["length"]):
                raise Wrong(
                    f"for a prompt of {read} tokens and max_tokens {wanted}, a client gets {reply}"
                    f"{', streamed' * (reply is streamed)}, with prompt, completion and total tokens of {counts}"
                )
    return True


def json_schema(talk: Talk) -> bool:
    shape = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    questions = ("Name a city.", "Which city is the capital of Italy? Answer in JSON.")
    first, second = (talk.each_route(each, BRIEF, response_format=shape)[-1] for each in questions)
    answers = talk.both(first)
    for reply in answers:
        if not reply.content.strip():
            raise Unsuitable(f"asked for JSON, a client gets {reply}")
        is_unfinished = reply.content.lstrip()[0] == "{" and not reply.has_ended  # a small model goes on with blanks
        if not (is_unfinished or replies.fits(parsed(reply.content), SCHEMA)):
            if talk.is_early_vllm:
                raise Unsuitable("this vLLM takes a json_schema and ignores it", is_news=True)
            # vLLM enforces a schema from the end of the reasoning, which a model that does not think never writes.
            kind = Unsuitable if talk.flags.get(THINKING_FLAG) and not reply.reasoning else Wrong
            raise kind(f"asked for JSON with one key, city, a client gets {reply}")
    answers = [answers[-1], talk.ask(second)]
    shown = [replies.fits(parsed(each.content), SCHEMA) for each in answers]
    return talk.firmly(shown, f"asked for JSON with one key, city, a client gets {answers[0]}", answers)
