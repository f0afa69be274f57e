"""Says which of a teacher's tensors follow which of a student's."""

from __future__ import annotations

from typing import NamedTuple

from anyshard._errors import ConfigError, listing
from anyshard._facade.view import ModelView
from anyshard._shards import quantized
from anyshard._shards.names import Include, select


class Pair(NamedTuple):
    """Canonical names."""

    student: str
    teacher: str


class Pairing(NamedTuple):
    """By the key that both models have for a tensor."""

    averaged: dict[str, Pair]
    frozen: dict[str, Pair]
    """Parameters that the student does not train, and that are only copied."""
    buffers: dict[str, Pair]


def paired(student: ModelView, teacher: ModelView, include: Include) -> Pairing:
    """The student may have more than the teacher, such as a predictor."""
    theirs, own = student.model.keys(student.path), teacher.model.keys(teacher.path)
    buffers = _buffer_pairs(student, teacher, theirs, own)
    chosen = select(teacher.parameter_keys() | {key: own[key] for key in buffers}, include)
    pairs = {key: Pair(theirs.get(key, ""), name) for key, name in chosen.items()}
    parameters = {key: pair for key, pair in pairs.items() if key not in buffers}
    if lacking := [k for k, pair in parameters.items() if pair.student not in student.model.slots]:
        raise ConfigError(
            f"The student lacks the teacher's {listing(lacking, 4)}. Pass the two modules whose "
            "keys agree, such as student.backbone, or leave those out with include."
        )
    first = {pair.teacher: (key, pair.student) for key, pair in parameters.items()}
    for key, name in own.items():
        if name in first and theirs.get(key, first[name][1]) != first[name][1]:
            raise ConfigError(
                f"{first[name][0]!r} and {key!r} are tied in the teacher but not in the student. "
                "Build both alike."
            )
    pairing, trainable = (
        Pairing({}, {}, {k: buffers[k] for k in chosen if k in buffers}),
        student.trainable(),
    )
    sources, targets = student.shards(), teacher.shards()
    for key, pair in parameters.items():
        source, target = sources[pair.student], targets[pair.teacher]
        if source.shape != target.shape:
            raise ConfigError(
                f"{key!r} has shape {source.shape} in the student and {target.shape} in the "
                "teacher. Build both alike, or leave it out with include."
            )
        if student.model.slots[pair.student][0] in teacher.model.slots[pair.teacher]:
            continue  # The two share this module.
        is_averaged = include is not None or pair.student in trainable
        if _are_numbers(student, pair.student) and _are_numbers(teacher, pair.teacher):
            (pairing.averaged if is_averaged else pairing.frozen)[key] = pair
        elif is_averaged:
            raise ConfigError(
                f"{key!r} is quantized or an integer, and so cannot be averaged. Leave it out with "
                "include, or keep it in floating point in both models."
            )
    if not pairing.averaged:
        raise ConfigError(
            "The student trains nothing that the teacher has a copy of. Make the teacher with "
            "copy.deepcopy before wrap(), and freeze only that; or pick parameters with include."
        )
    return pairing


def _buffer_pairs(
    student: ModelView, teacher: ModelView, theirs: dict[str, str], own: dict[str, str]
) -> dict[str, Pair]:
    sources, targets = student.model.buffers(), teacher.model.buffers()
    return {
        key: Pair(theirs[key], name)
        for key, name in own.items()
        if name in targets
        and theirs.get(key) in sources
        and sources[theirs[key]].shape == targets[name].shape
    }


def _are_numbers(view: ModelView, name: str) -> bool:
    data = view.shards()[name].data
    is_quantized = name in view.session.quantized or quantized.is_quantized(data)
    return (data.is_floating_point() or data.is_complex()) and not is_quantized
