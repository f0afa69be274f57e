"""The forkserver's first import. Collecting garbage would slow the others, and free little."""

import gc
import os
import sys

_SERVER = os.getpid()


def _resume() -> None:
    # Ranks inherit this hook, and must not freeze their own objects when they fork.
    if os.getppid() == _SERVER:
        gc.freeze()
        gc.enable()


# Tools that import every module of a package must keep their collector.
if any("multiprocessing.forkserver import main" in argument for argument in sys.orig_argv):
    gc.disable()
    os.register_at_fork(after_in_child=_resume)
