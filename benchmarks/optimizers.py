"""Muon's step with an owner for each matrix, beside Muon under DDP, where every rank repeats it."""

import torch

import anyshard
import workloads
from measuring import Figure, compared, interleaved, keep_freed_memory

# Narrow, because Muon multiplies in bf16, for which many CPUs have no instructions.
SIZE = (256, 4)


def muon(model):
    matrices = [p for name, p in model.named_parameters() if ".layers." in name and p.ndim == 2]
    return torch.optim.Muon(matrices, lr=1e-4)


def state_bytes(optimizer):
    return sum(tensor.nbytes for state in optimizer.state.values() for tensor in state.values())


def muon_step(backend):
    keep_freed_memory()
    device = anyshard.init().device
    ours = anyshard.wrap(workloads.llama_of(*SIZE), backend)
    bare = torch.nn.parallel.DistributedDataParallel(workloads.llama_of(*SIZE).to(device))
    optimizers = {
        "anyshard": anyshard.prepare_optimizer(muon(ours), ours, step_on="parameters"),
        "Muon under DDP": muon(bare),
    }
    for model in (ours, bare):
        workloads.loss_of(model, True).backward()
    seconds = interleaved({name: each.step for name, each in optimizers.items()}, 8)
    held, whole = map(state_bytes, optimizers.values())
    most = torch.tensor(held)
    torch.distributed.all_reduce(most, torch.distributed.ReduceOp.MAX)
    detail = f"{most.item() / 1e6:.1f} / {whole / 1e6:.1f} MB"
    return [
        compared(f"Muon's step, {backend}", seconds, "Muon under DDP", 0.7),
        Figure(f"Muon's state, {backend}", "Muon under DDP", [most.item() / whole], 0.6, detail),
    ]
