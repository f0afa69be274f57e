"""The part of a checkpoint that is not tensors, merged over the ranks that wrote some."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from anyshard._checkpoint.reader import Reader
from anyshard._errors import CheckpointError, listing
from anyshard._storage.location import Location
from anyshard._storage.ranges import DamagedError


def read_metadata(reader: Reader) -> dict[str, Any]:
    """Usually the first rank's alone; each pipeline stage adds its own."""
    merged: dict[str, Any] = {"models": {}, "optimizers": {}, "states": {}}
    parts = [reader.load_object("notes", *key) for key in reader.manifest.under("notes")]
    try:
        for metadata in parts:
            merged["states"] |= metadata["states"]
            for title, entry in metadata["models"].items():
                _merge_model(merged["models"].setdefault(title, entry), entry)
            for title, entry in metadata["optimizers"].items():
                empty: dict[str, Any] = {
                    "values": [],
                    "outlines": [],
                    "groups": [],
                    "loss_scale": None,
                }
                _merge_optimizer(merged["optimizers"].setdefault(title, empty), entry)
    except (KeyError, TypeError, AttributeError) as error:
        raise DamagedError(f"The metadata in {reader.folder} is malformed: {error!r}.") from error
    return merged


def only_model(models: Mapping[str, Any], folder: Location, remedy: str) -> str:
    if len(models) != 1:
        raise CheckpointError(
            f"{folder} has the models {listing(models) or '(none)'}, not one. {remedy}"
        )
    return next(iter(models))


def chosen_model(models: Mapping[str, Any], title: str | None, folder: Location) -> str:
    """The one that the command line's `--model` names, or the only one."""
    title = title or only_model(models, folder, "Choose with --model.")
    if title not in models:
        raise CheckpointError(f"{folder} has no model {title!r}; it has {listing(models)}.")
    return title


def _merge_model(into: dict[str, Any], entry: dict[str, Any]) -> None:
    into["aliases"] |= entry["aliases"]
    into["extra"] |= entry["extra"]
    into["omitted"] = list(dict.fromkeys(into["omitted"] + entry["omitted"]))
    into["export"]["keys"] |= entry["export"]["keys"]
    if "adapter" in entry["export"]:
        adapter = entry["export"]["adapter"]
        into["export"].setdefault("adapter", adapter)["keys"].update(adapter["keys"])
    if "recipes" in entry["export"]:
        into["export"].setdefault("recipes", {}).update(entry["export"]["recipes"])


def _merge_optimizer(into: dict[str, Any], entry: dict[str, Any]) -> None:
    into["values"] += entry.get("values", [])
    into["outlines"] += entry.get("outlines", [])
    into["loss_scale"] = into["loss_scale"] or entry.get("loss_scale")
    for index, group in enumerate(entry.get("groups", [])):
        if index < len(into["groups"]):
            into["groups"][index]["params"] += group["params"]
        else:
            into["groups"].append(group)
