"""The forkserver's first import. Collecting garbage would slow the others, and free little."""

import gc
import os
import sys

# Tools that import every module of a package must keep their collector.
if any("multiprocessing.forkserver import main" in argument for argument in sys.orig_argv):
    gc.disable()
    os.register_at_fork(before=gc.freeze, after_in_child=gc.enable)
