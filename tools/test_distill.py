"""The student, its lessons, and the sweep."""

import json
import os
import re
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from spiking_td7 import RATES, Config, InputError, Policy, Spaces, assess, estimate_energy, evaluate, running, train
from test_training import Toy, empty_folder, small  # noqa: F401
from tools import sweep
from tools.distill import Distill, check_memory, coder_operations, collect, distill, penalty
from tools.lessons import Practice, Round, advantages, labelled
from tools.student import Student
from tools.test_deploy import random_policy


def test_the_student_copies_its_teacher_with_no_ann_layer():
    sizes = {"hidden_dim": 32, "pop_dim": 8, "batch_size": 64, "lr": 3e-3, "discount": 0, "checkpoints": False}
    train(small(".", env="Toy-v0", max_episode_steps=None, steps=700, start_steps=200, eval_every=700, **sizes))
    report = distill(
        Distill(Path("policy.pt"), pop_dim=8, hidden_dim=64, rounds=3, round_steps=50, updates=100, lr=3e-3)
    )
    student = Policy.load("policy-student.pt")
    assert np.mean(report["student"]["returns"]) > -2  # the best constant action gets -5
    returns, energy = assess(student, Config(seed=2, eval_episodes=50))
    assert energy["macs"] == 0 < report["teacher"]["energy"]["macs"]
    assert json.loads(Path("policy-student.json").read_text())["student"]["returns"] == returns
    with pytest.raises(InputError, match="exists already"):
        distill(Distill(Path("policy.pt"), out=Path("policy.pt")))


def test_the_energy_budget_is_kept_or_its_miss_is_named(capsys):
    random_policy("Toy-v0", 4)
    sizes = {"pop_dim": 8, "hidden_dim": 64, "rounds": 3, "practice_rounds": 0, "round_steps": 20, "updates": 100}
    free, held = (
        distill(Distill(Path("policy.pt"), Path(f"{nj}.pt"), max_nj=nj, **sizes))["student"]["energy"]["nj"]
        for nj in (100, 0.05)
    )
    assert held <= 0.05 < free / 1.5 and "No student" not in capsys.readouterr().out
    distill(Distill(Path("policy.pt"), max_nj=1e-6, **sizes | {"updates": 1}))
    assert "No student came under 1e-06 nJ" in capsys.readouterr().out


@pytest.mark.parametrize(("pop_dim", "hidden_dim"), [(8, 32), (5, 30), (1, 3)])
@torch.no_grad()
def test_a_student_unfolds_into_the_same_function_at_the_energy_that_it_was_charged(pop_dim, hidden_dim):
    teacher = random_policy("Hopper-v4", 4)
    s = 2 + 3 * torch.randn(500, 11)
    student = Student(s, 3, pop_dim, hidden_dim)
    for weight in student.parameters():
        weight.add_(0.1 * torch.randn_like(weight))
    student.log_gain.add_(1)
    student.unfold(teacher).save("student.pt")
    policy, (expected, spikes) = Policy.load("student.pt"), student(s)
    a, m, level = policy(s, torch.randn(500, policy.state_dim))  # whatever the membranes hold
    assert spikes.min() > 0 and ((a - expected).abs().amax(1) > 1e-5).sum() <= 2  # a sum may round across a threshold
    nj = estimate_energy(policy, dict(zip(RATES, policy.firing_rates(m, level).mean(0).tolist(), strict=True)))["nj"]
    assert penalty(0, nj / 2, pop_dim, hidden_dim, 3, spikes) == pytest.approx(0.1 * (2 - 0.95), rel=1e-3)
    assert penalty(3, 2 * nj, pop_dim, hidden_dim, 3, spikes) == pytest.approx(3 * (m > 1).numpy().mean(), rel=1e-3)


def test_a_student_of_thousands_of_inputs_fits_in_memory():
    wide = Toy(observation_space=Box(-1, 1, (20_000,)))
    teacher = Policy(Spaces.of(wide), 0, 1, 4, 0.2, {})
    check_memory(Distill(Path(__file__), pop_dim=8, hidden_dim=8, round_steps=1), teacher)
    s = torch.randn(4, 20_000)
    student = Student(s, 1, 8, 8)
    torch.testing.assert_close(student.unfold(teacher)(s, torch.zeros(4, 32))[0], student(s)[0])


def play(d, usual=None, sd=0.05):
    with running(Config(env="Toy-v0"), None, 2) as envs:
        return collect(d, 1, Policy.load("policy.pt"), envs, sd, usual)


@pytest.mark.parametrize(("restart_every", "ends"), [(None, [9]), (4, [3, 7, 11])])
def test_restarts_cut_the_collected_episodes_short_and_clear_the_teachers_membranes(restart_every, ends):
    teacher = random_policy("Toy-v0", 4)
    played = play(Distill(Path("policy.pt"), round_steps=12, restart_every=restart_every), sd=0)
    assert np.flatnonzero(played.restarted[:, 0]).tolist() == ends
    assert torch.equal((played.s[1:] != played.s2[:-1]).any(2), played.restarted[:-1])
    s, label = labelled(teacher, played)  # the teacher drove, so its labels must explain the rewards
    torch.testing.assert_close(-(label[:, 0] - s[:, 0]).abs(), played.r.flatten())
    assert np.allclose(label[2 * ends[0] + 2], teacher.predict(s[2 * ends[0] + 2].numpy())[0], atol=1e-6)


def test_an_episode_restarts_when_it_strays_from_the_usual_states():
    random_policy("Toy-v0", 0)
    played = play(Distill(Path("policy.pt"), round_steps=9), usual=torch.tensor([[0.0, 0.5], [0.25, 0.5]]))
    far = (played.s2[..., 0] < -0.25) | (played.s2[..., 0] > 0.5)  # an input that was constant sets no bound
    assert far.any() and not far.all() and torch.equal(played.restarted, far)


def test_advantages_by_hand():
    r, v, v2 = torch.tensor([[1.0, 2, -3, 4, 5, 6], [1, 0, 2, 0, 3, 1], [7, 8, 9, 10, 11, 12]])[..., None]
    terminated, astray, timed_out = (torch.arange(6)[:, None] == step for step in (1, 2, 4))
    played = Round(None, None, r, None, terminated, astray, terminated | astray | timed_out)
    errors = [
        1 + 0.98 * 7 - 1,
        2 - 0,
        -3 + 0.98 * -3 / 0.02 - 2,
        4 + 0.98 * 10 - 0,
        5 + 0.98 * 11 - 3,
        6 + 0.98 * 12 - 1,
    ]
    later = [errors[1], 0, 0, errors[4], 0, 0]
    assert advantages(played, v, v2)[:, 0].numpy() == pytest.approx(errors + 0.98 * 0.85 * np.array(later), rel=1e-5)


def test_practice_raises_the_return_with_no_teacher():
    teacher, d = random_policy("Toy-v0", 0), Distill(Path("policy.pt"), round_steps=50)
    with running(Config(env="Toy-v0"), None, 10) as envs:
        shown = collect(d, 0, teacher, envs, 0.1, None)
        student = Student(shown.s.flatten(0, 1), 1, 8, 256)
        practice, before = Practice(student, lambda _: 0, 20, shown), evaluate(student.unfold(teacher), envs, 50, 0)[0]
        practice.schedule.base_lrs = [3e-3]  # it starts from nothing here, and not from a student that is nearly right
        for turn in range(20):
            practice.learn(collect(d, turn, student.unfold(teacher), envs, 0.3, None))
        after = evaluate(student.unfold(teacher), envs, 50, 0)[0]
    assert np.mean(before) < -4.5 and np.mean(after) > -3.5  # the best constant action gets -5


@pytest.mark.parametrize(("max_nj", "rounds"), [(None, []), (1e-6, ["2", "3", "4", "5", "6"])])
def test_only_a_student_that_falls_short_practises(max_nj, rounds, capsys):
    teacher = random_policy("Toy-v0", 4)
    teacher.actor.decoder_bias.fill_(9), teacher.save("policy.pt")  # no action is worse than a constant 1
    distill(Distill(Path("policy.pt"), hidden_dim=8, max_nj=max_nj, rounds=1, round_steps=10, updates=1))
    assert re.findall(r"Practice, round (\d)", capsys.readouterr().out) == rounds


def test_a_failed_report_does_not_lose_the_student(monkeypatch):
    random_policy("Toy-v0", 4)
    monkeypatch.setattr("tools.distill.summary", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        distill(Distill(Path("policy.pt"), pop_dim=2, rounds=1, round_steps=10, updates=1, test_episodes=1))
    assert Policy.load("policy-student.pt").actor.pop_dim == 2


def test_a_student_can_be_wider_than_its_teacher():
    random_policy("Toy-v0", 4)
    distill(Distill(Path("policy.pt"), pop_dim=2, hidden_dim=48, rounds=2, round_steps=10, updates=1, test_episodes=1))
    assert Policy.load("policy-student.pt").actor.w2.shape == (48, 48)


@pytest.mark.parametrize("huge", [{"round_steps": 10**11}, {"pop_dim": 1e9}, {"hidden_dim": 10**7}])
def test_a_student_too_large_for_memory_is_refused(huge):
    random_policy("Toy-v0", 4)
    with pytest.raises(InputError, match="GB of memory"):
        distill(Distill(Path("policy.pt"), **huge))
    assert os.listdir() == ["policy.pt"]


def test_coder_operations_by_hand():
    counts = coder_operations(random_policy("Hopper-v4", 0), {"fc3": 0.25})  # 11 inputs, 3 actions, P = 8
    assert [(row["macs"], row["sops"]) for row in counts.values()] == [(22, 176), (3, 12)]


def small_sweep(**settings):
    sizes = {"hidden_dim": 32, "rounds": 1, "practice_rounds": 0, "round_steps": 20, "updates": 60, "lr": 0.01}
    sizes |= {"test_episodes": 4}
    return sweep.Sweep(Path("policy.pt"), **sizes | {"pop_dims": (4, 2), "firing_penalties": (0.0, 5.0)} | settings)


def test_a_sweep_plots_its_students_and_a_firing_penalty_saves_energy():
    random_policy("Toy-v0", 4)
    sweep.main(small_sweep())
    names = [f"sweep/pop{P}-penalty{weight}" for P in (2, 4) for weight in (0.0, 5.0)]
    returns, energies = zip(
        *(assess(Policy.load(f"{name}.pt"), Config(seed=2, eval_episodes=4)) for name in names), strict=True
    )
    nj = [energy["nj"] for energy in energies]
    assert nj[1] < nj[0] / 2 and nj[3] < nj[2] / 2 and iio.imread("sweep/sweep.png").std() > 0
    figure = sweep.plot([json.loads(Path(f"{name}.json").read_text()) for name in names])
    points = np.concatenate([bars[0].get_xydata() for bars in figure.axes[0].containers])
    assert points == pytest.approx(np.array([nj, np.mean(returns, axis=1)]).T)


def test_a_sweep_continues_but_never_mixes_teachers_or_settings(capsys):
    teacher = random_policy("Toy-v0", 4)
    sweep.main(small_sweep(pop_dims=(2,), firing_penalties=(0.0,)))
    capsys.readouterr()
    sweep.main(small_sweep(firing_penalties=(0.0,)))
    printed = capsys.readouterr().out
    assert re.findall(r"Wrote (\S+)", printed) == ["sweep/pop4-penalty0.0.pt", "sweep/sweep.png"]
    returns = json.loads(Path("sweep/pop4-penalty0.0.json").read_text())["teacher"]["returns"]
    assert "The teacher" not in printed and returns == assess(teacher, Config(seed=2, eval_episodes=4))[0]
    with pytest.raises(InputError, match="another noise"):
        sweep.main(small_sweep(noise=0.2))
    report = Path("sweep/pop2-penalty0.0.json")  # as if taught by a method with other settings
    report.write_text(report.read_text().replace('"max_nj": null', '"membrane_penalty": 0.0001'))
    with pytest.raises(InputError, match="another membrane_penalty"):
        sweep.main(small_sweep())
    teacher.actor.bias.add_(1), teacher.save("policy.pt")
    with pytest.raises(InputError, match="another teacher"):
        sweep.main(small_sweep())


@pytest.mark.parametrize(
    "bad",
    [
        {"pop_dims": ()},
        {"pop_dims": (2, 0)},
        {"firing_penalties": (0.0, np.inf)},
        {"rounds": 0},
        {"noise": -1},
        {"max_nj": 0},
        {"max_nj": np.nan},
        {"practice_rounds": -1},
    ],
)
def test_a_bad_sweep_is_refused_before_any_student(bad):
    random_policy("Toy-v0", 4)
    with pytest.raises(InputError):
        sweep.main(small_sweep(**bad))
    assert os.listdir() == ["policy.pt"]


@pytest.mark.parametrize("huge", [{"round_steps": 10**11}, {"pop_dims": (2, 10**9)}])
def test_a_sweep_too_large_for_memory_is_refused_before_any_student(huge):
    random_policy("Toy-v0", 4)
    with pytest.raises(InputError, match="GB of memory"):
        sweep.main(small_sweep(**huge))
    assert os.listdir() == ["policy.pt"]
