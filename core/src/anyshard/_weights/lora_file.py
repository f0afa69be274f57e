"""diffusers' file of adapters: keys that begin with a pipeline's component, and their configs."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any

from anyshard._errors import CheckpointError, UnsupportedError, listing
from anyshard._facade.view import ModelView
from anyshard._weights import adapters, packaging
from anyshard._weights.adapters import AdapterFile
from anyshard._weights.packaging import PEFT_PREFIX
from anyshard._weights.sources import Derived, Source

CONFIGS = "lora_adapter_metadata"
"""The key in the file's metadata."""

_KINDS = {"LORA": ".lora_", "LOKR": ".lokr_"}
"""Those that diffusers loads, with what marks their keys."""
_MAGNITUDE = ".lora_magnitude_vector"
_MATRIX = re.compile(r"\.(lora_[AB]|(lora|lora_linear_layer)\.(down|up))\.weight$")


def is_default_for(root: Any) -> bool:
    """Whether diffusers added the adapter, and can load it again."""
    is_its_own = packaging.is_diffusers(root) and packaging.has_added_adapters(root)
    return is_its_own and _can_hold(adapters.active_adapter(root)[1])


def _can_hold(config: Any) -> bool:
    return config.peft_type.value in _KINDS and not getattr(config, "target_parameters", None)


def component_of(root: Any) -> str:
    """The name that pipelines have for a denoiser."""
    is_unet = any(kind.__name__.startswith("UNet") for kind in type(root).__mro__)
    return "unet" if is_unet else "transformer"


def plan(views: Mapping[str, ModelView]) -> AdapterFile:
    """The adapters of these components. Each model's keys begin with its component too."""
    keys, settings, others = {}, dict[str, Any](), []
    for component, view in views.items():
        _, config = adapters.active_adapter(view.root)
        if not _can_hold(config):
            raise UnsupportedError(
                f"diffusers loads only LoRA and LoKr on modules, and {component!r} has another "
                "adapter. Pass that model alone, to export it for PEFT."
            )
        tensors, mark = packaging.tensor_keys(view), _KINDS[config.peft_type.value]
        for name, key in adapters.trained_keys(view).items():
            saved = f"{component}.{name.removeprefix(PEFT_PREFIX)}"
            if saved.endswith(_MAGNITUDE) and packaging.is_transformers(
                packaging.base_of(view.root)
            ):
                # transformers loads a text encoder's, and misses DoRA's under PEFT's own name.
                saved += ".weight"
            keys[saved] = f"{component}.{key}"
            if key in tensors and mark not in saved:
                others.append(saved)
        settings |= {f"{component}.{k}": v for k, v in adapters.settings(config).items()}
    if others:
        warnings.warn(
            f"Besides the adapter, the file has {listing(others, 4)}. load_weights and the model's "
            "load_lora_adapter read those, but a pipeline's load_lora_weights refuses or ignores "
            "them. For a pipeline, export the whole model with merge=True.",
            stacklevel=2,
        )
    metadata = {CONFIGS: json.dumps(settings, indent=2, sort_keys=True)}
    return AdapterFile(packaging.LORA, keys, {}, metadata)


def is_one(source: Source, own_keys: Collection[str]) -> bool:
    """Such files have any name, and older ones no configs."""
    if source.lora_configs is not None:
        return True
    if source.adapter_config is not None or any(PEFT_PREFIX in key for key in source.shapes):
        return False
    matrices = set(filter(_MATRIX.search, source.shapes))
    return bool(matrices) and matrices.isdisjoint(own_keys)


def read(source: Source, root: Any, keys: Mapping[str, str]) -> Source:
    """The part for this model, as if PEFT had saved it."""
    wanted = {name.removeprefix(PEFT_PREFIX) for name in adapters.adapter_keys(root, keys)}
    start, ahead = _start(source, root, wanted), PEFT_PREFIX if packaging.is_peft(root) else ""
    part = Derived(source)
    for saved in source.shapes:
        if saved.startswith(start):
            part.rename(saved, ahead + _spelt(saved.removeprefix(start), root))
    part.extras = {
        ahead + _spelt(saved.removeprefix(start), root): value
        for saved, value in source.extras.items()
        if saved.startswith(start)
    }
    if any(key.endswith(".alpha") for key in (*part.shapes, *part.extras)):
        raise CheckpointError(
            f"{source.path} keeps its alphas as tensors. Load it with the pipeline's "
            "load_lora_weights before wrap()."
        )
    part.is_adapter, part.adapter_config = True, json.dumps(_settings(source, start, root))
    if source.lora_configs is None:
        part.hint = " It has no config, and diffusers then takes each alpha to equal its rank."
    return part


def _start(source: Source, root: Any, wanted: Collection[str]) -> str:
    """What the model's keys begin with in the file. `save_lora_adapter` adds nothing to them."""
    components = sorted({key.partition(".")[0] for key in source.shapes})
    if source.component is not None:
        if source.component not in components:
            raise CheckpointError(
                f"{source.path} has no component {source.component!r}, only {listing(components)}."
            )
        return f"{source.component}."
    parts = (key.partition(".") for key in source.shapes)
    fitting = sorted({first for first, _, rest in parts if _spelt(rest, root) in wanted})
    if len(fitting) > 1:
        raise CheckpointError(
            f"{source.path} has adapters for {listing(fitting)}, and each may be this model's. "
            f"Say which, as in load_weights(model, path, component={fitting[0]!r})."
        )
    return f"{fitting[0]}." if fitting else ""


def _spelt(key: str, root: Any) -> str:
    """diffusers' training scripts rename the matrices, and CLIP had one more level."""
    if not hasattr(packaging.base_of(root), "text_model"):
        key = key.removeprefix("text_model.")
    key = re.sub(r"\.(lora|lora_linear_layer)\.down\.", ".lora_A.", key)
    key = re.sub(r"\.(lora|lora_linear_layer)\.up\.", ".lora_B.", key)
    return key.removeprefix(PEFT_PREFIX).replace(f"{_MAGNITUDE}.weight", _MAGNITUDE)


def _settings(source: Source, start: str, root: Any) -> dict[str, Any]:
    try:
        saved = dict(json.loads(source.lora_configs or "{}"))
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"The {CONFIGS} of {source.path} is malformed: {error}.") from error
    if own := {k.removeprefix(start): v for k, v in saved.items() if k.startswith(start)}:
        return own
    # The ranks are the model's, or the shapes would differ.
    config = adapters.settings(adapters.active_adapter(root)[1])
    ranks = {"lora_alpha": config.get("r"), "alpha_pattern": config.get("rank_pattern")}
    return ranks | {"use_rslora": False}
