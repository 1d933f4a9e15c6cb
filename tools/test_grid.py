import os
import shlex
import signal
import subprocess
import sys
import time

import pytest
import tyro

from spiking_td7 import Config, InputError
from test_training import ROOT, evals
from tools.baselines import BASELINES
from tools.grid import Grid, command, plan


def run_all(folder, *words):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell's background jobs inherit an ignored Ctrl-C, and the grid would rightly go on ignoring it.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    return subprocess.Popen(
        [ROOT / "run_all.sh", *words], cwd=folder, env=os.environ | {"PYTHON": sys.executable}, **options
    )


def test_the_list_is_the_papers_400_runs(tmp_path):
    printed, errors = run_all(tmp_path, "--list", "--out", "a b").communicate()
    commands = [shlex.split(line) for line in printed.splitlines()]
    assert not errors and not os.listdir(tmp_path) and len({words[-1] for words in commands}) == len(commands) == 400
    assert commands[-1][-1] == f"{tmp_path}/a b/Hopper-v4/mdcsan/seed9"


def test_each_command_means_its_settings():
    for config in plan(Grid(smoke=True, variants=(*Grid.variants, "td7"), seeds=(1,))):
        words = command(config)
        assert tyro.cli(BASELINES.get(config.variant, Config), args=words[words.index("--env") :]) == config


@pytest.mark.parametrize(
    "bad", [{"variants": ("emb17",)}, {"jobs": 0}, {"steps": 0.5}, {"seeds": ()}, {"seeds": (-1,)}]
)
def test_bad_grids_are_refused(bad):
    with pytest.raises(InputError):
        plan(Grid(**bad))


def test_the_grid_stops_resumes_names_failures_and_skips(tmp_path):
    words = ["--smoke", "--out", "a $b", "--variants", "popsan", "--steps", "800", "--jobs", "1"]
    first, second = (tmp_path / f"a $b/Hopper-v4/popsan/seed{seed}" for seed in range(2))
    grid = run_all(tmp_path, *words)
    while not (first / "evals.csv").exists():
        assert grid.poll() is None
        time.sleep(0.05)
    grid.send_signal(signal.SIGINT)
    assert "core-hours" in grid.communicate()[0] and grid.returncode == 130
    assert "Saved at step" in (first / "log.txt").read_text() and not second.exists()

    second.mkdir(), (second / "policy.pt").write_text("in the way")
    grid = run_all(tmp_path, *words[:-2], "--seeds", "1", "0")
    assert grid.communicate()[1] == f"failed: see {second}/log.txt\n" and grid.returncode == 1
    assert evals(first)[-1]["step"] == "800" and not (first / "resume.pt").exists()
    assert "one seed" in (tmp_path / "a $b/report/results.md").read_text()

    grid = run_all(tmp_path, *words, "--seeds", "0")
    assert "1 runs, 1 of them finished" in grid.communicate()[0] and grid.returncode == 0
