"""A KernelBench problem file as a spec. It has `Model`, `get_inputs` and `get_init_inputs`."""

import re
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from .op import Op
from .reproducible import reproducibly
from .spec_errors import Origin


class KernelBenchOp(Op):
    """An op that is named after its problem file, and implemented by a class `ModelNew`."""

    aliases = ("ModelNew",)

    def __init__(self, problem: ModuleType, file: str) -> None:
        self._problem = problem
        super().__init__("model", self._instantiate(problem.Model), example=())
        self.name = re.sub(r"\W+", "_", Path(file).stem)
        self._origin = Origin(self.name, file)

    def _instantiate(self, module_class: Any) -> torch.nn.Module:
        with reproducibly():
            given: Any = getattr(self._problem, "get_init_inputs", list)()
            return module_class(**given) if isinstance(given, dict) else module_class(*given)

    def _given_examples(self) -> list[Any]:
        """Make the problem's inputs. They may take gigabytes, so this is done only when needed."""
        with reproducibly():
            return [tuple(self._problem.get_inputs())]


def is_problem(module: ModuleType) -> bool:
    return all(callable(getattr(module, name, None)) for name in ("Model", "get_inputs"))
