"""A torch optimizer's groups, tied to the shards of one or more modules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import attrs
import torch
from torch.optim import Optimizer

from anyshard._distributed.peers import Peers
from anyshard._facade.handle import SessionHandle
from anyshard._facade.session import Session
from anyshard._optim import modes, wrappers
from anyshard._optim.modes import Mode
from anyshard._optim.owners import Routes
from anyshard._shards.shard import Shard
from anyshard._training import loss_scale as loss_scales
from anyshard._training.loss_scale import LossScale
from anyshard._training.step_options import StepOptions


def is_widened(session: Session, shard: Shard) -> bool:
    """Whether it is a weight that trains under fp16 with no master, and so is stepped in fp32."""
    return shard.data.dtype == torch.float16 and loss_scales.of_session(session) is not None


@attrs.define(eq=False)
class OptimizerView:
    """One parameter as the optimizer sees it."""

    session: Session
    shard: Shard
    mode: Mode
    holder: torch.Tensor
    """The tensor in the optimizer's group as it steps. On shards, its state has the piece at
    `offset`."""
    shown: torch.Tensor
    """What the state has in the holder's place between steps."""
    offset: int = 0
    is_lent: bool = False
    """Whether the core gives the holder its gradient for each step, and if whole, its values."""
    owner: int | None = None
    """Under "parameters", the one rank that steps it."""

    @property
    def is_stepped_here(self) -> bool:
        return self.owner in (None, self.session.peers.rank)

    @property
    def step_dtype(self) -> torch.dtype:
        """That of the holder in a step, and so of the optimizer's state."""
        return torch.float32 if is_widened(self.session, self.shard) else self.shard.data.dtype


@attrs.frozen(eq=False)
class OptimizerBinding:
    local: Optimizer
    """Holds this rank's state."""
    options: list[dict[str, Any]]
    """The groups that the user and schedulers change."""
    step: Callable[..., Any]
    groups: list[list[str]]
    group_modes: list[Mode]
    parameters: dict[str, OptimizerView]
    handles: Sequence[SessionHandle]
    routes: Routes | None = None
    engine_runs_it: bool = False
    attributes_at_start: dict[str, Any] = attrs.field(factory=dict)

    @property
    def loss_scale(self) -> LossScale | None:
        scales = (loss_scales.of_session(session) for session, _ in self.members)
        return next(filter(None, scales), None)

    @property
    def all_stages(self) -> list[Peers]:
        """For each module, its ranks."""
        return [session.all_stages for session, _ in self.members]

    @cached_property
    def peers(self) -> Peers:
        """Those of the modules that have any."""
        return max((s.peers for s, _ in self.members), key=lambda p: p.size, default=Peers())

    @cached_property
    def members(self) -> list[tuple[Session, dict[str, None]]]:
        """Each module's session, with the names of its parameters that are stepped."""
        names: dict[Session, dict[str, None]] = defaultdict(dict)
        for view in self.parameters.values():
            names[view.session][view.shard.name] = None
        return list(names.items())

    @cached_property
    def by_mode(self) -> dict[Mode, dict[str, OptimizerView]]:
        views: dict[Mode, dict[str, OptimizerView]] = {"shards": {}, "parameters": {}, "model": {}}
        for key, view in self.parameters.items():
            views[view.mode][key] = view
        return views

    @cached_property
    def is_plain(self) -> bool:
        return self.engine_runs_it or modes.is_plain(self.local)

    @cached_property
    def widened(self) -> dict[str, OptimizerView]:
        """Those that this rank steps in a wider dtype than it keeps them in."""
        views = self.parameters.items()
        return {k: v for k, v in views if v.is_stepped_here and is_widened(v.session, v.shard)}

    @cached_property
    def steps_in_batches(self) -> bool:
        """torch's own classes keep nothing that spans parameters, not even a count of steps."""
        is_torchs = self.is_plain and type(self.local).__module__.startswith("torch.optim.")
        return is_torchs and bool(self.widened)

    @cached_property
    def step_options(self) -> StepOptions:
        return StepOptions(self.options, self.parameters)

    def require_usable(self, call: str | None = None) -> None:
        """Raise if a module is gone; or, for a `call` that changes something, is summoned."""
        for handle in self.handles:
            handle.module()
        if call is not None:
            for session, _ in self.members:
                session.require_not_summoned(call)

    @contextmanager
    def on_holders(self) -> Iterator[None]:
        """Between steps the groups have the model's parameters, so a loop over them is right."""
        if not self.differs_in_step:
            yield
            return
        at_rest = [{key: list(g[key]) for key in _LISTS if key in g} for g in self.options]
        for group, lists in zip(self.options, self._lists_in_step, strict=False):
            for key in group.keys() & lists.keys():
                group[key][:] = lists[key]
        self._swap_state_keys(self._replacements[0])
        try:
            yield
        finally:
            self._swap_state_keys(self._replacements[1])
            for group, lists in zip(self.options, at_rest, strict=False):
                for key, values in lists.items():
                    group[key][:] = values

    @cached_property
    def differs_in_step(self) -> bool:
        return any(view.is_lent or view.owner is not None for view in self.parameters.values())

    @cached_property
    def _lists_in_step(self) -> list[dict[str, list[Any]]]:
        here = [[k for k in keys if self.parameters[k].is_stepped_here] for keys in self.groups]
        return [
            {"params": [self.parameters[key].holder for key in keys], "param_names": keys}
            for keys in here
        ]

    @cached_property
    def _replacements(self) -> tuple[dict[int, torch.Tensor], dict[int, torch.Tensor]]:
        """From the id of each shown tensor to its holder, and the other way."""
        pairs = [(v.shown, v.holder) for v in self.parameters.values() if v.shown is not v.holder]
        return {id(a): b for a, b in pairs}, {id(b): a for a, b in pairs}

    def _swap_state_keys(self, replacements: dict[int, torch.Tensor]) -> None:
        for table in wrappers.states(self.local).values() if replacements else ():
            state = {replacements.get(id(key), key): value for key, value in table.items()}
            table.clear()
            table.update(state)


_LISTS = ("params", "param_names")
