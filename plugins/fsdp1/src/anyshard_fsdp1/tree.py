"""Keeps FSDP1's wrappers out of the user's module tree, except while the model runs."""

from __future__ import annotations

from torch import nn

from anyshard.backend import BackwardWatcher, eager, in_backward, weakly

Place = tuple[nn.Module, str, nn.Module]
"""A parent, the name of its child, and the wrapper of that child."""


class WrapperPlaces:
    """Backward needs the wrappers too, since it may run a checkpointed forward again."""

    def __init__(self, root: nn.Module, places: list[Place], watcher: BackwardWatcher) -> None:
        self._swaps = [(parent._modules, name, w.module, w) for parent, name, w in places]
        self._forwards_open = 0
        self._take_out()
        root.register_forward_pre_hook(weakly(self._before_forward), prepend=True)
        root.register_forward_hook(weakly(self._after_forward), always_call=True)
        watcher.on_start.append(weakly(self._put_in))
        watcher.on_end.append(weakly(self._take_out))

    @eager
    def _before_forward(self, *hook_arguments: object) -> None:
        self._forwards_open += 1
        self._put_in()

    @eager
    def _after_forward(self, *hook_arguments: object) -> None:
        self._forwards_open -= 1
        if not in_backward():
            self._take_out()

    def _put_in(self) -> None:
        for children, name, child, wrapper in self._swaps:
            if children.get(name) is child:
                children[name] = wrapper

    def _take_out(self) -> None:
        if self._forwards_open:
            return
        for children, name, child, wrapper in self._swaps:
            if children.get(name) is wrapper:
                children[name] = child  # type: ignore[assignment]
