"""The policies in results/policies, against their runs and against readers that we did not write.

`pytest -q -s tools/test_shipped.py` prints the figures that docs/deploying.md quotes.
"""

import json
import shutil

import numpy as np
import pytest
import torch

from spiking_td7 import RATES, Config, Policy, assess, estimate_energy, policy_envs
from test_spiking_td7 import literal_actor
from test_training import ROOT, empty_folder, evals  # noqa: F401
from tools import literal
from tools.runs import TASKS
from tools.test_deploy import documented_host

POLICIES = ROOT / "results/policies"


def play(policy, act, seed):
    """The observations and the return of one episode, driven by `act`."""
    with policy_envs(policy, Config(eval_episodes=1)) as (env,):
        observations, total, ends = [env.reset(seed=seed)[0]], 0, [False]
        while not any(ends):
            observation, reward, *ends, _ = env.step(act(observations[-1]))
            observations, total = [*observations, observation], total + reward
    return observations[:-1], total


def recorded(policy, seed):
    """The same, driven by the policy, and its membranes on each step."""
    membranes = [None]

    def act(observation):
        action, m = policy.predict(observation, membranes[-1])
        membranes.append(m)
        return action

    return *play(policy, act, seed), np.concatenate(membranes[1:])


@pytest.mark.parametrize("task", TASKS)
def test_a_policy_and_its_student_score_what_was_reported(task):
    (run,) = (ROOT / "results/main" / task).glob("*/seed0")
    student = json.loads((POLICIES / f"{task}-student.json").read_text())["student"]
    reported = {
        task: (float(evals(run)[-1]["return_mean"]), json.loads((run / "energy.json").read_text())["nj"]),
        f"{task}-student": (np.mean(student["returns"]), student["energy"]["nj"]),
    }
    for name, (mean, nj) in reported.items():
        returns, energy = assess(Policy.load(POLICIES / f"{name}.pt"), Config())
        # Another processor's rounding plays other episodes, and the robot may fall in some: hence the best of them.
        assert 0.95 < max(returns) / mean < 1.4 and energy["nj"] == pytest.approx(nj, rel=0.2)
        if name == "Hopper-v4":  # steady enough for its mean to be held too
            assert np.mean(returns) == pytest.approx(mean, rel=0.15)


@pytest.mark.parametrize("name", ["Hopper-v4", "Hopper-v4-student"])
@torch.no_grad()
def test_snntorch_gives_the_exports_spikes_and_return(name):
    policy = Policy.load(shutil.copy(POLICIES / f"{name}.pt", "policy.pt"))
    docs, ours, theirs = documented_host(), [recorded(policy, seed) for seed in range(3)], []
    for seed in range(3):
        docs["start_episode"]()
        theirs.append(play(policy, docs["act"], seed)[1])
    docs["start_episode"]()
    (observations, _, membranes), spikes = ours[0], []
    for module in docs["network"].modules():
        if hasattr(module, "reset_mem"):
            module.register_forward_hook(lambda _, __, output: spikes.append(output[0].flatten()))
    for observation in observations:
        docs["act"](observation)
    flipped = torch.cat(spikes).view(membranes.shape).numpy() != (membranes > 1)
    returns = [total for _, total, _ in ours]
    print(f"{name}: {flipped.sum()} of {flipped.size} differ; returns {np.round(returns)} and {np.round(theirs)}")
    assert flipped.mean() < 1e-3 and np.median(theirs) == pytest.approx(np.median(returns), rel=0.05)


@torch.no_grad()
def test_neurobench_counts_the_same_operations():
    """NeuroBench sees only nn.Linear modules that are called, so it gets the policy as a dense network."""
    models = pytest.importorskip("neurobench.models", reason="needs: pip install neurobench")
    count = pytest.importorskip("neurobench.metrics.workload").SynapticOperations()
    policy = Policy.load(POLICIES / "Hopper-v4.pt")
    dense = torch.nn.ModuleDict({"f": literal.mlp(11, 256, 16), "actor": literal_actor(policy.actor, 3)})
    dense.f.load_state_dict(dict(zip(dense.f.state_dict(), policy.f.state_dict().values(), strict=True)))
    model, m, rates = models.TorchModel(dense), torch.zeros(1, policy.state_dim), []
    model.register_hooks()
    for s in torch.tensor(np.array(recorded(policy, 0)[0])).float().split(1):
        rates.append(policy.firing_rates(*policy(s, m)[1:])[0].tolist())
        x = (s - policy.center) / policy.scale
        a, m, _ = dense.actor(torch.cat([x, literal.normalise(dense.f(x))], dim=1), m)
        theirs = count(model, a, (s, None))  # the mean so far
        model.reset_hooks()
    ours = estimate_energy(policy, dict(zip(RATES, np.mean(rates, axis=0), strict=True)))
    print(f"Ours: {ours['macs']} MACs and {ours['sops']:.1f} SOPs. NeuroBench: {theirs}")
    assert [theirs["Effective_MACs"], theirs["Effective_ACs"]] == pytest.approx([ours["macs"], ours["sops"]], rel=1e-3)
