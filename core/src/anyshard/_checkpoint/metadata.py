"""The part of a checkpoint that is not tensors, merged over the ranks that wrote some."""

from __future__ import annotations

from typing import Any

from anyshard._checkpoint.manifest import DamagedError
from anyshard._checkpoint.reader import Reader


def read_metadata(reader: Reader) -> dict[str, Any]:
    """Usually the first rank's alone; each pipeline stage adds its own."""
    merged: dict[str, Any] = {"models": {}, "optimizers": {}, "states": {}}
    parts = [reader.load_object("notes", *key) for key in reader.manifest.under("notes")]
    try:
        for notes in parts:
            merged["states"] |= notes["states"]
            for title, note in notes["models"].items():
                _merge_model(merged["models"].setdefault(title, note), note)
            for title, note in notes["optimizers"].items():
                empty: dict[str, Any] = {"values": [], "groups": [], "loss_scale": None}
                _merge_optimizer(merged["optimizers"].setdefault(title, empty), note)
    except (KeyError, TypeError, AttributeError) as error:
        raise DamagedError(f"The notes in {reader.folder} are malformed: {error!r}.") from error
    return merged


def _merge_model(into: dict[str, Any], note: dict[str, Any]) -> None:
    into["aliases"] |= note["aliases"]
    into["extra"] |= note["extra"]
    into["omitted"] = list(dict.fromkeys(into["omitted"] + note["omitted"]))
    into["export"]["keys"] |= note["export"]["keys"]


def _merge_optimizer(into: dict[str, Any], note: dict[str, Any]) -> None:
    into["values"] += note.get("values", [])
    into["loss_scale"] = into["loss_scale"] or note.get("loss_scale")
    for index, group in enumerate(note.get("groups", [])):
        if index < len(into["groups"]):
            into["groups"][index]["params"] += group["params"]
        else:
            into["groups"].append(group)
