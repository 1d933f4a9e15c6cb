"""The paths that users give to the tools."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from spiking_td7 import parsed_by, require

UserPath = Annotated[Path, parsed_by(lambda text: Path(text).expanduser(), "PATH")]  # shells leave the ~ of --out=~/a


def require_new(out: Path, suffixes: Sequence[str], beside: str | None = None) -> None:
    """`out` has one of `suffixes` and can be made, and so can its companion, which ends in `beside`."""
    require(out.suffix in suffixes, f"--out must end in {' or '.join(suffixes)}, not {out}")
    require(out.parent.is_dir(), f"there is no folder {out.parent} to write {out.name} in")
    for path in out, out.with_suffix(beside or out.suffix):
        require(not path.exists(), f"{path} exists already: remove it, or choose another --out")
