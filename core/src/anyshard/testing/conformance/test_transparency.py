"""A wrapped model looks like the user's own, and a closed one has nothing of ours left on it."""

import gc

import torch
from torch import nn
from torch.optim import optimizer as optimizers

import anyshard
from anyshard.testing.conformance.harness import on_ranks
from anyshard.testing.conformance.test_devices import Reader
from anyshard.testing.conformance.test_models import Odd
from anyshard.testing.conformance.twin import Block, Net, Twin, batch, built


def names_to_decay(module):
    """How trainers choose: by `named_children` and `_parameters`, leaving out the norms."""
    names = list(module._parameters)
    for path, child in module.named_children():
        if not isinstance(child, nn.LayerNorm):
            names += [f"{path}.{name}" for name in names_to_decay(child)]
    return sorted(names)


def assert_same_tree(twin):
    model, plain = twin.model, twin.plain
    for listing in ("named_modules", "named_children"):
        ours, theirs = (dict(getattr(each, listing)()) for each in (model, plain))
        assert list(ours) == list(theirs), f"{listing}: {list(ours)}"
        for path, module in ours.items():
            assert isinstance(module, type(theirs[path])), f"{path!r} is a {type(module)}"
            assert model.get_submodule(path) is module
    assert names_to_decay(model) == names_to_decay(plain)
    own = [[name for name, _ in each.named_parameters(recurse=False)] for each in (model, plain)]
    assert own[0] == own[1]
    around = [dict(nn.Sequential(each).named_parameters()).keys() for each in (model, plain)]
    assert around[0] == around[1]


@on_ranks(hooks="wrap")
def test_a_wrapped_model_shows_the_users_own_tree(backend):
    twin = Twin(backend, Odd, units=[Block, nn.Linear], checkpoint_activations=Block)
    assert_same_tree(twin)
    twin.train(1)
    assert_same_tree(twin)
    with torch.no_grad():
        twin.model(batch(0))
    assert_same_tree(twin)
    for training in (False, True):
        assert twin.model.train(training).training == training
        assert {module.training for module in twin.inner.modules()} == {training}
    visited = []
    twin.model.apply(visited.append)
    assert set(visited) == set(twin.inner.modules())


def traces_of_ours(module):
    def is_ours(value):
        function = getattr(value, "func", value)
        home = getattr(function, "__module__", None) or ""
        return callable(value) and home.startswith("anyshard") and ".conformance" not in home

    found = []
    for path, inner in module.named_modules():
        for attribute, value in vars(inner).items():
            values = value.values() if attribute.endswith("_hooks") else [value]
            found += [f"{path}.{attribute}" for each in values if is_ours(each)]
    for name, parameter in module.named_parameters():
        for hooks in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks):
            found += [name for hook in (hooks or {}).values() if is_ours(hook)]
    return found


@on_ranks(hooks="close")
def test_close_leaves_nothing_on_the_users_modules(backend):
    for build, settings in (
        (Net, {"precision": "bf16", "checkpoint_activations": True}),
        (Reader, {}),
    ):
        twin = Twin(backend, build, **settings)
        twin.train(1, tolerance=0.02)
        assert traces_of_ours(twin.inner)
        twin.facade.close()
        assert traces_of_ours(twin.inner) == []


@on_ranks(hooks="close")
def test_torch_is_unpatched_once_the_last_model_has_gone(backend):
    def patches():
        return nn.Module.zero_grad, list(optimizers._global_optimizer_pre_hooks.values())

    before = patches()
    assert not hasattr(nn.Module.zero_grad, "__wrapped__")
    for _ in range(2):
        closed, dropped = Twin(backend), anyshard.wrap(built(Net), backend)
        closed.train(1)
        closed.facade.close()
        assert patches() != before
        del dropped
        gc.collect()
        assert patches() == before


class Moody(Block):
    def forward(self, x):
        return super().forward(x) * self.strength


class Director(Net):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Moody(), Moody())

    def forward(self, x):
        for block in self.blocks:
            block.strength = 0.5 if block.training else 2.0
        return super().forward(x)


@on_ranks(hooks="wrap")
def test_forward_reads_and_sets_the_attributes_of_the_users_own_units(backend):
    twin = Twin(backend, Director)
    for training in (True, False):
        twin.model.train(training), twin.plain.train(training)
        twin.train(1)
