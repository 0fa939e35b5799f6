"""The problems and the expected results that a worker keeps for the next solutions.

A `ProblemOp` is a benchmark problem that has been loaded. A `PreparedProblemCase` is one set of its
inputs, with the reference's results.
"""

import collections

import torch

from ...devices.vendors.adapters import Adapter
from ...frontends.problems.op import PreparedProblemCase, ProblemOp
from ...model.case import Case
from ...model.grade import ProblemSource, digest

_MOST_PROBLEMS = 16
_MOST_ELEMENTS = 2**26  # of the cases whose inputs and expected results stay in memory
_BOUNDS_FACTOR = 16  # a small case keeps its error bounds too, which makes it this much larger


class ProblemCache:
    """A cache of loaded problems and of their cases. The oldest entries are dropped first."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter, self._specs = adapter, dict[str, ProblemOp]()
        self._cases = collections.OrderedDict[tuple[ProblemOp, Case], PreparedProblemCase]()

    def spec(self, source: ProblemSource) -> ProblemOp:
        """Return the loaded problem for these files, loading it if it is not kept."""
        if (key := digest(source)) not in self._specs:
            self._specs = dict(list(self._specs.items())[-_MOST_PROBLEMS:])
            self._specs[key] = ProblemOp(source, self.adapter.device)
        return self._specs[key]

    def get(self, spec: ProblemOp, case: Case) -> PreparedProblemCase:
        """Return the inputs and expected results of a case, and mark it as the latest used."""
        if (prepared := self._cases.pop((spec, case), None)) is None:
            self.forget()
            # `largest` is the element count of the largest tensor, and `keep` keeps the bounds.
            is_small = spec.inputs.largest(case) <= _MOST_ELEMENTS // 64
            prepared = PreparedProblemCase(spec, case, self.adapter, keep=is_small)
        self._cases[spec, case] = prepared
        return prepared

    def forget(self, everything: bool = False) -> None:
        """Drop the least recently used cases until the rest fit the limit, or drop them all."""
        while sum(map(_elements, self._cases.values())) > (0 if everything else _MOST_ELEMENTS):
            self._cases.popitem(last=False)[1].release()


def _elements(prepared: PreparedProblemCase) -> int:
    """Estimate the elements that a kept case holds, without computing any of its tensors."""
    # These are cached properties, which are in `vars` only once they have been computed. `built`
    # holds the case's inputs.
    built, result_types = vars(prepared).get("built"), vars(prepared).get("result_types", {})
    inputs = sum(tensor.numel() for tensor in built.tensors) if built else 0
    results = sum(torch.Size(result_type.shape).numel() for result_type in result_types.values())
    return 2**16 + (inputs + results) * (_BOUNDS_FACTOR if prepared.keep else 1)
