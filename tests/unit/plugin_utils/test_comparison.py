import random
from dataclasses import replace

from ansible_collections.fleetops.vllm.plugins.plugin_utils._compare import page, results, variants
from ansible_collections.fleetops.vllm.plugins.plugin_utils._inputs import requests
from ansible_collections.fleetops.vllm.plugins.plugin_utils._inputs.variables import Variables
from ansible_collections.fleetops.vllm.plugins.plugin_utils._rollout.outcome import Comparison, Variant


def compared(**rates):
    tried = [
        Variant(name, name, rounds=[{"tokens_per_second": rate, "requests_per_second": 1} for rate in each])
        for name, each in rates.items()
    ]
    return results.data(Comparison("inventory", tried), "node")


def verdict(found):
    return found["variants"][0]["figures"]["tokens_per_second"]["verdict"]


def test_equal_variants_are_within_noise_and_a_real_difference_is_not():
    rng = random.Random(0)

    def verdicts(factor):
        def rounds(mean):
            return [rng.gauss(mean, 0.02 * mean) for _ in range(3)]

        return [verdict(compared(a=rounds(100 * factor), inventory=rounds(100))) for _ in range(300)]

    assert verdicts(1).count("within noise") >= 292
    assert verdicts(1.2).count("better") >= 295 and verdicts(0.8).count("worse") >= 295


def test_the_table_and_a_page_without_the_plotting_library(monkeypatch):
    found = compared(a=[120, 122], inventory=[100, 101])
    assert results.table(found)[1].split("  ")[-2].strip() == "121 ± 1 (+20%, better)"
    monkeypatch.setattr(page, "find_spec", lambda name: None)
    assert "pip install matplotlib" in page.render(found) and "121 ± 1" in page.render(found)


def test_a_variant_replaces_a_flag_in_any_spelling_and_can_unset_a_variable():
    base = requests.read(Variables({"vllm_args": {"max_num_seqs": 1, "seed": 0}, "vllm_env": {"A": "1", "B": "2"}}))
    base = replace(base, packs=["p"], packs_are_unset=False, force=True)
    variant = {"args": {"--max-num-seqs": 2}, "env": {"A": None}, "add_packs": ["q"]}
    own, inventory = variants.releases({"v": variant}, base).values()
    assert (own.server.args, own.env, own.packs) == ({"max-num-seqs": 2, "seed": 0}, {"B": "2"}, ["p", "q"])
    assert inventory == replace(base, force=False)
