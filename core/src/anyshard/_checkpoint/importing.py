"""`load_from`: another tool's run, planned and checked on every rank before anything changes."""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

from anyshard._checkpoint import imported_names
from anyshard._checkpoint.contents import Contents
from anyshard._checkpoint.imported_models import ImportedModel
from anyshard._checkpoint.imported_optimizers import ImportedOptimizer
from anyshard._checkpoint.imported_states import ImportedStates, present_states
from anyshard._checkpoint.restoring import run_all
from anyshard._distributed.peers import Peers
from anyshard._errors import CheckpointError, StateError, listing
from anyshard._foreign import folders
from anyshard._foreign.optimizers import SavedOptimizer
from anyshard._foreign.pickles import understood
from anyshard._foreign.runs import LOOSE, USUAL_MODEL, SavedRun
from anyshard._optim.optimizer import binding_of
from anyshard._storage.location import Location
from anyshard._storage.ranges import Ranges

_SERIES = re.compile(r"(model|optimizer|optim)s?(?:_(\d+))?")
# What a saved entry is, by its name.
_KINDS = {
    "the random state": re.compile(r"rng|random_state", re.IGNORECASE),
    "the loader's position": re.compile(r"loader|sampler|dl_state|^loops$", re.IGNORECASE),
    "the loss scale": re.compile(r"scaler|loss_scale|Precision$"),
}
_NO_STATE = re.compile(r"pytorch-lightning_version|hparams_\w+")


def import_run(location: Location, contents: Contents, peers: Peers, call: str) -> int | None:
    """Collective. The saved step, if the checkpoint tells it."""
    for view in contents.views().values():
        view.require_not_summoned(call)
        view.shards()
    for optimizer in contents.optimizers.values():
        binding_of(optimizer).require_usable(call)
    present: dict[str, Any] = {}
    peers.agree(call, lambda: present.update(present_states(contents)), CheckpointError)
    with ExitStack() as stack:
        planned: list[_Import] = []

        def plan() -> tuple[tuple[str, int | None], set[str]]:
            path = folders.newest(location)
            try:
                planned.append(own := _Import(path, contents, present, stack))
            except StateError as error:
                raise CheckpointError(f"{path} does not fit: {error}") from error
            return ("" if path == location else path.name, own.step), own.of_other_stages

        seen, unclaimed = zip(*peers.agree(call, plan, CheckpointError), strict=True)
        if len(set(seen)) > 1:
            raise CheckpointError(
                f"The ranks see different checkpoints at {location}: {listing(set(seen))}. Pass "
                "one checkpoint, on storage that all ranks share."
            )
        (run,) = planned
        run.apply(peers, call)
    if nowhere := sorted(set.intersection(*unclaimed)):
        run.left.append(f"its tensors {listing(nowhere, 4)}, which no pipeline stage has")
    if run.left:
        warnings.warn(f"Not carried over from {run.path}: {'; '.join(run.left)}.", stacklevel=3)
    return run.step


class _Import:
    def __init__(
        self, path: Location, contents: Contents, present: dict[str, Any], stack: ExitStack
    ) -> None:
        """Plan this rank's part. Nothing is communicated."""
        self.path, self._contents, self._stack = path, contents, stack
        self.left: list[str] = []
        """What is not carried over."""
        with understood(path, "a checkpoint"):
            self._run = run = SavedRun.of(folders.open_tree(path))
        self.step, self._ranges = run.step, stack.enter_context(Ranges())
        # Only the names tell a small module among the states from a model.
        run.others |= {
            title: run.models.pop(title) for title in run.models.keys() & contents.states
        }
        models = self._open_models()
        self._optimizers = self._plan_optimizers([model for _, model in models])
        self._loadings = [model.plan(self.left, is_loose=name == LOOSE) for name, model in models]
        self.of_other_stages = {key for _, model in models for key in model.of_other_stages}
        self._states = ImportedStates(
            contents, present, run.others, self._optimizers, self._ranges, self.left
        )
        self._name_the_rest()

    def apply(self, peers: Peers, call: str) -> None:
        """Collective. The user's objects go first: if one refuses, the model is untouched."""
        peers.agree(call, partial(run_all, self._states.before_weights), CheckpointError)
        for loading in self._loadings:
            loading.apply(call)
        later = [*(optimizer.apply for optimizer in self._optimizers), *self._states.after_weights]
        peers.agree(call, partial(run_all, later), CheckpointError)
        self._states.restore_averages(peers, call)
        for state in self._contents.step_states():
            state.unfinished_step, state.latest = False, (0, False)

    def _open_models(self) -> list[tuple[str, ImportedModel]]:
        saved, views = self._run.models, self._contents.views()
        if len(saved) == 1 and len(views) > 1:
            # They may be parts of it.
            pairs = dict.fromkeys(views, *saved)
        else:
            pairs = _paired("model", views, saved)
        models = [
            (name, ImportedModel(title, views[title], saved[name], self.path, self._stack))
            for title, name in pairs.items()
        ]
        if len({(name, model.prefix) for name, model in models}) < len(models):
            raise StateError(
                f"it has one model, and not a part for each of {listing(views)}. Load it with a "
                "Checkpointer that has only that one."
            )
        for name in dict.fromkeys(pairs.values()):
            parts = (model.keys_outside() for other, model in models if other == name)
            if outside := sorted(set.intersection(*parts)):
                self.left.append(f"its tensors {listing(outside, 4)}")
        self.left += [f"its model {name!r}" for name in saved if name not in pairs.values()]
        return models

    def _plan_optimizers(self, models: list[ImportedModel]) -> list[ImportedOptimizer]:
        saved, planned = self._run.optimizers, []
        pairs = _paired("optimizer", self._contents.optimizers, saved)
        for title, name in pairs.items():
            with understood(self.path, "a checkpoint with an optimizer"):
                optimizer = SavedOptimizer.of(saved[name])
            bound = binding_of(self._contents.optimizers[title])
            optimizer = imported_names.named(optimizer, bound, models)
            planned.append(ImportedOptimizer(bound, optimizer, self.path, self._ranges))
            if planned[-1].lacks_options:
                self.left.append(f"the options of {title!r}, which were not saved")
            self._run.others |= {f"{name}.{key}": None for key in optimizer.unknown}
        self.left += [f"its optimizer {name!r}" for name in saved if name not in pairs.values()]
        return planned

    def _name_the_rest(self) -> None:
        names = [name for name in self._run.others if not _NO_STATE.fullmatch(name)]
        for kind, pattern in _KINDS.items():
            if any(map(pattern.search, names)):
                self.left.append(kind)
                names = [name for name in names if not pattern.search(name)]
        if names:
            self.left.append(f"its entries {listing(names, 20)}")


def _paired(role: str, titles: Collection[str], saved: Collection[str]) -> dict[str, str]:
    """By name; the rest in order if they were saved by number, or if there is only one."""
    pairs = {title: title for title in titles if title in saved}
    unpaired = [title for title in titles if title not in saved]
    names = [name for name in saved if name not in pairs]
    if role == "model" and len(names) > len(unpaired):
        names = [name for name in names if USUAL_MODEL.fullmatch(name)]
    numbers = {found[0]: int(found[2] or 0) for found in map(_SERIES.fullmatch, names) if found}
    if len(numbers) == len(names):
        names.sort(key=numbers.__getitem__)
    is_clear = len(names) == len(unpaired) and (len(names) == 1 or len(numbers) == len(names))
    if unpaired and not saved:
        remedy = {
            "model": "Save the model's state_dict(), under a key such as 'model'.",
            "optimizer": "To start afresh from its weights, use load_weights.",
        }
        raise StateError(f"it has no {role}'s state dict. {remedy[role]}")
    if unpaired and not is_clear:
        raise StateError(
            f"its {role}s are {listing(saved)}, and those here are {listing(titles)}. Give them "
            "the names that it has."
        )
    return pairs | dict(zip(unpaired, names, strict=False))
