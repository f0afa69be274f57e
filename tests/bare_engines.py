"""Each engine on GPUs with no anyshard, set to compute what `wrap` makes it compute."""

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp.wrap import ModuleWrapPolicy


def adamw(model):
    return torch.optim.AdamW(model.parameters())


def bare(backend, model, unit, *, bf16=False, offload=False, bucket=1000):
    """Gives the module to call and a function that takes one step from a loss."""
    if backend.startswith("zero"):
        engine = deepspeed_engine(model, int(backend[-1]), bf16, offload, bucket)
        return engine, lambda loss: (engine.backward(loss), engine.step())
    dtypes = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32} if bf16 else {}
    if backend == "ddp":
        model = nn.parallel.DistributedDataParallel(
            model.cuda(), gradient_as_bucket_view=True, bucket_cap_mb=bucket * 4 / 2**20
        )
    elif backend == "fsdp1":
        model = fsdp.FullyShardedDataParallel(
            model,
            auto_wrap_policy=ModuleWrapPolicy([unit]),
            device_id=torch.cuda.current_device(),
            use_orig_params=True,
            cpu_offload=fsdp.CPUOffload(offload),
            mixed_precision=fsdp.MixedPrecision(**dtypes),
        )
    else:
        for module in (*(m for m in model.modules() if isinstance(m, unit)), model):
            fsdp.fully_shard(
                module,
                mp_policy=fsdp.MixedPrecisionPolicy(**dtypes),
                offload_policy=fsdp.CPUOffloadPolicy() if offload else fsdp.OffloadPolicy(),
            )
    optimizer = adamw(model)

    def step(loss):
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, step


def deepspeed_engine(model, stage, bf16=False, offload=False, bucket=1000, **zero):
    from anyshard_zero.startup import deepspeed

    deepspeed.ops.__compatible_ops__ = {}
    zero |= {"stage": stage, "reduce_bucket_size": bucket, "memory_efficient_linear": False}
    if stage == 3:
        zero |= {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    host = {"device": "cpu", "pin_memory": True}
    if offload:
        zero |= {"offload_optimizer": host, **({"offload_param": host} if stage == 3 else {})}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": bf16},
        "communication_data_type": "fp32",
        "data_types": {"grad_accum_dtype": "fp32"},
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": zero,
    }
    return deepspeed.initialize(model=model, optimizer=adamw(model), config=config)[0]
