"""A run whose batches do not depend on the number of ranks, so that it can change hands."""

import torch

import anyshard
from anyshard.testing.conformance.test_models import Odd
from anyshard.testing.conformance.twin import (
    adamw,
    assert_close,
    batch,
    built,
    named_state,
    squared_error,
)


class Run:
    def __init__(
        self, backend, directory, seed=0, build=Odd, loss=squared_error, settings=(), **options
    ):
        """With no backend, it is plain torch."""
        self.model, self.backend, self.loss = built(build, seed), backend, loss
        self.optimizer = adamw(self.model)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.8)
        if backend is not None:
            self.model = anyshard.wrap(self.model, backend, **dict(settings))
            self.optimizer = anyshard.prepare_optimizer(self.optimizer, self.model)
            self.facade = anyshard.get_facade(self.model)
            self.checkpointer = anyshard.Checkpointer(
                directory,
                {"model": self.model},
                {"adamw": self.optimizer},
                {"scheduler": self.scheduler},
                **options,
            )

    def train(self, steps):
        data, self.norms = anyshard.init().data, []
        for step in steps:
            x = batch(step, size=12)
            self.loss(
                self.model, x if self.backend is None else x.chunk(data.size)[data.rank], 0
            ).backward()
            if self.backend is None:
                self.norms.append(torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.5))
            else:
                self.norms.append(self.facade.clip_grad_norm(0.5))
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
        return self

    def assert_equals(self, plain):
        assert_close(self.facade.state_dict(), plain.model.state_dict(), "The weights")
        expected = named_state(plain.optimizer, plain.model)
        assert_close(self.optimizer.state_dict("full")["state"], expected, "The optimizer")
