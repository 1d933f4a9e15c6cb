"""The paper's baselines, run by the script's own loop, evaluation, files and resume.

    python -m tools.baselines popsan --env Hopper-v4     # or mdcsan, or td7 for TD7 with its ANN actor
    python -m tools.baselines popsan --load runs/Hopper-v4/popsan/seed0/policy.pt

Axes are the script's, and T is the time steps that a spiking baseline takes for each action.
"""

import math
import zlib
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
import tyro
from torch import Tensor, nn

import spiking_td7
from spiking_td7 import Agent, Batch, Config, Int, Policy, Spaces, TwinLinear, avg_l1_norm, flag, require

T = 5


class StatelessActor(nn.Module):
    """Carries nothing from one action to the next, so its membranes are a single zero."""

    widths = (1,)

    def freeze(self, _: object = None) -> Self:
        return self.requires_grad_(False)


# ----------------------------------------------- TD7 with its ANN actor -----------------------------------------------


class ANNActor(StatelessActor):
    """Fujimoto et al. 2023. Its input is [s, zs], and zs is as wide as a hidden layer."""

    def __init__(self, in_dim: int, action_dim: int, _: int, hidden_dim: int, *__: float) -> None:
        super().__init__()
        H, self.obs_dim = hidden_dim, in_dim - hidden_dim
        self.first = nn.Linear(self.obs_dim, H)
        self.rest = nn.Sequential(nn.Linear(2 * H, H), nn.ReLU(), nn.Linear(H, H), nn.ReLU(), nn.Linear(H, action_dim))

    def forward(self, x: Tensor, m: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        s, zs = x[:, : self.obs_dim], x[:, self.obs_dim :]
        return self.rest(torch.cat([avg_l1_norm(self.first(s)), zs], dim=1)).float().tanh(), m, m


class TD7Policy(Policy):
    kind, actor_class = "td7 policy", ANNActor

    def firing_rates(self, m: Tensor, level: Tensor) -> Tensor:
        return torch.zeros(len(m), 4)

    def operations(self, rates: dict[str, float]) -> dict[str, tuple[float, float]]:
        return {
            name: (sum(w.numel() for w in net.parameters() if w.ndim == 2), 0) for name, net in self.named_children()
        }


class TD7Agent(Agent):
    policy_class = TD7Policy

    def calibrate(self) -> None:
        """TD7 takes observations raw."""


# ------------------------------------------------- PopSAN and MDC-SAN -------------------------------------------------


def straight_through(value: Tensor, slope: Tensor) -> Tensor:
    """`value`, with the gradient of `slope`."""
    return value + (slope - slope.detach()) if slope.requires_grad else value


def spike(v: Tensor) -> Tensor:
    """Fires above 0.5, with a gradient of 1 within 0.5 of that."""
    return straight_through((v > 0.5).float(), v * ((v - 0.5).abs() < 0.5) if v.requires_grad else v)


class PopSAN(StatelessActor):
    """Tang et al. 2021: Gaussian receptive fields, three layers of current-based LIF neurons, and a rate decoder."""

    def __init__(self, in_dim: int, action_dim: int, pop_dim: int, hidden_dim: int, *_: float) -> None:
        super().__init__()
        P, H = pop_dim, hidden_dim
        self.field_mean = nn.Parameter(torch.linspace(-3, 3, P).repeat(in_dim, 1))
        self.field_std = nn.Parameter(torch.full((in_dim, P), math.sqrt(0.15)))
        self.layers = nn.ModuleList([nn.Linear(in_dim * P, H), nn.Linear(H, H), nn.Linear(H, action_dim * P)])
        self.decoder_weight = nn.Parameter(torch.empty(action_dim, P).uniform_(-1, 1) / math.sqrt(P))
        self.decoder_bias = nn.Parameter(torch.empty(action_dim).uniform_(-1, 1) / math.sqrt(P))

    def encode(self, activation: Tensor, draws: Tensor | None) -> Tensor:
        """[B, NP] -> spikes [T, B, NP]: Bernoulli if there are uniform `draws`, and evenly spaced otherwise."""
        if draws is not None:
            return straight_through((draws < activation).float(), activation)
        charge, spikes = torch.zeros_like(activation), []
        for _ in range(T):
            charge = charge + activation
            spikes.append(straight_through((charge > 0.999).float(), charge))
            charge = charge - 0.999 * spikes[-1]
        return torch.stack(spikes)

    def membrane(self, v: Tensor, u: Tensor, fired: Tensor, current: Tensor) -> tuple[Tensor, Tensor]:
        return 0.75 * v * (1 - fired) + current, u

    def neurons(self, inputs: Tensor) -> Tensor:
        """Weighted inputs [T, B, width] -> spikes. No layer feeds back, so each can take all its steps at once."""
        current = v = u = fired = torch.zeros_like(inputs[0])
        spikes = []
        for step in inputs:
            current = 0.5 * current + step
            v, u = self.membrane(v, u, fired, current)
            fired = spike(v)
            spikes.append(fired)
        return torch.stack(spikes)

    def forward(self, s: Tensor, m: Tensor, draws: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Actions, `m` as it came, and the mean activity [B, 4] of the input and of each layer."""
        activation = (-0.5 * ((s[:, :, None] - self.field_mean) / self.field_std).square()).exp().flatten(1)
        activity = [self.encode(activation, draws)]
        for layer in self.layers:
            activity.append(self.neurons(layer(activity[-1]).float().expand(T, -1, -1)))
        rate = activity[-1].mean(0).view(len(s), *self.decoder_weight.shape)
        a = ((rate * self.decoder_weight).sum(-1) + self.decoder_bias).tanh()
        return a, m, torch.stack([x.mean((0, 2)) for x in activity], dim=1)


class MDCSAN(PopSAN):
    """Zhang et al. 2022: PopSAN with analogue inputs and second-order neurons."""

    def encode(self, activation: Tensor, draws: Tensor | None) -> Tensor:
        return activation[None]  # the same at every step

    def membrane(self, v: Tensor, u: Tensor, fired: Tensor, current: Tensor) -> tuple[Tensor, Tensor]:
        v, u = v * (1 - fired) + 0.021 * fired, u + 0.132 * fired
        # Public re-implementations disagree on the sign of 0.529. With this one, u decays.
        return v + (v * v - v - u + current), u + (-0.172 * v - 0.529 * u)


class PopSANPolicy(Policy):
    kind = "popsan policy"
    actor_class: Any = PopSAN

    def forward(self, s: Tensor, m: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        draws = None
        if self.task.get("bernoulli"):  # seeded by the observation, so that runs repeat and resume exactly
            streams = [torch.Generator().manual_seed(zlib.crc32(row.numpy().tobytes())) for row in s]
            draws = torch.stack([torch.rand(T, self.actor.field_mean.numel(), generator=g) for g in streams], dim=1)
        return self.actor(((s - self.center) / self.scale).clamp(-3, 3), m, draws)

    def firing_rates(self, m: Tensor, level: Tensor) -> Tensor:
        return level

    def operations(self, rates: dict[str, float]) -> dict[str, tuple[float, float]]:
        layers = zip(("fc1", "fc2", "fc3"), ("input", "fc1", "fc2"), self.actor.layers, strict=True)
        return {name: (0, T * rates[source] * layer.weight.numel()) for name, source, layer in layers}


class MDCSANPolicy(PopSANPolicy):
    kind, actor_class = "mdcsan policy", MDCSAN

    def operations(self, rates: dict[str, float]) -> dict[str, tuple[float, float]]:
        """The first layer multiplies. Its input holds still over the T steps, so it is counted once."""
        return super().operations(rates) | {"fc1": (self.actor.layers[0].weight.numel(), 0)}


class TD3Critics(nn.Module):
    def __init__(self, obs_dim: int, action_dim: int, _: int, hidden_dim: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = TwinLinear(obs_dim + action_dim, hidden_dim), TwinLinear(hidden_dim, hidden_dim)
        self.head = TwinLinear(hidden_dim, 1)

    def forward(self, s: Tensor, a: Tensor) -> Tensor:
        x = self.fc2(self.fc1(torch.cat([s, a], dim=1)).relu()).relu()
        return (x * self.head.weight.mT).sum(2) + self.head.bias[:, 0]  # in float32, as in the script's critics


class PopSANAgent(Agent):
    """Plain TD3: uniform replay, squared error, no value clipping, soft targets and a running z-score."""

    policy_class, critics_class = PopSANPolicy, TD3Critics
    config: "PopSANConfig"
    moments: Tensor

    def __init__(self, config: "PopSANConfig", obs_dim: int, action_dim: int) -> None:
        super().__init__(config, obs_dim, action_dim)
        self.optimizers["actor"].param_groups[0]["lr"] = config.actor_lr
        self.register_buffer("moments", torch.zeros(2, obs_dim, dtype=torch.float64))  # the sums of s and of s^2
        self.bernoulli = config.method == "popsan" and str(config.env).startswith(("Hopper", "Walker2d"))
        shape = (T, config.batch_size, obs_dim * config.pop_dim)
        self.spike_draws = [torch.zeros(shape, device=config.device) if self.bernoulli else None for _ in range(2)]

    def remember(self, episode: Batch) -> None:
        super().remember(episode)
        self.moments += torch.stack([episode.s.double().sum(0), episode.s.double().square().sum(0)])
        mean, square = self.moments / self.buffer.added
        self.center.copy_(mean)
        self.scale.copy_((square - mean**2).clamp(min=1e-8).sqrt())

    def calibrate(self) -> None:
        """The z-score never stops moving."""

    def new_policy(self, spaces: Spaces, task: dict[str, Any]) -> Policy:
        return super().new_policy(spaces, task | {"bernoulli": self.bernoulli})

    def batch(self, rows: Tensor) -> Batch:
        b = super().batch(rows)
        return b._replace(s=b.s.clamp(-3, 3), s2=b.s2.clamp(-3, 3))

    def value_target(self, b: Batch, noise: Tensor) -> Tensor:
        a2 = self.smoothed(self.target.actor(b.s2, b.m2, self.spike_draws[0])[0], noise)
        return b.r + self.config.discount * (1 - b.terminated) * self.target.critics(b.s2, a2).amin(0)

    def critic_loss(self, b: Batch, zs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return (self.online.critics(b.s, b.a) - y).square().sum(0).mean(), torch.ones_like(y)

    def actor_loss(self, b: Batch, zs: Tensor) -> Tensor:
        return -self.online.critics(b.s, self.online.actor(b.s, b.m, self.spike_draws[1])[0])[0].mean()

    def step(self, with_actor: bool) -> None:
        super().step(with_actor)
        if with_actor:
            for target, online in zip(self.target.parameters(), self.online.parameters(), strict=True):
                target.lerp_(online.detach(), self.config.tau)

    def update(self) -> None:
        for draws in self.spike_draws:
            if draws is not None:
                draws.copy_(torch.rand(draws.shape, generator=self.random), non_blocking=True)
        super().update()

    def copy_targets(self) -> None:
        """They follow softly instead, in `step`."""


class MDCSANAgent(PopSANAgent):
    policy_class = MDCSANPolicy


# ------------------------------------------------------ Settings ------------------------------------------------------


@dataclass
class BaselineConfig(Config):
    method: tyro.conf.Suppress[str] = ""
    agent_class: ClassVar[type[Agent]]
    unused: ClassVar[str] = "actor_emb critic_emb beta surrogate_alpha input_gain membrane_penalty rescale_above"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.unused.split():
            require(getattr(self, name) == getattr(type(self), name), f"{flag(name)} does not apply to {self.method}")

    @property
    def variant(self) -> str:
        return self.method


@dataclass
class TD7Config(BaselineConfig):
    """TD7 with its ANN actor."""

    method: tyro.conf.Suppress[str] = "td7"
    emb_dim: Int = 256  # Z, which must equal --hidden-dim (TD7)
    agent_class = TD7Agent
    unused = BaselineConfig.unused + " pop_dim"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.emb_dim == self.hidden_dim, "td7 needs --emb-dim and --hidden-dim to be equal")


@dataclass
class PopSANConfig(BaselineConfig):
    """PopSAN under TD3."""

    method: tyro.conf.Suppress[str] = "popsan"
    actor_emb: tyro.conf.Suppress[bool] = False
    critic_emb: tyro.conf.Suppress[bool] = False
    checkpoints: bool = False  # evaluate and save the policy checkpoint, not the newest policy
    start_steps: Int = 10_000  # random warm-up steps
    pop_dim: Int = 10  # neurons for each observation and each action
    batch_size: Int = 100  # transitions in an update
    lr: float = 1e-3  # the critics' learning rate
    actor_lr: float = 1e-4  # the actor's
    tau: float = 0.005  # how far the targets move toward the online networks at each actor update
    agent_class: ClassVar[type[Agent]] = PopSANAgent
    unused = BaselineConfig.unused + " emb_dim target_every lap_alpha huber_delta"


@dataclass
class MDCSANConfig(PopSANConfig):
    """MDC-SAN under TD3."""

    method: tyro.conf.Suppress[str] = "mdcsan"
    agent_class = MDCSANAgent


BASELINES: dict[str, Any] = {config.method: config for config in (PopSANConfig, MDCSANConfig, TD7Config)}


def parse() -> tuple[Config, type[Agent]]:
    config = tyro.extras.subcommand_cli_from_dict(BASELINES)
    return config, config.agent_class


if __name__ == "__main__":
    spiking_td7.main(parse)
