"""Which of a source's files are brought to a node."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any, Callable, Dict, Iterable, List, Mapping, Optional

from .._base.errors import FleetError, refuse
from .._engine import loaders
from .._store.store import Store
from . import contents, folder, hashes, walking, weights
from .shelf import File, Listing

Describe = Callable[[Iterable[str]], Mapping[str, File]]  # takes names


@dataclass(frozen=True)
class Wish:
    flags: Dict[str, Any] = field(default_factory=dict)  # those that decide which files are needed
    include: List[str] = field(default_factory=list)
    exclude: List[str] = field(default_factory=list)


@dataclass(frozen=True)
class Choice:
    model: Optional[Listing] = None
    problem: str = ""  # why there is none
    left_out: Dict[str, str] = field(default_factory=dict)  # why, by name
    core: str = ""  # the id that a copy of only the core of the files has, for _store/migrations.py


@dataclass(frozen=True)
class Choices:
    usual: Choice
    mistral: Optional[Choice] = None  # for a vLLM that prefers this format, where the source has another too


def of_folder(path: str, wish: Wish, store: Store, read_only: bool) -> Choices:
    """`store` remembers the hashes."""

    def describe(names: Iterable[str]) -> dict[str, File]:
        located = {name: os.path.join(path, name) if name else path for name in names}
        known = hashes.learn(store, located.values(), read_only)
        return {name: File(known[file], os.path.getsize(file)) for name, file in located.items()}

    def check(flags: Mapping[str, Any]) -> None:
        refuse("vllm_model_source cannot be used:", filter(None, [folder.problem_of_source(path, flags)]))

    if os.path.isdir(path):
        return among(path, wish, check, describe)
    check(wish.flags)
    if wish.include or wish.exclude:
        raise FleetError(f"{path} is one file. Take `include` and `exclude` out of vllm_model_source.")
    name = os.path.basename(path)
    return Choices(Choice(Listing({name: describe([""])[""]}, name)))


def among(path: str, wish: Wish, check: Callable[[Mapping[str, Any]], None], describe: Describe) -> Choices:
    """`check` refuses a model that is incomplete under these flags. That counts only if a node would load it so."""

    def choose(flags: Mapping[str, Any]) -> Choice:
        try:
            check(flags)
            names, left_out = _names(path, flags, wish)
        except FleetError as error:
            return Choice(problem=str(error))
        core = [] if wish.include or wish.exclude else list(contents.of_model(path, wish.flags, None))
        files = describe(sorted({*names, *core}))
        model, narrow = (Listing({name: files[name] for name in each}) for each in (names, core))
        return Choice(model, "", left_out, narrow.id if core else "")

    usual = choose(wish.flags)
    has_mistral = loaders.is_auto(wish.flags) and any(map(loaders.is_mistral, walking.walk(path, False).files))
    mistral = choose({**wish.flags, "load-format": loaders.MISTRAL}) if has_mistral else usual
    if not (usual.model or mistral.model):
        raise FleetError(usual.problem)
    return Choices(usual, None if mistral.model == usual.model else mistral)


def _names(path: str, flags: Mapping[str, Any], wish: Wish) -> tuple[list[str], dict[str, str]]:
    """Those to bring, and the others with their reasons."""
    layouts = loaders.layouts(flags, None)
    core, loaded = set(contents.of_model(path, flags, None)), weights.wanted(path, layouts or [])
    if loaders.is_auto(flags) and not all(map(loaders.is_mistral, loaded)):  # with no index, it would open both formats
        core -= {name for name in loaded if loaders.is_mistral(name)}
    walked = walking.walk(path, contents.has_known_weights(core, flags, layouts), include=wish.include)
    found = core.union(walked.files)
    excluded = {name for name in found if walking.matches(name, wish.exclude)}
    left_out = {name: why for name, why in walked.left_out.items() if name not in core}
    left_out.update({name: "excluded" for name in [*excluded, *left_out] if walking.matches(name, wish.exclude)})
    problems = [
        f"{name} cannot be read. Correct its permissions, or add it to `exclude`."
        for name, why in left_out.items()
        if why == walking.UNREADABLE
    ]
    problems += [
        f"`include` has {pattern}, which matches no file. Correct it, or take it out."
        for pattern in wish.include
        if not any(walking.matches(name, [pattern]) for name in found)
    ]
    needed = core & {*loaded, "config.json"}
    problems += [f"`exclude` matches {name}, which vLLM loads. Narrow it." for name in sorted(excluded & needed)]
    refuse("vllm_model_source cannot be used:", problems)
    names = sorted(found - excluded)
    for partly in (each for each in list(left_out) if each.endswith("/") and any(n.startswith(each) for n in names)):
        left_out[f"the rest of {partly}"] = left_out.pop(partly)
    return names, left_out
