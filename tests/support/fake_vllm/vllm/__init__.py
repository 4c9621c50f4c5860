"""A scriptable stand-in for vLLM, for injecting faults. It needs only the standard library.

A fault is switched on by its name in $FAKE_FAULTS (a node's or a release's environment) or in vllm/faults.txt (a
pack's file). `name=value` gives it a number.

    crash              exits while it loads              slow_start=S    loads silently for S seconds
    nonsense           answers with one character        slow=S          takes S seconds a token
    hang               completions never answer          fallback        logs a silent fallback
    die_on_request     exits with 0 at a completion      die_on_n        the same, only for n=2
    ignore_host        listens on 127.0.0.2 instead      no_auth         does not enforce its key
    no_done            streams end without [DONE]        log_key         logs its key
    log_secrets        logs $SECRET_* in four ways       flood=M         logs M MiB while it loads
    embeds             only embeds                       memory=N        fails past N prompt tokens at once
    thinks             gives log-probabilities, from toy.py, which has faults of its own
    reranks            only reranks                      no_chat         answers each chat with 400
    no_logprobs=N      answers them with status N        one_prefill     exits at a request with several prompts
    open_route         lists a route that needs no key   log_text        logs $FAKE_LOG
    no_guard           knows only its first key          log_requests    logs a hash of each path and body
    ignores_stop       and its kin: ignores_schema, loses_calls, miscounts, rambles, stream_loses_spaces
    keeps_its_length   refuses a request that has more words than --max-model-len
    second_port        also listens on another port of its host
    fill_disk          fills the disk of its working folder
    uncounted          /metrics does not show requests, as during a first prefill
    stubborn_worker    a worker leaves the session, and ignores SIGTERM
    foreign_worker     a worker imports the vllm in $FAKE_FOREIGN_SITE
"""

import os
from pathlib import Path

__version__ = "0.6.3"
CAPITAL = "Paris"

_file = Path(__file__).with_name("faults.txt")
_words = (os.environ.get("FAKE_FAULTS", "") + " " + (_file.read_text() if _file.exists() else "")).split()
FAULTS = {name: float(value or 1) for name, _, value in (word.partition("=") for word in _words)}
