"""Continuations under edits."""

from __future__ import annotations

import secrets
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, TypeVar

import numpy as np

from ..backends.base import Task, task
from ..context import warn
from ..edits.base import Edit, describe_edit
from ..edits.extent import Extent
from ..engine.programs.generation import generate
from ..errors import InputError
from ..models.routes import route_of
from ..resolving.edits import CompiledEdits, compile_edits, sent_edits
from ..resolving.prompts import resolve
from ..results.interventions import Generation, Generations
from ..support.selection import finite_number, is_integer, listed, whole_number
from ..text.prompts import PromptLike
from .batching import by_length
from .operation import Checked, Operation
from .plan import Facts, Outcome, Plan

if TYPE_CHECKING:
    from ..engine.programs.generation import Continued, Sampling

MOST_SAMPLES, MOST_REPLIES, MOST_STOPS = 10_000, 1_000_000, 100
# A stream gives its replies after this many, so that a stop loses few.
REPLIES_AT_ONCE = {"local": 64, "remote": 512}
# What transformers would apply from a model's own settings, each with the value that does nothing.
UNAPPLIED_SETTINGS = {
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "num_beams": 1,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "forced_eos_token_id": [],
}


@dataclass(frozen=True, kw_only=True)
class GenerateOptions:
    """Continue the prompt. Gives a ``Generation``.

    An edit at a negative position stays at that token of the prompt. A ``repetition_penalty`` and
    the like in the model's ``generation_config`` are not applied, with a warning.

    Args:
        max_new_tokens: A reply ends sooner at the model's end of a text, or of a chat's turn.
        temperature: 0 writes the top token each time.
        seed: Of the random draws.
        top_p: Draw from the fewest tokens that hold this much of the probability.
        top_k: Draw from this many of the likeliest tokens. It acts before ``top_p``.
        stop: The reply ends before the first of these texts.
    """

    edits: Sequence[Edit] = ()
    max_new_tokens: int = 20
    temperature: float = 0.0
    seed: int | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop: str | Sequence[str] | None = ()

    def replies_each(self) -> int:
        return 1


@dataclass(frozen=True, kw_only=True)
class SampleOptions(GenerateOptions):
    """The list is flat: each prompt's replies in turn.

    The same call gives the same replies. Each records a ``seed`` of its own, with which
    ``generate`` makes the same random draws. Alone the model rounds differently than in a batch, so
    a close draw may then fall otherwise, above all in half precision.

    Args:
        samples: How many replies each prompt gets.
    """

    samples: int = 1

    def replies_each(self) -> int:
        return whole_number(self.samples, "samples", 1, MOST_SAMPLES)


Chosen = TypeVar("Chosen", bound=GenerateOptions)


@dataclass(frozen=True)
class ToContinue(Checked):
    """Prompt number ``index``, and the numbers of the ``samples`` to draw."""

    edits: CompiledEdits
    index: int
    samples: range


class Generates(Operation[Chosen, PromptLike, ToContinue, "Continued", Generation]):
    kind, title = "generate", "Generating"
    window_numbers: ClassVar = {"local": 20_000, "remote": 20_000}

    @staticmethod
    def gathered(results: list[Generation]) -> Generations:
        return Generations(results)

    def check_options(self, options: Chosen) -> None:
        self.count = whole_number(options.max_new_tokens, "max_new_tokens")
        self.sampling, self.samples = (
            sampling_of(options, self.backend.vocabulary.size),
            options.replies_each(),
        )
        self.stop, self.results_each = _stop_texts(options.stop), self.samples
        self.seed = options.seed
        if options.seed is not None:
            self.seed = whole_number(options.seed, "seed", 0, 2**63 - 1)
        elif self.sampling["temperature"] > 0:
            self.seed = secrets.randbits(32)  # recorded, so that the sample can be drawn again
        is_drawn = self.samples > 1 or options.top_p is not None or options.top_k is not None
        if is_drawn and self.sampling["temperature"] == 0:
            warn(
                "At a temperature of 0 each token is the top one. To draw samples, give a "
                "temperature."
            )

    def check(self, given: PromptLike) -> ToContinue:
        return self.check_nth(given, 0)

    def check_nth(self, given: PromptLike, index: int) -> ToContinue:
        backend = self.backend
        resolved = resolve(given, backend, edits=self.options.edits)
        if resolved.generation is not None and resolved.generation.edits:
            raise InputError(
                "This generation carries edits, whose positions count in its first prompt. "
                "Generate from that prompt again, with more new tokens."
            )
        reach = len(resolved.prompt) + self.count
        if reach > backend.max_length:
            raise InputError(
                f"The prompt's {len(resolved.prompt)} tokens and {self.count} new ones pass the "
                f"model's length of {backend.max_length}. Ask for fewer."
            )
        extent = Extent(resolved.prompt, reach, reach - 1, backend, self.sources)
        edits = compile_edits(resolved.edits, extent)
        if self.count > 1 and any(map(_is_at_last_token, resolved.edits)):
            backend.reporter.say_once(
                "An edit at position -1 acts at the prompt's last token alone. To act at every new "
                'token too, give position="generated".'
            )
        return ToContinue(
            resolved, [], self.count * self.samples, edits, index, range(self.samples)
        )

    def in_turns(self, entries: list[ToContinue]) -> Iterator[list[ToContinue]]:
        place = "remote" if self.backend.is_remote else "local"
        most = self.backend.growth() * REPLIES_AT_ONCE[place]
        singles = [replace(each, samples=range(n, n + 1)) for each in entries for n in each.samples]
        return (singles[first : first + most] for first in range(0, len(singles), most))

    def plan(self, entries: list[ToContinue]) -> Plan[Continued]:
        """Padding on the left needs a model that is known to take positions."""
        require_few_replies(sum(len(entry.samples) for entry in entries))
        self._tell_of_settings()
        replies = [(entry, sample) for entry in entries for sample in entry.samples]
        lengths = [len(entry.resolved.prompt) for entry, _ in replies]
        pads = route_of(self.backend.architecture).is_known
        kinds = [
            -1 - index if entry.edits.functions else 0 if pads else lengths[index]
            for index, (entry, _) in enumerate(replies)
        ]
        costs = [length + self.count for length in lengths]
        most = self.backend.budget().replies()
        batches = [
            batch[first : first + most]
            for batch in by_length([[]] * len(replies), costs, self.backend, kinds)
            for first in range(0, len(batch), most)
        ]
        stops = [[token] for token in self.backend.stop_ids()] + self._spelt_stops
        tasks = [self._task([replies[index] for index in batch], stops) for batch in batches]
        facts = {"batches": batches, "prompts": [self._facts(*reply) for reply in replies]}
        needs = {need for entry in entries for need in entry.edits.needs()}
        return Plan(tasks, facts, needs=sorted(needs))

    @staticmethod
    def assemble(outcome: Outcome[Continued]) -> list[Generation]:
        return [
            _generation(outcome, reply["fields"], answer["replies"][row])
            for reply, answer, row in outcome.by_prompt()
        ]

    @cached_property
    def _spelt_stops(self) -> list[list[int]]:
        """The usual spellings, which save work. Any other is cut off afterwards."""
        if not self.stop:
            return []
        vocabulary = self.backend.vocabulary
        texts = enumerate(map(vocabulary.text, range(vocabulary.size)))
        within = [
            [token]
            for token, text in texts
            if _first_stop(text, self.stop) is not None and "\\" not in text
        ]
        return within + [vocabulary.continuation(text) for text in self.stop]

    def _tell_of_settings(self) -> None:
        config = self.backend.generation_config()
        values = {name: getattr(config, name, None) for name in UNAPPLIED_SETTINGS}
        if own := [f"{k}={v}" for k, v in values.items() if v not in (None, UNAPPLIED_SETTINGS[k])]:
            warn(
                f"The model's generation_config has {', '.join(own)[:200]}, which is not applied "
                "here, so transformers' generate may write otherwise. To compare, turn it off."
            )

    def _seed_of(self, index: int, sample: int) -> int | None:
        if self.seed is None or index == sample == 0:
            return self.seed
        return int(np.random.SeedSequence([self.seed, index, sample]).generate_state(1)[0])

    def _task(self, batch: list[tuple[ToContinue, int]], stops: list[list[int]]) -> Task[Continued]:
        return task(
            generate,
            sequences=[entry.resolved.ids for entry, _ in batch],
            edits=sent_edits(entry.edits for entry, _ in batch),
            max_new_tokens=self.count,
            sampling=self.sampling,
            seeds=[self._seed_of(entry.index, sample) or 0 for entry, sample in batch],
            stops=stops,
        ).sized(
            tokens := len(batch) * (len(batch[-1][0].resolved.prompt) + self.count),
            work=tokens * self.count,
        )

    def _facts(self, entry: ToContinue, sample: int) -> Facts:
        fields = {
            "prompt": entry.resolved.prompt,
            "edits": tuple(entry.resolved.edits),
            "seed": self._seed_of(entry.index, sample),
            "sample": sample,
            "stop": self.stop,
        }
        return {"fields": fields | dict(self.sampling)}


class Generate(Generates[GenerateOptions]):
    pass


class Sample(Generates[SampleOptions]):
    pass


def sampling_of(options: GenerateOptions, vocabulary: int) -> Sampling:
    top_p = None if options.top_p is None else finite_number(options.top_p, "top_p")
    if top_p is not None and not 0 < top_p <= 1:
        raise InputError(f"top_p is {top_p:g}. Give a share above 0, and 1 at most.")
    top_k = None if options.top_k is None else min(whole_number(options.top_k, "top_k"), vocabulary)
    temperature = finite_number(options.temperature, "temperature", 0)
    return {"temperature": temperature, "top_p": top_p, "top_k": top_k}


def require_few_replies(count: int) -> None:
    if count > MOST_REPLIES:
        raise InputError(
            f"That is {count:,} replies, and the limit is {MOST_REPLIES:,}. Give fewer prompts or "
            "samples."
        )


def _stop_texts(stop: object) -> tuple[str, ...]:
    given = (
        []
        if stop is None
        else stop
        if isinstance(stop, Iterable) and not isinstance(stop, str)
        else [stop]
    )
    texts = listed(given, "stop texts", MOST_STOPS)
    for text in (each for each in texts if not (isinstance(each, str) and each)):
        raise InputError(f"A stop is text, not {text!r}. Give at least one character.")
    return tuple(map(str, texts))


def _first_stop(text: str, stops: Sequence[str]) -> int | None:
    return min((text.index(stop) for stop in stops if stop in text), default=None)


def _generation(outcome: Outcome[Continued], fields: Facts, ids: list[int]) -> Generation:
    """At a stop text, it keeps the tokens that begin before that."""
    vocabulary = outcome.vocabulary
    text = vocabulary.decode(ids)
    if (end := _first_stop(text, fields.get("stop", ()))) is not None:
        text = text[:end]
        ids = ids[
            : bisect_left(
                range(len(ids)), True, key=lambda n: vocabulary.decode(ids[:n]).startswith(text)
            )
        ]
    return Generation(
        info=outcome.info({"edits": map(describe_edit, fields["edits"])}),
        text=text,
        ids=np.array(ids, dtype=np.int64),
        tokens=vocabulary.texts(ids),
        **fields,
    )


def _is_at_last_token(edit: Edit) -> bool:
    position = getattr(edit, "position", None)
    return is_integer(position) and position == -1
