"""Schedulers, averages and other states from another tool's checkpoint."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from anyshard._checkpoint.contents import Contents
from anyshard._checkpoint.imported_optimizers import ImportedOptimizer
from anyshard._data.loader import PreparedLoader
from anyshard._distributed.peers import Peers
from anyshard._ema.average import EMA, averages_of, teacher_of, writing_averages
from anyshard._errors import CheckpointError, StateError, listing
from anyshard._facade.view import ModelView
from anyshard._foreign.keys import unwrapped
from anyshard._foreign.runs import is_scheduler
from anyshard._foreign.values import leaves, loaded, object_in
from anyshard._storage.location import Location
from anyshard._storage.ranges import Ranges, Stored

# A scheduler has an item in these for each of its optimizer's groups.
_BY_GROUP = {"base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs"}
_BY_GROUP |= {"base_momentums", "max_momentums"}
# These come and go with torch's versions.
_INCIDENTAL = {"verbose", "default_min_lr", "anneal_func"}


def present_states(contents: Contents) -> dict[str, Any]:
    """Of those that another tool may have saved. A `state_dict` may be collective."""
    return {
        title: state.state_dict()
        for title, state in contents.states.items()
        if not isinstance(state, EMA | PreparedLoader)
    }


class ImportedStates:
    def __init__(
        self,
        contents: Contents,
        present: Mapping[str, Any],
        saved: dict[str, Any],
        optimizers: Sequence[ImportedOptimizer],
        ranges: Ranges,
        left: list[str],
    ) -> None:
        """Plans, and takes from `saved` what it will restore."""
        self._saved, self._optimizers, self._ranges, self._left = saved, optimizers, ranges, left
        self.before_weights: list[Callable[[], object]] = []
        self.after_weights: list[Callable[[], object]] = []
        self._averages: list[tuple[EMA, Callable[[], object] | None]] = []
        """Each with what reads it, or None if it starts again."""
        kept = list(contents.rank_states)
        for title, state in contents.states.items():
            if isinstance(state, EMA):
                self._plan_average(title, state, contents)
            elif title not in present:
                kept.append(title)
        named = {
            title: saved.pop(title)
            for title in present
            if _may_be(present[title], saved.get(title))
        }
        for title, own in present.items():
            found = named[title] if title in named else self._take_alike(title, own)
            if found is None:
                kept.append(title)
            else:
                self._plan_state(title, contents.states[title], own, found)
        if kept:
            left.append(f"the states {listing(kept)}, which stay as they are")

    def _take_alike(self, title: str, own: Any) -> Any:
        """Those that were saved by number are taken in order."""
        for name in sorted(self._saved, key=lambda name: (len(name), name)):
            if _is_alike(own, self._saved[name]):
                return self._saved.pop(name)
        if is_scheduler(own) and (others := [*filter(is_scheduler, self._saved.values())]):
            raise StateError(_another_kind(title, own, others[0]))
        return None

    def _plan_state(self, title: str, state: Any, own: Any, saved: Any) -> None:
        if is_scheduler(own) and not _is_alike(own, saved):
            raise StateError(_another_kind(title, own, saved))
        if isinstance(own, Mapping) and isinstance(saved, Mapping):
            if objects := [key for key in saved if object_in(saved[key])]:
                self._left.append(f"the objects {listing(objects)} in the state {title!r}")
                saved = {k: v for k, v in saved.items() if k not in objects}
            saved = _shaped_like(own, loaded(saved, self._ranges, f"The state {title!r}"))
            saved |= {key: own[key] for key in objects if key in own}
        else:
            saved = loaded(saved, self._ranges, f"The state {title!r}")
        if is_scheduler(own):
            saved = self._regrouped(title, state, own, saved)
            self._note_accelerates_steps(title, saved["last_epoch"])
        self.before_weights.append(partial(state.load_state_dict, saved))

    def _regrouped(self, title: str, scheduler: Any, own: Any, saved: Any) -> Any:
        """The saved optimizer's groups may have been fewer, or in another order."""
        first = getattr(getattr(scheduler, "optimizer", None), "param_groups", [None])[0]
        steered = [each for each in self._optimizers if each.bound.options[0] is first]
        saved = dict(saved)
        for key in sorted(key for key in _BY_GROUP if isinstance(own.get(key), list)):
            items = saved.get(key, own[key])
            origins = steered[0].origins if steered and items is not own[key] else None
            if origins is not None and len(items) == steered[0].saved_groups:
                pairs = zip(origins, own[key], strict=True)
                saved[key] = [mine if origin is None else items[origin] for origin, mine in pairs]
            elif len(items) != len(own[key]):
                raise StateError(
                    f"the saved scheduler steered {len(items)} groups, and {title!r} steers "
                    f"{len(own[key])}. Build the optimizer with the run's groups."
                )
        if "_schedulers" in saved:
            inner = zip(own["_schedulers"], saved["_schedulers"], strict=True)
            saved["_schedulers"] = [self._regrouped(title, scheduler, *pair) for pair in inner]
        return saved

    def _note_accelerates_steps(self, title: str, steps: int) -> None:
        ranks = sum(name.startswith("random_states_") for name in self._saved)
        if ranks > 1 and steps > 0 and steps % ranks == 0:
            self._left.append(
                f"accelerate's stepping of a scheduler once for each rank (if the run prepared "
                f"{title!r}, go on stepping it {ranks} times in each update)"
            )

    def restore_averages(self, peers: Peers, call: str) -> None:
        """Collective, after the weights."""
        for ema, read in self._averages:
            if read is None:
                ema.update(0.0)
                continue
            with writing_averages(ema, call):
                peers.agree(call, read, CheckpointError)

    def _plan_average(self, title: str, ema: EMA, contents: Contents) -> None:
        saved, shards = self._saved.get(title), averages_of(ema)
        items = saved.items() if isinstance(saved, Mapping) else ()
        # torch's AveragedModel holds its model as `module`.
        tensors = {unwrapped(str(key)).removeprefix("module."): value for key, value in items}
        if all(
            isinstance(tensors.get(key), Stored) and tensors[key].spec.shape == shard.shape
            for key, shard in shards.items()
        ):
            reads = [(tensors[key].plan(shard.region), shard.data) for key, shard in shards.items()]
            self._averages.append((ema, partial(self._ranges.read, reads)))
            del self._saved[title]
        elif not _is_loaded_as_a_model(teacher_of(ema), contents):
            self._averages.append((ema, None))
            self._left.append(f"the average {title!r}, which starts again from the loaded weights")


def _is_loaded_as_a_model(teacher: ModelView | None, contents: Contents) -> bool:
    loaded = (view.root.modules() for view in contents.views().values())
    return teacher is not None and any(teacher.root in modules for modules in loaded)


def _may_be(own: Any, saved: Any) -> bool:
    """DeepSpeed's own schedulers have nothing in common with torch's."""
    is_read = saved is not None and not isinstance(saved, Location)
    return is_read and is_scheduler(saved) == is_scheduler(own)


def _is_alike(own: Any, saved: Any) -> bool:
    if not (isinstance(own, Mapping) and isinstance(saved, Mapping) and _marks(own)):
        return False
    inner = own.get("_schedulers", ()), saved.get("_schedulers", ())
    if len(inner[0]) != len(inner[1]) or not all(map(_is_alike, *inner)):
        return False
    return not _differing(own, saved)


def _differing(own: Mapping[Any, Any], saved: Mapping[Any, Any]) -> set[str]:
    return (_marks(own) - set(map(str, saved))) | (_marks(saved) - set(map(str, own)))


def _marks(state: Mapping[Any, Any]) -> set[str]:
    """The keys that tell a class. torch.distributed.checkpoint saves no empty dict."""
    return {
        str(key)
        for key, value in state.items()
        if not str(key).startswith("_") and key not in _INCIDENTAL
        if [*leaves(value)]
    }


def _another_kind(title: str, own: Any, saved: Any) -> str:
    differing = listing(sorted(_differing(own, saved))) or "the schedulers inside them"
    return (
        f"the saved scheduler is of another kind than {title!r}: they differ in {differing}. "
        "Build the run's scheduler, or leave this one out of states to begin a new schedule."
    )


def _shaped_like(own: Any, saved: Any) -> Any:
    """torch.distributed.checkpoint saves a dict's keys as text, and forgets its class."""
    if isinstance(own, list) and isinstance(saved, list) and len(own) == len(saved):
        return list(map(_shaped_like, own, saved))
    if not (isinstance(own, dict) and isinstance(saved, dict)):
        return saved
    by_number = bool(own) and all(type(key) is int for key in own)
    made = copy.copy(own)
    for key in [key for key, value in own.items() if [*leaves(value)]]:
        del made[key]
    for key, value in saved.items():
        is_number = by_number and isinstance(key, str) and key.lstrip("-").isdecimal()
        key = int(key) if is_number else key
        made[key] = _shaped_like(own.get(key), value)
    return made
