"""Store a policy's first spiking layer, which is most of its file, in 16 bits.

python -m tools.shrink policy.pt --out small.pt
"""

from pathlib import Path

import numpy as np
import tyro

from spiking_td7 import Config, Policy, assess, command_line, read_file, require, write_file
from tools.paths import UserPath, require_new


def main(policy: UserPath, /, out: UserPath, episodes: int = 50, seed: int = 0, env: str | None = None) -> None:
    """Write a smaller, ordinary policy file, and evaluate both on the same episodes.

    Args:
        policy: a policy.pt
        out: the new .pt file
        episodes: in each of the two evaluations
        seed: chooses the episodes
        env: needed only if the policy's environment is in a module of yours
    """
    require_new(out, [".pt"])
    config = Config(env=env, seed=seed, eval_episodes=episodes)

    def show(path: Path) -> None:
        returns, energy = assess(Policy.load(path), config)
        size = path.stat().st_size / 1e6
        print(f"{path}: {size:.1f} MB, return {np.mean(returns):.1f} +- {np.std(returns):.1f}, {energy['nj']:.1f} nJ")

    show(policy)
    with read_file(policy, Policy.kind) as saved:
        rounded = saved["weights"]["actor.w1"].half()
        require(rounded.isfinite().all(), f"{policy} has weights too large for 16 bits")
        write_file(out, saved | {"weights": saved["weights"] | {"actor.w1": rounded}})
    show(out)


if __name__ == "__main__":
    with command_line():
        tyro.cli(main)
