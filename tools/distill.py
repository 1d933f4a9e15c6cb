"""Copy a trained policy into a spiking actor with no embedding, and so no ANN layer. Our extension, not the paper's.

python -m tools.distill policy.pt
"""

import copy
import hashlib
import math
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import psutil
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor

from spiking_td7 import (
    NJ_PER_MAC,
    NJ_PER_SOP,
    Config,
    Int,
    Kwargs,
    Policy,
    SpikingActor,
    command_line,
    env_reset,
    env_step,
    episode_random,
    estimate_energy,
    evaluate,
    fire,
    flag,
    policy_envs,
    require,
    reset,
    summary,
    write_file,
)
from tools.paths import UserPath, require_new


@dataclass
class Distill:
    """Teach a fully spiking student by DAgger, choose it on one set of episodes, and report it on another."""

    teacher: tyro.conf.Positional[UserPath]  # a policy.pt
    out: UserPath | None = None  # TEACHER-student.pt by default; the figures go beside it, as .json
    env: str | None = None  # needed only if the teacher's environment is in a module of yours
    env_kwargs: Kwargs = field(default_factory=dict)  # changes to the teacher's
    seed: Int = 0
    pop_dim: Int = 32  # the student's population size
    hidden_dim: int | None = None  # the width of its two hidden layers, the teacher's by default
    rounds: int = 20  # the teacher drives the first, and the student the rest
    round_steps: int = 1_000  # in each of ten environments
    restart_every: int | None = None  # steps between forced resets, for robots that get stuck without ending an episode
    updates: int = 1_500  # after each round
    lr: float = 1e-3  # Adam's, which falls in a straight line to zero
    noise: float = 0.05  # SD of the noise on the driver's actions
    membrane_penalty: float = 1e-4  # weight of L_m
    firing_penalty: float = 0.0  # weight of the LIF layers' mean firing rate
    test_episodes: int = 50  # for the report, of student and teacher alike

    def __post_init__(self) -> None:
        for name in "hidden_dim", "rounds", "round_steps", "restart_every", "updates", "test_episodes":
            require(getattr(self, name) is None or getattr(self, name) > 0, f"{flag(name)} must be at least 1")
        for name in "noise", "membrane_penalty", "firing_penalty":
            require(0 <= getattr(self, name) < math.inf, f"{flag(name)} must be a finite number, 0 or more")
        self.config = Config(env=self.env, env_kwargs=self.env_kwargs, seed=self.seed, pop_dim=self.pop_dim, lr=self.lr)
        self.seed, self.pop_dim = self.config.seed, self.config.pop_dim
        require(self.teacher.is_file(), f"there is no policy file at {self.teacher}")

    @property
    def student(self) -> Path:
        return self.out or self.teacher.with_name(f"{self.teacher.stem}-student.pt")

    @property
    def round_rows(self) -> int:
        return self.round_steps * self.config.eval_episodes  # an environment for each of those ten episodes

    def width(self, teacher: Policy) -> int:
        return self.hidden_dim or int(teacher.sizes["hidden_dim"])

    def settings(self) -> dict[str, Any]:
        """All that decides the student. The teacher is named by its SHA-256, which survives a move."""
        plain = {name: value for name, value in asdict(self).items() if name != "out"}
        return plain | {"teacher": hashlib.sha256(self.teacher.read_bytes()).hexdigest()}


@torch.no_grad()
def collect(d: Distill, turn: int, teacher: Policy, student: Policy, envs: list[gym.Env]) -> list[Tensor]:
    """One round: observations, the student's membranes on meeting them, and the teacher's actions."""
    random, spaces, rows = episode_random(d.seed, False, turn), teacher.spaces, []
    s = np.stack([env_reset(env, spaces, random) for env in envs])
    m_teacher, m_student = (torch.zeros(len(envs), policy.state_dim) for policy in (teacher, student))
    for step in range(1, d.round_steps + 1):
        seen = torch.tensor(s)
        label, m_teacher, _ = teacher(seen, m_teacher)
        rows.append((seen, reset(m_student).half(), label))
        a, m_student, _ = student(seen, m_student)
        actions = (a if turn else label).numpy() + random.normal(0, d.noise, a.shape)
        for k, env in enumerate(envs):
            s[k], _, terminated, truncated = env_step(env, spaces, actions[k].clip(-1, 1))
            if terminated or truncated or (d.restart_every and step % d.restart_every == 0):
                s[k], m_teacher[k], m_student[k] = env_reset(env, spaces, random), 0, 0
    return [torch.cat(column) for column in zip(*rows, strict=True)]


def check_memory(d: Distill, teacher: Policy) -> None:
    """Refuse a student that needs more than is free: every round's rows, a round being gathered, and the weights."""
    N, M, P, H = teacher.spaces.obs_dim, teacher.spaces.action_dim, d.pop_dim, d.width(teacher)
    need = (d.rounds + 2) * d.round_rows * 4 * (N + M + H + M * P) + 48 * H * (2 * N * P + H + 2 * M * P)
    free, advice = psutil.virtual_memory().available, "lower --rounds, --round-steps, --pop-dim or --hidden-dim"
    require(need < free, f"this needs about {need / 1e9:,.1f} GB of memory and {free / 1e9:.1f} is free: {advice}")


def teach(d: Distill, teacher: Policy, envs: list[gym.Env]) -> Policy:
    spaces, H, beta = teacher.spaces, d.width(teacher), teacher.sizes["beta"]
    actor = SpikingActor(spaces.obs_dim, spaces.action_dim, d.pop_dim, H, beta)
    student = best = Policy(spaces, 0, d.pop_dim, H, beta, teacher.task)
    adam = torch.optim.Adam(actor.parameters(), d.lr, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(adam, 1, 0, d.rounds * d.updates)
    best_return = -math.inf
    empty = partial(torch.empty, d.rounds, d.round_rows)
    stored = empty(spaces.obs_dim), empty(student.state_dim, dtype=torch.float16), empty(spaces.action_dim)
    for turn in range(d.rounds):
        for column, new in zip(stored, collect(d, turn, teacher, student, envs), strict=True):
            column[turn] = new
        s, m, label = (column[: turn + 1].flatten(0, 1) for column in stored)
        if turn == 0:
            std = s.std(0, correction=0)
            actor.mean[:], actor.std[:] = s.mean(0), torch.where(std > 0, std + 1e-3, 1)
        for rows in torch.randint(len(s), (d.updates, 256)):
            a, m2, _ = actor(s[rows], m[rows].float())
            loss = F.mse_loss(a, label[rows]) + d.membrane_penalty * m2.square().mean()
            if d.firing_penalty:
                loss = loss + d.firing_penalty * fire(m2, actor.alpha).mean()
            adam.zero_grad()
            loss.backward()
            adam.step()
            schedule.step()
        require(loss.isfinite(), f"the loss is not finite in round {turn + 1}: lower --lr")
        student.actor.load_state_dict(actor.state_dict())
        score = float(np.mean(evaluate(student, envs, 20, d.seed + 1)[0]))
        print(f"round {turn + 1} of {d.rounds}: loss {loss.item():.4f}, return {score:.1f}", flush=True)
        if score > best_return:
            best, best_return = copy.deepcopy(student), score
    return best


def coder_operations(policy: Policy, rates: dict[str, float]) -> dict[str, dict[str, float]]:
    """What the paper's formula leaves out. A comparison or an addition is priced as a SOP, and a tanh as a MAC."""
    D, P, M = len(policy.actor.gain), policy.actor.pop_dim, policy.spaces.action_dim
    counts = {"encoder": (2 * D, 2 * D * P), "decoder": (M, rates["fc3"] * 2 * M * P)}
    return {
        name: {"macs": macs, "sops": sops, "nj": macs * NJ_PER_MAC + sops * NJ_PER_SOP}
        for name, (macs, sops) in counts.items()
    }


def measure(d: Distill, name: str, policy: Policy, envs: list[gym.Env]) -> dict[str, Any]:
    returns, rates = evaluate(policy, envs, d.test_episodes, d.seed + 2)
    energy, coders = estimate_energy(policy, rates), coder_operations(policy, rates)
    print(f"\nThe {name}\n{summary(returns, energy)}")
    print("  Not counted above:", ", ".join(f"{part} {row['nj']:.2f} nJ" for part, row in coders.items()))
    return {"returns": returns, "energy": energy, **coders}


def distill(d: Distill, teacher_figures: dict[str, Any] | None = None) -> dict[str, Any]:
    """`teacher_figures`, from another student's report on the same episodes, saves playing them again."""
    teacher, report = Policy.load(d.teacher), {"settings": d.settings()}
    require_new(d.student, [".pt"], beside=".json")
    check_memory(d, teacher)
    with policy_envs(teacher, d.config) as envs, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(d.seed)
        student = teach(d, teacher, envs)
        student.save(d.student)  # before the long evaluations, so that stopping them does not lose it
        report["teacher"] = teacher_figures or measure(d, "teacher", teacher, envs)
        report["student"] = measure(d, "student", student, envs)
    write_file(d.student.with_suffix(".json"), report)
    print(f"\nWrote {d.student} and {d.student.with_suffix('.json')}")
    return report


if __name__ == "__main__":
    with command_line():
        distill(tyro.cli(Distill))
