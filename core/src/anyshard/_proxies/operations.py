"""torch's functions by name, sorted by what they need of a tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple


class Needs(Enum):
    NOTHING = auto()
    """Only what the tensor object itself knows, such as its shape or its hooks."""
    EXAMPLE = auto()
    """The shape, dtype and device, to make or convert another tensor."""
    STRIDES = auto()
    CONVERSION = auto()
    PIECE = auto()
    """Each element of the result depends on one element of each operand."""
    PARTIAL_RESULTS = auto()
    WHOLE = auto()


_NAMES = {
    Needs.NOTHING: """
        size dim ndimension numel nelement element_size len dir get_device type_name is_complex
        is_floating_point is_signed is_conj is_neg is_inference is_pinned is_shared is_same_size
        has_names storage_offset result_type register_hook register_post_accumulate_grad_hook
        retain_grad requires_grad_ detach_ is_view has_compatible_shallow_copy_type""",
    Needs.EXAMPLE: """
        empty_like zeros_like ones_like full_like rand_like randn_like randint_like
        new new_empty new_zeros new_ones new_full new_tensor new_empty_strided""",
    Needs.STRIDES: "stride is_contiguous dim_order",
    Needs.CONVERSION: "to float double half bfloat16 cuda type type_as contiguous",
    Needs.PIECE: """
        add sub mul div pow neg abs sign square sqrt rsqrt reciprocal exp log tanh sigmoid
        radd rsub rmul rdiv rpow truediv rtruediv true_divide subtract multiply divide
        round floor ceil clamp clip clamp_min clamp_max maximum minimum lerp addcmul addcdiv
        eq ne lt le gt ge and or invert logical_and logical_or logical_not isnan isinf isfinite
        nan_to_num masked_fill where zero fill copy clone""",
    Needs.PARTIAL_RESULTS: "norm linalg_vector_norm sum mean any all",
}
_NEEDS = {name: needs for needs, names in _NAMES.items() for name in names.split()}
_OPERATORS = {f"__i{name}__": name for name in ("add", "sub", "mul", "div", "truediv", "pow")}
_VIEW_ATTRIBUTES = {"T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"}

TAKE_AN_EXAMPLE = {"to", "type_as", "view_as", "expand_as", "reshape_as"}
"""These need only an example in their later arguments."""


class Operation(NamedTuple):
    name: str
    needs: Needs
    in_place: bool = False
    on_lists: bool = False


def classify(function: Callable[..., Any]) -> Operation:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        name = getattr(function.__self__, "__name__", "")  # type: ignore[attr-defined]
        return Operation(name, Needs.WHOLE if name in _VIEW_ATTRIBUTES else Needs.NOTHING)
    return _by_name(name)


@functools.cache
def _by_name(name: str) -> Operation:
    if _NEEDS.get(name) is Needs.NOTHING:
        return Operation(name, Needs.NOTHING)
    plain = _OPERATORS.get(name) or name.removeprefix("_foreach_").strip("_")
    in_place = name in (*_OPERATORS, "__setitem__") or (name[-1:] == "_" and name[-2:] != "__")
    return Operation(plain, _NEEDS.get(plain, Needs.WHOLE), in_place, name.startswith("_foreach_"))
