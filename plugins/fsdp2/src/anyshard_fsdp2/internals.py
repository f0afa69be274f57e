"""Every use of FSDP2's private parts."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from anyshard.backend import REMOVED, Found, find_enclosing, shadowed


def local(tensor: DTensor) -> torch.Tensor:
    return tensor._local_tensor


def recognise(module: nn.Module) -> Found | None:
    groups = _groups(module)
    managed = {id(p.sharded_param) for group in groups for p in group.fsdp_params}
    if groups:
        is_part = any(isinstance(p, DTensor) and id(p) not in managed for p in module.parameters())
        is_part |= not isinstance(module, FSDPModule) and "_is_fsdp_managed_module" in vars(module)
    else:
        is_part = any("_is_fsdp_managed_module" in vars(inner) for inner in module.modules())
    root: Any = find_enclosing(module, FSDPModule) if is_part else None
    if root is not None:
        module, groups = root, _groups(root)
    if not groups:
        return None
    meshes = (p.sharded_param.device_mesh for group in groups for p in group.fsdp_params)
    mesh = max(meshes, key=lambda mesh: mesh.size())
    if mesh.size() == dist.get_world_size():
        ranks = dist.group.WORLD
    else:
        ranks = (mesh if mesh.ndim == 1 else mesh._flatten()).get_group()
    policy = groups[0].fsdp_params[0].mp_policy
    return Found("fsdp2", module, ranks, compute_dtype=policy.param_dtype)


def start(root: nn.Module, *, fill_always: bool) -> None:
    """Fix the root and the shards' memory now, and make every rank reduce the same parameters."""
    _states(root)[0]._lazy_init()
    for state in _states(root):
        state._register_root_post_backward_final_callback = partial(_queue_end, weakref.ref(state))
    for group in _groups(root):
        _ignore_state_dicts(group)
        group._register_post_backward_hook = partial(_mark_inputs, weakref.ref(group))
        group.post_backward = _FillThenReduce(group, fill_always)
        group.finalize_backward = partial(_drop_prefetch_safely, weakref.ref(group))
        group.wait_for_unshard = partial(_finish_gathering, weakref.ref(group))


def _queue_end(reference: Any) -> None:
    """After `autograd.grad` inside forward, FSDP2 would free the units that are still running."""
    state = reference()
    queue = type(state)._register_root_post_backward_final_callback
    if state._state_ctx.iter_forward_root is None or torch.autograd._is_checkpoint_valid():
        return queue(state)  # type: ignore[no-any-return]
    with shadowed(state, "_root_post_backward_final_callback", partial(_end_in_forward, state)):
        queue(state)


def _end_in_forward(state: Any) -> None:
    shared = state._state_ctx
    idle = [each for each in shared.all_states if each._training_state.name != "FORWARD"]
    with shadowed(shared, "all_states", idle), shadowed(shared, "iter_forward_root", None):
        type(state)._root_post_backward_final_callback(state)


def _ignore_state_dicts(group: Any) -> None:
    """They go through the core's proxies, which FSDP2 would take for new shards."""
    for kind in ("save", "load"):
        for handle in getattr(group, f"_module_to_pre_{kind}_state_dict_hook_handle").values():
            handle.remove()
    for parameter in group.fsdp_params:
        parameter._post_load_hook_handle.remove()
        parameter.reset_sharded_param = lambda: None


def _mark_inputs(reference: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """FSDP2 would give the unit copies of its lists and dicts, and so lose what it adds to them."""
    group, given = reference(), {**dict(enumerate(args)), **kwargs}
    tensors = {key: value for key, value in given.items() if isinstance(value, torch.Tensor)}
    chosen = tensors if any(tensor.requires_grad for tensor in tensors.values()) else given
    _, marked = type(group)._register_post_backward_hook(group, (), chosen)
    given |= {key: _in_place(given[key], value) for key, value in marked.items()}
    return tuple(given[index] for index in range(len(args))), {name: given[name] for name in kwargs}


def _in_place(old: Any, new: Any) -> Any:
    if not isinstance(old, list | dict):
        return new
    for key in list(old) if isinstance(old, dict) else range(len(old)):
        old[key] = _in_place(old[key], new[key])
    return old


def _finish_gathering(reference: Any) -> None:
    """FSDP2 keeps the tensors of its first gather, and cannot train on inference tensors."""
    with torch.inference_mode(False), torch.no_grad():
        type(reference()).wait_for_unshard(reference())


def _drop_prefetch_safely(reference: Any) -> None:
    """A pass that stops early leaves a prefetch, whose memory the copy-in stream will use again."""
    group = reference()
    if (event := getattr(group._all_gather_result, "all_gather_event", None)) is not None:
        group.comm_ctx.all_gather_copy_in_stream.wait_event(event)
    type(group).finalize_backward(group)


class _FillThenReduce:
    """FSDP2 reduces only the gradients that this rank has, so ranks that differ mix them up."""

    def __init__(self, group: Any, always: bool) -> None:
        self._group, self._always = weakref.ref(group), always
        self._frozen = [p for p in group.fsdp_params if not p.sharded_param.requires_grad]

    def __call__(self, *args: Any) -> None:
        group: Any = self._group()
        if any(parameter.sharded_param.requires_grad for parameter in self._frozen):
            self._frozen = [p for p in self._frozen if not p.sharded_param.requires_grad]
            _follow_thawing(group)
        _fill_missing(group, self._always)
        type(group).post_backward(group, *args)


def _follow_thawing(group: Any) -> None:
    """FSDP2 took a unit's dtypes from what was trainable at first, and wants them all alike."""
    trained = [p for p in group.fsdp_params if p.sharded_param.requires_grad]
    if len({parameter.orig_dtype for parameter in trained}) == 1:
        group._init_mp_dtypes()
        return
    group._orig_dtype = widest = reduce(torch.promote_types, (p.orig_dtype for p in trained))
    group._reduce_dtype = next(filter(None, (p.reduce_dtype for p in trained)), None)
    for parameter in trained:
        parameter.sharded_param.grad_dtype = widest
        whole = getattr(parameter, "_unsharded_param", None)
        if whole is not None and group.mp_policy.param_dtype is None:
            gradient, whole.grad, whole.grad_dtype = whole.grad, None, widest
            whole.grad = None if gradient is None else gradient.to(widest)


def _fill_missing(group: Any, always: bool) -> None:
    gathered = [p for p in group.fsdp_params if hasattr(p, "_unsharded_param")]
    missing = [p for p in gathered if not _has_deferred(p)]
    if always or len(missing) < len(gathered):
        for parameter in missing:
            if parameter.sharded_param.requires_grad:
                whole = parameter._unsharded_param
                whole.grad = torch.zeros_like(whole, dtype=getattr(whole, "grad_dtype", None))


def _has_deferred(parameter: Any) -> bool:
    whole = getattr(parameter, "_unsharded_param", None)
    return whole is not None and (
        whole.grad is not None or parameter.unsharded_accumulated_grad is not None
    )


@contextmanager
def reducing(engine: nn.Module, enabled: bool) -> Iterator[None]:
    with ExitStack() as stack:
        for group in _groups(engine):
            stack.enter_context(shadowed(group, "reduce_grads", enabled))
            stack.enter_context(shadowed(group, "all_reduce_grads", enabled))
            if not hasattr(group.fsdp_params[0], "_unsharded_param"):
                _guard_never_gathered(group, stack)
        yield


def _guard_never_gathered(group: Any, stack: ExitStack) -> None:
    """With sync off, FSDP2 asks a unit that never ran for gradients that it cannot have."""
    finish = group.post_backward

    def post_backward(*args: Any) -> None:
        if hasattr(group.fsdp_params[0], "_unsharded_param"):
            finish(*args)

    stack.enter_context(shadowed(group, "post_backward", post_backward))


def reduce_deferred(engine: nn.Module) -> None:
    if any(_has_deferred(p) for group in _groups(engine) for p in group.fsdp_params):
        # FSDP2 reduces whatever is left at the end of any backward pass, so run an empty one.
        with reducing(engine, True), torch.inference_mode(False), torch.enable_grad():
            trigger = torch.zeros((), device="cpu", requires_grad=True)
            for state in _states(engine):
                trigger.register_hook(
                    lambda _, s=state: s._register_root_post_backward_final_callback()
                )
            trigger.backward()


def drop_deferred(engine: nn.Module) -> None:
    for group in _groups(engine):
        for parameter in filter(_has_deferred, group.fsdp_params):
            parameter._unsharded_param.grad = None
            if parameter.unsharded_accumulated_grad is not None:
                parameter.unsharded_accumulated_grad = None


@contextmanager
def plain_classes(engine: nn.Module) -> Iterator[None]:
    """FSDP2 gives each unit a subclass and a state, which forbid copying it."""
    with ExitStack() as stack:
        for unit in [module for module in engine.modules() if isinstance(module, FSDPModule)]:
            stack.callback(setattr, unit, "__class__", type(unit))
            unit.__class__ = type(unit).__bases__[-1]
            for key in [key for key in vars(unit) if key.startswith("__composable_api")]:
                stack.enter_context(shadowed(unit, key, REMOVED))
        for module in engine.modules():
            stack.enter_context(shadowed(module, "_is_fsdp_managed_module", REMOVED))
        yield


def reshard(engine: nn.Module) -> None:
    for group in _groups(engine):
        if group._all_gather_result is not None:
            # A prefetch that no unit has used. The next forward would take its old values.
            group.wait_for_unshard()
        group._to_sharded()


def gather_after_writes(engine: nn.Module) -> None:
    """FSDP2's gathers wait for the current stream only as a forward begins, if then."""
    for root in _states(engine):
        if root._is_root:
            current = root._device_handle.current_stream()
            root._comm_ctx.all_gather_copy_in_stream.wait_stream(current)
            root._comm_ctx.all_gather_stream.wait_stream(current)


# Only for roots that have run: until then more units may be added.
_settled: weakref.WeakKeyDictionary[nn.Module, list[weakref.ref[Any]]] = weakref.WeakKeyDictionary()


def _states(engine: nn.Module) -> list[Any]:
    if engine in _settled:
        return [state for reference in _settled[engine] if (state := reference()) is not None]
    found = (m._get_fsdp_state() for m in engine.modules() if isinstance(m, FSDPModule))
    states = list({id(state): state for state in found}.values())
    if isinstance(engine, FSDPModule) and states[0]._is_root:
        _settled[engine] = [weakref.ref(state) for state in states]
    return states


def _groups(engine: nn.Module) -> list[Any]:
    groups: list[Any] = []
    for state in _states(engine):
        several = getattr(state, "_fsdp_param_groups", None)
        groups += filter(None, [state._fsdp_param_group] if several is None else several)
    return groups
