"""Imported by the forkserver, so that no rank has to find and load the backends again."""

from contextlib import suppress

import torch.distributed.optim
import torch.distributed.pipelining  # noqa: F401

from anyshard._errors import BackendNotFoundError
from anyshard._plugins.discovery import catalog, load_backend

for name in catalog().claims:
    # A broken backend fails its own cases, on the ranks.
    with suppress(BackendNotFoundError):
        load_backend(name)
