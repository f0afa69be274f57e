"""Fresh virtual environments that reuse the installed torch but none of our packages."""

import os
import subprocess
import sysconfig
import textwrap
import venv
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
# Test dependencies that pytest or an engine would import if it found them.
UNNEEDED = ("transformers", "hypothesis", "xdist", "anyio", "wandb", "tensorboard")

# Importing torch and exiting is most of these tests' time, and garbage collection much of that.
LESS_COLLECTION = "import atexit, gc; gc.set_threshold(1_000_000); atexit.register(gc.freeze)"


class Environment:
    def __init__(self, folder, without=()):
        self.folder, self.python = folder, folder / "bin" / "python"
        venv.create(folder, symlinks=True)
        borrowed = folder / "borrowed"
        borrowed.mkdir()
        for path in Path(sysconfig.get_path("purelib")).iterdir():
            if not any(word in path.name for word in ("anyshard", ".pth", *UNNEEDED, *without)):
                (borrowed / path.name).symlink_to(path)
        (site,) = folder.glob("lib/python*/site-packages")
        (site / "borrowed.pth").write_text(f"{borrowed}\n{LESS_COLLECTION}\n")

    def run(self, *arguments, code=0, stderr=True):
        variables = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith(("PYTHON", "PYTEST"))
        }
        done = subprocess.run(
            [self.python, *arguments],
            cwd=self.folder,
            env=variables | {"CUDA_VISIBLE_DEVICES": ""},
            capture_output=True,
            text=True,
            timeout=900,
            check=False,
        )
        assert done.returncode == code, done.stdout[-6000:] + done.stderr[-6000:]
        return done.stdout + (done.stderr if stderr else "")

    def install(self, *what):
        """Dependencies are resolved, and must all be found here."""
        flags = ("--quiet", "--no-index", "--no-build-isolation", "--no-warn-conflicts")
        self.run("-m", "pip", "install", *flags, *what)

    def script(self, text, *arguments):
        (self.folder / "script.py").write_text(textwrap.dedent(text))
        return self.run("script.py", *arguments)


def package(folder, name, source):
    """A plugin that pip can install."""
    module = name.replace("-", "_")
    folder = folder / name
    folder.mkdir()
    (folder / f"{module}.py").write_text(textwrap.dedent(source))
    (folder / "pyproject.toml").write_text(
        f'[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'
        f'[project]\nname = "{name}"\nversion = "1"\n'
        f'[project.entry-points.anyshard]\n{module.removeprefix("anyshard_")} = "{module}"\n'
        f'[tool.hatch.build.targets.wheel]\nonly-include = ["{module}.py"]\n'
    )
    return folder
