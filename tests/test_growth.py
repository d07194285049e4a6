"""Work and memory that must not grow faster than the problem. They are counted, not timed."""

import itertools
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from pretend_sandbox import make_opaque, pretend_server, sandboxed
from tiny_models import WIDTH, random_ids, random_sequences, tiny_model, tiny_tokenizer
from torch.utils._python_dispatch import TorchDispatchMode

import lexframe_remote as lfr
from lexframe_remote.server.script import script_of


class Numbers(TorchDispatchMode):
    """Counts the numbers that torch's operations make."""

    count = largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if torch.is_tensor(result) and not func.is_view:
            self.count += result.numel()
            self.largest = max(self.largest, result.nbytes)
        return result


def numbers_made(work):
    with Numbers() as made:
        work()
    return made.count


def long_frame(route):
    model = tiny_model("olmo2", max_position_embeddings=8192, num_hidden_layers=2)
    frame = lfr.LexFrame(model, tokenizer=tiny_tokenizer(), route=route, progress=False)
    frame.calibrate(random_sequences(), cache=False)
    frame.ledger("ab")
    return frame


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_mean_is_made_once(folder, is_remote):
    def work(count):
        prompts = [random_ids(30, seed) for seed in range(count)]
        edits = [lfr.Ablate(2, "mlp", mean=prompts)]
        return numbers_made(
            lambda: list(frame.stream("read", prompts, method="logit", edits=edits))
        )

    frame = lfr.LexFrame(folder, remote=is_remote, progress=False)
    with pretend_server(lfr.LexFrame(folder).model), pytest.MonkeyPatch.context() as patched:
        patched.setitem(lfr.operations.windows.WINDOW_PROMPTS, "remote", 30)
        assert work(240) < 4.4 * work(60)


def test_a_large_set_beside_many_tokens_costs_the_sum_of_the_parts(frame):
    def work(track):
        return numbers_made(
            lambda: frame.read(random_ids(30), method="logit", positions="all", track=track)
        )

    large, many = [lfr.AnyOf(range(2, 260))], list(range(60))
    assert work(large + many) < 1.1 * (work(large) + work(many))


@pytest.mark.parametrize("route, most", [("auto", 3), ("general", 10)])
def test_ablating_many_sources_costs_about_an_attention(route, most):
    frame, ids = long_frame(route), random_ids(400)

    def work(*edits):
        return numbers_made(lambda: frame.read(ids, method="logit", edits=edits))

    assert work(lfr.Ablate(1, "attention", sources=slice(0, 200), position="all")) < most * work()


def test_the_general_routes_ledger_grows_with_the_square():
    frame = long_frame("general")
    short, long = (numbers_made(lambda n=n: frame.ledger(random_ids(n))) for n in (1024, 2048))
    assert long < 4.1 * short


def test_the_general_routes_attention_costs_about_a_pass():
    frame, ids = long_frame("general"), random_ids(100)
    one_pass = numbers_made(lambda: frame.states([ids]))
    assert numbers_made(lambda: frame.attention(ids, layers=1)) < 3 * one_pass


@pytest.mark.parametrize("position", [-1, "all"])
def test_a_mask_of_a_long_prompt_keeps_to_the_budget(position):
    model = tiny_model("olmo2", max_position_embeddings=8192, num_hidden_layers=2)
    model.set_attn_implementation("sdpa")
    options = {"tokenizer": tiny_tokenizer(), "memory_budget": "10MB", "progress": False}
    ids, edits = random_ids(2000), [lfr.Mask(1, 5, position=position)]
    with Numbers() as made:
        lfr.LexFrame(model, **options).states([ids], edits=edits)
    assert made.largest < 2 * 10**6
    with pytest.raises(lfr.InputError, match="16 MB, which passes the memory budget"):
        lfr.LexFrame(model, route="general", **options).states([ids], edits=edits)


def test_one_long_prompt_does_not_pad_every_other_in_a_summary(frame):
    short, long = (
        frame.attention(random_ids(5), layers=1),
        frame.attention(random_ids(150), layers=1),
    )
    tracemalloc.start()
    lfr.summarise([short] * 300 + [long], resamples=100)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 * 10**6 < 300 * long.weights.nbytes


@pytest.mark.parametrize(
    "call, limit",
    [
        (lambda f: f.sweep("a", dict.fromkeys(range(10**6), ())), "limit is 200,000"),
        (
            lambda f: f.generate_many(["a"] * 1000, samples=10_000, temperature=1),
            "limit is 1,000,000",
        ),
        (lambda f: f.read("a", edits=[lfr.Ablate(1, "mlp", neuron=range(10**9))]), "from 0 to 47"),
        (lambda f: f.read("a", track=[5] * 100_000), "limit is 10,000"),
        (lambda f: lfr.AnyOf(range(10**9)), "limit is 1,000,000"),
        (lambda f: lfr.Ablate(itertools.count()), "limit is 1,000,000"),
    ],
)
def test_what_could_never_end_is_refused(frame, call, limit):
    with pytest.raises(lfr.InputError, match=limit):
        call(frame)


def calls_made(work):
    """Of Python's functions, and steps of its generators."""
    counter = itertools.count()
    sys.setprofile(lambda *_: next(counter))
    try:
        work()
    finally:
        sys.setprofile(None)
    return next(counter)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: lfr.Add(1, np.full(WIDTH, n)),
        lambda n: lfr.Ablate(1, "mlp", neuron=n % 48),
        lambda n: lfr.Patch(1, [5, 6], part="mlp", neuron=n % 48),
    ],
)
def test_many_edits_of_one_layer_are_checked_in_linear_time(frame, make):
    def work(count):
        edits = list(map(make, range(count)))
        return calls_made(lambda: frame.stream("read", ["ab"], method="logit", edits=edits))

    assert work(400) < 4.5 * work(100)


def test_a_script_of_many_calls_is_written_in_linear_time():
    def work(count):
        calls = [
            {"name": "r", "operation": "read", "arguments": {"prompt": f"p{n}"}}
            for n in range(count)
        ]
        return calls_made(lambda: script_of({}, {"calls": calls, "layer": 0, "position": 0}))

    assert work(200) < 4.5 * work(50)


@pytest.mark.parametrize("route", ["auto", "general"])
def test_a_server_that_keeps_graphs_keeps_no_more_than_the_budget(route):
    model = make_opaque(tiny_model("llama", num_hidden_layers=12)).requires_grad_(False)
    frame = lfr.LexFrame(model, tokenizer=tiny_tokenizer(), route=route, memory_budget=300_000)
    with sandboxed("carries") as traffic:
        steered = frame.steer(random_ids(7), layer=2, order="inf")
    assert steered.info.derivatives == "autograd"
    assert 0 < traffic.kept_by_model < 300_000 and traffic.kept_by_sandbox < 300_000
