"""The student and its sweep, the smaller file, the NIR export and the clip."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import imageio.v3 as iio
import numpy as np
import pytest
import torch
import tyro

from spiking_td7 import Config, InputError, Policy, Spaces, assess, running, train
from test_training import ROOT, Toy, empty_folder, small  # noqa: F401
from tools import export, shrink, sweep
from tools.distill import Distill, coder_operations, collect, distill

gym.register("Toy-v0", Toy, max_episode_steps=10)
needs_osmesa = pytest.mark.skipif(not list(Path("/usr/lib").glob("*/libOSMesa.so*")), reason="needs libosmesa6")


def random_policy(env, emb_dim):
    """Saved as policy.pt, with firing in every layer and no setting at its neutral value."""
    with running(Config(env=env), None, 1) as (task,):
        torch.manual_seed(0)
        policy = Policy(Spaces.of(task), emb_dim, 8, 32, 0.3, {"env": env, "env_kwargs": {}, "max_episode_steps": None})
    policy.actor.bias.fill_(0.3)
    policy.load_state_dict({name: x + 0.05 * torch.randn_like(x) for name, x in policy.state_dict().items()})
    policy.save("policy.pt")
    return policy


def test_the_student_copies_its_teacher_with_no_ann_layer():
    sizes = {"hidden_dim": 32, "pop_dim": 8, "batch_size": 64, "lr": 3e-3, "discount": 0, "checkpoints": False}
    train(small(".", env="Toy-v0", max_episode_steps=None, steps=700, start_steps=200, eval_every=700, **sizes))
    report = distill(Distill(Path("policy.pt"), pop_dim=8, rounds=3, round_steps=50, updates=100, lr=3e-3))
    student = Policy.load("policy-student.pt")
    assert np.mean(report["student"]["returns"]) > -2  # the best constant action gets -5
    returns, energy = assess(student, Config(seed=2, eval_episodes=50))
    assert energy["macs"] == 0 < report["teacher"]["energy"]["macs"]
    assert json.loads(Path("policy-student.json").read_text())["student"]["returns"] == returns
    with pytest.raises(InputError, match="exists already"):
        distill(Distill(Path("policy.pt"), out=Path("policy.pt")))


@pytest.mark.parametrize(("restart_every", "starts"), [(None, [0, 10]), (4, [0, 4, 8])])
def test_restarts_cut_the_collected_episodes_short(restart_every, starts):
    policy, d = random_policy("Toy-v0", 0), Distill(Path("policy.pt"), round_steps=12, restart_every=restart_every)
    with running(Config(env="Toy-v0"), None, 1) as envs:
        _, membranes, _ = collect(d, 1, policy, policy, envs)
    assert np.flatnonzero(~membranes.any(1)).tolist() == starts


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


@pytest.mark.parametrize("huge", [{"rounds": 10**9}, {"round_steps": 10**11}, {"pop_dim": 1e9}, {"hidden_dim": 10**7}])
def test_a_student_too_large_for_memory_is_refused(huge):
    random_policy("Toy-v0", 4)
    with pytest.raises(InputError, match="GB of memory"):
        distill(Distill(Path("policy.pt"), **huge))
    assert os.listdir() == ["policy.pt"]


def test_coder_operations_by_hand():
    counts = coder_operations(random_policy("Hopper-v4", 0), {"fc3": 0.25})  # 11 inputs, 3 actions, P = 8
    assert [(row["macs"], row["sops"]) for row in counts.values()] == [(22, 176), (3, 12)]


def small_sweep(**settings):
    sizes = {"rounds": 1, "round_steps": 20, "updates": 60, "lr": 0.01, "test_episodes": 4}
    return sweep.Sweep(Path("policy.pt"), **sizes | {"pop_dims": (4, 2), "firing_penalties": (0.0, 5.0)} | settings)


def test_a_sweep_plots_its_students_and_a_firing_penalty_saves_energy():
    random_policy("Toy-v0", 4)
    sweep.main(small_sweep())
    names = [f"sweep/pop{P}-penalty{penalty}" for P in (2, 4) for penalty in (0.0, 5.0)]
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
    teacher.actor.bias.add_(1), teacher.save("policy.pt")
    with pytest.raises(InputError, match="another teacher"):
        sweep.main(small_sweep())


@pytest.mark.parametrize(
    "bad", [{"pop_dims": ()}, {"pop_dims": (2, 0)}, {"firing_penalties": (0.0, np.inf)}, {"rounds": 0}, {"noise": -1}]
)
def test_a_bad_sweep_is_refused_before_any_student(bad):
    random_policy("Toy-v0", 4)
    with pytest.raises(InputError):
        sweep.main(small_sweep(**bad))
    assert os.listdir() == ["policy.pt"]


@pytest.mark.parametrize("huge", [{"rounds": 10**9}, {"pop_dims": (2, 10**9)}])
def test_a_sweep_too_large_for_memory_is_refused_before_any_student(huge):
    random_policy("Toy-v0", 4)
    with pytest.raises(InputError, match="GB of memory"):
        sweep.main(small_sweep(**huge))
    assert os.listdir() == ["policy.pt"]


def test_shrinking_rounds_the_first_layer_and_nothing_else():
    before = random_policy("Hopper-v4", 4).state_dict()
    shrink.main(Path("policy.pt"), Path("small.pt"), episodes=1)
    rounded = torch.from_numpy(before["actor.w1"].numpy().astype(np.float16).astype(np.float32))
    torch.testing.assert_close(Policy.load("small.pt").state_dict(), before | {"actor.w1": rounded}, rtol=0, atol=0)
    assert os.path.getsize("policy.pt") - os.path.getsize("small.pt") == pytest.approx(2 * rounded.numel(), rel=0.05)
    for out, cause in ("policy.pt", "exists already"), ("a.json", "must end in .pt"), ("a/b.pt", "no folder a "):
        with pytest.raises(InputError, match=cause):
            shrink.main(Path("policy.pt"), Path(out))


def test_a_tilde_that_the_shell_left_means_home(monkeypatch):
    monkeypatch.setenv("HOME", os.getcwd())
    random_policy("Toy-v0", 4)
    tyro.cli(export.main, args=["~/policy.pt", "--out=~/a.nir"])
    assert Path("a.nir").exists()
    assert tyro.cli(sweep.Sweep, args=["~/policy.pt", "--out=~/b"]).out == Path.cwd() / "b"


def documented_host():
    """Exports policy.pt, and runs the code of docs/deploying.md on it."""
    export.main(Path("policy.pt"))
    docs = {}
    exec(re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/deploying.md").read_text())[0], docs)
    return docs


@pytest.mark.parametrize("emb_dim", [0, 4])
def test_snntorch_runs_the_export_as_the_docs_say(emb_dim):
    policy, docs = random_policy("Hopper-v4", emb_dim), documented_host()
    with running(Config(env="Hopper-v4"), None, 1) as (env,):
        for seed in range(3):
            (s, _), m, ends, fired = env.reset(seed=seed), None, [False], 0
            docs["start_episode"]()
            while not any(ends):
                action, m = policy.predict(s, m)
                spikes = docs["network"](docs["encode"](s))[0]
                assert np.array_equal(spikes.detach().numpy(), m[:, 64:] > 1)
                assert np.allclose(docs["decode"](spikes), action, atol=1e-5)
                s, _, *ends, _ = env.step(action)
                fired += spikes.sum()
            assert fired > 0


def watch(*words, **variables):
    env = {name: value for name, value in os.environ.items() if "DISPLAY" not in name and name != "MUJOCO_GL"}
    launch = [sys.executable, "-m", "tools.watch", *(words or ("policy.pt", "--steps", "11"))]
    return subprocess.run(launch, env=env | variables | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)


@needs_osmesa
def test_a_clip_shows_the_robot_and_its_spikes():
    random_policy("Hopper-v4", 4)
    assert watch(MUJOCO_GL="osmesa").returncode == 0
    clip = iio.imread("clip.gif", index=None)[..., :3].astype(int)
    assert clip.shape == (3, 256, 544, 3) and clip[0, :, :256].std() > 10
    lit = (clip[:, 4:200, 296:536].sum(3) > 300).any(1)  # by frame and column: the raster fills from the right
    assert lit.sum(1).tolist() == [2, 12, 22] and lit[:, -1].all()


@needs_osmesa
def test_an_mp4_plays_at_the_robots_speed():
    pytest.importorskip("imageio_ffmpeg")
    random_policy("Hopper-v4", 4)
    assert watch("policy.pt", "--steps", "11", "--out", "clip.mp4", MUJOCO_GL="osmesa").returncode == 0
    assert iio.imread("clip.mp4").shape == (3, 256, 544, 3)
    assert iio.immeta("clip.mp4")["fps"] == 25  # every fifth step of 8 ms


@needs_osmesa
def test_the_camera_follows_the_robot():
    watch(ROOT / "results/policies/Hopper-v4.pt", "--steps", "250", MUJOCO_GL="osmesa")
    middle = iio.imread("clip.gif", index=None)[-1, :, 80:176].astype(int)
    assert (middle[..., 0] > middle[..., 2] + 40).sum() > 200  # only the robot is brown


def test_rendering_with_no_display_names_the_fix():
    random_policy("Hopper-v4", 4)
    done = watch()
    assert done.returncode == 1 and "MUJOCO_GL=osmesa" in done.stderr and "Traceback" not in done.stderr
