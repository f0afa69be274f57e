"""The module that `wrap` returns."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any, NoReturn, Self

import torch
from torch import nn

from anyshard._errors import ModuleFreedError, UnsupportedError
from anyshard._facade import state_dicts
from anyshard._facade.handle import SessionHandle
from anyshard._facade.registry import register
from anyshard._facade.view import ModelView
from anyshard._patching import eager
from anyshard._plan.config import Precision
from anyshard._shards.names import join
from anyshard._training import forward_hooks, global_hooks, libraries
from anyshard._training.autocast import autocast
from anyshard._training.session import TrainingSession
from anyshard._training.watcher import weakly
from anyshard._wrap import parts


class _Box:
    def __init__(self, content: Any) -> None:
        self.content = content


def _boxed(value: Any) -> Any:
    """Engines copy the containers that they look into, and the caller would not see an append."""
    return _Box(value) if isinstance(value, list | dict) else value


def _unboxed(value: Any) -> Any:
    return value.content if isinstance(value, _Box) else value


class Entry(nn.Module):
    """What the engine wraps. As its root, it lets any method of the model run like `forward`."""

    def __init__(self, module: nn.Module, setting: Precision, device: torch.device) -> None:
        super().__init__()
        self.module = module
        self.target: tuple[nn.Module, str] = module, "__call__"
        """The module and the method that the next forward runs."""
        self.contexts: list[Callable[[], Any]] = [lambda: autocast(setting, device)]
        self.finish: Callable[[Any], tuple[Any, list[torch.Tensor]]] = lambda output: (output, [])

    def forward(self, /, *args: Any, **kwargs: Any) -> tuple[Any, list[torch.Tensor]]:
        """Engines get a list of the tensors to hook, and the output in a box they leave shut."""
        module, method = self.target
        args, kwargs = tuple(map(_unboxed, args)), {k: _unboxed(v) for k, v in kwargs.items()}
        with ExitStack() as stack:
            for context in self.contexts:
                stack.enter_context(context())
            output = getattr(module, method)(*args, **kwargs)
        output, tensors = self.finish(output)
        return _Box(output), tensors


class Wrapped(nn.Module):
    """Owns the engine, but keeps it out of sight: its tree and attributes are the user's."""

    def __init__(self, session: TrainingSession, entry: Entry) -> None:
        super().__init__()
        root = session.model.root
        self.training = entry.module.training
        handle = SessionHandle(
            self, session.backend, lambda me, _: me._anyshard_session, owned=True
        )
        vars(self).update(
            _anyshard_session=session,
            _anyshard_engine=session.engine,
            _anyshard_entry=entry,
            _anyshard_handle=handle,
            # Libraries read these directly. `_modules` stays empty, or a load by a module around
            # this one would go on into the sharded children.
            _parameters=root._parameters,
            _buffers=root._buffers,
            _non_persistent_buffers_set=root._non_persistent_buffers_set,
        )
        entry.finish = eager(weakly(session.forward.leave_model))
        register(self, handle, (session.engine, entry, entry.module))
        parts.install(session, weakly(self._anyshard_run))

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._anyshard_call("__call__", *args, **kwargs)

    def _anyshard_call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._anyshard_run(self._anyshard_entry.module, method, *args, **kwargs)

    def _anyshard_run(self, module: nn.Module, method: str, /, *args: Any, **kwargs: Any) -> Any:
        call = _begin_call(self, module, method, (args, kwargs))
        if call is None:
            return getattr(module, method)(*args, **kwargs)
        if self._anyshard_session.backend.sharded:
            args, kwargs = tuple(map(_boxed, args)), {k: _boxed(v) for k, v in kwargs.items()}
        try:
            output = self._anyshard_engine(*args, **kwargs)[0].content
        except BaseException as error:
            _end_call(call, error)
            raise
        _end_call(call, None)
        return output

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("_anyshard", "__")):
            return super().__getattr__(name)
        if name == "_ddp_params_and_buffers_to_ignore" and self._anyshard_session.peers.size > 1:
            # The first thing that torch's DDP asks of the module that it is given.
            raise libraries.second_engine()
        if name in self._anyshard_session.config.methods:
            return functools.partial(self._anyshard_call, name)
        return getattr(self._anyshard_session.model.root, name)

    def __setattr__(self, name: str, value: Any) -> None:
        session = vars(self).get("_anyshard_session")
        if session is None or name in vars(self) or hasattr(type(self), name):
            return super().__setattr__(name, value)
        root = session.model.root
        if any(map(_has_parameters, (value, getattr(root, name, None)))):
            raise UnsupportedError(
                f"The engine has taken the parameters. Set {name!r} before wrap()."
            )
        return setattr(root, name, value)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        return _root(self).named_children()

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Any:
        return _root(self).named_modules(memo, prefix, remove_duplicate)

    def get_submodule(self, target: str) -> nn.Module:
        return _root(self).get_submodule(target)

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        _root(self).apply(fn)
        return self

    def train(self, mode: bool = True) -> Self:
        self._anyshard_engine.train(mode)
        self.training = mode
        return self

    def __repr__(self) -> str:
        return f"Wrapped({self._anyshard_session.backend.name!r}, {_root(self)!r})"

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """Under the plain model's names."""
        session = self._anyshard_session
        shown = session.step_state.summoned.shown if session.step_state.summoned else ()
        for key, name in session.model.aliases.items():
            if (key != name and remove_duplicate) or ("." in key and not recurse):
                continue
            tensor = session.model.parameter(name) if name in shown else session.visible(name)
            yield join(prefix, key), tensor

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, torch.Tensor]]:
        seen: set[int] = set()
        for key, buffer in self._anyshard_session.model.buffers().items():
            if (id(buffer) in seen and remove_duplicate) or ("." in key and not recurse):
                continue
            seen.add(id(buffer))
            yield join(prefix, key), buffer

    def zero_grad(self, set_to_none: bool = True) -> None:
        session = self._anyshard_handle.session()
        session.zero_grad(session.at_rest, set_to_none)

    def state_dict(
        self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> Any:
        """The facade's full state, so it is collective. An edit of a value is written back."""
        view = ModelView(self._anyshard_handle.session())
        full = parts.linked(self._anyshard_session, state_dicts.state_dict(view, "full", None))
        destination = {} if destination is None else destination
        destination.update({prefix + key: value for key, value in full.items()})
        return destination

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        if assign:
            raise UnsupportedError(
                "assign=True would take the parameters from the engine. Omit it."
            )
        return state_dicts.load_state_dict(
            ModelView(self._anyshard_handle.session()), state_dict, strict, False
        )

    def _load_from_state_dict(
        self, state: Any, prefix: str, _: Any, __: Any, missing: Any, unexpected: Any, ___: Any
    ) -> None:
        """How a module around this one loads it."""
        own = {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}
        result = self.load_state_dict(own, strict=False)
        missing += [prefix + key for key in result.missing_keys]
        unexpected += [prefix + key for key in result.unexpected_keys]

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        session = self._anyshard_session
        global_hooks.require_no_conversion(session, set(session.at_rest), fn)
        return self

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise UnsupportedError(
            "A wrapped module cannot be copied or pickled. Copy the model before wrap(), "
            "or use its facade's state_dict()."
        )

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # As the interpreter shuts down, the engine and this module's globals may be gone.
        if is_finalizing() or self._anyshard_handle.closed:
            return
        # The process group may have been destroyed first.
        with suppress(Exception):
            self._anyshard_session.close()
        forward_hooks.refuse_calls_after_drop(self._anyshard_session)


def _root(wrapped: Wrapped) -> nn.Module:
    session: TrainingSession = wrapped._anyshard_session
    return session.model.root


def _has_parameters(value: Any) -> bool:
    is_module = isinstance(value, nn.Module)
    return any(True for _ in value.parameters()) if is_module else isinstance(value, nn.Parameter)


@eager
def _begin_call(
    wrapped: Wrapped, module: nn.Module, method: str, arguments: object
) -> AbstractContextManager[None] | None:
    session: TrainingSession = wrapped._anyshard_session
    if wrapped._anyshard_handle.closed:
        raise ModuleFreedError("This module was closed. Build and wrap a new one.")
    if session.step_state.summoned is not None:
        return None
    if session.peers.size > 1 and not session.forward.calls_open:
        libraries.refuse_ddp_around(session.model)
    path = session.model.path_of(module) or "the model"
    call = session.call(f"a call of {path}" if method == "__call__" else f"{method}()", arguments)
    call.__enter__()
    wrapped._anyshard_entry.target = module, method
    return call


@eager
def _end_call(call: AbstractContextManager[None], error: BaseException | None) -> None:
    call.__exit__(None if error is None else type(error), error, None)
