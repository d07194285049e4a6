"""The front of the library. Each method hands its arguments to one operation."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Concatenate, ParamSpec

from .backends.base import Options, Subject
from .backends.hosted import RemoteSubject
from .backends.local import LocalSubject
from .backends.server import Server
from .errors import InputError
from .fitting.calibration import Calibration
from .fitting.lens import Lens
from .fitting.lens_fit import fit_lens
from .fitting.supply import Fitted
from .models import budget
from .models.aliases import DEFAULT_MODEL
from .models.loading import dtype_name
from .models.structure import Structure
from .operations import directions, generation, reading, runner
from .operations.batching import prepare
from .operations.jobs import Job
from .operations.plan import Plan, Result
from .operations.table import MANY
from .operations.vectors import plan_vector_reading
from .results.interventions import Attribution, Generation, Patching, Steering
from .results.ledger import Ledger
from .results.readings import Comparison, Reading
from .results.score import Score
from .results.vectors import Directions, States, VectorReading
from .support.files import PathLike
from .support.methods import DEFAULT_METHODS, LENS_METHODS, resolve_method
from .support.progress import Reporter
from .support.selection import ROUTES, SOLVERS, Indices, one_of, resolve_size, whole_number
from .text.answers import Answer
from .text.corpus import sequences_of
from .text.edits import Contrast, Edit, Positions, listed_edits
from .text.places import At, find
from .text.prompts import Tokenized
from .text.resolving import listed_prompts, resolve
from .text.token_sets import AnyOf, Word
from .text.tokens import Token

Order = int | str | None
Anchors = int | Sequence[int] | str | None
Tracked = Token | Answer | Word | AnyOf
Arguments = ParamSpec("Arguments")

# The methods that can be submitted as jobs, each as the function that makes its plan.
PLANNERS: dict[str, Callable[..., Plan[Any]]] = {}


def _planned(
    planner: Callable[Concatenate[LexFrame, Arguments], Plan[Result]],
) -> Callable[Concatenate[LexFrame, Arguments], Result]:
    """A method that makes a plan becomes one that runs it, and returns its result."""

    @functools.wraps(planner)
    def run(self: LexFrame, /, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        with self._subject.turn():
            return runner.run(planner(self, *arguments, **options), self._fitted)

    PLANNERS[planner.__name__] = planner
    run.__annotations__["return"] = run.__annotations__["return"].removeprefix("Plan[")[:-1]
    return run


class LexFrame:
    """One model, on this machine or on an NDIF server.

    A prompt is a string, token ids, chat messages, a ``Prompt`` or a ``Generation``. A token is
    an id or a string. Layer 0 is the embedding; negative layers and positions count from the
    end. ``order=n`` is short for ``method="ordern"``, and the default is order 1.

    Args:
        model: An alias, a Hub id, a folder, or a loaded transformers or nnsight model.
        tokenizer: Needed with a loaded transformers model. It is copied.
        remote: True for ``NDIF_HOST``, or a server's address.
        device: A torch device, or "auto" to spread the model over all GPUs.
        calibration: A ``Calibration`` or its file, in place of the default one.
        rank: Of calibrations that this frame makes: "auto", "full" or a number.
        lenses: Jacobian and tuned lenses, or their files.
        memory_budget: What a call may use beside the model, in bytes or as "2GB".
        upload_budget: What the default remote calibration may weigh.
        timeout: The longest wait for one remote job, in seconds.
        force: Load a model that seems too large for this machine.
        progress: Show notices and progress on standard error.
        route: "general" lets any model run its own layers; "opened" is quicker, for known types.
        structure: Where the layers, mixers and head are, if they are not found by their names.
    """

    def __init__(
        self,
        model: Any = DEFAULT_MODEL,
        *,
        tokenizer: Any = None,
        remote: bool | str = False,
        revision: str | None = None,
        dtype: Any = None,
        device: Any = None,
        calibration: Calibration | PathLike | None = None,
        rank: int | str = "auto",
        lenses: Iterable[Lens | PathLike] = (),
        memory_budget: int | str | None = None,
        upload_budget: int | str = budget.DEFAULT_UPLOAD,
        timeout: float | None = None,
        force: bool = False,
        progress: bool = True,
        route: str = "auto",
        structure: Structure | None = None,
    ) -> None:
        if isinstance(calibration, str | os.PathLike):
            calibration = Calibration.load(calibration)
        if structure is not None and not isinstance(structure, Structure):
            raise InputError(f"The structure is {structure!r}. Give an lfr.Structure.")
        memory = None if memory_budget is None else resolve_size(memory_budget, "The memory budget")
        options = Options(
            tokenizer,
            revision,
            dtype_name(dtype),
            device,
            memory,
            force,
            one_of(route, ROUTES, "route"),
            structure,
        )
        self._subject: Subject
        if remote:
            server = Server(remote if isinstance(remote, str) else None, timeout)
            self._subject = RemoteSubject(model, server, options, Reporter(progress))
        else:
            self._subject = LocalSubject(model, options, Reporter(progress))
        self.tokenizer = self._subject.vocabulary.tokenizer
        self._fitted = Fitted(self._subject, rank, resolve_size(upload_budget, "The upload budget"))
        if calibration is not None:
            self.use_calibration(calibration)
            if rank != "auto" and calibration.rank != self._fitted.form.rank:
                raise InputError(
                    f"The calibration has rank {calibration.rank}, not {rank}. Leave the rank out."
                )
        for lens in [lenses] if isinstance(lenses, Lens | str | os.PathLike) else lenses:
            self.use_lens(lens)

    def __repr__(self) -> str:
        place = "on a server" if self._subject.is_remote else "on this machine"
        return f"<LexFrame of {self._subject.info('').model} {place}: {self.depth} layers>"

    @property
    def model(self) -> Any:
        """The nnsight model. A remote one has no weights."""
        return self._subject.model

    @property
    def depth(self) -> int:
        """The number of layers, L."""
        return self._subject.depth

    @property
    def width(self) -> int:
        """The size of a state, d."""
        return self._subject.width

    @property
    def calibration(self) -> Calibration:
        """The one in use. If there is none yet, it is made from the bundled text."""
        return self._fitted.current_calibration()

    @property
    def fingerprint(self) -> str:
        """Of the model's configuration, and of its weights or the revision that names them."""
        return self._subject.identity().key()

    def sequences(
        self, texts: Any = None, *, most: int | None = None, length: int | None = None
    ) -> list[list[int]]:
        """Token ids, cut as ``calibrate`` cuts its text: into 128 tokens unless told otherwise."""
        return sequences_of(texts, self._subject, most=most, length=length)

    def tokenize(self, prompt: Any) -> Tokenized:
        """The ``ids`` and ``tokens`` that the model would see."""
        return self._subject.tokenize(prompt)

    def find(self, prompt: Any, text: str, *, occurrence: int | None = None) -> list[int]:
        """The positions of the tokens that spell ``text``: everywhere, or at one occurrence."""
        return find(self.tokenize(prompt), text, occurrence, self._subject.vocabulary)

    def calibrate(
        self,
        texts: Any = None,
        *,
        rank: int | str = "auto",
        sequences: int | None = None,
        cache: bool = True,
    ) -> Calibration:
        """Fit typical attention for this frame alone, on the first ``sequences`` or on all.

        ``texts`` is a list of strings, one long string, a ``Path``, ids [sequence, token] that
        are used as given, or None for the bundled text.
        """
        return self._fitted.calibrate(texts, rank, sequences, cache)

    def use_calibration(self, calibration: Calibration | PathLike) -> None:
        loaded = (
            calibration if isinstance(calibration, Calibration) else Calibration.load(calibration)
        )
        self._fitted.use_calibration(loaded)

    def with_calibration(self, calibration: Calibration | PathLike | None = None) -> LexFrame:
        """A second frame on the same model, whose calibration can differ from this one's."""
        twin = copy.copy(self)
        twin._fitted = self._fitted.twin()
        if calibration is not None:
            twin.use_calibration(calibration)
        return twin

    def lens(self, kind: str) -> Lens:
        """The "jacobian" or "tuned" lens in use, or else the one fitted for this model."""
        return self._fitted.lens(one_of(kind, LENS_METHODS, "lens"))

    def fit_lens(
        self,
        kind: str,
        texts: Any = None,
        *,
        sequences: int | None = None,
        length: int | None = None,
        layers: Indices | None = None,
        steps: int | None = None,
        seed: int = 0,
    ) -> Lens:
        """Fit the "jacobian" or the "tuned" lens and use it. An interrupted fit resumes."""
        with self._subject.turn():
            lens = fit_lens(self._subject, kind, texts, sequences, length, layers, steps, seed)
        self.use_lens(lens)
        return lens

    def use_lens(self, lens: Lens | PathLike) -> None:
        """Ours, or a file of the jacobian-lens or tuned-lens package."""
        self._fitted.use_lens(lens if isinstance(lens, Lens) else Lens.load(lens))

    @_planned
    def read(
        self,
        prompt: Any,
        *,
        order: Order = None,
        method: str | None = None,
        layers: Indices | None = None,
        positions: Positions = -1,
        top_k: int = 5,
        track: Sequence[Tracked] = (),
        edits: Sequence[Edit] = (),
        words_only: bool = False,
        carrier: Any = None,
        anchors: Anchors = None,
    ) -> Plan[Reading]:
        """What each layer holds, by one method.

        ``words_only`` leaves punctuation and bytes out of the top tokens. ``carrier`` is your own
        text for the methods "carrier" and "broadcast". ``anchors`` is how many layers, or which,
        carry the prefix of "quick".
        """
        return MANY["read"](
            self._fitted,
            order=order,
            method=method,
            layers=layers,
            positions=positions,
            top_k=top_k,
            track=track,
            edits=edits,
            words_only=words_only,
            carrier=carrier,
            anchors=anchors,
        ).plan_one(prompt)

    @_planned
    def compare(
        self,
        prompt: Any,
        *,
        methods: Sequence[str] = DEFAULT_METHODS,
        layers: Indices | None = None,
        positions: Positions = -1,
        top_k: int = 5,
        track: Sequence[Tracked] = (),
        edits: Sequence[Edit] = (),
        words_only: bool = False,
        carrier: Any = None,
        anchors: Anchors = None,
    ) -> Plan[Comparison]:
        """``{method: Reading}``, from one run."""
        return MANY["compare"](
            self._fitted,
            methods=methods,
            layers=layers,
            positions=positions,
            top_k=top_k,
            track=track,
            edits=edits,
            words_only=words_only,
            carrier=carrier,
            anchors=anchors,
        ).plan_one(prompt)

    @_planned
    def read_many(self, prompts: Iterable[Any], **options: Any) -> Plan[list[Reading]]:
        """``read`` for each prompt, in batches, with the same options."""
        return MANY["read"](self._fitted, **options).plan_all(prompts)

    @_planned
    def compare_many(self, prompts: Iterable[Any], **options: Any) -> Plan[list[Comparison]]:
        """``compare`` for each prompt, in batches, with the same options."""
        return MANY["compare"](self._fitted, **options).plan_all(prompts)

    def stream(
        self,
        operation: str,
        prompts: Iterable[Any],
        /,
        *,
        start: int = 0,
        skip_bad: bool = False,
        **options: Any,
    ) -> Iterator[Any]:
        """Each prompt's "read", "compare", "attribute", "patch", "ledger" or "score", in turn.

        Memory stays constant. A list is checked whole before the model runs. ``skip_bad`` warns of
        a bad prompt and leaves it out. ``start`` leaves out that many results, to resume a run.
        """
        many = MANY[one_of(operation, MANY, "operation")](self._fitted, **options)
        plans = many.plans(prompts, whole_number(start, "start", 0), skip_bad)
        return (each for plan, done in plans for each in runner.run(plan, self._fitted)[done:])

    def iter_compare(self, prompts: Iterable[Any], **options: Any) -> Iterator[Comparison]:
        """``stream("compare", prompts)``."""
        return self.stream("compare", prompts, **options)

    @_planned
    def score(
        self,
        prompt: Any,
        answer: Tracked | Sequence[Tracked] | None = None,
        *,
        order: Order = None,
        method: str | None = None,
        layers: Indices | None = None,
        edits: Sequence[Edit] = (),
        carrier: Any = None,
        anchors: Anchors = None,
    ) -> Plan[Score]:
        """The log-probability of a whole answer, by default the prompt's target, at each layer."""
        return MANY["score"](
            self._fitted,
            answer=answer,
            order=order,
            method=method,
            layers=layers,
            edits=edits,
            carrier=carrier,
            anchors=anchors,
        ).plan_one(prompt)

    @_planned
    def score_many(self, prompts: Iterable[Any], **options: Any) -> Plan[list[Score]]:
        """``score`` for each prompt, in batches, with the same options."""
        return MANY["score"](self._fitted, **options).plan_all(prompts)

    @_planned
    def states(
        self,
        prompts: Iterable[Any],
        *,
        layers: Indices | None = None,
        position: int | At = -1,
        edits: Sequence[Edit] = (),
    ) -> Plan[States]:
        """The residual stream, [prompt, layer, d]. The last layer's is before the final norm."""
        taken: dict[str, Any] = {"positions": position, "edits": listed_edits(edits)}
        items = [
            prepare(resolve(each, self._subject, **taken), self._subject)
            for each in listed_prompts(prompts)
        ]
        if not items or any(len(item.positions) != 1 for item in items):
            raise InputError("states takes one position in each of one or more prompts.")
        return reading.plan_states(self._subject, items, layers)

    @_planned
    def states_by_position(
        self, prompt: Any, *, layers: Indices | None = None, edits: Sequence[Edit] = ()
    ) -> Plan[States]:
        """The residual stream at every position of one prompt, [position, layer, d]."""
        item = prepare(resolve(prompt, self._subject, positions="all", edits=edits), self._subject)
        return reading.plan_states(self._subject, [item], layers)

    @_planned
    def attribute(
        self,
        prompt: Any,
        *,
        target: Tracked | Contrast | None = None,
        order: Order = None,
        method: str | None = None,
        position: int | At = -1,
        linear: bool = False,
        heads: bool = False,
        source: Any = None,
        source_position: int | At | None = None,
        anchors: Anchors = None,
    ) -> Plan[Attribution]:
        """The effect of every write on a target, against zero or against ``source``'s write.

        An order gives the total effect, after later layers have responded; ``method="direct"``
        gives what the write itself says to the output.
        """
        return MANY["attribute"](
            self._fitted,
            target=target,
            order=order,
            method=method,
            position=position,
            linear=linear,
            heads=heads,
            source=source,
            source_position=source_position,
            anchors=anchors,
        ).plan_one(prompt)

    @_planned
    def attribute_many(self, prompts: Iterable[Any], **options: Any) -> Plan[list[Attribution]]:
        """``attribute`` for each prompt, in batches. A ``Prompt`` has its own target and source."""
        return MANY["attribute"](self._fitted, **options).plan_all(prompts)

    @_planned
    def patch(
        self,
        prompt: Any,
        *,
        source: Any = None,
        target: Tracked | Contrast | None = None,
        part: str = "state",
        layers: Indices | None = None,
        positions: Positions = "all",
        source_positions: Positions | None = None,
        heads: bool = False,
    ) -> Plan[Patching]:
        """Put the source's state or write in each place in turn, and finish the model."""
        return MANY["patch"](
            self._fitted,
            source=source,
            target=target,
            part=part,
            layers=layers,
            positions=positions,
            source_positions=source_positions,
            heads=heads,
        ).plan_one(prompt)

    @_planned
    def patch_many(self, prompts: Iterable[Any], **options: Any) -> Plan[list[Patching]]:
        """``patch`` for each prompt, in batches. A ``Prompt`` has its own target and source."""
        return MANY["patch"](self._fitted, **options).plan_all(prompts)

    @_planned
    def ledger(
        self,
        prompt: Any,
        *,
        target: Tracked | Contrast | None = None,
        position: int | At = -1,
        heads: bool = False,
    ) -> Plan[Ledger]:
        """Which layers raised a target's order-0 log-probability, and from which positions."""
        return MANY["ledger"](self._fitted, target=target, position=position, heads=heads).plan_one(
            prompt
        )

    @_planned
    def ledger_many(self, prompts: Iterable[Any], **options: Any) -> Plan[list[Ledger]]:
        """``ledger`` for each prompt, in batches. A ``Prompt`` has its own target."""
        return MANY["ledger"](self._fitted, **options).plan_all(prompts)

    @_planned
    def readout(
        self,
        prompt: Any,
        tokens: Sequence[Token],
        *,
        layers: Indices | None = None,
        order: Order = None,
        method: str | None = None,
        position: int | At = -1,
        anchors: Anchors = None,
    ) -> Plan[Directions]:
        """The gradient of each token's coefficient with respect to the state."""
        chosen = resolve_method(method, order)
        return directions.plan_directions(
            self._fitted, prompt, tokens, chosen, layers, position, None, anchors
        )

    @_planned
    def basis(
        self,
        prompt: Any,
        tokens: Sequence[Token],
        *,
        layers: Indices | None = None,
        order: Order = None,
        method: str | None = None,
        position: int | At = -1,
        solver: str = "exact",
        anchors: Anchors = None,
    ) -> Plan[Directions]:
        """The move that raises a token's coefficient by one, and the others' least."""
        chosen, solver = resolve_method(method, order), one_of(solver, SOLVERS, "solver")
        return directions.plan_directions(
            self._fitted, prompt, tokens, chosen, layers, position, solver, anchors
        )

    @_planned
    def read_vectors(
        self,
        vectors: Any,
        *,
        layer: int | None = None,
        prompt: Any = None,
        position: int | At = -1,
        mode: str = "add",
        scale: float = 0.1,
        order: Order = None,
        method: str | None = None,
        top_k: int = 5,
        words_only: bool = False,
        carrier: Any = None,
        anchors: Anchors = None,
    ) -> Plan[VectorReading]:
        """Add each vector to a state at ``scale`` times |x|, or "replace" the state with it.

        What ``load_vectors`` gives knows its own layer. The default prompt is a neutral one.
        """
        chosen = resolve_method(method, order)
        return plan_vector_reading(
            self._fitted,
            vectors,
            layer,
            prompt,
            position,
            mode,
            scale,
            chosen,
            top_k,
            words_only,
            carrier=carrier,
            anchors=anchors,
        )

    @_planned
    def steer(
        self,
        prompt: Any,
        *,
        layer: int,
        toward: Tracked | None = None,
        direction: str = "basis",
        order: Order = None,
        method: str | None = None,
        position: int | At = -1,
        solver: str = "exact",
        top_k: int = 5,
        anchors: Anchors = None,
    ) -> Plan[Steering]:
        """Find the smallest move that makes a token, by default the runner-up, the top one."""
        chosen = resolve_method(method, order)
        return directions.plan_steering(
            self._fitted, prompt, toward, layer, direction, chosen, position, solver, top_k, anchors
        )

    @_planned
    def generate(
        self,
        prompt: Any,
        *,
        edits: Sequence[Edit] = (),
        max_new_tokens: int = 20,
        temperature: float = 0.0,
        seed: int | None = None,
    ) -> Plan[Generation]:
        """Continue the prompt. An edit at a negative position stays at that token of the prompt."""
        return generation.plan_generation(
            self._subject, prompt, edits, max_new_tokens, temperature, seed
        )

    def submit(self, operation: str, /, *arguments: Any, **options: Any) -> Job:
        """Send a call such as ``submit("read", prompt, order=0)`` to the server without waiting."""
        planner = PLANNERS[one_of(operation, PLANNERS, "operation")]
        return runner.submit(planner(self, *arguments, **options), self._fitted)
