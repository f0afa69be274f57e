"""Finds each of a model's tensors in a file whose keys may be spelt another way."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from anyshard._errors import CheckpointError, listing
from anyshard._foreign.keys import unwrapped
from anyshard._shards.names import ModelMap
from anyshard._shards.own_loading import Rewritten
from anyshard._shards.regions import Index
from anyshard._weights import adapters, lora_file, packaging, vocabulary
from anyshard._weights.conversions import Converted
from anyshard._weights.rehearsed import rehearsed
from anyshard._weights.sources import Source

_PEFT_PARTS = re.compile(
    r"^base_model\.model\.|(?<=\.)(base_layer|original_module|modules_to_save\.[^.]+)\."
)
_OLD_NORM_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


class Match(NamedTuple):
    source: Source
    """The file, converted if the model needs that."""
    found: dict[str, list[str]]
    """For each canonical name, its keys in the file: several, if tied ones were each saved."""
    missing: list[str]
    unexpected: list[str]
    extras: dict[str, Any]
    """Modules' extra state, by name."""
    outcome: Rewritten
    """What the model's own loading code made of the file."""


def match(
    source: Source,
    model: ModelMap,
    path: str,
    keys: Mapping[str, str],
    tensors: Mapping[str, Any],
    *,
    grows: bool = False,
) -> Match:
    """`tensors` has the model's by name, as shards or plain. With `grows`, tokens may be new."""
    root: Any = model.modules[path]
    if packaging.has_adapters(root):
        root = adapters.without_wrappers(model, path)
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    keys = {key: name for key, name in keys.items() if name in shapes}
    required = set(keys).difference(getattr(root, "_keys_to_ignore_on_save", None) or ())
    source, is_its_adapter = _as_adapter(source, root, keys)
    if is_its_adapter:
        adapter = adapters.adapter_keys(root, keys)
        pairs = {key: saved for saved, key in adapter.items() if saved in source.shapes}
        pairs |= {key: key for key in keys if key in source.shapes}
        required = set(adapter.values())
    else:
        source, pairs = _best_reading(source, {k: shapes[n] for k, n in keys.items()}, root)
        if source.is_adapter:
            required = set()
            source.hint = (
                " It is an adapter: give the model the same one first, with get_peft_model or "
                "add_adapter."
            )
        elif _is_of_the_base(source, root, keys, pairs):
            # A base model's weights leave the adapter as it is.
            adapters.require_independent_of_base(source.path, root)
            pairs |= _trained_copies(keys, pairs)
            required -= set(adapters.adapter_keys(root, keys).values())
    if grows:
        source = vocabulary.grown(source, pairs, {k: shapes[n] for k, n in keys.items()}, model)
    modules, outcome = model.extra_states(), Rewritten({})
    stateful = {key: name for key, name in model.keys(path).items() if name in modules}
    others = [*(source.shapes.keys() - pairs.values()), *source.extras]
    states = _best_pairs(others, stateful, root) if stateful else {}
    spelt = {
        _modernised(saved).removeprefix("module."): saved
        for saved in others
        if saved not in states.values()
    }
    if own := rehearsed(source, spelt | pairs | states, model, path, tensors):
        source, outcome = own
        pairs = {key: key for key in keys if key in source.shapes}
        states = {key: key for key in stateful if key in outcome.state}
        required -= outcome.excused
    found: dict[str, list[str]] = {}
    for key, saved in pairs.items():
        if source.shapes[saved] != shapes[keys[key]]:
            raise CheckpointError(
                f"{saved!r} has shape {source.shapes[saved]} in {source.path}, but "
                f"{shapes[keys[key]]} in the model. Build the model with the file's config."
            )
        found.setdefault(keys[key], []).append(saved)
    if packaging.has_adapters(root):
        adapters.require_same_scaling(source, root)
    used, excused = {*pairs.values(), *states.values()}, _excused(model)
    return Match(
        source,
        found,
        [key for key, name in keys.items() if key in required and name not in found],
        [saved for saved in source.shapes if saved not in used and not excused(saved)],
        {
            stateful[key]: source.extras[s] if s in source.extras else source.load(s)
            for key, s in states.items()
        },
        outcome,
    )


def _as_adapter(source: Source, root: Any, keys: Mapping[str, str]) -> tuple[Source, bool]:
    """The file, and whether it is an adapter that is now spelt as PEFT would for this model."""
    if packaging.has_adapters(root) and lora_file.is_one(source, keys):
        return lora_file.read(source, root, keys), True
    if source.component is not None:
        raise CheckpointError(
            f"component= is for a file of diffusers' adapters and a model that has an adapter. "
            f"Leave it out to load {source.path}, or call add_adapter first."
        )
    is_pefts = source.is_adapter and any(k.startswith(packaging.PEFT_PREFIX) for k in source.shapes)
    if is_pefts and packaging.has_added_adapters(root):
        return adapters.without_prefix(source), True
    return source, source.is_adapter and packaging.is_peft(root)


def _is_of_the_base(
    source: Source, root: Any, keys: Mapping[str, str], pairs: Mapping[str, str]
) -> bool:
    if packaging.is_peft(root):
        return not any(key in source.shapes for key in keys)
    # Around an added adapter, only the adapted layers have other keys than in the base.
    return packaging.has_added_adapters(root) and any(
        ".base_layer." in key and ".base_layer." not in saved for key, saved in pairs.items()
    )


def _trained_copies(keys: Mapping[str, str], pairs: Mapping[str, str]) -> dict[str, str]:
    """A copy in `modules_to_save` starts as its original, which may be saved under a tied name."""
    saved_as = {keys[key]: saved for key, saved in pairs.items()}
    originals = {key: re.sub(r"modules_to_save\.[^.]+", "original_module", key) for key in keys}
    return {
        key: saved_as[keys[original]]
        for key, original in originals.items()
        if original != key and keys.get(original) in saved_as
    }


def require_fit(match: Match, *, strict: bool) -> None:
    source = match.source
    if not (match.found or match.extras or match.outcome.buffers):
        raise CheckpointError(
            f"No key in {source.path} matches the model. It has {listing(source.shapes, 4)}; "
            f"the model has {listing(match.missing, 4) or 'others'}.{source.hint}"
        )
    if strict and (match.missing or match.unexpected):
        raise CheckpointError(
            f"{source.path} does not fit the model. Missing: {listing(match.missing) or 'none'}. "
            f"Unexpected: {listing(match.unexpected) or 'none'}.{source.hint} "
            "load_weights(strict=False) loads the keys that match."
        )


def _best_reading(
    source: Source, shapes: Mapping[str, Index], root: Any
) -> tuple[Source, dict[str, str]]:
    """The file as it is, unless transformers' own conversions make more of it fit."""

    def fitting(reading: tuple[Source, dict[str, str]]) -> int:
        return sum(reading[0].shapes[saved] == shapes[key] for key, saved in reading[1].items())

    plain = source, _best_pairs(source.shapes, shapes, root)
    base = root.get_base_model() if packaging.is_peft(root) else root
    if fitting(plain) == len(source.shapes) or not packaging.is_transformers(base):
        return plain
    own = shapes
    if packaging.has_adapters(root):
        own = {_PEFT_PARTS.sub("", key): shape for key, shape in shapes.items()}
    try:
        converted = Converted(source, base, own)
    except Exception as error:
        # Older releases have no conversions, and this file may need none.
        source.hint += f" transformers could not convert it: {error!r}."
        return plain
    return max(plain, (converted, _best_pairs(converted.shapes, shapes, root)), key=fitting)


def _best_pairs(stored: Collection[str], keys: Collection[str], root: Any) -> dict[str, str]:
    """Try each spelling on all keys at once, so that one key cannot be mistaken for another."""
    own = [{key: key for key in keys}]
    if packaging.has_adapters(root):
        own.append({key: _PEFT_PARTS.sub("", key) for key in keys})
        root = packaging.base_of(root)
    theirs = [
        {saved: saved for saved in stored},
        {_modernised(saved): saved for saved in stored},
    ]
    while all(key.startswith("module.") for key in theirs[-1]) and theirs[-1]:
        theirs.append({key.removeprefix("module."): saved for key, saved in theirs[-1].items()})
    if base := getattr(root, "base_model_prefix", ""):
        theirs.append({key.removeprefix(f"{base}."): saved for key, saved in theirs[-1].items()})
        own.append({key: spelt.removeprefix(f"{base}.") for key, spelt in own[-1].items()})
    candidates = (
        {key: names[spelt] for key, spelt in spellings.items() if spelt in names}
        for spellings in own
        for names in theirs
    )
    return max(candidates, key=len)


def _modernised(key: str) -> str:
    key = unwrapped(key)
    for old, new in _OLD_NORM_NAMES.items():
        key = key.removesuffix(old) + new if key.endswith(old) else key
    return key


def _excused(model: ModelMap) -> Callable[[str], bool]:
    """Keys that older files have for buffers which the model now computes itself."""
    patterns = {r"rotary_emb\.inv_freq$"}
    for module in model.modules.values():
        patterns.update(getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ())
    transient = model.buffers().keys() - model.buffers(persistent_only=True).keys()
    return lambda saved: (
        any(re.search(pattern, saved) for pattern in patterns)
        or any(f".{key}".endswith(f".{saved}") or saved.endswith(f".{key}") for key in transient)
    )
