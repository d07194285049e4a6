"""Write reference.md from the docstrings of the public names: `make reference`."""

from __future__ import annotations

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lexframe_remote as lfr
from lexframe_remote.results.base import Result

PAGE = Path(__file__).with_name("reference.md")
OPENING = """# Python reference

<!-- Written from the docstrings by `make reference`. Change those, not this page. -->

These names, in `lexframe_remote` and `lexframe_remote.studies`, are the public interface; the other
modules are not. `help` shows the same text. A call that ends in `_many` takes a list of prompts and
the options of its single form, and runs them in batches. [Python](python.md) is the place to start.
"""
# Each name, and after a colon those of its methods and properties that are for users.
SECTIONS = {
    "The frame": """LexFrame:read,compare,score,attribute,patch,paths,sweep,circuit,faithfulness,
        attention,ledger,logits,activations,examples,diff,states,states_by_position,readout,basis,
        read_vectors,steer,generate,generate_many,serve,reader,stream,submit,tokenize,find,sequences,
        calibrate,use_calibration,with_calibration,without_adapter,fit_lens,use_lens,lens,model,
        depth,width,calibration,fingerprint
        Structure""",
    "Edits": "Ablate Patch Keep Mask Noise Add Remove Swap",
    "Prompts, positions and targets": "Prompt read_prompts At block Contrast Answer AnyOf Word",
    "Results": """Result:to_pandas,to_json,save load Info
        Reading:probability,rank,coefficient,first_layer,standing_out,save_html Comparison Score
        Attribution Patching Paths Sweep Circuit:top,positions,plot,export Faithfulness:smallest
        Attention Ledger Steering:edits,met,verdict Directions VectorReading Generation Generations
        Examples Diff summarise
        Summary:strongest_heads Shard""",
    "Files, jobs, readers and pages": """Calibration:control,overlaps Lens:load load_vectors Vectors
        Job:status,result Reader:forget LivePage:stop""",
    "Progress and errors": """Context:stop LexFrameError InputError RemoteError Stopped
        LexFrameWarning""",
    "Studies": " ".join(["Study", *(f"studies.{name}" for name in lfr.studies.__all__)]),
}


def page() -> str:
    parts = [OPENING, ", ".join(f"[{title}](#{anchor(title)})" for title in SECTIONS) + "\n"]
    for title, names in SECTIONS.items():
        parts.append(f"## {title}\n")
        for group in re.sub(r",\s+", ",", names).split():
            parts += entries(*group.split(":"))
    return "\n".join(parts)


def anchor(title: str) -> str:
    return re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")


def entries(name: str, members: str = "") -> Iterator[str]:
    package, _, short = name.rpartition(".")
    found = Result if name == "Result" else getattr(lfr.studies if package else lfr, short)
    yield entry("###", name, found)
    for member in filter(None, members.split(",")):
        yield entry("####", f"{name}.{member}", getattr(found, member))


def entry(level: str, name: str, thing: Any) -> str:
    call = ""
    if is_called(thing):
        signature = name.rpartition(".")[2] + arguments(thing)
        call = f"```text\n{textwrap.fill(signature, 90, subsequent_indent='    ')}\n```\n\n"
    return f"{level} {name}\n\n{call}{as_markdown(inspect.getdoc(thing) or '')}\n"


def is_called(thing: Any) -> bool:
    """Users make no results, errors, calibrations or jobs themselves."""
    made_by_us = (
        Result,
        Exception,
        lfr.Info,
        lfr.Calibration,
        lfr.Lens,
        lfr.Job,
        lfr.Reader,
        lfr.LivePage,
    )
    return callable(thing) and not (inspect.isclass(thing) and issubclass(thing, made_by_us))


def arguments(thing: Any) -> str:
    given = inspect.signature(thing).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in given if each.name != "self"]
    return str(inspect.Signature(plain))


def as_markdown(docstring: str) -> str:
    """A section such as "Args:" becomes a list, with a line for each of its names."""
    text = re.sub(r"\n {8}", " ", docstring).replace("``", "`")

    def item(found: re.Match[str]) -> str:
        return "- " + ", ".join(f"`{name}`" for name in found[1].split(", ")) + ":"

    text = re.sub(r"^ {4}([\w, ]+):", item, text, flags=re.MULTILINE)
    return re.sub(r"^Args:$", "Arguments:", text, flags=re.MULTILINE)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
