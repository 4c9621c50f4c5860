"""A client that keeps asking while a rollout goes on."""

import threading
from contextlib import contextmanager

import openai

PROMPT = "The capital of Italy is Rome. The capital of France is"


def ask(client):
    return client.completions.create(model="smollm2", prompt=PROMPT, temperature=0, max_tokens=4).choices[0].text


@contextmanager
def steady_requests(client, most=1500, pause=1):
    """Yields the list of answers and errors, which grows by one request at a time."""
    outcomes, stop = [], threading.Event()

    def send():
        while len(outcomes) < most and not stop.wait(pause):
            try:
                outcomes.append(ask(client))
            except openai.OpenAIError as error:
                outcomes.append(error)

    sender = threading.Thread(target=send)
    sender.start()
    try:
        yield outcomes
        assert sender.is_alive(), "The requests ended before the rollout did."
    finally:
        stop.set()
        sender.join()
