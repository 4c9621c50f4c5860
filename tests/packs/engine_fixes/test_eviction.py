import random

import pytest


def evict_at_random(seed):
    """In vLLM's process."""
    from vllm.core.evictor_v2 import EvictionPolicy, make_evictor

    evictor, rng, held = make_evictor(EvictionPolicy.LRU), random.Random(seed), {}
    for step in range(5000):
        block, time = rng.randrange(40), step // 50 + rng.randrange(3)
        if block not in held:
            held[block] = time, -rng.randrange(1000)
            evictor.add(block, -block, -held[block][1], time)
        elif step % 3 == 0:
            held[block] = time, held[block][1]
            evictor.update(block, time)
        elif step % 3 == 1:
            del held[block]
            evictor.remove(block)
        else:
            block, content = evictor.evict()
            assert (content, held[block]) == (-block, min(held.values()))
            del held[block]
        assert evictor.num_blocks == len(held)
        assert len(evictor._heap) <= 4 * 40 + 1


@pytest.mark.slow
def test_the_oldest_block_goes_first_and_of_those_the_deepest(patched):
    patched.run(evict_at_random, 0)
