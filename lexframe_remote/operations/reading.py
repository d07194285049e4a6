"""Readings and states of many prompts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..backends.base import Subject
from ..engine.programs.reading import read
from ..engine.programs.vectors import read_states
from ..fitting.supply import Fitted
from ..models.budget import require_few_tokens
from ..results.readings import Comparison, Reading
from ..results.vectors import States, states_with_info
from ..support.methods import method_named
from ..support.selection import resolve_layers, whole_number
from ..text.answers import Answer
from ..text.resolving import Resolved, Spelt, naming_origin, resolve
from .batching import Item, batch_task, batches_of, needs_of, prepare, row_owners, rows_by_item
from .plan import Outcome, Plan, as_asked
from .spelling import doubts_about

# A window is read before the next is begun. A remote one is a request, with its own upload.
WINDOW_PROMPTS = {"local": 64, "remote": 512}
WINDOW_TOKENS = {"local": 1024, "remote": 16_384}
WINDOW_TOP_TOKENS = 10**7
LONG_WORK_PASSES = 100


@dataclass(frozen=True)
class Entry:
    resolved: Resolved
    item: Item
    tracked: list[Spelt]


class Reader:
    """Holds one call's options, checked once, for any number of prompts."""

    def __init__(
        self,
        fitted: Fitted,
        methods: list[str],
        layers: Any = None,
        positions: Any = -1,
        top_k: int = 5,
        track: Any = (),
        edits: Any = (),
    ) -> None:
        self.fitted, self.subject, self.methods = fitted, fitted.subject, methods
        self.layers = resolve_layers(layers, self.subject.depth)
        self.top_k = whole_number(top_k, "top_k", 1, self.subject.vocabulary.size)
        self.positions, self.track, self.edits = (
            list(each) if isinstance(each, Iterator) else each for each in (positions, track, edits)
        )

    def entry(self, prompt: Any) -> Entry:
        taken: dict[str, Any] = {
            "positions": self.positions,
            "track": self.track,
            "edits": self.edits,
        }
        resolved = resolve(prompt, self.subject, **taken)
        with naming_origin(prompt):
            states = len(self.methods) * len(self.layers) * len(resolved.positions)
            require_few_tokens(states, self.top_k, self.subject.memory_budget)
            tracked = {spelt.name: spelt for spelt in map(resolved.spell, resolved.track)}
            return Entry(resolved, prepare(resolved, self.subject), list(tracked.values()))

    def entries(self, prompts: Iterable[Any], tells: bool = True) -> Iterator[Entry]:
        """With ``tells``, one notice at the end says how many answers got a space."""
        answers = spaced = 0
        for index, prompt in enumerate(prompts):
            with naming_origin(prompt, f"Prompt {index + 1}"):
                entry = self.entry(prompt)
            answers += sum(isinstance(token, Answer) for token in entry.resolved.track)
            spaced += sum(spelt.got_space for spelt in entry.tracked)
            yield entry
        if spaced and tells:
            self.subject.reporter.say_once(
                f"{spaced} of {answers} answers got a space in front, as in running text. "
                "--answers as-typed adds none."
            )

    def windows(self, entries: Iterable[Entry]) -> Iterator[list[Entry]]:
        place = "remote" if self.subject.is_remote else "local"
        window: list[Entry] = []
        tokens = kept = 0
        for entry in entries:
            window.append(entry)
            tokens += len(entry.item.prompt)
            kept += len(self.methods) * len(self.layers) * len(entry.item.positions) * self.top_k
            is_full = len(window) >= WINDOW_PROMPTS[place] or tokens >= WINDOW_TOKENS[place]
            if is_full or kept >= WINDOW_TOP_TOKENS:
                yield window
                window, tokens, kept = [], 0, 0
        if window:
            yield window

    def plan(self, kind: str, entries: list[Entry]) -> Plan[Any]:
        items = [entry.item for entry in entries]
        layers = sorted(set(self.layers))
        columns = 1 + max((len(entry.tracked) for entry in entries), default=0)
        batches = batches_of(items, self.subject)
        tasks = []
        for batch in batches:
            watched = [_watched(entries[p.item], slot, columns) for p in batch for slot in p.slots]
            options = {"layers": layers, "methods": self.methods, "top_k": self.top_k}
            tasks.append(batch_task(read, batch, items, **options, watched=watched))
        context = {
            "layers": self.layers,
            "defined": {
                method: self.fitted.defined_layers(method, self.layers) for method in self.methods
            },
            "owners": row_owners(batches),
            "prompts": [
                {
                    "prompt": entry.item.prompt,
                    "positions": entry.item.positions,
                    "edits": entry.item.edits.descriptions,
                    "tracked": [(spelt.name, spelt.id) for spelt in entry.tracked],
                    "first_of": [spelt.first_of for spelt in entry.tracked],
                }
                for entry in entries
            ],
        }
        doubts = doubts_about(
            (entry.resolved, max(entry.item.positions), entry.resolved.track) for entry in entries
        )
        self._tell_of_long_work(items)
        return Plan(kind, tasks, context, self.methods, layers, needs_of(items), doubts)

    def _tell_of_long_work(self, items: list[Item]) -> None:
        """A recurrent mixer runs a whole sequence for each position that it is asked at."""
        shapes = self.subject.architecture["layers"]
        runs = sum(
            shape["mixer_chunk"] > 1 for start in set(self.layers) for shape in shapes[start:]
        )
        orders = [method_named(name).order or 0 for name in self.methods]
        streams_below = max(max(orders) - 1, 0)
        passes = 0
        for item in items if any(orders) else ():
            passes += runs * (len(item.positions) + streams_below * len(item.prompt))
        if (passes := passes // self.subject.depth // max(1, len(items))) > LONG_WORK_PASSES:
            self.subject.reporter.say_once(
                "This model's recurrent mixers run the whole prompt for each position: about "
                f"{passes:,} forward passes a prompt. Fewer positions or layers are quicker."
            )


def assemble_readings(outcome: Outcome) -> list[Reading]:
    return [comparison.first for comparison in assemble_comparisons(outcome)]


def assemble_comparisons(outcome: Outcome) -> list[Comparison]:
    context = outcome.context
    order = as_asked(context["layers"])
    joined: dict[str, dict[str, np.ndarray]] = {}
    for method, defined in context["defined"].items():
        joined[method] = {}
        for name in outcome.results[0][method]:
            array = torch.cat([result[method][name] for result in outcome.results], dim=1)
            array = (array.long().numpy() if name == "ids" else outcome.numbers(array))[order]
            array[~np.array(defined)] = -1 if name == "ids" else np.nan
            joined[method][name] = array
    output = {
        name: torch.cat([result["output"][name] for result in outcome.results]).numpy()
        for name in ("ids", "probs")
    }
    return [
        Comparison(
            {
                method: _reading(outcome, method, each, arrays, output, rows)
                for method, arrays in joined.items()
            }
        )
        for each, rows in zip(context["prompts"], rows_by_item(context["owners"]), strict=True)
    ]


def plan_states(subject: Subject, items: list[Item], layers: Any) -> Plan[States]:
    chosen = resolve_layers(layers, subject.depth)
    batches = batches_of(items, subject)
    tasks = [batch_task(read_states, batch, items, layers=chosen) for batch in batches]
    described = tuple(
        dict.fromkeys(description for item in items for description in item.edits.descriptions)
    )
    return Plan(
        "states", tasks, {"owners": row_owners(batches), "edits": described}, needs=needs_of(items)
    )


def assemble_states(outcome: Outcome) -> States:
    states = torch.cat([result["states"] for result in outcome.results], dim=1).transpose(0, 1)
    rows = [row for each in rows_by_item(outcome.context["owners"]) for row in each]
    info = outcome.info(edits=outcome.context["edits"])
    return states_with_info(outcome.numbers(states[rows]), info)


def _watched(entry: Entry, slot: int, columns: int) -> list[int]:
    """The token that follows, then the tracked ones. Zeros fill the rest."""
    ids, position = entry.item.prompt.ids, entry.item.positions[slot]
    following = int(ids[position + 1]) if position + 1 < len(ids) else 0
    return [following, *(spelt.id for spelt in entry.tracked), *[0] * columns][:columns]


def _reading(
    outcome: Outcome,
    method: str,
    entry: dict[str, Any],
    arrays: dict[str, np.ndarray],
    output: dict[str, np.ndarray],
    rows: list[int],
) -> Reading:
    texts = outcome.vocabulary.texts
    arrays = {name: array[:, rows] for name, array in arrays.items()}
    tracked_ids = np.array([token for _, token in entry["tracked"]], dtype=np.int64)
    names = [name if isinstance(name, str) else texts(name).item() for name, _ in entry["tracked"]]
    tracked = slice(1, 1 + len(names))
    is_last = np.array(entry["positions"]) == len(entry["prompt"]) - 1
    return Reading(
        info=outcome.info(method, edits=entry["edits"]),
        prompt=entry["prompt"],
        layers=outcome.context["layers"],
        positions=entry["positions"],
        ids=arrays["ids"],
        tokens=texts(arrays["ids"]),
        probs=arrays["probs"],
        kl=arrays["kl"],
        entropy=arrays["entropy"],
        next_probability=np.where(is_last, np.nan, arrays["probability"][..., 0]),
        next_rank=np.where(is_last, np.nan, arrays["rank"][..., 0]),
        output_ids=output["ids"][rows].astype(np.int64),
        output_tokens=texts(output["ids"][rows]),
        output_probs=output["probs"][rows],
        tracked_ids=tracked_ids,
        tracked_tokens=texts(tracked_ids),
        tracked_names=np.array(names, dtype=object),
        tracked_probability=arrays["probability"][..., tracked],
        tracked_rank=arrays["rank"][..., tracked],
        tracked_coefficient=arrays["coefficient"][..., tracked],
        tracked_first_of=tuple(entry.get("first_of", ())),
    )
