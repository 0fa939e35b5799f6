"""`harness.Op`: a spec made from a reference, and an example or a description of its inputs.

A spec is all that the harness knows about an op. Its signatures say which sizes, dtypes and values
the op takes, and are inferred by calling the reference. A `Case` describes one call. An oracle
judges the call's results, usually with shadows: float64 runs of the reference with noise that
imitates rounding, whose spread sets the allowed error.
"""

import contextlib
import functools
import io
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...devices.emulation.host import OnTheHost
from ...devices.vendors.adapters import adapter_for
from ...inputs.call import tensors_in
from ...inputs.distributions import DISTRIBUTIONS
from ...inputs.generator.gradients import gradient_cases
from ...inputs.op_inputs import OpInputs
from ...inputs.signature import Signature
from ...isolation.child import TimeLimits, isolated
from ...isolation.scratch import scratch_home
from ...isolation.time_limits import NoProgressError, time_limit
from ...judging.cost import count_on_meta
from ...judging.gradient_case import PreparedGradientCase
from ...judging.oracles.oracle import Oracle, Tolerance
from ...judging.oracles.trace import draws_numbers
from ...judging.prepared_case import META, PreparedCase
from ...judging.spec import Arithmetic, Spec
from ...model.case import FLOATS, GRADIENT, Case
from ...model.errors import HarnessError
from ...model.settings import Settings
from ...project.config import dtype_named, one_of, promises_named
from ..rows.signature import TENSOR_SHAPES
from . import modules, parts
from .example import Example, examples_in, parameters_of
from .inference.draft import CheckedBackwards
from .inference.from_make import signature_from_make
from .inference.guess import Guess, guess_signature
from .inference.signatures import refined_signatures
from .inputs import Definition, UserInputs, choices_of
from .last_dim import LastDimInputs
from .made import MadeInputs
from .named import Input, named_signature
from .oracles import bound_oracle, distribution_oracle
from .reference_calls import calling_reference
from .reproducible import reproducibly
from .spec_errors import Origin

# A larger case is made small before the reference is run to see if it draws random numbers.
_MAX_TRIAL_WORK = 2**16


class Op(Spec):
    """An op of your own, to be checked and timed against a PyTorch reference.

    Example:
        harness.Op("matmul", torch.mm, example=(torch.randn(32, 64), torch.randn(64, 16)))
        harness.Op("matmul", torch.mm, {"a": "M K", "b": "K N"}, sizes={"K": [32, 64]})

    Parameters:
        name: The function, or module, to look for in an implementation.
        reference: Plain PyTorch that computes the op: a function or an `nn.Module`.
        inputs: Each tensor argument in order, with its named sizes (`"M K"`), an `Input`, or one
            of `full`, `last` and `rows`. With neither this nor `example`, one `full` tensor.
        example: The arguments of a call that works: a tuple, a dict, or a list of them.
            Tensors may lie inside lists, dicts, named tuples and dataclasses.
        make: Builds all the arguments together, in place of `inputs` or `example`. Its parameters
            are the op's sizes, and `dtype`. `harness.inputs` has offsets, block tables and more.
        function: The function under test, or its dotted name, as in `"fla.ops.gla.chunk_gla"`.
        sizes: For a named size, the values that it may take.
        arguments: Other arguments by name, each with the values to try.
        dtypes: The float dtypes to try.
        values: The input distributions to try, in place of the usual ones.
        scale: `scale(result, *inputs, **arguments)` gives the size S of each element's terms;
            8 * eps * S is added to its bound.
        invariants: What it promises beyond its values: `deterministic` or `batch_invariant`.
    """

    grad_output_values = "normal"
    times_gradients = True

    def __init__(
        self,
        name: str,
        reference: Callable[..., Any],
        inputs: Mapping[str, str | Input] | None = None,
        *,
        example: Any = None,
        make: Callable[..., Any] | None = None,
        function: str | Callable[..., Any] | None = None,
        sizes: Mapping[str, Sequence[int] | int] | None = None,
        arguments: Mapping[str, Sequence[Any]] | None = None,
        dtypes: Sequence[Any] = FLOATS,
        values: Sequence[str] | None = None,
        scale: Callable[..., torch.Tensor] | None = None,
        invariants: Sequence[str] = (),
    ) -> None:
        caller = traceback.extract_stack(limit=2)[0]
        self.name, self._origin = name, Origin(name, caller.filename, caller.lineno)
        self._example, self._sizes, self._scale = example, sizes or {}, scale
        self._make, self.has_example = make, example is not None
        self.lists_sizes = bool(sizes)
        self._signatures: Sequence[Signature] = ()
        self._is_random: dict[Any, bool] = {}  # by the signature's number and the arguments
        self._limits = TimeLimits(call_s=Settings().timeout)
        with self._origin.naming_the_spec(), self._origin.explaining_errors("its arguments give"):
            if not (isinstance(name, str) and name.isidentifier()):
                raise HarnessError(f"an op's name must be a function's name, which {name!r} is not")
            self._set_reference(reference)
            self._set_function(function)
            self._arguments = {n: _values_to_try(n, v) for n, v in (arguments or {}).items()}
            self._set_tensors(inputs)
            listed = [one_of("float dtype", dtype_named(d), FLOATS) for d in _as_list(dtypes)]
            self._dtypes = None if dtypes is FLOATS else listed
            self.invariants = promises_named(_as_list(invariants))
            self._distributions = [
                one_of("input distribution", name, DISTRIBUTIONS) for name in _as_list(values or ())
            ]

    def _set_reference(self, reference: Any) -> None:
        """Validate and store the reference, turning a module with state into a function."""
        if not callable(reference) or isinstance(reference, type):
            raise HarnessError(f"the reference must be a function or a module, not {reference!r}")
        self._state = modules.state_of(reference) if isinstance(reference, torch.nn.Module) else {}
        if self._state and self._example is None and self._make is None:
            raise HarnessError("a module with parameters needs `example=` or `make=`")
        self._reference = reference
        if self._state:
            self._reference = modules.as_function(reference, list(self._state))
        self._parameter_names, self._defaults = parameters_of(
            getattr(reference, "forward", reference)
        )

    def _set_function(self, function: Any) -> None:
        names = function.split(".") if isinstance(function, str) else []
        is_dotted_name = len(names) > 1 and all(name.isidentifier() for name in names)
        if not (function is None or callable(function) or is_dotted_name):
            raise HarnessError(
                f'`function=` takes a function, or a name such as "package.module.function", '
                f"not {function!r}"
            )
        self.function = function

    def _set_tensors(self, inputs: Any) -> None:
        """Validate and store `inputs`, which excludes `example=` and `make=`."""
        descriptions = [x for x in (inputs, self._example, self._make) if x is not None]
        if len(descriptions) > 1 or not isinstance(inputs, Mapping | None):
            raise HarnessError("give either `inputs`, a dict of shapes, or `example=`, or `make=`")
        if self._make is not None and not callable(self._make):
            raise HarnessError(f"`make=` takes a function of the sizes, not {self._make!r}")
        has_call = self._example is not None or self._make is not None
        self._tensors = dict(inputs or ({} if has_call else {"x": "full"}))
        row_shapes = [shape for shape in self._tensors.values() if shape in list(TENSOR_SHAPES)]
        if row_shapes and len(row_shapes) < len(self._tensors):
            raise HarnessError(f"`{row_shapes[0]}` does not go with named sizes; name them all")
        # With `strict_refusals`, an implementation must raise wherever the reference does.
        self._has_last_dim_shapes = self.strict_refusals = bool(row_shapes)
        if self._tensors and not row_shapes:
            named_signature(self.name, self._tensors, self._arguments)  # to report mistakes now

    # The reference, and implementations.

    def reference(self, *args: Any, **kwargs: Any) -> Any:
        """Call the reference. On CPU or meta tensors, "cuda" in its code means their device."""
        tensors = tensors_in((args, kwargs))
        device = tensors[0].device.type if tensors else "cpu"
        on_the_host = OnTheHost(device) if device in ("cpu", "meta") else contextlib.nullcontext()
        with calling_reference(tensors), on_the_host:
            return self._reference(*args, **kwargs)

    def for_compiler(self) -> Callable[..., Any]:
        """Return the reference without the harness's wrappers, for `torch.compile` to trace."""
        return self._reference

    def adapt(self, implementation: Any) -> Callable[..., Any]:
        """Return an implementation (a function, module or autograd.Function) as a function."""
        given_class = implementation if isinstance(implementation, type) else object
        if issubclass(given_class, torch.nn.Module):
            implementation = self._instantiate(implementation)
        elif issubclass(given_class, torch.autograd.Function):
            implementation = implementation.apply
        return modules.adapted(implementation, self._state, self.name)

    def _instantiate(self, module_class: Any) -> torch.nn.Module:
        return module_class()

    # Its inputs.

    def _given_examples(self) -> list[Any]:
        return examples_in(self._example)

    @functools.cached_property
    def _examples(self) -> list[Example]:
        """Return the flattened examples. There are none if the op has `inputs` or `make=`."""
        if self._tensors or self._make:
            return []
        return list(map(self._as_example, self._given_examples()))

    def _as_example(self, given: Any) -> Example:
        return Example(given, self._parameter_names, self._state, choices_of(self._arguments))

    def _definition(self, reference: Callable[..., Any]) -> Definition:
        """Return the op's definition, as signature inference and input generation need it."""
        makers = {n: x.make for n, x in self._tensors.items() if isinstance(x, Input) and x.make}
        example = None if self._tensors or self._make else lambda number: self._examples[number]
        return Definition(
            self.name,
            reference,
            self._arguments,
            self._defaults,
            makers,
            self._distributions,
            example,
            self._make,
            self._as_example,
        )

    def inferred(self, limits: TimeLimits | None = None) -> Sequence[Signature]:
        """Return the op's signatures, which are inferred once, in a child process.

        There are none for tensors described as `full`, `last` or `rows`, which need no inference.
        """
        self._limits = limits or self._limits
        if self._signatures or self._has_last_dim_shapes:
            return self._signatures
        with self._origin.naming_the_spec():
            with self._origin.explaining_errors("making its example raises"):
                examples = self._examples
            infer = functools.partial(self._infer, examples)
            self._signatures = isolated(infer, self._checked_reference, limits=self._limits)
        return self._signatures

    def adopt(self, inferred: Sequence[Signature]) -> None:
        """Take the signatures that another process has inferred, to avoid inferring them again."""
        self._signatures = inferred

    def _checked_reference(self, *args: Any, **kwargs: Any) -> Any:
        """Call the reference, with size checks added to any backward op of aten that it uses."""
        with CheckedBackwards():
            return self.reference(*args, **kwargs)

    def _infer(self, examples: list[Example], reference: Callable[..., Any]) -> list[Signature]:
        """Infer the op's signatures: which sizes, dtypes and tensor values its reference takes.

        A first guess comes from the examples, from `make=` or from the named sizes. It is then
        corrected by calling `reference` with other sizes and values.
        """
        definition = self._definition(reference)
        with (
            self._origin.explaining_errors("the harness has a bug: inferring its inputs raises"),
            reproducibly(),
            torch.no_grad(),
            sdpa_kernel(SDPBackend.MATH),  # the fused kernels check fewer of their sizes
        ):
            guesses = [guess_signature(definition, example) for example in examples]
            if self._make:
                dtype = (self._dtypes or FLOATS)[0]
                guesses = [Guess(signature_from_make(definition, self._sizes, dtype))]
            elif not guesses:
                guesses = [Guess(named_signature(self.name, self._tensors, self._arguments))]
            return refined_signatures(definition, guesses, self._sizes, self._dtypes)

    @functools.cached_property
    def inputs(self) -> OpInputs:  # type: ignore[override]
        if self._has_last_dim_shapes:
            dtypes = self._dtypes or FLOATS
            return LastDimInputs(
                self.name, self._tensors, self._arguments, dtypes, self._distributions
            )
        inputs_class = MadeInputs if self._make else UserInputs
        return inputs_class(self._definition(self.reference), self.inferred())

    # Its oracle.

    def _draws(self, prepared: PreparedCase) -> bool:
        """Return whether the reference draws random numbers, given the arguments of this case."""
        case = prepared.case.replace(scenario="", layouts=())
        if (key := (case.example, case.args)) not in self._is_random:
            trial = prepared.forward if isinstance(prepared, PreparedGradientCase) else prepared
            if self.inputs.work(case) > _MAX_TRIAL_WORK:
                small = prepared.with_case(self.inputs.miniature(case))
                trial = trial if small.contract.raises else small
            with torch.random.fork_rng(devices=[]):
                draws = draws_numbers(trial.reference, trial.values)
            if not trial.case.numel:  # an empty call tells nothing about the others
                return draws
            self._is_random[key] = draws
        return self._is_random[key]

    def oracle(self, prepared: PreparedCase, tolerance: Tolerance) -> Oracle:
        """Return the oracle that judges the results of one call.

        If the reference draws random numbers, it compares the distributions of the two results.
        Otherwise it bounds each element's error by shadows, widened by `scale=` if the op has that.
        """
        if self._draws(prepared):
            return distribution_oracle(prepared, tolerance)
        return bound_oracle(prepared, tolerance, self._scale)

    def shown_dtypes(self, case: Case) -> Sequence[str]:
        """Return the dtypes that the user has named, in the example's tensors or in `dtypes=`."""
        leaves = self._examples[case.example].leaves if self._examples else []
        # `stored_at` is a tensor's index among the example's leaves. A tensor with no `dtype` of
        # its own takes the case's.
        of_example = (
            str(leaves[tensor.stored_at].dtype).removeprefix("torch.")
            for tensor in self.inputs.signature(case).tensors
            if leaves and tensor.stored_at is not None and not tensor.dtype
        )
        return [*of_example, *(self._dtypes or ())]

    def may_change_result_types(self, prepared: PreparedCase) -> bool:
        """Return whether another seed changes the shapes of the results, or of `make=`'s output.

        A change in a number that `make=` returns counts too.
        """
        reseeded = prepared.reseeded
        if self._make and list(map(str, prepared.call.leaves)) != list(
            map(str, reseeded.call.leaves)
        ):
            return True
        return super().may_change_result_types(prepared)

    def oracle_bytes(self, case: Case) -> int:
        return parts.BYTES_PER_ELEMENT * min(self.inputs.work(case), parts.MAX_ELEMENTS_ON_A_GPU)

    def arithmetic(self, prepared: PreparedCase) -> Arithmetic | None:
        """Return the reference's flops, or None if they cannot be counted on meta tensors."""
        count = count_on_meta(lambda: prepared.reference(prepared.tensors(META)))
        dtype = prepared.call.tensors[0].dtype
        return Arithmetic(count.flops, count.product_flops, dtype) if count else None

    # Its gradients.

    def has_gradient(self, case: Case) -> bool:
        """Return whether the reference has a gradient, on a small copy of the case if it can."""
        prepared_cases = [
            PreparedGradientCase(self, tried.replace(scenario=GRADIENT), adapter_for("cpu"))
            for tried in (self.inputs.miniature(case).replace(layouts=()), case)
        ]

        def first_accepted(_: object) -> int | None:
            """Return the index of the first of those cases that the reference takes."""
            accepted = (
                i for i, tried in enumerate(prepared_cases) if not tried.forward.contract.raises
            )
            return next(accepted, None)

        # Autograd cannot run after a fork, so only the forward pass is tried in a child first.
        with self._origin.naming_the_spec(), scratch_home():
            # The 1 is the limit on crashes of the reference.
            if (index := isolated(first_accepted, self.reference, 1, self._limits)) is None:
                return False
            try:
                with time_limit(self._limits.call_s), contextlib.redirect_stdout(io.StringIO()):
                    return bool(prepared_cases[index].differentiated_inputs)
            except (NoProgressError, SystemExit) as error:
                raise HarnessError(f"its reference's backward pass ends: {error!r}") from error

    @functools.cached_property
    def _differentiable_signatures(self) -> set[int]:
        """Return the numbers of the signatures in which the reference has a gradient."""
        by_signature: dict[int, list[Case]] = {}
        for case in filter(self.inputs.is_valid, gradient_cases(self.inputs)):
            by_signature.setdefault(case.example, []).append(case)
        return {n for n, cases in by_signature.items() if any(map(self.has_gradient, cases[:2]))}

    def gradient_cases(self) -> Mapping[Case, bool]:
        cases, wanted = gradient_cases(self.inputs), self._differentiable_signatures
        return {case: is_quick for case, is_quick in cases.items() if case.example in wanted}

    def timed_cases(self, seed: int, small: bool) -> Sequence[Case]:
        """Return the cases to time, with their backward passes if the reference has a gradient."""
        cases = super().timed_cases(seed, small)
        if 0 not in self._differentiable_signatures:
            return cases
        return [*cases, *(case.replace(scenario=GRADIENT) for case in cases)]


def _as_list(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | torch.dtype) else list(given)


def _values_to_try(name: str, given: Any) -> list[Any]:
    if not isinstance(given, list | tuple | range) or not len(given):
        raise HarnessError(f"arguments: {name} takes a list of values to try, as in [{given!r}]")
    return list(given)
