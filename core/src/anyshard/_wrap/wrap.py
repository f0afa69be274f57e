"""`wrap`: joins the kernel's plan, the backend, and the tools that a setting asks for."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, cast

from torch import nn

from anyshard._distributed.world import current_world
from anyshard._errors import require
from anyshard._facade.session import ModelView
from anyshard._plan import planning, precision
from anyshard._plan.config import parse_settings
from anyshard._plugins.discovery import load_backend
from anyshard._training import global_hooks, recompute
from anyshard._training.plan import Plan
from anyshard._training.session import TrainingSession
from anyshard._wrap.module import Entry, Wrapped


def wrap(module: nn.Module, backend: str, **settings: Any) -> nn.Module:
    """Give `module` to a backend and return the module to call. Collective.

    The settings are the fields of `WrapConfig`.
    """
    require(isinstance(module, nn.Module), "module", "an nn.Module", type(module))
    config = parse_settings(settings)
    declared, hooks = load_backend(backend)
    world = current_world()
    plan = planning.make_plan(module, declared, config, world)
    model, entry = plan.model, cast(Entry, plan._entry)
    hooks.check(plan=plan)
    recomputed = recompute.choose(model, config)
    splitter = None
    if config.context_plan is not None and world.context.enabled:
        from anyshard._context_parallel.splitter import Splitter

        splitter = Splitter(model, config.context_plan, world._mesh.group(("context",)))
    planning.require_same_model(plan)
    weights = None
    if config.weights is not None:
        from anyshard._weights.meta import MetaLoad

        weights = MetaLoad(model, config.weights, plan.peers, staged=world.pipeline.enabled)

    # Everything is checked; from here on the model changes.
    originals = {name: model.parameter(name) for name in model.slots}
    compute = {name: plan.compute_dtype(name) for name in model.slots}
    if weights is not None:
        weights.materialize()
    _place_buffers(plan)
    if not (declared.sharded or declared.places_parameters):
        plan.place(model.slots)
    if splitter is not None:
        splitter.install()
        entry.contexts.append(splitter.forward_pass)
    recomputing = nullcontext if splitter is None else splitter.recomputing
    recompute.apply(recomputed, plan.device, recomputing)
    engine = hooks.wrap(module=entry, plan=plan)

    staged = world.pipeline.enabled and config.mesh is None
    session = TrainingSession(
        declared,
        hooks,
        engine,
        plan,
        span=world._peers if staged else plan.peers,
        world_scale=world._loss_scale,
        originals=originals,
        compute=compute,
    )
    wrapped = Wrapped(session, entry)
    global_hooks.watch(session)
    if weights is not None:
        weights.load(ModelView(session, ""))
    return wrapped


def _place_buffers(plan: Plan) -> None:
    placed = {}
    for module in dict.fromkeys(plan.model.modules.values()):
        for attribute, buffer in module._buffers.items():
            if buffer is not None:
                if id(buffer) not in placed:
                    dtype = precision.buffer_dtype(buffer, plan.config.precision)
                    placed[id(buffer)] = (buffer, buffer.to(plan.device, dtype))
                module._buffers[attribute] = placed[id(buffer)][1]
    # An expanded buffer cannot be written, and holds the same on every rank.
    plan.peers.broadcast(moved for _, moved in placed.values() if 0 not in moved.stride())
