"""What PEFT expects of an adapter's files. It is imported only for a model of its own."""

from __future__ import annotations

import copy
import json
import math
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from anyshard._errors import CheckpointError, UnsupportedError
from anyshard._facade.view import ModelView
from anyshard._shards.names import ModelMap, join
from anyshard._weights import hub_layout, packaging, rivals, side_files, skeleton
from anyshard._weights.packaging import PEFT_PREFIX
from anyshard._weights.sources import Derived, Source

CONFIG = rivals.ADAPTER_CONFIG
# These change an adapter's effect without changing any shape.
_SCALING = ("lora_alpha", "use_rslora", "alpha_pattern", "use_dora", "alpha")


class AdapterFile(NamedTuple):
    stem: str
    keys: dict[str, str]
    """From the names in the file to the model's keys."""
    files: side_files.Files
    metadata: dict[str, str]


def active_names(root: Any) -> list[str]:
    """Of adapters that were added to the model itself, only the layers know which are active."""
    if packaging.is_peft(root):
        return list(root.active_adapters)
    layers = (module for module in root.modules() if packaging.is_tuner_layer(module))
    return list(dict.fromkeys(name for layer in layers for name in layer.active_adapters))


def active_adapter(root: Any) -> tuple[str, Any]:
    names = active_names(root)
    if len(names) != 1 or root.peft_config[names[0]].is_prompt_learning:
        raise UnsupportedError(
            "Only one active adapter that is not prompt learning can be read from the shards. "
            "Choose it with set_adapter, or use save_pretrained inside summon_full_parameters()."
        )
    return names[0], root.peft_config[names[0]]


def settings(config: Any) -> dict[str, Any]:
    """As JSON can hold them."""
    return {k: sorted(v) if isinstance(v, set) else v for k, v in config.to_dict().items()}


def without_wrappers(model: ModelMap, path: str) -> Any:
    """A copy with no weights. PEFT goes by the modules' names, and misses a compiled block's."""
    held = skeleton.tensors_by_module(model)
    return skeleton.Skeleton(model, held, lambda _: torch.empty(0, device=skeleton.META)).of(path)


def adapter_keys(root: Any, keys: Mapping[str, str], *, embeddings: bool = False) -> dict[str, str]:
    """From the keys in PEFT's file to the model's. PEFT decides, on stand-ins for the tensors."""
    from peft import get_peft_model_state_dict

    # It looks up the extra state of a module in `modules_to_save` too.
    extras = [join(path, "_extra_state") for path, _ in root.named_modules() if "to_save" in path]
    stand_ins = {key: torch.empty(1, 1, device="cpu") for key in (*keys, *extras)}
    origins = {id(tensor): key for key, tensor in stand_ins.items()}
    name, _ = active_adapter(root)
    chosen = get_peft_model_state_dict(
        root, dict(stand_ins), name, save_embedding_layers=embeddings
    )
    if any(id(tensor) not in origins for tensor in chosen.values()):
        raise UnsupportedError(
            "This kind of adapter changes its tensors as it saves them. "
            "Use save_pretrained inside summon_full_parameters()."
        )
    found = {key: origins[id(tensor)] for key, tensor in chosen.items()}
    return {key: origin for key, origin in found.items() if origin in keys}


def trained_keys(view: ModelView) -> dict[str, str]:
    """The adapter's, with anything else that trains and all extra state."""
    root, keys = without_wrappers(view.model, view.path), view.keys()
    chosen = adapter_keys(root, keys, embeddings=_may_have_new_embeddings(root))
    _warn_of_weighting(root)
    name, _ = active_adapter(root)
    others = [adapter for adapter in root.peft_config if adapter != name]
    covered, trainable = {keys[key] for key in chosen.values()}, view.trainable()
    trainable |= view.model.extra_states().keys()
    for key, name in keys.items():
        if (
            name in trainable
            and name not in covered
            and not any(f".{o}." in f"{key}." for o in others)
        ):
            chosen[key] = key
    return chosen


def _warn_of_weighting(root: Any) -> None:
    """diffusers' `set_adapters` can weight an adapter, which no file records."""
    name, _ = active_adapter(root)
    for path, layer in _lora_layers(root, name):
        rank = layer.r[name] ** (0.5 if layer.use_rslora.get(name) else 1)
        if not math.isclose(layer.scaling[name], layer.lora_alpha[name] / rank):
            warnings.warn(
                f"The adapter of {path!r} has been given a weight, as by set_adapters, which the "
                "export lacks. Give it the same weight after loading it.",
                stacklevel=2,
            )
            return


def _lora_layers(root: Any, name: str) -> Iterator[tuple[str, Any]]:
    if root.peft_config[name].peft_type.value == "LORA":
        for path, module in packaging.base_of(root).named_modules():
            if packaging.is_tuner_layer(module) and name in getattr(module, "lora_alpha", ()):
                yield path, module


def plan(view: ModelView) -> AdapterFile:
    """PEFT's own files, which transformers reads too."""
    root, keys = view.root, trained_keys(view)
    if not packaging.is_peft(root):
        keys = {PEFT_PREFIX + name: key for name, key in keys.items()}
    config = copy.deepcopy(active_adapter(root)[1])
    config.inference_mode = True
    kind = skeleton.plain_class(packaging.base_of(root))
    base = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    mapping = None if config.task_type else base
    files = side_files.written_by(lambda to: config.save_pretrained(to, auto_mapping_dict=mapping))
    return AdapterFile(packaging.ADAPTER, keys, files, {})


def without_prefix(source: Source) -> Source:
    """PEFT's file, for a model that has the adapter in itself."""
    result = Derived(source)
    for saved in source.shapes:
        result.rename(saved, saved.removeprefix(PEFT_PREFIX))
    result.extras = {key.removeprefix(PEFT_PREFIX): value for key, value in source.extras.items()}
    return result


def extra_state_by_saved_key(keys: Mapping[str, str], extra: Mapping[str, Any]) -> dict[str, Any]:
    """A tensor goes by the name that PEFT looks for in its file, and all else by its key."""
    return {
        name if hub_layout.is_plain_tensor(extra[key]) else key: extra[key]
        for name, key in keys.items()
        if key in extra
    }


def _may_have_new_embeddings(root: Any) -> bool:
    """When PEFT saves them too: they are adapted or resized. Its own test may go online."""
    _, config = active_adapter(root)
    with suppress(AttributeError, NotImplementedError, OSError, ValueError):
        layers = (root.get_input_embeddings(), root.get_output_embeddings())
        if any(hasattr(type(layer), "get_base_layer") for layer in layers):
            return not getattr(config, "trainable_token_indices", None)
        if source := config.base_model_name_or_path:
            original = type(root.config).from_pretrained(source, local_files_only=True)
            return bool(original.vocab_size != root.config.vocab_size)
    return False


def require_same_scaling(source: Source, root: Any) -> None:
    path = source.path
    try:
        saved = dict(json.loads(source.adapter_config or "{}"))
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"The {CONFIG} of {path} is not a JSON object: {error}.") from error
    if (
        not saved
        or (name := source.adapter_name or active_adapter(root)[0]) not in root.peft_config
    ):
        return
    config = root.peft_config[name]
    alike = ("lora_alpha", "alpha_pattern") if _has_same_alphas(saved, root, name) else ()
    for option in (option for option in _SCALING if option in saved and option not in alike):
        if (saved[option] or None) != (getattr(config, option, None) or None):
            raise CheckpointError(
                f"{path} was saved with {option}={saved[option]!r}, but the model's adapter has "
                f"{getattr(config, option, None)!r}.{source.hint} Build it with the same config."
            )


def _has_same_alphas(saved: Mapping[str, Any], root: Any, name: str) -> bool:
    """Two configs may say the same of every layer in different words."""
    from peft.utils.other import get_pattern_key

    layers, patterns = list(_lora_layers(root, name)), saved.get("alpha_pattern") or {}
    with suppress(re.error, TypeError, AttributeError):
        return bool(layers) and all(
            patterns.get(get_pattern_key(list(patterns), path), saved.get("lora_alpha"))
            == layer.lora_alpha[name]
            for path, layer in layers
        )
    return False


def require_independent_of_base(path: object, root: Any) -> None:
    """Some adapters start from the base's values, and would keep those of the base it had."""
    for config in root.peft_config.values():
        options = [o for o in ("use_dora", "trainable_token_indices") if getattr(config, o, None)]
        if getattr(config, "init_lora_weights", True) not in (True, False, "gaussian"):
            options.append("init_lora_weights")
        if options:
            raise CheckpointError(
                f"{path} has a base model's weights, but with its {options[0]} the adapter needed "
                "them when it was made. Load the base first, then add the adapter."
            )
