"""State dicts in their three scopes, on shard views."""

from __future__ import annotations

import copy
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from anyshard._errors import StateError, listing, require
from anyshard._facade.session import ModelView
from anyshard._shards.dtypes import as_float_dtype
from anyshard._shards.gathering import Gathering
from anyshard._shards.names import Include, select
from anyshard._shards.pieces import CPU, as_piece, fitted, from_first_rank, is_from_rank0
from anyshard._shards.regions import Region

SCOPES = ("full", "rank0", "sharded")


class LoadResult(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def require_scope(scope: str) -> None:
    require(scope in SCOPES, "scope", f"one of {listing(SCOPES)}", scope)


def digest(keys: Iterable[str]) -> str:
    """Lets a roll call notice ranks that ask for different tensors."""
    return f"keys {zlib.crc32(repr(list(keys)).encode()):08x}"


def state_dict(scope: ModelView, kind: str, include: Include) -> dict[str, Any]:
    require_scope(kind)
    session, keys = scope.session, select(scope.keys(), include)
    if kind != "sharded":
        session.peers.check_collective(f"state_dict({kind!r}, {digest(keys)})")
    default = partial(_read, scope, kind, keys)
    state: dict[str, Any] = session.hooks.state_dict(
        engine=session.engine, scope=kind, keys=list(keys), default=default
    )
    return state


def _read(scope: ModelView, kind: str, keys: dict[str, str]) -> dict[str, Any]:
    session = scope.session
    shards, extras = session.state_shards(), session.model.extra_states()
    wanted = [shards[name] for name in dict.fromkeys(keys.values()) if name in shards]
    values = {n: copy.deepcopy(extras[n].get_extra_state()) for n in keys.values() if n in extras}
    if kind == "sharded":
        values |= {shard.name: as_piece(shard) for shard in wanted}
    else:
        values = session.peers.exchange(values, "state_dict")[0] if values else {}
        gathering = Gathering(
            wanted,
            session.peers,
            "state_dict",
            via=session.device,
            device=CPU,
            everywhere=kind == "full",
        )
        values |= dict(gathering)
    if kind == "rank0" and session.peers.rank:
        return {}
    return {key: values[name] for key, name in keys.items()}


def full_tensors(
    scope: ModelView, include: Include, dtype: Any, device: Any
) -> Iterator[tuple[str, torch.Tensor]]:
    session, dtype = scope.session, as_float_dtype(dtype)
    shards = session.state_shards()
    keys = select({key: name for key, name in scope.keys().items() if name in shards}, include)
    session.peers.check_collective(f"full_tensors({digest(keys)}, {dtype})")
    aliases: dict[str, list[str]] = defaultdict(list)
    for key, name in keys.items():
        aliases[name].append(key)
    gathering = Gathering(
        [shards[name] for name in aliases],
        session.peers,
        "full_tensors",
        via=session.device,
        device=None if device is None else torch.device(device),
        dtype=lambda name: dtype,
    )
    return (
        (key, whole if key == aliases[name][-1] else whole.clone())
        for name, whole in gathering
        for key in aliases[name]
    )


def load_state_dict(scope: ModelView, state: Any, strict: bool, from_rank0: bool) -> LoadResult:
    call, session = "load_state_dict", scope.session
    session.require_not_summoned(call)
    peers = session.peers
    peers.check_collective(call)
    keys, shards, extras = scope.keys(), session.state_shards(), session.model.extra_states()
    from_rank0 = is_from_rank0(peers, state, from_rank0, call)
    pieces: dict[str, torch.Tensor] = {}

    def check() -> tuple[LoadResult, dict[str, Any]] | None:
        if from_rank0 and peers.rank:
            return None
        require(isinstance(state, Mapping), "state", "a dict of tensors by name", type(state))
        result = compare_keys(keys, state, strict=strict, source="The state")
        for key, name in keys.items():
            if key in state and name in shards:
                shape = shards[name].shape
                region = Region(shape, 0, shape) if from_rank0 else shards[name].region
                pieces[name] = fitted(key, state[key], region)
        return result, {keys[key]: state[key] for key in state if keys.get(key) in extras}

    checked = peers.agree(call, check)[0 if from_rank0 else peers.rank]
    assert checked is not None
    with session.writing(call, set(keys.values())):
        arriving: Iterable[tuple[str, torch.Tensor]] = pieces.items()
        if from_rank0:
            wholes = from_first_rank(pieces, peers, call, session.device)
            arriving = ((name, shards[name].region.cut(whole)) for name, whole in wholes)
        for name, piece in arriving:
            shards[name].data.copy_(piece)
    for name, value in checked[1].items():
        extras[name].set_extra_state(value)
    return checked[0]


def compare_keys(
    keys: Mapping[str, str], given: Sequence[str] | Mapping[str, Any], *, strict: bool, source: str
) -> LoadResult:
    """A tied parameter is present if any one of its keys is."""
    present = {keys[key] for key in given if key in keys}
    missing = [key for key, name in keys.items() if name not in present]
    unexpected = [key for key in given if key not in keys]
    if keys and not present:
        raise StateError(
            f"{source} has no key of this model. It has {listing(unexpected, 4) or 'none'}; "
            f"the model has {listing(missing, 4)}."
        )
    if strict and (missing or unexpected):
        raise StateError(
            f"{source} does not fit the model. Missing: {listing(missing) or 'none'}. Unexpected: "
            f"{listing(unexpected) or 'none'}. Pass strict=False to load the keys that match."
        )
    return LoadResult(missing, unexpected)
