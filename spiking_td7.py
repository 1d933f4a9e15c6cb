"""Spiking TD7: TD7 with a spiking (LIF) actor for continuous control, and its inference energy estimate.

Implements "Improving performance in SNN-based deep reinforcement learning via transition-aware embeddings", which
builds on TD7 (Fujimoto et al. 2023). Equation and section numbers are the paper's. Each default in `Config` names its
origin: the paper, TD7, or ours where the paper's text is silent. The method runs from here to `estimate_energy`. After
it come the first layer's fast form, with the population encoder's gradient, and then environments and files.

    pip install torch snntorch "gymnasium[mujoco]" tyro tqdm filelock psutil
    python spiking_td7.py --env Hopper-v4 --emb-dim 16                  # train; the same command again resumes
    python spiking_td7.py --load runs/Hopper-v4/emb16/seed0/policy.pt   # return, firing rates and energy

Axes: B batch, N observation, M action, Z embedding, P population, H hidden, D = N + Z, L = 2H + 2MP LIF neurons.
Symbols: s state, a action in [-1, 1], r reward, m membranes, zs and zsa embeddings; s2 and m2 are s' and m'.
"""

import ast
import copy
import json
import math
import numbers
import os
import platform
import re
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cache, partial, reduce
from importlib.metadata import version
from importlib.util import find_spec
from itertools import pairwise
from operator import getitem
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, cast

import filelock
import gymnasium as gym
import mujoco
import numpy as np
import psutil
import torch
import torch.nn.functional as F
import tyro
from snntorch import surrogate
from torch import Tensor, nn
from tqdm import tqdm

FORMAT = 1  # of policy.pt, resume.pt and config.json
THRESHOLD = 1.0  # V_th of Eq. 1, with V_rest = V_reset = 0; it only sets the membrane's unit


class InputError(ValueError):
    """A setting, environment or file that cannot be used. The command prints it without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


# ------------------------------------------------------ Settings ------------------------------------------------------


def parse_dict(text: str) -> Any:
    """A dict as people type it: JSON or a Python literal. Anything else stays text, for `Config` to refuse."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError):
            return parse(text)
    return text


def parsed_by(parse: Callable[[str], Any], metavar: str) -> Any:
    return tyro.constructors.PrimitiveConstructorSpec(
        1, metavar, lambda words: parse(words[0]), lambda _: True, lambda value: [str(value)]
    )


Int = Annotated[int, parsed_by(float, "INT")]  # read as a float, so that 1e6 works; Config makes it whole
Kwargs = Annotated[dict[str, Any], parsed_by(parse_dict, "JSON")]


@dataclass
class Config:
    """Train TD7 with a spiking actor, or evaluate a saved policy. Each default's origin is in brackets."""

    env: str | None = None  # Gymnasium id, such as Hopper-v4, or module:Id-v0 for your own
    env_kwargs: Kwargs = field(default_factory=dict)  # arguments for the environment, as JSON
    max_episode_steps: Int | None = None  # time limit, in place of the environment's own
    load: str | None = None  # evaluate this policy.pt instead of training
    out: str | None = None  # the run's folder, runs/ENV/VARIANT/seedK by default
    seed: Int = 0  # seeds the networks, the noise and the environments
    steps: Int = 1_000_000  # environment steps, warm-up included (paper)
    start_steps: Int = 25_000  # random warm-up steps; the warm-up finishes its last episode (paper)
    eval_every: Int = 5_000  # steps between evaluations (TD7)
    eval_episodes: Int = 10  # episodes in an evaluation (paper)

    emb_dim: Int = 64  # Z, the size of both embeddings (paper)
    pop_dim: Int = 32  # P, neurons in each positive and each negative population (paper)
    hidden_dim: Int = 256  # H, the width of every hidden layer (paper)
    actor_emb: bool = True  # give the actor the state embedding (paper)
    critic_emb: bool = True  # give the critics both embeddings (paper)
    beta: float = 0.2  # share of its membrane that a neuron keeps from one action to the next (ours)
    surrogate_alpha: float = 2.0  # sharpness of the arctan surrogate gradient (ours)
    input_gain: float = 0.5  # starting value of the population encoder's learned gain (ours)
    membrane_penalty: float = 1e-4  # weight of L_m, as a share of mean |Q| (ours)
    rescale_above: float = 20.0  # all networks get an observation as a z-score if its warm-up RMS is larger (ours)

    buffer_size: Int = 1_000_000  # transitions kept (paper)
    batch_size: Int = 256  # transitions in an update (paper)
    lr: float = 3e-4  # Adam's learning rate, for every network (paper)
    discount: float = 0.99  # gamma (paper)
    exploration_noise: float = 0.1  # SD of the noise on training actions (paper)
    target_noise: float = 0.2  # SD of the noise on target actions (paper)
    target_noise_clip: float = 0.5  # bound on that noise (TD7)
    actor_every: Int = 2  # updates between actor updates (TD7)
    target_every: Int = 250  # updates between target copies (paper)
    lap_alpha: float = 0.4  # LAP's exponent; 0 samples uniformly (TD7)
    huber_delta: float = 1.0  # the Huber loss turns linear, and priorities start to grow, at this error (TD7)
    checkpoints: bool = True  # evaluate and save the policy checkpoint, not the newest policy (paper)
    checkpoint_switch: Int = 750_000  # the update from which a policy is assessed for more than one episode (TD7)
    checkpoint_episodes: Int = 20  # episodes of assessment from then on (TD7)
    checkpoint_reset: float = 0.9  # share of the best worst return that is kept at the switch (TD7)

    device: str = "cpu"  # where updates run: cpu, cuda or cuda:K; acting stays on the CPU
    threads: Int = 1  # CPU threads
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # auto: bf16 products if compiled and the hardware has them
    compile: bool = True  # compile the update; needs a C++ compiler
    tensorboard: bool = False  # also log to TensorBoard, in the run's folder

    def __post_init__(self) -> None:
        for setting in fields(self):
            name, value = setting.name, getattr(self, setting.name)
            real = isinstance(value, numbers.Real) and not isinstance(value, bool)
            wrong = f"{flag(name)} must be {{}}, not {value:g}" if real else f"{flag(name)} must be {{}}"
            if setting.type is Int or (name == "max_episode_steps" and value is not None):
                low = 0 if name in ("seed", "start_steps", "checkpoint_switch") else 1
                whole = real and low <= value <= 1e15 and value == int(value)
                require(whole, wrong.format(f"a whole number from {low} to 1e15"))
                setattr(self, name, int(value))
            elif setting.type is float:
                high = 1 if name in ("beta", "discount", "lap_alpha", "checkpoint_reset") else 1e30
                least = 1e-30 if name in ("lr", "huber_delta", "surrogate_alpha") else 0
                require(real and least <= value <= high, wrong.format(f"a number from {least} to {high}"))
                setattr(self, name, float(value))
            elif setting.type is bool:
                require(isinstance(value, bool), wrong.format("True or False"))
        self.device, self.out, self.load = str(self.device), self.out and str(self.out), self.load and str(self.load)
        require(isinstance(self.env, str | None), "--env must be an id; pass an environment of your own as make_env")
        require(self.precision in ("auto", "fp32", "bf16"), "--precision must be auto, fp32 or bf16")
        require(re.fullmatch(r"cpu|cuda(:\d+)?", self.device), "--device must be cpu, cuda or cuda:K")
        require(isinstance(self.env_kwargs, dict), """--env-kwargs must be a JSON object, such as '{"g": 9.81}'""")
        require(not self.env_kwargs.get("render_mode"), "training never renders: take render_mode out of --env-kwargs")
        try:
            json.dumps(self.env_kwargs)
        except TypeError as error:
            raise InputError(f"--env-kwargs takes plain values only ({error}); pass others through make_env") from None

    @property
    def variant(self) -> str:
        """The run's name in the paper's grid: default, emb16, no-actor-emb and so on."""
        ablations = {(False, True): "no-actor-emb", (True, False): "no-critic-emb", (False, False): "no-emb"}
        names = [
            ablations.get((self.actor_emb, self.critic_emb)),
            self.emb_dim != Config.emb_dim and f"emb{self.emb_dim}",
            self.pop_dim != Config.pop_dim and f"pop{self.pop_dim}",
        ]
        return "_".join(name for name in names if name) or "default"

    @property
    def folder(self) -> Path:
        task = re.sub(r"^\.|[^\w.-]", "_", self.env or "custom")
        return Path(self.out or Path("runs", task, self.variant, f"seed{self.seed}")).expanduser()


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


# ---------------------------------------------- The spiking actor (3.3.2) ---------------------------------------------


def reset(m: Tensor) -> Tensor:
    """Eq. 1's reset: a neuron that has fired starts its next step from rest."""
    return m.masked_fill(m > THRESHOLD, 0)


def fire(m: Tensor, alpha: float) -> Tensor:
    """Eq. 1's spike. Its gradient, when one is wanted, is the arctan surrogate."""
    return surrogate.atan(alpha)(m - THRESHOLD) if m.requires_grad else (m > THRESHOLD).float()


class SpikingActor(nn.Module):
    """Population encoder, three LIF layers and population decoder. It takes one step per action."""

    mean: Tensor
    std: Tensor
    zero_rows: Tensor
    table: Tensor | None

    def __init__(self, in_dim: int, action_dim: int, pop_dim: int, hidden_dim: int, beta: float, alpha: float = 2.0,
                 gain: float = 0.5) -> None:  # fmt: skip
        super().__init__()
        D, M, P, H = in_dim, action_dim, pop_dim, hidden_dim
        self.pop_dim, self.widths, self.beta, self.alpha = P, [H, H, 2 * M * P], beta, alpha
        self.register_buffer("mean", torch.zeros(D))
        self.register_buffer("std", torch.ones(D))
        self.gain, self.shift = nn.Parameter(torch.full((D,), gain)), nn.Parameter(torch.zeros(D))
        # He-uniform weights, larger than nn.Linear's, so that every layer fires from the first update.
        self.w1, self.w2, self.w3 = (
            nn.Parameter(torch.empty(shape).uniform_(-1, 1) * math.sqrt(6 / math.prod(shape[:-1])))
            for shape in [(2, P, D, H), (H, H), (H, 2 * M * P)]
        )
        self.bias = nn.Parameter(torch.zeros(sum(self.widths)))
        self.decoder_weight = nn.Parameter(torch.tensor([2 / P, -2 / P]).repeat_interleave(P).repeat(M, 1))  # [M, 2P]
        self.decoder_bias = nn.Parameter(torch.zeros(M))
        self.register_buffer("zero_rows", P * D + torch.arange(D), persistent=False)
        self.register_buffer("table", None, persistent=False)

    def freeze(self, dtype: torch.dtype = torch.float32) -> Self:
        """Stop learning, and keep the first layer's table from one load_state_dict to the next."""
        if self.table is None:
            self.requires_grad_(False).register_load_state_dict_post_hook(SpikingActor.refresh_table)
        self.table = running_sums(self.w1).to(dtype)
        return self

    def refresh_table(self, _: object) -> None:
        cast(Tensor, self.table).copy_(running_sums(self.w1))

    def forward(self, x: Tensor, m: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Inputs [B, D] and membranes [B, L] -> actions [B, M], new membranes, and the inputs' levels [B, D]."""
        P = self.pop_dim
        u = torch.addcmul(self.shift, self.gain, (x - self.mean) / self.std).tanh()  # Algorithm 2
        level = (u * (P * (1 - 1e-7))).round().long().clamp(-P, P)  # neuron k fires if |u| > (k + 1/2) / P, strictly
        if self.table is None:  # either way, the input spikes times w1: see "the first layer as a table", below
            current = PopulationLayer.apply(u, level, self.zero_rows, self.w1)
        else:
            current = look_up(self.table, level, self.zero_rows)
        # Eq. 1: each membrane is what it kept from the last step, plus its bias, plus its weighted input spikes.
        kept = self.bias.add(reset(m), alpha=self.beta).split_with_sizes(self.widths, dim=1)
        m1 = kept[0] + current
        m2 = kept[1] + fire(m1, self.alpha).mm(self.w2)
        m3 = kept[2] + fire(m2, self.alpha).mm(self.w3)
        populations = fire(m3, self.alpha).view(x.shape[0], -1, 2 * P)  # [B, M, 2P]
        a = ((populations * self.decoder_weight).sum(-1) + self.decoder_bias).tanh()  # Algorithm 3
        return a, torch.cat([m1, m2, m3], dim=1), level


# ----------------------------------------------- SALE encoders (3.3.1) ------------------------------------------------


def avg_l1_norm(x: Tensor) -> Tensor:
    return x / x.abs().mean(-1, keepdim=True).clamp(min=1e-8)


class MLP(nn.Module):
    """in -> H -> H -> out, with ELU."""

    def __init__(self, in_dim: int, hidden_dim: int, out_dim: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(in_dim, hidden_dim)
        self.fc2 = nn.Linear(hidden_dim, hidden_dim)
        self.fc3 = nn.Linear(hidden_dim, out_dim)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.fc1, self.fc2:
            x = F.elu_(F.linear(x, layer.weight, layer.bias))
        return F.linear(x, self.fc3.weight, self.fc3.bias).float()


class StateEncoder(MLP):
    """zs = f(s)."""

    def forward(self, x: Tensor) -> Tensor:
        return avg_l1_norm(super().forward(x))


class SALE(nn.Module):
    """f embeds a state; g embeds a state and an action, by predicting the next state's embedding."""

    def __init__(self, obs_dim: int, action_dim: int, emb_dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.f = StateEncoder(obs_dim, hidden_dim, emb_dim)
        self.g = MLP(emb_dim + action_dim, hidden_dim, emb_dim)

    def zsa(self, zs: Tensor, a: Tensor) -> Tensor:
        return self.g(torch.cat([zs, a], dim=1))


# ------------------------------------------------- The trained policy -------------------------------------------------


class Policy(nn.Module):
    """All that acting needs: the state encoder f, the spiking actor and the environment's spaces. CPU only."""

    kind = "policy"  # names the file's contents
    actor_class: Any = SpikingActor
    center: Tensor
    scale: Tensor

    def __init__(self, spaces: "Spaces", emb_dim: int, pop_dim: int, hidden_dim: int, beta: float,
                 task: dict[str, Any] | None = None) -> None:  # fmt: skip
        """`emb_dim` is 0 for an actor with no embedding. `task` holds the settings that rebuild its environment."""
        super().__init__()
        self.spaces, self.task = spaces, task or {}
        self.sizes = {"emb_dim": emb_dim, "pop_dim": pop_dim, "hidden_dim": hidden_dim, "beta": beta}
        self.register_buffer("center", torch.zeros(spaces.obs_dim))
        self.register_buffer("scale", torch.ones(spaces.obs_dim))
        with torch.random.fork_rng(devices=[]):  # the weights come from a file or an agent: leave the caller's stream
            self.f = StateEncoder(spaces.obs_dim, hidden_dim, emb_dim).requires_grad_(False) if emb_dim else None
            self.actor = self.actor_class(spaces.obs_dim + emb_dim, spaces.action_dim, pop_dim, hidden_dim, beta)
        self.state_dim = sum(self.actor.freeze().widths)
        for module in self.modules():  # nn.Module's own attribute lookup costs as much as a small tensor operation
            vars(module).update(module._parameters | module._buffers | module._modules)

    def forward(self, s: Tensor, m: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        s = (s - self.center) / self.scale
        return self.actor.forward(s if self.f is None else torch.cat([s, self.f.forward(s)], dim=1), m)

    @torch.inference_mode()
    def predict(self, observation: Any, state: np.ndarray | None = None, episode_start: Any = None,
                deterministic: bool = True) -> tuple[np.ndarray, np.ndarray]:  # fmt: skip
        """The action for one observation or a batch, and the membranes [B, L] to pass back as `state`.

        Membranes start at zero where `state` is None or `episode_start` is true. The signature is Stable-Baselines3's;
        the policy is deterministic whatever `deterministic` says.
        """
        flat = self.spaces.flatten(observation)
        s = flat.reshape(-1, self.spaces.obs_dim)
        shape = (len(s), self.state_dim)
        m = np.zeros(shape, np.float32) if state is None else np.array(state, np.float32)
        if m.shape != shape:
            raise InputError(f"state has shape {m.shape}, not {shape}: pass back the state that predict returned")
        if episode_start is not None:
            starts = np.asarray(episode_start, bool).reshape(-1)
            require(len(starts) in (1, len(s)), "episode_start must be one flag, or one for each observation")
            np.copyto(m, 0, where=starts[:, None])
        a, m2, _ = self.forward(torch.from_numpy(s), torch.from_numpy(m))
        return self.spaces.action(a.numpy() if flat.ndim == 2 else a.numpy()[0]), m2.numpy()

    def firing_rates(self, m: Tensor, level: Tensor) -> Tensor:
        """The share of neurons that fired on a step, in the input code and in each layer: [B, 4]."""
        layers = [fired.mean(1) for fired in (m > THRESHOLD).float().split(self.actor.widths, dim=1)]
        return torch.stack([level.abs().float().mean(1) / (2 * self.actor.pop_dim), *layers], dim=1)

    def operations(self, rates: dict[str, float]) -> dict[str, tuple[float, float]]:
        """(MACs, SOPs) per action in each fully connected layer (4.4). A layer's SOPs follow its input's rate."""
        counts: dict[str, tuple[float, float]] = {}
        if self.f is not None:
            counts["f"] = (sum(weight.numel() for weight in self.f.parameters() if weight.ndim == 2), 0)
        counts["fc1"] = (0, rates["input"] * self.actor.w1.numel())
        counts["fc2"] = (0, rates["fc1"] * self.actor.w2.numel())
        counts["fc3"] = (0, rates["fc2"] * self.actor.w3.numel())
        return counts

    def save(self, path: str | Path) -> None:
        contents = {"spaces": self.spaces.plain, "sizes": self.sizes, "task": self.task, "weights": self.state_dict()}
        write_file(Path(path), {"kind": self.kind, "format": FORMAT, **contents})

    @classmethod
    def load(cls, path: str | Path) -> Self:
        with read_file(Path(path).expanduser(), cls.kind) as saved:
            policy = cls(Spaces(**saved["spaces"]), **saved["sizes"], task=saved["task"])
            policy.load_state_dict(saved["weights"])
        return policy


# -------------------------------------------------- Critics (3.3.3) ---------------------------------------------------


class TwinLinear(nn.Module):
    """The same layer of both critics, as one batched product. It starts as nn.Linear does."""

    def __init__(self, in_dim: int, out_dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(2, in_dim, out_dim).uniform_(-1, 1) / math.sqrt(in_dim))
        self.bias = nn.Parameter(torch.empty(2, 1, out_dim).uniform_(-1, 1) / math.sqrt(in_dim))

    def forward(self, x: Tensor) -> Tensor:
        return torch.bmm(x.expand(2, -1, -1), self.weight) + self.bias  # [2, B, out]


class Critics(nn.Module):
    """Q1 and Q2 of (s, a, zsa, zs). `emb_dim` is 0 for critics with no embeddings."""

    def __init__(self, obs_dim: int, action_dim: int, emb_dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.fc0 = TwinLinear(obs_dim + action_dim, hidden_dim)
        self.fc1 = TwinLinear(hidden_dim + 2 * emb_dim, hidden_dim)
        self.fc2 = TwinLinear(hidden_dim, hidden_dim)
        self.head = TwinLinear(hidden_dim, 1)

    def forward(self, s: Tensor, a: Tensor, *embeddings: Tensor) -> Tensor:
        x = avg_l1_norm(self.fc0(torch.cat([s, a], dim=1)))
        x = torch.cat([x, *(z.expand(2, -1, -1) for z in embeddings)], dim=2)
        x = F.elu_(self.fc2(F.elu_(self.fc1(x))))
        # Not a matrix product, so that it stays float32: near Q = 1,000, bfloat16 steps by 4.
        return (x * self.head.weight.mT).sum(2) + self.head.bias[:, 0]  # [2, B]


# ------------------------------------------------- LAP replay (3.3.4) -------------------------------------------------


class Batch(NamedTuple):
    s: Tensor  # [B, N]
    a: Tensor  # [B, M]
    r: Tensor  # [B]
    s2: Tensor  # [B, N]
    terminated: Tensor  # [B]
    m: Tensor  # [B, L], before acting on s
    m2: Tensor  # [B, L], after it


class LAPBuffer:
    """A ring of transitions, sampled in proportion to their priorities through a three-level sum tree.

    A row keeps only m2, in 16 bits; its m is the previous row's m2, or zero on an episode's first row. So the ring
    has one row more than its capacity: the oldest is never sampled, and only lends its membranes to the next.
    """

    FAN = 32

    def __init__(self, capacity: int, obs_dim: int, action_dim: int, state_dim: int, device: str = "cpu") -> None:
        self.length, self.added = capacity + 1, 0
        empty = partial(torch.empty, self.length, device=device)
        self.data = {"s": empty(obs_dim), "a": empty(action_dim), "r": empty(), "s2": empty(obs_dim)}
        self.data |= {"terminated": empty(), "first": empty(), "m2": empty(state_dim, dtype=torch.float16)}
        blocks = math.ceil(self.length / self.FAN**2)
        self.priority, self.sums, self.top = (
            torch.zeros(blocks * self.FAN**depth, dtype=torch.float64, device=device) for depth in (2, 1, 0)
        )
        self.max_priority = torch.ones((), dtype=torch.float64, device=device)

    def add(self, episode: Batch) -> None:
        """Store one whole episode, at the maximum priority."""
        steps = torch.arange(len(episode.r))[-self.length :]
        rows = ((self.added + steps) % self.length).to(self.top.device)
        # Fired membranes are stored as reset: rounding one down to the threshold would un-fire it.
        m2 = reset(episode.m2).clamp(min=torch.finfo(torch.float16).min)
        columns = episode._asdict() | {"m2": m2, "first": torch.arange(len(episode.r)) == 0}
        for name, stored in self.data.items():
            stored[rows] = columns[name][steps].to(stored)
        self.added += len(episode.r)
        self.set_priority(rows, self.max_priority.expand(len(rows)))
        self.set_priority((rows[-1:] + 1) % self.length, self.top.new_zeros(1))

    def sample(self, draws: Tensor) -> Tensor:
        """Eq. 4. `draws` [3, B, 1] is uniform in [0, 1): one number to choose a branch at each level of the tree."""
        total = self.top.cumsum(0)
        rows = torch.searchsorted(total, draws[0, :, 0] * total[-1], right=True)
        for level, draw in zip((self.sums, self.priority), draws[1:], strict=True):
            total = level.view(-1, self.FAN)[rows].cumsum(1)
            rows = rows * self.FAN + (total <= draw * total[:, -1:]).sum(1)
        return rows

    def __getitem__(self, rows: Tensor) -> Batch:
        found = {name: stored[rows].float() for name, stored in self.data.items()}
        m = torch.where(found.pop("first")[:, None] > 0, 0.0, self.data["m2"][rows - 1].float())
        return Batch(m=m, **found)

    def set_priority(self, rows: Tensor, priority: Tensor) -> None:
        self.priority.scatter_reduce_(0, rows, priority.double(), "amax", include_self=False)  # rows may repeat
        self.max_priority.copy_(torch.maximum(self.max_priority, priority.max()))
        for level, above in (self.priority, self.sums), (self.sums, self.top):
            rows = rows // self.FAN
            above[rows] = level.view(-1, self.FAN)[rows].sum(1)

    def state_dict(self) -> dict[str, Any]:
        # torch.save writes a slice's whole storage; going through NumPy drops the unfilled rows without a copy.
        columns = self.data | {"priority": self.priority[: self.length]}
        filled = {name: torch.from_numpy(stored[: self.added].cpu().numpy()) for name, stored in columns.items()}
        return {"added": self.added, "max_priority": self.max_priority, **filled}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.added, filled = state["added"], len(state["r"])
        for name, stored in (self.data | {"priority": self.priority}).items():
            stored[:filled] = state[name]
        self.sums.copy_(self.priority.view(-1, self.FAN).sum(1))
        self.top.copy_(self.sums.view(-1, self.FAN).sum(1))
        self.max_priority.copy_(state["max_priority"])


# --------------------------------------------------- The learner (3.3) ------------------------------------------------


class ActorCritic(nn.Module):
    """An actor and critics, with the frozen generation of SALE encoders that feeds them."""

    def __init__(self, config: Config, obs_dim: int, action_dim: int, actor: Any, critics: Any) -> None:
        super().__init__()
        c, N, M, Z, H = config, obs_dim, action_dim, config.emb_dim, config.hidden_dim
        self.actor_emb, self.critic_emb = c.actor_emb, c.critic_emb
        self.encoder = SALE(N, M, Z, H).requires_grad_(False) if c.actor_emb or c.critic_emb else None
        self.actor = actor(N + Z * c.actor_emb, M, c.pop_dim, H, c.beta, c.surrogate_alpha, c.input_gain)
        self.critics = critics(N, M, Z * c.critic_emb, H)

    def embed(self, s: Tensor) -> Tensor:
        return s[:, :0] if self.encoder is None else self.encoder.f(s)

    def act(self, s: Tensor, zs: Tensor, m: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.actor(torch.cat([s, zs], dim=1) if self.actor_emb else s, m)

    def value(self, s: Tensor, zs: Tensor, a: Tensor) -> Tensor:
        if self.encoder is None or not self.critic_emb:
            return self.critics(s, a)
        return self.critics(s, a, self.encoder.zsa(zs, a), zs)


class Agent(nn.Module):
    """TD7's losses and update.

    Values need steady inputs, so there are three generations of encoders: `encoder` learns, the one before it feeds
    the online networks, and the one before that feeds the targets.
    """

    policy_class = Policy  # a baseline replaces these
    critics_class: Any = Critics
    center: Tensor
    scale: Tensor
    value_seen: Tensor
    value_clip: Tensor

    def __init__(self, config: Config, obs_dim: int, action_dim: int) -> None:
        super().__init__()
        self.config, self.updates = config, 0
        self.online = ActorCritic(config, obs_dim, action_dim, self.policy_class.actor_class, self.critics_class)
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.encoder = self.online.encoder and copy.deepcopy(self.online.encoder).requires_grad_(True)
        self.register_buffer("center", torch.zeros(obs_dim))
        self.register_buffer("scale", torch.ones(obs_dim))
        self.register_buffer("value_seen", torch.tensor([math.inf, -math.inf]))  # extremes of all targets so far
        self.register_buffer("value_clip", torch.zeros(2))  # the same, as of the last target copy
        self.to(config.device)

        # The encoder and critic losses share no weights, so one step on their sum is a step on each.
        self.critic_weights = [*self.online.critics.parameters(), *(self.encoder.parameters() if self.encoder else ())]
        self.actor_weights = list(self.online.actor.parameters())
        adam = partial(torch.optim.Adam, lr=config.lr, fused=True, capturable=config.device != "cpu")
        self.optimizers = {"critic": adam(self.critic_weights), "actor": adam(self.actor_weights)}
        capacity = min(config.buffer_size, config.steps)
        self.buffer = LAPBuffer(capacity, obs_dim, action_dim, sum(self.online.actor.widths), config.device)
        # An update reads and writes only tensors that stay in place, so that a GPU can replay it as a graph.
        self.random = torch.Generator().manual_seed(int(torch.randint(2**32, ())))
        self.draws = torch.zeros(3, config.batch_size, 1, device=config.device)  # uniform, to sample a batch
        self.noise = torch.zeros(config.batch_size, action_dim, device=config.device)  # normal, to smooth its targets
        self.losses = torch.zeros(3, device=config.device)  # encoder, critic and actor, from their last updates
        self.set_precision(config.precision == "bf16")
        self.steps: list[Callable[[], None]] = [partial(self.step, with_actor) for with_actor in (False, True)]

    def encoder_loss(self, b: Batch) -> Tensor:
        """Eq. 2."""
        if self.encoder is None:
            return b.r.new_zeros(())
        with torch.no_grad():
            zs2 = self.encoder.f(b.s2)
        return F.mse_loss(self.encoder.zsa(self.encoder.f(b.s), b.a), zs2)

    def smoothed(self, a: Tensor, noise: Tensor) -> Tensor:
        c = self.config
        return (a + (c.target_noise * noise).clamp(-c.target_noise_clip, c.target_noise_clip)).clamp(-1, 1)

    def value_target(self, b: Batch, noise: Tensor) -> Tensor:
        """The smoothed, clipped double-Q target (3.3.3). The target actor goes on from the stored m'."""
        zs2 = self.target.embed(b.s2)
        a2 = self.smoothed(self.target.act(b.s2, zs2, b.m2)[0], noise)
        q2 = self.target.value(b.s2, zs2, a2).amin(0).clamp(self.value_clip[0], self.value_clip[1])
        return b.r + self.config.discount * (1 - b.terminated) * q2

    def critic_loss(self, b: Batch, zs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The Huber loss, and the batch's new priorities (Eq. 3)."""
        c, q = self.config, self.online.value(b.s, zs, b.a)
        loss = F.huber_loss(q, y.expand_as(q), reduction="none", delta=c.huber_delta).sum(0).mean()
        error = (q.detach() - y).abs().amax(0).nan_to_num()  # a NaN must reach the loss check, not the sum tree
        return loss, (error / c.huber_delta).clamp(min=1) ** c.lap_alpha

    def actor_loss(self, b: Batch, zs: Tensor) -> Tensor:
        """-Q at the actor's action from the stored m, plus the membrane penalty L_m (3.3.2)."""
        a, m2, _ = self.online.act(b.s, zs, b.m)
        q = self.online.value(b.s, zs, a)
        return -q.mean() + self.config.membrane_penalty * q.detach().abs().mean() * m2.square().mean()

    def batch(self, rows: Tensor) -> Batch:
        b = self.buffer[rows]
        return b._replace(s=(b.s - self.center) / self.scale, s2=(b.s2 - self.center) / self.scale)

    def critic_gradients(self) -> tuple[tuple[Tensor, ...], Sequence[Tensor]]:
        """Sample a batch, and differentiate the encoder's and the critics' losses. `step` applies the results."""
        rows = self.buffer.sample(self.draws)
        b = self.batch(rows)
        zs = self.online.embed(b.s)  # in float32, as in acting: rounding it would change which input neurons fire
        with torch.autocast(rows.device.type, torch.bfloat16, enabled=self.bf16):
            y = self.value_target(b, self.noise)
            critic_loss, priority = self.critic_loss(b, zs, y)
            losses = torch.stack([self.encoder_loss(b), critic_loss])
        seen = torch.stack([self.value_seen[0].minimum(y.min()), self.value_seen[1].maximum(y.max())])
        return (rows, zs, priority, seen, losses.detach()), torch.autograd.grad(losses.sum(), self.critic_weights)

    def actor_gradients(self, rows: Tensor, zs: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        with torch.autocast(rows.device.type, torch.bfloat16, enabled=self.bf16):
            loss = self.actor_loss(self.batch(rows), zs)
        return loss.detach(), torch.autograd.grad(loss, self.actor_weights)

    def descend(self, name: str, gradients: Sequence[Tensor]) -> None:
        for weight, gradient in zip(self.optimizers[name].param_groups[0]["params"], gradients, strict=True):
            weight.grad = gradient.contiguous()
        self.optimizers[name].step()

    def step(self, with_actor: bool) -> None:
        """The tensor work of one update: no host reads, no changing shapes."""
        (rows, zs, priority, self.value_seen[:], self.losses[:2]), gradients = self.critic_gradients()
        self.buffer.set_priority(rows, priority)
        self.descend("critic", gradients)
        if with_actor:
            self.losses[2], gradients = self.actor_gradients(rows, zs)
            self.descend("actor", gradients)

    def update(self) -> None:
        """One update of Algorithm 1."""
        self.updates += 1
        self.draws.copy_(torch.rand(self.draws.shape, generator=self.random), non_blocking=True)
        self.noise.copy_(torch.randn(self.noise.shape, generator=self.random), non_blocking=True)
        self.steps[self.updates % self.config.actor_every == 0]()
        if self.updates % self.config.target_every == 0:
            self.copy_targets()

    def copy_targets(self) -> None:
        self.target.load_state_dict(self.online.state_dict())  # the targets take the fixed encoder with them
        if self.encoder and self.online.encoder:
            self.online.encoder.load_state_dict(self.encoder.state_dict())
        self.value_clip.copy_(self.value_seen)
        self.buffer.max_priority.copy_(self.buffer.priority.max())

    def accelerate(self) -> None:
        """Compile the two gradient functions, and on a GPU replay whole steps as graphs. Learns nothing."""
        c, on_cpu = self.config, self.config.device == "cpu"
        if c.compile:
            native = torch.cpu.get_capabilities().get("avx512_bf16") if on_cpu else torch.cuda.is_bf16_supported(False)
            self.set_precision(c.precision == "bf16" or (c.precision == "auto" and bool(native)))
            options: dict[str, Any] = {"cpp_wrapper": on_cpu, "size_asserts": False, "alignment_asserts": False}
            options |= {"realize_opcount_threshold": 12}  # or the population encoder's loop is not vectorised
            options |= {"guard_filter_fn": torch.compiler.skip_guard_on_all_nn_modules_unsafe}  # they never change
            fast = partial(torch.compile, fullgraph=True, dynamic=False, isolate_recompiles=True, options=options)
            critic, actor = fast(self.critic_gradients), fast(self.actor_gradients)
            try:
                with torch._dynamo.config.patch(trace_autograd_ops=True), warnings.catch_warnings(action="ignore"):
                    actor(*critic()[0][:2])
                vars(self).update(critic_gradients=critic, actor_gradients=actor)
            except torch._dynamo.exc.ShortenTraceback as error:
                self.set_precision(c.precision == "bf16")
                tqdm.write(f"Training uncompiled, which is slower: {str(error).strip().splitlines()[0]}")
        if not on_cpu:
            self.steps = [cuda_graphed(step) for step in self.steps]

    def set_precision(self, bf16: bool) -> None:
        """bfloat16 is for the matrix products alone. Weights, Q values, losses, membranes and Adam stay float32."""
        self.bf16 = bf16
        self.target.actor.freeze(torch.bfloat16 if bf16 else torch.float32)

    def remember(self, episode: Batch) -> None:
        self.buffer.add(episode)

    def calibrate(self) -> None:
        """Fix the input scaling from the warm-up's observations (ours)."""
        s = self.buffer.data["s"][: self.buffer.added].double()
        mean, std = s.mean(0), s.std(0, correction=0)
        std = torch.where(std > 0, std + 1e-3, mean.abs().clamp(min=1))  # a constant may start to vary later
        large = s.square().mean(0).sqrt() > self.config.rescale_above
        self.center.copy_(torch.where(large, mean, 0))
        self.scale.copy_(torch.where(large, std, 1))
        for actor in self.online.actor, self.target.actor:
            actor.mean[: len(mean)], actor.std[: len(mean)] = (mean - self.center) / self.scale, std / self.scale

    def new_policy(self, spaces: "Spaces", task: dict[str, Any]) -> Policy:
        c = self.config
        return self.policy_class(spaces, c.emb_dim * c.actor_emb, c.pop_dim, c.hidden_dim, c.beta, task)

    def policy_weights(self) -> dict[str, Tensor]:
        """The current actor and the fixed f, under `Policy`'s names."""
        f = self.online.encoder.f.state_dict(prefix="f.") if self.online.encoder and self.config.actor_emb else {}
        return {"center": self.center, "scale": self.scale, **f, **self.online.actor.state_dict(prefix="actor.")}

    def get_extra_state(self) -> dict[str, Any]:
        adam = {name: optimizer.state_dict()["state"] for name, optimizer in self.optimizers.items()}
        counters = {"updates": self.updates, "random": self.random.get_state(), "losses": self.losses}
        return {"adam": adam, "buffer": self.buffer.state_dict(), **counters}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(optimizer.state_dict() | {"state": copy.deepcopy(state["adam"][name])})
        self.buffer.load_state_dict(state["buffer"])
        self.updates = state["updates"]
        self.random.set_state(state["random"].clone())
        self.losses.copy_(state["losses"])


# ----------------------------------------------- The loop (Algorithm 1) -----------------------------------------------


@dataclass
class CheckpointRule:
    """TD7's policy checkpoints: keep the policy whose worst training return is the best so far."""

    allowed: int = 1  # episodes in a full assessment
    episodes: int = 0  # of the policy under assessment
    worst: float = math.inf
    best_worst: float = -math.inf

    def judge(self, episode_return: float) -> Literal["play on", "drop", "keep"]:
        self.episodes, self.worst = self.episodes + 1, min(self.worst, episode_return)
        if self.worst >= self.best_worst and self.episodes < self.allowed:
            return "play on"
        kept = self.worst >= self.best_worst
        self.episodes, self.worst, self.best_worst = 0, math.inf, max(self.worst, self.best_worst)
        return "keep" if kept else "drop"

    def lengthen(self, episodes: int, share: float) -> None:
        """Assess for longer, against a lower bar. TD7 multiplies by `share`, which would raise a negative bar."""
        self.allowed = episodes
        self.best_worst *= share if self.best_worst > 0 else 2 - share


@dataclass
class Progress:
    """Where a run stands between episodes."""

    step: int = 0
    episode: int = 0
    unlearned: int = 0  # steps that the policy under assessment has collected
    owed: int = 0  # updates to make before the next episode
    seconds: float = 0.0
    evals: list[dict[str, float]] = field(default_factory=list)
    recent: dict[str, list[float]] = field(default_factory=dict)  # training returns and losses since the last of those

    @property
    def evaluated(self) -> int:
        return int(self.evals[-1]["step"]) if self.evals else 0

    @property
    def learned(self) -> int:
        return self.step - self.unlearned - self.owed


class Run:
    """Algorithm 1 as a loop that can stop anywhere: an episode changes nothing until it has been played whole."""

    LOSSES = ("encoder_loss", "critic_loss", "actor_loss")

    def __init__(self, config: Config, envs: list[gym.Env], agent: Agent, task: dict[str, Any]) -> None:
        self.config, self.agent, self.env, self.eval_envs = config, agent, envs[0], envs[1:]
        self.spaces, self.rule, self.progress = Spaces.of(self.env), CheckpointRule(), Progress()
        self.policy, self.checkpoint = (agent.new_policy(self.spaces, task) for _ in range(2))
        self.checkpoint.load_state_dict(agent.policy_weights())
        self.result: tuple[list[float], dict[str, float]] | None = None  # the checkpoint's evaluation, once made
        self.accelerate = cache(agent.accelerate)  # once, and only if the run gets as far as an update
        self.signals, self.bar, self.origin = Signals(), tqdm(disable=True), time.monotonic()
        self.board: Any = None
        self.paced_from: tuple[int, float] | None = None  # the update count and the clock, once compiling is over

    def clock(self) -> float:
        return time.monotonic() - self.origin

    def loop(self) -> None:
        c, p = self.config, self.progress
        self.evaluate_up_to(p.step)
        while p.evaluated < c.steps:
            self.learn()
            episode = self.play()
            if episode is None:  # cut short by the last step: a longer run will play it again, whole
                return self.evaluate_up_to(c.steps)
            self.evaluate_up_to(p.step + len(episode.r) - 1)
            with self.signals.held():
                self.absorb(episode)
            self.evaluate_up_to(p.step)

    @torch.inference_mode()
    def play(self) -> Batch | None:
        """One training episode, or None if the run's last step comes first."""
        c, p, M = self.config, self.progress, self.spaces.action_dim
        random, m = episode_random(c.seed, False, p.episode), torch.zeros(1, self.policy.state_dim)
        if p.step >= c.start_steps:
            self.policy.load_state_dict(self.agent.policy_weights())
        rows: list[tuple[Any, ...]] = []
        with at_step(lambda: p.step + len(rows) + 1):
            s = env_reset(self.env, self.spaces, random)
            for _ in range(c.steps - p.step):
                if p.step < c.start_steps:
                    a, m2 = random.uniform(-1, 1, M), m
                else:
                    action, m2, _ = self.policy(torch.from_numpy(s[None]), m)
                    a = (action.numpy()[0] + random.normal(0, c.exploration_noise, M)).clip(-1, 1)
                s2, r, terminated, truncated = env_step(self.env, self.spaces, a)
                rows.append((s, a, r, s2, terminated, m.numpy()[0], m2.numpy()[0]))
                if terminated or truncated:
                    return Batch(*(torch.from_numpy(np.array(x, np.float32)) for x in zip(*rows, strict=True)))
                s, m = s2, m2
        return None

    def absorb(self, episode: Batch) -> None:
        """Store an episode, and judge the policy that played it."""
        c, p = self.config, self.progress
        warming_up, episode_return = p.step < c.start_steps, episode.r.sum().item()
        self.agent.remember(episode)
        p.step, p.episode = p.step + len(episode.r), p.episode + 1
        p.recent.setdefault("train_return", []).append(episode_return)
        if warming_up:
            if p.step >= c.start_steps:
                self.agent.calibrate()
            return
        p.unlearned += len(episode.r)
        verdict = self.rule.judge(episode_return) if c.checkpoints else "keep"
        if verdict == "keep":
            self.checkpoint.load_state_dict(self.policy.state_dict())
            self.result = None
        if verdict != "play on":
            p.owed, p.unlearned = p.unlearned, 0

    def learn(self) -> None:
        """Make the updates that are owed, one per step collected. Saves happen here, every few minutes."""
        c, p, agent = self.config, self.progress, self.agent
        while True:
            self.bar.set_postfix_str(self.status(), refresh=False)
            self.bar.update(p.learned - self.bar.n)
            if self.clock() > p.seconds + SAVE_SECONDS:
                self.save()
            if not p.owed:
                return
            self.accelerate()
            with self.signals.held(), at_step(lambda: p.step):
                for _ in range(min(p.owed, 20)):
                    if agent.updates == c.checkpoint_switch:
                        self.rule.lengthen(c.checkpoint_episodes, c.checkpoint_reset)
                    agent.update()
                    p.owed -= 1
                weights = sum(w.detach().sum() for w in agent.parameters() if w.requires_grad)  # the last step's too
                require((agent.losses + weights).isfinite().all(), "a loss is not finite: lower --lr, or scale rewards")
                for name, loss in zip(self.LOSSES, agent.losses.tolist(), strict=True):
                    p.recent.setdefault(name, []).append(loss)
            self.paced_from = self.paced_from or (agent.updates, self.clock())

    def evaluate_up_to(self, last: int) -> None:
        """Log every evaluation that is due by step `last`. Its seeds are fixed, so a checkpoint is evaluated once."""
        c, p = self.config, self.progress
        while p.evaluated < c.steps:
            step = min((max(p.evaluated, p.step - 1) // c.eval_every + 1) * c.eval_every, c.steps)
            if step > last:
                return
            if self.result is None:
                with at_step(partial(int, step)):
                    self.result = evaluate(self.checkpoint, self.eval_envs, c.eval_episodes, c.seed)
                self.checkpoint.save(c.folder / "policy.pt")
                write_file(c.folder / "energy.json", estimate_energy(self.checkpoint, self.result[1]))
            returns, rates = self.result
            row = {"step": step, "return_mean": float(np.mean(returns)), "return_std": float(np.std(returns))}
            row["seconds"] = round(self.clock(), 1)
            row |= {name: float(np.mean(p.recent.get(name, math.nan))) for name in ("train_return", *self.LOSSES)}
            row |= {f"rate_{name}": rate for name, rate in rates.items()}
            with self.signals.held():
                p.evals, p.recent = [*p.evals, row], {}
                self.log(row)

    def log(self, row: dict[str, float]) -> None:
        write_file(self.config.folder / "evals.csv", [row.keys(), *(old.values() for old in self.progress.evals)])
        if self.board:
            for name, value in row.items():
                self.board.add_scalar(name, value, row["step"])
        self.bar.set_postfix_str(self.status(), refresh=False)
        if self.bar.disable:  # a log file gets plain lines instead of the bar
            print(f"step {row['step']:,}: {self.status()}", flush=True)

    def status(self) -> str:
        """The last return and the time left. That goes by the mean pace of updates, since they come in bursts."""
        c, p, since = self.config, self.progress, self.paced_from
        parts = [f"return {row['return_mean']:.1f}" for row in p.evals[-1:]]
        if since and self.agent.updates > since[0] and p.evaluated < c.steps:
            speed = (self.agent.updates - since[0]) / (self.clock() - since[1])
            parts.append(f"{speed:.0f} steps/s, {tqdm.format_interval((c.steps - p.learned) / speed)} left")
        return ", ".join(parts)

    def save(self) -> None:
        with self.signals.held():
            self.progress.seconds = self.clock()
            state = {"spaces": self.spaces.plain, "progress": vars(self.progress), "rule": vars(self.rule)}
            state |= {"agent": self.agent.state_dict(), "checkpoint": self.checkpoint.state_dict()}
            write_file(self.config.folder / "resume.pt", {"kind": "resume", "format": FORMAT, **state})

    def restore(self, path: Path) -> None:
        with read_file(path, "resume") as saved:
            require(saved["spaces"] == self.spaces.plain, f"the environment's spaces have changed since {path}")
            self.progress, self.rule = Progress(**saved["progress"]), CheckpointRule(**saved["rule"])
            self.agent.load_state_dict(saved["agent"])
            self.checkpoint.load_state_dict(saved["checkpoint"])

    def finish(self) -> None:
        """Train to the last step. On Ctrl-C or SIGTERM, save and pass the signal's exception on."""
        c, p = self.config, self.progress
        self.origin = time.monotonic() - p.seconds
        print(f"Training in {c.folder}, from step {p.step:,} to {c.steps:,}; learning starts at {c.start_steps:,}")
        sys.stdout.flush()
        self.bar = tqdm(total=c.steps, initial=p.learned, bar_format="{l_bar}{bar}| {n:,}{postfix}", disable=None)
        with self.bar, ExitStack() as stack:
            if c.tensorboard:
                from torch.utils.tensorboard import SummaryWriter

                self.board = stack.enter_context(SummaryWriter(c.folder, purge_step=p.evaluated + 1))
            stack.enter_context(self.signals)
            try:
                if not p.step:
                    self.save()
                self.loop()
                self.bar.update(c.steps - self.bar.n)
                self.save()
            except (KeyboardInterrupt, SystemExit):
                self.save()
                tqdm.write(f"Saved at step {p.step:,}. Run the same command again to continue.")
                raise


# ---------------------------------------------------- Energy (4.4) ----------------------------------------------------

NJ_PER_MAC, NJ_PER_SOP = 3.97e-3, 77e-6
RATES = ("input", "fc1", "fc2", "fc3")


def estimate_energy(policy: Policy, rates: dict[str, float]) -> dict[str, Any]:
    """Operations and energy per action, in the fully connected layers alone, beside two ANN actors."""
    N, M = policy.spaces.obs_dim, policy.spaces.action_dim
    layers = {
        name: {"macs": macs, "sops": sops, "nj": macs * NJ_PER_MAC + sops * NJ_PER_SOP}
        for name, (macs, sops) in policy.operations(rates).items()
    }
    total = {key: sum(layer[key] for layer in layers.values()) for key in ("macs", "sops", "nj")}
    return total | {
        "ann_nj": total["macs"] * NJ_PER_MAC,
        "spiking_nj": total["sops"] * NJ_PER_SOP,
        "td7_nj": 256 * ((N + 256 + 256) + (N + 512 + 256 + M)) * NJ_PER_MAC,  # its f, then its actor
        "td3_nj": 256 * (N + 256 + M) * NJ_PER_MAC,
        "firing_rates": rates,
        "layers": layers,
    }


# --------------------------------- Speed: the first layer as a table, and GPU graphs ----------------------------------

# The population code is a thermometer: an input at level k fires the first |k| neurons of its sign's population. So
# the current that it sends is one row of a table of the weights' running sums, and the first layer's product with the
# spikes is a sum of D rows: 2P times fewer operations. The custom ops keep the compiler from unrolling their loops.


@torch.library.custom_op("spiking_td7::running_sums", mutates_args=())
def running_sums(weight: Tensor) -> Tensor:
    """Weights [2, P, D, H] of the positive and negative populations -> the table [2P + 1, D, H] for levels -P to P."""
    P, table = weight.shape[1], weight.new_empty(2 * weight.shape[1] + 1, *weight.shape[2:])
    rows = table.unbind()
    rows[P].zero_()
    for sign, population in zip((1, -1), weight, strict=True):
        for k, neuron in enumerate(population):  # cumsum takes five times as long
            torch.add(rows[P + sign * k], neuron, out=rows[P + sign * (k + 1)])
    return table


@torch.library.custom_op("spiking_td7::sums_from_top", mutates_args=("x",))
def sums_from_top(x: Tensor) -> None:
    """Add to each of x's [2, P, D, H] neurons all those above it in its population."""
    for neuron, below in pairwise(x.unbind(1)[::-1]):
        below.add_(neuron)


running_sums.register_fake(lambda weight: weight.new_empty(2 * weight.shape[1] + 1, *weight.shape[2:]))


def look_up(table: Tensor, level: Tensor, zero_rows: Tensor) -> Tensor:
    return F.embedding_bag(zero_rows.add(level, alpha=level.shape[1]), table.flatten(0, 1), mode="sum")  # [B, H]


class PopulationLayer(torch.autograd.Function):
    """spikes(u) @ weight, by table, with a straight-through gradient for u."""

    @staticmethod
    def forward(ctx: Any, u: Tensor, level: Tensor, zero_rows: Tensor, weight: Tensor) -> Tensor:
        table = running_sums(weight)
        ctx.save_for_backward(u, level, table[-1], table[0])
        ctx.pop_dim = weight.shape[1]
        return look_up(table, level, zero_rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, Tensor]:
        u, level, positive, negative = ctx.saved_tensors
        # d spike / d|u| = 1 for each neuron on u's side, and a side's weights sum to its end of the table.
        grad_u = torch.where(u >= 0, grad @ positive.T, -grad @ negative.T)
        # spikes.T @ grad is the lookup in reverse: credit each input's highest neuron to fire, then all below it.
        P, D = ctx.pop_dim, u.shape[1]
        highest = (level.abs() - 1 + P * (level < 0)).masked_fill(level == 0, 2 * P)  # a spare neuron for no spike
        bags, rows = (2 * P + 1) * D, (highest * D + torch.arange(D, device=u.device)).int().flatten()
        padding = (0, max(2**15 - len(rows), 0))  # from this length, torch's CPU sort is a faster radix sort
        rows, order = F.pad(rows, padding, value=bags).sort(stable=True)
        starts = torch.searchsorted(rows, torch.arange(bags, dtype=torch.int32, device=u.device))
        sums = F.embedding_bag(order[: u.numel()] // D, grad, starts, mode="sum")[:-D].view(2, P, D, -1)
        sums_from_top(sums)
        return grad_u, None, None, sums


def cuda_graphed(step: Callable[[], None]) -> Callable[[], None]:
    """Run `step` once as it is, which warms it up, and from then on as one CUDA graph."""
    graph, stream, recorded = torch.cuda.CUDAGraph(), torch.cuda.Stream(), False

    def run() -> None:
        nonlocal recorded
        if recorded:
            return graph.replay()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
        with torch.cuda.graph(graph, stream=stream):  # waits for that step, then records one without running it
            step()
        recorded = True

    return run


# ---------------------------------------------------- Environments ----------------------------------------------------

MakeEnv = Callable[[], gym.Env]


class Spaces:
    """Maps an environment's observations to flat vectors, and actions in [-1, 1] to its own. Made of plain values."""

    def __init__(self, parts: list[dict[str, Any]], low: Any, high: Any, dtype: str) -> None:
        self.plain = {"parts": parts, "low": low, "high": high, "dtype": dtype}
        self.parts, self.low, self.high = parts, np.array(low, dtype), np.array(high, dtype)
        self.middle, self.reach = np.array(high) / 2 + np.array(low) / 2, np.array(high) / 2 - np.array(low) / 2
        self.obs_dim = sum(sum(n for _, n in part["classes"]) or math.prod(part["shape"]) for part in parts)
        self.action_dim = self.low.size

    @classmethod
    def of(cls, env: gym.Env) -> Self:
        actions = env.action_space
        if not (isinstance(actions, gym.spaces.Box) and actions.dtype.kind == "f"):
            raise InputError(f"the actions are {actions}, but the method needs continuous ones: use a Box of floats")
        bounded = np.all(np.abs([actions.low, actions.high], dtype=float) < 1e30)
        require(bounded, f"the actions are unbounded, {actions}: give the action space its real, finite bounds")
        parts = cls.describe(env.observation_space)
        spaces = cls(parts, actions.low.tolist(), actions.high.tolist(), actions.dtype.name)
        require(spaces.obs_dim and spaces.action_dim, "the observation and the action each need at least one number")
        return spaces

    @classmethod
    def describe(cls, space: gym.Space, path: tuple[str | int, ...] = ()) -> list[dict[str, Any]]:
        """One entry for each array in an observation. `classes` has (first, count) for each value coded one-hot."""
        match space:
            case gym.spaces.Dict():
                return [part for key, inner in space.items() for part in cls.describe(inner, (*path, key))]
            case gym.spaces.Tuple():
                return [part for key, inner in enumerate(space) for part in cls.describe(inner, (*path, key))]
            case gym.spaces.Discrete():
                classes = [[int(space.start), int(space.n)]]
            case gym.spaces.MultiDiscrete():
                classes = np.stack([space.start.ravel(), space.nvec.ravel()], axis=1).tolist()
            case gym.spaces.Box() | gym.spaces.MultiBinary():
                classes = []
            case _:
                raise InputError(f"the observation holds {space}, which has no fixed size: wrap it as a Box")
        require(all(type(key) in (str, int) for key in path), f"observation keys must be plain strings, not {path}")
        return [{"path": list(path), "shape": list(space.shape or ()), "classes": classes}]

    def flatten(self, observation: Any) -> np.ndarray:
        """One observation -> a new float32 array [N], or a batch of them -> [B, N]."""
        columns = []
        for part in self.parts:
            shape = tuple(part["shape"])
            try:
                x = np.asarray(reduce(getitem, part["path"], observation), dtype=float)
            except (LookupError, TypeError, ValueError) as error:
                raise InputError(f"observation{part['path'] or ''} must be numbers of shape {shape}") from error
            if shape not in (x.shape, x.shape[1:]) or not x.size:
                raise InputError(f"observation{part['path'] or ''} has shape {x.shape}, not {shape} or a batch of that")
            x = x.reshape(-1) if x.shape == shape else x.reshape(len(x), -1)
            if part["classes"]:
                codes = [x[..., [i]] == first + np.arange(count) for i, (first, count) in enumerate(part["classes"])]
                require(all(code.any(-1).all() for code in codes), f"observation{part['path']} is outside its space")
                x = np.concatenate(codes, axis=-1)
            columns.append(x)
        if len(columns) > 1:
            require(len({x.shape[:-1] for x in columns}) == 1, "the observation's parts differ in batch size")
        flat = np.concatenate(columns, axis=-1)
        require(np.abs(flat).max() < 1e38, "the observation is not finite")  # a spiking actor would not show a NaN
        return flat.astype(np.float32)

    def action(self, a: np.ndarray) -> np.ndarray:
        """[..., M] in [-1, 1] -> the environment's shape, bounds and type."""
        action = (self.middle + self.reach * a.reshape(a.shape[:-1] + self.low.shape)).astype(self.low.dtype)
        return np.asarray(np.minimum(np.maximum(action, self.low), self.high))  # rounding may cross a bound


def open_env(config: Config, make_env: MakeEnv | None = None) -> gym.Env:
    limit = config.max_episode_steps
    if make_env is not None:
        env = gym.wrappers.TimeLimit(make_env(), limit) if limit else make_env()
    else:
        require(config.env, "name an environment, as in --env Hopper-v4, or a policy to evaluate with --load")
        try:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # -v4 is "out of date"
                kwargs: dict[str, Any] = {"max_episode_steps": limit, "disable_env_checker": True} | config.env_kwargs
                env = gym.make(str(config.env), **kwargs)
        except Exception as error:
            old = isinstance(error, ImportError) and re.fullmatch(r"\w+-v[23]", str(config.env))
            cause = f"it needs the retired mujoco-py; use {str(config.env)[:-1]}4" if old else error
            raise InputError(f"cannot make the environment {config.env!r}: {cause}") from error
    require(env.has_wrapper_attr("_max_episode_steps"), "the environment has no time limit: set --max-episode-steps")
    return env


@contextmanager
def running(config: Config, make_env: MakeEnv | None, count: int) -> Iterator[list[gym.Env]]:
    """`count` environments, with the process set up for a run. Everything is put back afterwards."""
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(config.threads)
        # Left alone, MuJoCo writes its warnings to MUJOCO_LOG.TXT, and some are about Gymnasium's own models.
        stack.callback(mujoco.set_mju_user_warning, mujoco.get_mju_user_warning())
        mujoco.set_mju_user_warning(lambda text: "deprecated" in text or tqdm.write(f"MuJoCo: {text}"))
        envs = [stack.enter_context(open_env(config, make_env)) for _ in range(count)]
        require(len({id(env.unwrapped) for env in envs}) == count, "make_env must build a new environment on each call")
        yield envs


def episode_random(seed: int, evaluation: bool, episode: int) -> np.random.Generator:
    """Each episode has its own random stream, so that no simulator state has to be saved."""
    return np.random.default_rng([seed, evaluation, episode])


def observe(spaces: Spaces, observation: Any) -> np.ndarray:
    s = spaces.flatten(observation)
    require(s.size == spaces.obs_dim, "the environment gave a batch of observations: use a plain, single environment")
    return s.reshape(-1)


def env_reset(env: gym.Env, spaces: Spaces, random: np.random.Generator) -> np.ndarray:
    return observe(spaces, env.reset(seed=int(random.integers(2**31)))[0])


def env_step(env: gym.Env, spaces: Spaces, a: np.ndarray) -> tuple[np.ndarray, float, bool, bool]:
    observation, reward, terminated, truncated, _ = env.step(spaces.action(a))
    reward = np.asarray(reward, float)
    if reward.size != 1 or not abs(reward.item()) < 1e38:
        raise InputError(f"the reward is {reward}, not one finite number")
    return observe(spaces, observation), reward.item(), bool(terminated), bool(truncated)


@torch.inference_mode()
def evaluate(policy: Policy, envs: list[gym.Env], episodes: int, seed: int) -> tuple[list[float], dict[str, float]]:
    """Noise-free returns, and the firing rates over all their steps. The environments are stepped together."""
    returns, rates, steps = [0.0] * episodes, torch.zeros(len(RATES), dtype=torch.float64), 0
    for first in range(0, episodes, len(envs)):
        live = list(zip(range(first, episodes), envs, strict=False))
        s = np.stack([env_reset(env, policy.spaces, episode_random(seed, True, k)) for k, env in live])
        m = torch.zeros(len(live), policy.state_dim)
        while live:
            a, m, level = policy(torch.from_numpy(s), m)
            rates, steps = rates + policy.firing_rates(m, level).sum(0), steps + len(live)
            going = []
            for row, ((k, env), action) in enumerate(zip(live, a.numpy(), strict=True)):
                s[row], reward, terminated, truncated = env_step(env, policy.spaces, action)
                returns[k] += reward
                if not (terminated or truncated):
                    going.append(row)
            if len(going) < len(live):
                live, s, m = [live[row] for row in going], s[going], m[going]
    return returns, dict(zip(RATES, (rates / steps).tolist(), strict=True))


# ----------------------------------------------- Files, limits, signals -----------------------------------------------

SAVE_SECONDS = 480
MAY_CHANGE = ("out", "load", "steps", "eval_every", "eval_episodes", "device", "threads", "compile", "tensorboard")
PACKAGES = ("torch", "snntorch", "gymnasium", "mujoco", "numpy")


def write_file(path: Path, contents: Any) -> None:
    """Replace a .pt, .json or .csv file in one step, so that a kill or a full disk leaves the last good one."""
    temporary = path.with_name(path.name + ".tmp")
    try:
        with temporary.open("wb") as file:
            if path.suffix == ".json":
                file.write(json.dumps(contents, indent=2).encode() + b"\n")
            elif path.suffix == ".csv":
                file.write("".join(",".join(map(str, row)) + "\n" for row in contents).encode())
            else:
                torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except (OSError, RuntimeError) as error:  # torch wraps the system's error in its own
        cause = error if isinstance(error, OSError) else error.__context__ or error
        raise InputError(f"cannot write {path}: {cause}. The last good files are kept") from error
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def read_file(path: Path, kind: str) -> Iterator[dict[str, Any]]:
    """A file's contents, which run no code. If they cannot be read or used, the error names the file."""
    require(path.is_file(), f"there is no {kind} file at {path}")
    try:
        if kind == "config":
            saved = json.loads(path.read_bytes())
        else:
            saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        require(saved["kind"] == kind, f"{path} is a {saved['kind']} file, not a {kind} file")
        require(saved["format"] <= FORMAT, f"{path} has format {saved['format']}: it needs a newer spiking_td7.py")
        yield saved
    except InputError:
        raise
    except Exception as error:
        cause = error.strerror if isinstance(error, PermissionError) else "it is damaged, or from another program"
        raise InputError(f"cannot read {path} as a {kind} file: {cause}") from error


def memory_needs(c: Config, spaces: Spaces) -> dict[str, int]:
    """Roughly, in bytes, by the flag that sets each. A weight also has a gradient, Adam's moments and frozen copies."""
    N, M, P, H, Z = spaces.obs_dim, spaces.action_dim, c.pop_dim, c.hidden_dim, c.emb_dim
    D, L = N + Z * c.actor_emb, 2 * H + 2 * M * P
    return {
        "--buffer-size": min(c.buffer_size, c.steps) * (8 * N + 4 * M + 2 * L + 24),
        "--emb-dim, --pop-dim or --hidden-dim": 56 * H * (2 * D * P + L + 6 * (N + M + Z + H)),
        "--batch-size": 32 * c.batch_size * (N + D + L + 8 * H),
    }


def check_resources(c: Config, spaces: Spaces) -> None:
    """Refuse a run that needs a missing device or package, or more memory than is free."""
    require(not c.tensorboard or find_spec("tensorboard"), "--tensorboard needs: pip install tensorboard")
    needs, free = memory_needs(c, spaces), psutil.virtual_memory().available
    if c.device != "cpu":
        found = (torch.device(c.device).index or 0) < torch.cuda.device_count()
        require(found, f"--device {c.device}: PyTorch finds no such GPU; use --device cpu")
        free = torch.cuda.mem_get_info(c.device)[0]
    need, largest = sum(needs.values()), max(needs, key=lambda name: needs[name])
    advice = f"lower {largest}, or shrink the observation ({spaces.obs_dim:,} numbers)"
    require(need < free, f"the run needs about {need / 1e9:,.1f} GB of memory and {free / 1e9:.1f} is free: {advice}")


def is_finished(config: Config) -> bool:
    """Whether the run's folder has reached `config.steps`. Refuses a folder that holds anything but this run."""
    folder, elsewhere = config.folder, "choose another --out"
    if not (folder / "config.json").exists():
        clash = [name for name in ("resume.pt", "policy.pt", "evals.csv", "energy.json") if (folder / name).exists()]
        require(not clash, f"{folder} holds {', '.join(clash)} but no config.json: {elsewhere}")
        return False
    with read_file(folder / "config.json", "config") as saved:
        ours, theirs = json.loads(json.dumps(asdict(config))), saved["settings"]
        changed = [name for name in ours | theirs if name not in MAY_CHANGE and ours.get(name) != theirs.get(name)]
    differences = "; ".join(f"{flag(name)} {theirs.get(name)}, not {ours.get(name)}" for name in changed)
    require(not changed, f"{folder} holds a run with {differences}: match that to continue it, or {elsewhere}")
    if (folder / "resume.pt").exists():
        with read_file(folder / "resume.pt", "resume") as saved:
            p = Progress(**saved["progress"])
        require(p.evaluated >= config.steps or p.step <= config.steps, f"--steps: {folder} is at {p.step:,} already")
        return p.evaluated >= config.steps
    if (folder / "evals.csv").exists():  # the resume file was deleted, to save space
        reached = max(map(int, re.findall(rb"(?m)^\d+", (folder / "evals.csv").read_bytes())), default=0)
        require(reached >= config.steps, f"{folder} stopped at step {reached:,} and has no resume.pt: {elsewhere}")
        return True
    return False


def lock(folder: Path) -> filelock.AcquireReturnProxy:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(folder / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(f"another process is training in {folder}: stop it, or choose another --out") from None
    except OSError as error:
        raise InputError(f"cannot use {folder} as the run's folder: {error.strerror}") from None


def write_config(c: Config) -> None:
    hardware = {"cpu": torch.cpu.get_capabilities().get("cpu_name"), "system": platform.platform()}
    hardware["gpu"] = None if c.device == "cpu" else torch.cuda.get_device_name(c.device)
    versions = {"python": platform.python_version()} | {name: version(name) for name in PACKAGES}
    record = {"kind": "config", "format": FORMAT, "settings": asdict(c), "versions": versions, "hardware": hardware}
    write_file(c.folder / "config.json", record)


@contextmanager
def at_step(step: Callable[[], int]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"stopped at step {step():,}: {error}") from None


class Signals(ExitStack):
    """The first Ctrl-C or SIGTERM raises at once or, under `held`, as soon as the run's state is whole again."""

    holding, pending, raised = False, 0, False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                self.callback(signal.signal, number, signal.signal(number, self.receive))
        return self

    def receive(self, number: int, _: object = None) -> None:
        self.pending = number
        if not (self.holding or self.raised):
            self.raised = True
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    @contextmanager
    def held(self) -> Iterator[None]:
        self.holding = True
        yield
        self.holding = False
        if self.pending:
            self.receive(self.pending)


# ---------------------------------------------------- Entry points ----------------------------------------------------


def summary(returns: Sequence[float], energy: dict[str, Any]) -> str:
    rates = ", ".join(f"{name} {rate:.1%}" for name, rate in energy["firing_rates"].items())
    rows = energy["layers"] | {"total": energy}
    return "\n".join([
        f"Return: {np.mean(returns):.1f} +- {np.std(returns):.1f} over {len(returns)} episodes",
        f"Firing rates: {rates}",
        "Energy per action, an estimate of the fully connected layers only:",
        f"  {'':<6}{'MACs':>10}{'SOPs':>10}{'nJ':>9}",
        *(f"  {name:<6}{row['macs']:>10,.0f}{row['sops']:>10,.0f}{row['nj']:>9.1f}" for name, row in rows.items()),
        "  ANN {ann_nj:.1f} + spiking {spiking_nj:.1f} nJ; TD7 {td7_nj:.1f} nJ, TD3 {td3_nj:.1f} nJ".format(**energy),
    ])  # fmt: skip


def train(config: Config, make_env: MakeEnv | None = None, agent_class: type[Agent] = Agent) -> Policy:
    """Train, or continue the run in `config.folder`, and return the policy checkpoint.

    `make_env` builds a new environment on each call, in place of `config.env`.
    """
    c = replace(config)  # checks the settings again, in case they were changed after construction
    with running(c, make_env, 1 + min(c.eval_episodes, 10)) as envs, ExitStack() as stack:
        spaces = Spaces.of(envs[0])
        if not is_finished(c):  # every refusal comes before the folder is touched
            check_resources(c, spaces)
            stack.enter_context(lock(c.folder))
        if is_finished(c):  # asked again, now that no other process can change the answer
            print(f"The run in {c.folder} is finished. A larger --steps extends it.")
            return agent_class.policy_class.load(c.folder / "policy.pt")
        if c.device != "cpu":
            stack.enter_context(torch.cuda.device(c.device))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(c.seed)
            agent = agent_class(c, spaces.obs_dim, spaces.action_dim)
        task = {"env": None if make_env else c.env, "max_episode_steps": c.max_episode_steps}
        run = Run(c, envs, agent, task | {"env_kwargs": json.loads(json.dumps(c.env_kwargs))})
        if (c.folder / "resume.pt").exists():
            run.restore(c.folder / "resume.pt")
        write_config(c)
        run.finish()
    assert run.result is not None
    print(summary(run.result[0], estimate_energy(run.checkpoint, run.result[1])))
    return run.checkpoint


def task_config(policy: Policy, config: Config) -> Config:
    """`config`, with the policy's own environment wherever it names none."""
    saved = policy.task.get("env")
    if config.env and config.env != saved:
        return config
    require(saved, "this policy was trained through make_env: name its environment with --env")
    # A file must not choose what gets imported.
    require(config.env or ":" not in str(saved), f"the policy's environment is in a module: confirm with --env {saved}")
    kwargs, limit = policy.task["env_kwargs"] | config.env_kwargs, policy.task["max_episode_steps"]
    return replace(config, env=saved, env_kwargs=kwargs, max_episode_steps=config.max_episode_steps or limit)


@contextmanager
def policy_envs(policy: Policy, config: Config) -> Iterator[list[gym.Env]]:
    """Environments to evaluate a trained policy in, checked against its spaces."""
    with running(task_config(policy, config), None, min(config.eval_episodes, 10)) as envs:
        ours, theirs = policy.spaces, Spaces.of(envs[0])
        sizes = [f"{x.obs_dim} observations and {x.action_dim} actions" for x in (ours, theirs)]
        difference = sizes[1] if sizes[0] != sizes[1] else "another layout or other action bounds"
        require(ours.plain == theirs.plain, f"the policy takes {sizes[0]}, but the environment has {difference}")
        yield envs


def assess(policy: Policy, config: Config) -> tuple[list[float], dict[str, Any]]:
    """A trained policy's returns and energy estimate."""
    with policy_envs(policy, config) as envs:
        returns, rates = evaluate(policy, envs, config.eval_episodes, config.seed)
    return returns, estimate_energy(policy, rates)


@contextmanager
def command_line() -> Iterator[None]:
    """Errors as one line and an exit status, and module:Id-v0 found in the working folder."""
    sys.path.append(os.getcwd())
    try:
        yield
    except InputError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def main(parse: Callable[[], tuple[Config, type[Agent]]] = lambda: (tyro.cli(Config), Agent)) -> None:
    with command_line():
        config, agent_class = parse()
        if config.load is None:
            train(config, agent_class=agent_class)
        else:
            print(summary(*assess(agent_class.policy_class.load(config.load), config)))


if __name__ == "__main__":
    main()
