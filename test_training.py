"""Whole runs: what they write, how they resume, the environments that they take, and what they refuse."""

import csv
import errno
import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import filelock
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from torch.testing import assert_close

import spiking_td7 as std7
from spiking_td7 import Config, InputError, Policy, Spaces, train

ROOT = Path(__file__).parent
SMALL = {"emb_dim": 4, "pop_dim": 4, "hidden_dim": 16, "batch_size": 16, "target_every": 7, "compile": False}
SHORT = {"steps": 120, "start_steps": 30, "eval_every": 25, "eval_episodes": 2, "max_episode_steps": 11}


def small(out="run", **settings):
    return Config(**SMALL | SHORT | {"env": "Pendulum-v1", "out": out} | settings)


def flags(settings):
    return [f"--no-{name}" if value is False else f"--{name}={value}" for name, value in settings.items()]


def evals(folder="run"):
    with open(Path(folder, "evals.csv")) as file:
        return [{name: value for name, value in row.items() if name != "seconds"} for row in csv.DictReader(file)]


def resume_file(folder="run"):
    return torch.load(Path(folder, "resume.pt"), weights_only=True)


def assert_same_learning(first, second):
    ours, theirs = resume_file(first), resume_file(second)
    for part in "agent", "checkpoint", "rule":
        assert_close(ours[part], theirs[part], rtol=0, atol=0)


def disk():
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in Path().rglob("*")}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(monkeypatch):
    """Runs the command line in this process."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["spiking-td7", *words])
        std7.main()

    return run


class Toy(gym.Env):
    """Answer x with the action x. Keywords replace the spaces, or pass each step's result through a function."""

    def __init__(self, observation_space=None, action_space=None, change=lambda *result: result):
        self.observation_space = Box(-1, 1, (2,)) if observation_space is None else observation_space
        self.action_space = Box(-1, 1, (1,)) if action_space is None else action_space
        self.change, self.random_observations = change, observation_space is not None

    def observe(self):
        self.x = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.observation_space.sample() if self.random_observations else self.x.copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.change(self.observe(), 0.0, False, False)[0], {}

    def step(self, action):
        assert self.action_space.contains(action) and action.dtype == self.action_space.dtype
        reward = -abs(float(action.flat[0]) - float(self.x[0]))
        return *self.change(self.observe(), reward, False, False), {}


def paying(reward):
    """A make_env whose every step earns `reward`."""
    return lambda: Toy(change=lambda s, _, *ends: (s, reward, *ends))


# --- End to end


@pytest.mark.parametrize(
    "ablation", [{}, {"actor_emb": False}, {"critic_emb": False}, {"actor_emb": False, "critic_emb": False}]
)
def test_each_ablation_updates_and_saves_the_live_policy(ablation):
    live, loaded = train(small(**ablation)), Policy.load("run/policy.pt")
    assert resume_file()["agent"]["_extra_state"]["updates"] == 110 - 33  # whole episodes after the warm-up's three
    observations, states = np.random.default_rng(0).normal(size=(5, 8, 3)), [None, None]
    for batch in observations:
        (a, states[0]), (b, states[1]) = live.predict(batch, states[0]), loaded.predict(batch, states[1])
        assert np.array_equal(a, b) and np.array_equal(*states)
    assert [int(row["step"]) for row in evals()] == [25, 50, 75, 100, 120]
    assert (json.loads(Path("run/energy.json").read_text())["macs"] > 0) == ablation.get("actor_emb", True)


@pytest.mark.parametrize(
    ("reward_scale", "change"),
    [
        (1, lambda s, r: (s, r)),
        (0.01, lambda s, r: (s, r / 100)),
        (100, lambda s, r: (s, r * 100)),
        (1, lambda s, r: (5000 + 1000 * s, r)),
    ],
)
def test_one_step_episodes_are_learned_at_any_scale(reward_scale, change):
    config = small(steps=900, start_steps=200, eval_every=900, eval_episodes=50, checkpoints=False, lr=3e-3)
    config = replace(config, hidden_dim=32, pop_dim=8, batch_size=64)
    train(config, lambda: Toy(change=lambda s, r, *_: (*change(s, r), True, True)))
    assert float(evals()[-1]["return_mean"]) / reward_scale > -0.2  # the best constant action gets -0.5


def test_the_documented_example_learns():
    page = (ROOT / "docs/your-environment.md").read_text()
    module, commands, library = re.findall(r"(?s)```\w+\n(.*?)```", page)
    Path("reach.py").write_text(module), Path("library.py").write_text(library)
    shutil.copy(std7.__file__, ".")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-ec", commands + "python library.py"], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "") and "\r" not in done.stdout
    returns = [float(row["return_mean"]) for row in evals("reach-run")]
    assert returns[-1] > returns[0] / 3
    assert done.stdout.count(f"Return: {returns[-1]:.1f}") == 2  # after training, and from --load


def test_the_script_does_not_grow():
    """New code goes in tools/, or takes the place of old. The method ends where the section on speed starts."""
    method, rest = Path(std7.__file__).read_text().split("- Speed: ")
    assert method.count("\n") <= 950 and (method + rest).count("\n") <= 1420


@pytest.mark.parametrize(
    "task", [f"{name}-v{v}" for name in ("Ant", "HalfCheetah", "Walker2d", "Hopper") for v in (4, 5)]
)
def test_mujoco_tasks_train_quietly(task, capfd, recwarn):
    train(small(env=task, steps=60))
    assert os.listdir() == ["run"] and not capfd.readouterr().err and not recwarn.list


def test_the_seed_decides_the_run_and_evaluation_does_not():
    before = torch.get_rng_state(), torch.get_num_threads(), signal.getsignal(signal.SIGTERM)
    train(small("a")), train(small("b")), train(small("c", eval_every=7, eval_episodes=12)), train(small("d", seed=1))
    assert evals("a") == evals("b") != evals("d")
    assert_same_learning("a", "c")
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1:] == (torch.get_num_threads(), signal.getsignal(signal.SIGTERM))


def test_a_run_takes_exactly_its_steps_and_only_terminated_stops_bootstrapping():
    ends, taken = [(False, False), (False, True), (False, False), (True, False), (True, True)], []

    class Scripted(Toy):
        def step(self, action):
            if self is envs[0]:
                taken.append(action)
            return *super().step(action)[:2], *(ends[(len(taken) - 1) % 5] if self is envs[0] else ends[-1]), {}

    envs = []
    train(small(steps=51), lambda: envs.append(Scripted()) or envs[-1])
    stored = resume_file()["agent"]["_extra_state"]["buffer"]
    assert len(taken) == 51
    assert stored["terminated"].tolist() == [0, 0, 0, 1, 1] * 10 and stored["first"].tolist() == [1, 0, 1, 0, 1] * 10
    assert (stored["m2"][:30] == 0).all() and (stored["m2"][30:] != 0).any(1).all()


def test_the_loop_holds_updates_back_during_a_long_assessment():
    settings = {"max_episode_steps": 10, "checkpoint_switch": 15, "checkpoint_episodes": 4}
    for steps, updates in (61, 20), (89, 20), (91, 60):  # two single episodes, the switch, then four at a time
        train(small(steps=steps, **settings), paying(1.0))
        assert resume_file()["agent"]["_extra_state"]["updates"] == updates


def test_the_saved_policy_is_the_best_one_not_the_newest():
    rewards = iter(range(0, -1000, -1))
    policy = train(small(), lambda: Toy(change=lambda s, *_: (s, next(rewards), False, False)))
    first = train(small("first", steps=44), Toy)  # the first policy after the warm-up, before any update
    assert_close(policy.state_dict(), first.state_dict(), rtol=0, atol=0)
    assert not torch.equal(resume_file()["agent"]["online.actor.w1"], policy.actor.w1)


def test_tensorboard_gets_the_evaluations():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(small(tensorboard=True))
    logged = [event.value for event in EventAccumulator("run").Reload().Scalars("return_mean")]
    assert logged == pytest.approx([float(row["return_mean"]) for row in evals()])


# --- Resume

WRAPPING = {"buffer_size": 41, "checkpoint_switch": 20, "checkpoint_episodes": 2}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    ("owner", "name", "every"),
    [(std7, "env_step", 75), (std7.Agent, "descend", 17), (std7.LAPBuffer, "add", 2), (std7, "write_file", 5)],
)
def test_signals_anywhere_change_nothing(number, owner, name, every, monkeypatch, capsys):
    train(small("unbroken", **WRAPPING))
    original, calls, stops = getattr(owner, name), [], 0

    def interrupted(*args):
        calls.append(None)
        if len(calls) == every:
            signal.raise_signal(number)
        return original(*args)

    monkeypatch.setattr(owner, name, interrupted)
    for _ in range(50):
        try:
            train(small(**WRAPPING))
            break
        except (KeyboardInterrupt, SystemExit) as stop:
            assert number == signal.SIGINT or stop.code == 143
            assert "again to continue" in capsys.readouterr().out
            stops, calls[:] = stops + 1, []
    assert stops >= 2 and evals() == evals("unbroken")
    assert_same_learning("run", "unbroken")


def test_real_processes_survive_each_kind_of_kill():
    settings = SMALL | SHORT | WRAPPING | {"env": "Hopper-v4", "steps": 900}
    train(Config(**settings, out="unbroken"))
    launch = [sys.executable, std7.__file__, *flags(settings), "--out", "a folder"]
    for number, rows, status in (signal.SIGTERM, 6, 143), (signal.SIGKILL, 12, -9), (signal.SIGINT, 18, 130):
        with subprocess.Popen(launch, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            while f"step {rows * 25}:" not in (line := process.stdout.readline()):
                assert line
            process.send_signal(number)
            assert (process.communicate()[1], process.returncode) == ("", status)
    train(Config(**settings, out="a folder"))
    assert evals("a folder") == evals("unbroken")
    assert_same_learning("a folder", "unbroken")


def test_a_crash_goes_back_to_the_last_periodic_save(monkeypatch):
    train(small("unbroken"))
    update = std7.Agent.update
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(std7, "SAVE_SECONDS", 0)
        patch.setattr(std7.Agent, "update", lambda agent: 1 / 0 if agent.updates == 40 else update(agent))
        train(small())
    assert resume_file()["progress"]["step"] == 77
    train(small())
    assert evals() == evals("unbroken")
    assert_same_learning("run", "unbroken")


def test_more_steps_extend_a_run_and_the_same_steps_change_nothing(capsys):
    train(small("unbroken", steps=1100, start_steps=1000, eval_every=500))
    for steps in 500, 1030, 1100:  # the buffer grows past a block of its sum tree
        train(small(steps=steps, start_steps=1000, eval_every=500, threads=1 + (steps == 500)))
    assert_same_learning("run", "unbroken")
    assert [row["step"] for row in evals()] == ["500", "1000", "1030", "1100"]
    for resume in "kept", "deleted":
        if resume == "deleted":
            os.remove("run/resume.pt")
        before, _ = disk(), capsys.readouterr()
        for steps in 1100, 100:
            assert isinstance(train(small(steps=steps, start_steps=1000)), Policy)
        assert disk() == before and "finished" in capsys.readouterr().out
    with pytest.raises(InputError, match="has no resume"):
        train(small(steps=2000, start_steps=1000))
    assert disk() == before


@pytest.mark.parametrize("first_steps", [[], [300]])
def test_the_time_left_is_right_when_updates_come_in_bursts(first_steps, monkeypatch, capsys):
    """On this clock an update takes half a second, a process's first takes an hour more, and nothing else counts."""
    config, spent, update = small(steps=600, checkpoint_switch=0, checkpoint_episodes=8), [], std7.Agent.update

    def run(steps):  # each return is the same, so every assessment is whole: 8 episodes, then their 88 updates
        spent.clear(), capsys.readouterr()
        train(replace(config, steps=steps), paying(0.0))

    monkeypatch.setattr(std7.Agent, "update", lambda agent: spent.append(0.5 if spent else 3600.5) or update(agent))
    monkeypatch.setattr(std7.Run, "clock", lambda _: sum(spent))
    for steps in *first_steps, 600:
        run(steps)
    lines = dict(re.findall(r"step (\d+): return 0.0(.*)", capsys.readouterr().out))
    bursts = range(33 + 11, 600, 88)  # the steps at which they come: after the warm-up, one episode is assessed alone
    for step in range(25 + sum(first_steps), 601, 25):
        learned = max((end for end in bursts if end < step), default=0)
        seconds, measured = (600 - learned) // 2, learned > max([bursts[0], *first_steps]) and step < 600
        assert lines[str(step)] == f", 2 steps/s, {seconds // 60:02}:{seconds % 60:02} left" * measured


def test_a_run_resumed_during_an_assessment_opens_its_bar_at_the_last_step_learned(monkeypatch):
    config, opened, loop = small(checkpoint_switch=0, checkpoint_episodes=8), [], std7.Run.loop
    monkeypatch.setattr(std7.Run, "loop", lambda run: opened.append(run.bar.n) or loop(run))
    for steps in 100, 110:
        train(replace(config, steps=steps), paying(0.0))
    assert opened == [0, 33 + 11]  # the warm-up and one episode; the next five still wait for their verdict


def test_a_changed_setting_a_second_process_and_a_foreign_folder_are_refused():
    train(small())
    Path("theirs").mkdir(), Path("theirs/config.json").write_text('{"model": "other"}')
    Path("bare").mkdir(), Path("bare/policy.pt").write_text("mine")
    with filelock.FileLock("run/.lock"):
        before = disk()
        for config, message in [
            (small(steps=200), "another process"),
            (small(steps=200, lr=0.1, beta=0.5), "--beta 0.2, not 0.5; --lr 0.0003, not 0.1"),
            (small("theirs"), "another program"),
            (small("bare"), "no config.json"),
            (small("bare/policy.pt"), "cannot use"),
        ]:
            with pytest.raises(InputError, match=message):
                train(config)
        assert disk().keys() == before.keys()
        assert all(before[path] == value for path, value in disk().items() if path.name != ".lock")


def test_a_full_disk_leaves_the_last_good_files():
    train(small("unbroken", steps=200)), train(small())
    before, limits = Path("run/resume.pt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(InputError, match=f"cannot write run/resume.pt: .*{os.strerror(errno.EFBIG)}"):
            train(small(steps=200))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert Path("run/resume.pt").read_bytes() == before and not list(Path("run").glob("*.tmp"))
    train(small(steps=200))
    assert_same_learning("run", "unbroken")


def test_format_1_files_open():
    """The fixture is `train(small())`, as format 1 wrote it. Later versions must keep opening it."""
    shutil.copytree(ROOT / "fixtures/format1", "run")
    policy, old = Policy.load("run/policy.pt"), evals()
    returns, _ = std7.assess(policy, Config(eval_episodes=2))
    assert np.mean(returns) == pytest.approx(float(old[-1]["return_mean"]), rel=1e-3)
    train(small(steps=150))
    assert evals()[:5] == old and resume_file()["agent"]["_extra_state"]["updates"] == 110


@pytest.mark.parametrize("name", ["policy.pt", "resume.pt", "config.json"])
def test_newer_and_damaged_files_are_refused(name):
    train(small())
    path, use = Path("run", name), lambda: Policy.load(path) if name == "policy.pt" else train(small(steps=200))
    whole = path.read_bytes()
    std7.write_file(path, (json.loads(whole) if name == "config.json" else torch.load(path)) | {"format": 2})
    with pytest.raises(InputError, match=f"{name} has format 2"):
        use()
    for damaged in whole[: len(whole) // 2], b"", b"not ours":
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=f"cannot read run/{name}"):
            use()
        assert path.read_bytes() == damaged


def test_loading_never_imports_what_a_file_names(command):
    Path("planted.py").write_text("open('imported', 'w')")
    policy = train(small())
    policy.task["env"] = "planted:Pendulum-v1"
    policy.save("named.pt"), torch.save({"kind": "policy", "code": time.sleep}, "pickled.pt")
    for file, message in ("named.pt", "confirm with --env planted"), ("pickled.pt", "cannot read"):
        with pytest.raises(SystemExit, match=message):
            command("--load", file)
    assert not Path("imported").exists()


# --- Their environments

NESTED = Dict(
    {"b": Tuple([Discrete(3, start=-1), Box(0, 9, (2, 2), np.int64)]), "a": MultiDiscrete([2, 3]), "c": MultiBinary(2)}
)
OBSERVATIONS = [NESTED, Box(0, 255, (3, 4, 2), np.uint8), Box(-1e4, 1e4, (3,), np.float64), Box(-1, 1, ()), Discrete(4)]


@pytest.mark.parametrize("space", OBSERVATIONS)
def test_observation_spaces_train_and_predict(space):
    actions = Box(np.array([[0.0, -3], [10, 0.1]]), np.array([[1.0, 7], [10.5, 0.1]]), dtype=np.float64)
    train(small(), lambda: Toy(space, actions))
    policy, batched = Policy.load("run/policy.pt"), gym.vector.utils.batch_space(space, 3)
    batched.seed(0)
    batch = batched.sample()
    together, _ = policy.predict(batch)
    for observation, expected in zip(gym.vector.utils.iterate(batched, batch), together, strict=True):
        assert np.array_equal(policy.spaces.flatten(observation), gym.spaces.flatten(space, observation).astype("f"))
        action, _ = policy.predict(observation)
        assert actions.contains(action) and np.allclose(action, expected, atol=1e-5)


@pytest.mark.parametrize("seed", range(30))
def test_action_map_is_linear_and_stays_in_bounds(seed):
    random = np.random.default_rng(seed)
    shape, dtype = [(), (1,), (3,), (2, 3)][seed % 4], [np.float16, np.float32, np.float64][seed % 3]
    low, high = np.sort(random.normal(size=(2, *shape)) * 10.0 ** random.integers(-3, 4), axis=0).astype(dtype)
    space = Box(np.asarray(low), np.asarray(high), dtype=dtype)
    spaces = Spaces(**json.loads(json.dumps(Spaces.of(Toy(action_space=space)).plain)))
    for a in -1, 1, 0, random.uniform(-1, 1):
        action = spaces.action(np.full(low.size, a, np.float32))
        assert space.contains(action) and action.dtype == dtype
        expected = (low.astype(float) * (1 - a) + high.astype(float) * (1 + a)) / 2
        assert np.allclose(action, expected, rtol=2e-3, atol=1e-6 * np.abs([low, high]).max() + 1e-7)


def test_an_untidy_environment_trains_as_its_clean_twin():
    def untidy():
        shared = np.zeros(2, np.float32)
        return Toy(change=lambda s, r, *ends: (np.add(s, 0, out=shared), np.array([r]), *map(np.bool_, ends)))

    train(small("clean"), Toy), train(small("untidy"), untidy)
    assert evals("clean") == evals("untidy")
    assert_same_learning("clean", "untidy")


def test_a_dimension_that_starts_to_vary_late_is_graded_not_saturated():
    policy = train(small(start_steps=100, pop_dim=32), lambda: Toy(change=lambda s, *rest: (s * [1, 0], *rest)))
    s = torch.tensor([[0, 0.0], [0, 0.5], [0, 1.0]])
    assert policy(s, torch.zeros(3, policy.state_dim))[2][:, 1].tolist() == [0, 8, 15]  # round(32 tanh(s / 2))


def test_predict_carries_and_resets_membranes():
    policy, s = train(small()), np.ones((2, 3))
    _, first = policy.predict(s)
    kept = first.copy()
    _, second = policy.predict(s, first, np.array([True, False]))
    assert np.array_equal(first, kept)
    assert np.array_equal(second[0], first[0]) and not np.array_equal(second[1], first[1])
    assert policy.predict([1, 1, 1])[0].shape == (1,)
    for arguments, message in [
        ((np.ones(4),), r"shape \(4,\), not \(3,\)"),
        ((np.ones((2, 2, 3)),), "shape"),
        (({"x": 1},), "must be numbers"),
        (([0, np.nan, 0],), "not finite"),
        ((s[0], first), "state has shape"),
        ((s, first, [True] * 3), "episode_start"),
    ]:
        with pytest.raises(InputError, match=message):
            policy.predict(*arguments)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s, r: (s * np.nan, r), "step 131: the observation is not finite"),
        (lambda s, r: (s, np.inf), "step 131: the reward is inf"),
        (lambda s, r: (s, [1, 2]), "step 131: the reward is"),
        (lambda s, r: (s, 9e37), r"step 1\d\d: a loss is not finite"),
    ],
)
def test_a_non_finite_value_stops_the_run_and_keeps_the_files(spoil, message):
    class Spoiled(Toy):
        taken = 110

        def step(self, action):
            self.taken += 1
            s, r, *rest = super().step(action)
            return *(spoil(s, r) if self.taken > 130 else (s, r)), *rest

    train(small(eval_every=1000), Toy)
    before = {name: Path("run", name).read_bytes() for name in ("resume.pt", "policy.pt", "evals.csv")}
    with pytest.raises(InputError, match=message):
        train(small(steps=199, eval_every=1000), Spoiled)
    assert before == {name: Path("run", name).read_bytes() for name in before}


# --- Refusals


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "name an environment"),
        ("--env CartPole-v1", "needs continuous"),
        ("--env Hoper-v4", "Did you mean: `Hopper`"),
        ("--env Hopper-v3", "use Hopper-v4"),
        ("--env missing:Thing-v0", "No module named 'missing'"),
        ("--env Pendulum-v1 --env-kwargs {'gravity':1}", "gravity"),
        ("--env Pendulum-v1 --env-kwargs g=1", "JSON object"),
        ("--env Pendulum-v1 --env-kwargs {'render_mode':'human'}", "never renders"),
        ("--env Hopper-v4 --emb-dim 0", "--emb-dim must be a whole number"),
        ("--env Hopper-v4 --steps -5", "--steps must be a whole number"),
        ("--env Hopper-v4 --batch_size 2.5", "--batch-size must be a whole number from 1 to 1e15, not 2.5"),
        ("--env Hopper-v4 --steps inf", "--steps must be"),
        ("--env Hopper-v4 --lr nan", "--lr must be"),
        ("--env Hopper-v4 --discount 1.5", "--discount must be"),
        ("--env Hopper-v4 --steps 1e10 --buffer-size 1e10", r"about 15,\d\d\d.\d GB.*--buffer-size"),
        ("--env Hopper-v4 --hidden-dim 1e6", "GB.*--hidden-dim"),
        ("--env Hopper-v4 --batch-size 1e9", "GB.*--batch-size"),
        ("--env Hopper-v4 --device cuda:99", "no such GPU"),
        ("--env Hopper-v4 --device gpu", "must be cpu, cuda"),
        ("--load nothing.pt", "no policy file at nothing.pt"),
        (f"--load {ROOT}/fixtures/format1/resume.pt", "a resume file, not a policy"),
        (f"--load {ROOT}/fixtures/format1/policy.pt --env Hopper-v4", "takes 3 observations and 1 actions, but.*11"),
    ],
)
def test_the_command_refuses(words, message, command, capsys):
    with pytest.raises(SystemExit) as stop:
        command(*re.split(r" (?=--)|(?<=[a-z]) ", words) if words else ())
    boxed = " ".join(capsys.readouterr().err.replace("│", " ").split())  # tyro draws a box around a setting's error
    assert stop.value.code and re.search(message, f"{stop.value.code} {boxed}")
    assert os.listdir() == []


SHARED = Toy()


@pytest.mark.parametrize(
    ("make_env", "message"),
    [
        (lambda: Toy(action_space=Box(-np.inf, np.inf, (1,))), "unbounded"),
        (lambda: Toy(action_space=Box(0, np.finfo("f").max, (1,))), "unbounded"),
        (lambda: Toy(action_space=Box(0, 5, (1,), np.int64)), "continuous"),
        (lambda: Toy(Text(5)), "no fixed size"),
        (lambda: Toy(Box(0, 255, (2000, 2000, 3), np.uint8)), "GB of memory.*12,000,000 numbers"),
        (lambda: SHARED, "new environment"),
    ],
)
def test_the_library_refuses(make_env, message):
    with pytest.raises(InputError, match=message):
        train(Config(max_episode_steps=10, eval_episodes=1), make_env)
    assert os.listdir() == []


def test_no_time_limit_is_refused():
    with pytest.raises(InputError, match="--max-episode-steps"):
        train(Config(), Toy)


def test_numbers_and_flags_as_people_type_them(command):
    command("--env", "Pendulum-v1", "--steps", "2e1", "--buffer_size", "1_000_000_000", "--no_actor_emb", "--emb-dim=8")
    settings = json.loads(Path("runs/Pendulum-v1/no-actor-emb_emb8/seed0/config.json").read_text())["settings"]
    assert (settings["steps"], settings["buffer_size"]) == (20, 10**9) and type(settings["steps"]) is int
    assert Config(steps=1e6, seed=np.int64(3), out=Path("x")) == Config(steps=1_000_000, seed=3, out="x")


@pytest.mark.parametrize("env", ["my.module:Space/Thing-v0", "../../up", "..", "/root", "a b\\c"])
def test_any_id_gives_a_safe_folder(env):
    runs, task, *_ = parts = Config(env=env).folder.parts
    assert runs == "runs" and len(parts) == 4 and re.fullmatch(r"\w[\w.-]*", task)
