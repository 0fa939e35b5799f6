"""Installing Huawei's compiler in its own venv, because its Triton would replace the user's."""

import os
import subprocess
import sys
from pathlib import Path

from ....model.errors import HarnessError
from ....project.config import cache_folder

PACKAGES = ("triton-ascend==3.2.0", "ascendnpu-ir==1.2.0", "pybind11", "setuptools")


def venv_folder() -> Path:
    return Path(os.environ.get("HARNESS_ASCEND_VENV") or cache_folder() / "ascend")


def is_set_up() -> bool:
    return any(venv_folder().glob("lib/*/site-packages/ascendnpuir/bin/bishengir-compile"))


def set_up() -> Path:
    """Create the venv and install the compiler, unless that is done. Return the venv's folder."""
    folder = venv_folder()
    if is_set_up():
        return folder
    steps = [[sys.executable, "-m", "venv", folder], [folder / "bin" / "pip", "install", *PACKAGES]]
    for step in steps:
        done = subprocess.run(list(map(str, step)), capture_output=True, text=True)
        if done.returncode:
            cause = " ".join((done.stderr or done.stdout).splitlines()[-2:])
            raise HarnessError(f"cannot install Huawei's compiler in {folder}: {cause}")
    return folder


def python() -> Path:
    """Return the venv's Python, or raise HarnessError if the compiler is not installed."""
    if not is_set_up():
        raise HarnessError(
            "Huawei's compiler is not installed; run `harness compile --vendor ascend --setup`"
        )
    return venv_folder() / "bin" / "python"
