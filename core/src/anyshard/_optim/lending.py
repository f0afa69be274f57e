"""Gives an optimizer its weights and gradients for one call, and takes back what it changed."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, NoReturn, cast

import torch
import torch.distributed as dist

from anyshard._errors import StateError
from anyshard._facade.session import Session
from anyshard._optim import widening
from anyshard._optim.binding import OptimizerBinding, OptimizerView
from anyshard._patching import shadowed
from anyshard._proxies import parameters as proxies
from anyshard._shards.gathering import Gathering
from anyshard._training import global_hooks

if TYPE_CHECKING:
    from anyshard._training.session import TrainingSession

_ALIGNMENT = 64

Tensors = dict[str, torch.Tensor]
Views = Mapping[str, OptimizerView]


class Lending:
    """For one call of the optimizer. A closure takes everything back, and then lends again."""

    def __init__(self, bound: OptimizerBinding, call: str, *, steps: bool) -> None:
        self._bound, self._call = bound, call
        self._may_draw = steps and not bound.is_plain
        """Whether it may draw random numbers, so that copies of a weight would drift apart."""
        has_wholes = any(view.is_lent for view in bound.by_mode["model"].values())
        self._communicates = bound.peers.size > 1 and (
            self._may_draw or has_wholes or bool(bound.by_mode["parameters"])
        )
        self._wholes: Tensors = {}
        """The same tensors each time, since the optimizer may keep views of them."""
        self._open: ExitStack | None = None
        self._zeroed: bool | None = None
        """The `set_to_none` of a `zero_grad` that the optimizer called on itself."""

    @property
    def is_open(self) -> bool:
        return self._open is not None

    def lend(self, gradients: Tensors | None) -> None:
        """Collective. `gradients` has this rank's piece of each that any rank has."""
        bound, skips_unused = self._bound, gradients is not None and self._bound.is_plain
        changing = (gradients or {}).keys() if skips_unused else bound.parameters.keys()
        with ExitStack() as stack:
            stack.callback(self._apply_zero_grad)
            for session, names in self._by_session(changing) if not bound.engine_runs_it else ():
                stack.enter_context(session.writing("step", names))
            stack.enter_context(bound.on_holders())
            for session, _ in bound.members if bound.differs_in_step else ():
                stack.enter_context(shadowed(session, "call", _refuse_forward))
            stack.enter_context(self._on_shards(bound.by_mode["shards"], gradients or {}))
            wholes = bound.by_mode["parameters"] | bound.by_mode["model"]
            wholes = {key: view for key, view in wholes.items() if key in changing}
            if wholes:
                stack.enter_context(self._on_wholes(wholes, gradients or {}))
            if bound.differs_in_step:
                stack.enter_context(self._outdating_graphs(gradients or {}))
            if bound.widened and not bound.steps_in_batches:
                narrow = (view for key, view in _trained(bound.widened).items() if key in changing)
                stack.enter_context(widening.widened(bound, narrow))
            if self._communicates:
                stack.enter_context(self._failing_together())
            stack.enter_context(global_hooks.prepared_step())
            self._open = stack.pop_all()

    def take_back(self, error: BaseException | None = None) -> None:
        """Collective. After an `error`, only what was stepped in place stays changed."""
        stack, self._open = self._open, None
        if stack is not None:
            stack.__exit__(None if error is None else type(error), error, None)

    def zero_grad(self, set_to_none: bool) -> None:
        self._zeroed = set_to_none
        for group in self._bound.local.param_groups:
            for holder in group["params"]:
                if set_to_none:
                    holder.grad = None
                elif holder.grad is not None:
                    holder.grad.zero_()

    def _apply_zero_grad(self) -> None:
        set_to_none, self._zeroed = self._zeroed, None
        if set_to_none is not None:
            for session, names in self._bound.members:
                session.zero_grad(names, set_to_none)

    def _by_session(self, keys: Collection[str]) -> list[tuple[Session, Collection[str]]]:
        if len(keys) == len(self._bound.parameters):
            return list(self._bound.members)
        views = [self._bound.parameters[key] for key in keys]
        return [
            (s, [v.shard.name for v in views if v.session is s]) for s, _ in self._bound.members
        ]

    @contextmanager
    def _outdating_graphs(self, keys: Collection[str]) -> Iterator[None]:
        """Autograd counts no write through `.data`, so after such a step an old graph runs on."""
        views = [self._bound.parameters[key] for key in keys]
        holders = [view.holder for view in views if view.is_stepped_here]
        before = [holder._version for holder in holders]
        yield
        if any(holder._version != old for holder, old in zip(holders, before, strict=True)):
            for session, names in self._by_session(keys):
                if session.owned:
                    cast("TrainingSession", session).outdate_graphs(set(names))

    @contextmanager
    def _failing_together(self) -> Iterator[None]:
        """A rank that fails would leave the others waiting for its weights."""
        peers, failure = self._bound.peers, None
        try:
            yield
        except Exception as error:
            failure = error
        failed = torch.tensor([failure is not None], dtype=torch.int32, device="cpu")
        with peers.talking(self._call):
            if not peers.all_reduce(failed, dist.ReduceOp.MAX):
                return
        reports = peers.exchange(failure and f"{type(failure).__name__}: {failure}", self._call)
        if failure is not None:
            raise failure
        rank = next(rank for rank, report in enumerate(reports) if report)
        raise StateError(f"{self._call} failed on rank {peers.ranks[rank]}: {reports[rank]}")

    @contextmanager
    def _on_shards(self, views: Views, gradients: Tensors) -> Iterator[None]:
        lent = []
        for key, view in views.items():
            holder = view.holder
            if view.is_lent and key in gradients and holder.numel():
                holder.requires_grad, holder.grad = True, gradients[key].to(holder)
                lent.append(holder)
        try:
            yield
        finally:
            for holder in lent:
                holder.grad = None
        for view in views.values():
            # `p.data = ...` leaves the shard behind.
            if view.is_lent and view.holder.data_ptr() != view.shard.data.data_ptr():
                view.holder.data = view.shard.data.copy_(view.holder)
        if self._bound.routes is not None and self._may_draw:
            copied = {k: v for k, v in _trained(views).items() if v.shard.replicas > 1}
            self._bound.routes.unify(_pieces(copied), _device(views))

    @contextmanager
    def _on_wholes(self, views: Views, gradients: Tensors) -> Iterator[None]:
        lent = {key: view for key, view in views.items() if view.is_lent}
        whole_gradients = self._gather(lent, {k: g for k, g in gradients.items() if k in lent}, {})
        self._gather(lent, _pieces(lent), self._wholes, are_weights=True)
        here = {key: view for key, view in lent.items() if view.is_stepped_here}
        with ExitStack() as stack:
            for key, view in here.items():
                stack.enter_context(_holding(view.holder, self._wholes[key]))
                view.holder.grad = whole_gradients.get(key)
            for key, view in views.items():
                if key not in lent and view.is_stepped_here:
                    stack.enter_context(_with_aligned_gradient(view.holder))
            yield
            self._wholes |= {key: view.holder.data for key, view in here.items()}
            left = {key: here[key].holder.grad for key in whole_gradients}
        for key, gradient in left.items():
            # A closure that does not clear the gradients adds to what the optimizer left.
            if here[key].owner is None and gradient is None:
                gradients[key].zero_()
            elif here[key].owner is None and gradient is not None:
                gradients[key].copy_(here[key].shard.region.cut(gradient))
        self._return_weights(views)

    def _gather(
        self, views: Views, pieces: Tensors, wholes: Tensors, *, are_weights: bool = False
    ) -> Tensors:
        """Collective. Fill `wholes` with those that this rank steps."""
        for_owners: Tensors = {}
        for_all = []
        for key, piece in pieces.items():
            view, shard = views[key], views[key].shard
            if view.is_stepped_here and key not in wholes:
                wholes[key] = shard.data.new_empty(shard.shape)
            if are_weights and shard.whole is not None:
                if view.is_stepped_here:
                    wholes[key].copy_(shard.whole)
            elif view.session.peers.size == 1:
                wholes[key].copy_(piece.view(shard.shape))
            elif view.owner is None:
                for_all.append(shard.like(piece.to(shard.data.dtype), key))
            else:
                for_owners[key] = piece.to(shard.data.dtype)
        if for_owners and self._bound.routes is not None:
            self._bound.routes.gather(for_owners, wholes, _device(views))
        if for_all:
            for key, whole in Gathering(for_all, self._bound.peers, self._call, via=_device(views)):
                wholes[key].copy_(whole)
        return wholes

    def _return_weights(self, views: Views) -> None:
        bound, trained = self._bound, _trained(views)
        stepped = {
            key: self._wholes[key] if view.is_lent else view.holder.data
            for key, view in views.items()
            if view.is_stepped_here
        }
        everywhere = {key: view for key, view in views.items() if view.owner is None}
        if self._may_draw:
            # The first rank's result is that of one process.
            shared = (k for k, v in everywhere.items() if k in trained and v.session.peers.size > 1)
            bound.peers.broadcast(stepped[key] for key in shared)
        for key, view in everywhere.items():
            if view.is_lent:
                view.shard.data.copy_(view.shard.region.cut(stepped[key]))
        if bound.routes is not None:
            owned = {key: view for key, view in trained.items() if view.owner is not None}
            bound.routes.scatter(stepped, _pieces(owned), _device(views))


def _refuse_forward(*_: object) -> NoReturn:
    raise StateError(
        "The optimizer ran the model by itself, while the engine had older weights than it. "
        "Pass the function that runs the model as step(closure)."
    )


def _trained(views: Views) -> dict[str, OptimizerView]:
    trainable = {s: set(s.trainable()) for s in {view.session for view in views.values()}}
    return {key: view for key, view in views.items() if view.shard.name in trainable[view.session]}


def _pieces(views: Views) -> Tensors:
    return {key: view.shard.data.detach() for key, view in views.items()}


def _device(views: Views) -> torch.device:
    """Offloaded pieces travel between the hosts."""
    sessions = [view.session for view in views.values() if view.session.peers.size > 1]
    return sessions[0].device if sessions and not sessions[0].offloaded else torch.device("cpu")


@contextmanager
def _with_aligned_gradient(parameter: torch.Tensor) -> Iterator[None]:
    """Kernels are chosen, and so round, by alignment, which a view into a bucket lacks."""
    view = parameter.grad
    if view is None or view.is_sparse or view.data_ptr() % _ALIGNMENT == 0:
        yield
        return
    aligned = parameter.grad = view.clone()
    try:
        yield
    finally:
        if parameter.grad is aligned:
            parameter.grad = view.copy_(aligned)


def _holding(holder: torch.Tensor, whole: torch.Tensor) -> AbstractContextManager[object]:
    """The optimizer sees the user's own object, with its attributes, as a plain parameter."""
    if isinstance(holder, proxies.ParameterProxy):
        return proxies.made_whole(holder, whole)
    stack = ExitStack()
    stack.callback(setattr, holder, "data", holder.data)
    stack.callback(setattr, holder, "grad", None)
    holder.data = whole
    return stack
