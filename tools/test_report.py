import csv
import itertools
import json
import math
import shutil
from dataclasses import asdict

import numpy as np
import pytest

from spiking_td7 import RATES, Config, InputError, write_file
from tools import report
from tools.baselines import PopSANConfig
from tools.compare import interquartile_mean, studies, welch_p


def fake_run(folder, returns, config_class=Config, mujoco="4.2.0", **settings):
    """A run's small files, with an evaluation every 5,000 steps."""
    config = config_class(**{"env": "Hopper-v4", "steps": 15_000} | settings)
    folder = folder / str(len(list(folder.iterdir())))
    folder.mkdir()
    saved = {"kind": "config", "format": 1, "settings": asdict(config), "versions": {"mujoco": mujoco}, "hardware": {}}
    write_file(folder / "config.json", saved)
    if returns:
        rows = [[5000 * k, value, value / 2, 60 * k] for k, value in enumerate(returns, 1)]
        write_file(folder / "evals.csv", [["step", "return_mean", "train_return", "seconds"], *rows])
        energy = {"nj": 300, "ann_nj": 290, "spiking_nj": 10, "td7_nj": 1200, "td3_nj": 280}
        write_file(folder / "energy.json", energy | {"firing_rates": dict.fromkeys(RATES, 0.25)})
    return folder


def page(folder):
    report.main(folder)
    return (folder / "report/results.md").read_text()


def test_welch_against_a_closed_form():
    # Two seeds each with equal variances give two degrees of freedom, where p = 1 - t / sqrt(t^2 + 2).
    t = 4 / math.sqrt(2)
    assert welch_p(np.array([0, 2]), np.array([4, 6])) == pytest.approx(1 - t / math.sqrt(t**2 + 2))
    # Against seeds that all agree there is one, where p = 1 - 2 atan(t) / pi. Student's test would have three.
    assert welch_p(np.array([0, 2]), np.array([4, 4, 4])) == pytest.approx(1 - 2 * math.atan(3) / math.pi)
    assert welch_p(np.array([1, 1]), np.array([1, 1])) == 1 and welch_p(np.array([1]), np.array([4, 6])) is None


def test_interquartile_mean_against_every_resample():
    values = np.array([1.0, 2, 4, 8, 100])
    every = [sum(sorted(sample)[1:4]) / 3 for sample in itertools.product(values, repeat=5)]
    assert interquartile_mean(values) == pytest.approx((14 / 3, *np.percentile(every, [2.5, 97.5])), rel=0.02)


def test_table_1_marks_the_best_the_ties_and_the_gaps(tmp_path):
    for seed, (a, b, c) in enumerate([(100, 90, 10), (110, 112, 12), (120, 95, 14)]):
        fake_run(tmp_path, [a, 0, 5] if seed else [0, a, 8], seed=seed)  # the peaks fall on different steps
        fake_run(tmp_path, [0, 0, b], seed=seed, emb_dim=16)
        fake_run(tmp_path, [0, 0, c], PopSANConfig, seed=seed)
    fake_run(tmp_path, [9999], seed=3)
    fake_run(tmp_path, [0, 0, 50], actor_emb=False)
    fake_run(tmp_path, [], env="Ant-v4")
    written = page(tmp_path)
    for row in [
        "| default | 1 unfinished | **110 ± 10** (n = 3, 1 unfinished) |",
        "| emb16 | missing | 99 ± 12 † (n = 3) |",
        "| popsan | missing | 12 ± 2 (n = 3) |",
        "| no-actor-emb | missing | 50 ? (one seed) |",
        "| default | 1 unfinished | 6 ± 2 (n = 3, 1 unfinished) |",
        "| Hopper-v4 | no-actor-emb | 1 | 290.0 | 10.0 | 300.0 | 1,200.0 | 280.0 | 4.0 |",
        "python -m tools.baselines popsan --env Hopper-v4 --seed 2 --steps 15000",
    ]:
        assert row in written
    drawn = {path.stem.removeprefix("15000-") for path in (tmp_path / "report/figures").iterdir()}
    assert drawn == {"seeds", "figure3", "figure5", "figure7", "figure8", "energy"}
    rows = list(csv.DictReader((tmp_path / "report/results.csv").read_text().splitlines()))
    assert [row["best"] for row in rows if row["variant"] == "popsan"] == ["10.0", "12.0", "14.0"]


@pytest.mark.parametrize(
    "difference",
    [{"steps": 10_000}, {"lr": 0.1}, {"mujoco": "3.0"}, {"env": "Hopper-v5"}, {"eval_every": 9}, {"precision": "fp32"}],
)
def test_different_runs_are_never_pooled(difference, tmp_path):
    fake_run(tmp_path, [1, 2, 3]), fake_run(tmp_path, [1, 2, 3], seed=1, threads=2)
    fake_run(tmp_path, [1, 2, 3], seed=2, **difference)
    assert sorted(len(runs) for study in studies(tmp_path) for runs in study.cells.values()) == [1, 2]


def test_a_csv_sorted_and_saved_in_a_spreadsheet_gives_the_same_report(tmp_path):
    path = fake_run(tmp_path, [1, 30, 2]) / "evals.csv"
    before, (header, *rows) = page(tmp_path), path.read_text().splitlines()
    path.write_text("\r\n".join([header, *rows[::-1], ",,,"]), "utf-8-sig")
    assert page(tmp_path) == before


def test_names_stay_text(tmp_path):
    fake_run(tmp_path, [1, 2, 3], env=r"a|<b>$\x$")
    assert r"| Variant | a\|\<b\>\$\\x\$ |" in page(tmp_path)


def test_bad_folders_are_refused(tmp_path):
    with pytest.raises(InputError, match="no runs"):
        report.main(tmp_path)
    run = fake_run(tmp_path, [1, 2, 3])
    (tmp_path / "results.md").write_text("mine")
    with pytest.raises(InputError, match="did not write"):
        report.main(tmp_path, out=tmp_path)
    shutil.copytree(run, tmp_path / "copy")
    with pytest.raises(InputError, match="repeats the seed"):
        report.main(tmp_path)
    (run / "energy.json").write_text(json.dumps({}))
    with pytest.raises(InputError, match="cannot read"):
        report.main(tmp_path)
