"""Imports run one way, and the engine holds only what can travel to a server."""

import ast
import graphlib
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

import lexframe_remote as lfr
from lexframe_remote.engine import nnsight_internals, torch_internals

PACKAGE = Path(lfr.__file__).parent
ENGINE = sorted((PACKAGE / "engine").rglob("*.py"))
# Each may import only from those before it.
STAGES = """version errors context engine support methods directions text edits datasets
dictionaries results views models backends resolving fitting operations frame studies server"""
ENGINE_STAGES = """types nnsight_internals torch_internals finite delivery compare rows calls
budget cpu products head maps regression writer edits activations protocols network weights writes
passes targets metrics watched routes transport checks derivatives steering circuits programs
driver"""


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((name.name, 0) for name in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module, node.level


@pytest.mark.parametrize("path", ENGINE, ids=lambda path: path.name)
def test_the_engine_can_travel(path):
    depth = len(path.relative_to(PACKAGE / "engine").parts)
    for name, level in imports(path):
        assert (
            level <= depth
            if level
            else name in ("__future__", "collections.abc", "contextlib", "typing", "math", "torch")
        )
    for node in ast.walk(ast.parse(path.read_text())):
        assert not getattr(node, "decorator_list", None)
        assert not (isinstance(node, ast.Name) and node.id == "super")


def test_the_library_knows_nothing_of_the_command_and_opens_traces_in_one_place():
    files = list(PACKAGE.rglob("*.py"))
    assert not {(name or "").partition(".")[0] for path in files for name, _ in imports(path)} & {
        "typer",
        "lexframe_remote_cli",
    }
    assert [path.name for path in files if ".trace(" in path.read_text()] == ["trace.py"]


def modules_used_by(path):
    """Within the package, as paths. What is imported for type checking alone counts too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for place in (source, *(source / each.name for each in node.names)):
                if place.with_suffix(".py").is_file():
                    yield place.with_suffix(".py")


@pytest.mark.parametrize(
    "folder, stages",
    [(PACKAGE, STAGES), (PACKAGE / "engine", ENGINE_STAGES)],
    ids=["all", "engine"],
)
def test_imports_run_one_way(folder, stages):
    def stage(path):
        return stages.split().index(path.relative_to(folder).parts[0].removesuffix(".py"))

    uses = {
        path: set(modules_used_by(path)) for path in folder.rglob("*.py") if path.stem != "__init__"
    }
    assert not [(path, used) for path in uses for used in uses[path] if stage(used) > stage(path)]
    graphlib.TopologicalSorter(uses).prepare()


def test_a_class_name_means_one_thing():
    files = [*PACKAGE.rglob("*.py"), *(PACKAGE.parent / "cli").rglob("*.py")]
    nodes = (node for path in files for node in ast.walk(ast.parse(path.read_text())))
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_edits_and_stored_results_need_no_torch():
    stored = Path(__file__).parent / "stored" / "v4" / "edited.result"
    code = f"import sys, lexframe_remote as l; l.Mask(1, 0); l.load({str(stored)!r})"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)


def test_the_private_parts_of_torch_and_nnsight_are_where_we_look(frame):
    assert (
        nnsight_internals.is_wrapped(frame.model)
        and nnsight_internals.stored_edits(frame.model) == 0
    )
    module = torch.nn.Linear(2, 3)
    assert torch_internals.uncompiled(torch.compile(module)) is module
    with module.register_forward_pre_hook(print):
        assert torch_internals.is_hooked(module)
    with torch.nn.modules.module.register_module_forward_hook(print):
        assert any(torch_internals.global_hook_tables())
    assert torch_internals.has_onednn() == torch.backends.cpu.get_cpu_capability().startswith("AVX")
    private = re.compile(r"\._module\b|\._edits|_forward_hooks|_orig_mod|ops\.mkldnn")
    found = {path.name for path in PACKAGE.rglob("*.py") if private.search(path.read_text())}
    assert found == {"nnsight_internals.py", "torch_internals.py"}


def test_every_public_name_exists():
    assert all(getattr(lfr, name) for name in lfr.__all__)


def test_no_copy_outlives_its_source():
    """On MPS, a non-blocking copy from a tensor that is then freed gives garbage."""
    assert not [path.name for path in PACKAGE.rglob("*.py") if "non_blocking" in path.read_text()]
