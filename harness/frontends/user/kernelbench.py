"""A KernelBench problem file as a spec: `Model`, `get_inputs` and `get_init_inputs`."""

import functools
import re
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from .op import Op, seeded


class KernelBenchOp(Op):
    """Named for its file, and implemented by a class `ModelNew`."""

    aliases = ("ModelNew",)

    def __init__(self, problem: ModuleType, file: str) -> None:
        self._problem = problem
        name = re.sub(r"\W+", "_", Path(file).stem)
        super().__init__("model", self._built(problem.Model), example=())
        self.name, self._origin = name, file

    def _built(self, model: Any) -> torch.nn.Module:
        with seeded():
            given: Any = getattr(self._problem, "get_init_inputs", list)()
            return model(**given) if isinstance(given, dict) else model(*given)

    @functools.cached_property
    def _given_examples(self) -> list[Any]:
        """Made only when asked for, since they may take gigabytes."""
        with seeded():
            return [tuple(self._problem.get_inputs())]


def is_problem(module: ModuleType) -> bool:
    return all(callable(getattr(module, name, None)) for name in ("Model", "get_inputs"))
