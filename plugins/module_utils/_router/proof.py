"""Asks a running router what its clients would."""

from __future__ import annotations

import json
import secrets

from .._base.errors import FleetError, refuse, tail
from .keeper import ask

ANSWER_SECONDS = 120
# One of each kind: a route that it parses, one that it only passes on, and its own. None would change anything.
GUARDED: dict[str, object] = {
    "/v1/models": None,
    "/v1/completions": {"model": "none", "prompt": "Hello", "max_tokens": 1},
    "/tokenize": {"prompt": "Hello"},
    "/workers": None,
    "/remove_worker?url=none": {},
}


def refuses_strangers(url: str) -> None:
    keys = {"without a key": "", "with a wrong key": secrets.token_hex(16)}
    answers = ((path, how, ask(url, path, key, body)[0]) for path, body in GUARDED.items() for how, key in keys.items())
    refuse(
        "The router does not refuse a client that lacks the key. Take vllm_router_runtime back to its default.",
        (f"{path} {how} got {status or 'no answer'}, and not 401." for path, how, status in answers if status != 401),
    )


def answers(url: str, key: str) -> str:
    """Returns the route that a server has answered through the router."""
    status, text = ask(url, "/v1/models", key, timeout=ANSWER_SECONDS)
    if status in (401, 403):
        raise FleetError(
            "The router runs, but a server refuses the key that it was given. Deploy the servers with this "
            "vllm_api_key, and run router.yml again."
        )
    try:
        model = json.loads(text)["data"][0]["id"]
    except (ValueError, LookupError, TypeError):
        raise _unanswered("/v1/models", status, text) from None
    request = {"model": model, "prompt": "Hello", "max_tokens": 1}
    status, text = ask(url, "/v1/completions", key, request, ANSWER_SECONDS)
    if status == 200:
        return "/v1/completions"
    if "extra_forbidden" in text:
        raise FleetError(
            "The router runs, but its servers refuse its requests: vllm-router adds fields of its own, and this vLLM "
            "accepts none that it does not know. Add the pack extra_fields to vllm_packs, and deploy. "
            f"A server said: {tail(text, 3)}"
        )
    if status in (400, 404, 405, 501):  # a model that does not generate
        return "/v1/models"
    raise _unanswered("/v1/completions", status, text)


def _unanswered(path: str, status: int, text: str) -> FleetError:
    return FleetError(
        f"The router runs, but {path} through it got {status or 'no answer'}: {tail(text, 3)}\n"
        "Run verify.yml, to see whether its servers answer by themselves."
    )
