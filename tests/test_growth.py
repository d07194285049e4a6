"""Work and memory that must not grow faster than the problem. They are counted, not timed."""

import pytest
import torch
from pretend_sandbox import pretend_server
from tiny_models import random_ids, random_sequences, tiny_model, tiny_tokenizer
from torch.utils._python_dispatch import TorchDispatchMode

import lexframe_remote as lfr


class Numbers(TorchDispatchMode):
    """Counts the numbers that torch's operations make."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.count += result.numel() if torch.is_tensor(result) and not func.is_view else 0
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
        patched.setitem(lfr.operations.streams.WINDOW_PROMPTS, "remote", 30)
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
