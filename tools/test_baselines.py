import copy
import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from spiking_td7 import RATES, InputError, Policy, estimate_energy, train
from test_spiking_td7 import box_spaces, random_episode
from test_training import ROOT, SHORT, Toy, assert_same_learning, evals
from tools import baselines
from tools.baselines import BASELINES, MDCSAN, PopSAN, PopSANAgent, PopSANConfig


def voltages(actor, inputs, monkeypatch):
    seen, spike = [], baselines.spike
    monkeypatch.setattr(baselines, "spike", lambda v: seen.append(v.item()) or spike(v))
    return actor.neurons(torch.tensor(inputs)[:, None, None]).flatten().tolist(), seen


def test_popsan_neuron_by_hand(monkeypatch):
    # Currents 0.2, 0.3, 0.35, 0.375, 0.3875.
    spikes, v = voltages(PopSAN(1, 1, 10, 4), [0.2] * 5, monkeypatch)
    assert spikes == [0, 0, 1, 0, 1] and v == pytest.approx([0.2, 0.45, 0.6875, 0.375, 0.66875])


def test_mdcsan_neuron_by_hand(monkeypatch):
    # Currents 0.4, 0.6, 0.3, 0.15. The second step fires and leaves u = -0.0688, so the third starts from
    # v = 0.021 and u = 0.0632, and leaves u = 0.471 * 0.0632 - 0.172 * 0.021 = 0.0261552.
    spikes, v = voltages(MDCSAN(1, 1, 10, 4), [0.4, 0.4, 0.0, 0.0], monkeypatch)
    assert spikes == [0, 1, 0, 0] and v == pytest.approx([0.4, 0.76, 0.237241, 0.1801281])


def test_encoders_and_surrogate_by_hand():
    actor, activation = PopSAN(1, 1, 10, 4), torch.tensor([[0.1, 0.45, 1.0]], requires_grad=True)
    assert actor.encode(activation, None)[:, 0].T.tolist() == [[0] * 5, [0, 0, 1, 0, 1], [1] * 5]
    spikes = actor.encode(activation, torch.full((5, 1, 3), 0.3))
    assert spikes[0].tolist() == [[0, 1, 1]] and torch.autograd.grad(spikes.sum(), activation)[0].tolist() == [[5] * 3]
    v = torch.tensor([-0.1, 0.1, 0.9, 1.1], requires_grad=True)
    assert torch.autograd.grad(baselines.spike(v).sum(), v)[0].tolist() == [0, 1, 1, 0]
    fields = np.exp(-((1 - np.linspace(-3, 3, 10)) ** 2) / 0.3)
    assert MDCSAN(1, 1, 10, 4)(torch.ones(1, 1), None)[2][0, 0].item() == pytest.approx(fields.mean())


def test_energy_by_hand():
    spaces, rates = box_spaces(17, 6), dict(zip(RATES, [0.1, 0.2, 0.3, 0.4], strict=True))
    popsan = estimate_energy(baselines.PopSANPolicy(spaces, 0, 10, 256, 0), rates)
    mdcsan = estimate_energy(baselines.MDCSANPolicy(spaces, 0, 10, 256, 0), rates)
    later_layers = 5 * (0.2 * 256 * 256 + 0.3 * 256 * 60)
    assert (popsan["macs"], popsan["sops"]) == pytest.approx((0, 5 * 0.1 * 170 * 256 + later_layers))
    assert (mdcsan["macs"], mdcsan["sops"]) == pytest.approx((170 * 256, later_layers))
    assert estimate_energy(baselines.TD7Policy(spaces, 256, 0, 256, 0), rates)["macs"] == 337_920


def test_td3_update():
    torch.manual_seed(0)
    agent, episodes = PopSANAgent(PopSANConfig(steps=300, hidden_dim=16, target_every=250), 5, 2), []
    for _ in range(3):
        episodes.append(random_episode(100, 1))
        agent.remember(episodes[-1])
    seen = torch.cat([episode.s for episode in episodes])
    assert_close((agent.center, agent.scale), (seen.mean(0), seen.std(0, correction=0)))
    before = copy.deepcopy(agent.online)
    agent.update()
    b = agent.batch(agent.buffer.sample(agent.draws))
    a2 = (before.actor(b.s2, b.m2)[0] + (0.2 * agent.noise).clamp(-0.5, 0.5)).clamp(-1, 1)
    y = b.r + 0.99 * (1 - b.terminated) * torch.minimum(*before.critics(b.s2, a2))
    assert_close(agent.losses[1], sum(torch.nn.functional.mse_loss(q, y) for q in before.critics(b.s, b.a)))
    agent.update()
    b = agent.batch(agent.buffer.sample(agent.draws))
    assert_close(agent.losses[2], -agent.online.critics(b.s, before.actor(b.s, b.m)[0])[0].mean())
    for target, old, new in zip(*(net.parameters() for net in (agent.target, before, agent.online)), strict=True):
        assert_close(target, 0.995 * old + 0.005 * new, rtol=0, atol=1e-6)
    moved = (agent.online.actor.decoder_bias - before.actor.decoder_bias).abs().max()
    assert math.isclose(moved.item(), 1e-4, rel_tol=0.01)  # Adam's first step is its learning rate
    assert (agent.buffer.priority[:300] == 1).all()


def small(method, out, **settings):
    sizes = {"hidden_dim": 32, "compile": False} | ({"emb_dim": 32} if method == "td7" else {})
    return BASELINES[method](**SHORT | sizes | {"env": "Hopper-v4", "out": out} | settings)


@pytest.mark.parametrize("method", BASELINES)
def test_baselines_resume_exactly_and_their_policies_load(method, tmp_path):
    agent_class, whole, split = BASELINES[method].agent_class, tmp_path / "whole", tmp_path / "split"
    live = train(small(method, whole), agent_class=agent_class)
    for steps in 80, 120:
        train(small(method, split, steps=steps, eval_every=40), agent_class=agent_class)
    assert_same_learning(whole, split)
    observations = np.random.default_rng(0).normal(size=(4, 11))
    loaded = agent_class.policy_class.load(whole / "policy.pt")
    assert np.array_equal(loaded.predict(observations)[0], live.predict(observations)[0])
    assert json.loads((whole / "config.json").read_text())["settings"]["method"] == method
    with pytest.raises(InputError, match=f"a {method} policy file"):
        Policy.load(whole / "policy.pt")


@pytest.mark.parametrize("method", BASELINES)
def test_baselines_learn_a_small_task(method, tmp_path):
    rates = {"lr": 3e-3} | ({"checkpoints": False, "batch_size": 64} if method == "td7" else {"actor_lr": 3e-3})
    config = small(method, tmp_path, env=None, steps=700, start_steps=200, eval_every=700, eval_episodes=50, **rates)
    train(config, lambda: Toy(change=lambda s, r, *_: (s, r, True, False)), config.agent_class)
    assert float(evals(tmp_path)[-1]["return_mean"]) > -0.25  # the best constant action gets -0.5


def test_the_command_loads_a_policy_and_refuses_a_setting_that_does_nothing(tmp_path):
    train(small("popsan", tmp_path), agent_class=PopSANAgent)
    launch = [sys.executable, "-m", "tools.baselines", "popsan", "--load", tmp_path / "policy.pt", "--eval-episodes=2"]
    printed = subprocess.run(launch, cwd=ROOT, capture_output=True, text=True).stdout
    assert f"Return: {float(evals(tmp_path)[-1]['return_mean']):.1f}" in printed
    with pytest.raises(InputError, match="--beta does not apply to popsan"):
        PopSANConfig(beta=0.5)
