"""The life of a model's gradients on this rank: its states, and the one table of transitions."""

from __future__ import annotations

from enum import Enum, auto


class State(Enum):
    EMPTY = auto()
    """There are none."""
    ACCUMULATING = auto()
    """A backward pass is running."""
    DEFERRED = auto()
    """The last pass ran under `no_sync`, so the ranks have not averaged them."""
    PARTLY_REDUCED = auto()
    """The core has averaged its share, but the engine may have missed the last pass."""
    REDUCED = auto()
    """They are averaged, and ready to clip and step."""
    ASSIGNED = auto()
    """The user set `p.grad` without a backward pass, and those are averaged."""
    FAILED = auto()
    """A backward pass raised midway. No event leads out of here."""


class Event(Enum):
    BACKWARD_BEGINS = auto()
    BACKWARD_REDUCES = auto()
    BACKWARD_DEFERS = auto()
    BACKWARD_BYPASSES_ENGINE = auto()
    BACKWARD_ADDS_NOTHING = auto()
    BACKWARD_FAILS = auto()
    ASSIGN = auto()
    REDUCE = auto()
    STEP = auto()
    ZERO_ALL = auto()


_BETWEEN_PASSES = set(State) - {State.ACCUMULATING, State.FAILED}
AS_BEFORE = None
"""Back to the state in which the backward pass began."""

# The event, the states that it applies in, and where it leads. In other states it changes nothing.
TRANSITIONS: list[tuple[Event, set[State], State | None]] = [
    (Event.BACKWARD_BEGINS, _BETWEEN_PASSES, State.ACCUMULATING),
    (Event.BACKWARD_REDUCES, {State.ACCUMULATING}, State.REDUCED),
    (Event.BACKWARD_DEFERS, {State.ACCUMULATING}, State.DEFERRED),
    (Event.BACKWARD_BYPASSES_ENGINE, {State.ACCUMULATING}, State.PARTLY_REDUCED),
    (Event.BACKWARD_ADDS_NOTHING, {State.ACCUMULATING}, AS_BEFORE),
    (Event.BACKWARD_FAILS, {State.ACCUMULATING}, State.FAILED),
    (Event.ASSIGN, {State.EMPTY}, State.ASSIGNED),
    (Event.REDUCE, {State.DEFERRED, State.PARTLY_REDUCED}, State.REDUCED),
    # The next ones will be assigned too, with no backward pass to tell of it.
    (Event.STEP, {State.ASSIGNED}, State.EMPTY),
    (Event.ZERO_ALL, _BETWEEN_PASSES, State.EMPTY),
]
_NEXT = {(event, state): target for event, states, target in TRANSITIONS for state in states}


class GradientState:
    def __init__(self) -> None:
        self.current = self._previous = State.EMPTY

    def advance(self, event: Event) -> None:
        if (event, self.current) in _NEXT:
            target = _NEXT[event, self.current]
            self.current, self._previous = target or self._previous, self.current
