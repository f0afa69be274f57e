"""The shape of the source: no cycle, no reach into private parts, a small core, typed calls."""

import ast
import graphlib
import subprocess
import sys
import typing
from collections import defaultdict

import attrs
import grimp
import pytest
import torch

import anyshard
import anyshard.backend
from anyshard._plan.config import WrapSettings
from anyshard._training import gradient_state
from environments import REPOSITORY

CORE = REPOSITORY / "core/src/anyshard"
PACKAGES = [CORE, *sorted(REPOSITORY.glob("plugins/*/src/*"))]


def lines(paths):
    return sum(len(path.read_text().splitlines()) for path in paths)


def test_no_files_form_a_cycle():
    """Imports inside functions count, and so do those for annotations."""
    graph = grimp.build_graph(*(package.name for package in PACKAGES), cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("anyshard._training.plan") < order.index("anyshard.hookspecs")


def private_names(tree):
    """The underscore names that a file defines, and those that it reads from another object."""
    defined, read = set(), set()
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                defined.add(name)
            case ast.Name(id=name, ctx=ast.Store()) | ast.keyword(arg=str(name)):
                defined.add(name)
            case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name, ctx=context):
                defined.update([name] if isinstance(context, ast.Store) else [])
            case ast.Attribute(value=ast.Name(id="torch"), attr=name):
                pass
            case ast.Attribute(attr=name):
                read.add(name)
            case ast.ImportFrom(module=str(module), names=names) if module.startswith("anyshard"):
                read.update(alias.name for alias in names)
    return ({n for n in names if n[0] == "_" and n[:2] != "__"} for names in (defined, read))


# Names of torch's that some class of ours has too.
NOT_OURS = {
    ("collective_check.py", "_timeout"),
    ("_collectives.py", "_world"),
    *(("internals.py", name) for name in ("_handle", "_local_tensor", "_shapes", "_tensors")),
    *(("own_loading.py", name) for name in ("_load_from_state_dict", "_metadata", "_version")),
    ("quantized.py", "_apply"),
    *((file, "_version") for file in ("step_sync.py", "lending.py", "double_backward.py")),
}


def test_no_private_name_is_read_outside_its_package():
    homes, readers = defaultdict(set), []
    for path in (path for package in PACKAGES for path in package.rglob("*.py")):
        package = path if path.parent == CORE else path.parent
        package = package.parent if package.name == "conformance" else package
        defined, read = private_names(ast.parse(path.read_text()))
        for name in defined:
            if name not in vars(torch.nn.Module()):
                homes[name].add(package)
        readers += [(path, package, name) for name in read]
    outsiders = [
        f"{path.relative_to(REPOSITORY)}: {name}"
        for path, package, name in readers
        if homes[name] and package not in homes[name] and (path.name, name) not in NOT_OURS
    ]
    assert not outsiders, "\n".join(outsiders)


def test_the_minimal_core_stays_small():
    files = [CORE / "hookspecs.py", *CORE.glob("_facade/*.py"), *CORE.glob("_plugins/*.py")]
    assert lines(files) <= 1750


PLAIN_USE = """
import sys, torch, anyshard
model = torch.nn.Linear(2, 2)
facade = anyshard.get_facade(model)
facade.backward(model(torch.ones(2)).sum())
assert facade.clip_grad_norm(1.0) > 1
print(*(module.__file__ for name, module in sys.modules.items() if name.startswith("anyshard")), sep="\\n")
"""  # noqa: E501


def test_a_facade_on_a_plain_module_loads_little():
    files = subprocess.check_output([sys.executable, "-c", PLAIN_USE], text=True).splitlines()
    assert not [file for file in files if "/_training/" in file or "/_plan/" in file]
    assert lines(REPOSITORY / file for file in files) <= 2500


def test_no_trainer_s_library_is_loaded_before_its_integration():
    script = (
        "import sys, anyshard, anyshard.integrations\n"
        "[getattr(anyshard, name) for name in anyshard.__all__]\n"
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"transformers", "accelerate", "trl", "lightning", "datasets"}.intersection(loaded)


@pytest.mark.parametrize("module", [anyshard, anyshard.backend])
def test_type_checkers_see_the_names_that_are_loaded_on_first_use(module):
    nodes = ast.walk(ast.parse((REPOSITORY / module.__file__).read_text()))
    declared = [node.asname for node in nodes if isinstance(node, ast.alias) and node.asname]
    assert sorted(declared) == module.__all__
    assert all(hasattr(module, name) for name in declared)


def test_every_setting_has_a_type():
    assert list(typing.get_type_hints(WrapSettings)) == list(attrs.fields_dict(anyshard.WrapConfig))


TYPED = """
import anyshard, torch
from anyshard._plugins.discovery import load_backend
model, hooks = torch.nn.Linear(2, 2), load_backend("ddp")[1]
anyshard.wrap(model, "ddp", precision="bf16", units=[torch.nn.Linear], ignore=[model.bias])
hooks.publish(engine=model, names=["bias"])
anyshard.wrap(model, "ddp", precison="bf16")  # wrong
anyshard.wrap(model, "ddp", cpu_offload="yes")  # wrong
hooks.publish(engine=model)  # wrong
hooks.reshard(engine="model")  # wrong
hooks.no_synch(engine=model)  # wrong
"""


def test_mypy_catches_a_wrong_setting_and_a_wrong_hook_call(tmp_path):
    (script := tmp_path / "script.py").write_text(TYPED)
    command = [sys.executable, "-m", "mypy", script]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, check=False)
    errors = [line.split(":") for line in done.stdout.splitlines() if ": error:" in line]
    wrong = [n for n, line in enumerate(TYPED.split("\n"), start=1) if line.endswith("# wrong")]
    assert [int(error[1]) for error in errors] == wrong, done.stdout


def test_the_docs_show_the_table_of_transitions():
    page = (REPOSITORY / "docs/architecture.md").read_text()
    for event, states, target in gradient_state.TRANSITIONS:
        source = ", ".join(f"`{state.name}`" for state in gradient_state.State if state in states)
        source = source if len(states) < 3 else "any between passes"
        goal = f"`{target.name}`" if target else "the state before the pass"
        assert f"| `{event.name}` | {source} | {goal} |" in page
