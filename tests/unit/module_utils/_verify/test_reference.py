import json
import math
import struct

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._engine.tasks import Task
from ansible_collections.fleetops.vllm.plugins.module_utils._verify import pooled, reference
from ansible_collections.fleetops.vllm.plugins.plugin_utils._inputs import expressions

from tests.support.pack_files import write_files

CONFIG = {"model_type": "toy", "num_hidden_layers": 30, "hidden_size": 1}
LAYERS = {f"layers.{layer}.{part}": 1.0 for layer in range(30) for part in "qkvogud"}


def model(folder, tensors=LAYERS, shards=1, config=CONFIG, words=("a", "b")):
    files = {"config.json": json.dumps(config), "vocab.json": json.dumps({it: at for at, it in enumerate(words)})}
    for shard in range(shards):
        own = list(tensors.items())[shard::shards]
        places = {name: [4 * at, 4 * at + 4] for at, (name, _) in enumerate(own)}
        head = json.dumps({name: {"dtype": "F32", "shape": [1, 1], "data_offsets": it} for name, it in places.items()})
        data = b"".join(struct.pack("<f", value) for _, value in own)
        files[f"{shard}.safetensors"] = struct.pack("<Q", len(head)) + head.encode() + data
    return str(write_files(folder, files))


@pytest.mark.parametrize(
    ("other", "said"),
    [
        ({"shards": 3}, None),
        ({"tensors": dict.fromkeys(LAYERS, 2.0), "config": {**CONFIG, "quantization_config": {"bits": 4}}}, None),
        ({"tensors": {name: float(not name.startswith("layers.7.")) for name in LAYERS}}, "other weights: layers.7."),
        ({"words": ("b", "a")}, "another vocabulary"),
    ],
)
def test_a_model_is_known_however_its_files_are_split(tmp_path, other, said):
    expected = reference.fingerprint(model(tmp_path / "one"), {})
    found = list(reference.mismatches(expected, model(tmp_path / "other", **other), {}))
    assert [said in each for each in found] == [True] if said else found == []


def test_vectors_differ_by_their_cosine_and_length_and_scores_also_near_certainty():
    assert pooled.distance({"a": [1, 0]}, {"a": [math.cos(0.1), math.sin(0.1)]})[0] == pytest.approx(1 - math.cos(0.1))
    assert pooled.distance({"a": [1, 0]}, {"a": [2, 0]})[0] > 0.1
    of_wide_ones = ({"a": [math.cos(angle) / 4, math.sin(angle) / 4]} for angle in (0, 0.1))
    assert pooled.distance(*of_wide_ones)[0] == pytest.approx(1 - math.cos(0.1))
    assert pooled.distance({"a": [1, 0]}, {"a": [1, 0, 0]})[0] == 1
    assert pooled.distance({pooled.SCORES: [0.9999, 0.0001]}, {pooled.SCORES: [0.999, 0.001]})[0] > 0.01


def test_a_reranker_matches_the_pairs_that_it_scores_highest():
    scores = [float(row == column) for row in range(6) for column in range(6)]
    assert [pooled.matched({pooled.SCORES: each}, Task.RERANK) for each in (scores, [0.5] * 36)] == [6, 1]


def test_a_tokenizers_space_marks_are_garbage():
    assert expressions.is_garbage("\u0120it\u0120carries\u0120food\u0120to\u0120every\u0120cell")
