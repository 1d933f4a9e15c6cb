"""Turn a folder of runs into the paper's tables and figures: python -m tools.report DIR."""

import csv
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from spiking_td7 import RATES, InputError, command_line
from tools.compare import Study, interquartile_mean, studies, welch_p
from tools.figures import figures
from tools.paths import UserPath
from tools.runs import Result, arguments

MARK = "<!-- Written by tools/report.py -->"


def text(value: object) -> str:
    """Users' names as plain Markdown text."""
    return re.sub(r"([\\`*_|<>\[\]$&~])", r"\\\1", " ".join(str(value).split()))


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def mean_sd(values: Any, digits: int = 0) -> str:
    mean = f"{np.mean(values):,.{digits}f}"
    return f"{mean} ± {np.std(values, ddof=1):,.{digits}f}" if len(values) > 1 else mean


def by_task(study: Study, cell: Callable[[str, str], str]) -> str:
    """A variant a row and a task a column. `cell` is asked only where a run has finished."""

    def shown(label: str, task: str) -> str:
        runs, done = len(study.cells.get((label, task), [])), len(study.finished(label, task))
        notes = [f"n = {done}" if done > 1 else "one seed"] * bool(done) + [f"{runs - done} unfinished"] * (runs > done)
        return f"{cell(label, task)} ({', '.join(notes)})" if done else "".join(notes) or "missing"

    rows = ([text(label), *(shown(label, task) for task in study.tasks)] for label in study.labels)
    return table(["Variant", *map(text, study.tasks)], rows)


def marked_maximum(study: Study, label: str, task: str) -> str:
    rivals = [other for other in study.labels if study.finished(other, task)]
    ours, top = study.best(label, task), max((study.best(other, task) for other in rivals), key=np.mean)
    if len(rivals) == 1:
        return mean_sd(ours)
    if ours.mean() == top.mean():
        return f"**{mean_sd(ours)}**"
    p = welch_p(ours, top)
    return mean_sd(ours) + (" ?" if p is None else " †" if p >= 0.05 else "")


def robust_maximum(study: Study, label: str, task: str) -> str:
    best = study.best(label, task)
    return "{:,.0f} [{:,.0f}, {:,.0f}]".format(*interquartile_mean(best)) if len(best) > 1 else mean_sd(best)


def energy_tables(study: Study) -> Iterator[str]:
    cells = [(label, task) for task in study.tasks for label in study.labels if study.finished(label, task)]
    rates, energies = [], []
    for label, task in cells:
        records = [run.energy for run in study.finished(label, task)]
        names = [text(task), text(label), str(len(records))]
        if any(record["spiking_nj"] for record in records):
            rates.append(names + [mean_sd([100 * x["firing_rates"][name] for x in records], 1) for name in RATES])
        columns = [[x[key] for x in records] for key in ("ann_nj", "spiking_nj", "nj")]
        references = [f"{records[0][key]:,.1f}" for key in ("td7_nj", "td3_nj")]
        saving = f"{records[0]['td7_nj'] / max(np.mean(columns[2]), 1e-9):,.1f}"
        energies.append([*names, *(mean_sd(column, 1) for column in columns), *references, saving])
    yield "### Table 2: firing rates\n\nPercent of neurons that fire on a time step, in the last evaluation."
    yield table(["Task", "Variant", "n", "Input", "FC1", "FC2", "FC3"], rates)
    yield "### Table 3: energy\n\nnJ per action. It is an estimate, of the fully connected layers only."
    yield table(["Task", "Variant", "n", "ANN", "Spiking", "Total", "TD7", "TD3 actor", "TD7 / total"], energies)


def record(label: str, task: str, run: Result) -> dict[str, Any]:
    """A run's row of the CSV file."""
    row: dict[str, Any] = {"task": task, "variant": label, "seed": run.config.seed, "steps": run.config.steps}
    row |= {"reached": run.reached} | dict.fromkeys(["best", "final", "minutes", "nj", *RATES])
    if run.evals:
        returns, minutes = run.evals["return_mean"], run.evals["seconds"][-1] / 60
        row |= {"best": returns.max(), "final": returns[-1], "minutes": minutes, "nj": run.energy["nj"]}
        row |= run.energy["firing_rates"]
    return row


def every_run(study: Study) -> Iterator[tuple[str, str, Result]]:
    for task in study.tasks:
        for label in study.labels:
            yield from ((label, task, run) for run in study.cells.get((label, task), []))


def seed_table(study: Study) -> Iterator[str]:
    rows, commands = [], []
    for label, task, run in every_run(study):
        row = record(label, task, run)
        numbers = [f"{row[key]:,.0f}" if run.evals else "" for key in ("best", "final", "minutes")]
        state = "finished" if run.finished else f"unfinished, at {run.reached:,}"
        machine = run.hardware.get("gpu") or run.hardware.get("cpu")
        rows.append([text(task), text(label), str(run.config.seed), *numbers, text(machine), state])
        commands.append("    " + " ".join(shlex.join(["python", *arguments(run.config)]).splitlines()))
    yield "### Every seed"
    yield table(["Task", "Variant", "Seed", "Best", "Final", "Minutes", "Hardware", "State"], rows)
    yield "\n".join(commands)


def section(study: Study, out: Path, prefix: str) -> Iterator[str]:
    yield f"## {study.steps:,} steps\n\n{text(study.protocol)}."
    yield (
        "### Table 1: maximum average reward\n\nThe maximum over a run's evaluations is taken per seed; then mean ± SD "
        "over finished seeds.\nBold is the best. † marks what Welch's test at 0.05 cannot tell from the best, and "
        "? has too few seeds to test."
    )
    yield by_task(study, lambda label, task: marked_maximum(study, label, task))
    yield "The last evaluation, which a lucky peak does not flatter:"
    yield by_task(study, lambda label, task: mean_sd(study.final(label, task)))
    if any(len(study.finished(*cell)) > 1 for cell in study.cells):
        yield "The interquartile mean of the maxima, with a 95% bootstrap interval (too narrow when seeds are few):"
        yield by_task(study, lambda label, task: robust_maximum(study, label, task))
    yield from energy_tables(study)
    for name, caption, figure in figures(study):
        figure.savefig(out / "figures" / f"{prefix}-{name}.png", dpi=110)
        yield f"### {caption}\n\n![{caption}](figures/{prefix}-{name}.png)"
    yield from seed_table(study)


def published(path: Path) -> Iterator[str]:
    header, *rows = csv.reader(path.read_text("utf-8-sig").splitlines())
    yield (
        '## Published results\n\nThese are not our runs, and all used older MuJoCo versions. "max" is a run\'s '
        'best evaluation, which flatters it\nnext to "final". "Second-hand" is a third party\'s quotation of the '
        "paper named."
    )
    yield table([text(name) for name in header], ([text(value) for value in row] for row in rows))


def main(folder: UserPath, /, out: UserPath | None = None) -> None:
    """Write results.md, results.csv and figures/ for every run under a folder.

    Args:
        folder: searched for runs; a notes.md in it opens the page, and a published.csv ends it
        out: where to write, FOLDER/report by default
    """
    found, out = studies(folder), out or folder / "report"
    page = out / "results.md"
    try:
        if any(path.exists() for path in (page, out / "results.csv")) and not (
            page.exists() and page.read_bytes().startswith(MARK.encode())
        ):
            raise InputError(f"{out} holds results that this tool did not write: choose another --out")
        (out / "figures").mkdir(parents=True, exist_ok=True)
        parts = [MARK, "# Results", *(path.read_text("utf-8-sig").strip() for path in folder.glob("notes.md"))]
        for k, study in enumerate(found):
            twins = sum(other.steps == study.steps for other in found[:k])
            parts += section(study, out, f"{study.steps}" + (f"-{twins + 1}" if twins else ""))
        parts += [part for path in folder.glob("published.csv") for part in published(path)]
        page.write_text("\n\n".join(parts) + "\n", "utf-8")
        rows = [record(*run) | {"protocol": study.protocol} for study in found for run in every_run(study)]
        with (out / "results.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
    except OSError as error:
        raise InputError(f"cannot write the report: {error}") from error
    print(f"Wrote {page}")


if __name__ == "__main__":
    with command_line():
        tyro.cli(main)
