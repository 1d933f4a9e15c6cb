"""The report's figures: the paper's 3 to 8, return against energy, and every seed's curves."""

from collections.abc import Callable, Iterator
from functools import partial, reduce

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from tools.compare import Study

SIZES = {"emb16": 16, "emb32": 32, "default": 64, "emb128": 128, "emb256": 256}
COMPARISONS = {
    "figure3": ("Figure 3: the baselines", ["default", "popsan", "mdcsan", "td7"]),
    "figure4": ("Figure 4: no embeddings", ["default", "no-emb"]),
    "figure5": ("Figure 5: no actor embedding", ["default", "no-actor-emb"]),
    "figure6": ("Figure 6: no critic embedding", ["default", "no-critic-emb"]),
    "figure7": ("Figure 7: embedding sizes", list(SIZES)),
}


def style(study: Study, label: str) -> dict[str, str]:
    k = study.labels.index(label)
    return {"color": f"C{k}" if k < 10 else "black", "label": label.replace("$", r"\$")}


def deviation(values: np.ndarray) -> np.ndarray:
    """Over seeds; nothing is drawn for one."""
    return values.std(0, ddof=1) if len(values) > 1 else np.zeros_like(values[0])


def draw_bands(labels: list[str], study: Study, axes: Axes, task: str) -> None:
    for label in labels:
        if runs := study.finished(label, task):
            steps = reduce(np.intersect1d, [run.evals["step"] for run in runs])  # an extended run has an extra row
            returns = np.array([run.evals["return_mean"][np.isin(run.evals["step"], steps)] for run in runs])
            (line,) = axes.plot(steps, returns.mean(0), **style(study, label))  # type: ignore[arg-type]
            band = returns.mean(0) - deviation(returns), returns.mean(0) + deviation(returns)
            axes.fill_between(steps, *band, color=line.get_color(), alpha=0.2, linewidth=0)
    axes.set(xlabel="Step", ylabel="Return (mean ± SD)")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def draw_seeds(study: Study, axes: Axes, task: str) -> None:
    label = next(label for label in study.labels if (label, task) in study.cells)
    for run in study.finished(label, task):
        evals, name, color = run.evals, f"seed {run.config.seed}", f"C{run.config.seed % 10}"
        played = np.isfinite(evals["train_return"])
        axes.plot(evals["step"], evals["return_mean"], color=color, label=f"{name}, evaluation")
        axes.plot(evals["step"][played], evals["train_return"][played], ":", color=color, label=f"{name}, training")
    axes.set(xlabel="Step", ylabel="Return", title=f"{axes.get_title()}, {style(study, label)['label']}")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def draw_sizes(study: Study, axes: Axes, task: str) -> None:
    best = {size: study.best(label, task) for label, size in SIZES.items() if study.finished(label, task)}
    means, errors = [x.mean() for x in best.values()], [deviation(x) for x in best.values()]
    axes.errorbar(list(best), means, errors, marker="o", capsize=3, label="mean ± SD")
    axes.set(xscale="log", xlabel="Embedding size", ylabel="Maximum average reward", xlim=(12, 340))
    axes.set_xticks(list(SIZES.values()), map(str, SIZES.values()))
    axes.minorticks_off()


def draw_energy(study: Study, axes: Axes, task: str) -> None:
    for label in study.labels:
        if runs := study.finished(label, task):
            axes.scatter([run.energy["nj"] for run in runs], study.final(label, task), **style(study, label))  # type: ignore[arg-type]
    axes.set(xscale="log", xlabel="Estimated nJ per action", ylabel="Final return of each seed")


def panels(study: Study, draw: Callable[[Study, Axes, str], None]) -> Figure:
    """One panel a task, and one legend."""
    figure = Figure(figsize=(3.8 * len(study.tasks) + 1.8, 3.4), layout="constrained")
    legend: dict[str, Artist] = {}
    for axes, task in zip(figure.subplots(1, len(study.tasks), squeeze=False)[0], study.tasks, strict=True):
        axes.set_title(task.replace("$", r"\$"))
        axes.grid(alpha=0.3)
        draw(study, axes, task)
        legend |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(legend.values(), legend.keys(), loc="outside right upper", frameon=False, fontsize="small")
    return figure


def figures(study: Study) -> Iterator[tuple[str, str, Figure]]:
    """(file name, caption, figure) for each figure that has something to compare."""

    def present(labels: list[str]) -> int:
        return max(sum(bool(study.finished(label, task)) for label in labels) for task in study.tasks)

    if present(study.labels):
        yield (
            "seeds",
            "Evaluations beside training returns, which show falls that checkpoints hide",
            panels(study, draw_seeds),
        )
    for name, (caption, labels) in COMPARISONS.items():
        if present(labels) > 1:
            yield name, caption, panels(study, partial(draw_bands, labels))
    if present(list(SIZES)) > 1:
        yield "figure8", "Figure 8: return against embedding size", panels(study, draw_sizes)
    if present(study.labels) > 1:
        yield "energy", "Return against energy", panels(study, draw_energy)
