"""Compilers in processes of their own, which are given one launch at a time."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...vendors.facts import VENDORS, Vendor
from . import ascend
from .answers import Answers
from .launch import Built, Launch

# These variables change none of the compiler's answers.
_IRRELEVANT_VARIABLES = ("TRITON_INTERPRET", "TRITON_CACHE_DIR")


class Compiler:
    """Runs `script`, a file in this folder, in one process for each thread that builds.

    With `uses_ascend_venv`, it runs in the virtual environment that has Huawei's fork of Triton.
    """

    def __init__(self, script: str, uses_ascend_venv: bool) -> None:
        python = [str(ascend.python()), "-E"] if uses_ascend_venv else [sys.executable]
        self._command = [*python, str(Path(__file__).with_name(script))]
        self._processes: dict[int, subprocess.Popen[str]] = {}

    def build(self, launch: Launch, **extra_fields: Any) -> Built:
        """Send a launch to this thread's process, and return its answer."""
        thread = threading.get_ident()
        if thread not in self._processes:
            self._processes[thread] = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                env={**os.environ, "TRITON_INTERPRET": "0"},
                start_new_session=True,  # it ends when its input closes
            )
        process = self._processes[thread]
        assert process.stdin and process.stdout
        print(json.dumps(dataclasses.asdict(launch) | extra_fields), file=process.stdin, flush=True)
        if answer := process.stdout.readline():
            return Built(**json.loads(answer))
        status = self._processes.pop(thread).wait()
        return Built(f"the compiler died, with status {status}", compiler_died=True)

    def close(self) -> None:
        for process in list(self._processes.values()):
            process.kill()
            process.wait()


class FrontEnd:
    """The front end of the vendor's compiler if it is installed, and otherwise NVIDIA's.

    A front end is the first stage of Triton's compiler, which checks types and shapes. The
    context manager `compiling()` is entered whenever an answer is not in the cache.
    """

    def __init__(
        self,
        vendor: Vendor,
        compiling: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        self._compiling = compiling
        uses_ascend_venv = vendor.target[0] == "npu" and ascend.is_set_up()
        self._is_vendors_compiler = uses_ascend_venv or vendor.target[0] in ("cuda", "hip")
        self._target = vendor.target if self._is_vendors_compiler else VENDORS["cuda"].target
        self._compiler = Compiler("front_end.py", uses_ascend_venv)
        # Whether a refusal here means that the vendor's compiler would refuse too. NVIDIA's front
        # end can stand in for MetaX's, which is a fork of it, but not for Huawei's.
        self.speaks_for_vendor = uses_ascend_venv or vendor.target[0] != "npu"
        settings = sorted(item for item in os.environ.items() if item[0].startswith("TRITON_"))
        settings = [item for item in settings if item[0] not in _IRRELEVANT_VARIABLES]
        import triton  # not at the top, since the command's own process does without it

        installed = ascend.PACKAGES if uses_ascend_venv else (triton.__version__, triton.__file__)
        script = Path(__file__).with_name("front_end.py").read_text()
        # The cache of answers is keyed by everything, besides the launch, that could change one.
        self._answers = Answers(repr((installed, self._target, settings, script)))

    def answer(self, launch: Launch) -> Built:
        """Return the front end's error, or why it could not be asked, or neither if all is well.

        Where NVIDIA's front end stands in for another vendor's, a name that it lacks is no error.
        The reason why it could not be asked is in `unasked`.
        """
        built = self._answers.get(launch, self._ask)
        if built.is_missing_name and not self._is_vendors_compiler:
            return Built(unasked=f"the vendor's fork of Triton may have it: {built.error}")
        return built

    def _ask(self, launch: Launch) -> Built:
        """Ask the compiler's process. Its death counts as no answer, and not as a refusal."""
        with self._compiling():
            built = self._compiler.build(launch, target=self._target)
        return Built(unasked=built.error) if built.compiler_died else built
