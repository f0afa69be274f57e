"""The models, and each engine as its own users would drive it."""

from contextlib import contextmanager, nullcontext

import torch
import transformers
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import anyshard

MICRO_BATCHES = 2


def llama(scale=1):
    """58 M parameters; at scale 10, 586 M."""
    return llama_of(*{1: (512, 8), 10: (1536, 17)}[scale])


def llama_of(width, layers):
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=width * 43 // 16,
        num_hidden_layers=layers,
        num_attention_heads=8,
        use_cache=False,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config)


class TinyBlock(nn.Sequential):
    def __init__(self):
        super().__init__(*(nn.Linear(16, 16) for _ in range(25)))

    def forward(self, x):
        for layer in self:
            x = x + 0.1 * layer(x).tanh()
        return x


def tiny():
    """500 parameter tensors and next to no arithmetic."""
    torch.manual_seed(0)
    return nn.Sequential(*(TinyBlock() for _ in range(10)))


BLOCKS = (LlamaDecoderLayer, TinyBlock)


def loss_of(model, is_llama):
    device = anyshard.init().device
    if is_llama:
        tokens = torch.randint(32000, (1, 32), device=device)
        return model(input_ids=tokens, labels=tokens).loss
    return model(torch.randn(4, 16, device=device)).square().mean()


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-4)


class Loop:
    """A step of two micro-batches, the first without sync, with a clip."""

    def __init__(self, model, optimizer, is_llama, defer, clip, backward=torch.autograd.backward):
        self.model, self.optimizer, self.is_llama = model, optimizer, is_llama
        self.defer, self.clip, self.backward = defer, clip, backward

    def accumulate(self):
        for index in range(1, MICRO_BATCHES + 1):
            with self.defer() if index < MICRO_BATCHES else nullcontext():
                self.backward(loss_of(self.model, self.is_llama) / MICRO_BATCHES)

    def __call__(self):
        self.accumulate()
        self.clip(1e-3)
        self.optimizer.step()
        self.optimizer.zero_grad()


def ours(model, backend, is_llama=True):
    optimizer, model = adamw(model), anyshard.wrap(model, backend)
    facade, optimizer = anyshard.get_facade(model), anyshard.prepare_optimizer(optimizer, model)
    return Loop(model, optimizer, is_llama, facade.no_sync, facade.clip_grad_norm, facade.backward)


def bare(model, backend, is_llama=True):
    world = anyshard.init()
    model.to(world.device)
    if backend.startswith("zero"):
        return BareZero(model, int(backend[-1]), is_llama)
    if backend == "ddp":
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        return Loop(model, adamw(model), is_llama, model.no_sync, _torch_clip(model))
    if backend == "fsdp1":
        policy = ModuleWrapPolicy(BLOCKS)
        model = FSDP(model, auto_wrap_policy=policy, use_orig_params=True, device_id=world.device)
        return Loop(model, adamw(model), is_llama, model.no_sync, model.clip_grad_norm_)
    _fully_shard(model, world.mesh("shard"))
    return Loop(model, adamw(model), is_llama, lambda: _fsdp2_no_sync(model), _torch_clip(model))


def _torch_clip(model):
    return lambda max_norm: nn.utils.clip_grad_norm_(model.parameters(), max_norm)


def _fully_shard(model, mesh):
    for module in (*(m for m in model.modules() if isinstance(m, BLOCKS)), model):
        fully_shard(module, mesh=mesh)
    return model


@contextmanager
def _fsdp2_no_sync(model):
    model.set_requires_gradient_sync(False)
    yield
    model.set_requires_gradient_sync(True)


class BareZero:
    """DeepSpeed's defaults, but for a bucket no larger than the model. Its step clips."""

    def __init__(self, model, stage, is_llama):
        from anyshard_zero.startup import deepspeed

        deepspeed.ops.__compatible_ops__ = {}
        zero = {"stage": stage, "reduce_bucket_size": sum(p.numel() for p in model.parameters())}
        # Its default replaces F.linear for the whole process, the other contender included.
        zero["memory_efficient_linear"] = False
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 1e-3,
            "zero_optimization": zero,
        }
        self.model, self.optimizer, _, _ = deepspeed.initialize(
            model=model, optimizer=adamw(model), config=config
        )
        self.is_llama = is_llama

    def __call__(self):
        with self.model.coalesce_grad_reduction():
            for _ in range(MICRO_BATCHES):
                self.model.backward(loss_of(self.model, self.is_llama) / MICRO_BATCHES)
        self.model.step()


def with_accelerate(model):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=anyshard.init().device.type == "cpu")
    model, optimizer = accelerator.prepare(model, adamw(model))

    def clip(max_norm):
        accelerator.clip_grad_norm_(model.parameters(), max_norm)

    return Loop(
        model, optimizer, True, lambda: accelerator.no_sync(model), clip, accelerator.backward
    )


def with_fabric(model, backend):
    from lightning_fabric import Fabric
    from lightning_fabric.plugins.environments import TorchElasticEnvironment
    from lightning_fabric.strategies import ModelParallelStrategy

    strategy = "ddp"
    if backend == "fsdp2":
        strategy = ModelParallelStrategy(
            lambda m, mesh: _fully_shard(m, mesh["data_parallel"]), 2, 1
        )
    kind = anyshard.init().device.type
    fabric = Fabric(
        accelerator=kind, devices=2, strategy=strategy, plugins=[TorchElasticEnvironment()]
    )
    fabric.launch()
    model = fabric.setup_module(model)
    optimizer = fabric.setup_optimizers(adamw(model))
    return Loop(
        model,
        optimizer,
        True,
        lambda: fabric.no_backward_sync(model),
        _torch_clip(model),
        fabric.backward,
    )
