"""timm's optimizers without the rest of timm, which needs a torchvision built for this torch."""

import importlib
import sys
from pathlib import Path
from types import ModuleType


def _import():
    package, models = ModuleType("timm"), ModuleType("timm.models")
    # The Makefile installs it there, where transformers does not find it.
    package.__path__ = [str(Path(sys.prefix) / "apart" / "timm")]
    models.group_parameters = None
    sys.modules.update({"timm": package, "timm.models": models})
    try:
        return importlib.import_module("timm.optim")
    finally:
        del sys.modules["timm"], sys.modules["timm.models"]


optim = _import()
