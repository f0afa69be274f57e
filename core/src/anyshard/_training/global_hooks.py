"""Changes to torch itself, in place for as long as any model that `wrap` made is open.

Each is for something that torch has no hook for, and that would go past the engine in silence.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from anyshard._errors import StateError, UnsupportedError
from anyshard._facade.registry import registered_handle
from anyshard._facade.session import Session
from anyshard._patching import eager, replaced
from anyshard._proxies.tensors import Proxy, View, plain
from anyshard._shards.layouts import has_own_storage, parameter_like
from anyshard._training import double_backward, gradient_checks, loss_scale
from anyshard._training.session import TrainingSession
from anyshard._training.step_options import StepOptions

# Ordered, because every rank must reach the sessions in the same order.
_sessions: weakref.WeakKeyDictionary[TrainingSession, None] = weakref.WeakKeyDictionary()
_installed = ExitStack()
_prepared_steps_open = 0
_whole_shapes: dict[int, tuple[str, torch.Size]] = {}
_DATA: Any = torch._C.TensorBase.data


def install(session: TrainingSession) -> None:
    if not _sessions:
        _installed.enter_context(register_optimizer_step_pre_hook(_before_any_step))
        _installed.enter_context(_preceded("zero_grad", _clear_within))
        _installed.enter_context(_preceded("_apply", _before_conversion))
        _installed.enter_context(_checked_data())
        run_backward = functools.partial(double_backward.run_backward, _in_sharded_forward)
        _installed.enter_context(_around(torch.autograd, "_engine_run_backward", run_backward))
    for name, parameter in session.originals.items():
        if session.at_rest[name].data is parameter and name not in session.quantized:
            whole = replaced(_whole_shapes, id(parameter), (name, parameter.shape))
            session.installed.enter_context(whole)
    _sessions[session] = None
    session.installed.callback(_release, session)


def _release(session: TrainingSession) -> None:
    _sessions.pop(session, None)
    if not _sessions:
        _installed.close()


@contextmanager
def prepared_step() -> Iterator[None]:
    """Enclose a step that a prepared optimizer asks of the original."""
    global _prepared_steps_open
    _prepared_steps_open += 1
    try:
        yield
    finally:
        _prepared_steps_open -= 1


@eager
def refuse_own_step(original: Optimizer, args: Any, kwargs: Any) -> None:
    """A step hook for an optimizer that has been prepared."""
    if not _prepared_steps_open:
        raise StateError("Step the optimizer that prepare_optimizer returned, not the original.")


@contextmanager
def _around(owner: object, name: str, outer: Callable[..., Any]) -> Iterator[None]:
    """Call `outer` in place of a function, with that function and its arguments."""
    own = getattr(owner, name)

    @functools.wraps(own)
    def extended(*args: Any, **kwargs: Any) -> Any:
        return outer(own, *args, **kwargs)

    setattr(owner, name, extended)
    yield
    # If other code has since patched it over ours, ours stays beneath and finds nothing to do.
    if getattr(owner, name) is extended:
        setattr(owner, name, own)


def _preceded(method: str, first: Callable[..., None]) -> AbstractContextManager[None]:
    """Run `first` before a method of `nn.Module`."""

    def both(own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        first(*args, **kwargs)
        return own(*args, **kwargs)

    return _around(nn.Module, method, both)


def _in_sharded_forward() -> bool:
    """Asked as a pass with `create_graph` begins."""
    running = [s for s in _sessions if s.backend.sharded and s.forward.calls_open]
    if any(session.config.tensor_plan for session in running):
        raise gradient_checks.second_derivative_refused()
    return bool(running)


def _names_within(module: nn.Module) -> Iterator[tuple[TrainingSession, set[str]]]:
    inside = {id(inner) for inner in module.modules()}
    for session in list(_sessions):
        slots = session.model.slots.items()
        if names := {n for n, places in slots if any(id(s.owner) in inside for s in places)}:
            yield session, names


@eager
def _clear_within(module: nn.Module, set_to_none: bool = True) -> None:
    """An engine drops its gradients faster than `p.grad = None` could, and without a collective."""
    for session, names in _names_within(module):
        if session.step_state.summoned is None:
            session.zero_grad(names, set_to_none)


@eager
def _before_conversion(
    module: nn.Module, convert: Callable[..., Any], recurse: bool = True
) -> None:
    """For `to`, `half` and the like. A cast of an engine's parameter would cut it off."""
    if not any(map(registered_handle, module.modules())):
        return
    for session, names in _names_within(module):
        summoned = session.step_state.summoned
        shown = names & summoned.shown.keys() if summoned else set()
        if session.backend.communicates:
            require_no_conversion(session, names - shown, convert)
        for name in shown:
            parameter = session.model.parameter(name)
            if _converts(convert, parameter.dtype, parameter.device):
                _put_a_copy(session, name)


def require_no_conversion(session: Session, names: set[str], convert: Callable[..., Any]) -> None:
    dtypes = {session.at_rest[name].data.dtype for name in names}
    if any(_converts(convert, dtype, session.device) for dtype in dtypes):
        raise UnsupportedError(
            "A wrapped module cannot be cast or moved. Do that before wrap(), or use "
            "wrap(precision=...) and init(device=...), or do it inside summon_full_parameters()."
        )


def _converts(convert: Callable[..., Any], dtype: torch.dtype, device: torch.device) -> bool:
    example = torch.empty(0, dtype=dtype, device=device)
    converted = convert(example)
    return (converted.dtype, converted.device) != (example.dtype, example.device)


def _put_a_copy(session: Session, name: str) -> None:
    parameter = session.model.parameter(name)
    if parameter is session.visible(name) and not has_own_storage(parameter):
        copy = parameter_like(parameter, parameter.data, parameter.requires_grad)
        for owner, attribute in session.model.slots[name]:
            owner._parameters[attribute] = copy


@contextmanager
def _checked_data() -> Iterator[None]:
    """`p.data = value` asks neither tensor's class."""

    def set_data(parameter: nn.Parameter, value: torch.Tensor) -> None:
        if isinstance(value, Proxy | View):
            value = plain(value).clone()
        if id(parameter) in _whole_shapes:
            name, shape = _whole_shapes[id(parameter)]
            if value.shape != shape:
                raise UnsupportedError(
                    f"{name!r} has the shape {tuple(shape)} in the engine, and cannot get "
                    f"{tuple(value.shape)}. Resize it before wrap()."
                )
        _DATA.__set__(parameter, value)

    nn.Parameter.data = property(_DATA.__get__, set_data)  # type: ignore[assignment]
    yield
    del nn.Parameter.data


@eager
def _before_any_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if _prepared_steps_open:
        return
    tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    for session in list(_sessions):
        names = _names_by_identity(session)
        stepped = [(session.at_rest[names[id(t)]], t) for t in tensors if id(t) in names]
        if not stepped:
            continue
        # Whole parameters with true gradients need no preparation, only a finished reduction.
        if loss_scale.of_session(session) or any(shard.data is not t for shard, t in stepped):
            raise StateError(
                f"This optimizer cannot step a {session.backend.name} model as it is. "
                "Use optimizer = anyshard.prepare_optimizer(optimizer, model)."
            )
        session.gradients()
        session.begin_step(StepOptions(optimizer.param_groups, (s.name for s, _ in stepped)))


def _names_by_identity(session: Session) -> dict[int, str]:
    """From the `id` of any tensor that stands for a parameter, to that parameter's name."""
    names = {id(shard.holder): name for name, shard in session.at_rest.items()}
    for name in session.at_rest:
        names |= {id(session.originals[name]): name, id(session.visible(name)): name}
    return names
