"""Random module trees under random sequences of facade calls, against the plain model."""

import os

import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from torch import nn

from anyshard.testing import run_ranks
from anyshard.testing.conformance.twin import Twin, adamw, assert_close, batch, sgd
from backend_names import BACKENDS, every_backend

WIDTH = 5
leaves = st.tuples(
    st.sampled_from(["plain", "frozen", "unused", "tied"]),
    st.lists(st.integers(1, 4), max_size=3).map(tuple),
)
trees = st.recursive(
    leaves, lambda children: st.lists(children, min_size=1, max_size=3), max_leaves=6
)
ACTIONS = [
    "backward",
    "deferred",
    "clip",
    "step",
    "zero_grad",
    "evaluate",
    "edit",
    "discard",
    "reload",
]


class Node(nn.Module):
    def __init__(self, tree, shared):
        super().__init__()
        self.kind = "branch" if isinstance(tree, list) else tree[0]
        if self.kind == "branch":
            self.parts = nn.ModuleList(Node(child, shared) for child in tree)
            return
        self.layer = shared if self.kind == "tied" else nn.Linear(WIDTH, WIDTH)
        self.odd = nn.Parameter(torch.randn(tree[1]))
        self.requires_grad_(self.kind != "frozen")

    def forward(self, x):
        if self.kind == "branch":
            for part in self.parts:
                x = part(x)
            return x
        return x * 0.9 if self.kind == "unused" else torch.tanh(self.layer(x)) + self.odd.mean()


def replay(backend, cases):
    for tree, actions, use_adam, options in cases:
        try:
            replay_case(backend, tree, actions, use_adam, options)
        except Exception as error:
            error.add_note(f"Case: {(tree, actions, use_adam, options)}")
            raise


def replay_case(backend, tree, actions, use_adam, options):
    def build():
        return nn.Sequential(Node(tree, nn.Linear(WIDTH, WIDTH)), nn.Linear(WIDTH, 2))

    settings = {"units": Node} if options & 1 else {}
    if options & 2 and backend == "fsdp1":
        settings["options"] = {"use_orig_params": False}
    twin = Twin(
        backend,
        build,
        adamw if use_adam else sgd,
        reshard_after_forward=bool(options & 4),
        **settings,
    )
    for action in actions:
        if action in ("backward", "deferred"):
            twin.backward(sync=action == "backward")
        elif action == "clip":
            twin.clip()
        elif action == "step":
            twin.optimizer.step()
            twin.plain_optimizer.step()
        elif action == "zero_grad":
            twin.zero_grad()
        elif action == "evaluate":
            assert_close(twin.model(batch(0)), twin.plain(batch(0)), "The output")
        elif action == "reload":
            twin.facade.load_state_dict(twin.facade.state_dict("sharded"))
            twin.optimizer.load_state_dict(twin.optimizer.state_dict("full"))
        else:
            with twin.facade.summon_full_parameters(writeback=action == "edit") as whole:
                for model in (whole, twin.plain) if action == "edit" else (whole,):
                    for parameter in model.parameters():
                        parameter.data.mul_(0.9)
    twin.train(1)
    twin.check_optimizer()


cases = st.tuples(
    trees,
    st.lists(st.sampled_from(ACTIONS), min_size=4, max_size=12),
    st.booleans(),
    st.integers(0, 7),
)


@every_backend
def test_random_models_and_calls_equal_the_plain_model(backend):
    @seed(BACKENDS.index(backend))
    @settings(
        max_examples=int(os.environ.get("ANYSHARD_TEST_EXAMPLES", 4)),
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(cases, min_size=4, max_size=4), st.sampled_from([2, 3]))
    def holds(some, ranks):
        run_ranks(replay, 1 if backend == "single" else ranks, backend, some)

    holds()
