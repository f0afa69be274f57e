"""Gradient norms, and clipping by the global one, on shard views."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import TypeAlias

import torch

from anyshard._distributed.collective_check import digest
from anyshard._distributed.peers import Peers
from anyshard._errors import is_number, require
from anyshard._facade.session import Session
from anyshard._shards.norms import as_norm_type, each_norm, global_norm, scale_down

Members: TypeAlias = Sequence[tuple[Session, Collection[str]]]
"""Sessions on the same ranks, each with the names of the parameters that count."""


def clip_grad_norm(members: Members, max_norm: float | None, norm_type: float) -> torch.Tensor:
    valid = max_norm is None or (is_number(max_norm) and max_norm >= 0)
    require(valid, "max_norm", "a number of at least 0, or None to only measure", max_norm)
    norm_type = as_norm_type(norm_type)
    # Each backend's hook encloses the next, so that any of them can refuse or take over.
    run = partial(_clip, members, max_norm, norm_type)
    for session, _ in members:
        hook, engine = session.hooks.clip, session.engine
        run = partial(hook, engine=engine, max_norm=max_norm, norm_type=norm_type, default=run)
    norm = run()
    if max_norm is not None:
        kept = norm.clone()
        for session, names in members:
            session.step_state.clip_norms.update(dict.fromkeys(names, kept))
    device = members[0][0].device
    return norm.to(device, non_blocking=device.type != "cpu")


@torch.no_grad()
def _clip(members: Members, max_norm: float | None, norm_type: float) -> torch.Tensor:
    peers = max((session.all_stages for session, _ in members), key=lambda each: each.size)
    # Where every rank has every gradient, each finds the same norm without talking.
    alone = all(_is_whole_everywhere(session, names) for session, names in members)
    pieces: list[torch.Tensor] = []
    counted: list[torch.Tensor] = []
    for session, names in members:
        gradients = session.gradients()
        # A module with no group of its own counts once, from the first rank.
        counts = session.all_stages.size > 1 or peers.rank == 0
        for name in names:
            if name in gradients and gradients[name].numel():
                pieces.append(gradients[name])
                if alone or (counts and session.at_rest[name].owner):
                    counted.append(gradients[name])

    # Offloaded gradients are measured where they lie, so that the host need not wait for the
    # device. Another pipeline stage may not offload, and all ranks must pick the same side.
    on_host = any(s.offloaded and s.peers.size == peers.size for s, _ in members)
    device = torch.device("cpu") if on_host else members[0][0].device
    with nullcontext() if alone else members[0][0].announced("clip_grad_norm"):
        norm = global_norm(counted, norm_type, Peers() if alone else peers, device)
    if max_norm is not None:
        scale_down(pieces, norm, max_norm)
    return norm


def _is_whole_everywhere(session: Session, names: Collection[str]) -> bool:
    ranks = session.all_stages.size
    return ranks == 1 or all(session.at_rest[name].replicas == ranks for name in names)


def grad_norms(session: Session, keys: Mapping[str, str], kind: float) -> dict[str, torch.Tensor]:
    norm_type, pieces, used = as_norm_type(kind), session.gradients(), session.used_gradients()
    own = [pieces.get(name) if session.at_rest[name].owner else None for name in keys.values()]
    present = [name in used for name in keys.values()]
    with session.announced(f"grad_norms({digest(keys)})"):
        norms = each_norm(own, present, norm_type, session.peers, session.device)
    return {key: norm for key, norm in zip(keys, norms, strict=True) if norm is not None}
