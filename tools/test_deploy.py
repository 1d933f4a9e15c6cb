"""The student, the NIR export and the clip."""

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

from spiking_td7 import Config, InputError, Policy, Spaces, assess, running, train
from test_training import ROOT, Toy, empty_folder, evals, small  # noqa: F401
from tools import export
from tools.distill import Distill, coder_operations, distill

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


def test_coder_operations_by_hand():
    counts = coder_operations(random_policy("Hopper-v4", 0), {"fc3": 0.25})  # 11 inputs, 3 actions, P = 8
    assert [(row["macs"], row["sops"]) for row in counts.values()] == [(22, 176), (3, 12)]


@pytest.mark.parametrize("emb_dim", [0, 4])
def test_snntorch_runs_the_export_as_the_docs_say(emb_dim):
    policy = random_policy("Hopper-v4", emb_dim)
    export.main(Path("policy.pt"))
    docs = {}
    exec(re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/deploying.md").read_text())[0], docs)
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
def test_the_camera_follows_the_robot():
    watch(ROOT / "results/policies/Hopper-v4.pt", "--steps", "250", MUJOCO_GL="osmesa")
    middle = iio.imread("clip.gif", index=None)[-1, :, 80:176].astype(int)
    assert (middle[..., 0] > middle[..., 2] + 40).sum() > 200  # only the robot is brown


def test_the_shipped_policy_scores_what_its_run_reported():
    returns, _ = assess(Policy.load(ROOT / "results/policies/Hopper-v4.pt"), Config())
    reported = float(evals(ROOT / "results/main/Hopper-v4/emb16/seed0")[-1]["return_mean"])
    assert np.mean(returns) == pytest.approx(reported, rel=0.15)  # another processor's rounding may cost it a fall


def test_rendering_with_no_display_names_the_fix():
    random_policy("Hopper-v4", 4)
    done = watch()
    assert done.returncode == 1 and "MUJOCO_GL=osmesa" in done.stderr and "Traceback" not in done.stderr
