import pytest

from tests.packs.engine_fixes.gpu_engine_on_cpu import start_engine

pytestmark = pytest.mark.slow


def choices_agree(model):
    """Whether a stream's choices are the plain call's, in an engine that is set up as the server does it."""
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    engine = start_engine(model)
    engine.use_cached_outputs = True
    found = []
    for kind in (RequestOutputKind.DELTA, RequestOutputKind.FINAL_ONLY):
        params = SamplingParams(n=3, seed=1, max_tokens=12, ignore_eos=True, logprobs=1, output_kind=kind)
        engine.add_request(kind.name, "Hi", params)
        choices = [[], [], []]
        while engine.has_unfinished_requests():
            for output in (output for result in engine.step() for output in result.outputs):
                choices[output.index] += output.token_ids
        found.append(sorted(choices))
    return found[0] == found[1]


def test_streamed_choices_keep_their_places(patched, untouched, model):
    assert [process.run(choices_agree, model) for process in (patched, untouched)] == [True, False]
