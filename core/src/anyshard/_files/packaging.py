"""What transformers and PEFT expect of a model's files: key names, tied weights and configs.

Neither library is imported unless the model is one of theirs.
"""

from __future__ import annotations

import copy
import dataclasses
import json
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from anyshard._kernel.errors import UnsupportedError
from anyshard._kernel.session import Scope


def root_of(scope: Scope) -> Any:
    return scope.session.model.modules[scope.path]


def is_peft(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("peft"), "PeftModel", ()))


def is_transformers(module: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def tensor_keys(scope: Scope) -> dict[str, str]:
    extras = scope.session.model.extra_states()
    return {key: name for key, name in scope.keys().items() if name not in extras}


def without_tied(root: nn.Module, keys: dict[str, str]) -> dict[str, str]:
    """A tied tensor is written once; for transformers, again under any key that it will not tie."""
    groups: dict[str, list[str]] = defaultdict(list)
    for key, name in keys.items():
        groups[name].append(key)
    if not is_transformers(root):
        return {group[0]: name for name, group in groups.items()}
    ties = getattr(root, "all_tied_weights_keys", None)
    if ties is not None:
        retied = set(ties)
    else:
        patterns = getattr(root, "_tied_weights_keys", None) or ()
        retied = {key for key in keys if any(re.search(pattern, key) for pattern in patterns)}
    kept = {
        key
        for group in groups.values()
        for key in [k for k in group if k not in retied] or group[:1]
    }
    return {key: name for key, name in keys.items() if key in kept}


def config_files(root: Any) -> dict[str, str]:
    config: Any = getattr(root, "config", None)
    if hasattr(config, "to_json_string"):
        config = copy.deepcopy(config)
        model = root.get_base_model() if is_peft(root) else root
        # fully_shard renames the class.
        config.architectures = [type(model).__name__.removeprefix("FSDP")]
        files = {"config.json": config.to_json_string()}
        generation = getattr(root, "generation_config", None)
        if generation is not None and hasattr(generation, "to_json_string"):
            files["generation_config.json"] = generation.to_json_string()
        return files
    if dataclasses.is_dataclass(config) and not isinstance(config, type):
        config = dataclasses.asdict(config)
    elif to_dict := getattr(config, "to_dict", None):
        config = to_dict()
    if isinstance(config, Mapping):
        return {
            "config.json": json.dumps({str(k): v for k, v in config.items()}, indent=2, default=str)
        }
    return {}


def with_dtype(files: dict[str, str], dtype: torch.dtype | None) -> dict[str, str]:
    """transformers loads a model in the dtype that its config names."""
    config = json.loads(files.get("config.json", "{}"))
    if dtype is None or "model_type" not in config:
        return files
    config["torch_dtype" if "torch_dtype" in config else "dtype"] = str(dtype).removeprefix(
        "torch."
    )
    return files | {"config.json": json.dumps(config, indent=2, sort_keys=True) + "\n"}


def active_adapter(root: Any) -> tuple[str, Any]:
    names = root.active_adapters
    if len(names) != 1 or root.peft_config[names[0]].is_prompt_learning:
        raise UnsupportedError(
            "Only one active adapter that is not prompt learning can be read from the shards. "
            "Use save_pretrained inside summon_full_parameters()."
        )
    return names[0], root.peft_config[names[0]]


def adapter_keys(root: Any, keys: Mapping[str, str]) -> dict[str, str]:
    """From the keys in PEFT's file to the model's. PEFT decides, on stand-ins for the tensors."""
    from peft import get_peft_model_state_dict

    stand_ins = {key: torch.empty(1, 1) for key in keys}
    origins = {id(tensor): key for key, tensor in stand_ins.items()}
    name, _ = active_adapter(root)
    chosen = get_peft_model_state_dict(root, dict(stand_ins), name, save_embedding_layers=False)
    if any(id(tensor) not in origins for tensor in chosen.values()):
        raise UnsupportedError(
            "This kind of adapter changes its tensors as it saves them. "
            "Use save_pretrained inside summon_full_parameters()."
        )
    return {key: origins[id(tensor)] for key, tensor in chosen.items()}


def adapter_export(scope: Scope) -> tuple[dict[str, str], dict[str, str]]:
    """The adapter's keys, with anything else that trains, and its config file."""
    session, root, keys = scope.session, root_of(scope), tensor_keys(scope)
    session.resting  # noqa: B018  Found before the engine stands aside.
    with nullcontext() if session.ledger.summoned else session.hooks.summon(engine=session.engine):
        chosen = adapter_keys(root, keys)
    name, config = active_adapter(root)
    others = [adapter for adapter in root.peft_config if adapter != name]
    covered, trainable = {keys[key] for key in chosen.values()}, set(session.trainable())
    for key, name in keys.items():
        if (
            name in trainable
            and name not in covered
            and not any(f".{o}." in f"{key}." for o in others)
        ):
            chosen[key] = key
    config = copy.deepcopy(config)
    config.inference_mode = True
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        return chosen, {"adapter_config.json": Path(folder, "adapter_config.json").read_text()}


def describe_exports(scope: Scope) -> dict[str, Any]:
    """What a checkpoint keeps so that it can be exported with no model code."""
    root = root_of(scope)
    if is_peft(root):
        with suppress(UnsupportedError):
            keys, files = adapter_export(scope)
            return {"stem": "adapter_model", "keys": keys, "files": files}
    keys = {key: key for key in without_tied(root, tensor_keys(scope))}
    return {"stem": "model", "keys": keys, "files": config_files(root)}
