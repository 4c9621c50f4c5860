"""A bounded stream of requests, for tests that change a fleet under load."""

import threading
from contextlib import contextmanager

PROMPT = "The capital of Italy is Rome. The capital of France is"


def ask(client):
    return client.completions.create(model="smollm2", prompt=PROMPT, temperature=0, max_tokens=4).choices[0].text


@contextmanager
def traffic(request, clients=4, most=2000, pause=0.05):
    """Calls `request` again and again. Yields the list of what it has returned or raised."""
    outcomes, stop = [], threading.Event()

    def send():
        while len(outcomes) < most and not stop.wait(pause):
            try:
                outcomes.append(request())
            except Exception as error:
                outcomes.append(error)

    senders = [threading.Thread(target=send) for __ in range(clients)]
    for sender in senders:
        sender.start()
    try:
        yield outcomes
        assert all(sender.is_alive() for sender in senders), "The requests ended before the rollout did."
    finally:
        stop.set()
        for sender in senders:
            sender.join()
