"""A module together with the backend that owns it: the core's one way to reach an engine."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import attrs
import torch
from torch import nn

from anyshard._distributed.peers import Peers
from anyshard._errors import StateError, listing
from anyshard._plugins.declarations import Backend
from anyshard._plugins.discovery import catalog
from anyshard._shards.names import ModelMap, Slot, inside_plain_wrapper
from anyshard._shards.shard import Shard

if TYPE_CHECKING:
    from anyshard._facade.summoning import Summoned
    from anyshard._training.loss_scale import LossScale


def unwrap(module: nn.Module) -> nn.Module | None:
    """The module inside any known wrapper."""
    inner = inside_plain_wrapper(module)
    return catalog().manager.hook.unwrap(module=module) if inner is None else inner


def layers(module: nn.Module | None) -> Iterator[nn.Module]:
    """A module and each that it wraps."""
    while module is not None:
        yield module
        module = unwrap(module)


@attrs.define(eq=False)
class StepState:
    """What outlives one call. It refers to no module, except while a summon is open."""

    no_sync_depth: int = 0
    deferred: bool = False
    clipped_at: dict[str, torch.Tensor] = attrs.field(factory=dict)
    """For each parameter, the norm that its gradient was clipped at. The next step checks it."""
    summoned: Summoned | None = None


class Session:
    """For a module that other code wrapped, a session lasts one call and so keeps nothing alive."""

    loss_scale: LossScale | None = None

    def __init__(
        self,
        backend: Backend,
        hooks: Any,
        engine: nn.Module,
        peers: Peers,
        step_state: StepState,
        slots: Sequence[Sequence[Slot]] | None = None,
        compute: torch.dtype | None = None,
    ) -> None:
        self.backend, self.hooks, self.engine, self.step_state = backend, hooks, engine, step_state
        self.peers = peers
        self.all_stages = peers
        """The ranks that the norm and the files cover: `peers` and the other pipeline stages."""
        self._slots, self._compute = slots, compute

    @cached_property
    def model(self) -> ModelMap:
        return ModelMap(self.engine, unwrap, self._slots)

    @cached_property
    def device(self) -> torch.device:
        devices = [shard.data.device for shard in self.at_rest.values()]
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    @cached_property
    def managed(self) -> list[Shard]:
        self.hooks.reshard(engine=self.engine)
        return list(self.hooks.shards(engine=self.engine, model=self.model, peers=self.peers))

    @cached_property
    def unmanaged(self) -> dict[str, nn.Parameter]:
        """The parameters that the engine leaves alone, and whose gradients the core averages."""
        managed = {shard.name for shard in self.managed}
        return {
            name: self.model.parameter(name) for name in self.model.slots if name not in managed
        }

    @cached_property
    def at_rest(self) -> dict[str, Shard]:
        """Every parameter's shard, in the model's order, whatever a summon is showing."""
        found = {shard.name: shard for shard in self.managed}
        found |= {name: Shard.replicated(name, p, self.peers) for name, p in self.unmanaged.items()}
        return {name: found[name] for name in self.model.slots}

    @cached_property
    def parameters(self) -> dict[str, torch.Tensor]:
        """The objects that stand for the parameters between calls."""
        found = {name: self.model.parameter(name) for name in self.at_rest}
        return {name: p for name, p in found.items() if isinstance(p, nn.Parameter)}

    def trainable(self) -> Collection[str]:
        holders = ((name, self.parameters.get(name, s.holder)) for name, s in self.at_rest.items())
        return [name for name, holder in holders if holder is not None and holder.requires_grad]

    def name_of(self, stale: object) -> str | None:
        """The name of a parameter that the engine has since replaced."""
        return None

    def compute_dtype(self, name: str) -> torch.dtype | None:
        return self._compute

    def shards(self) -> dict[str, Shard]:
        """The parameters' shards, to read. Inside a summon they show its edits."""
        return (
            self.at_rest if self.step_state.summoned is None else self.step_state.summoned.shards()
        )

    def state_shards(self) -> dict[str, Shard]:
        """Those and the persistent buffers, of which the first rank's count."""
        if changed := sorted(self.model._rearranged(unwrap)):
            raise StateError(
                f"The model has changed at {listing(changed, 4)} since the engine took it. Add, "
                "replace and merge modules before wrap(), or on a copy.deepcopy made inside "
                "summon_full_parameters()."
            )
        place = {"replica": self.peers.rank, "replicas": self.peers.size}
        buffers = self.model.buffers(persistent_only=True).items()
        return self.shards() | {
            name: Shard(name, buffer.shape, buffer, **place)  # type: ignore[arg-type]
            for name, buffer in buffers
        }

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
        self.weights_written()

    @cached_property
    def offloaded(self) -> bool:
        """Whether some shards lie on the host."""
        return any(shard.data.is_cpu for shard in self.at_rest.values())

    def weights_written(self) -> None:
        """Called after a write or a summon, which are the right ways to change the weights."""

    def require_not_summoned(self, call: str) -> None:
        if self.step_state.summoned is not None:
            raise StateError(f"{call} cannot run inside summon_full_parameters. Leave it first.")

    def backward(self, loss: torch.Tensor) -> None:
        self.hooks.backward(engine=self.engine, loss=loss)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        self.step_state.deferred = True
        with self.hooks.no_sync(engine=self.engine):
            yield

    def gradients(self) -> Mapping[str, torch.Tensor]:
        """Live views of the averaged gradients, after any deferred reduction."""
        return self._finish(self.step_state.deferred, average_unmanaged=True)

    def _finish(self, deferred: bool, *, average_unmanaged: bool) -> dict[str, torch.Tensor]:
        self.require_not_summoned("Reading gradients")
        self.hooks.reshard(engine=self.engine)
        reduced = self.hooks.gradients(
            engine=self.engine,
            model=self.model,
            shards=self.managed,
            peers=self.peers,
            deferred=deferred,
        )
        self.step_state.deferred = False
        if average_unmanaged:
            self.peers.average_gradients([p for p in self.unmanaged.values() if p.requires_grad])
        return {
            **reduced,
            **{name: p.grad for name, p in self.unmanaged.items() if p.grad is not None},
        }

    def used(self) -> Collection[str] | None:
        """The parameters that some rank gave a gradient since `zero_grad`, if that is known."""
        return None

    def zero_grad(self, names: Collection[str], set_to_none: bool) -> None:
        self.require_not_summoned("zero_grad")
        if set_to_none and all(name in names for name in self.trainable()):
            self._drop_all_gradients()
        else:
            with torch.no_grad():
                for name, gradient in self.gradients().items():
                    if name in names:
                        gradient.zero_()
        for name in names:
            self.step_state.clipped_at.pop(name, None)
            if set_to_none and name in self.parameters:
                self.parameters[name].grad = None

    def _drop_all_gradients(self) -> None:
        self.hooks.zero_grad(engine=self.engine)
        self.step_state.deferred = False

    def close(self) -> None:
        self.hooks.close(engine=self.engine)


@attrs.frozen(eq=False)
class ModelView:
    """The part of a session's model that a facade speaks for: all of it, or a submodule."""

    session: Session
    path: str

    def keys(self) -> dict[str, str]:
        return self.session.model.keys(self.path)

    def parameter_keys(self) -> dict[str, str]:
        """Each parameter once, under its first key."""
        if not self.path:
            return {name: name for name in self.session.at_rest}
        first: dict[str, str] = {}
        for key, name in self.keys().items():
            if name in self.session.at_rest:
                first.setdefault(name, key)
        return {key: name for name, key in first.items()}
