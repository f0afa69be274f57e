"""With this folder on PYTHONPATH, every process that imports torch gets the simulated devices."""

import importlib.machinery
import sys


class AroundTorch:
    """Waits for `import torch`, so that other processes start as fast as ever."""

    def find_spec(self, name, path=None, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "torch" else None
        if spec is not None:
            import_torch = spec.loader.exec_module

            def exec_module(module):
                importlib.import_module("simulated_gpu.build").load()
                import_torch(module)
                importlib.import_module("simulated_gpu.devices").install()

            spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, AroundTorch())
