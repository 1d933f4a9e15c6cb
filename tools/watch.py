"""Film a policy beside its spike raster and its running energy. Our extension, not the paper's.

MUJOCO_GL=osmesa python -m tools.watch policy.pt --out clip.gif
"""

import os
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import gymnasium as gym
import imageio.v3 as iio
import mujoco
import numpy as np
import torch
import tyro
from gymnasium.envs.mujoco import MujocoEnv
from PIL import Image, ImageDraw, ImageFont, ImageOps

from spiking_td7 import (
    RATES,
    THRESHOLD,
    Config,
    InputError,
    Policy,
    command_line,
    env_reset,
    env_step,
    episode_random,
    estimate_energy,
    policy_envs,
    require,
)
from tools.paths import UserPath, require_new

SIDE, SHOWN, HISTORY = 256, 32, 120  # the clip's height in pixels; neurons of each layer and steps in the raster
COLOURS = np.array([(255, 196, 61), (94, 200, 229), (255, 122, 146)], np.uint8)
FIX = "with no display, set MUJOCO_GL=osmesa (needs the libosmesa6 package) or MUJOCO_GL=egl"


def picture(env: gym.Env) -> Image.Image:
    try:
        return ImageOps.fit(Image.fromarray(np.asarray(env.render())), (SIDE, SIDE))
    except Exception as error:
        raise InputError(f"cannot render: {error}; {FIX}") from error


def compose(robot: Image.Image, raster: np.ndarray, lines: list[str]) -> np.ndarray:
    """The robot on the left, and on the right the raster [3, SHOWN, HISTORY] over three lines of text."""
    frame, font = Image.new("RGB", (SIDE + 288, SIDE), (18, 20, 26)), ImageFont.load_default(12)
    frame.paste(robot)
    draw = ImageDraw.Draw(frame)
    for k, (spikes, colour) in enumerate(zip(raster, COLOURS, strict=True)):
        dots = Image.fromarray(spikes[:, :, None] * colour).resize((2 * HISTORY, 2 * SHOWN), Image.Resampling.NEAREST)
        frame.paste(dots, (SIDE + 40, 4 + 66 * k))
        draw.text((SIDE + 8, 28 + 66 * k), f"FC{k + 1}", tuple(colour), font)
    draw.multiline_text((SIDE + 8, 205), "\n".join(lines), "white", font)
    return np.asarray(frame)


def frames(policy: Policy, env: gym.Env, seed: int, steps: int, every: int) -> Iterator[np.ndarray]:
    s, m = env_reset(env, policy.spaces, episode_random(seed, True, 0)), torch.zeros(1, policy.state_dim)
    raster, rates, total = np.zeros((3, SHOWN, HISTORY), np.uint8), torch.zeros(len(RATES)), 0.0
    for step in range(1, steps + 1):
        a, m, level = policy(torch.from_numpy(s[None]), m)
        s, reward, terminated, truncated = env_step(env, policy.spaces, a.numpy()[0])
        raster, rates, total = np.roll(raster, -1, axis=2), rates + policy.firing_rates(m, level)[0], total + reward
        for k, layer in enumerate(m[0].split(policy.actor.widths)):
            raster[k, :, -1] = layer[torch.linspace(0, len(layer) - 1, SHOWN).long()] > THRESHOLD
        if (step - 1) % every == 0:
            energy = estimate_energy(policy, dict(zip(RATES, (rates / step).tolist(), strict=True)))
            lines = [f"Step {step}, return {total:,.0f}"]
            lines += [f"Energy so far: {step * energy['nj']:,.0f} nJ (TD7: {step * energy['td7_nj']:,.0f})"]
            yield compose(picture(env), raster, [*lines, "An estimate, of fully connected layers only"])
        if terminated or truncated:
            return


def main(
    policy: UserPath, /, out: UserPath = Path("clip.gif"), steps: int = 500, seed: int = 0, env: str | None = None
) -> None:
    """Film one episode, at about its real speed.

    Args:
        policy: a policy.pt
        out: a .gif or .mp4 file
        steps: stop after this many, at most 5,000
        seed: chooses the episode
        env: needed only if the policy's environment is in a module of yours
    """
    require_new(out, [".gif", ".mp4"])
    require(out.suffix == ".gif" or find_spec("imageio_ffmpeg"), "MP4 needs: pip install imageio-ffmpeg")
    require(0 < steps <= 5000, "--steps must be from 1 to 5,000")
    # With no display, MuJoCo's default renderer aborts the process instead of raising.
    headless = sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))
    require(not headless or os.environ.get("MUJOCO_GL") in ("osmesa", "egl"), f"cannot render: {FIX}")
    loaded = Policy.load(policy)
    with policy_envs(loaded, Config(env=env, seed=seed, eval_episodes=1)) as (filmed,):
        filmed.unwrapped.render_mode = "rgb_array"
        if isinstance(filmed.unwrapped, MujocoEnv):  # Gymnasium's default camera stands still, and the robot leaves it
            renderer = filmed.unwrapped.mujoco_renderer
            renderer.camera_id = mujoco.mj_name2id(renderer.model, mujoco.mjtObj.mjOBJ_CAMERA, "track")
        rate = filmed.metadata.get("render_fps", 25)
        every = max(round(rate / 25), 1)
        clip = list(frames(loaded, filmed, seed, steps, every))
    if out.suffix == ".gif":
        iio.imwrite(out, clip, duration=1000 * every / rate, loop=0)
    else:
        iio.imwrite(out, clip, fps=rate / every)
    print(f"Wrote {out}")


if __name__ == "__main__":
    with command_line():
        tyro.cli(main)
