"""The few things that training must know of PEFT, transformers and DDP. None is imported."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from torch import nn

from anyshard._errors import UnsupportedError
from anyshard._patching import replaced, shadowed
from anyshard._shards.names import ModelMap


def discarding_merges(model: ModelMap, quantized: Iterable[str]) -> ExitStack:
    """PEFT skips an adapter that it has merged, so that note must go when the merged weights do."""
    stack = ExitStack()
    for module in dict.fromkeys(model.modules.values()):
        if isinstance(merged := vars(module).get("merged_adapters"), list):
            stack.enter_context(shadowed(module, "merged_adapters", list(merged)))
    # It merges into a quantized weight by replacing the object.
    for slot in (slot for name in quantized for slot in model.slots[name]):
        stack.enter_context(replaced(slot.owner._parameters, slot.attribute, slot.get()))
    return stack


def is_key_value_cache(value: Any) -> bool:
    caches = sys.modules.get("transformers.cache_utils")
    return caches is not None and isinstance(value, caches.Cache)


def without_caches(args: Any, kwargs: Any) -> tuple[Any, Any]:
    args = tuple(None if is_key_value_cache(value) else value for value in args)
    return args, {name: None if is_key_value_cache(v) else v for name, v in kwargs.items()}


def layer_index(module: nn.Module) -> int:
    """Its place in a key-value cache."""
    indices = (vars(inner).get("layer_idx") for inner in module.modules())
    return next((index for index in indices if isinstance(index, int)), 0)


def refuse_ddp_around(model: ModelMap) -> None:
    """Called as a forward begins."""
    outer = nn.parallel.DistributedDataParallel._active_ddp_module
    if outer is not None and any(module is model.root for module in outer.modules()):
        raise second_engine()


def second_engine() -> UnsupportedError:
    return UnsupportedError(
        "This model has an engine already, and DistributedDataParallel around it would average "
        "its gradients wrongly. Call what wrap() returned, and have your trainer add no DDP."
    )
