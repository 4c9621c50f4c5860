"""Chats with images in vLLM's engine, against transformers 5."""

import io
import json
import shutil
import struct
from pathlib import Path

import pytest
import torch
from PIL import Image, ImageOps

from tests.packs.engine_fixes.gpu_engine_on_cpu import CACHING
from tests.packs.qwen3_5.engines import Engine
from tests.packs.qwen3_5.test_checkpoints import YARN, changed, early_and_late, rehearse
from tests.support.gpu_node import seeded_prompt as tokens
from tests.support.qwen3_5_images import (
    PROCESSOR,
    TOWER,
    chat,
    data_url,
    expected_prompt,
    image_part,
    picture,
    write_seeing,
)
from tests.support.qwen3_5_reference import DENSE, EXPERTS, SMALL

pytestmark = pytest.mark.slow

WIDE, TALL, TINY, LARGE = picture(333, 97), picture(70, 301, 1), picture(3, 1, 2), picture(701, 523, 3)
ONE = [chat("What is this? ", WIDE, " Say.")]
SEVERAL = [chat(TALL, LARGE, " one" * 40), chat("Two.", role="assistant"), chat("And", TINY, "or", TALL)]
MODES = {
    "plain": {},
    "chunks": {**CACHING, "enable_prefix_caching": False},
    "caching": {"enable_prefix_caching": True},
    "all": {**CACHING, "overlap_output": True},
}


@pytest.mark.parametrize("mode", MODES)
def test_alone_and_in_a_batch(patched, reference, seeing, matching, mode):
    engine = Engine(patched, seeing, **MODES[mode])
    answers = engine.generate(ONE) + engine.generate(tokens(30), SEVERAL, ONE, [chat(TINY)], tokens=6)
    answers += engine.generate(SEVERAL, n=2, temperature=1.0, seed=1)
    matching(answers, seeing)
    assert answers[2].prompt == reference.run(expected_prompt, seeing, SEVERAL)
    assert (answers[-1].cached > 0) == MODES[mode].get("enable_prefix_caching", False)


@pytest.mark.parametrize("mode", ["caching", "all"])
def test_a_cached_prefix_never_stands_in_for_another_picture(patched, seeing, matching, tmp_path, mode):
    engine, before, after = Engine(patched, seeing, **MODES[mode]), " one" * 40, " cache" * 30
    images = [Image.new("RGB", size, "teal") for size in [(256, 128), (256, 128), (128, 256)]]  # the same bytes
    images[1].putpixel((255, 127), (255, 0, 0))
    answers = []
    for image in [*images, images[0]]:
        image.save(tmp_path / "picture.png")
        answers += engine.generate([chat(before, (tmp_path / "picture.png").read_bytes(), after)])
    *others, again = matching(answers, seeing)
    (as_text,) = engine.generate(again.prompt)
    assert [answer.cached for answer in [*others, again, as_text]] == [0, 0, 32, 96, 32]


def test_a_cancelled_prompt_goes_on_from_the_middle_of_its_picture(patched, seeing, matching):
    engine = Engine(patched, seeing, **CACHING)
    request = engine.submit([chat(LARGE)])
    engine.step()
    engine.cancel(request)
    answers = engine.generate(ONE) + engine.generate([chat(LARGE)])
    assert [answer.cached for answer in matching(answers, seeing)] == [0, 64]


def test_the_tower_runs_once_for_a_picture_in_many_chunks_and_not_for_a_cached_one(patched, seeing):
    engine = Engine(patched, seeing, **CACHING)
    engine.count_pictures()
    engine.generate([chat(LARGE, " one" * 30)])
    assert engine.count_pictures() == 1
    engine.generate([chat(LARGE, " one" * 30), chat(WIDE)])
    assert engine.count_pictures() == 1


@pytest.mark.parametrize("choices", [1, 2], ids=["recomputed", "swapped"])
def test_preemption(patched, seeing, matching, choices):
    tight = {"num_gpu_blocks_override": 9, "max_model_len": 128, "swap_space": 0.01}
    engine = Engine(patched, seeing, **CACHING, **tight)
    seed = 3  # one that draws no picture's token, for which transformers would want pixels
    answers = engine.generate(ONE, [chat(TALL, " one" * 20)], tokens=30, n=choices, temperature=1.0, seed=seed)
    assert len(matching(answers, seeing)) == 2 * choices
    assert engine.census()["preemptions"] > 0


def test_a_picture_of_many_slabs_and_tiles(patched, reference, matching, tmp_path):
    processor = {**PROCESSOR, "patch_size": 2, "merge_size": 4}
    tower = {"depth": 1, "num_heads": 2, "hidden_size": 16, "patch_size": 2, "spatial_merge_size": 4}
    model = write_seeing(reference, tmp_path, {**SMALL, **DENSE}, tower, processor)
    (answer,) = matching(Engine(patched, model).generate([chat(picture(200, 168))]), model)
    assert len(answer.prompt) * 16 > 8192


def test_kinds_of_file(patched, seeing, matching):
    turned = Image.Exif()
    turned[0x0112] = 6
    files = [picture(90, 50, mode=mode) for mode in ("L", "P", "1")]
    files += [picture(90, 50, kind=kind) for kind in ("WEBP", "GIF", "BMP")]
    files += [picture(150, 50, kind="JPEG", exif=turned), picture(90, 50, mode="CMYK", kind="JPEG"), picture(400, 2)]
    matching(Engine(patched, seeing).generate([chat(*files)]), seeing)


def test_a_picture_is_turned_as_its_tags_say_even_if_some_are_wrong(patched, seeing):
    def tagged(orientation):
        entries = struct.pack("<HHII", 274, 3, 1, orientation) + struct.pack("<HHI4s", 282, 2, 3, b"72")  # as text
        return picture(90, 50, exif=b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4))

    def turned(orientation):
        image = Image.open(io.BytesIO(picture(90, 50)))
        image.getexif()[274] = orientation
        ImageOps.exif_transpose(image).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    engine = Engine(patched, seeing)
    pairs = [(tagged(orientation), turned(orientation)) for orientation in range(1, 9)]
    for pair in [*pairs, (picture(90, 50, exif=b"no tags at all"), picture(90, 50))]:
        found, expected = (engine.generate([chat(file)], tokens=1)[0] for file in pair)
        assert found.top == expected.top


def test_transparency_is_white_and_16_bits_are_scaled(patched, seeing):
    def saved(image, **options):
        image.save(file := io.BytesIO(), "PNG", **options)
        return file.getvalue()

    size = 64, 64
    pairs = [
        (saved(Image.new("RGBA", size, (0, 0, 0, 0))), "white"),
        (saved(Image.new("LA", size, (0, 51))), (204, 204, 204)),
        (saved(Image.new("P", size, 0), transparency=0), "white"),
        (saved(Image.new("RGBA", size, (9, 99, 199, 255))), (9, 99, 199)),
        (saved(Image.new("I;16", size, 100 * 257)), (100, 100, 100)),
    ]
    engine = Engine(patched, seeing)
    for file, colour in pairs:
        found, expected = (engine.generate([chat(each)])[0] for each in (file, saved(Image.new("RGB", size, colour))))
        assert found.top == expected.top, colour


VARIANTS = {
    "the processor's defaults, yarn, more rotation": (
        {**DENSE, "rope_parameters": {**YARN, "rope_theta": 1e4, "partial_rotary_factor": 1.0}},
        {"patch_size": 14, "hidden_act": "gelu", "rope_parameters": {"rope_type": "axial", "rope_theta": 100.0}},
        {},
        {},
    ),
    "other patches, older keys, experts one by one": (
        {**EXPERTS, "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 1, 3]}},
        {"patch_size": 5, "spatial_merge_size": 3, "temporal_patch_size": 1, "num_position_embeddings": 900},
        {
            **{"patch_size": 5, "merge_size": 3, "temporal_patch_size": 1, "min_pixels": 900, "max_pixels": 9000},
            **{"resample": 2, "image_mean": [0.1, 0.5, 0.7], "image_std": 0.4, "rescale_factor": 0.005},
        },
        {"fused": False},
    ),
    "no merging or normalising, bfloat16": (
        {**DENSE, "tie_word_embeddings": True},
        {"spatial_merge_size": 1, "hidden_act": "silu", "num_heads": 1},
        {**PROCESSOR, "merge_size": 1, "do_normalize": False},
        {"dtype": torch.bfloat16},
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_match_transformers(patched, reference, matching, tmp_path, variant):
    settings, tower, processor, options = VARIANTS[variant]
    model = write_seeing(reference, tmp_path, {**SMALL, **settings}, tower, processor, **options)
    rehearse(patched, model)
    matching(Engine(patched, model, **CACHING).generate([chat(WIDE, "and", TINY, TALL)]), model)


def test_float16_stays_within_its_rounding(patched, reference, tmp_path):
    model = write_seeing(reference, tmp_path, {**SMALL, **DENSE}, dtype=torch.float16)
    assert reference.distance(model, Engine(patched, model, dtype="float16").generate(SEVERAL)) < 0.03


def test_the_flag_for_sizes_equals_that_setting_in_the_file_of_transformers_5(patched, seeing, matching, tmp_path):
    smaller = str(shutil.copytree(seeing, tmp_path / "smaller"))
    nested = {"image_processor": {**PROCESSOR, "max_pixels": 20000}}
    Path(smaller, "processor_config.json").write_text(json.dumps(nested))
    answers = Engine(patched, smaller).generate([chat(LARGE)])
    answers += Engine(patched, seeing, mm_processor_kwargs={"max_pixels": 20000}).generate([chat(LARGE)])
    assert [len(answer.prompt) for answer in matching(answers, smaller)] == [18, 18]


def test_low_detail_scales_a_picture_to_512_pixels_a_side(patched, seeing):
    engine, url = Engine(patched, seeing, mm_processor_kwargs={"max_pixels": 2**20}), data_url(picture(640, 640))
    answers = engine.generate(*([chat(image_part(url, detail=detail))] for detail in ("low", "high")), tokens=1)
    assert [len(answer.prompt) - 3 for answer in answers] == [16 * 16, 20 * 20]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tensors": {"model.visual.merger.norm.bias": None}}, "lacks model.visual.merger.norm.bias"),
        ({"tensors": {"model.visual.deepstack.weight": torch.ones(1)}}, "deepstack.weight, for which .* no place"),
        ({"config": {"vision_config": TOWER}}, "out_hidden_size is 3584; qwen3_5 expects 64"),
        ({"config": {"vision_config": {**TOWER, "out_hidden_size": 64, "patch_size": 8}}}, "patch_size is 16; .* 8"),
    ],
)
@early_and_late
def test_a_tower_that_cannot_be_served_is_refused_with_the_way_out(start, patched, seeing, tmp_path, changes, message):
    with pytest.raises(ValueError, match=f"{message}.* --limit-mm-per-prompt image=0"):
        start(patched, changed(seeing, tmp_path, **changes))


def test_text_only_needs_no_tower(patched, seeing, matching, tmp_path):
    model = changed(seeing, tmp_path, tensors={"model.visual.merger.norm.bias": None})
    rehearse(patched, model, limit_mm_per_prompt="image=0,video=0")
    engine = Engine(patched, model, limit_mm_per_prompt={"image": 0})
    matching(engine.generate(tokens(20)), seeing)
    with pytest.raises(ValueError, match="runs the text model only"):
        engine.submit(ONE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limit_mm_per_prompt": "video=1"}, "takes only images"),
        ({"mm_processor_kwargs": '{"fps": 2}'}, "only min_pixels and max_pixels"),
        ({"mm_processor_kwargs": '{"max_pixels": "many"}'}, "max_pixels is 'many'"),
        ({"env": {"FLEETOPS_QWEN3_5_IMAGE_HOSTS": "127.0.0.1"}}, "IMAGE_HOSTS has '127.0.0.1'"),
        ({"env": {"FLEETOPS_QWEN3_5_IMAGE_HOSTS": "http://127.0.0.1/public"}}, "with no path"),
    ],
)
def test_the_rehearsal_refuses_a_setting_that_would_be_ignored(patched, seeing, options, message):
    with pytest.raises(ValueError, match=message):
        rehearse(patched, seeing, **options)
