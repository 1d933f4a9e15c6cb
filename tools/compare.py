"""Which runs may be pooled and compared, and the statistics on them."""

import shlex
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from scipy import stats

from spiking_td7 import require
from tools.baselines import BASELINES
from tools.runs import TASKS, VARIANTS, Result, changed, words

PROTOCOL = ("steps", "eval_every", "eval_episodes", "env_kwargs", "max_episode_steps")
NAMED_ELSEWHERE = ("env", "seed", "device", "threads", "compile", "tensorboard", *PROTOCOL)


@dataclass
class Study:
    """Runs of one length, evaluated alike on the same simulator, so that they can share a table."""

    steps: int
    protocol: str
    cells: dict[tuple[str, str], list[Result]] = field(default_factory=dict)  # by (label, task), unfinished too

    @property
    def tasks(self) -> list[str]:
        found = {task for _, task in self.cells}
        return [task for task in TASKS if task in found] + sorted(found - set(TASKS))

    @property
    def labels(self) -> list[str]:
        found = {label for label, _ in self.cells}
        return [label for label in VARIANTS if label in found] + sorted(found - set(VARIANTS))

    def finished(self, label: str, task: str) -> list[Result]:
        return [run for run in self.cells.get((label, task), []) if run.finished]

    def best(self, label: str, task: str) -> np.ndarray:
        """Each seed's best evaluation."""
        return np.array([run.evals["return_mean"].max() for run in self.finished(label, task)])

    def final(self, label: str, task: str) -> np.ndarray:
        return np.array([run.evals["return_mean"][-1] for run in self.finished(label, task)])


def extra_flags(run: Result) -> set[str]:
    """The settings that affect learning, differ from the defaults and are not in the variant's name."""
    named = NAMED_ELSEWHERE + (
        ("actor_emb", "critic_emb", "emb_dim", "pop_dim") if run.config.variant not in BASELINES else ()
    )
    return {shlex.join(words({name: value})) for name, value in changed(run.config).items() if name not in named}


def studies(folder: Path) -> list[Study]:
    """Every run under `folder`, longest first. Seeds are pooled only if all else about their runs is the same."""
    groups = defaultdict(list)
    for path in sorted(folder.rglob("config.json")):
        run = Result.read(path.parent)
        settings = {name: value for name, value in changed(run.config).items() if name in PROTOCOL[1:]}
        simulator = f"Gymnasium {run.versions.get('gymnasium')}, MuJoCo {run.versions.get('mujoco')}"
        groups[run.config.steps, simulator, shlex.join(words(settings))].append(run)
    require(groups, f"there are no runs under {folder}")
    found = []
    for (steps, simulator, protocol), runs in sorted(groups.items(), reverse=True):
        common = set.intersection(*map(extra_flags, runs))
        flags = " ".join([protocol, *sorted(common)]).strip()
        found.append(study := Study(steps, simulator + (f", with {flags}" if flags else "")))
        for run in sorted(runs, key=lambda run: run.config.seed):
            label = " ".join([run.config.variant, *sorted(extra_flags(run) - common)])
            cell = study.cells.setdefault((label, run.config.env or "custom"), [])
            for other in cell:
                require(other.config.seed != run.config.seed, f"{run.folder} repeats the seed of {other.folder}")
            cell.append(run)
    return found


def welch_p(a: np.ndarray, b: np.ndarray) -> float | None:
    """Welch's two-sided p value, or None with too few seeds for one."""
    if min(len(a), len(b)) < 2:
        return None
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # about seeds that all scored the same
        return float(np.nan_to_num(stats.ttest_ind(a, b, equal_var=False).pvalue, nan=1.0))


def interquartile_mean(values: np.ndarray) -> tuple[float, float, float]:
    """The mean without the top and bottom quarters, and its 95% percentile-bootstrap interval. Needs two values."""

    def trimmed(x: np.ndarray, axis: int = 0) -> np.ndarray:
        return stats.trim_mean(x, 0.25, axis=axis)

    interval = stats.bootstrap([values], trimmed, method="percentile", rng=np.random.default_rng(0)).confidence_interval
    return float(trimmed(values)), float(interval.low), float(interval.high)
