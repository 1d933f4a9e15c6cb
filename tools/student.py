"""The network that `tools.distill` trains: a small quantised ANN that unfolds, exactly, into a spiking actor.

A unit is four neurons with the same weights and thresholds one apart, so its spike count is a ReLU rounded to 0..4.
The neurons keep nothing between actions (beta = 0). Axes are the script's, and U is a layer's units.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from spiking_td7 import THRESHOLD, Policy

GROUP = 4  # neurons in a unit, and spikes for an activation of 1
KNOTS = torch.linspace(-1.5, 1.5, 7)  # the z-scores at which the first layer may bend


class SpikeCount(torch.autograd.Function):
    """How many of a unit's neurons fire. Its gradient is the sum of their triangular surrogates."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, neurons: Tensor) -> Tensor:
        ctx.save_for_backward(z, neurons)
        return z.round().clamp_(min=0).minimum(neurons)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        z, neurons = ctx.saved_tensors
        return (z.minimum(neurons - z) + 0.5).clamp_(0, 1).mul_(grad), None


class Student(nn.Module):
    def __init__(self, s: Tensor, action_dim: int, pop_dim: int, hidden_dim: int) -> None:
        """The observations `s` set the input scaling."""
        super().__init__()
        N, M, P, H = s.shape[1], action_dim, pop_dim, hidden_dim
        self.pop_dim, self.mean = P, s.median(0).values  # the median, since an input's spikes grow with its distance
        self.std = torch.where(s.amax(0) > s.amin(0), s.std(0, correction=0), 1)
        self.log_gain = nn.Parameter(torch.full((N,), math.log(0.3)))

        # Each neuron's place in its unit, layer by layer. A layer's or a population's last unit may be short.
        self.ranks = [torch.arange(H) % GROUP] * 2 + [(torch.arange(P) % GROUP).repeat(2 * M)]
        self.units = [(rank == 0).cumsum(0) - 1 for rank in self.ranks]
        self.neurons = [unit.bincount().float() for unit in self.units]
        U, outputs = len(self.neurons[0]), len(self.neurons[2])
        self.fc1, self.fc2, self.fc3 = nn.Linear(N, U), nn.Linear(U, U), nn.Linear(U, outputs)
        self.bends = nn.Parameter(torch.zeros(N * len(KNOTS), U))
        signs = torch.tensor([1.0, -1.0]).repeat_interleave(outputs // (2 * M)).repeat(M, 1)
        self.decoder_weight = nn.Parameter(signs / math.sqrt(signs.shape[1]))
        self.decoder_bias = nn.Parameter(torch.zeros(M))
        nn.init.constant_(self.fc3.bias, 0.3)  # so that every output unit fires from the first update

    def weights(self) -> list[nn.Parameter]:
        return [*self.fc1.parameters(), *self.fc2.parameters(), *self.fc3.parameters(), self.bends]

    def coders(self) -> list[nn.Parameter]:
        return [self.log_gain, self.decoder_weight, self.decoder_bias]

    def features(self, level: Tensor) -> tuple[Tensor, Tensor]:
        """The inputs' levels [..., N] -> their z-scores, and a hat function of those at each knot [..., N, K]."""
        x = (level / (self.pop_dim + 0.25)).atanh() / self.log_gain.exp()
        return x, (1 - (x[..., None] - KNOTS).abs() / (KNOTS[1] - KNOTS[0])).relu()

    def forward(self, s: Tensor) -> tuple[Tensor, Tensor]:
        """Observations [B, N] -> actions [B, M], and the mean number of spikes in the input code and each layer."""
        u = self.pop_dim * (self.log_gain.exp() * (s - self.mean) / self.std).tanh()
        level = u + (u.round() - u).detach()
        x, hats = self.features(level)
        z = self.fc1(x).addmm(hats.flatten(1), self.bends)  # a sum of piecewise linear functions, one of each input
        counts = [level.abs(), SpikeCount.apply(GROUP * z, self.neurons[0])]
        for layer, neurons in (self.fc2, self.neurons[1]), (self.fc3, self.neurons[2]):
            counts.append(SpikeCount.apply(GROUP * layer(counts[-1] / GROUP), neurons))
        populations = counts[-1].view(len(s), *self.decoder_weight.shape) / GROUP
        a = ((populations * self.decoder_weight).sum(2) + self.decoder_bias).tanh()
        return a, torch.stack([count.sum() for count in counts]) / len(s)

    @torch.no_grad()
    def unfold(self, teacher: Policy) -> Policy:
        """The same function as an ordinary spiking policy, for the teacher's environment."""
        N, P, (first, second, third) = len(self.mean), self.pop_dim, self.units
        policy = Policy(teacher.spaces, 0, P, len(first), 0.0, teacher.task)
        # An input neuron's weight is the change that its spike makes: from its input's level k to level k + 1.
        x, hats = self.features(torch.tensor([1, -1]).view(2, 1, 1) * torch.arange(P + 1).view(-1, 1))
        bends = self.bends.view(N, len(KNOTS), -1)
        currents = x[..., None] * self.fc1.weight.T + torch.einsum("spnk,nku->spnu", hats, bends)
        at_rest = self.fc1.bias + currents[0, 0].sum(0)
        biases = torch.cat([at_rest[first], self.fc2.bias[second], self.fc3.bias[third]])
        weights = {
            "mean": self.mean,
            "std": self.std,
            "gain": self.log_gain.exp(),
            "w1": GROUP * currents.diff(dim=1)[..., first],
            "w2": self.fc2.weight.T[first][:, second],
            "w3": self.fc3.weight.T[second][:, third],
            "bias": GROUP * biases + THRESHOLD - 0.5 - torch.cat(self.ranks),  # neuron k fires above k + 1/2
            "decoder_weight": self.decoder_weight.flatten()[third].view(-1, 2 * P) / GROUP,
            "decoder_bias": self.decoder_bias,
        }
        policy.actor.load_state_dict(policy.actor.state_dict() | weights)
        return policy
