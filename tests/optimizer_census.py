"""Every optimizer of torch, timm and pytorch_optimizer, and a run of one beside plain torch."""

import inspect
import random

import numpy as np
import pytorch_optimizer
import torch
from torch import nn

import anyshard
import timm_optimizers
from anyshard.testing.conformance.test_step_on import closures
from anyshard.testing.conformance.twin import Twin, batch, built, squared_error

LIBRARIES = {
    "torch": torch.optim,
    "timm": timm_optimizers.optim,
    "pytorch_optimizer": pytorch_optimizer,
}


class Mixed(nn.Module):
    """Vectors, matrices and a convolution, of sizes that no number of ranks divides."""

    def __init__(self):
        super().__init__()
        self.stem, self.conv = nn.Linear(5, 14), nn.Conv2d(2, 3, (3, 1), padding=(1, 0))
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(7, 7), nn.Tanh()) for _ in range(2)))
        self.head = nn.Linear(21, 3)

    def forward(self, x):
        x = self.conv(self.stem(x).view(-1, 2, 7, 1)).squeeze(-1)
        return self.head(self.blocks(x).flatten(1))


def classes():
    found = {}
    for library, module in LIBRARIES.items():
        for name, kind in vars(module).items():
            is_optimizer = inspect.isclass(kind) and issubclass(kind, torch.optim.Optimizer)
            if is_optimizer and kind.__module__.startswith(library) and kind not in found.values():
                found[f"{library}.{name}"] = kind
    del found["torch.Optimizer"]
    return found


def made(kind, model):
    """With its defaults, and whatever else its constructor demands."""
    wanted = inspect.signature(kind.__init__).parameters
    parameters = list(model.parameters())
    matrices = [p for p in parameters if p.ndim == 2]
    options = {"num_iterations": 20, "num_data": 1000, "base_optimizer": torch.optim.AdamW}
    options = {key: value for key, value in options.items() if key in wanted}
    demands_rate = "lr" in wanted and not isinstance(wanted["lr"].default, float | None)
    # At these two's default rates the gradients grow until fp32 cannot resolve the tolerance.
    if demands_rate or kind.__name__ in ("AdamMini", "BSAM"):
        options["lr"] = 0.01
    if kind is torch.optim.LBFGS:
        options["max_iter"] = 2
    if "optimizer" in wanted or "base_optimizer" in list(wanted)[1:2]:
        return kind(torch.optim.AdamW(parameters))
    if "model" in list(wanted)[1:2]:
        return kind(model, *([parameters] if "params" in wanted else []), **options)
    if kind is torch.optim.Muon or kind.__name__ == "SpectralSphere":
        return kind(matrices)
    if kind.__module__.startswith("pytorch_optimizer") and _has_muon_groups(kind):
        others = [p for p in parameters if p.ndim != 2]
        return kind([{"params": matrices, "use_muon": True}, {"params": others, "use_muon": False}])
    return kind(parameters, **options)


def _has_muon_groups(kind):
    return any("`use_muon` must be set" in inspect.getsource(base) for base in kind.__mro__[:2])


def seed(value):
    torch.manual_seed(value)
    random.seed(value)
    np.random.seed(value)


def start(optimizer):
    if hasattr(optimizer, "train"):
        optimizer.train()


def needs_closure(make):
    """None if plain torch cannot run it either way."""
    for by_closure in (False, True):
        model = built(Mixed)

        @torch.enable_grad()
        def closure(model=model):
            model.zero_grad()
            (loss := squared_error(model, batch(0))).backward()
            return loss

        try:
            start(optimizer := make(model))
            for _ in range(2):
                closure()
                optimizer.step(closure) if by_closure else optimizer.step()
        except Exception:
            continue
        return by_closure
    return None


def alike_closures(twin):
    """The plain one checks its gradients against the other's, in order, and then takes those."""
    ours, plain, recorded = *closures(twin), []

    @torch.enable_grad()
    def recording():
        loss = ours()
        recorded.append(twin.whole_gradients())
        return loss

    @torch.enable_grad()
    def replaying():
        loss = plain()
        twin.share_gradients(gradients=recorded.pop(0))
        return loss

    return recording, replaying


def train(twin, steps, by_closure):
    """The first rank draws the random numbers that the plain process draws; the others do not."""
    for _ in range(steps):
        optimizers, ranks = (twin.optimizer, twin.plain_optimizer), (twin.world.rank, 0)
        for optimizer, closure, rank in zip(optimizers, alike_closures(twin), ranks, strict=True):
            closure()
            seed(100 * twin.batches + rank)
            optimizer.step(closure) if by_closure else optimizer.step()
    twin.check()


def run_and_resume(make, by_closure, backends, folder, steps=3, **settings):
    """Some steps on each backend in turn, beside one unbroken plain run."""

    def seeded(model):
        seed(0)
        return make(model)

    earlier = None
    for index, backend in enumerate(backends):
        twin = Twin(backend, Mixed, seeded, seed=index, **settings)
        checkpointer = anyshard.Checkpointer(folder, {"model": twin.model}, {"o": twin.optimizer})
        start(twin.optimizer), start(twin.plain_optimizer)
        if earlier is not None:
            checkpointer.load()
            twin.plain, twin.plain_optimizer = earlier.plain, earlier.plain_optimizer
            twin.batches = earlier.batches
            earlier.facade.close()
        train(twin, steps, by_closure)
        checkpointer.save(index)
        earlier = twin
    return earlier
