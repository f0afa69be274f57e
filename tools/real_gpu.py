"""`make test-gpu`: runs what this machine's GPUs allow, and prints a report. Needs no network.

The packages are used straight from the checkout, and whatever is in wheels/ from a temporary
folder, so nothing is installed.
"""

import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import tempfile
import tomllib
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = [ROOT / "core", *sorted((ROOT / "plugins").iterdir())]
NEEDED = ["attrs", "hypothesis", "numpy", "pluggy", "pytest", "safetensors", "xxhash"]
RANKS = 3  # The most that any case asks for.
CASES = [
    "tests/test_gpu.py",
    "tests/test_device_memory.py",
    "--pyargs",
    "anyshard.testing.conformance",
]


def main(pytest_arguments):
    try:
        import torch
    except ImportError:
        sys.exit(f"{sys.executable} has no torch. Name another: make test-gpu PYTHON=/path/python")
    if not torch.cuda.device_count():
        sys.exit(
            f"No GPU: torch {torch.__version__} sees no CUDA device, so nothing was run. "
            "`make test-simulated-gpu` needs none."
        )
    with tempfile.TemporaryDirectory(prefix="anyshard-gpu-") as name:
        folder = Path(name)
        prepare_environment(folder / "site")
        if subprocess.run([sys.executable, __file__, "--survey", folder / "survey"]).returncode:
            sys.exit("Nothing was run.")
        survey = json.loads((folder / "survey").read_text())
        os.environ["ANYSHARD_TEST_MAX_RANKS"] = str(survey["ranks"])
        command = [sys.executable, "-m", "pytest", "-q", f"--junitxml={folder / 'results'}", *CASES]
        command += [f"--backend={backend}" for backend in survey["backends"]]
        os.environ["ANYSHARD_TEST_BACKENDS"] = ",".join(survey["backends"])
        code = subprocess.run([*command, *pytest_arguments], cwd=ROOT).returncode
        print(report(survey, folder / "results", code))
    sys.exit(code)


def prepare_environment(site):
    site.mkdir()
    if wheels := sorted(ROOT.glob("wheels/*.whl")):
        install = ["-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--target", site]
        if subprocess.run([sys.executable, *install, *wheels]).returncode:
            version = ".".join(platform.python_version_tuple()[:2])
            print(f"Going on without wheels/. Make it anew: make gpu-wheels GPU_PYTHON={version}")
    for package in PACKAGES:
        declare(tomllib.loads((package / "pyproject.toml").read_text())["project"], site)
    paths = [*(package / "src" for package in PACKAGES), site, os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    os.environ["ANYSHARD_TEST_DEVICE"] = "cuda"


def declare(project, site):
    """Plugins are found by entry point, and building a package for that would need an index."""
    name, version = project["name"], project["version"]
    folder = site / f"{name.replace('-', '_')}-{version}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    with open(folder / "entry_points.txt", "w") as file:
        for group, entries in project["entry-points"].items():
            print(f"[{group}]", *(f"{k} = {v}" for k, v in entries.items()), sep="\n", file=file)


def all_reduce():
    import torch

    total = torch.ones(1, device="cuda")
    torch.distributed.all_reduce(total)
    return total.item()


def write_survey(path):
    """In a process of its own, which sees the prepared environment."""
    installed = {d.name.lower(): d.version for d in reversed([*importlib.metadata.distributions()])}
    if missing := [name for name in NEEDED if name not in installed]:
        sys.exit(
            f"Missing: {', '.join(missing)}. Install them, or bring `make gpu-wheels`'s folder."
        )
    import torch

    from anyshard._cli.survey import survey
    from anyshard.testing import RankError, run_ranks

    gpus, ranks, backends = torch.cuda.device_count(), RANKS, survey()
    left_out = [f"{name}: {detail}" for name, status, detail in backends if status != "ok"]
    sharing = f"{RANKS} ranks, each on its own GPU"
    if gpus < RANKS:
        sharing = f"{RANKS} ranks that share {gpus} GPU(s), over NCCL's sockets"
        try:
            run_ranks(all_reduce, RANKS, device="cuda", timeout=90)
            left_out.append("NCCL between separate GPUs (NVLink, shared memory)")
        except RankError as error:
            ranks, sharing = gpus, f"at most {gpus} rank(s)"
            cause = str(error).split("\n---")[0].strip().splitlines()[-1]
            left_out.append(f"ranks that share a GPU: {cause[:200]}")
    simulated = ", SIMULATED" if "simulated_gpu.devices" in sys.modules else ""
    describe = "git describe --always --dirty"
    commit = subprocess.run(describe, shell=True, cwd=ROOT, capture_output=True, text=True).stdout
    facts = {
        "anyshard": commit.strip() or installed["anyshard"],
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "torch": f"{torch.__version__}, CUDA {torch.version.cuda}",
        "NCCL": ".".join(map(str, torch.cuda.nccl.version())),
        "DeepSpeed": installed.get("deepspeed", "none"),
        "GPUs": f"{gpus} x {torch.cuda.get_device_name()}{simulated}",
        "Ranks": sharing,
    }
    usable = [name for name, status, _ in backends if status == "ok"]
    found = {"facts": facts, "ranks": ranks, "backends": usable, "left out": left_out}
    Path(path).write_text(json.dumps(found))


def report(survey, results, code):
    cases = list(ElementTree.parse(results).iter("testcase")) if results.exists() else []
    failed = [c for c in cases if c.find("failure") is not None or c.find("error") is not None]
    skipped = Counter(s.get("message") for case in cases for s in case.iter("skipped"))
    passed = len(cases) - len(failed) - skipped.total()
    outcome = f"{passed} passed, {len(failed)} failed, {skipped.total()} left out"
    facts = survey["facts"] | {"Result": f"{outcome}; pytest's exit code is {code}"}
    lines = [f"{name:10} {value}" for name, value in facts.items()]
    reasons = [f"{count} case(s): {reason}" for reason, count in skipped.items()]
    lines += [f"{'Left out':10} {reason}" for reason in (*survey["left out"], *reasons)]
    lines += [f"{'Failed':10} {case.get('name')}" for case in failed[:20]]
    return "\n".join(["", "---- anyshard GPU report ----", *lines])


if __name__ == "__main__":
    if sys.argv[1:2] == ["--survey"]:
        write_survey(sys.argv[2])
    else:
        main(sys.argv[1:])
