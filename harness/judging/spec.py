"""What the harness needs to know about an op. A new kind of op implements these two interfaces."""

import abc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from hypothesis import strategies as st

from ..inputs.call import Call
from ..inputs.layouts import place
from ..isolation.child import TimeLimits
from ..model.case import Case
from .oracles.oracle import Oracle, Tolerance

if TYPE_CHECKING:
    from .problem import Problem


class Calls(abc.ABC):
    """Where an op's calls come from, and how one of them shrinks."""

    dtypes: tuple[str, ...]
    share_drawn = 1.0  # of the profile's number of generated cases

    @abc.abstractmethod
    def call(self, case: Case) -> Call:
        """The call that a case stands for. For a gradient, its forward call."""

    @abc.abstractmethod
    def make_tensors(self, case: Case, device: torch.device) -> list[torch.Tensor]:
        """The values of each tensor of the call, which are then copied into its layout."""

    @abc.abstractmethod
    def is_valid(self, case: Case) -> bool:
        """Whether the case has one right answer. Shrinking and drawing keep to such cases."""

    @abc.abstractmethod
    def fixed_cases(self) -> Iterator[Case]: ...

    @abc.abstractmethod
    def is_quick(self, case: Case) -> bool:
        """Whether the `quick` profile has this fixed or gradient case."""

    def in_dtypes(self, cases: Sequence[Case], dtypes: Sequence[str]) -> Sequence[Case]:
        """`cases`, and any more that are needed if only those of `dtypes` are to be run."""
        return cases

    @abc.abstractmethod
    def gradient_cases(self) -> Iterator[Case]:
        """Forward cases, whose backward pass is to be judged."""

    @abc.abstractmethod
    def strategy(self, max_elements: int, dtypes: Sequence[str]) -> st.SearchStrategy[Case]: ...

    @abc.abstractmethod
    def timed_cases(self, seed: int, small: bool) -> Iterator[Case]:
        """If `small`, cut down until the interpreter can bear them."""

    @abc.abstractmethod
    def from_keywords(self, shape: Any, dtype: str, keywords: Mapping[str, Any]) -> Case:
        """The case that `harness.judge` is asked for."""

    @abc.abstractmethod
    def resize_order(self, case: Case) -> list[int]:
        """The places of `case.shape`, in the order in which to shrink them."""

    def smaller_sizes(self, case: Case, axis: int) -> Sequence[int]:
        """The sizes that shrinking may give one place of `case.shape`, in order."""
        return range(1, case.shape[axis])

    def resized(self, case: Case, axis: int, size: int) -> Case:
        return case.replace(shape=[size if at == axis else n for at, n in enumerate(case.shape)])

    @abc.abstractmethod
    def simpler(self, case: Case) -> Iterator[Case]:
        """Cases with one trait less, the plainest first."""

    @abc.abstractmethod
    def traits(self, case: Case) -> list[str]:
        """How a case departs from the plainest. In a shrunk case, that is what the fault needs."""

    @abc.abstractmethod
    def extents(self, case: Case) -> dict[str, int]:
        """Its sizes, each under a phrase with a place for the number."""

    @abc.abstractmethod
    def length(self, case: Case) -> int:
        """Of a row, as `min_length` and `max_length` mean it."""

    @abc.abstractmethod
    def describe(self) -> dict[str, Any]:
        """For `harness ops`: at least `signatures`, a line for each form of call."""

    def call_text(self, case: Case) -> str:
        tensors = map(str, self.call(case).tensors)
        return f"{case.op}({', '.join([*tensors, *(f'{k}={v}' for k, v in case.args)])})"

    def elements(self, case: Case) -> int:
        """Of the largest input."""
        return max((tensor.numel for tensor in self.call(case).tensors), default=0)

    def span(self, case: Case) -> int:
        """That, or its storage's if that is more."""
        spans = (place(tensor.shape, tensor.layout).span for tensor in self.call(case).tensors)
        return max([self.elements(case), *spans])

    def work(self, case: Case) -> int:
        """About how many terms the reference works out, at the most."""
        return max(math.prod(case.shape), self.elements(case))


@dataclass(frozen=True)
class Arithmetic:
    flops: int
    product_flops: int = 0  # those of matrix products, which have a peak rate of their own
    product_dtype: str = ""


class Spec(abc.ABC):
    """An op: its reference, its calls, its oracle and its cost. Its effects are the reference's."""

    name: str
    aliases: tuple[str, ...] = ()
    inputs: Calls
    # What it promises beyond what the reference shows.
    contiguous_results = False
    raises_version = False  # of an argument that it changes
    strict_refusals = True  # input that the reference refuses must be refused, and in the same way
    upstream_values = "positive"  # the recipe of the gradients that a backward pass is given
    problem_type: "type[Problem] | None" = None
    own_arithmetic: frozenset[str] = frozenset()  # the aten ops that would do its work for it
    times_gradients = False  # whether a backward pass is timed too

    @abc.abstractmethod
    def reference(self, *args: Any, **kwargs: Any) -> Any:
        """The reference, called as an implementation is."""

    @abc.abstractmethod
    def oracle(self, problem: "Problem", tolerance: Tolerance) -> Oracle: ...

    @abc.abstractmethod
    def oracle_bytes(self, case: Case) -> int:
        """The memory that the oracle needs."""

    def may_change_form(self, problem: "Problem") -> bool:
        """Whether other values give results of other shapes, as they do for `nonzero`."""
        return problem.reseeded.forms != problem.forms or bool(problem.reseeded.contract.raises)

    def arithmetic(self, problem: "Problem") -> Arithmetic | None:
        """None if memory alone bounds the op."""
        return None

    def adapt(self, implementation: Any) -> Callable[..., Any]:
        """What an implementation offers under the op's name, as a function of the call."""
        return implementation

    def inferred(self, limits: TimeLimits | None = None) -> Any:
        """What has been learnt of the op by asking its reference, for a worker to `adopt`."""
        return None

    def adopt(self, inferred: Any) -> None:  # noqa: B027
        pass

    def for_compiler(self) -> Callable[..., Any]:
        """The reference, with nothing of the harness's round it."""
        return self.reference

    def float_stand_in(self, case: Case) -> Case | None:
        """Where aten merely lacks a kernel for the dtype: the case whose answer is right too."""
        return None

    def timed_cases(self, seed: int, small: bool) -> Iterator[Case]:
        return self.inputs.timed_cases(seed, small)

    def gradient_cases(self) -> Iterator[Case]:
        return self.inputs.gradient_cases()

    def has_gradient(self, case: Case) -> bool:
        """Whether the reference has one in this case."""
        return True
