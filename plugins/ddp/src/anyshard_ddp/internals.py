"""Every use of DistributedDataParallel's private parts."""

from __future__ import annotations

import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from anyshard.backend import Plan, weakly


class BackwardDrivenDDP(DistributedDataParallel):
    """DDP whose reducer is armed by backward, not by forward.

    Plain DDP leaves buckets unreduced when a parameter is unused, and its forward communicates.
    This one is right for any graph on any rank, and one rank may run forward alone.
    """

    def __init__(self, module: nn.Module, plan: Plan) -> None:
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        options: dict[str, Any] = {
            "forward_sync_buffers" if renamed else "broadcast_buffers": False,
            "gradient_as_bucket_view": True,
            **plan.config.options,
        }
        super().__init__(
            module,
            process_group=plan.peers.group,
            bucket_cap_mb=plan.config.bucket_mb,
            init_sync=False,
            **options,
        )
        parameters = {name: plan.model.parameter(name) for name in plan.model.slots}
        self._trained = {name: p for name, p in parameters.items() if p.requires_grad}
        self._watcher, self._dynamic, self._armed = plan.watcher, plan.config.dynamic, False
        self._watcher.on_gradient.append(weakly(self._arm))
        self._watcher.on_end.append(weakly(self._complete))
        wire = plan.config.precision.reduce
        if wire is not None and any(p.dtype != wire for p in self._trained.values()):
            self.register_comm_hook((plan.peers.group, wire), _reduce_in_dtype)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._run_ddp_forward(*args, **kwargs)  # type: ignore[no-untyped-call]

    def detach_from_autograd(self) -> None:
        self.reducer._remove_autograd_hooks()
        self._watcher.on_gradient.clear()
        self._watcher.on_end.clear()

    def _arm(self, name: str = "") -> None:
        if self._watcher.syncing and not self._armed:
            self._armed = True
            self.reducer._rebuild_buckets()
            self.reducer.prepare_for_forward()
            self.reducer.prepare_for_backward([])

    def _complete(self) -> None:
        """Send zeros through autograd to the parameters that the reducer still waits for."""
        if self._dynamic:
            self._arm()
        if not self._armed:
            return
        self._armed, reached = False, self._watcher.reached
        if len(reached) == len(self._trained):
            return
        waiting = [p for name, p in self._trained.items() if name not in reached]
        frozen = [p.requires_grad_() for p in waiting if not p.requires_grad]
        torch.autograd.backward(waiting, [p.new_zeros(()).expand_as(p) for p in waiting])
        for parameter in frozen:
            parameter.requires_grad_(False)


def last_forward_synced(engine: nn.Module) -> bool:
    foreign = isinstance(engine, DistributedDataParallel) and not isinstance(
        engine, BackwardDrivenDDP
    )
    return foreign and bool(engine.require_forward_param_sync)


def _reduce_in_dtype(state: Any, bucket: Any) -> Any:
    group, dtype = state
    buffer = bucket.buffer()
    sent = buffer.to(dtype).div_(group.size())
    work = dist.all_reduce(sent, group=group, async_op=True)
    return work.get_future().then(lambda _: buffer.copy_(sent))


# DDP compares a hook's annotations with the real classes, and ours would be strings.
_reduce_in_dtype.__annotations__ = {}
