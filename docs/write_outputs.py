"""Run the manual's Python on the real models, and put in what it prints and draws: `make outputs`.

A block of output follows its code, after the line ``<!-- output -->``. To cut a long one, write
``<!-- output: lines 3:20 -->``, as a slice. Only pages that have such a block are run.
"""

from __future__ import annotations

import contextlib
import io
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

DOCS = Path(__file__).resolve().parent
BLOCK = re.compile(
    r"(?<!-->\n)(?P<start>```python\n(?P<code>(?:(?!```).*\n)*)```\n)"
    r"(?:(?P<mark>\n<!-- output(?:: lines (?P<first>-?\d*):(?P<stop>-?\d*))? -->\n)"
    r"```text\n(?:(?!```).*\n)*```\n)?"
)


def with_outputs(text: str) -> str:
    names: dict[str, Any] = {}

    def run(block: re.Match[str]) -> str:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(block["code"], names)
        if not block["mark"]:
            return block[0]
        cut = slice(*(int(each) if each else None for each in block.group("first", "stop")))
        lines = printed.getvalue().rstrip().splitlines()[cut]
        shown = "".join(f"{line.rstrip()}\n" for line in lines)
        return f"{block['start']}{block['mark']}```text\n{shown}```\n"

    return BLOCK.sub(run, text)


def refresh(page: Path) -> None:
    text = page.read_text(encoding="utf-8")
    if "\n<!-- output" not in text:
        return
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("examples").symlink_to(DOCS.parent / "examples")
        page.write_text(with_outputs(text), encoding="utf-8")
        for figure in Path().glob("*.png"):
            if f"]({figure.name})" in text:
                shutil.copy(figure, DOCS)


if __name__ == "__main__":
    for each in sys.argv[1:] or sorted(DOCS.glob("*.md")):
        refresh(Path(each).resolve())
