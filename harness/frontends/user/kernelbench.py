"""A KernelBench problem file as an op that the harness can check.

Such a file defines `Model` (the reference), `get_inputs` and `get_init_inputs`. Its signatures,
which say what sizes and values the op takes, are inferred once and then sent to worker processes.
"""

import contextlib
import dataclasses
import math
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ...devices.vendors import adapters
from ...inputs.call import tensors_in
from ...inputs.signature import Signature
from ...isolation.child import TimeLimits
from ...project.problem_files import read_problem
from ..problems.kernelbench import KernelBenchProblem, sizes_written_in
from ..problems.op import ProblemOp
from .op import Op
from .reproducible import reproducibly
from .spec_errors import Origin

# With no GPU, a problem with more weights, or with a larger input, is judged at smaller sizes.
_MAX_WEIGHTS, _MAX_INPUT_ELEMENTS = 2**21, 2**26
_MAX_REBUILT_BYTES = 2**28  # larger inputs are built once, and each worker maps their file


class _WithStoredInputs(list[Signature]):
    """The signatures, with the file that holds the example's tensors."""

    file = ""


class KernelBenchOp(Op):
    """An op that is named after its problem file, and implemented by a class `ModelNew`."""

    aliases = ("ModelNew",)

    def __init__(self, problem: ModuleType, file: str) -> None:
        self._problem, self._smaller_sizes = _small_enough(problem, file)
        self._inputs_file, self._built_inputs = "", tuple[Any, ...]()
        super().__init__("model", self._instantiate(self._problem.Model), example=())
        self.name = re.sub(r"\W+", "_", Path(file).stem)
        self._origin = Origin(self.name, file)

    def _instantiate(self, module_class: Any) -> torch.nn.Module:
        with reproducibly():
            given: Any = getattr(self._problem, "get_init_inputs", list)()
            return module_class(**given) if isinstance(given, dict) else module_class(*given)

    def _given_examples(self) -> list[Any]:
        """Make the problem's inputs. They may take gigabytes, so this is done only when needed."""
        if Path(self._inputs_file).is_file():  # the file is missing on the other nodes of a cluster
            return [torch.load(self._inputs_file, mmap=True, weights_only=True)]
        with reproducibly():
            self._built_inputs = tuple(self._problem.get_inputs())
        return [self._built_inputs]

    def inferred(self, limits: TimeLimits | None = None) -> Sequence[Signature]:
        """Return the inferred signatures, saving large inputs to a file for the workers."""
        if self._signatures:
            return self._signatures
        note = f"With no GPU, {self.name} was judged at smaller sizes: {self._smaller_sizes}."
        self._signatures = signatures = _WithStoredInputs(
            dataclasses.replace(each, caveats=(*each.caveats, note))
            if self._smaller_sizes
            else each
            for each in super().inferred(limits)
        )
        is_plain = all(isinstance(x, torch.Tensor | int | float) for x in self._built_inputs)
        if is_plain and sum(x.nbytes for x in tensors_in(self._built_inputs)) > _MAX_REBUILT_BYTES:
            with contextlib.suppress(OSError, RuntimeError):  # each worker then builds its own
                self._folder = tempfile.TemporaryDirectory(prefix="harness-inputs-")
                torch.save(self._built_inputs, file := f"{self._folder.name}/inputs.pt")
                signatures.file = file
        return signatures

    def adopt(self, inferred: Sequence[Signature]) -> None:
        """In a worker, take the signatures that `inferred` returned, and their file of inputs."""
        super().adopt(inferred)
        self._inputs_file = getattr(inferred, "file", "")


def _small_enough(problem: ModuleType, file: str) -> tuple[ModuleType, str]:
    """Return the problem's module, at smaller sizes if it is too large to run without a GPU.

    The second result has the new sizes as text, and is empty if they are unchanged.
    """
    with contextlib.suppress(Exception):  # it is then judged as it is written
        source = read_problem(Path(file))
        written = sizes_written_in(source.reference)
        if math.prod(written.values()) > _MAX_WEIGHTS and adapters.detect() == "cpu":
            op = ProblemOp(source)
            loaded, case = op.problem, op.inputs.workload_cases[0]
            assert isinstance(loaded, KernelBenchProblem)
            weights, elements = loaded.weights_and_elements(loaded.workloads[0])
            if case.sizes != written and (weights > _MAX_WEIGHTS or elements > _MAX_INPUT_ELEMENTS):
                return loaded.module_at(case.sizes), case.shape_text
    return problem, ""


def is_problem(module: ModuleType) -> bool:
    return all(callable(getattr(module, name, None)) for name in ("Model", "get_inputs"))
