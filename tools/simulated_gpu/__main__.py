"""Runs Python on simulated GPUs, and fails if the race checker reports anything.

python tools/simulated_gpu SCRIPT [ARGUMENT...]
python tools/simulated_gpu -m pytest [ARGUMENT...]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path[0] = str(HERE.parent)

from simulated_gpu import build, races  # noqa: E402


def main(arguments):
    if not arguments:
        sys.exit(__doc__)
    try:
        build.library()
    except build.BuildError as error:
        sys.exit(str(error))
    paths = [HERE / "site", HERE.parent, os.environ.get("PYTHONPATH")]
    with tempfile.TemporaryDirectory(prefix="races-") as folder:
        log = Path(folder, "races")
        variables = os.environ | {
            "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
            "PYTEST_PLUGINS": "simulated_gpu.pytest_plugin",
            "ANYSHARD_TEST_DEVICE": "cuda",
            races.LOG_VARIABLE: str(log),
        }
        code = subprocess.run([sys.executable, *arguments], env=variables, check=False).returncode
        sys.exit(races.summary(log) or code)


main(sys.argv[1:])
