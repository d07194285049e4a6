"""A data set over several processes: shards, their merging, and the teams that launchers start."""

import os
import pickle
import shlex
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from tiny_models import random_ids, save_tiny

import lexframe_remote as lfr
from lexframe_remote.models import loading
from lexframe_remote.operations import runner, windows
from lexframe_remote.support import launcher, storage
from lexframe_remote.views.spreadsheet import Spreadsheet, lines_of
from lexframe_remote_cli import output, team

pytestmark = pytest.mark.filterwarnings("ignore::lexframe_remote.LexFrameWarning")
ANSWERS = "--target-column answer --answers as-typed"
SUMMARY = "--summary-csv {0}.summary --group-by kind"
COMMANDS = {
    "read": f"read {ANSWERS} --ablate 2:mlp --top-k 2 --order 0",
    "sweep": f"sweep {ANSWERS} --ablate 1-4:mlp --window 2",
    "score": f"score {ANSWERS} --ablate 2:mlp --method logit",
    "attribute": f"attribute {ANSWERS} --method direct --heads",
    "generate": "generate --max-new-tokens 3 --samples 2 --temperature 1 --seed 3",
}


@pytest.fixture
def on_file(folder, tmp_path, monkeypatch):
    """The options for a file of 24 prompts and a bad row, which make eight windows."""
    monkeypatch.setitem(windows.WINDOW_PROMPTS, "local", 4)
    rows = [f"text {'ab' * (i % 5)} {i},{'xyz'[i % 3]},{'pq'[i % 2]}" for i in range(24)]
    rows.insert(5, "no answer,,p")
    (tmp_path / "prompts.csv").write_text("\n".join(["prompt,answer,kind", *rows]))
    return f"--model {folder} --input prompts.csv --skip-bad-rows"


def files(name, *kinds):
    return [Path(f"{name}.{kind}").read_bytes() for kind in kinds]


def as_process(monkeypatch, rank, total, names=launcher.BY_TORCH):
    for name, value in zip(names, (rank, total, rank), strict=True):
        monkeypatch.setenv(name, str(value))


@pytest.mark.parametrize("total", [1, 2, 3, 8, 50])
def test_shards_in_their_order_are_the_whole(total, frame, monkeypatch):
    monkeypatch.setitem(windows.WINDOW_PROMPTS, "local", 5)
    prompts = [random_ids(3 + seed % 9, seed) for seed in range(37)]
    whole = [each.kl for each in frame.stream("read", prompts)]
    shards = [
        list(frame.stream("read", iter(prompts) if total > 1 else prompts, shard=(n, total)))
        for n in range(total)
    ]
    assert np.ptp(list(map(len, shards))) <= 1
    found = [each.kl for shard in pickle.loads(pickle.dumps(shards)) for each in shard]
    assert_allclose(found, whole, atol=0 if 8 % total == 0 else 1e-4, rtol=0)
    resumed = frame.stream("read", prompts, shard=(total - 1, total), start=1)
    assert_allclose([each.kl for each in resumed], [each.kl for each in shards[-1][1:]], rtol=0)


def test_shards_have_equal_work_where_the_prompts_do_not(frame, monkeypatch):
    monkeypatch.setattr(
        runner, "run", lambda _, entries, **__: [len(e.resolved.ids) for e in entries]
    )
    prompts = [random_ids(20 if seed < 90 else 60, seed) for seed in range(120)]
    assert [sum(frame.stream("read", prompts, shard=(n, 2))) for n in (0, 1)] == [1800, 1800]


@pytest.mark.parametrize("shard", [(2, 2), (-1, 2), (0, 0), 1, "1/2", (0.5, 2)])
def test_a_bad_shard_is_refused(shard, frame):
    with pytest.raises(lfr.InputError, match="shard"):
        frame.stream("read", ["a"], shard=shard)


@pytest.mark.parametrize("name", COMMANDS)
def test_merged_shards_are_one_processs_files(name, lexframe, on_file):
    command = f"{COMMANDS[name]} {on_file}"
    kinds, more = (["csv"], "") if name == "generate" else (["csv", "summary"], SUMMARY)
    outputs = f"--csv {{0}}.csv --save {{0}}.result {more}"
    printed = [
        lexframe(f"{command} {outputs.format('one')} {how}").stdout for how in ("", "--json")
    ]
    for number in range(4):
        lexframe(f"{command} --shard {number}/4 --save part{number}")
    merging = f"merge part2 part0 part3 part1 {outputs.format('merged')}"
    assert [lexframe(f"{merging} {how}").stdout for how in ("", "--json")] == printed
    assert files("merged", *kinds) == files("one", *kinds)
    whole = [each.to_json() for each in lfr.load("one.result")]
    assert [each.to_json() for each in lfr.load("merged.result")] == whole
    assert [each.to_json() for n in range(4) for each in lfr.load(f"part{n}")] == whole


def test_a_missing_doubled_or_foreign_shard_is_refused_by_name(lexframe, on_file, tmp_path):
    def refusal(names):
        message = lexframe(f"merge {names} --csv out.csv", status=2).stderr
        assert not Path("out.csv").exists()
        return message

    command = f"{COMMANDS['sweep']} {on_file}"
    for number in range(3):
        lexframe(f"{command} --shard {number}/3 --save part{number}")
    assert "Shard 1/3 is missing" in refusal("part0 part2")
    assert "Shards 0/3, 2/3 are missing" in refusal("part1")
    lexframe(f"{command} --shard 1/3 --save again --memory-budget 1GB --device cpu")
    assert "Shard 1/3 is given twice, as part1 and as again" in refusal("part0 part1 part2 again")
    lexframe("merge part0 again part2")

    Path("fewer.csv").write_text(Path("prompts.csv").read_text().rpartition("\n")[0])
    other_model = save_tiny(tmp_path / "other", "llama")
    for change, cause in {
        "--shard 0/3 --window 3": "options",
        "--shard 0/3 --input fewer.csv": "prompts",
        f"--shard 0/3 --model {other_model}": "model",
        "--shard 0/3 --dtype bfloat16": "dtype",
        "--shard 0/2": "number of shards",
    }.items():
        lexframe(f"{command} {change} --save odd")
        expected = f"odd is from another run than part1: it differs in its {cause}."
        assert expected in refusal("odd part1 part2")
    lexframe(f"{command} --save whole")
    assert "whole is no shard" in refusal("whole part1 part2")
    Path("cut").write_bytes(Path("part0").read_bytes()[:-9])
    assert "cut is truncated" in refusal("cut part1 part2")
    assert "named twice" in lexframe("merge part0 part1 part2 --save part0", status=2).stderr


@pytest.mark.parametrize(
    "options, cause",
    [
        ("--shard 2/2", "count from 0"),
        ("--shard 1", "count from 0"),
        ("--shard 0/2 --summary", "lexframe merge"),
    ],
)
def test_a_bad_shard_option_is_refused(options, cause, lexframe, on_file):
    assert cause in lexframe(f"read {on_file} {options}", status=2).stderr


def test_a_shard_too_large_for_safetensors_metadata_is_packed(lexframe, on_file, monkeypatch):
    command = f"{COMMANDS['read']} {on_file} --shard 0/1 --save"
    lexframe(f"{command} plain")
    monkeypatch.setattr(storage, "LARGEST_METADATA", 1000)
    lexframe(f"{command} packed")
    assert int.from_bytes(Path("packed").read_bytes()[:8], "little") < 1000
    assert lexframe("merge packed --json").stdout == lexframe("merge plain --json").stdout


def test_a_stored_shard_merges(lexframe):
    """The second is packed."""
    stored = Path(__file__).parent / "stored" / "v5"
    lexframe(f"merge {stored}/1-of-2.shard {stored}/0-of-2.shard --csv out.csv")
    assert Path("out.csv").read_text() == (stored / "merged.csv").read_text()


def failing_after(monkeypatch, count):
    """Gives a list, which gets the size of each window that has run."""
    usual, sizes = runner.run, []

    def run(operation, entries, **options):
        if len(sizes) == count:
            sizes.append(0)
            raise KeyboardInterrupt
        sizes.append(len(entries))
        return usual(operation, entries, **options)

    monkeypatch.setattr(runner, "run", run)
    return sizes


def test_a_stopped_shard_leaves_no_file_and_resumes(lexframe, on_file, monkeypatch):
    command = f"{COMMANDS['sweep']} {on_file} --shard 1/2 --save part"
    sizes = failing_after(monkeypatch, 2)
    lexframe(command, status=130)
    assert not Path("part").exists()
    lexframe(f"{command} --resume")
    assert sum(sizes) == len(lfr.load("part")) == 12


@pytest.mark.parametrize("names", [launcher.BY_TORCH, launcher.BY_SRUN])
def test_the_last_of_a_team_writes_all_after_a_stop(names, lexframe, on_file, monkeypatch, home):
    command = f"{COMMANDS['sweep']} {on_file} --json --csv {{0}}.csv {SUMMARY}"
    printed = lexframe(command.format("one")).stdout
    monkeypatch.setattr(team.Team, "_without", only_for_done(team.Team._without))
    sizes = failing_after(monkeypatch, 2)
    as_process(monkeypatch, 1, 2, names)
    lexframe(command.format("two"), status=130)
    as_process(monkeypatch, 0, 2, names)
    first = lexframe(command.format("two"))
    assert "The last to finish writes" in first.stderr and not first.stdout
    assert not Path("two.csv").exists()
    as_process(monkeypatch, 1, 2, names)
    assert lexframe(f"{command.format('two')} --resume").stdout == printed
    assert files("two", "csv", "summary") == files("one", "csv", "summary")
    assert sum(sizes) == 24
    assert not [path for path in (home / "runs").iterdir() if path.is_dir()]


@pytest.mark.parametrize("how", ["", "--json", "--summary", "--html page.html --positions all"])
def test_each_of_a_team_spells_out_its_own_share(how, lexframe, on_file, monkeypatch, home):
    command = f"{COMMANDS['read']} {on_file} --csv {{0}}.csv {how}"
    printed = lexframe(command.format("one")).stdout
    monkeypatch.setattr(team.Team, "_without", only_for_done(team.Team._without))
    as_process(monkeypatch, 1, 2)
    lexframe(command.format("two"))
    spelt = []
    for owner, name in ((output.Output, "_print"), (lfr.Comparison, "rows")):
        monkeypatch.setattr(owner, name, noting(getattr(owner, name), spelt))
    as_process(monkeypatch, 0, 2)
    assert lexframe(command.format("two")).stdout == printed
    assert files("two", "csv") == files("one", "csv")
    assert spelt.count("rows") == 2 * 12  # without the edit and with it
    assert spelt.count("_print") == (0 if how == "--summary" else 12)


def noting(method, calls):
    return lambda *arguments: calls.append(method.__name__) or method(*arguments)


def test_a_team_takes_no_texts_of_other_results(lexframe, on_file, monkeypatch, home):
    monkeypatch.setattr(team.Team, "_without", only_for_done(team.Team._without))
    command = f"{COMMANDS['sweep']} {on_file} --json --csv {{0}}.csv"
    printed = lexframe(command.format("one")).stdout
    as_process(monkeypatch, 1, 2)
    lexframe(command.format("two"))
    lexframe(f"{command.format('two')} --dtype bfloat16")
    as_process(monkeypatch, 0, 2)
    assert lexframe(command.format("two")).stdout == printed


def test_lines_of_other_columns_are_made_again(tmp_path):
    rows = [{"b": 4, "a": 3, "c": 5}]
    with closing(Spreadsheet(tmp_path / "out.csv")) as sheet:
        sheet.write([{"a": 1, "b": 2}])
        sheet.write(rows, lines_of(rows, []))
    assert (tmp_path / "out.csv").read_text("utf-8-sig").split() == ["a,b", "1,2", "3,4"]


def only_for_done(without):
    """Here the processes run one after another, so none can wait for the others to start."""
    return lambda self, state: without(self, state) if state == "done" else []


def test_a_team_whose_processes_differ_writes_nothing(lexframe, on_file, monkeypatch, home):
    monkeypatch.setattr(team.Team, "_without", only_for_done(team.Team._without))
    command = f"{COMMANDS['sweep']} {on_file} --csv out.csv"
    as_process(monkeypatch, 1, 2)
    lexframe(f"{command} --dtype bfloat16")
    as_process(monkeypatch, 0, 2)
    assert "0 of the 12 results of process 1" in lexframe(command, status=1).stderr
    assert not Path("out.csv").exists()


def test_a_process_whose_team_does_not_come_does_it_all(lexframe, on_file, monkeypatch, home):
    command = f"{COMMANDS['sweep']} {on_file} --csv {{0}}.csv"
    lexframe(command.format("one"))
    monkeypatch.setattr(team, "SECONDS_TO_GATHER", 0.2)
    as_process(monkeypatch, 1, 2)
    assert "Process 0 of 2 has not started" in lexframe(command.format("two")).stderr
    assert files("two", "csv") == files("one", "csv")


@pytest.mark.parametrize(
    "variables, expected",
    [
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0", None),  # a batch script
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=7", None),  # a shell
        ("SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1", (5, 8, 1, False)),
        (
            "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 RANK=6 WORLD_SIZE=8 LOCAL_RANK=2",
            (6, 8, 2, False),
        ),
        ("RANK=1 WORLD_SIZE=2 TORCHELASTIC_RESTART_COUNT=1", (1, 2, 0, True)),
        ("RANK=0 WORLD_SIZE=1", None),
        ("RANK=high WORLD_SIZE=2", None),
    ],
)
def test_a_launcher_is_known_by_its_variables(variables, expected, monkeypatch):
    for pair in variables.split():
        monkeypatch.setenv(*pair.split("="))
    assert launcher.launched() == expected


@pytest.mark.parametrize(
    "visible, asked, expected", [(4, None, "cuda:3"), (1, None, "cuda:0"), (4, "cuda:1", "cuda:1")]
)
def test_each_process_takes_its_own_gpu(visible, asked, expected, folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    monkeypatch.setattr(loading, "memory_of", lambda name: 80 * 10**9 * (name == expected))
    as_process(monkeypatch, 3, 8)
    backend = lfr.LexFrame(folder, device=asked)._backend
    assert (backend._placement.device, backend.memory_budget) == (expected, 46e9)


def test_torchrun_calibrates_once_and_writes_one_processs_files(lexframe, folder, home):
    Path("prompts.txt").write_text("\n".join(f"prompt {number}" for number in range(100)))
    command = f"read --model {folder} --input prompts.txt --json --csv {{0}}.csv --summary"
    launch = "-m torch.distributed.run --standalone --nproc-per-node 2 -m lexframe_remote_cli"
    done = subprocess.run(
        [sys.executable, *shlex.split(f"{launch} {command.format('two')}")],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "does all of it" not in done.stderr
    assert len(list(home.glob("calibrations/*.safetensors"))) == 1
    assert done.stdout == lexframe(command.format("one")).stdout
    assert files("two", "csv") == files("one", "csv")
