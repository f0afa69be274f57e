"""What transformers and PEFT expect of a model's files: key names, tied weights and configs.

Neither library is imported unless the model is one of theirs.
"""

from __future__ import annotations

import copy
import dataclasses
import json
import re
import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from anyshard._facade.view import ModelView


def is_peft(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("peft"), "PeftModel", ()))


def is_transformers(module: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def tensor_keys(view: ModelView) -> dict[str, str]:
    extras = view.model.extra_states()
    return {key: name for key, name in view.keys().items() if name not in extras}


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
