"""`export(merge=True)`: PEFT merges each adapted layer in a copy of that layer alone."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from anyshard._errors import ConfigError, UnsupportedError, listing
from anyshard._facade.view import ModelView
from anyshard._shards import quantized
from anyshard._shards.names import ModelMap, join
from anyshard._shards.pieces import CPU
from anyshard._storage.tensor_file import Spec
from anyshard._weights import holdings, packaging, skeleton
from anyshard._weights.holdings import Holdings
from anyshard._weights.production import Job, Planned

_REMEDY = "Use export_adapter, and load the adapter beside its base."


class _Layer(NamedTuple):
    path: str
    names: list[str]
    """Of its tensors, the adapters' among them."""
    base: set[int]
    """The ids of the stand-ins that merging may write to."""
    merged: nn.Module


def merged(view: ModelView, own: Holdings) -> tuple[Any, Holdings]:
    """A skeleton of the merged model, and how to make its tensors."""
    _require_mergeable(view)
    copies = holdings.blank_skeleton(view)
    base = _base_of(copies.of(view.path))
    first_keys = {name: key for key, name in reversed(view.keys().items())}
    stored = {n: own.tensors[first_keys[n]] for n in copies.tensors if n in first_keys}
    origins = {id(copies.tensors[name]): planned for name, planned in stored.items()}

    layers = list(_unload_all(base, copies))
    if not layers:
        raise ConfigError("merge=True needs a model with PEFT's adapters, and this one has none.")
    _warn_of_ties(view.model, layers, copies)
    held = skeleton.tensors_by_module(view.model)
    for group in _sharing_a_base(layers):
        names = list(dict.fromkeys(name for layer in group for name in layer.names))
        run = partial(_merge, view.model, held, [layer.path for layer in group], names)
        job = Job([stored[name] for name in names], run)
        for layer in group:
            for name, tensor in _tensors(layer.merged, layer.path).items():
                origins[id(tensor)] = Planned(Spec(tuple(tensor.shape), tensor.dtype), name, job)

    result = ModelMap(base, lambda module: None)
    if left := [
        path for path, module in result.modules.items() if packaging.is_tuner_layer(module)
    ]:
        raise UnsupportedError(f"PEFT leaves the adapter of {left[0]!r} unmerged. {_REMEDY}")
    _note_untied_embeddings(base)
    tensors = {key: origins[id(tensor)] for key, tensor in _tensors(base, "").items()}
    extra = {
        key: own.extra[first_keys[join(copies.paths[module], "_extra_state")]]
        for key, module in result.extra_states().items()
    }
    parameters = holdings.elements(tensors[name] for name in result.slots)
    return base, Holdings(tensors, extra, parameters)


def _require_mergeable(view: ModelView) -> None:
    if view.all_stages.size > view.peers.size:
        raise UnsupportedError(
            "merge=True needs every layer's module on the first rank, and a pipeline stage has "
            "only some. Export without it, load that into the whole model, and merge there."
        )
    # In a model that wrap() made, the parameters are proxies and the session knows.
    parameters = () if view.session.owned else map(view.model.parameter, view.model.slots)
    has_quantizer = getattr(view.root, "hf_quantizer", None) is not None
    if has_quantizer or view.session.quantized or any(map(quantized.is_quantized, parameters)):
        raise UnsupportedError(
            "merge=True cannot merge into a quantized base. Use export_adapter, and load the "
            "adapter onto the base in bf16 or fp32 to merge it there."
        )


def _base_of(root: Any) -> Any:
    """transformers and diffusers put adapters into the model itself, with nothing around it."""
    if not isinstance(root, getattr(sys.modules.get("peft"), "PeftMixedModel", ())):
        if not packaging.is_peft(root):
            return root
        if root.active_peft_config.is_prompt_learning:
            raise UnsupportedError(
                "A learnt prompt cannot be merged. "
                "Use save_pretrained inside summon_full_parameters()."
            )
    tuner = root.base_model
    if not hasattr(type(tuner), "merge_and_unload"):
        raise UnsupportedError(f"PEFT cannot merge a {type(tuner).__name__}. {_REMEDY}")
    _refusing(tuner._check_merge_allowed, "this model")
    return tuner.model


def _refusing(work: Callable[[], object], what: str) -> None:
    try:
        work()
    except Exception as error:
        # Stand-ins have no values, which some kinds of adapter look at.
        if "meta" not in str(error).lower():
            raise UnsupportedError(f"PEFT cannot merge {what}: {error!r}. {_REMEDY}") from error


def _unloads_itself(module: nn.Module) -> bool:
    return hasattr(type(module), "unload_and_optionally_merge_module")


def _unload_all(parent: nn.Module, copies: skeleton.Skeleton) -> Iterator[_Layer]:
    """A rehearsal on stand-ins, which gives the merged model's structure and PEFT's refusals."""
    names = {id(tensor): name for name, tensor in copies.tensors.items()}
    done: dict[nn.Module, nn.Module] = {}

    def visit(module: Any) -> Iterator[_Layer]:
        for attribute, child in module._modules.items():
            if not (packaging.is_tuner_layer(child) or _unloads_itself(child)):
                yield from visit(child)
                continue
            if child not in done:
                path = copies.paths[child]
                tuners: list[Any] = [
                    inner for inner in child.modules() if packaging.is_tuner_layer(inner)
                ]
                inputs = [names[id(tensor)] for tensor in _tensors(child, "").values()]
                base = {id(p) for tuner in tuners for p in tuner.get_base_layer().parameters()}
                for tuner in tuners:
                    vars(tuner)["merge"] = partial(_rehearse, tuner.merge, path)
                done[child] = _unloaded(child)
                # A copy in `modules_to_save` only takes its original's place.
                if tuners:
                    yield _Layer(path, inputs, base, done[child])
            module._modules[attribute] = done[child]

    return visit(parent)


def _rehearse(merge: Callable[..., None], path: str, **options: Any) -> None:
    _refusing(partial(merge, **options), f"the adapter of {path!r}")


def _unloaded(layer: Any) -> Any:
    """What stands in the layer's place after PEFT's `merge_and_unload`."""
    if _unloads_itself(layer):
        return layer.unload_and_optionally_merge_module(
            merge=True, safe_merge=False, adapter_names=None
        )
    # Adapters of different kinds lie inside each other.
    inner = layer.base_layer
    while packaging.is_tuner_layer(inner):
        inner.merge()
        inner = inner.base_layer
    layer.merge()
    return layer.get_base_layer()


def _tensors(module: nn.Module, path: str) -> dict[str, torch.Tensor]:
    """As `state_dict` has them, but with their identities, and asking for no extra state."""
    model = ModelMap(module, lambda inner: None)
    found = {name: model.parameter(name) for name in model.slots} | model.buffers()
    return {join(path, key): found[name] for key, name in model.keys().items() if name in found}


def _warn_of_ties(model: ModelMap, layers: Sequence[_Layer], copies: skeleton.Skeleton) -> None:
    tied = {id(t) for name, t in copies.tensors.items() if len(model.slots.get(name, ())) > 1}
    # Trainable tokens stand in for the same rows in every user of the weight.
    adding = (layer for layer in layers if not any("trainable_tokens" in n for n in layer.names))
    if paths := [layer.path for layer in adding if layer.base & tied]:
        warnings.warn(
            f"The weight under the adapter of {listing(paths)} is tied, and merging changes it for "
            "all of its users, so the export computes something else than the model. Build the "
            "base untied, or use export_adapter.",
            stacklevel=2,
        )


def _sharing_a_base(layers: Sequence[_Layer]) -> list[list[_Layer]]:
    """Layers with a tied weight are merged together, each into the other's result."""
    groups = list(range(len(layers)))
    first: dict[int, int] = {}
    for index, layer in enumerate(layers):
        for earlier in {first.setdefault(tensor, index) for tensor in layer.base} - {index}:
            groups = [groups[earlier] if group == groups[index] else group for group in groups]
    members: dict[int, list[_Layer]] = {}
    for group, layer in zip(groups, layers, strict=True):
        members.setdefault(group, []).append(layer)
    return list(members.values())


def _merge(
    model: ModelMap,
    held: dict[str, dict[str, str]],
    paths: list[str],
    names: list[str],
    tensors: list[torch.Tensor],
) -> dict[str, torch.Tensor]:
    given = dict(zip(names, tensors, strict=True))
    copies = skeleton.Skeleton(model, held, given.__getitem__, CPU)
    results = {path: _unloaded(copies.of(path)) for path in paths}
    made = {
        name: tensor.detach()
        for path, result in results.items()
        for name, tensor in _tensors(result, path).items()
    }
    # Modules may refer to each other in a cycle, and the collector would come too late.
    for module in copies.paths:
        vars(module).clear()
    return made


def _note_untied_embeddings(base: Any) -> None:
    """With a trained copy of one of the two, loaders must no longer tie them."""
    if not packaging.is_transformers(base):
        return
    try:
        layers = base.get_input_embeddings(), base.get_output_embeddings()
    except NotImplementedError:
        return
    first, second = (getattr(layer, "weight", None) for layer in layers)
    differ = first is not None and second is not None and first is not second
    if differ and getattr(base.config, "tie_word_embeddings", False):
        base.config.tie_word_embeddings = False
