import os

# Before nnsight is imported: its default host is the public service.
if "NDIF_CPU_USER_KEY" not in os.environ:
    os.environ["NDIF_HOST"] = "http://127.0.0.1:9"
    os.environ["NDIF_API_KEY"] = ""
os.environ["HF_HUB_OFFLINE"] = "1"

import functools
import shlex
import shutil

import pytest
import torch
from hypothesis import settings
from jupyter_lab import running_lab
from live_page import browsing, serving
from tiny_models import FAMILIES, random_sequences, save_tiny, tiny_model, tiny_tokenizer
from typer.testing import CliRunner

import lexframe_remote as lfr
from lexframe_remote_cli.main import app

assert os.environ["NDIF_HOST"].startswith("http://127.0.0.1:")
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.register_profile("long", deadline=None, database=None, max_examples=1500)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


@pytest.fixture(scope="session", autouse=True)
def shared_home(tmp_path_factory):
    path = tmp_path_factory.mktemp("home")
    os.environ["LEXFRAME_HOME"] = str(path)
    return path


@pytest.fixture(autouse=True)
def only_calibrations_outlive_a_test(shared_home):
    """A cached lens is used unasked and a run resumes, so either would change a later test."""
    yield
    for kept in shared_home.iterdir():
        if kept.name != "calibrations":
            shutil.rmtree(kept)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty cache."""
    monkeypatch.setenv("LEXFRAME_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@functools.cache
def calibrated(family, route="auto"):
    """A frame, and an untouched twin of its model for transformers to run."""
    frame = lfr.LexFrame(
        tiny_model(family), tokenizer=tiny_tokenizer(), progress=False, route=route
    )
    frame.calibrate(random_sequences(), cache=False)
    return frame, tiny_model(family).requires_grad_(False)


@functools.cache
def in_half(family, route, dtype):
    """A frame in half precision, a frame of the same weights in float32, and those as a model."""
    frames = [
        lfr.LexFrame(model, tokenizer=tiny_tokenizer(), progress=False, route=route)
        for model in (tiny_model(family).to(dtype), tiny_model(family).to(dtype).float())
    ]
    for frame in frames:
        frame.calibrate(random_sequences(), cache=False)
    return *frames, tiny_model(family).to(dtype).float().requires_grad_(False)


# One of each structure: norms after, before and both, parallel parts, experts, a head's bias.
ON_BOTH_ROUTES = ["olmo3", "gemma2", "mixtral", "gpt2", "gptj"]


@pytest.fixture(params=[*FAMILIES, *(f"{family}-general" for family in ON_BOTH_ROUTES)])
def each_family(request):
    return calibrated(*request.param.split("-"))


@pytest.fixture
def frame():
    return calibrated("llama")[0].with_calibration()


@pytest.fixture
def model():
    return calibrated("llama")[1]


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("olmo3"), "olmo3")


@pytest.fixture
def lexframe(tmp_path, monkeypatch):
    """Runs a command line in an empty folder, and checks its exit status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def run(line, *more, status=0, stdin=None):
        arguments = [*shlex.split(line), *map(str, more)]
        result = CliRunner().invoke(app, arguments, input=stdin, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture(scope="session")
def page(tmp_path_factory):
    with browsing(tmp_path_factory.mktemp("browser")) as page:
        yield page


@pytest.fixture(scope="session")
def olmo(folder):
    return lfr.LexFrame(folder, progress=False)


@pytest.fixture
def served(olmo, folder, page):
    """The live page of ``olmo``, open in the browser. Its scripts must not have failed."""
    with serving(olmo, {"model": folder}) as server:
        page.open(server.address)
        yield server
        assert not page.crashes()
        page.driver.get("about:blank")


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with running_lab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab
