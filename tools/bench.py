"""Time spiking_td7.py beside the obvious implementation in tools/literal.py, and print a Markdown table.

python -m tools.bench [--only steps predict] [--rounds 9]
"""

import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal, get_args

import numpy as np
import torch
import tyro

import spiking_td7
from spiking_td7 import Agent, Config, Run, Spaces, env_reset, env_step, evaluate, running
from tools.literal import Learner

Section = Literal["steps", "buffer", "predict", "evaluation", "start", "cores", "gpu"]
Job = Callable[[], float]  # does some work, and returns how many units of it
TASKS = ("HalfCheetah-v4", "Ant-v4", "Walker2d-v4", "Hopper-v4")
EPISODE = 50  # steps; short, so that the two implementations take turns often


def interleave(rounds: int, *jobs: Job) -> np.ndarray:
    """Milliseconds per unit, [job, round]. The jobs take turns, so that the machine's noise falls on all of them."""
    times = np.zeros((len(jobs), rounds + 1))
    for turn in range(rounds + 1):
        for k, job in enumerate(jobs):
            start = time.perf_counter()
            units = job()
            times[k, turn] = (time.perf_counter() - start) * 1e3 / units
    return times[:, 1:]  # the first round warms up


def repeat(work: Callable[[], object], count: int) -> Job:
    def job() -> float:
        for _ in range(count):
            work()
        return count

    return job


def spread(values: np.ndarray) -> str:
    middle, low, high = (f"{x:,.0f}" if x >= 100 else f"{x:.3g}" for x in np.percentile(values, [50, 25, 75]))
    return f"{middle} ({low} to {high})" if len(values) > 1 else middle


def show(name: str, *times: np.ndarray) -> None:
    cells = [spread(times[0]), spread(times[1]), spread(times[0] / times[1])] if times[1:] else ["", spread(*times), ""]
    print("|", " | ".join([name, *cells]), "|", flush=True)


def heading(title: str, first: str, second: str) -> None:
    print(f"\n| {title} | {first} | {second} | Ratio |\n|---|---|---|---|", flush=True)


@contextmanager
def started(rows: int = 10_000, **settings: Any) -> Iterator[Run]:
    """A default run just after its warm-up, with `rows` transitions in its buffer."""
    with tempfile.TemporaryDirectory() as folder:
        config = replace(Config(max_episode_steps=EPISODE, start_steps=2_000, out=folder), **settings)
        with running(config, None, 11) as envs:
            spaces = Spaces.of(envs[0])
            torch.manual_seed(0)
            run = Run(config, envs, Agent(config, spaces.obs_dim, spaces.action_dim), {})
            while run.progress.step < config.start_steps:
                play(run)
            buffer = run.agent.buffer
            block = buffer[torch.arange(config.start_steps)]
            while buffer.added < rows:
                buffer.add(block)
            yield run


def play(run: Run) -> int:
    episode = run.play()
    assert episode is not None
    run.absorb(episode)
    return len(episode.r)


def training(run: Run) -> Job:
    """Whole training steps through the script's own loop: act, simulate, store, sample, update."""

    def job() -> float:
        steps = 0
        while steps < EPISODE:
            steps += play(run)
            run.progress.owed, run.progress.unlearned = run.progress.owed + run.progress.unlearned, 0
            run.learn()
        return steps

    return job


def obvious(run: Run) -> Learner:
    return Learner(run.config, run.spaces.obs_dim, run.spaces.action_dim)


@torch.inference_mode()
def obvious_predict(learner: Learner, observation: np.ndarray, m: torch.Tensor) -> tuple[np.ndarray, torch.Tensor]:
    s = torch.as_tensor(observation, dtype=torch.float32).view(len(m), -1)
    a, m, _ = learner.act(learner.actor, s, learner.fixed.zs(s), m)
    return a.numpy(), m


def time_steps(rounds: int, name: str, settings: dict[str, Any]) -> None:
    with started(**settings) as run:
        learner, batch = obvious(run), run.agent.buffer[torch.arange(run.config.batch_size)]
        update = repeat(lambda: learner.update(batch, torch.randn_like(batch.a)), 10)
        show(name, *interleave(rounds, update, training(run)))


def time_buffer(rounds: int) -> None:
    with started(1_000_000, env="Ant-v4") as full:
        training(full)()
        saves = interleave(3, repeat(full.save, 1))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        with started(env="Ant-v4") as small:
            show("A training step, Ant-v4", *interleave(rounds, training(full), training(small)))
        print(f"\nWith the full buffer: peak memory {peak:.2f} GB, and a save takes {spread(saves[0] / 1e3)} s.")


def time_predict(rounds: int, count: int) -> None:
    with started(env=TASKS[0]) as run:
        learner, m = obvious(run), torch.zeros(count, run.policy.state_dim)
        observations, state = run.agent.buffer.data["s"][:count].double().numpy().squeeze(), m.numpy()
        calls = max(500 // count, 3)
        theirs = repeat(lambda: obvious_predict(learner, observations, m), calls)
        ours = repeat(lambda: run.checkpoint.predict(observations, state), calls)
        show(f"`predict`, {count:,} at once", *interleave(rounds, theirs, ours))


def time_evaluation(env: str) -> None:
    with started(env=env, max_episode_steps=1000) as run:
        learner, task, random = obvious(run), run.eval_envs[0], np.random.default_rng(0)

        def one_episode() -> float:
            s, m, steps, ends = env_reset(task, run.spaces, random), torch.zeros(1, run.policy.state_dim), 0, [False]
            while not any(ends):
                a, m = obvious_predict(learner, s, m)
                s, _, *ends = env_step(task, run.spaces, a[0])
                steps += 1
            return steps / 10_000

        ours = repeat(lambda: evaluate(run.checkpoint, run.eval_envs, 10, seed=0), 1)
        show(f"An evaluation of 10,000 steps, {env}", *interleave(3, one_episode, ours))


def time_start() -> None:
    """Whole commands. The training one stops after its first update."""
    with tempfile.TemporaryDirectory() as cache:

        def command(*words: str) -> float:
            with tempfile.TemporaryDirectory() as folder:
                env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}
                launch = [sys.executable, spiking_td7.__file__, *words]
                subprocess.run(launch, cwd=folder, env=env, check=True, capture_output=True)
            return 1

        first_update = ["--env", TASKS[0], "--start-steps", "0", "--max-episode-steps", "1", "--steps", "2"]
        start = time.perf_counter()
        command(*first_update)
        show("To the first update, cold (one run)", np.array([time.perf_counter() - start]) * 1e3)
        show("To the first update, warm", *interleave(3, lambda: command(*first_update)))
        show("`--help`", *interleave(3, lambda: command("--help")))


def train_on_request(pipe: Any, threads: int) -> None:
    with started(env=TASKS[0], threads=threads) as run:
        while pipe.recv():
            pipe.send(training(run)())


def time_cores(rounds: int) -> None:
    context, pipes = multiprocessing.get_context("spawn"), []
    for threads in 1, 1, 2:
        pipe, far_end = context.Pipe()
        context.Process(target=train_on_request, args=(far_end, threads)).start()
        pipes.append(pipe)

    def together(*chosen: int) -> Job:
        def job() -> float:
            for k in chosen:
                pipes[k].send(True)
            return min(pipes[k].recv() for k in chosen)

        return job

    alone, pair, threaded = interleave(rounds, together(0), together(0, 1), together(2))
    for pipe in pipes:
        pipe.send(False)
    show("Two threads", alone, threaded)
    show("Each of two runs side by side", alone, pair)


def time_gpu(rounds: int, env: str) -> None:
    with started(env=env) as cpu, started(env=env, device="cuda") as gpu:

        def gpu_updates() -> float:
            count = repeat(gpu.agent.update, 500)()
            torch.cuda.synchronize()
            return count

        show(f"A whole step, {env}", *interleave(rounds, training(cpu), training(gpu)))
        show(f"An update alone, {env}", *interleave(rounds, repeat(cpu.agent.update, 10), gpu_updates))


def isolated(function: Callable[..., None], *arguments: Any) -> None:
    """In a fresh process, so that no row inherits another's memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(function, *arguments).result()


def main(only: tuple[Section, ...] = get_args(Section)[:-1], rounds: int = 15) -> None:
    """Print median (lower to upper quartile) times in milliseconds.

    Args:
        only: the sections to run; "cores" needs two free cores, the others one, and "gpu" a GPU as well
        rounds: timed turns of each job
    """
    if rounds < 1:
        sys.exit("error: --rounds must be at least 1")
    if "gpu" in only and not torch.cuda.is_available():
        sys.exit("error: --only gpu: PyTorch finds no GPU")
    cpu = torch.cpu.get_capabilities()
    print(f"{cpu.get('cpu_name')}, bfloat16: {bool(cpu.get('avx512_bf16'))}, torch {torch.__version__}")
    if "steps" in only:
        heading("Training", "Obvious: an update alone", "Ours: a whole step")
        for task in TASKS:
            isolated(time_steps, rounds, task, {"env": task})
        for size in 16, 256:
            isolated(time_steps, rounds, f"{TASKS[0]}, `--emb-dim {size}`", {"env": TASKS[0], "emb_dim": size})
    if "buffer" in only:
        heading("Replay", "1,000,000 rows", "10,000 rows")
        isolated(time_buffer, rounds)
    if {"predict", "evaluation", "start"} & set(only):
        heading("Acting and starting", "Obvious", "Ours")
    for count in (1, 1000) if "predict" in only else ():
        isolated(time_predict, rounds, count)
    for task in TASKS[:2] if "evaluation" in only else ():
        isolated(time_evaluation, task)
    if "start" in only:
        time_start()
    if "cores" in only:
        heading(f"A training step, {TASKS[0]}", "One run, one thread", "As named")
        time_cores(rounds)
    if "gpu" in only:
        heading("Training", "One CPU thread", torch.cuda.get_device_name())
        isolated(time_gpu, rounds, TASKS[0])


if __name__ == "__main__":
    tyro.cli(main)
