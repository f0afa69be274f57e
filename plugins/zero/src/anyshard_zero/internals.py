"""Every use of the private parts of DeepSpeed's ZeRO optimizers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from anyshard.backend import Shard
from anyshard_zero.startup import deepspeed, device_announced, record_event


class Partitions(ABC):
    """An engine's flat master partitions, and the gradients that go with them."""

    def __init__(self, engine: Any) -> None:
        self.engine, self.zero = engine, engine.optimizer

    @staticmethod
    def of(engine: Any) -> Partitions:
        return Stage3(engine) if engine.zero_optimization_stage() == 3 else Stages12(engine)

    @abstractmethod
    def flats(self) -> list[tuple[list[nn.Parameter], torch.Tensor, torch.Tensor]]:
        """Per flat group: its parameters, this rank's master, and the partition forward uses."""

    @abstractmethod
    def shard(self, name: str, parameter: Any) -> Shard: ...

    @abstractmethod
    def reduced(self) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
        """Each parameter's averaged gradient piece, flat and perhaps padded."""

    @abstractmethod
    def reduce(self, parameter: Any, gradient: torch.Tensor) -> None:
        """Put a whole gradient into a bucket."""

    @abstractmethod
    def drop_gradients(self) -> None: ...

    @abstractmethod
    def publish(self) -> None: ...

    def take_over(self, master_dtype: Callable[[Any], torch.dtype]) -> None:
        """Remove the gradient hooks, and keep a separate master only where it differs."""
        for hook in getattr(self.zero, "_grad_acc_hooks", ()):
            hook.remove()
        for parameters, master, live in self.flats():
            dtype = master_dtype(parameters[0])
            alike = (master.device, dtype) == (live.device, live.dtype)
            master.data = live.data if alike else master.data.to(dtype)

    def flush(self) -> None:
        self.zero.independent_gradient_partition_epilogue()

    def gradients(self, shards: Mapping[nn.Parameter, Shard]) -> dict[str, torch.Tensor]:
        found = {}
        for parameter, flat in self.reduced():
            data = shards[parameter].data
            if flat.shape != data.shape:
                flat = flat.view(-1)[: data.numel()].view(data.shape)
            found[shards[parameter].name] = flat
        return found

    def group_of(self, flat_index: int) -> int:
        """The optimizer group that a flat group belongs to."""
        return int(getattr(self.zero, "sub_group_to_group_id", {}).get(flat_index, flat_index))


class Stages12(Partitions):
    def flats(self) -> list[tuple[list[nn.Parameter], torch.Tensor, torch.Tensor]]:
        zero, rank = self.zero, self.zero.dp_process_group.rank()
        if self._is_bf16_optimizer:
            lists = zero.bf16_groups, zero.fp32_groups_flat_partition, zero.bf16_partitioned_groups
        else:
            partitions = zero.parallel_partitioned_bit16_groups
            lists = zero.bit16_groups, zero.single_partition_of_fp32_groups, partitions
        return [(group, master, live[rank]) for group, master, live in zip(*lists, strict=True)]

    @property
    def _is_bf16_optimizer(self) -> bool:
        return not hasattr(self.zero, "bit16_groups")

    def take_over(self, master_dtype: Callable[[Any], torch.dtype]) -> None:
        super().take_over(master_dtype)
        zero = self.zero
        # Gradients arrive in fp32, whatever the parameters' dtype.
        zero.dtype, zero.use_grad_accum_attribute = torch.float32, False
        if zero.cpu_offload:
            zero.temp_grad_buffer_for_gpu_offload = zero.temp_grad_buffer_for_gpu_offload.float()
            # DeepSpeed would sum in a 16-bit copy, which a clip does not reach either.
            zero.accumulated_grads_in_cpu = [master.grad for _, master, _ in self.flats()]
        for parameters, master, _ in self.flats():
            for mapping in filter(None, (parameter._hp_mapping for parameter in parameters)):  # type: ignore[attr-defined]
                address = mapping.hp_fragment_address
                mapping.hp_fragment = master.data.narrow(0, address.start, address.numel)

    def shard(self, name: str, parameter: Any) -> Shard:
        _, master, live = self.flats()[self._flat_index[parameter]]
        start = count = offset = 0
        if (mapping := parameter._hp_mapping) is not None:
            start, count = mapping.lp_fragment_address.start, mapping.lp_fragment_address.numel
            offset = mapping.hp_fragment_address.start
        return Shard(
            name,
            parameter.shape,
            _shaped(master.data[offset : offset + count], parameter.shape),
            start,
            whole=parameter.data if master.dtype == live.dtype else None,
            holder=master,
            holder_offset=offset,
        )

    @cached_property
    def _flat_index(self) -> dict[nn.Parameter, int]:
        return {p: index for index, (group, _, _) in enumerate(self.flats()) for p in group}

    def reduced(self) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
        zero = self.zero
        if not self._is_bf16_optimizer and zero.cpu_offload:
            zero._wait_for_offload_copies()
        for index, (parameters, master, _) in enumerate(self.flats()):
            if self._is_bf16_optimizer or zero.cpu_offload:
                flat: Any = (
                    zero.fp32_groups_gradient_flat_partition[index]
                    if self._is_bf16_optimizer
                    else master.grad
                )
                mapped = ((p, p._hp_mapping) for p in parameters)  # type: ignore[attr-defined]
                yield from ((p, flat[m.hp_fragment_address.start :]) for p, m in mapped if m)
            elif (pieces := zero.averaged_gradients.get(index)) is not None:
                real = (piece for piece in pieces if not getattr(piece, "_zero_padding", False))
                yield from zip(zero.params_in_partition[index], real, strict=False)

    def reduce(self, parameter: Any, gradient: torch.Tensor) -> None:
        _set_gradient(parameter, gradient)
        self.zero.setup_buckets()
        self.zero.reduce_ready_partitions_and_remove_grads(parameter, self._flat_index[parameter])

    def drop_gradients(self) -> None:
        zero = self.zero
        zero.zero_grad()
        if self._is_bf16_optimizer:
            return
        zero._release_preflattened_grad_buffers()
        for table in (zero.averaged_gradients, zero.all_grad_tensors):
            table.update(dict.fromkeys(table))
        if zero.cpu_offload:
            zero.reset_cpu_buffers()
            for kind in ("accumulated", "partition_only", "unpublished"):
                getattr(zero, f"_offload_{kind}_param_ids").clear()

    def publish(self) -> None:
        self.zero.update_lp_params()


class Stage3(Partitions):
    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        # With no optimizer, the engine's "optimizer" is the part that gathers parameters.
        self._gatherer = getattr(self.zero, "parameter_offload", self.zero)
        self._trains = self._gatherer is not self.zero
        self._coordinator = self._gatherer.get_param_coordinator()

    def flats(self) -> list[tuple[list[nn.Parameter], torch.Tensor, torch.Tensor]]:
        if not self._trains:
            return []
        zero = self.zero
        lists = (
            zero.fp16_groups,
            zero.fp32_partitioned_groups_flat,
            zero.fp16_partitioned_groups_flat,
        )
        return list(zip(*lists, strict=True))

    def take_over(self, master_dtype: Callable[[Any], torch.dtype]) -> None:
        if self._trains and self.zero.offload_optimizer:
            # DeepSpeed sums in one buffer and steps from a copy, so a clip would miss the sum.
            sums = self.zero.grad_partitions_flat_buffer
            masters = [master for _, master, _ in self.flats()]
            for master, part in zip(masters, sums.split([len(m) for m in masters]), strict=True):
                master.grad = part
        super().take_over(master_dtype)
        self._gatherer.destroy()

    def pin_partitions(self) -> None:
        """For offloaded partitions: flattening them has left them in pageable memory."""
        for parameters, _, live in self.flats():
            live.data = live.data.pin_memory()
            tensors = [parameter.ds_tensor for parameter in parameters]  # type: ignore[attr-defined]
            for tensor, part in zip(tensors, live.split([len(t) for t in tensors]), strict=True):
                tensor.data = part
        if self._trains:
            self.zero.lp_param_buffers, self.zero.lp_param_buffer = {}, None

    def shard(self, name: str, parameter: Any) -> Shard:
        size = parameter.partition_numel()
        start = min(size * dist.get_rank(parameter.ds_process_group), parameter.ds_numel)
        count = min(size, parameter.ds_numel - start)
        position = (
            self.zero.grad_position.get(self.zero.get_param_id(parameter)) if self._trains else None
        )
        holder, offset = parameter.ds_tensor, 0
        if position is not None:
            holder, offset = self.zero.fp32_partitioned_groups_flat[position[0]], position[1]
        data = _shaped(holder.data[offset : offset + count], parameter.ds_shape)
        unit = name.rpartition(".")[0]
        return Shard(
            name, parameter.ds_shape, data, start, unit=unit, holder=holder, holder_offset=offset
        )

    def reduced(self) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
        zero = self.zero
        for index, (parameters, master, _) in enumerate(self.flats()):
            if zero.offload_optimizer:
                offsets = (zero.grad_position[zero.get_param_id(p)][1] for p in parameters)
                yield from ((p, master.grad[o:]) for p, o in zip(parameters, offsets, strict=True))  # type: ignore[index]
            elif (pieces := zero.averaged_gradients.get(index)) is not None:
                yield from zip(parameters, pieces, strict=True)

    def reduce(self, parameter: Any, gradient: torch.Tensor) -> None:
        _set_gradient(parameter, gradient)
        self.zero.reduce_ready_partitions_and_remove_grads(parameter)

    def drop_gradients(self) -> None:
        if self._trains:
            self.zero.zero_grad()
            self.zero.averaged_gradients.clear()

    def publish(self) -> None:
        for _, master, live in self.flats():
            if master.data_ptr() != live.data_ptr():
                live.data.copy_(master.data)
        persistent = self._gatherer.persistent_parameters
        if persistent or any(_is_gathered(p) for p in self._all_parameters):
            self._gatherer.partition_all_parameters()
        if persistent:
            persistent[0].all_gather(persistent)
        self.gather_after_writes()

    def gather_after_writes(self) -> None:
        """DeepSpeed gathers on a stream of its own, and only its own step waits for the device."""
        if (written := record_event()) is not None:
            self._coordinator.wait_for_external_allgather_dependencies([written])

    def drop_prefetched(self) -> None:
        """After a forward with no backward, DeepSpeed has gathered for one all the same."""
        if any(_is_gathered(p) and not p.ds_persist for p in self._all_parameters):
            self._gatherer.partition_all_parameters()

    @cached_property
    def _all_parameters(self) -> list[Any]:
        return list(self.engine.module.parameters())

    def begin_forward(self) -> None:
        # Until its trace is complete, DeepSpeed compares it across the ranks.
        with nullcontext() if self._coordinator.is_complete_trace() else device_announced():
            self._coordinator.reset_step()

    @torch.no_grad()
    def fetch(self, holder: nn.Module, *, forward: bool) -> None:
        self._coordinator.trace_prologue(holder)
        if self._coordinator.is_record_trace():
            self._coordinator.record_module(holder)
        self._coordinator.fetch_sub_module(holder, forward=forward)

    def release(self, holder: nn.Module, *, forward: bool) -> None:
        self._coordinator.release_sub_module(holder, forward=forward)

    @staticmethod
    def move_gathered(parameter: nn.Parameter, target: torch.Tensor) -> None:
        """Make `target` the gathered weight, and free the memory that DeepSpeed gathered into."""
        if parameter.is_cuda:
            # It belongs to the gathering stream, which must not reuse it before the copy is done.
            parameter.data.record_stream(torch.cuda.current_stream())
        parameter.data = target.copy_(parameter.data)

    @staticmethod
    def is_released_copy(parameter: Any, tensor: torch.Tensor) -> bool:
        """Whether `tensor` was gathered for `parameter` alone, and DeepSpeed has let go of it."""
        storage = tensor.untyped_storage()
        return (
            not _is_gathered(parameter)
            and storage.data_ptr() != parameter.ds_tensor.untyped_storage().data_ptr()
            and storage.nbytes() <= parameter.ds_numel_aligned * tensor.itemsize
        )


@contextmanager
def numbered_from_zero() -> Iterator[None]:
    """Stage 3 numbers parameters and modules by counters of the process, and ranks must agree.

    A model on only some of the ranks would leave those counters unequal.
    """
    zero = deepspeed.runtime.zero
    (modules,) = zero.parameter_offload.DeepSpeedZeRoOffload._register_deepspeed_module.__defaults__
    before = zero.Init.param_id, modules[0]
    zero.Init.param_id = modules[0] = 0
    try:
        yield
    finally:
        zero.Init.param_id, modules[0] = before


def stage3_piece(flat: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    size = -(-flat.numel() // group.size())
    return flat[size * group.rank() : size * (group.rank() + 1)]


def _is_gathered(parameter: Any) -> bool:
    return bool(parameter.ds_status.name != "NOT_AVAILABLE")


def _shaped(piece: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return piece.view(shape) if piece.numel() == torch.Size(shape).numel() else piece


def _set_gradient(parameter: nn.Parameter, gradient: torch.Tensor) -> None:
    if (parameter.dtype, parameter.shape) == (gradient.dtype, gradient.shape):
        parameter.grad = gradient
    else:
        # Assigning `.grad` checks the shape and dtype; assigning its `.data` does not.
        parameter.grad = parameter.new_empty(()).expand_as(parameter)
        parameter.grad.data = gradient
