"""Refuses an edit in place of a parameter that the engine would lose in silence."""

from __future__ import annotations

import torch

from anyshard._errors import StateError, listing
from anyshard._facade.session import Session


class LostEdits:
    """Watches the parameters that are only a stand-in for their shard, or a rounded copy of it."""

    def __init__(self, session: Session) -> None:
        self._copies = {
            name: parameter
            for name, parameter in session.parameters.items()
            if type(parameter) is torch.nn.Parameter
            and (data := session.at_rest[name].data).numel()
            and parameter.untyped_storage().data_ptr() != data.untyped_storage().data_ptr()
        }
        self.accept()

    def accept(self) -> None:
        self._versions = [parameter._version for parameter in self._copies.values()]

    def refuse(self) -> None:
        before = self._versions
        self.accept()
        if before != self._versions:
            edits = zip(self._copies, before, self._versions, strict=True)
            raise StateError(
                f"An edit in place of {listing(name for name, a, b in edits if a != b)} did not "
                "reach the engine's weights. Make it inside summon_full_parameters()."
            )
