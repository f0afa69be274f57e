"""The training step, the clip, and whole parameters, beside each bare engine."""

import gc

from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

import anyshard
import workloads
from anyshard.testing._collectives import counted
from measuring import compared, interleaved

ROUNDS, TURNS = 7, 4


def count(call):
    with counted() as collectives:
        call()
    return collectives.count


def step(backend, is_llama):
    build = workloads.llama if is_llama else workloads.tiny
    loops = {
        "anyshard": workloads.ours(build(), backend, is_llama),
        "bare engine": workloads.bare(build(), backend, is_llama),
    }
    if is_llama and backend == "ddp":
        loops["accelerate"] = workloads.with_accelerate(build())
    if is_llama and backend in ("ddp", "fsdp2"):
        loops["Fabric"] = workloads.with_fabric(build(), backend)
    gc.freeze()
    seconds = interleaved(loops, ROUNDS * TURNS, warmup=3)
    counts = f"; {count(loops['anyshard'])} / {count(loops['bare engine'])} collectives"
    work = f"Step, {backend}" + ("" if is_llama else ", tiny model")
    figures = [compared(work, seconds, "bare engine", 1.02 if is_llama else 1.05, counts, TURNS)]
    figures += [compared(work, seconds, peer, turns=TURNS) for peer in list(loops)[2:]]
    if is_llama:
        figures += clip(backend, loops["anyshard"], loops["bare engine"])
        figures += whole_parameters(backend, loops["anyshard"].model, loops["bare engine"].model)
    return figures


def clip(backend, ours, bare):
    """DeepSpeed clips only inside its step, so it has no clip to compare with."""
    if backend.startswith("zero"):
        return []
    limits = iter(0.5 ** (index / 4) for index in range(40, 1000))
    for loop in (ours, bare):
        loop.accumulate()
    # The limit keeps falling, so that every call really scales.
    calls = {
        "anyshard": lambda: ours.clip(next(limits)),
        "engine's clip": lambda: bare.clip(next(limits)),
    }
    seconds = interleaved(calls, 20)
    counts = " / ".join(str(count(call)) for call in calls.values())
    return [compared(f"Clip, {backend}", seconds, "engine's clip", 1.0, f"; {counts} collectives")]


def entered(context):
    def call():
        with context():
            pass

    return call


def whole_parameters(backend, ours, bare):
    facade, contests = anyshard.get_facade(ours), []
    # On the CPU, FSDP1 crashes in get_model_state_dict.
    if backend == "fsdp2":
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        calls = (
            lambda: facade.state_dict("rank0"),
            lambda: get_model_state_dict(bare, options=options),
        )
        contests.append(("Full state on rank 0", "get_model_state_dict", *calls))
    summon = entered(facade.summon_full_parameters)
    if backend == "fsdp1":
        contests.append(
            ("Summon", "summon_full_params", summon, entered(lambda: FSDP.summon_full_params(bare)))
        )
    if backend == "zero3":
        from anyshard_zero.startup import deepspeed

        gathered = entered(
            lambda: deepspeed.zero.GatheredParameters(list(bare.parameters()), modifier_rank=0)
        )
        contests.append(("Summon", "GatheredParameters", summon, gathered))
    figures = []
    for work, beside, our_call, their_call in contests:
        seconds = interleaved({"anyshard": our_call, beside: their_call}, 10)
        counts = f"; {count(our_call)} / {count(their_call)} collectives"
        figures.append(compared(f"{work}, {backend}", seconds, beside, 1.0, counts))
    return figures
