"""Plot students' return against their energy, over population sizes and firing penalties. Our extension.

python -m tools.sweep policy.pt --out sweep
"""

import json
from dataclasses import dataclass, fields, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, StrMethodFormatter

from spiking_td7 import InputError, Policy, command_line, require
from tools.distill import Distill, check_memory, distill
from tools.paths import UserPath


@dataclass
class Sweep(Distill):
    """Teach a student for each population size and firing penalty, and plot them. Run again, it skips finished ones."""

    out: UserPath = Path("sweep")  # the folder for the students, their figures and sweep.png
    pop_dims: tuple[int, ...] = (2, 8, 32)
    firing_penalties: tuple[float, ...] = (0.0, 0.1, 1.0)
    pop_dim: tyro.conf.Suppress[int] = Distill.pop_dim
    firing_penalty: tyro.conf.Suppress[float] = Distill.firing_penalty


def students(sweep: Sweep) -> list[Distill]:
    require(sweep.pop_dims and sweep.firing_penalties, "name at least one population size and one firing penalty")
    base = Distill(**{setting.name: getattr(sweep, setting.name) for setting in fields(Distill)})
    return [
        replace(base, pop_dim=P, firing_penalty=penalty, out=sweep.out / f"pop{P}-penalty{penalty}.pt")
        for P, penalty in product(sorted(set(sweep.pop_dims)), sorted(set(sweep.firing_penalties)))
    ]


def finished(d: Distill) -> dict[str, Any] | None:
    """The student's report, if an earlier sweep got that far."""
    path = d.student.with_suffix(".json")
    if not path.exists():
        return None
    try:
        report = json.loads(path.read_bytes())
        ours, theirs = d.settings(), report["settings"]
        differences = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"cannot read {path} as a student's report: {error!r}") from error
    require(not differences, f"{path} was made with another {', '.join(differences)}: choose another --out")
    return report


def plot(reports: list[dict[str, Any]]) -> Figure:
    """A line for each population size, and two panels: the paper's estimate, and the same with the coders."""
    figure = Figure(figsize=(9.4, 3.6), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    counted = {"The paper's estimate": ["energy"], "With the encoder and decoder": ["energy", "encoder", "decoder"]}
    teacher = reports[0]["teacher"]
    for axes, (title, parts) in zip(panels, counted.items(), strict=True):
        name = f"Teacher, {teacher['energy']['nj']:.0f} nJ"
        axes.axhline(np.mean(teacher["returns"]), color="grey", linestyle="--", label=name)
        for P in sorted({report["settings"]["pop_dim"] for report in reports}):
            line = [report for report in reports if report["settings"]["pop_dim"] == P]
            nj = [sum(report["student"][part]["nj"] for part in parts) for report in line]
            returns = np.array([report["student"]["returns"] for report in line])
            errors = returns.std(1) / np.sqrt(max(returns.shape[1] - 1, 1))
            (drawn, *_) = axes.errorbar(nj, returns.mean(1), errors, marker="o", capsize=3, label=f"P = {P}")
            for report, place in zip(line, zip(nj, returns.mean(1), strict=True), strict=True):
                penalty = f"{report['settings']['firing_penalty']:g}"
                axes.annotate(penalty, place, (5, -11), textcoords="offset points", color=drawn.get_color(), size=8)
        axes.set(title=title, xscale="log", xlabel="nJ per action (labels: firing penalty)")
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=StrMethodFormatter("{x:g}"))
        axes.minorticks_off()
        axes.margins(0.1)
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("Return (mean ± standard error)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper", frameon=False, fontsize="small")
    return figure


def main(sweep: Sweep) -> None:
    planned = students(sweep)
    earlier = [finished(d) for d in planned]  # every refusal comes before the first student is taught
    teacher = Policy.load(sweep.teacher)
    for d, report in zip(planned, earlier, strict=True):
        if report is None:
            check_memory(d, teacher)
    reports: list[dict[str, Any]] = []
    try:
        sweep.out.mkdir(parents=True, exist_ok=True)
        for d, report in zip(planned, earlier, strict=True):
            reports.append(report or distill(d, reports[0]["teacher"] if reports else None))
        plot(reports).savefig(sweep.out / "sweep.png", dpi=110)
    except OSError as error:
        raise InputError(f"cannot write in {sweep.out}: {error}") from error
    print(f"Wrote {sweep.out / 'sweep.png'}")


if __name__ == "__main__":
    with command_line():
        main(tyro.cli(Sweep))
