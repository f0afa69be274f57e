"""Follows a wrapped module's backward passes, however they were started."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle


def in_backward() -> bool:
    """Whether autograd is running, as when a checkpointed forward is recomputed."""
    return torch._C._current_graph_task_id() != -1


def differentiable_tensors(value: Any) -> list[torch.Tensor]:
    """The tensors that need a gradient in any nest of containers, dataclasses and objects."""
    return list(search(value, set(), depth=8))


def search(value: Any, seen: set[int], depth: int) -> Iterator[torch.Tensor]:
    """The same, down to `depth`, passing over the objects whose ids are in `seen`."""
    if id(value) in seen or not depth or isinstance(value, str | int | float | type | nn.Module):
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        if value.requires_grad:
            yield value
        return
    if isinstance(value, Mapping):
        items: Any = value.values()
    elif isinstance(value, list | tuple | set):
        items = value
    else:
        slots = (getattr(value, name, None) for name in getattr(value, "__slots__", ()))
        items = [*getattr(value, "__dict__", {}).values(), *slots]
    for item in items:
        yield from search(item, seen, depth - 1)


def nodes_before(starts: Iterable[Any]) -> Iterator[Any]:
    """These nodes of autograd's graph, and all that backward would run after them."""
    pending, seen = list(starts), {None}
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            pending.extend(following for following, _ in node.next_functions)
            yield node


def weakly(method: Callable[..., Any], *bound: Any) -> Callable[..., Any]:
    """A hook that does not keep the method's object alive: autograd hides cycles from the GC."""
    reference, function = weakref.ref(method.__self__), method.__func__  # type: ignore[attr-defined]

    def hook(*args: Any, **kwargs: Any) -> Any:
        target = reference()
        return None if target is None else function(target, *bound, *args, **kwargs)

    return hook


class BackwardWatcher:
    """Tells listeners when a backward pass reaches the module, gives a gradient, and ends."""

    def __init__(self) -> None:
        self.syncing = True
        """False inside `no_sync`."""
        self.reached: set[str] = set()
        """The parameters that this pass has given a gradient, on this rank."""
        self.on_start: list[Callable[[], None]] = []
        self.on_gradient: list[Callable[[str], None]] = []
        self.on_end: list[Callable[[], None]] = []
        """Called after the engine's own autograd callbacks."""
        self._on_first_gradient: Callable[[], None] = lambda: None
        self._running = False
        self._ending = False
        self._hooks: dict[str, Callable[..., None]] = {}

    def _watch_leaf(self, name: str, tensor: Any) -> RemovableHandle:
        handle: RemovableHandle = tensor.register_post_accumulate_grad_hook(self._hook(name))
        return handle

    def _watch_view(self, name: str, tensor: Any, first: Callable[..., Any]) -> None:
        """`register_hook` without its handle, which is costly for each view in each forward."""
        if tensor._backward_hooks is None:
            tensor._backward_hooks = OrderedDict()
            tensor.grad_fn._register_hook_dict(tensor)
        tensor._backward_hooks.update({(name,): first, name: self._hook(name)})

    def _hook(self, name: str) -> Callable[..., None]:
        if name not in self._hooks:
            self._hooks[name] = partial(_arrived, weakref.ref(self), name)
        return self._hooks[name]

    def _start(self) -> None:
        if self._running:
            return
        self.reached = set()
        for listener in self.on_start:
            listener()
        self._running = True
        engine: Any = torch.autograd.Variable._execution_engine
        # Queued from a callback, it runs after those that the engine queues during the pass.
        engine.queue_callback(lambda: engine.queue_callback(self._end))

    def _abandon(self) -> None:
        """Forget a pass that raised, and so never ended."""
        self._running = False

    def _end(self) -> None:
        self._ending = True
        try:
            for listener in self.on_end:
                listener()
        finally:
            self._running = self._ending = False


def _arrived(reference: weakref.ref[BackwardWatcher], name: str, _: Any) -> None:
    """It runs for each gradient, so it is one call deep."""
    watcher = reference()
    if watcher is None or watcher._ending:
        return
    if not watcher._running:
        watcher._start()
    if not watcher.reached:
        watcher._on_first_gradient()
    watcher.reached.add(name)
    for listener in watcher.on_gradient:
        listener(name)
