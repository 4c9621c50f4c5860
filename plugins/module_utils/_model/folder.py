"""Whether a model's folder is complete, judged without loading it."""

from __future__ import annotations

import glob
import os
import re
from typing import Any, Callable, Iterable, Iterator, Mapping

from .._engine import loaders
from . import contents, weights

_TOKENIZER = re.compile(r"tokenizer|tekken|vocab|.*\.(model|tiktoken)$")
_CONFIGS = ("config.json", "params.json")
_ADAPTER = [loaders.Layout("adapter_model.safetensors"), loaders.Layout("adapter_model.bin")]
_Gaps = Callable[[str], Iterable[str]]


def gaps(folder: str, args: Mapping[str, Any], vllm: str | None = None) -> Iterator[str]:
    """`vllm` is the folder of the package that will load it."""
    names = sorted(os.listdir(folder))
    unusable = {name: weights.obstacle(os.path.join(folder, name)) for name in filter(contents.is_setting, names)}
    yield from (f"{name} {why}" for name, why in unusable.items() if why and name not in _CONFIGS)
    if not args.get("hf-config-path") or set(_CONFIGS) & set(names):
        yield from _config_gaps(folder, *_CONFIGS)
    has_tokenizer = any(_TOKENIZER.match(name) and name != "tokenizer_config.json" for name in names)
    if not (has_tokenizer or args.get("tokenizer") or args.get("skip-tokenizer-init")):
        yield "there is no tokenizer file, such as tokenizer.json"
    layouts = loaders.layouts(args, vllm)
    if layouts:
        yield from _weight_gaps(folder, layouts)


def _config_gaps(folder: str, *names: str) -> Iterator[str]:
    config = next((name for name in names if os.path.lexists(os.path.join(folder, name))), None)
    if config is None:
        yield f"{names[0]} is missing"
        return
    why = weights.obstacle(os.path.join(folder, config))
    if why:
        yield f"{config} {why}"
        return
    try:
        weights.json_object(os.path.join(folder, config))
    except ValueError as error:
        yield f"{config} is damaged ({error})"


def _weight_gaps(folder: str, layouts: list[loaders.Layout]) -> Iterator[str]:
    try:
        names = weights.wanted(folder, layouts)
    except ValueError as error:
        yield f"the index of its weights is damaged ({error})"
        return
    if not names:
        yield f"there are no weights that vLLM would load ({', '.join(layout.pattern for layout in layouts)})"
    for name in sorted(names):
        damage = weights.damage(os.path.join(folder, name))
        if damage:
            yield f"{name} {damage}"


def _adapter_gaps(folder: str) -> list[str]:
    return [*_config_gaps(folder, "adapter_config.json"), *_weight_gaps(folder, _ADAPTER)]


def _snapshot(folder: str) -> str | None:
    """Where the files are, if this is a model's folder in a hub's cache."""
    snapshots = os.path.join(folder, "snapshots")
    if not os.path.isdir(snapshots) or os.path.exists(os.path.join(folder, "config.json")):
        return None
    found = glob.glob(os.path.join(glob.escape(snapshots), "*"))
    return found[0] if len(found) == 1 else os.path.join(snapshots, "REVISION")


def _problem(what: str, setting: str, path: str, find_gaps: _Gaps, where: str = "on this node") -> str | None:
    if not os.path.isabs(path):
        return f"The {what}'s path {path} is not absolute. Give {setting} as the node sees it, starting with /."
    if not os.path.exists(path):
        return f"The {what} {path} does not exist {where}. Copy or mount it there, or correct {setting}."
    try:
        found = list(find_gaps(path)) if os.path.isdir(path) else list(filter(None, [weights.damage(path)]))
    except OSError as error:
        found = [f"{error.filename} cannot be read ({error.strerror})"]
    snapshot = _snapshot(path) if found else None
    if snapshot:
        return f"{path} is a hub's cache, which keeps the {what} under snapshots/. Set {setting} to {snapshot}."
    return f"The {what} {path} is incomplete: {'; '.join(found)}. Copy or download it again." if found else None


def problem_of_source(path: str, args: Mapping[str, Any]) -> str | None:
    return _problem("model", "vllm_model_source", path, lambda folder: gaps(folder, args), "at the source")


def problems(model: str, args: Mapping[str, Any], vllm: str | None = None) -> list[str]:
    """Also of the folders that the flags name. A name on a model hub has none, since only the server can resolve it."""
    parts: list[tuple[str, str, str, _Gaps]] = []
    if model.startswith(("/", ".", "~")):
        parts.append(("model", "vllm_model", model, lambda folder: gaps(folder, args, vllm)))
    parts += [("LoRA adapter", "lora-modules in vllm_args", path, _adapter_gaps) for path in loaders.adapters(args)]
    draft, tokenizer = loaders.draft_model(args), str(args.get("tokenizer"))
    if draft:
        parts.append(("draft model", "it in vllm_args", draft, lambda folder: ()))
    if os.path.isabs(tokenizer) and not os.path.exists(tokenizer):
        parts.append(("tokenizer", "tokenizer in vllm_args", tokenizer, lambda folder: ()))
    return list(filter(None, (_problem(*part) for part in parts)))
