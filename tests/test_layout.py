"""Imports run one way, and the engine holds only what can travel to a server."""

import ast
from pathlib import Path

import pytest

import lexframe_remote as lfr

PACKAGE = Path(lfr.__file__).parent
ENGINE = sorted((PACKAGE / "engine").rglob("*.py"))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((own.name, 0) for own in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module, node.level


@pytest.mark.parametrize("path", ENGINE, ids=lambda path: path.name)
def test_the_engine_can_travel(path):
    depth = len(path.relative_to(PACKAGE / "engine").parts)
    for name, level in imports(path):
        assert (
            level <= depth
            if level
            else name in ("__future__", "collections.abc", "typing", "math", "torch")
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


def test_every_public_name_exists():
    assert all(getattr(lfr, name) for name in lfr.__all__)


def test_no_copy_outlives_its_source():
    """On MPS, a non-blocking copy from a tensor that is then freed gives garbage."""
    assert not [path.name for path in PACKAGE.rglob("*.py") if "non_blocking" in path.read_text()]
