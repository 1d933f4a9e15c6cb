"""The method written the obvious way: snnTorch neurons, dense spikes, one module per critic, eager float32.

The tests use it as their oracle and the benchmark as its baseline, so it shares no maths with spiking_td7.py.
"""

import copy

import snntorch
import torch
import torch.nn.functional as F
from snntorch import surrogate
from torch import Tensor, nn

from spiking_td7 import Batch, Config


def normalise(x: Tensor) -> Tensor:
    return x / x.abs().mean(-1, keepdim=True).clamp(min=1e-8)


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, hidden), nn.ELU(), nn.Linear(hidden, hidden), nn.ELU(), nn.Linear(hidden, outputs)
    )


def encode(u: Tensor, pop_dim: int) -> Tensor:
    """[B, D] -> spikes [B, D * 2P], with a straight-through gradient on the side that u is on."""
    thresholds = (torch.arange(pop_dim) + 0.5) / pop_dim
    sides = torch.stack([u * (u >= 0), -u * (u < 0)], dim=2).unsqueeze(3)  # [B, D, 2, 1]
    return ((sides > thresholds).float() + (sides - sides.detach())).flatten(1)


class Actor(nn.Module):
    def __init__(self, c: Config, inputs: int, actions: int) -> None:
        super().__init__()
        self.pop_dim, self.widths = c.pop_dim, [c.hidden_dim, c.hidden_dim, 2 * actions * c.pop_dim]
        self.mean, self.std = torch.zeros(inputs), torch.ones(inputs)
        self.gain, self.shift = nn.Parameter(torch.ones(inputs)), nn.Parameter(torch.zeros(inputs))
        self.layers = nn.ModuleList(map(nn.Linear, [2 * inputs * c.pop_dim, *self.widths[:2]], self.widths))
        self.neurons = [
            snntorch.Leaky(c.beta, spike_grad=surrogate.atan(c.surrogate_alpha), reset_mechanism="zero")
            for _ in self.widths
        ]
        self.decoder_weight = nn.Parameter(torch.zeros(actions, 2 * c.pop_dim))
        self.decoder_bias = nn.Parameter(torch.zeros(actions))

    def forward(self, x: Tensor, m: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Actions, new membranes, and the spikes of the input code and of each layer."""
        spikes = [encode(torch.tanh(self.gain * (x - self.mean) / self.std + self.shift), self.pop_dim)]
        membranes = []
        for layer, neuron, membrane in zip(self.layers, self.neurons, m.split(self.widths, dim=1), strict=True):
            fired, membrane = neuron(layer(spikes[-1]), membrane)
            spikes.append(fired)
            membranes.append(membrane)
        populations = spikes[-1].view(len(x), -1, 2 * self.pop_dim)
        action = torch.tanh((populations * self.decoder_weight).sum(2) + self.decoder_bias)
        return action, torch.cat(membranes, dim=1), spikes


class Critic(nn.Module):
    def __init__(self, inputs: int, embeddings: int, hidden: int) -> None:
        super().__init__()
        self.first, self.rest = nn.Linear(inputs, hidden), mlp(hidden + embeddings, hidden, 1)

    def forward(self, s: Tensor, a: Tensor, embeddings: list[Tensor]) -> Tensor:
        return self.rest(torch.cat([normalise(self.first(torch.cat([s, a], dim=1))), *embeddings], dim=1)).squeeze(1)


class Encoder(nn.Module):
    def __init__(self, c: Config, observations: int, actions: int) -> None:
        super().__init__()
        self.f = mlp(observations, c.hidden_dim, c.emb_dim)
        self.g = mlp(c.emb_dim + actions, c.hidden_dim, c.emb_dim)

    def zs(self, s: Tensor) -> Tensor:
        return normalise(self.f(s))

    def zsa(self, zs: Tensor, a: Tensor) -> Tensor:
        return self.g(torch.cat([zs, a], dim=1))


class Learner:
    """One update, equation by equation. Sampling is left to the caller."""

    def __init__(self, c: Config, observations: int, actions: int) -> None:
        self.c, self.updates = c, 0
        inputs, embeddings = observations + c.emb_dim * c.actor_emb, 2 * c.emb_dim * c.critic_emb
        self.actor, self.target_actor = Actor(c, inputs, actions), Actor(c, inputs, actions)
        self.critics = nn.ModuleList(Critic(observations + actions, embeddings, c.hidden_dim) for _ in range(2))
        self.target_critics = copy.deepcopy(self.critics)
        self.encoder, self.fixed, self.oldest = (Encoder(c, observations, actions) for _ in range(3))
        learning: list[nn.Module] = [self.encoder, self.critics, self.actor]
        self.adam = {network: torch.optim.Adam(network.parameters(), c.lr) for network in learning}
        self.low, self.high, self.lowest, self.highest = 0.0, 0.0, float("inf"), -float("inf")

    def act(self, actor: Actor, s: Tensor, zs: Tensor, m: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        return actor(torch.cat([s, zs], dim=1) if self.c.actor_emb else s, m)

    def values(self, critics: nn.ModuleList, encoder: Encoder, s: Tensor, zs: Tensor, a: Tensor) -> list[Tensor]:
        embeddings = [encoder.zsa(zs, a), zs] if self.c.critic_emb else []
        return [critic(s, a, embeddings) for critic in critics]

    def descend(self, network: nn.Module, loss: Tensor) -> Tensor:
        self.adam[network].zero_grad()
        loss.backward(inputs=list(network.parameters()))
        self.adam[network].step()
        return loss.detach()

    def update(self, b: Batch, noise: Tensor) -> dict[str, Tensor]:
        """`noise` is standard normal, [B, M]. Returns the losses and the new priorities."""
        c, out = self.c, {}
        self.updates += 1

        with torch.no_grad():
            next_zs = self.encoder.zs(b.s2)
        out["encoder"] = self.descend(self.encoder, F.mse_loss(self.encoder.zsa(self.encoder.zs(b.s), b.a), next_zs))

        with torch.no_grad():
            zs2 = self.oldest.zs(b.s2)
            smoothing = (noise * c.target_noise).clamp(-c.target_noise_clip, c.target_noise_clip)
            a2 = (self.act(self.target_actor, b.s2, zs2, b.m2)[0] + smoothing).clamp(-1, 1)
            q2 = torch.minimum(*self.values(self.target_critics, self.oldest, b.s2, zs2, a2))
            y = b.r + c.discount * (1 - b.terminated) * q2.clamp(self.low, self.high)
            self.lowest, self.highest = min(self.lowest, y.min().item()), max(self.highest, y.max().item())
            zs = self.fixed.zs(b.s)
            embeddings = [self.fixed.zsa(zs, b.a), zs] if c.critic_emb else []
        errors = torch.stack([(critic(b.s, b.a, embeddings) - y).abs() for critic in self.critics])
        huber = torch.where(errors < c.huber_delta, errors**2 / 2, c.huber_delta * (errors - c.huber_delta / 2))
        out["critic"] = self.descend(self.critics, huber.sum(0).mean())
        out["priority"] = ((errors.detach().amax(0) / c.huber_delta) ** c.lap_alpha).clamp(min=1)

        if self.updates % c.actor_every == 0:
            a, m2, _ = self.act(self.actor, b.s, zs, b.m)
            q = torch.stack(self.values(self.critics, self.fixed, b.s, zs, a))
            weight = c.membrane_penalty * q.abs().mean().item()
            out["actor"] = self.descend(self.actor, -q.mean() + weight * (m2**2).mean())

        if self.updates % c.target_every == 0:
            self.target_actor.load_state_dict(self.actor.state_dict())
            self.target_critics.load_state_dict(self.critics.state_dict())
            self.oldest.load_state_dict(self.fixed.state_dict())
            self.fixed.load_state_dict(self.encoder.state_dict())
            self.low, self.high = self.lowest, self.highest
        return out
