"""Muon's step with an owner for each matrix, beside Muon under DDP, where every rank repeats it."""

import torch

import anyshard
import workloads
from measuring import Figure, compared, interleaved


def llama(device):
    """Muon multiplies in bf16. On a CPU without instructions for that, 58 M would take hours."""
    is_slow = device.type == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return workloads.llama_of(width=256, layers=4) if is_slow else workloads.llama()


def muon(model):
    matrices = [p for name, p in model.named_parameters() if ".layers." in name and p.ndim == 2]
    return torch.optim.Muon(matrices, lr=1e-4)


def state_bytes(optimizer):
    return sum(tensor.nbytes for state in optimizer.state.values() for tensor in state.values())


def muon_step(backend):
    device = anyshard.init().device
    ours = anyshard.wrap(llama(device), backend)
    bare = torch.nn.parallel.DistributedDataParallel(llama(device).to(device))
    optimizers = {
        "anyshard": anyshard.prepare_optimizer(muon(ours), ours, step_on="parameters"),
        "Muon under DDP": muon(bare),
    }
    for model in (ours, bare):
        workloads.loss_of(model, True).backward()
    seconds = interleaved({name: each.step for name, each in optimizers.items()}, 12)
    held, whole = map(state_bytes, optimizers.values())
    most = torch.tensor(held)
    torch.distributed.all_reduce(most, torch.distributed.ReduceOp.MAX)
    detail = f"{most.item() / 1e6:.1f} / {whole / 1e6:.1f} MB"
    return [
        compared(f"Muon's step, {backend}", seconds, "Muon under DDP", 0.7),
        Figure(f"Muon's state, {backend}", "Muon under DDP", [most.item() / whole], 0.6, detail),
    ]
