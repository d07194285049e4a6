"""Readings and states of many prompts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..backends.base import Subject
from ..engine.anchors import needed
from ..engine.programs.reading import read
from ..engine.programs.vectors import read_states
from ..fitting.settings import resolve_settings
from ..fitting.supply import Fitted
from ..models.budget import require_few_tokens
from ..results.readings import Comparison, Reading
from ..results.vectors import States, states_with_info
from ..support.methods import DEFAULT_METHODS, method_named, resolve_method, resolve_methods
from ..support.selection import resolve_layers, whole_number
from ..text.resolving import resolve
from ..text.tokens import Vocabulary
from .batching import Item, batch_task, batches_of, needs_of, prepare, row_owners, rows_by_item
from .many import Entry, Many, fixed
from .plan import Outcome, Plan, as_asked
from .spelling import Doubt, doubts_about

LONG_WORK_PASSES = 100
LONG_WORK_OPERATIONS = 10**12  # about ten seconds on a laptop


@dataclass(frozen=True)
class ReadEntry(Entry):
    """``watched`` has sets of ids for each position: what follows there, then what is tracked."""

    item: Item
    watched: list[list[list[int]]]


def top_tokens(vocabulary: Vocabulary, words_only: bool, top_k: int) -> tuple[Any, int]:
    """Which tokens may be listed, or None for all, and how many are."""
    if not words_only:
        return None, whole_number(top_k, "top_k", 1, vocabulary.size)
    return torch.tensor(vocabulary.is_word), whole_number(
        top_k, "top_k", 1, int(vocabulary.is_word.sum())
    )


def by_one_method(
    fitted: Fitted, *, order: Any = None, method: str | None = None, **options: Any
) -> Reader:
    return Reader(fitted, methods=[resolve_method(method, order)], kind="read_many", **options)


class Reader(Many[ReadEntry]):
    def __init__(
        self,
        fitted: Fitted,
        *,
        methods: Any = DEFAULT_METHODS,
        kind: str = "compare_many",
        layers: Any = None,
        positions: Any = -1,
        top_k: int = 5,
        track: Any = (),
        edits: Any = (),
        words_only: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__(fitted)
        self.kind, self.methods = kind, resolve_methods(methods)
        self.layers = resolve_layers(layers, self.subject.depth)
        self.settings = resolve_settings(self.subject, self.methods, **settings)
        self.is_listed, self.top_k = top_tokens(self.subject.vocabulary, words_only, top_k)
        self.positions, self.track, self.edits = map(fixed, (positions, track, edits))

    def entry(self, prompt: Any) -> ReadEntry:
        """A prompt's target is tracked, before any other token."""
        resolved = resolve(
            prompt,
            self.subject,
            positions=self.positions,
            track=self.track,
            edits=self.edits,
            target=None,
        )
        states = len(self.methods) * len(self.layers) * len(resolved.positions)
        require_few_tokens(states, self.top_k, self.subject.memory_budget)
        named = {
            spelt.name: spelt for spelt in map(resolved.spell, resolved.target + resolved.track)
        }
        following, sets = [*resolved.ids[1:], 0], [list(spelt.ids) for spelt in named.values()]
        watched = [[[following[position]], *sets] for position in resolved.positions]
        item = prepare(resolved, self.subject)
        return ReadEntry(resolved, list(named.values()), states * self.top_k, item, watched)

    def context_of(self, entry: ReadEntry) -> dict[str, Any]:
        return {
            "prompt": entry.item.prompt,
            "positions": entry.item.positions,
            "edits": entry.item.edits.descriptions,
            "tracked": [(spelt.name, *spelt.ids) for spelt in entry.tokens],
            "first_of": [spelt.first_of for spelt in entry.tokens],
            "has_target": bool(entry.resolved.target),
        }

    def doubts(self, entries: list[ReadEntry]) -> list[Doubt]:
        prompts = (entry.resolved for entry in entries)
        return doubts_about(
            (each, max(each.positions), each.target + each.track) for each in prompts
        )

    def plan(self, kind: str, entries: list[ReadEntry]) -> Plan[Any]:
        items = [entry.item for entry in entries]
        layers = sorted(set(self.layers))
        columns = max((len(entry.watched[0]) for entry in entries), default=0)
        batches = batches_of(items, self.subject)
        tasks = []
        for batch in batches:
            rows = [entries[piece.item].watched[slot] for piece in batch for slot in piece.slots]
            watched = [sets + [[0]] * (columns - len(sets)) for sets in rows]
            options = {"layers": layers, "methods": self.methods, "top_k": self.top_k}
            tasks.append(
                batch_task(read, batch, items, **options, watched=watched, is_listed=self.is_listed)
            )
        context = {
            "layers": self.layers,
            "defined": {
                method: self.fitted.defined_layers(method, self.layers) for method in self.methods
            },
            "owners": row_owners(batches),
            "words_only": self.is_listed is not None,
            "prompts": list(map(self.context_of, entries)),
        }
        self._tell_of_long_work(items)
        return Plan(
            kind,
            tasks,
            context,
            self.methods,
            layers,
            needs_of(items),
            self.doubts(entries),
            settings=self.settings,
        )

    def _tell_of_long_work(self, items: list[Item]) -> None:
        """A recurrent mixer runs a whole sequence for each position that it is asked at."""
        shapes = self.subject.architecture["layers"]
        runs = sum(
            shape["mixer_chunk"] > 1 for start in set(self.layers) for shape in shapes[start:]
        )
        orders = [method_named(name).order or 0 for name in self.methods]
        self._tell_of_quick(items)
        streams_below = max(max(orders) - 1, 0)
        passes = 0
        for item in items if any(orders) else ():
            passes += runs * (len(item.positions) + streams_below * len(item.prompt))
        if (passes := passes // self.subject.depth // max(1, len(items))) > LONG_WORK_PASSES:
            self.subject.reporter.say_once(
                "This model's recurrent mixers run the whole prompt for each position: about "
                f"{passes:,} forward passes a prompt. Fewer positions or layers are quicker."
            )

    def _tell_of_quick(self, items: list[Item]) -> None:
        """Where it would save half of a long wait."""
        if "order1" not in self.methods or "quick" in self.methods:
            return
        depth, anchors = self.subject.depth, resolve_settings(self.subject, ["quick"]).anchors
        exact = sum(depth - layer for layer in set(self.layers))
        saved = exact - sum(depth - layer for layer in needed(anchors, depth, self.layers))
        prefixes = sum(max(item.positions) + 1 for item in items)
        rows = prefixes + sum(len(item.positions) for item in items)
        operations = 2 * self.subject.architecture["parameters"] * exact * rows / depth
        if operations > LONG_WORK_OPERATIONS and 2 * saved * prefixes > exact * rows:
            self.subject.reporter.say_once(
                f"Order 1 takes about {exact * rows / depth / prefixes:.0f} forward passes a "
                'prompt here. The method "quick" comes close to it, in under half of that.'
            )


def assemble_readings(outcome: Outcome) -> list[Reading]:
    return [comparison.first for comparison in assemble_comparisons(outcome)]


def joined_readings(outcome: Outcome) -> dict[str, dict[str, np.ndarray]]:
    """By method and name, [layer, the rows of all batches, ...]."""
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
    return joined


def assemble_comparisons(outcome: Outcome) -> list[Comparison]:
    context, joined = outcome.context, joined_readings(outcome)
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
    sets = tuple(tuple(members) for _, *members in entry["tracked"])
    names = [name if isinstance(name, str) else texts(name).item() for name, *_ in entry["tracked"]]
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
        tracked_ids=np.array([members[0] for members in sets], dtype=np.int64),
        tracked_tokens=np.array(list(map(outcome.vocabulary.name_of, sets)), dtype=object),
        tracked_names=np.array(names, dtype=object),
        tracked_probability=arrays["probability"][..., tracked],
        tracked_rank=arrays["rank"][..., tracked],
        tracked_coefficient=arrays["coefficient"][..., tracked],
        tracked_first_of=tuple(entry.get("first_of", ())),
        tracked_members=sets,
        has_target=entry.get("has_target", False),
        words_only=outcome.context.get("words_only", False),
    )
