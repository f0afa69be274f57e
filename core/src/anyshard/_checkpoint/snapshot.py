"""The host copy that a background save writes. Most of it is taken while training goes on."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

import torch

from anyshard._checkpoint.contents import Contents, Listing, Piece
from anyshard._checkpoint.manifest import Key
from anyshard._distributed.peers import Peers
from anyshard._ema.average import EMA, own_tensors
from anyshard._optim import optimizer_state
from anyshard._optim.optimizer import binding_of
from anyshard._proxies import write_barrier
from anyshard._proxies.weights import watched_pieces


class Snapshot:
    """The state as of the last `take`. One serves save after save."""

    def __init__(self) -> None:
        self._buffers: dict[Key, torch.Tensor] = {}
        """Kept, because fresh memory is slow to touch."""
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._left: Listing | None = None
        self._outcome: Future[list[Piece]] = Future()
        self._copying = threading.Lock()

    def take(self, contents: Contents, peers: Peers) -> None:
        """Copy at once only what could be written unnoticed, such as buffers."""
        write_barrier.before_write()
        # Before the listing, which makes further views.
        states = list(_state_tensors(contents))
        guarded = [t for t, is_ours in states if is_ours and write_barrier.can_guard(t)]
        views = (*contents.views().values(), *contents.teachers())
        weights = [p for view in views for p in watched_pieces(view.session)]
        watched = set(map(id, (*guarded, *weights)))
        listing = contents.listing(peers)
        alike = {id(shard.data) for _, shard in listing.alike}
        if len(guarded) < len(states) or not watched.issuperset(alike):
            listing = Listing(listing.pieces(), [], [])
        tensors = (*guarded, *weights, *(piece.data for piece in listing.own))
        own = [piece if id(piece.data) in watched else self._copy(piece) for piece in listing.own]
        for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
            if device not in self._streams:
                self._streams[device] = torch.cuda.Stream(device)
            self._streams[device].wait_stream(torch.cuda.current_stream(device))
        self._left, self._outcome = listing._replace(own=own), Future()
        write_barrier.hold_writes(self.finish, guarded)

    def finish(self) -> None:
        """Called by the save's thread, and before any write. The first to come does the work."""
        with write_barrier.copying(), self._copying, torch.inference_mode(False):
            if self._left is not None:
                try:
                    self._outcome.set_result(self._copy_the_rest(self._left.pieces()))
                except Exception as error:
                    self._outcome.set_exception(error)
                self._left = None

    def pieces(self) -> list[Piece]:
        self.finish()
        return self._outcome.result()

    def _copy_the_rest(self, live: list[Piece]) -> list[Piece]:
        self._buffers = {p.key: self._buffers[p.key] for p in live if p.key in self._buffers}
        rest = [piece for piece in live if piece.data is not self._buffers.get(piece.key)]
        try:
            for device in {piece.data.device for piece in rest}:
                with self._beside_training(device):
                    for piece in rest:
                        if piece.data.device == device:
                            self._copy(piece)
        finally:
            for stream in self._streams.values():
                stream.synchronize()
        return [piece._replace(data=self._buffers[piece.key]) for piece in live]

    @contextmanager
    def _beside_training(self, device: torch.device) -> Iterator[None]:
        if device not in self._streams:
            yield
            return
        # The device first: a new thread is on GPU 0, and a stream alone would go back there.
        with torch.cuda.device(device), torch.cuda.stream(self._streams[device]):
            yield

    def _copy(self, piece: Piece) -> Piece:
        data, buffer = piece.data.detach(), self._buffers.pop(piece.key, None)
        if buffer is None or (buffer.shape, buffer.dtype) != (data.shape, data.dtype):
            buffer = torch.empty(
                data.shape, dtype=data.dtype, device="cpu", pin_memory=data.is_cuda
            )
        self._buffers[piece.key] = buffer.copy_(data, non_blocking=data.is_cuda)
        return piece._replace(data=buffer)


def _state_tensors(contents: Contents) -> Iterator[tuple[torch.Tensor, bool]]:
    """Each with whether a guard would see its step, which another engine may make natively."""
    for optimizer in contents.optimizers.values():
        bound = binding_of(optimizer)
        is_ours = all(handle.owned for handle in bound.handles)
        yield from ((tensor, is_ours) for tensor in optimizer_state.tensors(bound))
    for state in contents.states.values():
        if isinstance(state, EMA):
            yield from ((tensor, True) for tensor in own_tensors(state))
