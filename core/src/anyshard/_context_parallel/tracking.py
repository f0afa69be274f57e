"""Follows split positions through a model's operations, from the marks of their arguments."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from anyshard._context_parallel import layout as layouts
from anyshard._context_parallel.marks import LOST, POOLED, Marks, Positions, along, plain_storage
from anyshard._errors import UnsupportedError

Found = list[tuple[torch.Tensor, Positions]]

# Elementwise functions that torch does not tag so, by the names that Python gives them.
_ELEMENTWISE = {"and", "or", "xor", "truediv", "floordiv", "mod", "polar", "complex"}
_CONCATENATING = {"cat", "concat", "concatenate"}
_RESHAPING = {"reshape", "reshape_as", "flatten", "ravel"}
_REDUCING = {"sum", "mean", "amax", "amin", "var", "std", "cumsum", "logsumexp", "softmax"}
_MULTIPLYING = {"matmul", "bmm", "baddbmm"}
# These take only a dtype, device or shape from their other arguments.
_CONVERTING = {"to", "type_as", "expand_as", "view_as", "reshape_as"}


class Tracker:
    def __init__(self, marks: Marks, group: dist.ProcessGroup) -> None:
        self._marks, self._group = marks, group

    def run(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Call `func`, and mark what it makes of split tensors."""
        name, is_elementwise, is_in_place = _kind_of(getattr(func, "__name__", ""))
        if name is None:
            return func(*args, **kwargs)
        given = _tensors(args[:1] if name in _CONVERTING else (*args, *kwargs.values()))
        found = [(t, positions) for t in given if (positions := self._marks.find(t)) is not None]
        if not found:
            return func(*args, **kwargs)
        known = [(tensor, positions) for tensor, positions in found if positions.layout]
        # Of lost, cut and pooled, the worst sorts first.
        unknown = min(LOST, *(positions for _, positions in found))
        if any(_pools(name, *each, args, kwargs) for each in known):
            known, unknown = [], POOLED
        if is_elementwise and known and unknown is POOLED:
            raise pooling_refused()
        if is_elementwise and known and len(given) > 1:
            line_up = functools.partial(self._lined_up, *known[0])
            args = [*args[:is_in_place], *map(line_up, args[is_in_place:])]
            kwargs = {k: v if k == "out" else line_up(v) for k, v in kwargs.items()}
        result = func(*args, **kwargs)

        if is_in_place or kwargs.get("out") is not None:
            for target in _tensors([args[0] if is_in_place else kwargs["out"]]):
                self._mark_written(target, known if is_elementwise else [], unknown)
            return result
        for output in _tensors([result]):
            storage = plain_storage(output)
            if any(storage is plain_storage(tensor) for tensor in given):
                continue
            if name in _CONCATENATING:
                dim = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))
                positions = self._concatenated(given, dim % output.ndim)
            else:
                positions = _carried(name, is_elementwise, known, output, args, kwargs)
            self._marks.put(output, positions or unknown)
        return result

    def _lined_up(self, split: torch.Tensor, positions: Positions, value: Any) -> Any:
        """An operand with the positions of `split`. Of a whole one, that is this rank's part."""
        dim, layout = positions.dim - split.ndim, positions.layout
        if value is split or not isinstance(value, torch.Tensor) or value.ndim < -dim:
            return value
        if along(split, positions, dim) is None:
            return value
        own = self._marks.find(value)
        if own is None and value.shape[dim] == layouts.total_length(layout):
            return layouts.take_part(value, dim, layout, self._group)
        other = along(value, own, dim)
        if other not in (None, layout):
            raise UnsupportedError(
                f"Two tensors meet whose positions differ: {layouts.describe(layout)}, and "
                f"{layouts.describe(other or ())}. Split both before their sequences are "
                "concatenated, or both after; or take one of them out of context_plan."
            )
        return value

    def _mark_written(self, target: torch.Tensor, known: Found, unknown: Positions) -> None:
        storage = plain_storage(target)
        if storage is None or self._marks.find(target) is not None:
            return
        fills_it = target.nbytes == storage.nbytes()
        positions = _broadcast(*known[0], target) if known and fills_it else None
        self._marks.put(target, positions or unknown)

    def _concatenated(self, pieces: list[torch.Tensor], dim: int) -> Positions | None:
        found = [(piece, self._marks.find(piece)) for piece in pieces if piece.numel()]
        known = {positions for _, positions in found if positions and positions.layout}
        if all(positions.dim != dim for positions in known):
            return known.pop() if len(known) == 1 else None
        segments: list[layouts.Segment] = []
        for piece, positions in found:
            layout = along(piece, positions, dim) if positions else layouts.whole(piece.shape[dim])
            if layout is None:
                return None
            segments += layout
        return Positions(dim, layouts.joined(segments))


@functools.cache
def _kind_of(name: str) -> tuple[str | None, bool, bool]:
    """The plain name, or None if there is nothing to follow; whether elementwise; in place."""
    if name in ("__get__", "__set__", "size", "dim") or name.startswith("new_"):
        return None, False, False
    plain, is_in_place = name.strip("_"), name.endswith("_") and not name.endswith("__")
    if name.startswith(("__i", "__r")) and _is_elementwise(plain[1:]):
        plain, is_in_place = plain[1:], name.startswith("__i")
    return plain, _is_elementwise(plain), is_in_place or name == "__setitem__"


def _is_elementwise(name: str) -> bool:
    operator: Any = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads = operator.overloads() if hasattr(operator, "overloads") else ()
    tagged = any(torch.Tag.pointwise in getattr(operator, each).tags for each in overloads)
    return tagged or name in _ELEMENTWISE


def _tensors(values: Iterable[Any]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [item for item in value if isinstance(item, torch.Tensor)]
    return found


def _pools(name: str, tensor: torch.Tensor, positions: Positions, args: Any, kwargs: Any) -> bool:
    """Whether the operation sums over the positions. Counts, as a router makes them, may."""
    dim = positions.dim - tensor.ndim
    if name in _MULTIPLYING and len(args) > 1:
        return (tensor is args[-2] and dim == -1) or (tensor is args[-1] and dim == -2)
    if name not in _REDUCING or not tensor.is_floating_point():
        return False
    dims = args[1] if len(args) > 1 else kwargs.get("dim")
    return not {dim, positions.dim}.isdisjoint(dims if isinstance(dims, list | tuple) else [dims])


def pooling_refused() -> UnsupportedError:
    return UnsupportedError(
        "The model sums over a split sequence, and would get only this rank's part of the sum. "
        "If that is attention, use scaled_dot_product_attention: in transformers, "
        "attn_implementation='sdpa'. In context_plan, you can also move the split point after "
        "that step, or add a gather point before it."
    )


def _carried(
    name: str, is_elementwise: bool, known: Found, output: torch.Tensor, args: Any, kwargs: Any
) -> Positions | None:
    """Where a new tensor has the positions of the first argument that has some."""
    if not known or name == "einsum":
        return None
    source, positions = known[0]
    if is_elementwise:
        return _broadcast(source, positions, output)
    if name in _RESHAPING:
        return _reshaped(source, positions, output)
    dim = positions.dim
    if name == "stack":
        dim += (args[1] if len(args) > 1 else kwargs.get("dim", 0)) % output.ndim <= dim
        return positions._replace(dim=dim)
    # Layers, norms, casts and the like work on the later dimensions, or repeat the earlier ones.
    if output.ndim == source.ndim:
        stays = output.shape[dim] == source.shape[dim]
    else:
        stays = output.shape[: dim + 1] == source.shape[: dim + 1]
    return positions if stays else None


def _broadcast(
    source: torch.Tensor, positions: Positions, output: torch.Tensor
) -> Positions | None:
    dim = positions.dim + output.ndim - source.ndim
    return positions._replace(dim=dim) if dim >= 0 else None


def _reshaped(source: torch.Tensor, positions: Positions, output: torch.Tensor) -> Positions | None:
    """A reshape keeps the number of elements from one position to the next."""
    step = math.prod(source.shape[positions.dim + 1 :]) * positions.inner
    length = layouts.local_length(positions.layout)
    for dim, size in enumerate(output.shape):
        inner, rest = divmod(step, math.prod(output.shape[dim + 1 :]) or 1)
        if inner and not rest and size % (inner * length) == 0:
            return Positions(dim, positions.layout, inner)
    return None
