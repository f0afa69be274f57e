"""Parameters that were frozen at `wrap` and train since. An engine may not reduce for them."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Collection

import torch
import torch.distributed as dist

from anyshard._distributed.collective_check import digest
from anyshard._errors import UnsupportedError, listing
from anyshard._facade.session import Session
from anyshard._proxies.gradients import ProxyGradients
from anyshard._proxies.pending_gradients import RAW_GRAD
from anyshard._proxies.weights import Weights
from anyshard._shards.dtypes import HALF
from anyshard._training.loss_scale import LossScale
from anyshard._training.plan import Plan


class Thawed:
    """An engine that gathers into other tensors follows `requires_grad`, and reduces by itself.

    A gradient that lands on the engine's own parameter is taken off it, and averaged here.
    """

    def __init__(
        self,
        session: Session,
        weights: Weights,
        gradients: ProxyGradients,
        plan: Plan,
        scale: LossScale,
    ) -> None:
        self._session, self._weights, self._gradients = weakref.proxy(session), weights, gradients
        self._precision, self._watcher, self._scale = plan.config.precision, plan.watcher, scale
        self._frozen_wholes = {
            name: parameter
            for name, parameter in session.parameters.items()
            if not parameter.requires_grad and name not in weights.proxies
        }
        self.names: list[str] = []
        """In the model's order."""
        self.label = ""
        """For the collective check, which so finds ranks that have thawed different ones."""
        self.taken: set[str] = set()
        """The proxies whose gradients are averaged here."""
        self._sums: dict[str, torch.Tensor] = {}

    def pending(self) -> set[str]:
        """Those that require a gradient, and have yet to be added."""
        wholes = {name for name, p in self._frozen_wholes.items() if p.requires_grad}
        return wholes | self._weights.thawed

    def add(self, names: Collection[str]) -> None:
        session, precision = self._session, self._precision
        if packed := sorted(name for name in names if name in session.quantized):
            raise UnsupportedError(f"{listing(packed)} is quantized, and must stay frozen.")
        narrow = sorted(name for name in names if session.at_rest[name].data.dtype in HALF)
        if narrow and precision.mixed and precision.master not in (None, *HALF):
            warnings.warn(
                f"{listing(narrow, 4)} was frozen at wrap(), so it has no fp32 master and trains "
                "in 16 bits. To give it one, wrap with it trainable and freeze it afterwards.",
                stacklevel=2,
            )
        for name in names:
            if self._frozen_wholes.pop(name, None) is None:
                self._weights.sources[name].start_training()
        self.names = [name for name in session.at_rest if name in names or name in self.names]
        self.label = (
            f" with {len(self.names)} parameters unfrozen since wrap ({digest(self.names)})"
        )

    def take(self, name: str, parameter: torch.Tensor) -> None:
        """A hook for when the gradient has arrived."""
        gradient = RAW_GRAD.__get__(parameter)
        if gradient is not None:
            RAW_GRAD.__set__(parameter, None)
            wide = gradient.detach().to(torch.promote_types(gradient.dtype, torch.float32))
            self._sums[name] = (wide / (self._scale.applied or 1.0)).add_(self._sums.get(name, 0))

    @torch.no_grad()
    def reduce(self) -> None:
        """Collective. Average what any rank has taken so far, and keep this rank's pieces."""
        session, names = self._session, [name for name in self.names if name in self.taken]
        if not names:
            return
        here = torch.tensor([name in self._sums for name in names], dtype=torch.int32, device="cpu")
        anywhere = session.peers.all_reduce(here, dist.ReduceOp.MAX).tolist()
        wholes = {n: self._pop(n) for n, present in zip(names, anywhere, strict=True) if present}
        session.peers.average(wholes.values(), self._precision.reduce)
        for name, whole in wholes.items():
            self._gradients.add_averaged(name, whole)

    def _pop(self, name: str) -> torch.Tensor:
        if name in self._sums:
            return self._sums.pop(name)
        shard, device = self._session.at_rest[name], self._session.device
        dtype = torch.promote_types(self._session.parameters[name].dtype, torch.float32)
        return torch.zeros(shard.shape, dtype=dtype, device=device)

    def forget(self, names: Collection[str]) -> None:
        for name in names if self._sums else ():
            self._sums.pop(name, None)

    def reduce_when_reached(
        self,
        outputs: list[torch.Tensor],
    ) -> None:
        """Once backward comes to a unit, the one after it is done, and need not stay whole."""
        waiting = [weakref.ref(self)]

        def reached(gradient: torch.Tensor) -> None:
            thawed = waiting.pop()() if waiting else None
            if thawed is not None and thawed._watcher.syncing:
                thawed.reduce()

        for tensor in outputs:
            if not tensor.is_leaf:
                tensor.register_hook(reached)
