"""`p.grad` of a proxy, and the gradients that reach a proxy from outside the engine's forward."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Protocol

import torch

from anyshard._proxies.pending_gradients import RAW_GRAD
from anyshard._proxies.sources import Alias, Source
from anyshard._proxies.tensors import Pieces, Proxy, natively, plain, require_same_kind
from anyshard._proxies.weights import Weights


class Used(Protocol):
    """The parameters that have a gradient, on any rank."""

    def __contains__(self, name: str) -> bool: ...

    def add(self, names: Iterable[str]) -> None: ...

    def discard(self, names: Iterable[str]) -> None: ...


class ProxyGradients:
    def __init__(
        self, weights: Weights, used: Used, from_engine: Callable[[], Mapping[str, torch.Tensor]]
    ) -> None:
        """`from_engine` gives its averaged and unscaled pieces; quickly, the second time."""
        self._weights, self._used, self._from_engine = weights, used, from_engine
        self.changes = 0
        self._outside: dict[str, torch.Tensor] = {}
        """This rank's whole gradients that went past the engine, until they are averaged."""
        self._own: dict[str, torch.Tensor] = {}
        """Averaged pieces of those, while the engine has no gradient to add them to."""
        self._aliases: weakref.WeakValueDictionary[str, Alias] = weakref.WeakValueDictionary()

    def take_from_leaf(self, name: str, loss_scale: float) -> None:
        with natively():
            proxy = self._weights.proxies[name]
            gradient = RAW_GRAD.__get__(proxy)
            RAW_GRAD.__set__(proxy, None)
        if gradient is not None:
            gradient = gradient.detach() / loss_scale
            self._outside[name] = gradient.add_(self._outside.get(name, 0))
            self._used.add([name])
            self.changes += 1

    def pieces(self) -> dict[str, torch.Tensor]:
        """Collective if anything is left to average."""
        held = self._settled()
        return {**self._own, **held}

    def piece(self, name: str) -> torch.Tensor:
        held = self._settled()
        if name not in held and name not in self._own:
            self._own[name] = torch.zeros_like(self._weights.sources[name].piece())
        return held[name] if name in held else self._own[name]

    @torch.no_grad()
    def _settled(self) -> Mapping[str, torch.Tensor]:
        held = self._from_engine()
        if self._outside:
            self._average_outside()
        for name in self._own.keys() & held.keys() if held and self._own else ():
            held[name].add_(self._own.pop(name).to(held[name].device))
        return held

    def _average_outside(self) -> None:
        session, names = self._weights.session, sorted(self._outside)
        with session.announced(f"the averaging of gradients given outside forward to {names}"):
            session.peers.average(self._outside[name] for name in names)
        for name in names:
            self.add_averaged(name, self._outside.pop(name))

    def add_averaged(self, name: str, whole: torch.Tensor) -> None:
        shard = self._weights.session.at_rest[name]
        piece = shard.region.cut(whole).to(shard.data, copy=True).contiguous()
        self._own[name] = self._own[name].add_(piece) if name in self._own else piece

    def get(self, name: str) -> torch.Tensor | None:
        if self._weights.session.step_state.summoned is not None:
            return None
        self._from_engine()
        if name not in self._used:
            return None
        alias = self._aliases.get(name) or Alias(_Gradient(self, self._weights.sources[name]))
        self._aliases[name] = alias
        return Pieces.of(alias)

    def set(self, name: str, value: torch.Tensor | None) -> None:
        source = self._weights.sources[name]
        if isinstance(value, Proxy) and value._anyshard_source is self._aliases.get(name):
            return
        if value is not None:
            require_same_kind(_Gradient(self, source), value)
        self.forget([name])
        if (held := self._from_engine().get(name)) is not None:
            held.detach().zero_()
        self._weights.session.step_state.clip_norms.pop(name, None)
        if value is None:
            self._used.discard([name])
            return
        self._used.add([name])
        if isinstance(value, Proxy) and value._anyshard_source.split.key == source.split.key:
            self._own[name] = value._anyshard_source.piece().clone()
        else:
            self._outside[name] = plain(value).clone()

    def forget(self, names: Collection[str]) -> None:
        """The gradients are about to be dropped. One that the user holds keeps its values."""
        for name in names if self._aliases else ():
            if (alias := self._aliases.pop(name, None)) is not None:
                alias.keep_values()
        for name in names if self._outside or self._own else ():
            self._outside.pop(name, None)
            self._own.pop(name, None)
        self.changes += 1


class _Gradient(Source):
    kind = "The gradient of"

    def __init__(self, gradients: ProxyGradients, weight: Source) -> None:
        super().__init__(weight.split, weight.dtype)
        self._gradients = gradients

    @property
    def version(self) -> Hashable:
        return self._gradients.changes, self._edits

    def piece(self) -> torch.Tensor:
        return self._gradients.piece(self.split.name).detach()
