"""What transformers, diffusers and PEFT expect of a model's weights: names and tied tensors.

No library is imported unless the model is one of theirs.
"""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

from torch import nn

from anyshard._facade.view import ModelView

MODEL, DIFFUSION, ADAPTER = "model", "diffusion_pytorch_model", "adapter_model"
LORA = "pytorch_lora_weights"
"""How the names of weights files begin."""
PEFT_PREFIX = "base_model.model."
_TUNERS = "peft.tuners.tuners_utils"


def is_peft(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("peft"), "PeftModel", ()))


def has_added_adapters(module: nn.Module) -> bool:
    """Whether they are in the model itself, as `add_adapter` of diffusers and transformers does."""
    is_tuner = isinstance(module, getattr(sys.modules.get(_TUNERS), "BaseTuner", ()))
    return bool(vars(module).get("peft_config")) and not (is_tuner or is_peft(module))


def has_adapters(module: nn.Module) -> bool:
    return is_peft(module) or has_added_adapters(module)


def is_tuner_layer(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get(_TUNERS), "BaseTunerLayer", ()))


def is_transformers(module: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def is_diffusers(module: nn.Module) -> bool:
    bases = {k.__name__ for k in type(module).__mro__ if k.__module__.startswith("diffusers.")}
    return {"ModelMixin", "ConfigMixin"} <= bases


def base_of(root: Any) -> Any:
    return root.get_base_model() if is_peft(root) else root


def tensor_keys(view: ModelView) -> dict[str, str]:
    extras = view.model.extra_states()
    return {key: name for key, name in view.keys().items() if name not in extras}


def saved_keys(root: nn.Module, tensors: Mapping[str, Hashable]) -> list[str]:
    """A tied tensor is written once, and again under any key that its library will not tie."""
    if is_diffusers(root):
        return list(tensors)
    ignored, retied = (), None
    if is_transformers(root):
        ignored = getattr(root, "_keys_to_ignore_on_save", None) or ()
        retied = _retied(root, tensors)
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for key, tensor in tensors.items():
        if key not in ignored:
            groups[tensor].append(key)
    kept: set[str] = set()
    for group in groups.values():
        needed = [] if retied is None else [key for key in group if key not in retied]
        kept.update(needed or group[:1])
    return [key for key in tensors if key in kept]


def _retied(root: nn.Module, keys: Mapping[str, Hashable]) -> set[str]:
    ties = getattr(root, "all_tied_weights_keys", None)
    if ties is not None:
        return set(ties)
    patterns = getattr(root, "_tied_weights_keys", None) or ()
    return {key for key in keys if any(re.search(pattern, key) for pattern in patterns)}
