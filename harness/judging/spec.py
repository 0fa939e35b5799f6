"""What the harness needs to know about an op: its reference, its inputs and its oracle.

The fixed cases are those that are not drawn at random.
"""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..inputs.generator.fixed import fixed_cases
from ..inputs.generator.gradients import gradient_cases
from ..inputs.generator.timed import timed_cases
from ..inputs.op_inputs import OpInputs
from ..isolation.child import TimeLimits
from ..model.case import Case
from .oracles.oracle import Oracle, Tolerance

if TYPE_CHECKING:
    from .prepared_case import PreparedCase


@dataclass(frozen=True)
class Arithmetic:
    """The work of a call, from which its share of the roofline is computed."""

    flops: int
    product_flops: int = 0  # the part that is matrix products, which have a peak rate of their own
    product_dtype: str = ""


class Spec(abc.ABC):
    """An op that can be judged.

    Each way of describing ops has a subclass, which sets `name` and `inputs` and defines the three
    abstract methods.

    Attributes:
        aliases: Other names under which an implementation may offer the op.
        function: The function under test or its dotted name, if the spec says where it lives.
        file: The `--spec` file that defines it, if one does.
        contiguous_results: Whether its results must be contiguous.
        raises_version: Whether it must increment `_version` of a tensor that it changes in place.
        strict_refusals: Whether input that the reference refuses must be refused in the same way.
        grad_output_values: The input distribution of `grad_output` in a backward pass.
        prepared_case_type: The subclass of `PreparedCase` for its calls, if it needs one.
        own_arithmetic: The names of aten ops that compute this op, so that an implementation which
            calls one is leaving its work to PyTorch.
        times_gradients: Whether its backward pass is timed too.
        has_example: Whether the user has given an example call, with real tensors.
        lists_sizes: Whether the user has listed the values that some named size may take.
        invariants: What every implementation of it promises, such as `deterministic`.
    """

    name: str
    inputs: OpInputs
    aliases: tuple[str, ...] = ()
    function: str | Callable[..., Any] | None = None
    file = ""
    contiguous_results = False
    raises_version = False
    strict_refusals = True
    grad_output_values = "positive"
    prepared_case_type: "type[PreparedCase] | None" = None
    own_arithmetic: frozenset[str] = frozenset()
    times_gradients = False
    has_example = False
    lists_sizes = False
    invariants: tuple[str, ...] = ()

    @abc.abstractmethod
    def reference(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the op with PyTorch. It takes the same arguments as an implementation."""

    @abc.abstractmethod
    def oracle(self, prepared: "PreparedCase", tolerance: Tolerance) -> Oracle:
        """Return the oracle that judges the results of one call."""

    @abc.abstractmethod
    def oracle_bytes(self, case: Case) -> int:
        """Return roughly how much memory the oracle needs for this case."""

    def may_change_result_types(self, prepared: "PreparedCase") -> bool:
        """Return whether other input values may change the results' shapes or dtypes.

        `nonzero` is an example. It also counts if the reference raises on other values.
        """
        # `reseeded` is the same case with the next seed, and so with other values.
        return prepared.reseeded.result_types != prepared.result_types or bool(
            prepared.reseeded.contract.raises
        )

    def hides_values(self, case: Case) -> bool:
        """Return whether the case's values are private, so that no finding may quote them."""
        return False

    def arithmetic(self, prepared: "PreparedCase") -> Arithmetic | None:
        """Return the work of a call, or None if only memory limits its speed."""
        return None

    def adapt(self, implementation: Any) -> Callable[..., Any]:
        """Return the function to call, given the user's object for the op, such as a module."""
        return implementation

    def inferred(self, limits: TimeLimits | None = None) -> Any:
        """Return what was learnt about the op by calling its reference, for workers to `adopt`."""
        return None

    def adopt(self, inferred: Any) -> None:  # noqa: B027
        """Take what `inferred` returned in another process, to avoid inferring it again."""

    def for_compiler(self) -> Callable[..., Any]:
        """Return the reference without the harness's wrappers, for `torch.compile` to trace."""
        return self.reference

    def shown_dtypes(self, case: Case) -> Sequence[str] | None:
        """Return the dtypes that the user's spec lists or has examples of. None for an aten op."""
        return None

    def float_stand_in(self, case: Case) -> Case | None:
        """Return a float case with the same right answer as an integer one, or None if none.

        It is used when aten has no kernel for the integer dtype.
        """
        return None

    def has_gradient(self, case: Case) -> bool:
        """Return whether the reference can be differentiated in this case."""
        return True

    def gradient_cases(self) -> Mapping[Case, bool]:
        """Return the cases to differentiate, each with whether the quick profile has it."""
        cases = gradient_cases(self.inputs).items()
        return {case: is_quick for case, is_quick in cases if self.has_gradient(case)}

    def is_quick(self, case: Case) -> bool:
        """Return whether the quick profile has this case, as a fixed case or as a gradient case."""
        if fixed_cases(self.inputs).get(case):
            return True
        if self.inputs.is_generated_in_advance:  # its cases are stored, as the catalogue's are
            return False
        return gradient_cases(self.inputs).get(case, False)

    def timed_cases(self, seed: int, small: bool) -> Sequence[Case]:
        """Return the cases to time. If `small`, they are small enough for the interpreter."""
        return timed_cases(self.inputs, seed, small)
