"""What each known optimizer must see to give the numbers of one process.

No trial can show that a class is element-wise, since it may branch on its data. So the classes
here were read, and are matched by exact type; any other gets the whole model.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

from torch.optim import Optimizer

from anyshard._errors import UnsupportedError

Mode: TypeAlias = Literal["shards", "parameters", "model"]
StepOn: TypeAlias = Literal["auto", "shards", "parameters", "model"]
Rule: TypeAlias = Callable[[Mapping[str, Any]], Mode]
"""Takes a group's options and the optimizer's attributes."""


def _always(mode: Mode) -> Rule:
    return lambda options: mode


def _by_option(option: str, *, on: Mode, off: Mode) -> Rule:
    return lambda options: on if options.get(option) else off


def _each(package: str, names: str, rule: Rule) -> dict[tuple[str, str], Rule]:
    return {(package, name): rule for name in names.split()}


_SHARDS, _PARAMETERS, _MODEL = _always("shards"), _always("parameters"), _always("model")
_RULES: dict[tuple[str, str], Rule] = {
    **_each("torch", "ASGD Adadelta Adagrad Adam AdamW Adamax NAdam RAdam RMSprop", _SHARDS),
    **_each("torch", "Rprop SGD", _SHARDS),
    **_each("torch", "Adafactor Muon", _PARAMETERS),
    **_each("torch", "LBFGS", _MODEL),
    **_each("deepspeed", "DeepSpeedCPUAdam DeepSpeedCPULion FusedAdam FusedLion", _SHARDS),
    **_each("schedulefree", "AdamWScheduleFree RAdamScheduleFree SGDScheduleFree", _SHARDS),
    **_each("adamp", "AdamP SGDP", _PARAMETERS),
    **_each("transformers", "Adafactor", _PARAMETERS),
    **_each("prodigyopt", "Prodigy", _MODEL),
    **_each("dadaptation", "DAdaptAdaGrad DAdaptAdam DAdaptAdan DAdaptLion DAdaptSGD", _MODEL),
    **_each("timm", "AdaBelief", _SHARDS),
    **_each(
        "timm",
        "Adan Adopt LaProp Lion RMSpropTF SGDW",
        _by_option("caution", on="parameters", off="shards"),
    ),
    **_each("timm", "AdafactorBigVision AdamP AdamWLegacy Lars Mars Muon NAdamW", _PARAMETERS),
    **_each("timm", "NvNovoGrad SGDP", _PARAMETERS),
    # With a relative step it writes each parameter's rate into the group.
    **_each("timm", "Adafactor", _by_option("relative_step", on="model", off="parameters")),
    **_each(
        "timm",
        "Lamb",
        lambda options: "parameters" if options.get("max_grad_norm") is None else "model",
    ),
    # Its element-wise classes take per-tensor options as keywords, such as `use_gc`.
    **_each("pytorch_optimizer", "AdEMAMix AdaFactor AdamP CAME LARS Lion SGDP", _PARAMETERS),
    **_each("pytorch_optimizer", "SOAP ScalableShampoo Shampoo StableAdamW", _PARAMETERS),
    **_each(
        "pytorch_optimizer", "AdaMuon Muon", _by_option("use_muon", on="parameters", off="shards")
    ),
    **_each("pytorch_optimizer", "Lamb", _by_option("pre_norm", on="model", off="parameters")),
}

_SECOND_ORDER = "it differentiates `.grad`, and averaged gradients have no graph"
_DEALS_OUT = "it keeps each state on a rank of its own choice, as Muon does here with no help"
_RUNS_BACKWARD = "it steps from hooks, during a backward pass of its own"
_REFUSED = {
    ("timm", "Adahessian"): _SECOND_ORDER,
    ("pytorch_optimizer", "AdaHessian"): _SECOND_ORDER,
    ("pytorch_optimizer", "SophiaH"): _SECOND_ORDER,
    ("pytorch_optimizer", "DistributedMuon"): _DEALS_OUT,
    ("pytorch_optimizer", "AdaLOMO"): _RUNS_BACKWARD,
    ("pytorch_optimizer", "LOMO"): _RUNS_BACKWARD,
}


def _key(optimizer: Optimizer) -> tuple[str, str]:
    return type(optimizer).__module__.partition(".")[0], type(optimizer).__qualname__


def known_mode(optimizer: Optimizer, group: Mapping[str, Any]) -> Mode | None:
    """None for a class that is not listed."""
    rule = _RULES.get(_key(optimizer))
    return rule and rule({**vars(optimizer), **optimizer.defaults, **group})


def is_plain(optimizer: Optimizer) -> bool:
    """Whether it is known to draw no random number, and to run its closure once, at the start."""
    return _key(optimizer) in _RULES and _key(optimizer) != ("torch", "LBFGS")


def require_usable_on_ranks(optimizer: Optimizer) -> None:
    if (reason := _REFUSED.get(_key(optimizer))) is not None:
        raise UnsupportedError(
            f"{type(optimizer).__name__} cannot give the numbers of one process here: {reason}. "
            "Use another optimizer, or the backend single."
        )
