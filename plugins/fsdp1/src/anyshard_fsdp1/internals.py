"""Every use of FSDP1's private parts."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils
from torch.distributed.fsdp._common_utils import HandleTrainingState, TrainingState

from anyshard import UnsupportedError
from anyshard.backend import (
    Found,
    ModelMap,
    Peers,
    Plan,
    Shard,
    Slot,
    eager,
    find_enclosing,
    shadowed,
    weakly,
)


def recognise(module: nn.Module) -> Found | None:
    found = wrappers(module)
    if isinstance(module, FSDP):
        is_part = not module._is_root
    else:
        is_part = any(
            hasattr(tensor, "_fsdp_flattened") for tensor in module.parameters(recurse=not found)
        )
        is_part |= "_is_fsdp_managed_module" in vars(module)
    if is_part and (root := find_enclosing(module, FSDP)) is not None:
        module, found = root, wrappers(root)
    if not found:
        return None
    first = found[0]
    group = first.process_group
    if (across := getattr(first, "_inter_node_pg", None)) is not None:
        if group.size() * across.size() != dist.get_world_size():
            raise UnsupportedError(
                "Hybrid FSDP1 on a part of the world must be made by wrap(mesh=...)."
            )
        group = dist.group.WORLD
    return Found("fsdp1", module, group, _slots(module), first.mixed_precision.param_dtype)


def _slots(engine: nn.Module) -> list[list[Slot]]:
    """Without `use_orig_params`, only the flat parameter knows where the originals were."""
    found: dict[object, list[Slot]] = {}
    for unit in _units(engine):
        flat = unit._handle.flat_param
        for attribute, owner, _ in flat._param_infos:
            found[owner, attribute] = [Slot(owner, attribute)]
        for attribute, owner, _, first_attribute, first_owner, _ in flat._shared_param_infos:
            found[first_owner, first_attribute].append(Slot(owner, attribute))
    flattened = {slot for slots in found.values() for slot in slots}
    for owner in engine.modules():
        for attribute, parameter in owner._parameters.items():
            slot = Slot(owner, attribute)
            if parameter is not None and attribute != "_flat_param" and slot not in flattened:
                found.setdefault(id(parameter), []).append(slot)
    return list(found.values())


def describe(engine: nn.Module, model: ModelMap, peers: Peers) -> list[Shard]:
    shards = []
    for unit in _units(engine):
        handle, flat = unit._handle, unit._handle.flat_param
        across = (
            getattr(unit, "_inter_node_pg", None) if handle.uses_sharded_strategy else peers.group
        )
        local = getattr(flat, "_local_shard", flat).data
        path = model.path_of(unit.module) or ""
        for index, (attribute, owner, _) in enumerate(flat._param_infos):
            info, shape = flat._shard_param_infos[index], flat._shapes[index]
            data = _cut(local, info)
            shards.append(
                Shard(
                    model.name_of(owner, attribute),
                    shape,
                    data.view(shape) if data.numel() == shape.numel() else data,
                    info.intra_param_start_idx or 0,
                    replica=0 if across is None else across.rank(),
                    replicas=1 if across is None else across.size(),
                    unit=path,
                    holder=flat._params[index]
                    if handle._use_orig_params and _is_foreign(engine)
                    else flat,
                    holder_offset=0 if handle._use_orig_params else info.offset_in_shard or 0,
                )
            )
    return shards


def _cut(flat_shard: torch.Tensor, info: Any) -> torch.Tensor:
    start = info.offset_in_shard or 0
    return flat_shard[start : start + (info.numel_in_shard or 0)]


def held(wrapper: Any) -> nn.Module:
    """What was given to the wrapper. Its `module` would leave out a checkpoint wrapper."""
    module: nn.Module = wrapper._fsdp_wrapped_module
    return module


@contextmanager
def _run_by_hooks(wrapper: Any) -> Iterator[None]:
    """Do what the wrapper's `forward` does from hooks, so that it need not be in the tree."""
    module = held(wrapper)
    before, after = partial(_before_unit, wrapper), partial(_after_unit, wrapper)
    with (
        module.register_forward_pre_hook(before, prepend=True, with_kwargs=True),
        module.register_forward_hook(after),
    ):
        yield


@eager
def _before_unit(wrapper: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
    _end_pass_in_forward(wrapper)
    unshard = _runtime_utils._pre_forward_unshard
    return _runtime_utils._pre_forward(wrapper, wrapper._handle, unshard, module, args, kwargs)


@eager
def _after_unit(wrapper: Any, module: nn.Module, args: Any, output: Any) -> None:
    # FSDP1 hooks the tensors where they are. What it returns has copies of their containers.
    reshard = _runtime_utils._post_forward_reshard
    _runtime_utils._post_forward(wrapper, wrapper._handle, reshard, wrapper, None, output)


def _end_pass_in_forward(unit: Any) -> None:
    """FSDP1 ends only a pass that came through the root, and `autograd.grad` in forward did not."""
    handle = unit._handle
    if getattr(handle, "_ran_pre_backward_hook", False) and torch._C._current_graph_task_id() < 0:
        _runtime_utils._catch_all_reshard(unit)
        handle._ran_pre_backward_hook, handle._needs_pre_backward_unshard = False, True
        unit.training_state, handle._training_state = TrainingState.IDLE, HandleTrainingState.IDLE


class Accumulator:
    """Keeps a wrapped model's gradients between backward passes.

    FSDP1 drops the earlier gradient of a unit that a later pass does not use, and has no way to
    finish a deferred reduction. So after each pass its gradients are moved here.
    """

    def __init__(self, root: Any, plan: Plan, emptied: Mapping[Any, list[nn.Parameter]]) -> None:
        """`emptied` has each unit's parameters, if `use_orig_params` is off."""
        self._emptied = emptied
        self.wrappers = wrappers(root)
        self.units = [wrapper for wrapper in self.wrappers if wrapper._handle]
        self.reduced: dict[FSDP, torch.Tensor] = {}
        self.deferred: dict[FSDP, torch.Tensor] = {}
        # Deferred gradients would add up in 16 bits, or on the device that is being relieved.
        self.can_defer = not (plan.config.precision.mixed or plan.config.cpu_offload)
        self._watcher, self._dynamic = plan.watcher, plan.config.dynamic
        self._hooked: dict[torch.Tensor, Any] = {}
        """By flat parameter, the node whose hook is kept for a later pass."""
        self._current_stream = root._device_handle.current_stream
        self._compute_stream = self._current_stream()
        self.hooks = ExitStack()

    @classmethod
    def attach(cls, root: Any, plan: Plan, emptied: Mapping[Any, list[nn.Parameter]]) -> None:
        _runtime_utils._lazy_init(root, root)
        self = root._anyshard_accumulator = cls(root, plan, emptied)
        root.register_forward_pre_hook(weakly(self._note_forward))
        root.register_forward_hook(weakly(self._end_forward))
        plan.watcher.on_start.append(weakly(self._note_hooks))
        plan.watcher.on_start.append(weakly(self._follow_freezing))
        plan.watcher.on_end.append(weakly(self._collect))
        plan.watcher.on_end.append(weakly(self._expect_another_pass))
        for wrapper in self.wrappers[1:]:
            self.hooks.enter_context(_run_by_hooks(wrapper))
        for index, unit in enumerate(self.units):
            _follow_proxies(unit._handle)
            flat, trains = unit._handle.flat_param, unit._handle.flat_param.requires_grad
            if flat.is_floating_point():
                # A frozen unit may be thawed later.
                flat.requires_grad_().register_hook(weakly(self._hand_back, index))
                flat.requires_grad_(trains)
            if unit._handle._offload_params:
                unit._handle.prepare_gradient_for_optim = weakly(self._show_offloaded, index)

    def finish(self) -> None:
        for unit in self.units:
            if unit in self.deferred:
                self._add(unit, _reduce(unit, self.deferred.pop(unit)))

    @eager
    def _note_forward(self, module: nn.Module, args: Any) -> None:
        self._compute_stream = self._current_stream()
        for unit, parameters in self._emptied.items():
            if any(parameter.requires_grad for parameter in parameters):
                unit._handle.flat_param.requires_grad_()
        for flat, state in self._hook_states():
            # This one only frees a frozen unit, and would keep FSDP1 from hooking the gradient.
            if _trains(flat) and state[0] in (None, state[-1]):
                state[-1].remove()
                del flat._post_backward_hook_state

    @eager
    def _end_forward(self, module: nn.Module, args: Any, output: Any) -> None:
        for unit in self.units:
            _end_pass_in_forward(unit)

    def _follow_freezing(self) -> None:
        """FSDP1 asserts that a unit is as frozen at the end of backward as it was in forward."""
        for flat, state in self._hook_states():
            node = state[0] if len(state) > 1 else None
            flat._post_backward_hook_state = (node, state[-1]) if _trains(flat) else state[-1:]

    def _hook_states(self) -> Iterator[tuple[Any, Any]]:
        flats = (unit._handle.flat_param for unit in self.units)
        states = ((flat, vars(flat).get("_post_backward_hook_state")) for flat in flats)
        return ((flat, state) for flat, state in states if state is not None)

    def _note_hooks(self) -> None:
        """A pass that keeps its graph, as the first of a gradient penalty does, has a sequel."""
        keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph()
        states = self._hook_states() if keeps_graph else ()
        self._hooked = {flat: state[0] for flat, state in states if len(state) > 1 and state[0]}

    def _expect_another_pass(self) -> None:
        """FSDP1 prepares for one backward, in forward. With no hook, `_collect` reduces a unit."""
        for unit in self.units:
            handle, flat = unit._handle, unit._handle.flat_param
            handle._needs_pre_backward_unshard = True
            if (node := self._hooked.get(flat)) is not None:
                reduce = partial(_runtime_utils._post_backward_hook, unit, handle, flat)
                flat._post_backward_hook_state = node, node.register_hook(reduce)

    def forget_graphs(self) -> None:
        """After a write no older graph will run, and the next forward must hook its own."""
        for flat, state in self._hook_states() if self._hooked else ():
            if flat in self._hooked and self._hooked[flat] is state[0]:
                state[-1].remove()
                del flat._post_backward_hook_state
        self._hooked = {}

    def _hand_back(self, index: int, gradient: torch.Tensor | None) -> torch.Tensor | None:
        # FSDP1 frees the unit next, on a stream that has waited only for the gradient. The
        # backward of a frozen layer adds nothing to that, and may still be reading its weights.
        self._current_stream().wait_stream(self._compute_stream)
        earlier = None if gradient is None else self.deferred.pop(self.units[index], None)
        return gradient if earlier is None or gradient is None else earlier.add_(gradient)

    def _show_offloaded(self, index: int) -> None:
        """FSDP1 shows its host buffer even if this pass has not filled it. And it reuses it."""
        flat = self.units[index]._handle.flat_param
        vars(flat).pop("_saved_grad_shard", None)
        if flat._post_backward_called:
            flat.grad = flat._cpu_grad.clone()

    def _collect(self) -> None:
        syncing = self._watcher.syncing or not self.can_defer
        for unit in self.units:
            flat = unit._handle.flat_param
            gradient = flat.grad
            # After a forward with no backward, FSDP1's hook may wait on a 16-bit or device copy
            # that is gone. The gradient is then still whole.
            if gradient is not None and syncing and _kind(gradient) == _kind(flat._local_shard):
                self._add(unit, gradient.data)
            elif gradient is not None:
                self.deferred[unit] = gradient.data
            elif self._dynamic and flat.requires_grad and unit not in self.deferred:
                size = flat._unpadded_unsharded_size
                self.deferred[unit] = torch.zeros(
                    size, dtype=flat.dtype, device=unit.compute_device
                )
            flat._post_backward_called = False
            for parameter in (flat, *(flat._params or ())):
                parameter.grad = None
        if syncing:
            self.finish()

    def _add(self, unit: FSDP, gradient: torch.Tensor) -> None:
        self.reduced[unit] = self.reduced[unit].add_(gradient) if unit in self.reduced else gradient


def _trains(flat: Any) -> bool:
    return any(parameter.requires_grad for parameter in flat._params or [flat])


def _follow_proxies(handle: Any) -> None:
    """No user code sees FSDP1's parameters, so it need not look for edits of them."""
    handle._skip_writeback_check = True
    handle._setattr_param = handle._setattr_tensor = _put
    handle._use_unsharded_views = partial(_use_unsharded_views, weakref.ref(handle))
    if handle._use_orig_params:
        handle.flat_param._tensors = _KeptViews(handle.flat_param._tensors)
    # Without `use_orig_params`, it would show among the module's own.
    handle._fully_sharded_module._parameters.pop("_flat_param", None)


class _KeptViews(list[Any]):
    """FSDP1 drops forward's views after one backward, and another would need them."""

    def __setitem__(self, index: Any, view: Any) -> None:
        if view is not None:
            super().__setitem__(index, view)


def _put(owner: Any, attribute: str, tensor: torch.Tensor) -> None:
    """FSDP1 would delete the entry first, and so upset a loop over the module's parameters."""
    vars(owner).pop(attribute, None)
    owner._parameters[attribute] = tensor


def _use_unsharded_views(reference: Any, as_params: bool) -> None:
    """A frozen view of a trainable flat parameter would get a gradient, and be no Parameter."""
    handle = reference()
    type(handle)._use_unsharded_views(handle, as_params)
    flat = handle.flat_param
    if as_params or not handle._use_orig_params:
        return
    frozen = {}
    for parameter, (attribute, owner, _) in zip(flat._params, flat._param_infos, strict=True):
        if not parameter.requires_grad:
            whole = nn.Parameter(owner._parameters[attribute].data, requires_grad=False)
            frozen[owner, attribute] = owner._parameters[attribute] = whole
    for attribute, owner, _, first_attribute, first_owner, _ in flat._shared_param_infos:
        if (first_owner, first_attribute) in frozen:
            owner._parameters[attribute] = frozen[first_owner, first_attribute]


def _kind(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device


@torch.no_grad()
def _reduce(unit: Any, whole: torch.Tensor) -> torch.Tensor:
    """The collectives of FSDP1's own reduction, which only a backward pass can start."""
    handle = unit._handle
    whole = whole.to(handle._reduce_dtype) / unit._gradient_predivide_factor
    if handle.uses_sharded_strategy:
        padded, piece = _runtime_utils._get_reduce_scatter_tensors(unit, whole)
        scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
        scatter(piece, padded, group=unit.process_group)
        across = getattr(unit, "_inter_node_pg", None)
    else:
        piece, across = whole, unit.process_group
    if across is not None:
        dist.all_reduce(piece, group=across)
    return piece.div_(unit._gradient_postdivide_factor).to(handle.flat_param._local_shard)  # type: ignore[no-any-return]


def gradient_pieces(engine: nn.Module) -> Iterator[torch.Tensor | None]:
    """In the order of `describe`."""
    accumulator = _accumulator(engine)
    if accumulator is not None:
        accumulator.finish()
    for unit in _units(engine):
        flat = unit._handle.flat_param
        if accumulator is not None:
            gradient = accumulator.reduced.get(unit)
        else:
            gradient = _finish_in_place(unit)
        if accumulator is None and unit._handle._use_orig_params:
            yield from (parameter.grad for parameter in flat._params)
        else:
            yield from (
                None if gradient is None else _cut(gradient, i) for i in flat._shard_param_infos
            )


def _finish_in_place(unit: Any) -> torch.Tensor | None:
    """For a model that other code wrapped: leave the gradient where its optimizer looks."""
    handle, flat = unit._handle, unit._handle.flat_param
    if flat.grad is None:
        return None
    # Only a reduction resets this flag.
    if flat._post_backward_called:
        piece = _reduce(unit, flat.grad)
        earlier = vars(flat).pop("_saved_grad_shard", None)
        flat.grad = piece if earlier is None else piece + earlier
        flat._post_backward_called = False
        if handle._use_orig_params:
            for parameter in flat._params:
                parameter.grad = None
            flat._is_grad_none_mask[:] = [not p.requires_grad for p in flat._params]
            handle._use_sharded_grad_views()
    return flat.grad  # type: ignore[no-any-return]


def drop_gradients(engine: nn.Module) -> None:
    if (accumulator := _accumulator(engine)) is not None:
        accumulator.reduced.clear()
        accumulator.deferred.clear()
    for unit in _units(engine):
        unit._handle.flat_param.grad = None
        unit._handle.flat_param._post_backward_called = False
        vars(unit._handle.flat_param).pop("_saved_grad_shard", None)


@contextmanager
def deferring(engine: nn.Module) -> Iterator[None]:
    accumulator = _accumulator(engine)
    with ExitStack() as stack:
        for wrapper in wrappers(engine) if accumulator is None or accumulator.can_defer else ():
            stack.enter_context(shadowed(wrapper, "_sync_gradients", False))
        yield


def reshard(engine: nn.Module) -> None:
    """A forward with no backward leaves units gathered, and the next one would reuse them."""
    for unit in _units(engine):
        handle = unit._handle
        if (
            unit._is_root is not None
            and handle.uses_sharded_strategy
            and not handle.needs_unshard()
        ):
            _runtime_utils._reshard(unit, handle, True)
        elif handle._use_orig_params and handle._skipped_use_sharded_views:
            handle._use_sharded_views()
        elif unit._is_root is not None and handle._offload_params:
            # After pinning, or on one rank after a forward, the flat parameter is only a copy.
            flat = handle.flat_param
            if flat.data_ptr() != flat._local_shard.data_ptr():
                handle._use_sharded_flat_param()
    # A prefetch that no unit has used may still be reading the shards.
    for current, side in _gather_streams(engine):
        current.wait_stream(side)


def gather_after_writes(engine: nn.Module) -> None:
    """FSDP1's gathers wait for the current stream only as a forward begins, not a backward."""
    for current, side in _gather_streams(engine):
        side.wait_stream(current)


def forget_graphs(engine: nn.Module) -> None:
    if (accumulator := _accumulator(engine)) is not None:
        accumulator.forget_graphs()


def _gather_streams(engine: nn.Module) -> Iterator[tuple[Any, Any]]:
    """The current stream, beside each stream that reads the shards."""
    for root in wrappers(engine):
        if root._is_root:
            for side in (root._pre_unshard_stream, root._unshard_stream):
                yield root._device_handle.current_stream(), side


def unhook(engine: nn.Module) -> None:
    """After a forward with no backward, autograd holds the model where the GC cannot see."""
    if (accumulator := _accumulator(engine)) is not None:
        accumulator.hooks.close()
    for unit in _units(engine):
        flat = unit._handle.flat_param
        if (state := vars(flat).pop("_post_backward_hook_state", None)) is not None:
            state[-1].remove()
        for attribute, owner, *_ in (*flat._param_infos, *flat._shared_param_infos):
            vars(owner).pop(attribute, None)
            # Asking a view for its node would raise, once a step has outdated it.
            view = owner._parameters.get(attribute)
            if view is not None and view.requires_grad and view._base is not None:
                owner._parameters[attribute] = None
        flat._tensors = None if flat._tensors is None else [None] * len(flat._tensors)


def _accumulator(engine: nn.Module) -> Accumulator | None:
    accumulator: Accumulator | None = vars(engine).get("_anyshard_accumulator")
    return accumulator


def _is_foreign(engine: nn.Module) -> bool:
    return _accumulator(engine) is None


def wrappers(engine: nn.Module) -> list[Any]:
    accumulator = _accumulator(engine)
    return (
        accumulator.wrappers
        if accumulator
        else [m for m in engine.modules() if isinstance(m, FSDP)]
    )


def _units(engine: nn.Module) -> list[Any]:
    return [wrapper for wrapper in wrappers(engine) if wrapper._handle]
