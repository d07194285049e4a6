"""The commands and code of the README and the docs.

A comment on the line before a block marks it: <!-- long --> is only parsed, and <!-- remote -->
runs against the test server.
"""

import random
import re
import shlex
from pathlib import Path

import typer
from tiny_models import save_tiny, tiny_tokenizer

from lexframe_remote.models.aliases import ALIASES
from lexframe_remote_cli.main import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:<!-- (long|remote) -->\n)?```(sh|python)\n(.*?)```", re.DOTALL)


def stand_in_model(folder, **sizes):
    """As deep as SmolLM2-135M, so that the manual's layers exist. Each target is one token."""
    save_tiny(folder, "llama", num_hidden_layers=30, **sizes)
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([" Alice", " Tom", " Emma", " Paul", " Kate", " James", " Anna", " Peter"])
    tokenizer.add_tokens([" great", " terrible"])
    tokenizer.save_pretrained(folder)
    return str(folder)


def prepare(model, monkeypatch):
    """Every alias is the tiny model, and the manual's files are in the current folder."""
    for alias in ALIASES:
        monkeypatch.setitem(ALIASES, alias, model)
    Path("prompts.csv").write_text("id,prompt,answer\n1,The capital of France is, Paris\n")
    Path("examples").symlink_to(ROOT / "examples")
    Path("corpus.txt").write_text(random.Random(0).randbytes(750).hex())


def run_page(page, lexframe, runs):
    """Runs the blocks whose mark is in ``runs`` and parses the others. Returns how many ran."""
    names, count = {}, 0
    for mark, language, text in BLOCK.findall(page.read_text(encoding="utf-8")):
        count += mark in runs
        if language == "python":
            code = compile(text, str(page), "exec")
            if mark in runs:
                exec(code, names)
            continue
        for line in text.replace("\\\n", " ").splitlines():
            program, *words = shlex.split(line, comments=True) or [""]
            if program == "make":
                assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()
            elif program == "python":
                assert (ROOT / words[0]).is_file()
            elif program == "lexframe" and mark in runs:
                lexframe(shlex.join(words))
            elif program == "lexframe":
                parse(words)
    return count


def parse(words):
    command = typer.main.get_command(app)
    while words and words[0] in getattr(command, "commands", ()):
        command, words = command.commands[words[0]], words[1:]
    command.make_context("lexframe", words)
