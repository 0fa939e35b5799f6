"""Huawei's compiler, in a venv of its own, since its Triton would replace the user's."""

import dataclasses
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

from ..errors import HarnessError
from .launch import Built, Launch

PACKAGES = ("triton-ascend==3.2.0", "ascendnpu-ir==1.2.0", "pybind11", "setuptools")


def venv_folder() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("HARNESS_ASCEND_VENV") or cache / "triton-op-harness" / "ascend")


def is_set_up() -> bool:
    return any(venv_folder().glob("lib/*/site-packages/ascendnpuir/bin/bishengir-compile"))


def set_up() -> Path:
    folder = venv_folder()
    steps = [[sys.executable, "-m", "venv", folder], [folder / "bin" / "pip", "install", *PACKAGES]]
    for step in () if is_set_up() else steps:
        done = subprocess.run(list(map(str, step)), capture_output=True, text=True)
        if done.returncode:
            cause = " ".join((done.stderr or done.stdout).splitlines()[-2:])
            raise HarnessError(f"cannot install Huawei's compiler in {folder}: {cause}")
    return folder


class Compiler:
    """A process of `ascend_stages` for each thread that builds."""

    def __init__(self) -> None:
        if not is_set_up():
            raise HarnessError(
                "Huawei's compiler is not installed; run `harness compile --vendor ascend --setup`"
            )
        self._processes: dict[int, subprocess.Popen[str]] = {}

    def build(self, launch: Launch) -> Built:
        thread = threading.get_ident()
        if thread not in self._processes:
            script = Path(__file__).with_name("ascend_stages.py")
            self._processes[thread] = subprocess.Popen(
                [str(venv_folder() / "bin" / "python"), "-E", str(script)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                env={**os.environ, "TRITON_INTERPRET": "0"},
                start_new_session=True,  # it ends when its input closes
            )
        process = self._processes[thread]
        assert process.stdin and process.stdout
        print(json.dumps(dataclasses.asdict(launch)), file=process.stdin, flush=True)
        if answer := process.stdout.readline():
            return Built(**json.loads(answer))
        return Built(f"Huawei's compiler died, with status {self._processes.pop(thread).wait()}")

    def close(self) -> None:
        for process in list(self._processes.values()):
            process.kill()
            process.wait()
