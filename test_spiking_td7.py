"""The method's maths, against snnTorch, the literal version in tools/literal.py, and values worked out by hand."""

import contextlib
import copy
import math
import os
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import snntorch
import torch
from scipy import stats
from snntorch import surrogate
from torch.testing import assert_close

import spiking_td7 as std7
from spiking_td7 import Agent, Batch, CheckpointRule, Config, LAPBuffer, Policy, Spaces, SpikingActor
from tools import literal

N, M = 5, 2
ABLATIONS = [(True, True), (False, True), (True, False), (False, False)]


@pytest.fixture(autouse=True)
def seeded():
    torch.set_num_threads(1)
    torch.manual_seed(0)


def random_episode(length, state_dim, obs_dim=N, action_dim=M):
    m2 = torch.randn(length, state_dim)
    m = torch.cat([torch.zeros(1, state_dim), m2[:-1]])
    s, a = torch.randn(length + 1, obs_dim), torch.rand(length, action_dim) * 2 - 1
    return Batch(s[:-1], a, 3 * torch.randn(length), s[1:], (torch.rand(length) < 0.3).float(), m, m2)


def filled_agent(obs_dim=N, action_dim=M, **settings):
    sizes = {"emb_dim": 6, "pop_dim": 4, "hidden_dim": 16, "batch_size": 32, "steps": 1000, "compile": False}
    agent = Agent(Config(**sizes | settings), obs_dim, action_dim)
    for _ in range(20):
        agent.buffer.add(random_episode(50, sum(agent.online.actor.widths), obs_dim, action_dim))
    return agent


def box_spaces(obs_dim, action_dim):
    return Spaces([{"path": [], "shape": [obs_dim], "classes": []}], [-1] * action_dim, [1] * action_dim, "float32")


# Our tensors in the order and layout of the literal networks' parameters. `get` picks weights or gradients.


def actor_tensors(actor, get=lambda weight: weight):
    b1, b2, b3 = get(actor.bias).split(actor.widths)
    w1 = get(actor.w1).permute(2, 0, 1, 3).flatten(0, 2).T
    own = [get(weight) for weight in (actor.gain, actor.shift, actor.decoder_weight, actor.decoder_bias)]
    return [*own, w1, b1, get(actor.w2).T, b2, get(actor.w3).T, b3]


def critic_tensors(critics, get=lambda weight: weight):
    layers = [(get(layer.weight), get(layer.bias)) for layer in critics.children()]
    return [tensor for k in range(2) for weight, bias in layers for tensor in (weight[k].T, bias[k, 0])]


def encoder_tensors(encoder, get=lambda weight: weight):
    return [get(weight) for weight in encoder.parameters()]


def counterparts(agent, oracle):
    """(our network, the literal one, layout) for every network."""
    pairs = [
        (agent.online.actor, oracle.actor, actor_tensors),
        (agent.online.critics, oracle.critics, critic_tensors),
        (agent.encoder, oracle.encoder, encoder_tensors),
        (agent.target.actor, oracle.target_actor, actor_tensors),
        (agent.target.critics, oracle.target_critics, critic_tensors),
        (agent.online.encoder, oracle.fixed, encoder_tensors),
        (agent.target.encoder, oracle.oldest, encoder_tensors),
    ]
    return [pair for pair in pairs if pair[0] is not None]


@torch.no_grad()
def copy_into(network, tensors):
    for weight, tensor in zip(network.parameters(), tensors, strict=True):
        weight.copy_(tensor)


def literal_actor(actor, action_dim=M):
    config = Config(pop_dim=actor.pop_dim, hidden_dim=actor.widths[0], beta=actor.beta, surrogate_alpha=actor.alpha)
    oracle = literal.Actor(config, len(actor.gain), action_dim)
    copy_into(oracle, actor_tensors(actor))
    oracle.mean, oracle.std = actor.mean, actor.std
    return oracle


@torch.no_grad()
def perturb(network, size=0.1):
    for weight in network.parameters():
        weight.add_(size * torch.randn_like(weight))


# --- The actor


def test_lif_matches_snntorch_over_time():
    neuron = snntorch.Leaky(0.3, spike_grad=surrogate.atan(1.5), reset_mechanism="zero")
    currents, weights = (2 * torch.rand(20, 3, 7)).requires_grad_(), torch.randn(20, 3, 7)
    currents.data[0, 0] = 1.0  # exactly at the threshold: no spike and no reset
    ours, theirs, loss, expected = torch.zeros(3, 7), torch.zeros(3, 7), 0, 0
    for current, weight in zip(currents, weights, strict=True):
        ours = 0.3 * std7.reset(ours) + current
        spikes, theirs = neuron(current, theirs)
        assert_close(ours, theirs)
        assert torch.equal(std7.fire(ours, 1.5), spikes) and torch.equal(std7.fire(ours.detach(), 1.5), spikes)
        loss, expected = loss + (std7.fire(ours, 1.5) * weight).sum(), expected + (spikes * weight).sum()
    assert_close(torch.autograd.grad(loss, currents), torch.autograd.grad(expected, currents))


@pytest.mark.parametrize(("batch", "inputs", "pop_dim"), [(1, 1, 1), (9, 3, 5), (64, 11, 32), (3000, 12, 2)])
def test_actor_matches_dense_spikes_forward_and_backward(batch, inputs, pop_dim):
    actor = SpikingActor(inputs, M, pop_dim, 16, beta=0.4, alpha=3.0)
    perturb(actor)
    actor.mean.normal_(), actor.std.uniform_(0.5, 2)
    oracle, x = literal_actor(actor), (3 * torch.randn(batch, inputs)).requires_grad_()
    m, weights = torch.randn(batch, sum(actor.widths)), torch.randn(batch, M)
    outputs = []
    for network in actor, oracle:
        a, m2, _ = network(x, m)
        ((a * weights).mean() + m2.square().mean()).backward()
        outputs.append((a, m2, x.grad))
        x.grad = None
    assert_close(*outputs, rtol=1e-4, atol=1e-5)
    assert_close(actor_tensors(actor, lambda w: w.grad), [w.grad for w in oracle.parameters()], rtol=1e-4, atol=1e-5)
    assert_close(actor.freeze()(x.detach(), m)[:2], outputs[1][:2], rtol=1e-4, atol=1e-5)


def test_population_levels_by_hand():
    actor = SpikingActor(7, 1, 4, 8, 0.2, gain=1.0)  # thresholds at 1/8, 3/8, 5/8 and 7/8
    u = torch.tensor([[0.0, 0.12, 0.13, -0.38, 0.87, 1.0, -1.0]])
    assert actor(u.atanh(), torch.zeros(1, 24))[2].tolist() == [[0, 0, 1, -2, 3, 4, -4]]


def test_frozen_table_follows_loaded_weights_in_a_copy():
    source, frozen = SpikingActor(N, M, 4, 16, 0.2), copy.deepcopy(SpikingActor(N, M, 4, 16, 0.2).freeze())
    frozen.load_state_dict(source.state_dict())
    x, m = torch.randn(8, N), torch.zeros(8, 48)
    assert_close(frozen(x, m), source(x, m))


# --- The update


@pytest.mark.parametrize(("actor_emb", "critic_emb"), ABLATIONS)
def test_updates_match_the_literal_equations(actor_emb, critic_emb):
    """Ten updates across three target copies: losses, priorities, gradients, and every network afterwards."""
    settings = {"target_every": 3, "lr": 1e-2, "membrane_penalty": 0.5, "target_noise": 0.4, "huber_delta": 1.5}
    agent = filled_agent(actor_emb=actor_emb, critic_emb=critic_emb, **settings)
    perturb(agent)  # no two generations alike, so that using the wrong one shows
    agent.target.load_state_dict(agent.target.state_dict())
    with torch.no_grad():
        agent.target.critics.head.weight.mul_(30)  # so that the first clip range is reached
    oracle = literal.Learner(agent.config, N, M)
    sample, sampled = agent.buffer.sample, []
    agent.buffer.sample = lambda draws: sampled.append(sample(draws)) or sampled[-1]
    for update in range(1, 11):
        for ours, theirs, layout in counterparts(agent, oracle):
            copy_into(theirs, layout(ours))  # so that rounding cannot build up
        agent.update()
        expected = oracle.update(agent.buffer[sampled[-1]], agent.noise)
        assert ("actor" in expected) == (update % 2 == 0)
        for name, loss in zip(["encoder", "critic", "actor"], agent.losses, strict=True):
            if name in expected and (name != "encoder" or agent.encoder):
                assert_close(loss, expected[name], rtol=1e-4, atol=1e-5)
        best = torch.zeros(1001).scatter_reduce(0, sampled[-1], expected["priority"], "amax")[sampled[-1]]
        assert_close(agent.buffer.priority[sampled[-1]].float(), best, rtol=1e-4, atol=1e-5)
        assert_close(agent.value_clip.tolist(), [oracle.low, oracle.high], rtol=1e-4, atol=1e-5)
        for ours, theirs, layout in counterparts(agent, oracle):
            assert_close(layout(ours), list(theirs.parameters()), rtol=0, atol=1e-3)
            if next(ours.parameters()).grad is not None:
                gradients = [weight.grad for weight in theirs.parameters()]
                assert_close(layout(ours, lambda w: w.grad), gradients, rtol=1e-3, atol=1e-5)
    assert (agent.encoder is None) == (not actor_emb and not critic_emb)
    assert agent.online.actor.w1.shape == (2, 4, N + 6 * actor_emb, 16)
    assert agent.online.critics.fc1.weight.shape == (2, 16 + 12 * critic_emb, 16)


def test_each_loss_trains_only_its_own_network():
    agent = filled_agent()
    agent.online.actor.bias.data.fill_(0.8)  # a silent layer would pass no gradient to the next one's weights
    b = agent.batch(torch.arange(32))
    zs, y = agent.online.embed(b.s), agent.value_target(b, agent.noise)

    def reached(loss):
        names, weights = zip(*((n, w) for n, w in agent.named_parameters() if w.requires_grad), strict=True)
        gradients = torch.autograd.grad(loss, weights, allow_unused=True)
        return {".".join(n.split(".")[:2]) for n, g in zip(names, gradients, strict=True) if g is not None}

    assert reached(agent.encoder_loss(b)) == {"encoder.f", "encoder.g"}
    assert reached(agent.critic_loss(b, zs, y)[0]) == {"online.critics"}
    before = copy.deepcopy(agent.state_dict())
    agent.descend("actor", agent.actor_gradients(torch.arange(32), zs)[1])
    changed = {name for name, weight in agent.named_parameters() if not torch.equal(weight, before[name])}
    assert changed == {name for name, _ in agent.online.actor.named_parameters(prefix="online.actor")}


def test_noise_is_fresh_for_every_row_dimension_and_update():
    agent, seen = filled_agent(), []
    for _ in range(20):
        agent.update()
        seen.append(agent.noise.clone())
    values = torch.cat(seen).flatten()
    assert len(values.unique()) == len(values) and stats.kstest(values, "norm").pvalue > 0.01


def test_maximum_priority_is_recomputed_at_each_target_copy():
    agent = filled_agent(target_every=2)
    agent.buffer.max_priority.fill_(1000)
    agent.update()
    assert agent.buffer.max_priority == 1000
    agent.update()
    assert 1 < agent.buffer.max_priority == agent.buffer.priority.max() < 1000


def test_input_scaling_comes_from_the_warm_up():
    agent = filled_agent()
    s = agent.buffer.data["s"][:1000]
    s[:, 1], s[:, 2] = 5000 + 300 * s[:, 1], 0
    agent.calibrate()
    scaled = agent.batch(torch.arange(1000)).s
    assert torch.equal(scaled[:, 0], s[:, 0]) and scaled[:, 1].abs().max() < 5
    for actor in agent.online.actor, agent.target.actor:
        z = (scaled - actor.mean[:N]) / actor.std[:N]
        assert_close(z[:, [0, 1]], torch.tensor(stats.zscore(s[:, [0, 1]].numpy())), rtol=2e-3, atol=1e-3)
        assert actor.std[2] == 1 and (actor.mean[N:] == 0).all() and (actor.std[N:] == 1).all()


# --- Speed must not change the numbers


def realistic_agent(**settings):
    """HalfCheetah's sizes, with Q near 1,000 and firing in every layer."""
    torch.manual_seed(0)
    agent = filled_agent(17, 6, emb_dim=64, pop_dim=32, hidden_dim=256, batch_size=256, **settings)
    with torch.no_grad():
        agent.online.critics.head.bias.fill_(1000)
        agent.online.critics.head.weight.mul_(100)
        agent.online.actor.bias.fill_(0.4)
        agent.target.load_state_dict(agent.online.state_dict())
    agent.value_clip.copy_(torch.tensor([0, 2000]))
    agent.draws.copy_(torch.rand(3, 256, 1)), agent.noise.copy_(torch.randn(256, 6))
    agent.accelerate()
    return agent


def assert_same_learning(agent, reference, tolerance):
    results = []
    for each in agent, reference:
        (rows, zs, priority, seen, losses), critic_gradients = each.critic_gradients()
        actor_loss, actor_gradients = each.actor_gradients(rows, zs)
        floats = [priority, seen, losses, actor_loss, *critic_gradients, *actor_gradients]
        assert all(x.dtype == torch.float32 for x in floats)
        results.append([x.cpu() for x in floats])
    for k, (ours, theirs) in enumerate(zip(*results, strict=True)):
        assert (ours - theirs).norm() <= (tolerance / 10 if k < 4 else tolerance) * theirs.norm(), k


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.15)])
def test_compiled_graphs_match_eager_float32(precision, tolerance):
    """They are compiled with fullgraph=True, so a graph break or a host read would fail here."""
    agent = realistic_agent(compile=True, precision=precision)
    assert "critic_gradients" in vars(agent), "it fell back to eager"
    assert_same_learning(agent, realistic_agent(), tolerance)


def test_bfloat16_update_and_acting_agree_on_spikes():
    agent = realistic_agent(precision="bf16")
    policy = agent.new_policy(box_spaces(17, 6), {})
    policy.load_state_dict(agent.policy_weights())
    act, results = agent.online.act, []
    agent.online.act = lambda *inputs: results.append(act(*inputs)) or results[-1]
    rows, zs, *_ = agent.critic_gradients()[0]
    agent.actor_gradients(rows, zs)
    b = agent.batch(rows)
    m2, acting = results[0][1], policy(b.s, b.m)[1]
    assert m2.dtype == torch.float32 and (acting > 1).float().mean() > 0.1
    assert ((m2 > 1) != (acting > 1)).float().mean() < 0.003


def test_a_step_reads_nothing_back_from_its_device(monkeypatch):
    """Meta tensors hold no values, so any host read or value-dependent shape raises."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    agent = filled_agent().to("meta")
    for holder in agent, agent.buffer:
        vars(holder).update({name: x.to("meta") for name, x in vars(holder).items() if isinstance(x, torch.Tensor)})
    agent.buffer.data = {name: x.to("meta") for name, x in agent.buffer.data.items()}
    agent.critic_weights = [*agent.online.critics.parameters(), *agent.encoder.parameters()]
    agent.actor_weights, shapes = list(agent.online.actor.parameters()), {}
    agent.descend = lambda name, gradients: shapes.update({name: [g.shape for g in gradients]})
    agent.step(with_actor=True)
    assert shapes["actor"] == [weight.shape for weight in agent.actor_weights]


def test_without_a_compiler_the_default_command_still_trains(tmp_path):
    command = [sys.executable, std7.__file__, "--env", "Pendulum-v1", "--max-episode-steps", "20", "--steps", "60"]
    hidden = {"CXX": str(tmp_path / "no-such-compiler"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    done = subprocess.run(
        [*command, "--start-steps", "20"], cwd=tmp_path, env=os.environ | hidden, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    (line,) = [line for line in done.stdout.splitlines() if "slower" in line]
    assert "C++ compiler" in line


# --- Replay


@pytest.mark.parametrize("seed", range(25))
def test_buffer_matches_a_list_of_whole_transitions(seed):
    """Odd capacities, wrap-around, and episodes from one step to longer than the ring."""
    random = np.random.default_rng(seed)
    capacity = int(random.choice([1, 2, 7, 31, 33, 1023, 1025]))
    buffer, kept = LAPBuffer(capacity, N, M, 3), []
    for _ in range(12):
        episode = random_episode(int(random.choice([1, 2, 5, capacity, capacity + 1, 2 * capacity + 3])), 3)
        episode.r[:] = buffer.added + torch.arange(len(episode.r))  # the reward names the transition
        buffer.add(episode)
        kept += zip(*episode, strict=True)
        if random.random() < 0.3:
            state, buffer = buffer.state_dict(), LAPBuffer(capacity, N, M, 3)
            buffer.load_state_dict(state)
        draws = torch.rand(3, 64, 1)
        draws[:, 0], draws[:, 1] = 0, 1 - 2**-24  # the extremes must not reach an empty row
        rows = buffer.sample(draws)
        b = buffer[rows]
        assert b.r.min() >= len(kept) - capacity and (buffer.priority > 0).sum() == min(capacity, len(kept))
        want = Batch(*map(torch.stack, zip(*(kept[int(k)] for k in b.r), strict=True)))
        assert_close(b[:5], want[:5], rtol=0, atol=0)
        assert_close([b.m, b.m2], [m * (m <= 1) for m in (want.m, want.m2)], rtol=1e-3, atol=1e-6)
        buffer.set_priority(rows, 1 + 9 * torch.rand(64))
        assert_close(buffer.top.sum(), buffer.priority.sum())


def test_sampling_frequencies_follow_equation_4():
    buffer, priority = LAPBuffer(2500, N, M, 3), 1 + 20 * torch.rand(2100) ** 4
    buffer.add(random_episode(2100, 3))
    buffer.set_priority(torch.arange(2100), priority)
    counts = buffer.sample(torch.rand(3, 200_000, 1)).bincount(minlength=2100)
    assert stats.chisquare(counts, 200_000 * priority.double() / priority.double().sum()).pvalue > 0.01
    buffer.add(random_episode(1, 3))
    assert buffer.priority[2100] == priority.max()


def test_a_membrane_just_over_the_threshold_still_counts_as_fired():
    buffer, m2 = LAPBuffer(4, N, M, 3), torch.tensor([[1.0001, 0.9999, -1e6]] * 2)
    buffer.add(random_episode(2, 3)._replace(m2=m2))
    assert std7.reset(buffer[torch.tensor([1])].m).tolist() == [[0, 1, -65504]]


def test_a_million_ant_steps_fit_in_3_gb():
    buffer = LAPBuffer(1_000_000, 105, 8, 2 * 256 + 2 * 8 * 32, device="meta")  # Ant-v5, the larger one
    assert sum(x.nbytes for x in [*buffer.data.values(), buffer.priority, buffer.sums]) < 3e9


def test_stored_membranes_reproduce_the_actions_taken():
    config = Config(env="Pendulum-v1", max_episode_steps=50, steps=150, start_steps=0, exploration_noise=0, beta=0.9)
    agent = Agent(config, 3, 1)
    agent.online.actor.bias.data.fill_(0.2)
    run = std7.Run(config, [std7.open_env(config)], agent, {})
    for _ in range(3):
        run.absorb(run.play())
    b = agent.batch(torch.arange(150))
    a, m2, _ = agent.online.act(b.s, agent.online.embed(b.s), b.m)
    forgetful = agent.online.act(b.s, agent.online.embed(b.s), 0 * b.m)[0]
    assert ((a - b.a).abs() < 1e-5).float().mean() > 0.9 > 0.2 > ((forgetful - b.a).abs() < 1e-5).float().mean()
    assert (b.m[[0, 50, 100]] == 0).all() and (b.m[51] != 0).any()
    assert_close(std7.reset(m2[[0, 50, 100]]), b.m2[[0, 50, 100]], rtol=1e-3, atol=1e-4)


# --- Policy checkpoints


def test_checkpoint_rule_on_scripted_returns():
    rule = CheckpointRule()
    assert [rule.judge(r) for r in (10, 5, 10, 100, 99)] == ["keep", "drop", "keep", "keep", "drop"]
    rule.lengthen(3, 0.9)  # the bar falls to 90
    assert [rule.judge(r) for r in (95, 89)] == ["play on", "drop"]
    assert [rule.judge(r) for r in (200, 92, 300)] == ["play on", "play on", "keep"]
    assert [rule.judge(r) for r in (91, 93, 93, 93)] == ["drop", "play on", "play on", "keep"]


def test_the_switch_lowers_a_negative_bar_too():
    rule = CheckpointRule(best_worst=-100)
    rule.lengthen(1, 0.9)
    assert [rule.judge(r) for r in (-111, -109)] == ["drop", "keep"]


# --- Energy


@pytest.mark.parametrize(
    ("obs_dim", "action_dim", "f_macs", "td7_macs"),
    [(27, 8, 88_832, 343_552), (17, 6, 86_272, 337_920), (11, 3, 84_736, 334_080)],
)
def test_mac_counts(obs_dim, action_dim, f_macs, td7_macs):
    silent = dict.fromkeys(std7.RATES, 0.0)
    energy = std7.estimate_energy(Policy(box_spaces(obs_dim, action_dim), 64, 32, 256, 0.2), silent)
    assert energy["macs"] == f_macs and energy["nj"] == pytest.approx(f_macs * 3.97e-3)
    assert energy["td7_nj"] == pytest.approx(td7_macs * 3.97e-3)
    assert energy["td3_nj"] == pytest.approx((obs_dim * 256 + 256 * 256 + 256 * action_dim) * 3.97e-3)
    assert std7.estimate_energy(Policy(box_spaces(obs_dim, action_dim), 0, 32, 256, 0.2), silent)["nj"] == 0


def test_evaluation_matches_one_episode_at_a_time_and_a_count_of_spikes():
    config = Config(env="Hopper-v4")
    with std7.running(config, None, 2) as envs:
        policy = Policy(Spaces.of(envs[0]), 0, 4, 32, 0.5)
        policy.actor.bias.fill_(0.3)
        returns, rates = std7.evaluate(policy, envs, 3, seed=7)
        oracle, expected, counts, lengths = literal_actor(policy.actor, 3), [], np.zeros(4), []
        for episode in range(3):
            env = gym.wrappers.RecordEpisodeStatistics(envs[0])
            s, info = env.reset(seed=int(std7.episode_random(7, True, episode).integers(2**31)))
            m = torch.zeros(1, policy.state_dim)
            while "episode" not in info:
                a, m, spikes = oracle(torch.tensor(s[None]).float(), m.detach())
                counts += [layer.sum().item() for layer in spikes]
                s, *_, info = env.step(a[0].detach().numpy())
            expected.append(info["episode"]["r"]), lengths.append(info["episode"]["l"])
    assert len(set(lengths)) > 1 and counts.min() > 0
    assert returns == pytest.approx(expected, rel=1e-4)
    sops = counts[:3] @ [32, 32, 24] / sum(lengths)  # each spike reaches every neuron of the next layer
    energy = std7.estimate_energy(policy, rates)
    assert math.isclose(energy["sops"], sops, rel_tol=1e-5) and math.isclose(energy["nj"], sops * 77e-6, rel_tol=1e-5)
    assert rates["fc3"] == pytest.approx(counts[3] / sum(lengths) / 24)
