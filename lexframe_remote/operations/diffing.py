"""Two models on the same prompt: each gives its side, and they are compared on this machine."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Literal

import numpy as np

from ..context import current, warn
from ..edits.base import Edit
from ..errors import InputError
from ..fitting.calibration import WITH_HEADS, Calibration
from ..methods import DIFF_METHOD, Anchors, Order, needs_calibration, resolve_method
from ..models import limits
from ..resolving.others import OtherModel
from ..resolving.prompts import Resolved, resolve
from ..results.base import Info
from ..results.diffs import DIRECTIONS, Diff
from ..support.selection import RANKINGS, Indices, one_of, resolve_layers, size_text
from ..text.positions import Positions
from ..text.prompts import PromptLike, content_of, is_chat, tokenize
from . import runner
from .batching import Item
from .diff_measures import Comparer
from .diff_sides import ReadSide, Side, SideOptions, ToReadSide
from .operation import Checked, Compound
from .reading import top_tokens

# Of one side's readings and states, which are held whole until they are compared.
MOST_NUMBERS_AT_ONCE = 2**26


@dataclass(frozen=True)
class DiffOptions:
    """How another model differs from this one, layer by layer. Gives a ``Diff``.

    The two must have one shape and one vocabulary. Either may be hosted. Both get this frame's
    tokens of the prompt, and the ``edits``. Each reads with its own calibration or lens.

    Args:
        other: The other model's ``LexFrame``.
        method: By default "order0".
        rank_by: What makes a token rise or fall: the change in its "probability", or in its
            "log_probability", which also finds tokens that are unlikely in both.
        recovered: False leaves out the patching, which takes half a forward pass for each layer.
    """

    other: Any
    _: KW_ONLY
    method: str | None = None
    order: Order = None
    layers: Indices | None = None
    positions: Positions = -1
    top_k: int = 5
    rank_by: Literal["probability", "log_probability"] = "probability"
    words_only: bool = False
    recovered: bool = True
    edits: Sequence[Edit] = ()
    carrier: PromptLike | None = None
    anchors: Anchors = None


@dataclass(frozen=True)
class ToDiff(Checked):
    """The prompt under its edits, in our model and in the other."""

    ours: Item
    theirs: Item


@dataclass(frozen=True)
class Share:
    """Some of the positions of the entry with this ``index``."""

    index: int
    entry: ToDiff
    positions: list[int]


class DiffModels(Compound[DiffOptions, PromptLike, ToDiff, Diff]):
    kind = "diff"
    window_numbers: ClassVar = {"local": 10**6, "remote": 10**6}

    def check_options(self, options: DiffOptions) -> None:
        self.other = OtherModel(self.backend, options.other)
        method = resolve_method(options.method, options.order, default=DIFF_METHOD)
        self.layers = resolve_layers(options.layers, self.backend.depth)
        self.comparer = Comparer(
            one_of(options.rank_by, RANKINGS, "ranking"),
            *top_tokens(self.backend.vocabulary, options.words_only, options.top_k),
        )
        how = SideOptions(method, self.layers, options.carrier, options.anchors)
        self.ours = ReadSide(self.supplier, how)
        self.theirs = ReadSide(options.other._supplier, replace(how, lends=bool(options.recovered)))

    def check(self, given: PromptLike) -> ToDiff:
        resolved = self._resolved(given)
        lists, top_k = 2 * len(self.layers) * len(resolved.positions), self.comparer.top_k
        limits.require_few_tokens(lists, top_k, self.backend.memory_budget)
        upload = 2 * len(self.layers) * (max(resolved.positions) + 1) * self.backend.width
        if self.options.recovered and self.backend.is_remote and upload > limits.LARGEST_REQUEST:
            raise InputError(
                f"The other model's states take {size_text(upload)}, which is more than a server "
                "accepts. Give fewer layers, a shorter prompt, or --no-recovered (recovered=False)."
            )
        items = (side.prepared(resolved) for side in (self.ours, self.theirs))
        return ToDiff(resolved, [], lists * top_k, *items)

    def combined(self, entries: list[ToDiff]) -> list[Diff]:
        parts: list[list[dict[str, np.ndarray]]] = [[] for _ in entries]
        infos: dict[int, dict[str, Info]] = {}
        groups = list(self._groups(entries))
        with (
            self.backend.turn(),
            self.other.backend.turn(),
            self.backend.reporter.bar_if_slow("Comparing the models") as report,
        ):
            for done, group in enumerate(groups, start=1):
                for share, (ours, theirs) in zip(group, self._sides(group), strict=True):
                    current().check()
                    parts[share.index].append(self.comparer.compare(ours, theirs))
                    infos[share.index] = {"info": ours.info, "other_info": theirs.info}
                if report is not None:
                    report(done / len(groups))
            names = self._names()
        diffs = [self._diff(each, parts[i], infos[i] | names) for i, each in enumerate(entries)]
        _warn_of_precision(diffs)
        if needs_calibration(self.ours.options.method):
            _warn_of_calibrations(self.supplier.calibration, self.theirs.supplier.calibration)
        return diffs

    def _resolved(self, given: PromptLike) -> Resolved:
        """A base model may have no chat template, and then the other's serves both."""
        options, other, content = self.options, self.other.backend, content_of(given)
        reader = self.backend
        if is_chat(content) and not reader.vocabulary.tokenizer.chat_template:
            reader = other
            self.backend.reporter.say_once(
                f"Both models get the chat as {other.title()} spells it."
            )
        resolved = resolve(given, reader, positions=options.positions, edits=options.edits)
        self.other.require_readable(resolved.ids)
        can_spell = not is_chat(content) or other.vocabulary.tokenizer.chat_template
        if can_spell and tokenize(given, other).ids.tolist() != resolved.ids:
            warn(
                f"{other.title()} would make other tokens of a prompt, by its template or its "
                f"special tokens. Both models get those of {reader.title()}."
            )
        return resolved

    def _groups(self, entries: list[ToDiff]) -> Iterator[list[Share]]:
        """What is run at once. A prompt of many positions is cut into several shares."""
        backend, layers = self.backend, len(set(self.layers))
        room = min(MOST_NUMBERS_AT_ONCE, backend.memory_budget // 24)
        a_row = (layers + 1) * backend.vocabulary.size
        budgets = (each.budget() for each in (backend, self.other.backend))
        most_rows = max(1, min(room // a_row, *(each.head_rows for each in budgets)))
        group: list[Share] = []
        held = rows = 0
        for index, entry in enumerate(entries):
            every = entry.resolved.positions
            for positions in (every[at : at + most_rows] for at in range(0, len(every), most_rows)):
                size = len(positions) * a_row + layers * (max(positions) + 1) * backend.width
                if group and (held + size > room or rows + len(positions) > most_rows):
                    yield group
                    group, held, rows = [], 0, 0
                group.append(Share(index, entry, positions))
                held, rows = held + size, rows + len(positions)
        yield group

    def _sides(self, group: list[Share]) -> Iterator[tuple[Side, Side]]:
        """The other model runs first, since ours goes on from its states."""

        def to_read(share: Share, item: Item, lent: Side | None = None) -> ToReadSide:
            at_share = replace(item, positions=share.positions)
            return ToReadSide(share.entry.resolved, [], 0, at_share, lent)

        theirs = runner.run(self.theirs, [to_read(each, each.entry.theirs) for each in group])
        lent = [side if self.options.recovered else None for side in theirs]
        own = [to_read(each, each.entry.ours, side) for each, side in zip(group, lent, strict=True)]
        return zip(runner.run(self.ours, own), theirs, strict=True)

    def _names(self) -> dict[str, tuple[str, str]]:
        """Two checkpoints, or a copy that was trained in memory, have one name."""
        backends = (self.backend, self.other.backend)
        ours, theirs = (each.identity().key() for each in backends)
        titles = [each.title() for each in backends]
        if titles[0] == titles[1]:
            marks = [each.options.revision or "main" for each in backends]
            if marks[0] == marks[1]:
                marks = ["hosted" if each.is_remote else "local" for each in backends]
            if marks[0] == marks[1]:
                marks = [f"fingerprint {each[:6]}" for each in (ours, theirs)]
            titles = [f"{title} ({mark})" for title, mark in zip(titles, marks, strict=True)]
        return {"models": (titles[0], titles[1]), "fingerprints": (ours, theirs)}

    def _diff(
        self, entry: ToDiff, parts: list[dict[str, np.ndarray]], about: dict[str, Any]
    ) -> Diff:
        arrays = {name: np.concatenate([each[name] for each in parts], 1) for name in parts[0]}
        output_kl, noise = arrays.pop("output_kl")[0], float(arrays.pop("noise").mean())
        tokens = {name: self.backend.vocabulary.texts(arrays[f"{name}_ids"]) for name in DIRECTIONS}
        fields: dict[str, Any] = {"patched_kl": None} | arrays | tokens | about
        return Diff(
            prompt=entry.resolved.prompt,
            layers=np.array(self.layers),
            positions=np.array(entry.resolved.positions),
            position_names=tuple(entry.resolved.position_names()),
            rank_by=self.comparer.rank_by,
            words_only=self.comparer.is_listed is not None,
            output_kl=output_kl,
            noise=noise,
            **fields,
        )


def _warn_of_calibrations(*both: Calibration | None) -> None:
    """One model differs from itself, if it is read with two calibrations."""
    known = [each for each in both if each]
    ranks = [f"{each.rank}{'+heads' if each.variant == WITH_HEADS else ''}" for each in known]
    if len(set(ranks)) > 1:
        warn(
            f"The calibrations have the ranks {' and '.join(ranks)}, which makes the readings "
            "differ by itself. Give both models one --rank (rank=): that of a hosted one."
        )
    elif len({(each.text, each.variant) for each in known}) > 1:
        warn(
            "The calibrations were not made alike, from one text, which makes the readings differ "
            "by itself. Calibrate both models on the same."
        )


def _warn_of_precision(diffs: list[Diff]) -> None:
    ours, theirs = diffs[0].info.dtype, diffs[0].other_info.dtype
    if ours != theirs:
        warn(
            f"One model runs in {ours} and the other in {theirs}, so the rounding of weights and "
            "states is part of this diff. Give both the same dtype."
        )
    if 2 * sum(each.is_within_noise for each in diffs) > len(diffs):
        warn(
            "The two models' outputs differ no more than rounding makes them, so the share "
            "recovered and the tokens may mean nothing. Run both in float32."
        )
