"""The CUDA path, against the CPU's. These tests skip where there is no GPU."""

import pytest
import torch
from torch.testing import assert_close

import spiking_td7 as std7
import test_training
from spiking_td7 import train
from test_spiking_td7 import assert_same_learning, realistic_agent
from test_training import Toy, evals, resume_file, small
from tools import test_baselines
from tools.baselines import BASELINES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-2), ("bf16", 0.15)])
def test_gpu_matches_cpu(precision, tolerance):
    agent = realistic_agent(device="cuda", compile=True, precision=precision)
    assert "critic_gradients" in vars(agent), "it fell back to eager"
    assert_same_learning(agent, realistic_agent(), tolerance)


def test_graph_replays_draw_fresh_noise_and_samples():
    gpu, cpu = realistic_agent(device="cuda", compile=True, precision="fp32"), realistic_agent()
    touched = []
    for _ in range(6):
        gpu.update(), cpu.update()
        touched.append(int((gpu.buffer.priority > 1).sum()))
        assert_close(gpu.noise.cpu(), cpu.noise)
        assert_close(gpu.losses.cpu(), cpu.losses, rtol=0.1, atol=0.1)
    assert touched == sorted(set(touched))


@pytest.mark.parametrize("method", ["compiled", "eager", *BASELINES])
def test_graphs_and_resuming_change_nothing(method, tmp_path, monkeypatch):
    """A graph must see the episodes, target copies and optimiser state that arrive after it was recorded."""

    def run(name, steps):
        settings = {"out": tmp_path / name, "steps": steps, "eval_every": 40, "device": "cuda"}
        if method in BASELINES:
            train(test_baselines.small(method, **settings), agent_class=BASELINES[method].agent_class)
        else:
            train(small(compile=method == "compiled", **settings))

    run("graphed", 80), run("graphed", 120)
    monkeypatch.setattr(std7, "cuda_graphed", lambda step: step)
    run("plain", 120)
    test_training.assert_same_learning(tmp_path / "graphed", tmp_path / "plain")


def test_a_run_learns_while_it_moves_between_devices(tmp_path):
    settings = {"start_steps": 200, "eval_every": 100, "eval_episodes": 50, "checkpoints": False, "lr": 3e-3}
    settings |= {"hidden_dim": 32, "pop_dim": 8, "batch_size": 64}
    for steps, device in (300, "cpu"), (880, "cuda"), (900, "cpu"):
        config = small(tmp_path, steps=steps, device=device, **settings)
        train(config, lambda: Toy(change=lambda s, r, *_: (s, r, True, True)))
    assert resume_file(tmp_path)["agent"]["_extra_state"]["adam"]["critic"][0]["step"] == 699
    assert float(evals(tmp_path)[-1]["return_mean"]) > -0.2  # the best constant action gets -0.5
