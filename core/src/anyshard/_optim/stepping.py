"""One step of a prepared optimizer: its checks, its hooks, its closure, and finishing it whole."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
from torch.optim import Optimizer

from anyshard._facade import clipping
from anyshard._optim import widening
from anyshard._optim.binding import OptimizerBinding
from anyshard._optim.lending import Lending, Tensors
from anyshard._patching import shadowed
from anyshard._proxies import write_barrier
from anyshard._training import global_hooks

if TYPE_CHECKING:
    from anyshard._training.session import TrainingSession

_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
# From the first loss scale down to 1.
_MOST_RETRIES = 16


class _Overflow(BaseException):
    """Leaves the optimizer's own `step` from inside its closure."""


class Step:
    def __init__(
        self, bound: OptimizerBinding, original: Optimizer, call: str, *, steps: bool
    ) -> None:
        """Without `steps`, the call is a method that only reads or edits the weights."""
        self._steps = steps
        self._bound, self._original, self._call = bound, original, call
        self.lending = Lending(bound, call, steps=steps)
        self.skipped = False

    def run(self, closure: Callable[[], Any] | None) -> Any:
        loss = None
        if closure is not None and self._bound.is_plain:
            with torch.enable_grad():
                loss, closure = closure(), None
        self._settle_gradients()
        if self.skipped:
            return loss
        holder = self._original if hasattr(self._original, _HOOKS[0]) else self._bound.local
        before, after = (list(getattr(holder, table, {}).values()) for table in _HOOKS)
        args: Any = (holder,) if closure is None else (holder, self._evaluating(closure))
        kwargs: dict[str, Any] = {}
        # They run here, once and on the model's own parameters, not on what the optimizer is lent.
        for hook in before:
            if hook is not global_hooks.refuse_own_step:
                args, kwargs = hook(holder, args, kwargs) or (args, kwargs)
        with ExitStack() as stack:
            for table in _HOOKS:
                stack.enter_context(shadowed(self._bound.local, table, {}))
            if closure is not None:
                stack.enter_context(self._undone_on_overflow())
            step = partial(self._bound.step, *args[1:], **kwargs)
            if self._bound.steps_in_batches:
                step = partial(widening.step_in_batches, self._bound, step)
            result = self._lend_to(step)
        if self.skipped:
            return None
        for hook in after:
            hook(holder, args, kwargs)
        return loss if closure is None else result

    def run_method(self, method: Callable[[], Any]) -> Any:
        if self._steps:
            self._settle_gradients()
        elif self._bound.differs_in_step:
            self._bound.peers.check_collective(self._call)
        return self._lend_to(method)

    def _lend_to(self, work: Callable[[], Any]) -> Any:
        write_barrier.before_write()
        states = [session.step_state for session, _ in self._bound.members]
        with _interrupt_deferred(), torch.set_grad_enabled(torch.is_grad_enabled()):
            self.lending.lend(self._gradients() if self._steps else None)
            were_unfinished = [state.unfinished_step for state in states]
            for state in states:
                state.unfinished_step = True
            try:
                result = work()
            except BaseException as error:
                self.lending.take_back(error)
                raise
            self.lending.take_back()
            for state, was_unfinished in zip(states, were_unfinished, strict=True):
                state.unfinished_step = was_unfinished and not self._steps
        return result

    def _settle_gradients(self) -> None:
        """Finish their reduction, and find out whether they overflowed."""
        bound, scale = self._bound, self._bound.loss_scale
        clipped = all(names.keys() <= s.step_state.clip_norms.keys() for s, names in bound.members)
        if scale is not None and not clipped:
            # Only to measure the norm, which shows an overflow.
            clipping.clip_grad_norm(bound.members, float("inf"), 2.0)
        for session, _ in bound.members:
            session.gradients()
        for session, _ in bound.members:
            if session.owned:
                cast("TrainingSession", session).begin_step(bound.step_options)
            else:
                bound.step_options.agree(session.peers)
        self.skipped = self._met_non_finite_norm()
        if scale is not None:
            scale.update(self.skipped)

    def _met_non_finite_norm(self) -> bool:
        norms: dict[int, torch.Tensor] = {}
        for session, names in self._bound.members:
            clip_norms = session.step_state.clip_norms
            for name in names:
                if name in clip_norms:
                    norm = clip_norms.pop(name)
                    norms[id(norm)] = norm
        if not norms:
            return False
        # Joined where the first one lies, so that the host waits at most once.
        device = next(iter(norms.values())).device
        return not torch.stack([norm.to(device) for norm in norms.values()]).isfinite().all()

    def _gradients(self) -> Tensors:
        """This rank's piece of each gradient that any rank has."""
        bound = self._bound
        found = {session: session.used_gradients() for session, _ in bound.members}
        gradients: Tensors = {}
        for key, view in bound.parameters.items():
            pieces, name = found[view.session], view.shard.name
            if name in pieces:
                gradients[key] = pieces[name]
            elif view.session.owned and not view.is_lent:
                view.holder.grad = None
        if any(view.is_lent and not view.session.owned for view in bound.parameters.values()):
            # Other code's engine gives none where this rank has no piece.
            anywhere = {
                key for keys in bound.peers.exchange([*gradients], self._call) for key in keys
            }
            gradients = {
                key: gradients[key] if key in gradients else torch.zeros_like(view.shard.data)
                for key, view in bound.parameters.items()
                if key in anywhere
            }
        return gradients

    def _evaluating(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """The model must run on the optimizer's weights, and all ranks decide on the same loss."""

        @torch.enable_grad()
        def evaluate() -> Any:
            self.lending.take_back()
            for _ in range(1 if self._bound.loss_scale is None else _MOST_RETRIES):
                if self.skipped:
                    for session, names in self._bound.members:
                        session.zero_grad(names, True)
                loss = closure()
                self._settle_gradients()
                if not self.skipped:
                    self.lending.lend(self._gradients())
                    return self._mean(loss)
            raise _Overflow

        return evaluate

    def _mean(self, loss: Any) -> Any:
        peers = self._bound.peers
        if peers.size == 1 or not isinstance(loss, torch.Tensor | float | int):
            return loss
        if isinstance(loss, torch.Tensor):
            return (peers.all_reduce(loss.detach().to(torch.float64, copy=True)) / peers.size).to(
                loss
            )
        total = peers.all_reduce(torch.tensor(loss, dtype=torch.float64, device="cpu"))
        return total.item() / peers.size

    @contextmanager
    def _undone_on_overflow(self) -> Iterator[None]:
        """By the time that a closure overflows, the optimizer may have moved the weights."""
        bound = self._bound
        trainable = {session: set(session.trainable()) for session, _ in bound.members}
        trained = [
            v.shard for v in bound.parameters.values() if v.shard.name in trainable[v.session]
        ]
        before = [shard.data.detach().clone() for shard in trained]
        try:
            yield
        except _Overflow:
            with ExitStack() as stack:
                for session, names in bound.members:
                    stack.enter_context(session.writing(self._call, names))
                    session.step_state.unfinished_step = False
                for shard, values in zip(trained, before, strict=True):
                    shard.data.copy_(values)


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """A first Ctrl-C waits for the end of the block. A second does not."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    received: list[tuple[Any, ...]] = []

    def note(*arguments: Any) -> None:
        signal.signal(signal.SIGINT, handler)
        received.append(arguments)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received[0])
