"""Applies a `parallelize_module` plan unit by unit, so that no device holds the whole model."""

from __future__ import annotations

from fnmatch import fnmatchcase

from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module

from anyshard import ConfigError, UnsupportedError
from anyshard.backend import Plan, Unit


def match_styles(plan: Plan) -> list[tuple[str, ParallelStyle]]:
    """The path of each module in the tensor plan, with its style."""
    if "tensor" not in (plan.mesh.mesh_dim_names or ()):
        return []
    model, matched = plan.model, []
    for pattern, style in (plan.config.tensor_plan or {}).items():
        if not isinstance(style, ParallelStyle):
            raise ConfigError(f"tensor_plan[{pattern!r}] must be a ParallelStyle, not {style!r}.")
        paths = [path for path in model.modules if _matches(path, pattern)]
        if not paths:
            raise ConfigError(f"tensor_plan[{pattern!r}] matches no module of the model.")
        matched += [(path, style) for path in paths]
    owners = {model.modules[path] for path, _ in matched}
    for name, slots in model.slots.items():
        if any(slot.owner in owners for slot in slots) and (len(slots) > 1 or name in plan.ignored):
            raise UnsupportedError(
                f"{name!r} is tied or ignored, and tensor parallelism would replace it. "
                "Leave its modules out of tensor_plan."
            )
    return matched


def apply_within(unit: Unit, styles: list[tuple[str, ParallelStyle]], plan: Plan) -> None:
    """Apply, and remove from `styles`, those for modules in `unit`."""
    for path, style in list(styles):
        if not unit.path or f"{path}.".startswith(f"{unit.path}."):
            styles.remove((path, style))
            module = plan.model.modules[path]
            parallelize_module(module, plan.mesh["tensor"], style, src_data_rank=None)


def _matches(path: str, pattern: str) -> bool:
    parts, wanted = path.split("."), pattern.split(".")
    return len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))
