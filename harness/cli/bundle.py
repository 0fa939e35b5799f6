"""`harness bundle`."""

import shlex
from pathlib import Path

from ..store.folder import writing_to
from . import bundling
from .streams import print_json
from .terminal import say


def bundle(as_json: bool, python: str, platform: str, out: Path) -> int:
    """Gather wheels for a machine with no network, and print how to install them there."""
    with writing_to(out):
        wheels = [wheel.name for wheel in bundling.bundle(python, platform, out.resolve())]
    install = f"pip install --no-index --find-links {shlex.quote(out.name)} {bundling.NAME}"
    if as_json:
        print_json({"folder": str(out.resolve()), "wheels": wheels, "exit_status": 0})
    else:
        say(f"{len(wheels)} wheels are in {out.resolve()}. Copy that folder over, and run:")
        say(install, "bold")
    return 0
