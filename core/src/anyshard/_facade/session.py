"""A module together with the backend that owns it: the core's one way to reach an engine."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from types import MappingProxyType
from typing import Protocol

import attrs
import torch
from torch import nn

from anyshard._distributed.peers import Peers
from anyshard._errors import StateError
from anyshard._plugins.declarations import Backend, Found
from anyshard._plugins.discovery import catalog
from anyshard._shards.names import ModelMap, inside_plain_wrapper
from anyshard._shards.shard import Shard
from anyshard.hookspecs import BackendHooks


def unwrap(module: nn.Module) -> nn.Module | None:
    """The module inside any known wrapper."""
    inner = inside_plain_wrapper(module)
    return catalog().hooks.unwrap(module=module) if inner is None else inner


class OpenSummon(Protocol):
    """What a session knows of a `summon_full_parameters` block that is running."""

    session: Session
    shown: dict[str, bool]
    compute: bool
    device: torch.device | None

    def shards(self) -> dict[str, Shard]: ...


@attrs.define(eq=False)
class StepState:
    """What outlives one call. It refers to no module, except while a summon is open."""

    no_sync_depth: int = 0
    deferred: bool = False
    """Whether `no_sync` was entered since the last reduction, for a model of other code's."""
    clip_norms: dict[str, torch.Tensor] = attrs.field(factory=dict)
    """For each parameter, the norm that its gradient was clipped at. The next step checks it."""
    summoned: OpenSummon | None = None
    unfinished_step: bool = False
    """Whether an optimizer is changing the weights, or raised as it did."""
    latest: tuple[int, bool] = (0, False)
    """When the last backward pass or step was, and whether it left gradients to step on."""


class Session:
    """For a module that other code wrapped, a session lasts one call and so keeps nothing alive.

    A model that `wrap` made has a `TrainingSession`, which also sees each forward and backward.
    """

    owned = False
    """Whether `wrap` made the engine."""
    quantized: Collection[str] = ()
    """The frozen parameters whose values lie in several plain tensors, their `parts`."""
    originals: Mapping[str, nn.Parameter] = MappingProxyType({})
    """The parameter objects from before `wrap`."""

    def __init__(
        self,
        backend: Backend,
        hooks: BackendHooks,
        engine: nn.Module,
        peers: Peers,
        step_state: StepState,
        found: Found | None = None,
    ) -> None:
        self.backend, self.hooks, self.engine = backend, hooks, engine
        self.step_state, self._found = step_state, found
        self.peers = peers
        self.all_stages = peers
        """The ranks that the norm and the files cover: `peers` and the other pipeline stages."""

    @cached_property
    def model(self) -> ModelMap:
        return ModelMap(self.engine, unwrap, self._found.slots if self._found else None)

    @cached_property
    def device(self) -> torch.device:
        devices = [shard.data.device for shard in self.at_rest.values()]
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    @cached_property
    def managed(self) -> Sequence[Shard]:
        """The shards of the parameters whose gradients the engine reduces."""
        self.hooks.reshard(engine=self.engine)
        return self.hooks.shards(engine=self.engine, model=self.model, peers=self.peers)

    @cached_property
    def unmanaged(self) -> dict[str, nn.Parameter]:
        """The parameters that the engine leaves alone, and whose gradients the core averages."""
        managed = {shard.name for shard in self.managed}
        return {n: self.model.parameter(n) for n in self.model.slots if n not in managed}

    @cached_property
    def at_rest(self) -> dict[str, Shard]:
        """Every parameter's shard, in the model's order, whatever a summon is showing."""
        found = {shard.name: shard for shard in self.managed}
        found |= {name: Shard.replicated(name, p, self.peers) for name, p in self.unmanaged.items()}
        return {name: found[name] for name in self.model.slots}

    @cached_property
    def parameters(self) -> dict[str, torch.Tensor]:
        """The engine's objects for the parameters between calls."""
        found = {name: self.model.parameter(name) for name in self.at_rest}
        return {**self.originals, **{n: p for n, p in found.items() if isinstance(p, nn.Parameter)}}

    @cached_property
    def offloaded(self) -> bool:
        return any(shard.data.is_cpu for shard in self.at_rest.values())

    def trainable(self) -> Collection[str]:
        holders = {name: self.parameters.get(name, s.holder) for name, s in self.at_rest.items()}
        return [n for n, holder in holders.items() if holder is not None and holder.requires_grad]

    def compute_dtype(self, name: str) -> torch.dtype | None:
        return self._found.compute_dtype if self._found else None

    @contextmanager
    def writing(self, call: str, names: Collection[str]) -> Iterator[None]:
        """Enclose writes to the shards, made on every rank."""
        self.require_not_summoned(call)
        self.hooks.reshard(engine=self.engine)
        if self.offloaded and torch.cuda.is_initialized():
            # The host is about to write, and the device may still be copying the old values.
            torch.cuda.current_stream().synchronize()
        with torch.no_grad():
            yield
            self.hooks.publish(engine=self.engine, names=names)

    def announced(self, phase: str) -> AbstractContextManager[object]:
        """Encloses a collective of the training step, to find ranks that are out of step."""
        return nullcontext()

    def parts(self, name: str) -> Mapping[str, torch.Tensor]:
        """Those of a quantized parameter, each by what is added to its name."""
        return {}

    def visible(self, name: str) -> torch.Tensor | None:
        """The object that user code gets for a parameter between calls."""
        return self.parameters.get(name)

    def summoning(self, writeback: bool) -> AbstractContextManager[object]:
        """Encloses each `summon_full_parameters` block."""
        return nullcontext()

    def made_whole(self, name: str, whole: torch.Tensor) -> AbstractContextManager[object] | None:
        """If a proxy stands for the parameter: a context in which that object holds `whole`."""
        return None

    def require_not_summoned(self, call: str) -> None:
        if self.step_state.summoned is not None:
            raise StateError(f"{call} cannot run inside summon_full_parameters. Leave it first.")

    def backward(self, loss: torch.Tensor) -> None:
        self.hooks.backward(engine=self.engine, loss=loss)

    def no_sync(self) -> AbstractContextManager[object]:
        self.step_state.deferred = True
        return self.hooks.no_sync(engine=self.engine)

    def gradients(self) -> Mapping[str, torch.Tensor]:
        """Live views of the averaged gradients, after any deferred reduction."""
        gradients = self.reduce(deferred=self.step_state.deferred, unmanaged_too=True)
        self.step_state.deferred = False
        return gradients

    def reduce(self, *, deferred: bool, unmanaged_too: bool) -> dict[str, torch.Tensor]:
        self.require_not_summoned("Reading gradients")
        self.hooks.reshard(engine=self.engine)
        managed = self.hooks.gradients(
            engine=self.engine,
            model=self.model,
            shards=self.managed,
            peers=self.peers,
            deferred=deferred,
        )
        if unmanaged_too:
            self.peers.average_gradients([p for p in self.unmanaged.values() if p.requires_grad])
        return {**managed, **{n: p.grad for n, p in self.unmanaged.items() if p.grad is not None}}

    def used_gradients(self) -> Mapping[str, torch.Tensor]:
        """Only those of parameters that were used: on this rank, or in a step on any."""
        return self.gradients()

    def zero_grad(self, names: Collection[str], set_to_none: bool) -> None:
        self.require_not_summoned("zero_grad")
        if set_to_none and all(name in names for name in self.trainable()):
            self.drop_all_gradients()
        else:
            with torch.no_grad():
                for name, gradient in self.gradients().items():
                    if name in names:
                        gradient.zero_()
        for name in names:
            self.step_state.clip_norms.pop(name, None)
            if set_to_none and name in self.parameters:
                self.parameters[name].grad = None

    def drop_all_gradients(self) -> None:
        self.hooks.zero_grad(engine=self.engine)
        self.step_state.deferred = False

    def close(self) -> None:
        self.hooks.close(engine=self.engine)
