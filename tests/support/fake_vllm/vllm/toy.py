"""A language model of forty words, whose odds are a hash of the whole context. The fault `thinks` switches it on."""

import math
import random
import re

from vllm import FAULTS

WORDS = [f" {first}{second}" for first in ("ba", "do", "fi", "lu", "me") for second in "lmnprstx"]
seen = set()


def split(text):
    return re.findall(r"\s*\S+", text)


def think(context, disturbance):
    own, other = random.Random("".join(context)), random.Random("".join(context) + "!")
    logits = [own.gauss(0, 1.5) + other.gauss(0, disturbance) + random.gauss(0, FAULTS.get("noisy", 0)) for _ in WORDS]
    total = math.log(sum(map(math.exp, logits)))
    return dict(sorted(((word, logit - total) for word, logit in zip(WORDS, logits)), key=lambda pair: -pair[1]))


def draw(top, request):
    if not request.get("temperature"):
        return list(top)["second_best" in FAULTS]
    words, mass = [], 0
    for word in list(top)[: request["top_k"] if request.get("top_k", -1) > 0 else None]:
        if mass < request.get("top_p", 1):
            words.append(word)
        mass += math.exp(top[word])
    words = words[request.get("top_p", 1) < 1 and "drops_best" in FAULTS :]
    return random.choices(words, [math.exp(top[word] / request["temperature"]) for word in words])[0]


def generate(prompt, request, index):
    context, tokens, tops = split(prompt), [], []
    is_cached = len(context) >= 16 and tuple(context[:16]) in seen
    seen.add(tuple(context[:16]))
    if is_cached and "no_prefixes" in FAULTS:
        raise RuntimeError("a cached prefix")
    for step in range(request["max_tokens"]):
        is_wrong = (
            ("forgets" in FAULTS and step and len(context) > 500)
            or ("crosses" in FAULTS and step and index == 1)
            or ("stale_cache" in FAULTS and is_cached and len(context) > 50)
            or ("bad_decode" in FAULTS and step)
        )
        top = think(context + tokens, 1 if is_wrong else FAULTS.get("drift", 0))
        penalty = FAULTS.get("firm_penalty") or request.get("presence_penalty", FAULTS.get("presence_penalty", 0))
        lowered = sorted(
            ((word, value - penalty * (word in tokens)) for word, value in top.items()), key=lambda p: -p[1]
        )
        tokens.append(draw(dict(lowered), request))
        tops.append(dict(list(top.items())[: request.get("top_logprobs") or request["logprobs"]]))
    return tokens, tops


def answer(request):
    if "messages" in request:
        tokens, tops = generate(str(request["messages"]) + " assistant:" * ("bad_template" in FAULTS), request, 0)
        lists = [[{"token": token, "logprob": value} for token, value in top.items()] for top in tops]
        steps = [{"token": token, "top_logprobs": each} for token, each in zip(tokens, lists)]
        return {"choices": [{"logprobs": {"content": steps}}]}
    prompts = request["prompt"] if isinstance(request["prompt"], list) else [request["prompt"]]
    done = [generate(prompt, request, index) for index, prompt in enumerate(prompts)]
    choices = [{"index": at, "logprobs": {"tokens": each[0], "top_logprobs": each[1]}} for at, each in enumerate(done)]
    return {"choices": choices, "usage": {"prompt_tokens": sum(len(split(prompt)) for prompt in prompts)}}
