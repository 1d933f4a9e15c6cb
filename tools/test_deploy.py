"""The smaller file, the NIR export and the clip."""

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

from spiking_td7 import Config, InputError, Policy, Spaces, running
from test_training import ROOT, Toy, empty_folder, small  # noqa: F401
from tools import export, shrink, sweep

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
