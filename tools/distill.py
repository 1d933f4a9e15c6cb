"""Copy a trained policy into a spiking actor with no embedding, and so no ANN layer. Our extension, not the paper's.

python -m tools.distill policy.pt
"""

import hashlib
import math
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import psutil
import torch
import tyro
from scipy.stats import trim_mean
from torch import Tensor

from spiking_td7 import (
    NJ_PER_MAC,
    NJ_PER_SOP,
    RATES,
    Config,
    Int,
    Kwargs,
    Policy,
    command_line,
    env_reset,
    env_step,
    episode_random,
    estimate_energy,
    evaluate,
    flag,
    policy_envs,
    require,
    summary,
    write_file,
)
from tools.lessons import KEPT_ROUNDS, Imitation, Practice, Round
from tools.paths import UserPath, require_new
from tools.student import Student

CANDIDATES = 3  # the student is chosen among this many last rounds of imitation, and of practice
PRACTICE_NOISE = 0.1  # SD of the noise on its actions


@dataclass
class Distill:
    """Teach a fully spiking student, choose it on one set of episodes, and report it on another."""

    teacher: tyro.conf.Positional[UserPath]  # a policy.pt
    out: UserPath | None = None  # TEACHER-student.pt by default; the figures go beside it, as .json
    env: str | None = None  # needed only if the teacher's environment is in a module of yours
    env_kwargs: Kwargs = field(default_factory=dict)  # changes to the teacher's
    seed: Int = 0
    pop_dim: Int = 32  # the student's population size
    hidden_dim: int = 512  # the width of its two hidden layers
    max_nj: float | None = None  # the energy per action to stay under, 1% of TD7's by default
    rounds: int = 30  # of imitation; the teacher drives the first, and the student the rest
    practice_rounds: int | None = None  # if imitation leaves it short of the teacher; five times --rounds by default
    round_steps: int = 1_000  # in each of ten environments
    restart_every: int | None = None  # steps between forced resets, for robots that get stuck without ending an episode
    updates: int = 1_500  # after each round of imitation
    lr: float = 4e-3  # imitation's, which falls in a straight line to zero
    noise: float = 0.05  # SD of the noise on the driver's actions, in imitation
    firing_penalty: float = 0.0  # weight of the LIF layers' mean firing rate
    test_episodes: int = 50  # for the report, of student and teacher alike

    def __post_init__(self) -> None:
        for name in "hidden_dim", "rounds", "round_steps", "restart_every", "updates", "test_episodes":
            require(getattr(self, name) is None or getattr(self, name) > 0, f"{flag(name)} must be at least 1")
        for name in "noise", "firing_penalty":
            require(0 <= getattr(self, name) < math.inf, f"{flag(name)} must be a finite number, 0 or more")
        require((self.practice_rounds or 0) >= 0, "--practice-rounds must be 0 or more")
        require(self.max_nj is None or 0 < self.max_nj < math.inf, "--max-nj must be a finite number above 0")
        self.config = Config(env=self.env, env_kwargs=self.env_kwargs, seed=self.seed, pop_dim=self.pop_dim, lr=self.lr)
        self.seed, self.pop_dim = self.config.seed, self.config.pop_dim
        require(self.teacher.is_file(), f"there is no policy file at {self.teacher}")

    @property
    def student(self) -> Path:
        return self.out or self.teacher.with_name(f"{self.teacher.stem}-student.pt")

    @property
    def round_rows(self) -> int:
        return self.round_steps * self.config.eval_episodes  # an environment for each of those ten episodes

    def budget(self, teacher: Policy) -> float:
        return self.max_nj or estimate_energy(teacher, dict.fromkeys(RATES, 0.0))["td7_nj"] / 100

    def settings(self) -> dict[str, Any]:
        """All that decides the student. The teacher is named by its SHA-256, which survives a move."""
        plain = {name: value for name, value in asdict(self).items() if name != "out"}
        return plain | {"teacher": hashlib.sha256(self.teacher.read_bytes()).hexdigest()}


@torch.no_grad()
def collect(d: Distill, turn: int, driver: Policy, envs: list[gym.Env], sd: float, usual: Tensor | None) -> Round:
    """A round of play, with noise of SD `sd` on the actions.

    An episode restarts when an observation leaves the range of the `usual` ones by more than that range's width.
    Otherwise a robot that has fallen, in a task that plays on, would fill the round with states that teach nothing.
    """
    random, spaces, rows = episode_random(d.seed, False, turn), driver.spaces, []
    low, high = (0.0, 0.0) if usual is None else (usual.amin(0).numpy(), usual.amax(0).numpy())
    middle, reach = (low + high) / 2, np.where(high > low, 1.5 * (high - low), np.inf)
    s, m = np.stack([env_reset(env, spaces, random) for env in envs]), torch.zeros(len(envs), driver.state_dim)
    for step in range(1, d.round_steps + 1):
        a, m, _ = driver(torch.from_numpy(s), m)
        noise = random.standard_normal(a.shape, np.float32)
        steps = map(env_step, envs, [spaces] * len(envs), (a.numpy() + sd * noise).clip(-1, 1))
        s2, r, terminated, truncated = map(np.array, zip(*steps, strict=True))
        astray = (abs(s2 - middle) > reach).any(1)
        restarted = terminated | truncated | astray | bool(d.restart_every and step % d.restart_every == 0)
        rows.append((s, noise, r.astype(np.float32), s2, terminated, astray, restarted))
        s = s2.copy()
        for k in np.flatnonzero(restarted):
            s[k], m[k] = env_reset(envs[k], spaces, random), 0
    return Round(*(torch.from_numpy(np.stack(column)) for column in zip(*rows, strict=True)))


def check_memory(d: Distill, teacher: Policy) -> None:
    """Refuse a student that needs more than is free: the kept rounds, a round being gathered, and the weights."""
    N, M, P, H = teacher.spaces.obs_dim, teacher.spaces.action_dim, d.pop_dim, d.hidden_dim
    rows = d.round_rows * (8 * (KEPT_ROUNDS + 5) * (N + M) + 1_500)
    need = rows + 24 * H * (2 * N * P + H + 2 * M * P)
    free, advice = psutil.virtual_memory().available, "lower --round-steps, --pop-dim or --hidden-dim"
    require(need < free, f"this needs about {need / 1e9:,.1f} GB of memory and {free / 1e9:.1f} is free: {advice}")


class Candidate(NamedTuple):
    within_budget: bool
    score: float  # the mean of the middle half of its returns, which one fall does not move
    policy: Policy


def audition(d: Distill, policy: Policy, envs: list[gym.Env]) -> Candidate:
    returns, rates = evaluate(policy, envs, 20, d.seed + 1)
    return Candidate(estimate_energy(policy, rates)["nj"] <= d.budget(policy), trim_mean(returns, 0.25), policy)


def penalty(firing_penalty: float, budget: float, P: int, H: int, M: int, spikes: Tensor) -> Tensor:
    nj = NJ_PER_SOP * (H * (spikes[0] + spikes[1]) + 2 * M * P * spikes[2])
    excess = (nj / budget - 0.95).relu()  # the margin is for states that differ from those it learns on
    return 0.1 * excess + firing_penalty * spikes[1:].sum() / (2 * H + 2 * M * P)


def teach(d: Distill, teacher: Policy, envs: list[gym.Env]) -> Policy:
    shown, candidates = collect(d, 0, teacher, envs, d.noise, None), []
    usual = shown.s[:, shown.r.sum(0) >= shown.r.sum(0).median()].flatten(0, 1)  # a teacher may fall too
    student = Student(usual, teacher.spaces.action_dim, d.pop_dim, d.hidden_dim)
    cost = partial(penalty, d.firing_penalty, d.budget(teacher), d.pop_dim, d.hidden_dim, teacher.spaces.action_dim)

    def take(lesson: Imitation | Practice, turns: range, sd: float) -> None:
        for turn in turns:
            played = collect(d, turn, student.unfold(teacher), envs, sd, usual) if turn else shown
            lesson.learn(played)
            finite = all(weight.isfinite().all() for weight in student.parameters())
            require(finite, f"the weights are not finite in round {turn + 1}: lower --lr")
            line = f"{type(lesson).__name__}, round {turn + 1} of {turns.stop}: {played.r.mean():.2f} reward a step"
            if turn in turns[-CANDIDATES:]:
                candidates.append(audition(d, student.unfold(teacher), envs))
                line += f", return {candidates[-1].score:.1f}"
            print(line, flush=True)

    take(Imitation(student, teacher, cost, d.lr, d.rounds, d.updates), range(d.rounds), d.noise)
    if rounds := 5 * d.rounds if d.practice_rounds is None else d.practice_rounds:
        aim = audition(d, teacher, envs).score
        if not any(c.within_budget and c.score >= aim - abs(aim) / 100 for c in candidates):
            take(Practice(student, cost, rounds, shown), range(d.rounds, d.rounds + rounds), PRACTICE_NOISE)
    best = max(candidates, key=lambda candidate: candidate[:2])
    if not best.within_budget:
        print(f"No student came under {d.budget(teacher):.3g} nJ: lower --hidden-dim or --pop-dim, or raise --rounds")
    return best.policy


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
