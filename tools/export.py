"""Write a policy's three spiking layers as a NIR graph, and the host's part beside it. Our extension, not the paper's.

python -m tools.export policy.pt
"""

import json
from importlib.util import find_spec
from typing import Any

import numpy as np
import tyro

from spiking_td7 import THRESHOLD, InputError, Policy, command_line, require
from tools.paths import UserPath, require_new

DT = 1e-4  # seconds a step. NIR is in continuous time, and this is the step that snnTorch's importer assumes.


def graph(policy: Policy) -> Any:
    """Input spikes [D * 2P], ordered by (input, sign, neuron) with positive first -> output spikes [M * 2P]."""
    import nir

    actor = policy.actor
    require(actor.beta < 1, "a neuron with --beta 1 does not leak, so it has no time constant for NIR's LIF")
    weights = [actor.w1.permute(2, 0, 1, 3).flatten(0, 2), actor.w2, actor.w3]
    nodes: dict[str, Any] = {"input": nir.Input(np.array([len(weights[0])]))}
    tau = DT / (1 - actor.beta)  # so that an Euler step is m <- beta * m + input
    for k, (weight, bias) in enumerate(zip(weights, actor.bias.split(actor.widths), strict=True), 1):
        ones = np.ones(len(bias), np.float32)
        nodes[f"fc{k}"] = nir.Affine(weight.T.contiguous().numpy(), bias.numpy())
        nodes[f"lif{k}"] = nir.LIF(tau * ones, tau / DT * ones, 0 * ones, THRESHOLD * ones, 0 * ones)
    nodes["output"] = nir.Output(np.array([actor.widths[-1]]))
    metadata = {
        "dt": DT,
        "reset": "to zero after v > v_threshold, and at the start of an episode",
        "steps_per_action": 1,
    }
    return nir.NIRGraph(nodes, list(zip(nodes, list(nodes)[1:], strict=False)), metadata)


def host(policy: Policy) -> dict[str, Any]:
    """What runs outside the graph: input scaling, f if there is one, the population encoder and the decoder."""
    in_graph = ("actor.w1", "actor.w2", "actor.w3", "actor.bias")
    arrays = {name.removeprefix("actor."): x.numpy() for name, x in policy.state_dict().items() if name not in in_graph}
    P, spaces = policy.actor.pop_dim, policy.spaces
    arrays |= {"thresholds": ((np.arange(P) + 0.5) / P).astype(np.float32), "low": spaces.low, "high": spaces.high}
    return arrays | {"observation": np.array(json.dumps(spaces.parts))}


def main(policy: UserPath, /, out: UserPath | None = None) -> None:
    """Write OUT.nir and OUT.npz. docs/deploying.md says how to run them.

    Args:
        policy: a policy.pt
        out: the graph's file, POLICY.nir by default
    """
    require(find_spec("nir"), "exporting needs: pip install nir")
    import nir

    loaded, out = Policy.load(policy), out or policy.with_suffix(".nir")
    require_new(out, [".nir"], beside=".npz")
    try:
        nir.write(out, graph(loaded))
        np.savez(out.with_suffix(".npz"), **host(loaded))
    except OSError as error:
        raise InputError(f"cannot write {out}: {error}") from error
    print(f"Wrote {out} and {out.with_suffix('.npz')}")


if __name__ == "__main__":
    with command_line():
        tyro.cli(main)
