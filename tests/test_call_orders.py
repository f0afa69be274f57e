"""Calls in random orders, beside plain torch. Each order gives its numbers, or an AnyshardError."""

import copy
import os
import random

import pytest
import torch
from torch import nn

import anyshard
from anyshard.testing.conformance.harness import on_ranks
from anyshard.testing.conformance.twin import Net, Twin, adamw, assert_close, batch, sgd
from anyshard.testing.conformance.twin import squared_error as loss_of
from backend_names import every_backend

ORDERS, LENGTH = int(os.environ.get("ANYSHARD_ORDERS", "12")), 16


class Calls:
    """Each public method makes one call on both models."""

    def __init__(self, twin, folder, draw):
        self._twin, self._draw, self._waiting, self._saved = twin, draw, [], None
        self._checkpointer = anyshard.Checkpointer(folder, {"m": twin.model}, {"o": twin.optimizer})
        self._saves = 0

    def _parts(self):
        path = self._draw.choice(["", "stem", "blocks.0", "blocks.1.up", "head"])
        return [model.get_submodule(path) for model in self._twin]

    def _weights_change(self):
        """Plain torch refuses a backward pass through weights that changed since its forward."""
        self._waiting.clear()

    def forward(self):
        twin = self._twin
        twin.batches += 1
        losses = [loss_of(twin.plain, batch(twin.batches, r)) for r in range(twin.world.size)]
        loss = loss_of(twin.model, batch(twin.batches, twin.world.rank))
        assert_close(loss, losses[twin.world.rank], "The loss")
        assert loss.requires_grad == losses[0].requires_grad
        if loss.requires_grad:
            self._waiting.append((loss, sum(losses) / len(losses)))

    def backward(self):
        if not self._waiting:
            self.forward()
        if self._waiting:
            for loss in self._waiting.pop(self._draw.randrange(len(self._waiting))):
                loss.backward()

    def no_sync(self):
        with self._twin.facade.no_sync():
            self.backward()

    def evaluate(self):
        with torch.no_grad():
            self.forward()

    def clip(self):
        self._twin.clip(0.3)

    def torch_clip(self):
        norms = [nn.utils.clip_grad_norm_(part.parameters(), 0.2) for part in self._parts()]
        assert_close(*norms, "torch's norm")

    def step(self):
        self._weights_change()
        self._twin.optimizer.step(), self._twin.plain_optimizer.step()

    def zero_grad(self):
        set_to_none = self._draw.random() < 0.7
        owners = self._parts(), (self._twin.optimizer, self._twin.plain_optimizer)
        for owner in self._draw.choice(owners):
            owner.zero_grad(set_to_none)

    def drop_by_hand(self):
        for parameter in (p for part in self._parts() for p in part.parameters()):
            parameter.grad = None

    def summon(self):
        writeback = self._draw.random() < 0.5
        with self._twin.facade.summon_full_parameters(writeback=writeback) as shown:
            for model in (shown, self._twin.plain) if writeback else (shown,):
                model.blocks[0].up.weight.data.mul_(0.9)
        if writeback:
            self._weights_change()

    def edit(self):
        self._weights_change()
        for parameter in (p for part in self._parts() for p in part.parameters()):
            parameter.data.mul_(0.95)

    def freeze(self):
        trainable = self._draw.random() < 0.5
        for part in self._parts():
            part.requires_grad_(trainable)

    def save(self):
        self._saves += 1
        self._checkpointer.save(self._saves)
        plain = self._twin.plain.state_dict(), self._twin.plain_optimizer.state_dict()
        self._saved = copy.deepcopy(plain)

    def load(self):
        if self._saved is not None:
            self._weights_change()
            self._checkpointer.load()
            self._twin.plain.load_state_dict(self._saved[0])
            self._twin.plain_optimizer.load_state_dict(copy.deepcopy(self._saved[1]))


NAMES = [name for name in vars(Calls) if name[0] != "_"] + ["backward", "backward", "step"]


def run_order(backend, folder, seed):
    draw = random.Random(seed)
    settings = {"checkpoint_activations": draw.random() < 0.25}
    if backend in ("fsdp1", "fsdp2", "zero3"):
        settings["reshard_after_forward"] = draw.random() < 0.75
    twin = Twin(backend, Net, draw.choice([sgd, sgd, adamw]), **settings)
    calls, order = Calls(twin, folder, draw), [*draw.choices(NAMES, k=LENGTH), "backward", "step"]
    for index, name in enumerate(order):
        try:
            getattr(calls, name)()
        except anyshard.AnyshardError as error:
            return f"{seed}: {error}"
        except BaseException as error:
            error.add_note(f"Seed {seed}, {settings}: {order[: index + 1]}")
            raise
    assert_close(twin.facade.state_dict(), twin.plain.state_dict(), f"Seed {seed}, {order}")
    return None


@every_backend
@pytest.mark.parametrize("ranks, first", [(2 + n % 2, n * 6) for n in range(ORDERS // 6)])
@on_ranks()
def test_any_order_of_calls(backend, ranks, first, tmp_path):
    outcomes = [run_order(backend, tmp_path / str(seed), seed) for seed in range(first, first + 6)]
    # The one refusal that these calls may meet is in the table of differences.
    assert not [text for text in filter(None, outcomes) if "fsdp1 cannot run a second" not in text]
