"""What a checkpoint keeps so that it can be exported with no model code."""

from __future__ import annotations

import json
import warnings
from contextlib import suppress
from typing import Any

from anyshard._facade.view import ModelView
from anyshard._weights import adapters, holdings, lora_file, model_folder, packaging, side_files


def describe_exports(view: ModelView) -> dict[str, Any]:
    adapter = _describe_adapter(view) if packaging.has_adapters(view.root) else None
    if adapter and packaging.is_peft(view.root):
        return adapter
    held = holdings.of_view(view, with_extra=False)
    saved = packaging.saved_keys(view.root, held.tensors)
    entry: dict[str, Any] = {
        "stem": model_folder.Subject(view.root, held).stem,
        "keys": {key: key for key in saved},
        "files": {},
        "quantized": sorted(held.quantized),
    }
    if adapter:
        name, config = adapters.active_adapter(view.root)
        entry["adapter"] = adapter | {"name": name, "config": json.dumps(adapters.settings(config))}
    # The library's code is not worth a checkpoint. An export says what it then lacks.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        _add_library_parts(entry, view, held)
    return entry


def _describe_adapter(view: ModelView) -> dict[str, Any] | None:
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        if lora_file.is_default_for(view.root):
            file = lora_file.plan({lora_file.component_of(view.root): view})
            keys = {name: key.partition(".")[2] for name, key in file.keys.items()}
        else:
            file = adapters.plan(view)
            keys = file.keys
        tensors = packaging.tensor_keys(view)
        described = {
            "stem": file.stem,
            "keys": {name: key for name, key in keys.items() if key in tensors},
            "extra": {name: key for name, key in keys.items() if key not in tensors},
            "files": {n: text.decode() for n, text in file.files.items() if n == adapters.CONFIG},
        }
        return described | ({"metadata": file.metadata} if file.metadata else {})
    return None


def _add_library_parts(entry: dict[str, Any], view: ModelView, held: holdings.Holdings) -> None:
    if model_folder.Subject(view.root, held).converts:
        entry["recipes"] = {}
    subject = model_folder.subject_of(view, held)
    files, names = subject.files(), (side_files.CONFIG, side_files.GENERATION_CONFIG)
    entry["files"] = {name: files[name].decode() for name in names if name in files}
    entry["library"] = subject.is_library
    if view.all_stages.size == view.peers.size:
        entry["parameters"] = subject.parameters
    if subject.converts:
        # By a key of its own, so that the recipes of pipeline stages can be joined.
        entry["recipes"][next(iter(entry["keys"]))] = subject.recipe(entry["keys"]).to_text()
