"""A wrapped model, and beside it the plain one that sees every rank's batches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from anyshard._distributed.world import current_world
from anyshard._facade.registry import get_facade
from anyshard._optim.modes import StepOn
from anyshard._optim.optimizer import prepare_optimizer
from anyshard._wrap.wrap import wrap

TOLERANCE = 1e-5
Loss = Callable[[Any, torch.Tensor, int], torch.Tensor]
"""Takes the model, a batch and the data-parallel rank."""


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(7), nn.Linear(7, 11), nn.Linear(11, 7)

    def forward(self, x: torch.Tensor) -> Any:
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Net(nn.Module):
    """Odd sizes, and a parameter of one element, so that pieces are uneven or empty."""

    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))
        self.stem = nn.Linear(5, 7)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(7, 3)

    def features(self, x: torch.Tensor) -> Any:
        return self.blocks(self.stem(x))

    def forward(self, x: torch.Tensor) -> Any:
        return self.head(self.features(x)) * self.gain


class Tied(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(13, 7), nn.Linear(7, 13, bias=False)
        self.blocks = nn.Sequential(Block(), Block())
        self.head.weight = self.embed.weight

    def forward(self, x: torch.Tensor) -> Any:
        tokens = x if x.dtype == torch.long else (x.abs() * 7).long() % 13
        return self.head(self.blocks(self.embed(tokens))) / 4


def groups(model: nn.Module) -> list[dict[str, Any]]:
    named = list(model.named_parameters())
    return [
        {"params": [p for name, p in named if not name.endswith("bias")], "weight_decay": 0.05},
        {
            "params": [p for name, p in named if name.endswith("bias")],
            "weight_decay": 0,
            "lr": 0.02,
        },
    ]


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(groups(model), lr=0.05, momentum=0.9)


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(groups(model), lr=0.01)


def adagrad(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adagrad(groups(model), lr=0.05, initial_accumulator_value=0.1)


def batch(index: int, rank: int = 0, size: int = 4) -> torch.Tensor:
    generator = torch.Generator().manual_seed(1000 * index + rank)
    # A blocking copy would wait for the device, and so hide an engine's missing waits.
    x = torch.randn(size, 5, generator=generator, device="cpu")
    return x.to(current_world().device, non_blocking=True)


def squared_error(model: Any, x: torch.Tensor, rank: int = 0) -> torch.Tensor:
    loss: torch.Tensor = (model(x).float() - 0.5).square().mean()
    return loss


def built(build: Callable[[], nn.Module], seed: int = 0) -> Any:
    torch.manual_seed(seed)
    return build().to(current_world().device)


def assert_close(actual: Any, expected: Any, what: str, tolerance: float = TOLERANCE) -> None:
    if isinstance(expected, Mapping):
        assert actual.keys() == expected.keys(), f"{what}: keys {list(actual)} != {list(expected)}"
        for key, value in expected.items():
            assert_close(actual[key], value, f"{what}: {key}", tolerance)
    elif isinstance(expected, list) and isinstance(actual, list):
        assert_close(dict(enumerate(actual)), dict(enumerate(expected)), what, tolerance)
    elif isinstance(expected, torch.Tensor):
        actual, expected = actual.detach().cpu(), expected.detach().cpu()
        atol = tolerance if expected.is_floating_point() else 0
        rtol = atol if expected.ndim == 0 else 0
        # The same test, but cheaper; `assert_close` is left to explain a difference.
        if _kind(actual) == _kind(expected) and torch.allclose(actual, expected, rtol, atol):
            return
        torch.testing.assert_close(
            actual,
            expected,
            atol=atol,
            rtol=rtol,
            msg=lambda text: f"{what} is not what one process gives. {text}",
        )
    else:
        assert actual == expected, f"{what}: {actual!r} != {expected!r}"


def _kind(tensor: torch.Tensor) -> tuple[object, ...]:
    return type(tensor), tensor.shape, tensor.dtype, tensor.layout


def named_state(optimizer: torch.optim.Optimizer, model: nn.Module) -> dict[str, Any]:
    return {
        name: optimizer.state[p] for name, p in model.named_parameters() if optimizer.state.get(p)
    }


class Twin:
    def __init__(
        self,
        backend: str,
        build: Callable[[], nn.Module] = Net,
        optimizer: Callable[[nn.Module], torch.optim.Optimizer] = sgd,
        *,
        loss: Loss = squared_error,
        after_wrap: Callable[[Any], object] | None = None,
        derived: Callable[[Any], dict[str, Any]] = lambda model: {},
        seed: int = 0,
        step_on: StepOn = "auto",
        **settings: Any,
    ) -> None:
        """With `after_wrap`, the optimizer is built on the wrapped model, after that call."""
        self.world, self.loss, self.batches = current_world(), loss, 0
        self.plain = built(build, seed)
        self.plain_optimizer = optimizer(self.plain)
        # Only the first rank starts like the plain model; `wrap` must bring the others to it.
        self.inner = built(build, seed + self.world.rank)
        original = optimizer(self.inner) if after_wrap is None else None
        self.model: Any = wrap(self.inner, backend, **settings, **derived(self.inner))
        if after_wrap is not None:
            after_wrap(self.model)
        self.original = original or optimizer(self.model)
        self.optimizer = prepare_optimizer(self.original, self.model, step_on=step_on)
        self.facade = get_facade(self.model)

    def __iter__(self) -> Iterator[Any]:
        """The wrapped model, then the plain one."""
        return iter((self.model, self.plain))

    def backward(self, *, sync: bool = True, weight: float = 1.0, direct: bool = False) -> float:
        """One micro-batch on both. Gives the mean loss's relative error."""
        self.batches += 1
        data = self.world.data
        losses = [self.loss(self.plain, batch(self.batches, r), r) for r in range(data.size)]
        (sum(losses) / data.size * weight).backward()  # type: ignore[union-attr]
        with self.facade.no_sync(enabled=not sync):
            loss = self.loss(self.model, batch(self.batches, data.rank), data.rank)
            (torch.autograd.backward if direct else self.facade.backward)(loss * weight)
        return abs(loss.item() / losses[data.rank].item() - 1)

    def clip(
        self, max_norm: float = 0.5, norm_type: float = 2.0, tolerance: float = TOLERANCE
    ) -> Any:
        expected = nn.utils.clip_grad_norm_(self.plain.parameters(), max_norm, norm_type)
        norm = self.facade.clip_grad_norm(max_norm, norm_type)
        assert type(norm) is torch.Tensor, f"The norm is a {type(norm)}"
        assert_close(norm, expected.float(), "The gradient norm", tolerance)
        return norm

    def whole_gradients(self) -> dict[str, torch.Tensor | None]:
        with self.facade.summon_full_parameters(with_grads=True, writeback=False) as whole:
            return {name: parameter.grad for name, parameter in whole.named_parameters()}

    def share_gradients(self, tolerance: float = TOLERANCE, gradients: Any = None) -> None:
        """Compare them, then make them the same: a matrix method magnifies their last bits."""
        for name, gradient in (gradients or self.whole_gradients()).items():
            parameter = self.plain.get_parameter(name)
            assert (gradient is None) == (parameter.grad is None), f"The gradient of {name}"
            if gradient is not None:
                assert_close(gradient, parameter.grad, f"The gradient of {name}", tolerance)
                parameter.grad = gradient.clone()

    def step(self) -> None:
        for optimizer in (self.plain_optimizer, self.optimizer):
            optimizer.step()
        self.zero_grad()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for optimizer in (self.plain_optimizer, self.optimizer):
            optimizer.zero_grad(set_to_none)

    def train(self, steps: int = 2, tolerance: float = TOLERANCE) -> None:
        """Steps of two micro-batches with a clip, then a comparison."""
        for _ in range(steps):
            for sync in (False, True):
                error = self.backward(sync=sync, weight=0.5)
                assert error <= max(tolerance, 1e-4), f"The loss is off by {error:.2%}"
            self.clip(tolerance=tolerance)
            self.step()
        self.check(tolerance)

    def check(self, tolerance: float = TOLERANCE) -> None:
        assert_close(self.facade.state_dict(), self.plain.state_dict(), "The state", tolerance)

    def check_optimizer(self) -> None:
        expected = named_state(self.plain_optimizer, self.plain)
        assert_close(self.optimizer.state_dict("full")["state"], expected, "The optimizer's state")
