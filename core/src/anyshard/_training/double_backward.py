"""Lets a gradient through a sharded model be differentiated again, as a gradient penalty is.

The first pass, with `create_graph=True`, builds a graph that no engine has hooked. Two things make
the second pass look like any other. The new graph saves copies of the weights that it needs. And
it leads back to where the first pass began, so that the engine hears of each unit as usual.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from anyshard._shards.layouts import has_own_storage, storage_of
from anyshard._training.watcher import nodes_before

_MARK = "_anyshard_gathered"

_passes_open = 0
_has_run = False


def mark_gathered(unit: Hashable, weights: Iterable[torch.Tensor]) -> None:
    """Their memory is the engine's, and will be freed under any view of it."""
    for storage in map(storage_of, weights):
        if storage is not None:
            vars(storage).setdefault(_MARK, set()).add(unit)


def mark_outputs(outputs: Iterable[torch.Tensor]) -> None:
    """A pass that comes to one of these enters a sharded model."""
    for output in outputs:
        node: Any = output.grad_fn
        if node is not None:
            node.metadata[_MARK] = True


def is_prepared() -> bool:
    """Whether the graph that the running pass builds will outlive the gathered weights."""
    return _passes_open > 0


def has_run() -> bool:
    """If so, a second pass may reach any model's parameters with no gradient."""
    return _has_run


def run_backward(
    in_sharded_forward: Callable[[], bool],
    run: Callable[..., Any],
    roots: Sequence[torch.Tensor | GradientEdge],
    gradients: Sequence[torch.Tensor | None],
    keep_graph: bool,
    create_graph: bool,
    inputs: Sequence[Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Stands in for `run`, which is how torch's `backward` and `grad` start a pass."""
    with ExitStack() as stack:
        can_prepare = create_graph and inputs and _can_prepare(roots)
        nodes = _graph(roots) if can_prepare else []
        if nodes and (in_sharded_forward() or any(_MARK in node.metadata for node in nodes)):
            for node in nodes:
                if isinstance(node, BackwardCFunction):
                    node.register_hook(_nothing_from_nothing)
            gradients = tuple(map(_tied, gradients, roots))
            stack.enter_context(_saving_copies())
            # Nodes run newest first, but each thread numbers its own. Those of a GPU's thread
            # would run amid another forward's units, and not at the same point on every rank.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        return run(roots, gradients, keep_graph, create_graph, inputs, *args, **kwargs)


def _can_prepare(roots: Sequence[Any]) -> bool:
    # torch.func allows no hooks on saved tensors, and a bare edge has no tensor to lead back to.
    are_tensors = all(isinstance(root, torch.Tensor) for root in roots)
    return are_tensors and torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]


def _graph(roots: Sequence[Any]) -> list[Any]:
    starts = [get_gradient_edge(root).node for root in roots if root.requires_grad]
    return list(nodes_before(starts))


def _nothing_from_nothing(made: tuple[Any, ...], given: tuple[Any, ...]) -> tuple[None, ...] | None:
    """A custom Function takes None for zeros, and Adam would step what those zeros reach."""
    return (None,) * len(made) if all(gradient is None for gradient in given) else None


@torch.enable_grad()
def _tied(gradient: torch.Tensor | None, root: Any) -> Any:
    return None if gradient is None else gradient * _One.apply(root)  # type: ignore[no-untyped-call]


class _One(torch.autograd.Function):
    """A factor that depends on `root` but gives it no gradient, not even zeros."""

    @staticmethod
    def forward(ctx: Any, root: torch.Tensor) -> torch.Tensor:
        return root.new_ones(())

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> None:
        return None


@contextmanager
def _saving_copies() -> Iterator[None]:
    global _passes_open, _has_run
    pack, unpack = torch._C._autograd._top_saved_tensors_default_hooks(False) or (_pack, _unpack)
    copies: dict[Hashable, torch.Tensor] = {}
    _passes_open, _has_run = _passes_open + 1, True
    try:
        with saved_tensors_hooks(lambda tensor: pack(_apart(tensor, copies)), unpack):
            yield
    finally:
        _passes_open -= 1
        copies.clear()


def _apart(tensor: torch.Tensor, copies: dict[Hashable, torch.Tensor]) -> torch.Tensor:
    """`tensor`, or a copy if it is in a gathered weight. One that is used often is copied once."""
    storage = storage_of(tensor)
    units = () if storage is None else vars(storage).get(_MARK, ())
    if has_own_storage(tensor) or len(units) > 1:
        return tensor.detach().clone()
    if not units:
        return tensor
    place = storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
    if place not in copies:
        copies[place] = tensor.detach().clone()
    return copies[place]


def _pack(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    return tensor.detach(), tensor._version


def _unpack(saved: tuple[torch.Tensor, int]) -> torch.Tensor:
    """Hooks turn off torch's own check."""
    tensor, version = saved
    if tensor._version != version:
        raise RuntimeError(
            f"A tensor of shape {tuple(tensor.shape)} that the second backward needs was modified "
            "by an inplace operation after the pass with create_graph=True. Change a copy of it."
        )
    return tensor
