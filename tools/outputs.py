"""Guards the files that a tool is about to write."""

from pathlib import Path

from spiking_td7 import require


def require_new(*paths: Path) -> None:
    for path in paths:
        require(not path.exists(), f"{path} exists already: remove it, or choose another --out")
