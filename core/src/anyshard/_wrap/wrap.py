"""`wrap`: checks and plans, then gives the model to its backend."""

from __future__ import annotations

from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Unpack

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from anyshard._distributed.peers import Peers
from anyshard._distributed.world import current_world, rank_mesh
from anyshard._errors import require
from anyshard._facade.session import unwrap
from anyshard._facade.view import ModelView
from anyshard._plan import precision
from anyshard._plan.config import WrapConfig, WrapSettings
from anyshard._plan.planning import plan_model
from anyshard._plugins.discovery import load_backend
from anyshard._proxies.handover import Handover
from anyshard._shards.names import ModelMap
from anyshard._training import batch_norm, forward_hooks, global_hooks, loss_scale, recompute
from anyshard._training.plan import Plan
from anyshard._training.session import TrainingSession
from anyshard._wrap import checks
from anyshard._wrap.module import Entry, Wrapped
from anyshard._wrap.ranks import ranks_for


def wrap(module: nn.Module, backend: str, **settings: Unpack[WrapSettings]) -> nn.Module:
    """Give `module` to a backend and return the module to call. Collective.

    The settings are the fields of `WrapConfig`.
    """
    require(isinstance(module, nn.Module), "module", "an nn.Module", type(module))
    config = WrapConfig.parse(settings)
    declared, hooks = load_backend(backend)
    world = current_world()
    checks.require_unwrapped(module)
    model, ranks = ModelMap(module, unwrap), rank_mesh(world)
    static = plan_model(model, declared, config, ranks.sizes)
    mesh, group = ranks_for(config.mesh, static, world)
    entry = Entry(module, config.precision, world.device)
    plan = Plan(
        backend=declared.name,
        config=config,
        model=model,
        device=world.device,
        peers=Peers(group if declared.communicates else None),
        mesh=mesh,
        ignored=static.ignored,
        static=static,
        entry=entry,
    )
    hooks.check(plan=plan)
    splitter = None
    on_own_mesh = config.mesh is None and declared.communicates
    if config.context_plan is not False and world.context.enabled and on_own_mesh:
        from anyshard._context_parallel.splitter import splitter_for

        splitter = splitter_for(model, config.context_plan, ranks.group(("context",)), plan.device)
    checks.require_same_model(plan, static)
    weights = None
    if config.weights is not None:
        from anyshard._weights.meta import MetaLoad

        weights = MetaLoad(model, config.weights, plan.peers, staged=world.pipeline.enabled)

    # Everything is checked; from here on the model changes.
    if weights is not None:
        weights.materialize()
    _place_buffers(plan)
    places = declared.sharded or declared.places_parameters
    if not places:
        plan.place(model.slots)
    handover = Handover(model, [n for n in model.slots if places and n not in plan.ignored])
    with ExitStack() as installed:
        if splitter is not None:
            installed.enter_context(splitter.install())
            entry.contexts.append(splitter.wrapped_call)
        context = nullcontext if splitter is None else splitter.recomputing
        replays = {
            path: installed.enter_context(
                recompute.apply(model.modules[path], plan.device, context)
            )
            for path in static.recomputed_paths
        }
        first_engine_hook = RemovableHandle.next_id
        session = TrainingSession(
            declared,
            hooks,
            hooks.wrap(module=entry, plan=plan),
            plan,
            all_stages=ranks.peers if static.is_stage else plan.peers,
            world_scale=loss_scale.of_world(world),
            handover=handover,
        )
        session.installed.enter_context(installed.pop_all())
    wrapped = Wrapped(session, entry)
    forward_hooks.install(session, first_engine_hook)
    for path, replay in replays.items():
        reference = forward_hooks.SessionReference(session)
        replay.context = partial(forward_hooks.recomputing, reference, path)
    if config.sync_batchnorm and declared.communicates:
        axes = ("replicate", "shard", "context") if splitter else ("replicate", "shard")
        batch_ranks = plan.peers if config.mesh is not None else Peers(ranks.group(axes))
        session.installed.enter_context(batch_norm.synchronize(session, batch_ranks))
    global_hooks.install(session)
    if weights is not None:
        weights.load(ModelView(session))
    return wrapped


def _place_buffers(plan: Plan) -> None:
    placed: dict[torch.Tensor, torch.Tensor] = {}
    for module in dict.fromkeys(plan.model.modules.values()):
        for attribute, buffer in module._buffers.items():
            if buffer is None:
                continue
            if buffer not in placed:
                dtype = precision.buffer_dtype(buffer, plan.config.precision)
                placed[buffer] = buffer.to(plan.device, dtype)
            module._buffers[attribute] = placed[buffer]
    # An expanded buffer cannot be written, and holds the same on every rank.
    plan.peers.broadcast(moved for moved in placed.values() if 0 not in moved.stride())
