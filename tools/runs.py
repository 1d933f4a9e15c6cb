"""The names of the paper's runs, and the way from a run's settings to its command and back from its folder."""

import csv
import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from spiking_td7 import Config, InputError, flag, read_file
from tools.baselines import BASELINES

PYTHON = ["env", f"PYTHONPATH={Path(__file__).parent.parent}", sys.executable]  # finds the tools from any folder
TASKS = ("Ant-v4", "HalfCheetah-v4", "Walker2d-v4", "Hopper-v4")
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "no-emb": {"actor_emb": False, "critic_emb": False},
    "no-actor-emb": {"actor_emb": False},
    "no-critic-emb": {"critic_emb": False},
    **{f"emb{size}": {"emb_dim": size} for size in (16, 32, 128, 256)},
    **{name: {} for name in BASELINES},
}


def changed(config: Config) -> dict[str, Any]:
    """The settings that differ from the defaults, but for the folder."""
    defaults = asdict(type(config)())
    return {name: value for name, value in asdict(config).items() if value != defaults[name] and name != "out"}


def words(settings: dict[str, Any]) -> list[str]:
    result = []
    for name, value in settings.items():
        if isinstance(value, bool):
            result.append(flag(name if value else f"no_{name}"))
        else:
            result += [flag(name), json.dumps(value) if isinstance(value, dict) else str(value)]
    return result


def arguments(config: Config) -> list[str]:
    """What follows `python` in the command that makes this run."""
    module = ["tools.baselines", config.variant] if config.variant in BASELINES else ["spiking_td7"]
    return ["-m", *module, *words(changed(config))]


@dataclass
class Result:
    """What a run has left in its folder so far."""

    folder: Path
    config: Config
    versions: dict[str, str]
    hardware: dict[str, str | None]
    evals: dict[str, np.ndarray]  # by column; empty before the first evaluation
    energy: dict[str, Any]

    @property
    def reached(self) -> int:
        return int(self.evals["step"][-1]) if self.evals else 0

    @property
    def finished(self) -> bool:
        return self.reached >= self.config.steps

    @classmethod
    def read(cls, folder: Path) -> "Result":
        with read_file(folder / "config.json", "config") as saved:
            config = BASELINES.get(saved["settings"].get("method"), Config)(**saved["settings"])
            result = cls(folder, config, saved["versions"], saved["hardware"], {}, {})
        if (folder / "evals.csv").exists():
            try:
                rows = list(csv.DictReader((folder / "evals.csv").read_text("utf-8-sig").splitlines()))
                rows = sorted((row for row in rows if row["step"]), key=lambda row: float(row["step"]))
                columns = ("step", "return_mean", "train_return", "seconds")
                result.evals = {name: np.array([float(row[name] or "nan") for row in rows]) for name in columns if rows}
                energy = json.loads((folder / "energy.json").read_bytes())
                result.energy = {
                    key: energy[key] for key in ("nj", "ann_nj", "spiking_nj", "td7_nj", "td3_nj", "firing_rates")
                }
            except (OSError, LookupError, TypeError, ValueError) as error:
                raise InputError(f"cannot read evals.csv and energy.json in {folder}: {error!r}") from error
        return result
