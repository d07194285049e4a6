"""The front of the library. Each call's options and help stand with its operation."""

from __future__ import annotations

import copy
import os
import pkgutil
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from .backends.base import Backend, FrameOptions
from .backends.hosted import RemoteBackend
from .backends.local import LocalBackend
from .backends.server import Server
from .backends.unadapted import UnadaptedBackend
from .dictionaries.files import Vectors
from .edits.base import Edit
from .edits.states import VectorsLike
from .errors import InputError
from .fitting.calibration import Calibration
from .fitting.lens import Lens
from .fitting.lens_fit import fit_lens
from .fitting.supply import Supplier
from .methods import LENS_METHODS
from .models import limits
from .models.aliases import DEFAULT_MODEL
from .models.loading import dtype_name
from .models.structure import Structure
from .operations import runner
from .operations.attention import AttentionOptions, ReadAttention
from .operations.attribution import Attribute, AttributeOptions
from .operations.calls import as_arrays, beside_another, calls_of, many, one
from .operations.circuits import find_circuit
from .operations.diffing import DiffModels, DiffOptions
from .operations.directions import Basis, BasisOptions, Readout, ReadoutOptions
from .operations.examples import ExampleOptions, find_examples
from .operations.faithfulness import measure_faithfulness
from .operations.generation import Generate, GenerateOptions, Sample, SampleOptions
from .operations.jobs import Job
from .operations.ledger import LedgerOptions, MakeLedger
from .operations.operation import AnyOperation
from .operations.pairs import PairOptions
from .operations.patching import PatchEach, PatchOptions
from .operations.paths import PatchPaths, PathOptions
from .operations.reader import Reader
from .operations.reading import Compare, CompareOptions, Read, ReadOptions
from .operations.recording import ActivationOptions, LogitOptions, ReadActivations, ReadLogits
from .operations.scoring import ScoreAnswer, ScoreOptions
from .operations.states import (
    ReadStates,
    ReadStatesByPosition,
    StatesByPositionOptions,
    StatesOptions,
)
from .operations.steering import Steer, SteerOptions
from .operations.streams import Prompts
from .operations.sweeping import SweepEdits, SweepOptions
from .operations.vectors import ReadVectors, VectorOptions
from .operations.windows import resolve_shard
from .resolving.corpus import Texts, sequences_of
from .results.edges import Circuit, Faithfulness
from .results.examples import Examples
from .results.readings import Comparison
from .support.files import PathLike
from .support.metrics import MetricLike
from .support.progress import Reporter
from .support.selection import ROUTES, Indices, one_of, resolve_size, whole_number
from .text.positions import find
from .text.prompts import PromptLike, Tokenized
from .text.targets import TargetLike
from .views.live_page import LivePage


class LexFrame:
    """One model, on this machine or on an NDIF server. Threads may share it, and take turns.

    Args:
        model: An alias, a Hub id, a folder, or a loaded transformers or nnsight model.
        tokenizer: Needed with a loaded transformers model. It is copied.
        remote: True for ``NDIF_HOST``, or a server's address.
        revision: A branch, a tag or a commit on the Hub.
        dtype: By default float32 on a CPU where that fits, and otherwise the checkpoint's.
        device: A torch device, or "auto" to spread the model over all GPUs.
        calibration: A ``Calibration`` or its file, in place of the default one.
        rank: Of calibrations that this frame makes: "auto", "full" or a number.
        lenses: Jacobian and tuned lenses, or their files.
        memory_budget: What a call may use beside the model, in bytes or as "2GB". By default 2 GB
            on a CPU, and on a GPU most of what is free there.
        upload_budget: What the default remote calibration may weigh.
        timeout: The longest wait for one remote job, in seconds.
        force: Load a model that seems too large for this machine.
        progress: Show notices and progress on standard error.
        route: "general" lets any model run its own layers; "opened" is quicker, for known types.
        structure: Where the layers, mixers and head are, if they are not found by their names.

    Arguments that its calls share:
        prompt: A string, token ids, chat messages, a ``Prompt`` or a ``Generation``. A last message
            from the assistant is a prefilled answer.
        layers: A number, a list, a range or a slice; by default all. Layer 0 is the embedding,
            layer k is the output of block k - 1, and a negative one counts from the end.
        position: A number or an ``At``. A negative one counts from the prompt's end.
        positions: One, a list, a slice, "all", or "generated", which is the prompt's last token and
            all after it.
        target: A token, as an id or an exact string; an ``Answer``, a ``Word`` or an ``AnyOf``; or
            a ``Contrast`` of two. None is the model's top token.
        metric: What is measured of the output at the last position: "logit_difference",
            "log_probability", "probability_difference", "kl" from the unpatched output, or your own
            function from that position's logits [n, V] to [n]. Left out, a contrast gives its logit
            difference. A token gives its log-probability, or in ``patch`` and ``paths`` its centred
            logit.
        method: How a state gets to the head: "logit", "order0", "order1" and so on, "quick",
            "native", "jacobian", "tuned", "carrier" or "broadcast". The default is "order1".
        order: Short for a method: a number, or "inf" for "native", which is the model itself.
        anchors: For "quick": how many layers, or which, carry the prefix.
        carrier: For "carrier" and "broadcast": your own text to put the state in.
        top_k: How many of the top tokens are kept.
        words_only: Leave punctuation and bytes out of the top tokens.
        edits: A list of edits, such as ``Ablate``, or of functions with nnsight code. They act on
            the prompt, and not on any source.
        through_edits: Carry states through the edited layers. By default ``read``, ``compare`` and
            ``score`` take them from the edited pass and carry them through the unedited layers. All
            other calls carry through the edited ones.
    """

    def __init__(
        self,
        model: Any = DEFAULT_MODEL,
        *,
        tokenizer: PreTrainedTokenizerBase | None = None,
        remote: bool | str = False,
        revision: str | None = None,
        dtype: str | torch.dtype | None = None,
        device: str | int | torch.device | None = None,
        calibration: Calibration | PathLike | None = None,
        rank: int | str = "auto",
        lenses: Iterable[Lens | PathLike] = (),
        memory_budget: int | str | None = None,
        upload_budget: int | str = limits.DEFAULT_UPLOAD,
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
        options = FrameOptions(
            tokenizer,
            revision,
            dtype_name(dtype),
            device,
            memory,
            force,
            one_of(route, ROUTES, "route"),
            structure,
        )
        self._backend: Backend
        if remote:
            server = Server(remote if isinstance(remote, str) else None, timeout)
            self._backend = RemoteBackend(model, server, options, Reporter(progress))
        else:
            self._backend = LocalBackend(model, options, Reporter(progress))
        self.tokenizer = self._backend.vocabulary.tokenizer
        self._supplier = Supplier(
            self._backend, rank, resolve_size(upload_budget, "The upload budget")
        )
        if calibration is not None:
            self.use_calibration(calibration)
            if rank != "auto" and calibration.rank != self._supplier.form.rank:
                raise InputError(
                    f"The calibration has rank {calibration.rank}, not {rank}. Leave the rank out."
                )
        for lens in [lenses] if isinstance(lenses, Lens | str | os.PathLike) else lenses:
            self.use_lens(lens)

    def __repr__(self) -> str:
        place = "on a server" if self._backend.is_remote else "on this machine"
        return f"<LexFrame of {self._backend.info('').model} {place}: {self.depth} layers>"

    @property
    def model(self) -> Any:
        """The nnsight model. A remote one has no weights."""
        return self._backend.model

    @property
    def depth(self) -> int:
        """The number of layers, L."""
        return self._backend.depth

    @property
    def width(self) -> int:
        """The size of a state, d."""
        return self._backend.width

    @property
    def calibration(self) -> Calibration:
        """The calibration in use. If there is none yet, it is made from the bundled text."""
        return self._supplier.current_calibration()

    @property
    def fingerprint(self) -> str:
        """A digest of the model's configuration, and of its weights or their revision."""
        return self._backend.identity().key()

    def sequences(
        self, texts: Texts = None, *, most: int | None = None, length: int | None = None
    ) -> list[list[int]]:
        """Token ids, cut as ``calibrate`` cuts its text: into 128 tokens unless told otherwise."""
        return sequences_of(texts, self._backend, most=most, length=length)

    def tokenize(self, prompt: PromptLike) -> Tokenized:
        """The ``ids`` and ``tokens`` that the model would see."""
        return self._backend.tokenize(prompt)

    def find(self, prompt: PromptLike, text: str, *, occurrence: int | None = None) -> list[int]:
        """The positions of the tokens that spell ``text``: everywhere, or at one occurrence."""
        return find(self.tokenize(prompt), text, occurrence, self._backend.vocabulary)

    def calibrate(
        self,
        texts: Texts = None,
        *,
        rank: int | str = "auto",
        sequences: int | None = None,
        cache: bool = True,
    ) -> Calibration:
        """Fit typical attention for this frame alone, on the first ``sequences`` or on all.

        ``texts`` is a list of strings, one long string, a ``Path``, ids [sequence, token] that
        are used as given, or None for the bundled text.
        """
        return self._supplier.calibrate(texts, rank, sequences, cache)

    def use_calibration(self, calibration: Calibration | PathLike) -> None:
        """Use this calibration from now on. One of another model is refused."""
        loaded = (
            calibration if isinstance(calibration, Calibration) else Calibration.load(calibration)
        )
        self._supplier.use_calibration(loaded)

    def with_calibration(self, calibration: Calibration | PathLike | None = None) -> LexFrame:
        """A second frame on the same model, whose calibration can differ from this one's."""
        twin = copy.copy(self)
        twin._supplier = self._supplier.twin()
        if calibration is not None:
            twin.use_calibration(calibration)
        return twin

    def without_adapter(self) -> LexFrame:
        """A second frame on the same weights, in whose calls the model's PEFT adapters are off.

        It has a calibration and lenses of its own. Its ``model`` is this frame's, adapters and all.
        """
        twin = copy.copy(self)
        twin._backend = UnadaptedBackend(self._backend)
        twin._supplier = self._supplier.for_model(twin._backend)
        return twin

    def lens(self, kind: str) -> Lens:
        """The "jacobian" or "tuned" lens in use, or else the one fitted for this model."""
        return self._supplier.lens(one_of(kind, LENS_METHODS, "lens"))

    def fit_lens(
        self,
        kind: str,
        texts: Texts = None,
        *,
        sequences: int | None = None,
        length: int | None = None,
        layers: Indices | None = None,
        steps: int | None = None,
        seed: int = 0,
    ) -> Lens:
        """Fit the "jacobian" or the "tuned" lens and use it. An interrupted fit resumes."""
        with self._backend.turn():
            lens = self._backend.within_memory(
                lambda: fit_lens(self._backend, kind, texts, sequences, length, layers, steps, seed)
            )
        self.use_lens(lens)
        return lens

    def use_lens(self, lens: Lens | PathLike) -> None:
        """Use this lens from now on: ours, or a file of the jacobian-lens or tuned-lens package."""
        self._supplier.use_lens(lens if isinstance(lens, Lens) else Lens.load(lens))

    read = one(ReadOptions, Read)
    read_many = many(ReadOptions, Read)
    compare = one(CompareOptions, Compare)
    compare_many = many(CompareOptions, Compare)
    score = one(ScoreOptions, ScoreAnswer)
    score_many = many(ScoreOptions, ScoreAnswer)
    attribute = one(AttributeOptions, Attribute)
    attribute_many = many(AttributeOptions, Attribute)
    patch = one(PatchOptions, PatchEach)
    patch_many = many(PatchOptions, PatchEach)
    ledger = one(LedgerOptions, MakeLedger)
    ledger_many = many(LedgerOptions, MakeLedger)
    sweep = one(SweepOptions, SweepEdits)
    sweep_many = many(SweepOptions, SweepEdits)
    paths = one(PathOptions, PatchPaths)
    paths_many = many(PathOptions, PatchPaths)
    attention = one(AttentionOptions, ReadAttention)
    attention_many = many(AttentionOptions, ReadAttention)
    states = one(StatesOptions, ReadStates, first="prompts")
    states_by_position = one(StatesByPositionOptions, ReadStatesByPosition)
    logits = as_arrays(LogitOptions, ReadLogits)
    activations = as_arrays(ActivationOptions, ReadActivations)
    diff = beside_another(DiffOptions, DiffModels)
    diff_many = beside_another(DiffOptions, DiffModels, is_many=True)
    readout = one(ReadoutOptions, Readout)
    basis = one(BasisOptions, Basis)
    read_vectors = one(VectorOptions, ReadVectors, first="vectors")
    steer = one(SteerOptions, Steer)
    generate = one(GenerateOptions, Generate)
    generate_many = many(SampleOptions, Sample)

    def examples(
        self,
        texts: Texts,
        of: str | Sequence[str] | Vectors | VectorsLike,
        *,
        layer: int | None = None,
        top: int = 10,
        lowest: bool = False,
        skip: int = 0,
        context: int = 12,
        length: int | None = None,
        edits: Sequence[Edit] = (),
    ) -> Examples:
        """The places in a corpus where each of some things is most active. Gives ``Examples``.

        Memory does not grow with the corpus, which may be a generator.

        Args:
            texts: Strings, token ids or chats; one long string; a ``Path``; or None for the bundled
                text.
            of: Names as for ``activations``: a neuron is ranked by its activation, and a write or a
                state by its norm. Or vectors [vector, d], or what ``load_vectors`` gives, which are
                ranked by their dot product with the state.
            layer: Whose state that is. Most files of vectors know their own.
            top: How many places are kept for each.
            lowest: Keep the smallest values instead.
            skip: Leave out this many tokens at the start of each text. The first is often extreme.
            context: How many tokens are kept on each side of a place.
            length: A longer text runs in stretches of this many tokens, by default 256, each with
                the last eighth of the one before. The ``edits`` act in each stretch.
        """
        options = ExampleOptions(of, layer, top, lowest, skip, context, length, edits)
        return find_examples(self._supplier, texts, options)

    def circuit(
        self,
        prompts: Iterable[PromptLike],
        *,
        method: str = "integrated",
        steps: int | None = None,
        seed: int = 0,
        metric: MetricLike | None = None,
        edits: Sequence[Edit] = (),
        source: PromptLike | None = None,
        target: TargetLike | None = None,
    ) -> Circuit:
        """Score every edge of the model over a data set. Gives a ``Circuit``.

        A run that is stopped goes on where it was, when the same call is made again.

        Args:
            prompts: Each with its target, and a source of as many tokens.
            method: "gradient" is edge attribution patching. "integrated" averages the gradient over
                runs between the two embeddings. "learned" then reorders the best edges, so that
                small circuits behave as the model does.
            steps: Of "integrated", 5 by default, or of "learned", 300.
            seed: Of "learned".
            source: For the prompts that have none of their own.
        """
        options = PairOptions(source=source, target=target, metric=metric, edits=edits)
        return find_circuit(self._supplier, prompts, options, method, steps, seed)

    def faithfulness(
        self,
        prompts: Iterable[PromptLike],
        circuit: Circuit | Iterable[str],
        *,
        sizes: Iterable[int] | None = None,
        metric: MetricLike | None = None,
        edits: Sequence[Edit] = (),
        source: PromptLike | None = None,
        target: TargetLike | None = None,
    ) -> Faithfulness:
        """Run circuits with every other edge taken from the source. Gives a ``Faithfulness``.

        Args:
            prompts: As for ``circuit``, but others than those that it was found on.
            circuit: A ``Circuit``, whose top edges are tested, or one list of edges.
            sizes: How many of a ``Circuit``'s top edges. By default MIB's ten, from 0.1% to all.
            metric: By default that of the ``Circuit``.
            source: For the prompts that have none of their own.
        """
        options = PairOptions(source=source, target=target, metric=metric, edits=edits)
        return measure_faithfulness(self._supplier, prompts, circuit, options, sizes)

    def serve(
        self,
        port: int = 0,
        *,
        host: str = "127.0.0.1",
        public_url: str | Sequence[str] | None = None,
        framed_by: str | Sequence[str] | None = None,
    ) -> LivePage:
        """Serve this frame's live page from a thread, and in a notebook show it in the cell.

        The page takes turns with your own calls. It also waits while a later cell runs, since
        that may use the model itself. A frame has one page, so any earlier one is stopped.

        Args:
            port: 0 takes a free one.
            host: The address to listen on.
            public_url: The page's address behind a proxy, in which ``{port}`` is filled in. Any
                further ones are other names under which requests arrive.
            framed_by: Other sites that may show the page in a frame. Without a ``public_url``, the
                default is notebooks at localhost and in VS Code.
        """
        # The server is built on the frame, and its libraries are slow to import.
        serve_in_thread = pkgutil.resolve_name("lexframe_remote.server.hosting:serve_in_thread")
        page: LivePage = serve_in_thread(self, port, host, public_url, framed_by)
        return page

    def reader(self, **options: Any) -> Reader:
        """A function that reads prompt after prompt, and runs only what is new since the last.

        It takes the options of ``read``, or with ``methods=`` those of ``compare``.
        """
        return Reader(self._supplier, options)

    def stream(
        self,
        operation: str,
        prompts: Iterable[PromptLike | None],
        /,
        *,
        start: int = 0,
        skip_bad: bool = False,
        shard: tuple[int, int] = (0, 1),
        **options: Any,
    ) -> Iterator[Any]:
        """Each prompt's result in turn: of "logits", "activations", or a call with a ``_many``.

        Memory stays constant. A list is checked whole before the model runs. ``skip_bad`` warns of
        a bad prompt and leaves it out. ``start`` leaves out that many prompts, to resume a run.

        ``shard=(2, 8)`` gives the third of eight consecutive parts of about equal work, for one of
        several processes. In their order they make the whole, and ``start`` counts within one.
        """
        checked = Prompts(self._operation(operation, options), prompts, skip_bad)
        return checked.stream(whole_number(start, "start", 0), resolve_shard(shard))

    def iter_compare(self, prompts: Iterable[PromptLike], **options: Any) -> Iterator[Comparison]:
        """``stream("compare", prompts)``."""
        return self.stream("compare", prompts, **options)

    def submit(self, operation: str, /, *arguments: Any, **options: Any) -> Job:
        """Send a call such as ``submit("read", prompt, order=0)`` to the server without waiting."""
        calls = calls_of(type(self))
        call = calls[one_of(operation, calls, "operation")]
        opened, entries = call.checked(operation, self._supplier, arguments, options)
        return runner.submit(opened, entries, call.is_many)

    def _operation(self, name: str, options: dict[str, Any]) -> AnyOperation:
        calls = calls_of(type(self))
        streamed = {
            each.removesuffix("_many"): each for each, call in calls.items() if call.is_many
        }
        name = streamed[one_of(name, streamed, "operation")]
        return calls[name].opened(name, self._supplier, options)
