"""Run the paper's grid on this machine or on Slurm, then report it. `run_all.sh` starts this."""

import math
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import tyro

from spiking_td7 import (
    Config,
    InputError,
    Int,
    Spaces,
    command_line,
    is_finished,
    memory_needs,
    require,
    running,
)
from tools.baselines import BASELINES
from tools.paths import UserPath
from tools.runs import PYTHON, TASKS, VARIANTS, arguments

SMOKE = {"start_steps": 100, "eval_every": 100, "eval_episodes": 2, "max_episode_steps": 50, "compile": False}
# From docs/speed.md and docs/results.md. A variant that is not listed takes about as long as the default.
MS_PER_STEP = {"default": 20, "emb16": 16, "emb256": 31, "no-emb": 10, "popsan": 9, "mdcsan": 9}
PROCESS_BYTES = 1e9  # Python, PyTorch and the compiler, before any network or buffer


@dataclass
class Grid:
    """Train every variant on every task and seed, skipping finished runs and resuming the rest, then report."""

    out: UserPath = Path("runs")  # runs go in OUT/TASK/VARIANT/seedK, and the report in OUT/report
    tasks: tuple[str, ...] | None = None  # the paper's four by default
    variants: tuple[str, ...] = tuple(VARIANTS)[:-1]  # the paper's ten; add td7 for TD7 with its ANN actor
    seeds: tuple[int, ...] | None = None  # 0 to 9 by default
    steps: Int | None = None  # of each run, a million by default
    jobs: int | None = None  # runs at once, one thread each; by default as many as the cores and memory allow
    keep_buffers: bool = False  # keep finished runs' resume files, so that a larger --steps can extend them
    list: bool = False  # print the runs' commands and stop
    smoke: bool = False  # a quick check: Hopper-v4, two seeds, 300 steps
    slurm: bool = False  # submit a job array; set SBATCH_PARTITION, SBATCH_TIMELIMIT and the like as you need


def plan(grid: Grid) -> list[Config]:
    unknown = [name for name in grid.variants if name not in VARIANTS]
    require(not unknown, f"unknown variant {', '.join(unknown)}: choose from {', '.join(VARIANTS)}")
    require(grid.jobs is None or grid.jobs > 0, "--jobs must be at least 1")
    tasks, seeds, steps = (["Hopper-v4"], range(2), 300) if grid.smoke else (list(TASKS), range(10), Config.steps)
    shared: dict[str, Any] = {"steps": steps if grid.steps is None else grid.steps} | (SMOKE if grid.smoke else {})
    configs = {}
    for seed in seeds if grid.seeds is None else grid.seeds:  # seed by seed, so that a partial grid is already a table
        for task in tasks if grid.tasks is None else grid.tasks:
            for name in grid.variants:
                config = BASELINES.get(name, Config)(env=task, seed=seed, **VARIANTS[name], **shared)
                config.out = str(grid.out.resolve() / config.folder.relative_to("runs"))
                configs[config.out] = config
    require(configs, "the grid is empty: name at least one task, variant and seed")
    require("\n" not in "".join(configs), "--out cannot hold a line break")
    return list(configs.values())


def command(config: Config) -> list[str]:
    return [*PYTHON, *arguments(config), "--out", str(config.out)]


def pending(config: Config) -> bool:
    with suppress(InputError):  # the run itself will fail on it, and be named with its log
        return not is_finished(config)
    return True


def footprints(configs: list[Config]) -> list[int]:
    """The bytes that each run holds in memory, which also bound its resume file. Refuses an unusable task."""
    spaces = {}
    for config in configs:
        if config.env not in spaces:
            with running(config, None, 1) as (env,):
                spaces[config.env] = Spaces.of(env)
    return [sum(memory_needs(config, spaces[config.env]).values()) for config in configs]


def run_here(grid: Grid, configs: list[Config], jobs: int) -> list[Config]:
    """Returns the runs that failed. Ctrl-C or SIGTERM makes the live ones save, and starts no more."""
    live: list[subprocess.Popen[bytes]] = []
    starting, stopped = threading.RLock(), []

    def stop(number: int, _: object) -> None:
        with starting:
            stopped.append(number)
            for process in live:
                process.terminate()

    def run(config: Config) -> bool:
        with starting:
            if stopped:
                return False
            config.folder.mkdir(parents=True, exist_ok=True)
            with (config.folder / "log.txt").open("ab") as log:
                # In its own group, so that a terminal's Ctrl-C does not also hit its compiler.
                live.append(process := subprocess.Popen(command(config), stdout=log, stderr=log, process_group=0))
        done = process.wait() == 0
        if done and not grid.keep_buffers:
            (config.folder / "resume.pt").unlink(missing_ok=True)
        print("finished" if done else "stopped" if stopped else "FAILED", config.folder, flush=True)
        return done

    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, stop)
    with ThreadPoolExecutor(jobs) as pool:
        failed = [config for config, done in zip(configs, pool.map(run, configs), strict=True) if not done]
    if stopped:
        print("Stopped. Run the same command again to continue.")
        sys.exit(128 + stopped[0])
    return failed


def submit(grid: Grid, configs: list[Config], memory: float, report: list[str]) -> None:
    require(shutil.which("sbatch"), "--slurm needs sbatch on the PATH")
    folder = grid.out.resolve() / "slurm"
    folder.mkdir(parents=True, exist_ok=True)

    def sbatch(*words: str) -> str:
        done = subprocess.run(["sbatch", "--parsable", *words], cwd=folder, capture_output=True, text=True)
        require(not done.returncode, f"sbatch failed: {done.stderr.strip()}")
        return done.stdout.strip().split(";")[0]

    # A new list for each submission: an earlier array may still be reading its own.
    with tempfile.NamedTemporaryFile("w", dir=folder, prefix="runs-", suffix=".txt", delete=False) as listing:
        listing.writelines(shlex.join([str(config.folder), *command(config)]) + "\n" for config in configs)
    array = sbatch(
        *("--job-name=spiking-td7", f"--array=1-{len(configs)}" + (f"%{grid.jobs}" if grid.jobs else "")),
        *("--cpus-per-task=1", f"--mem={math.ceil(memory / 1e6)}M", "--signal=B:USR1@120", "--requeue"),
        *(str(Path(__file__).with_name("slurm_job.sh")), listing.name, "keep" if grid.keep_buffers else "delete"),
    )
    job = sbatch(
        "--job-name=spiking-td7-report", f"--dependency=afterany:{array}", "--mem=2G", "--wrap", shlex.join(report)
    )
    print(f"Submitted the runs as job array {array}, and the report as job {job}.")


def main() -> None:
    grid = tyro.cli(Grid, prog="run_all.sh")
    configs = plan(grid)
    if grid.list:
        return print("\n".join(shlex.join(command(config)) for config in configs))
    todo, failed = [config for config in configs if pending(config)], []
    report = [*PYTHON, "-m", "tools.report", str(grid.out.resolve())]
    print(f"{len(configs)} runs, {len(configs) - len(todo)} of them finished.", flush=True)
    if todo:
        sizes = footprints(todo)
        memory = max(sizes) + PROCESS_BYTES
        hours = sum(config.steps * MS_PER_STEP.get(config.variant, MS_PER_STEP["default"]) for config in todo) / 3.6e6
        fitting = max(min(len(os.sched_getaffinity(0)), int(psutil.virtual_memory().available / memory)), 1)
        jobs = min(grid.jobs or (len(todo) if grid.slurm else fitting), len(todo))
        # A save holds two resume files for a moment; policies and logs are a few megabytes a run.
        disk = 2 * jobs * max(sizes) + grid.keep_buffers * sum(sizes) + 1e7 * len(todo)
        print(f"The rest need about {hours:,.1f} core-hours: {hours / jobs:,.1f} hours, {jobs} at a time, ", end="")
        print(f"with {jobs * memory / 1e9:,.1f} GB of memory and {disk / 1e9:,.1f} GB of disk.", flush=True)
        if grid.slurm:
            return submit(grid, todo, memory, report)
        failed = run_here(grid, todo, jobs)
    status = subprocess.run(report).returncode
    sys.exit("\n".join(f"failed: see {config.folder / 'log.txt'}" for config in failed) or status)


if __name__ == "__main__":
    with command_line():
        main()
