"""The two ways in which `tools.distill`'s student learns from a round of play: imitation, then practice."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from spiking_td7 import MLP, Policy
from tools.student import Student

KEPT_ROUNDS = 12  # imitation replays this many of the student's newest rounds, beside the teacher's
DISCOUNT, TRACE = 0.98, 0.85  # practice's gamma and lambda

Penalty = Callable[[Tensor], Tensor]  # the student's spike counts -> what they add to its loss


class Round(NamedTuple):
    """Each is [step, environment, ...]."""

    s: Tensor
    noise: Tensor  # standard normal; a multiple of it was added to the action
    r: Tensor
    s2: Tensor
    terminated: Tensor
    astray: Tensor  # s2 is far from the states that the teacher meets
    restarted: Tensor  # for either of those reasons, or at a time limit


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@torch.no_grad()
def labelled(teacher: Policy, played: Round) -> tuple[Tensor, Tensor]:
    """The round's states, and what the teacher would have done in each, had it watched the episode so far."""
    m, labels = torch.zeros(played.s.shape[1], teacher.state_dim), []
    for s, restarted in zip(played.s, played.restarted, strict=True):
        a, m, _ = teacher(s, m)
        labels.append(a)
        m[restarted] = 0
    return played.s.flatten(0, 1), torch.cat(labels)


class Imitation:
    """DAgger: squared error against the teacher's actions, at a rate that falls in a straight line to zero."""

    def __init__(self, student: Student, teacher: Policy, penalty: Penalty, lr: float, rounds: int, updates: int):
        self.student, self.teacher, self.penalty, self.updates = student, teacher, penalty, updates
        groups: list[dict[str, Any]] = [
            {"params": student.weights()},
            {"params": student.coders(), "weight_decay": 0.0},
        ]
        self.adam = torch.optim.AdamW(groups, lr, betas=(0.9, 0.99), weight_decay=0.02, fused=True)
        self.schedule = LambdaLR(self.adam, lambda update: 1 - update / (rounds * updates))
        self.first: list[tuple[Tensor, Tensor]] = []
        self.recent: deque[tuple[Tensor, Tensor]] = deque(maxlen=KEPT_ROUNDS)

    def learn(self, played: Round) -> None:
        (self.recent if self.first else self.first).append(labelled(self.teacher, played))
        s, label = (torch.cat(column) for column in zip(*self.first, *self.recent, strict=True))
        for _ in range(self.updates):
            rows = torch.randint(len(s), (256,))
            a, spikes = self.student(s[rows])
            descend(self.adam, F.mse_loss(a, label[rows]) + self.penalty(spikes))
            self.schedule.step()


def advantages(played: Round, v: Tensor, v2: Tensor) -> Tensor:
    """Generalised advantages, from the values of s and s2. Going astray is priced as the worst reward for ever."""
    v2 = v2.masked_fill(played.astray, played.r.min() / (1 - DISCOUNT)).masked_fill(played.terminated, 0)
    advantage = played.r + DISCOUNT * v2 - v
    for step in reversed(range(len(v) - 1)):
        advantage[step] += DISCOUNT * TRACE * advantage[step + 1] * ~played.restarted[step]
    return advantage


class Practice:
    """A policy gradient on the task's own reward, with one pass over each round.

    It has no ratio to clip, as PPO has: any update redraws the rounding in every layer, which would swamp it.
    """

    def __init__(self, student: Student, penalty: Penalty, rounds: int, shown: Round) -> None:
        self.student, self.penalty, self.critic = student, penalty, MLP(len(student.mean), 128, 1)
        self.center, self.scale = shown.r.mean() / (1 - DISCOUNT), 15 * shown.r.std(correction=0)  # of the values
        self.critic_adam = torch.optim.Adam(self.critic.parameters(), 2e-3, fused=True)
        self.adam = torch.optim.Adam(student.parameters(), 1e-4, fused=True)
        # The rate rises while the critic learns, and falls to zero over the second half.
        self.schedule = LambdaLR(self.adam, lambda turn: min(10 * turn / rounds, 1, 2 - 2 * turn / rounds))

    def value(self, s: Tensor) -> Tensor:
        return self.center + self.scale * self.critic((s - self.student.mean) / self.student.std)[..., 0]

    def learn(self, played: Round) -> None:
        with torch.no_grad():
            v = self.value(played.s)
            advantage = advantages(played, v, self.value(played.s2))
        s, noise, target, advantage = (x.flatten(0, 1) for x in (played.s, played.noise, v + advantage, advantage))
        for rows in torch.randint(len(s), (100, 256)):
            descend(self.critic_adam, F.mse_loss(self.value(s[rows]), target[rows]))
        weight = F.layer_norm(advantage, advantage.shape, eps=1e-20).clamp(-3, 3)
        for rows in torch.randperm(len(s)).split(1_000):
            a, spikes = self.student(s[rows])
            descend(self.adam, self.penalty(spikes) - (a * noise[rows] * weight[rows, None]).mean())
        self.schedule.step()
