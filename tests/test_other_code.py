"""`get_facade` on models that anyshard did not wrap."""

import copy
import gc
import types
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import anyshard
from anyshard._distributed.world import active_world
from anyshard.testing import run_ranks
from anyshard.testing.conformance.twin import Block, Net, assert_close, named_state, squared_error


def batch(index, rank):
    return torch.randn(4, 5, generator=torch.Generator().manual_seed(100 * index + rank))


def make_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def by_hand(wrapper):
    def make(model):
        model = wrapper(model)
        return model, make_optimizer(model)

    return make


def fsdp1(**options):
    return by_hand(
        lambda m: FSDP(m, auto_wrap_policy=ModuleWrapPolicy({Block}), device_id="cpu", **options)
    )


def fsdp2(model, root=True, mesh=None):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, *([model] if root else [])):
        fully_shard(module, mesh=mesh)
    return model


def zero(stage, zero_options=(), **config):
    def make(model):
        from anyshard_zero.startup import deepspeed

        deepspeed.ops.__compatible_ops__ = {}
        defaults = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 0,
            "zero_force_ds_cpu_optimizer": False,
        }
        options = {
            "stage": stage,
            "reduce_bucket_size": 1000,
            "stage3_param_persistence_threshold": 8,
            **dict(zero_options),
        }
        engine, optimizer, _, _ = deepspeed.initialize(
            model=model,
            optimizer=make_optimizer(model),
            config=defaults | config | {"zero_optimization": options},
        )
        return engine, optimizer

    return make


def with_accelerate(model):
    from accelerate import Accelerator

    return Accelerator(cpu=True).prepare(model, make_optimizer(model))


def with_fabric(sharded):
    def make(model):
        from lightning_fabric import Fabric
        from lightning_fabric.plugins.environments import TorchElasticEnvironment
        from lightning_fabric.strategies import ModelParallelStrategy

        strategy = (
            ModelParallelStrategy(lambda m, mesh: fsdp2(m, mesh=mesh["data_parallel"]), 2, 1)
            if sharded
            else "ddp"
        )
        fabric = Fabric(
            accelerator="cpu", devices=2, strategy=strategy, plugins=[TorchElasticEnvironment()]
        )
        fabric.launch()
        model = fabric.setup_module(model)
        return model, fabric.setup_optimizers(make_optimizer(model))

    return make


OFFLOAD = {"offload_optimizer": {"device": "cpu", "pin_memory": False}}
MAKERS = {
    "ddp": ("ddp", by_hand(nn.parallel.DistributedDataParallel)),
    "ddp compiled": (
        "ddp",
        by_hand(lambda m: torch.compile(nn.parallel.DistributedDataParallel(m), backend="eager")),
    ),
    "fsdp1": ("fsdp1", fsdp1(use_orig_params=True)),
    "fsdp1 flat": ("fsdp1", fsdp1(use_orig_params=False)),
    "fsdp2": ("fsdp2", by_hand(fsdp2)),
    "fsdp2 blocks only": ("fsdp2", by_hand(lambda model: fsdp2(model, root=False))),
    "zero1": ("zero1", zero(1)),
    "zero2": ("zero2", zero(2)),
    "zero2 offload": ("zero2", zero(2, OFFLOAD)),
    "zero3": ("zero3", zero(3)),
    "zero3 offload": ("zero3", zero(3, OFFLOAD)),
    "accelerate": ("ddp", with_accelerate),
    "fabric ddp": ("ddp", with_fabric(sharded=False)),
    "fabric fsdp2": ("fsdp2", with_fabric(sharded=True)),
}


def whole_contract(kind, folder):
    backend, make = MAKERS[kind]
    torch.manual_seed(0)
    plain = Net()
    inner, reference, rank = copy.deepcopy(plain), make_optimizer(plain), dist.get_rank()
    block = inner.blocks[1]
    model, theirs = make(inner)
    if backend != "ddp":
        # Asked of a part first, so that the root has to be found.
        part = anyshard.get_facade(block.up)
        assert part.backend == backend
        assert_close(part.state_dict(), plain.blocks[1].up.state_dict(), "A submodule")
    facade = anyshard.get_facade(model)
    assert (facade.backend, facade.unwrapped) == (backend, inner)
    assert anyshard.get_facade(inner) is facade
    assert facade.shapes == {name: p.shape for name, p in plain.named_parameters()}

    def train(index, step, syncs=(False, True)):
        for offset, sync in enumerate(syncs):
            squared_error(plain, torch.cat([batch(index + offset, r) for r in range(2)])).backward()
            with facade.no_sync(enabled=not sync):
                facade.backward(squared_error(model, batch(index + offset, rank)))
        assert_close(
            facade.clip_grad_norm(0.3), nn.utils.clip_grad_norm_(plain.parameters(), 0.3), "norm"
        )
        step()
        reference.step()
        reference.zero_grad()
        assert_close(facade.state_dict(), plain.state_dict(), "The state")

    def their_step():
        (model if backend.startswith("zero") else theirs).step()
        theirs.zero_grad()

    train(0, their_step)
    train(2, their_step, (True, False))
    with facade.summon_full_parameters() as whole, torch.no_grad():
        for each in (whole, plain):
            each.blocks[0].up.weight.mul_(0.5)
            each.head.bias.add_(1)
        for _ in range(1 + rank):
            assert_close(whole(batch(0, 0)), plain(batch(0, 0)), "Inside summon")
    train(4, their_step)

    optimizer = anyshard.prepare_optimizer(theirs, model)

    def our_step():
        optimizer.step()
        optimizer.zero_grad()

    assert_close(
        optimizer.state_dict("full")["state"], named_state(reference, plain), "Their optimizer"
    )
    checkpointer = anyshard.Checkpointer(folder, {"model": model}, {"optimizer": optimizer})
    checkpointer.save(1)
    saved = copy.deepcopy((plain.state_dict(), reference.state_dict()))
    facade.backward(squared_error(model, batch(9, rank)))
    optimizer.zero_grad()
    train(6, our_step)
    checkpointer.load()
    plain.load_state_dict(saved[0])
    reference.load_state_dict(saved[1])
    train(8, their_step)
    anyshard.export(model, folder / "export")
    anyshard.load_weights(fresh := Net(), folder / "export")
    assert_close(fresh.state_dict(), plain.state_dict(), "The export")
    assert active_world() is None


@pytest.mark.parametrize("kind", MAKERS)
def test_the_contract_holds_without_init(kind, tmp_path):
    run_ranks(whole_contract, 2, kind, tmp_path)


def trained_their_way(kind, ask):
    torch.manual_seed(0)
    model, optimizer = MAKERS[kind][1](Net())
    losses = []
    for step in range(3):
        if ask:
            anyshard.get_facade(model).state_dict()
        loss = squared_error(model, batch(step, dist.get_rank()))
        losses.append(loss.item())
        model.backward(loss) if kind.startswith("zero") else loss.backward()
        (model if kind.startswith("zero") else optimizer).step()
        optimizer.zero_grad()
    return losses, weakref.ref(model)


def asking_changes_nothing(kind):
    (asked, reference), (unasked, _) = trained_their_way(kind, True), trained_their_way(kind, False)
    assert asked == unasked
    gc.collect()
    gc.collect()
    assert kind.startswith("zero") or reference() is None


@pytest.mark.parametrize("kind", ["ddp", "fsdp1", "fsdp1 flat", "fsdp2", "zero2", "zero3"])
def test_asking_changes_nothing_and_keeps_nothing_alive(kind):
    run_ranks(asking_changes_nothing, 2, kind)


def deepspeed_in_bf16(stage, config):
    torch.manual_seed(0)
    plain = Net()
    engine, _ = zero(stage, bf16={"enabled": True}, **config)(copy.deepcopy(plain))
    facade = anyshard.get_facade(engine)
    facade.load_state_dict(plain.state_dict())
    assert_close(facade.state_dict(), plain.state_dict(), "The masters", tolerance=0)
    facade.backward(squared_error(engine, batch(0, dist.get_rank()).bfloat16()))
    squared_error(plain, torch.cat([batch(0, 0), batch(0, 1)])).backward()
    assert_close(
        facade.clip_grad_norm(0.1), nn.utils.clip_grad_norm_(plain.parameters(), 0.1), "norm", 0.02
    )
    assert_close(facade.clip_grad_norm(None), torch.tensor(0.1), "The clipped norm", 0.002)


@pytest.mark.parametrize(
    ("stage", "config"), [(1, {"data_types": {"grad_accum_dtype": "fp32"}}), (2, {}), (3, {})]
)
def test_deepspeed_in_bf16_shows_its_masters(stage, config):
    run_ranks(deepspeed_in_bf16, 2, stage, config)


def configs_in_the_way():
    clipping = anyshard.get_facade(engine := zero(2, gradient_clipping=1.0)(Net())[0])
    clipping.backward(squared_error(engine, batch(0, 0)))
    with pytest.raises(anyshard.UnsupportedError, match="gradient_clipping"):
        clipping.clip_grad_norm(5.0)
    accumulating = anyshard.get_facade(engine := zero(2, gradient_accumulation_steps=4)(Net())[0])
    with pytest.raises(anyshard.UnsupportedError, match="gradient_accumulation_steps"):
        accumulating.backward(squared_error(engine, batch(0, 0)))
    assert accumulating.state_dict().keys() == Net().state_dict().keys()
    with pytest.raises(anyshard.UnsupportedError, match="round_robin_gradients"):
        anyshard.get_facade(zero(2, {"round_robin_gradients": True})(Net())[0])


def test_a_deepspeed_config_that_breaks_a_promise_is_named():
    run_ranks(configs_in_the_way, 2)


def sharded_on_other_wrappers():
    model, mesh = Net(), init_device_mesh("cpu", (2,))
    model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    model.blocks[1] = torch.compile(model.blocks[1], backend="eager")
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    assert anyshard.get_facade(model).state_dict().keys() == Net().state_dict().keys()


def test_names_stay_canonical_when_fully_shard_takes_another_wrapper():
    run_ranks(sharded_on_other_wrappers, 2)


def wrapped_later():
    model = Net()
    early = anyshard.get_facade(model)
    assert early.backend == "single"
    fsdp2(model)
    assert anyshard.get_facade(model).backend == early.backend == "fsdp2"
    assert early.state_dict()["stem.weight"].shape == (7, 5)
    holder = nn.ModuleDict({"part": nn.parallel.DistributedDataParallel(Net())})
    with pytest.raises(anyshard.UnsupportedError, match="'part'"):
        anyshard.get_facade(holder)


def test_not_wrapped_is_never_cached():
    run_ranks(wrapped_later, 2)


def test_the_registry_adds_nothing_and_takes_custom_hooks():
    calls = []

    @anyshard.hookimpl
    def clip(max_norm, default):
        calls.append(max_norm)
        return default() * 2

    model = Net()
    attributes = set(vars(model))
    squared_error(model, batch(0, 0)).backward()
    norm = anyshard.get_facade(model).clip_grad_norm(None)
    anyshard.set_facade(
        model, anyshard.Facade(model, types.SimpleNamespace(clip=clip), backend="mine")
    )
    facade = anyshard.get_facade(model)
    assert (facade.backend, facade.clip_grad_norm(100.0), calls) == ("mine", 2 * norm, [100.0])
    assert set(vars(model)) == attributes
    reference = weakref.ref(model)
    del model
    assert reference() is None
    with pytest.raises(anyshard.ModuleFreedError):
        facade.state_dict()


def accumulating_with_accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    torch.manual_seed(0)
    plain = Net()
    model = copy.deepcopy(plain)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    optimizer = anyshard.prepare_optimizer(optimizer, model)
    for index in range(2):
        with accelerator.accumulate(model):
            accelerator.backward(squared_error(model, batch(index, dist.get_rank())))
            optimizer.step()
            optimizer.zero_grad()
    squared_error(plain, torch.cat([batch(i, r) for i in range(2) for r in range(2)])).backward()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    assert_close(anyshard.get_facade(model).state_dict(), plain.state_dict(), "The weights")


def test_a_prepared_optimizer_keeps_accelerates_accumulation():
    run_ranks(accumulating_with_accelerate, 2)
