"""The probes against the stand-in's toy model, without HTTP."""

import importlib.util
import json
import math
import random
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._verify import (
    baseline,
    numerics,
    reference,
    sampler,
    samples,
    texts,
)
from ansible_collections.fleetops.vllm.plugins.module_utils._verify.agreement import Probes, Wanted
from ansible_collections.fleetops.vllm.plugins.module_utils._verify.asking import Asker
from ansible_collections.fleetops.vllm.plugins.module_utils._verify.clients.talk import Subject
from ansible_collections.fleetops.vllm.plugins.plugin_utils._judge import references

from tests.support.fleet import FAKE_VLLM

FLOAT32 = numerics.of("/m", "one", {"dtype": "float32"}, "cpu")
USUAL, NO_FILES = Wanted(), numerics.read_checkpoint(None, {})


@pytest.fixture
def probe(monkeypatch):
    def run(old=None, known=FLOAT32, wanted=USUAL, flags=None, has_gpu=False, spoil=None, is_gentle=False, **faults):
        monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(FAULTS=faults))
        spec = importlib.util.spec_from_file_location("toy", FAKE_VLLM / "vllm/toy.py")
        toy, sent = importlib.util.module_from_spec(spec), []
        spec.loader.exec_module(toy)

        def send(request, timeout):
            sent.append(request["body"])
            if not request["path"].endswith("completions"):
                return {"status": 404, "body": ""}
            answer = {"status": 200, "body": toy.answer({"logprobs": 1, **request["body"]})}
            return (spoil and spoil(request["body"], answer["body"])) or answer

        random.seed(0)
        subject = Subject(known, NO_FILES, {"max_model_len": 800}, has_gpu=has_gpu, is_in_service=is_gentle)
        asker = Asker(SimpleNamespace(send=send), {"max-num-seqs": 1, **(flags or {})}, 1)
        probes = Probes(asker, subject, old and old.own, wanted)
        probes.run()
        probes.sent, probes.failed = sent, [problem.split("'")[1] for problem in probes.found.problems]
        return probes

    return run


@pytest.mark.parametrize(
    ("fault", "name"),
    [
        ("forgets", "decoding and prefill at a long context"),
        ("bad_decode", "decoding and prefill at a short context"),
        ("crosses", "alone and in a batch"),
        ("stale_cache", "a cached prefix"),
        ("drops_best", "sampling with top-p"),
        ("second_best", "sampling at temperature 0"),
    ],
)
def test_a_first_deploy_is_compared_with_itself_whatever_change_is_expected(probe, fault, name):
    assert probe(wanted=Wanted(expect_change=True), **{fault: 1}).failed[0] == name


def test_a_right_server_passes_every_probe_and_no_prompt_is_scored(probe):
    again = probe(probe())
    assert (again.failed, again.found.notes, len(again.found.sizes)) == ([], [], 7)
    assert not any({"echo", "prompt_logprobs", "n"} & set(body) for body in again.sent)


def test_on_a_gpu_prefill_also_rereads_the_first_tokens_after_the_long_prompt(probe):
    on_gpu, on_cpu = probe(has_gpu=True), probe()
    (decoded,) = on_gpu.own.long.values()
    ends = [body["prompt"].rpartition("Ysolde")[2] for body in on_gpu.sent if "Ysolde" in str(body.get("prompt"))]
    assert {"".join(decoded.tokens[:count]) for count in (1, 2, 3)} <= set(ends)
    assert (on_gpu.failed, len(on_gpu.sent)) == ([], len(on_cpu.sent) + 3)


def test_a_gentle_probe_meets_no_cached_prefix_and_no_long_prompt(probe):
    gentle = probe(is_gentle=True, no_prefixes=1)
    assert max(len(json.dumps(body.get("prompt"))) for body in gentle.sent) < 1500
    assert not any(isinstance(body.get("prompt"), list) for body in gentle.sent)


@pytest.mark.parametrize("fault", ["presence_penalty", "firm_penalty"])
def test_a_servers_own_penalty_fails_nothing_even_if_no_request_can_turn_it_off(probe, fault):
    assert probe(probe(), **{fault: 1.5}).failed == []


def refusing(part, status):
    return lambda body, answer: part in json.dumps(body) and {"status": status, "body": "no"}


@pytest.mark.parametrize(
    ("part", "name"),
    [("top_logprobs", "a chat's log-probabilities"), ("notebook", "a cached prefix"), ("Ledger", "a long context")],
)
def test_a_refused_probe_fails_unless_that_was_meant_or_known(probe, part, name):
    old, expected, spoil = probe(), Wanted(expect_change=True), refusing(part, 400)
    assert f"'{name}' failed" in probe(old, spoil=spoil).found.problems[0]
    assert f"'{name}'" in probe(old, wanted=expected, spoil=refusing(part, 500)).found.problems[0]
    meant = probe(old, wanted=expected, spoil=spoil)
    assert meant.failed == probe(meant, spoil=spoil).failed == []


def test_on_a_first_deploy_only_a_model_with_a_template_must_chat(probe):
    spoil = refusing("messages", 400)
    base = probe(spoil=spoil)
    assert (base.failed, base.found.notes) == ([], [])
    assert probe(known=replace(FLOAT32, has_template=True), spoil=spoil).failed == ["a chat"]


@pytest.mark.parametrize("top", [{"": -0.1, "\ufffd": -3}, {" bal": math.nan, " bam": math.nan}])
def test_a_long_context_that_gives_no_words_or_no_numbers_fails(probe, top):
    def spoil(body, answer):
        if "Ledger" in body.get("prompt", ""):
            count = body["max_tokens"]
            answer["choices"][0]["logprobs"] = {"tokens": [next(iter(top))] * count, "top_logprobs": [top] * count}

    assert "a long " in probe(probe(), spoil=spoil).failed[0]


def test_limits_follow_the_dtype_and_the_old_releases_noise(probe):
    coarse = replace(FLOAT32, dtype="bfloat16")
    assert "fixed prompts" in probe(probe(), drift=0.07).failed
    assert probe(probe(known=coarse), known=coarse, drift=0.07).failed == []
    noisy = probe(noisy=0.05)
    assert noisy.failed and probe(noisy, noisy=0.05).failed == []
    assert probe(probe(), wanted=Wanted(limit=0.05), drift=0.07).failed == []


def test_another_model_is_reported(probe):
    new = probe(probe(), numerics.of("/other", "two", {"dtype": "float"}, "nvidia"), drift=1)
    assert new.failed == [] and new.found.notes[0].endswith("(new model)")


@pytest.mark.parametrize("flags", [{"dtype": "bfloat16"}, {"dtype": "float", "kv-cache-dtype": "fp8"}])
def test_another_dtype_or_quantisation_is_held_to_the_coarser_limit_in_both_directions(probe, flags):
    coarse = numerics.of("/m", "one", flags, "nvidia")
    assert probe(probe(), coarse, drift=0.07).failed == probe(probe(known=coarse), drift=0.07).failed == []
    assert "fixed prompts" in probe(probe(), coarse, drift=1).failed


def test_a_copy_of_the_model_elsewhere_and_a_rope_flag_excuse_nothing(probe):
    moved = numerics.of("/other", "one", {"dtype": "float32", "rope-theta": 1}, "cpu")
    assert "fixed prompts" in probe(probe(), moved, drift=1).failed


def test_only_the_flag_excuses_a_chat_that_differs(probe):
    old = probe()
    assert probe(old, bad_template=1).failed == ["a chat"]
    assert probe(old, replace(FLOAT32, template="new.jinja"), bad_template=1).failed == []


def test_a_reference_holds_another_template_to_its_chat_and_names_what_it_could_not_compare(probe):
    trusted = reference.of("a node", reference.Fingerprint(), probe().own)
    other = probe(known=replace(FLOAT32, template="new.jinja"), bad_template=1)
    assert "The probe 'a chat' failed" in next(references.against_file(trusted, other.own, other.found, None))
    same = probe()
    shorter = replace(same.own, long={"of fewer lines": next(iter(same.own.long.values()))})
    assert not list(references.against_file(trusted, shorter, same.found, None))
    assert same.found.notes == ["Not compared with vllm_reference: a long prompt"]


def test_a_request_that_is_too_long_is_excused_only_by_a_context_that_was_or_is_kept_short(probe):
    def spoil(body, answer):
        return "Ledger" in json.dumps(body) and {"status": 400, "body": "This model's maximum context length is 9."}

    assert probe(spoil=spoil).failed == []
    assert probe(probe(), spoil=spoil, flags={"max-model-len": 800}).failed == ["a long context"]


def test_a_server_is_asked_for_no_more_log_probabilities_than_it_allows(probe):
    few = probe(flags={"max-logprobs": 5})
    assert max(body.get("logprobs", 0) for body in few.sent) == 5 and few.failed == []
    assert "Not compared: any answers" in probe(flags={"max-logprobs": 1}).found.notes[0]


def test_a_release_that_foresees_the_text_better_passes_and_the_reverse_fails(probe):
    worse, better = probe(), probe()
    for window in texts.WINDOWS:
        name = next(name for name, each in better.own.fixed.items() if each.prompt == window.prompt[-120:])
        better.own.fixed[name].tops[0][window.sequel[:3]] = -1
    assert better._excuse(worse.own, better.own) == "it predicts the fixed text better"
    assert worse._excuse(better.own, worse.own) is None


def test_the_distance_is_the_kl_divergence_and_ignores_what_only_looks_alike():
    one, other = {"a": math.log(0.5), "b": math.log(0.5)}, {"a": math.log(0.6), "b": math.log(0.4)}
    assert samples.distance(one, other) == pytest.approx(0.02027, abs=1e-5)
    assert samples.distance({**one, "": -9}, {**one, "": -5, "\ufffd": -4}) == 0


def test_a_right_sampler_raises_no_false_alarm_and_a_greedy_one_is_found():
    rng, best = random.Random(0), [(str(at), math.log(0.2 / (at + 1))) for at in range(20)]
    for setting, count in ((sampler.Setting("", 0.25, 5), 5), (sampler.Setting("", top_p=0.333), 3)):
        for _ in range(300):
            weights = [math.exp((value + rng.gauss(0, 0.04)) / setting.temperature) for _, value in best[:count]]
            assert not list(sampler.judge(best, setting, rng.choices("01234"[:count], weights, k=sampler.DRAWS)))
    assert list(sampler.judge(best, sampler.Setting("", top_k=3), ["0"] * 64))


def test_the_dtype_of_auto_and_experts_come_from_the_models_configuration(tmp_path):
    (tmp_path / "config.json").write_text('\ufeff{"text_config": {"dtype": "float16", "num_experts": 256}}')
    assert numerics.of(str(tmp_path), None, {}, "corex").limit(0) == pytest.approx(0.006)
    assert numerics.of("org/name", None, {}, "nvidia").dtype == "bfloat16"


def test_tokens_that_are_given_as_their_ids_are_not_sent_back_as_text(probe):
    def as_ids(request, answer):
        for choice in answer["choices"] if "prompt" in request else ():
            odds = choice["logprobs"]
            odds["tokens"] = [f"token_id:{token}" for token in odds["tokens"]]
            odds["top_logprobs"] = [{f"token_id:{token}": top[token] for token in top} for top in odds["top_logprobs"]]

    found = probe(spoil=as_ids)
    assert found.failed == [] and "token_id:" not in json.dumps(found.sent)


def test_new_weights_may_answer_otherwise_but_not_predict_real_text_much_worse(probe):
    old, tuned = probe(known=replace(FLOAT32, architecture="toy")), replace(FLOAT32, content="two", architecture="toy")
    assert probe(old, tuned, drift=0.5).found.notes[0].endswith("(new weights)")
    for window in texts.WINDOWS:
        old.own.fixed[baseline.key(window.prompt)].tops[0][window.sequel[:3]] = -1
    assert "the new weights predict real text worse" in probe(old, tuned, drift=0.5).found.problems[0]
    assert probe(old, replace(tuned, architecture="other"), drift=0.5).failed == []


def test_a_new_configuration_of_the_same_weights_excuses_nothing(probe):
    old, new = (replace(FLOAT32, weights="same", numbers=name) for name in ("one", "two"))
    wrong = probe(probe(known=old), new, drift=0.5)
    assert "fixed prompts" in wrong.failed and wrong.found.matches == []
