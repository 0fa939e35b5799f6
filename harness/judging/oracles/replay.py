"""Replays a traced reference in float64: once exactly, and then with rounding errors as noise.

A noisy replay is called a shadow. The exact replay comes first, since it also works out how large
the error of each step (one aten call) may be. With no `noise`, a replay is the exact one.

`StepKind` says how a step rounds. An operand is "inexact" if an earlier step may have rounded it.
`finite(x)` is `x` with zeros in place of NaN and infinities. `noise.round(x, dtype, n)` adds to
`x`, in place, random errors whose RMS is `n` ulps of `dtype`.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ...model.faults import HALF_ACCUMULATOR, Obstacle, not_checked
from . import formulas, steps, sums, ties, unspecified
from .noise import Noise, Rounding, finite
from .steps import StepKind, TraceAnalysis, is_float
from .trace import Step, Trace, all_outputs, written_arguments

# A few shadows reach about twice the RMS error, while the bound allows six times. Where an error
# either flips a result or does nothing, the operand's error is multiplied by this factor to match.
_AMPLIFICATION = 3.0
_EXACT_INTEGERS = 2**24  # float32 holds every integer below this
_INTERPOLATION = re.compile("upsample_(?!nearest)|grid_sampler")
_OP_ERRORS = (RuntimeError, IndexError, ValueError, TypeError)  # what aten raises to refuse a call


@dataclass
class Replay:
    """The outcome of one replay."""

    results: dict[str, torch.Tensor] = field(default_factory=dict)
    # For each selection, such as argmax or topk, the values from which it chose.
    candidates: dict[Step, torch.Tensor] = field(default_factory=dict)


def _double_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_floating_point:
        return torch.float64
    return torch.complex128 if dtype.is_complex else dtype


def _outputs_in_float64(step: Step, args: Any, kwargs: Any, result: Any) -> list[Any]:
    """Return a value for each of `step.outputs`, with floating-point tensors in float64."""
    if len(step.outputs) == 1 and torch.is_tensor(result) and result.dtype == torch.float64:
        return [result]
    return _in_float64(all_outputs(step.op, args, kwargs, result))


def _in_float64(leaves: list[Any]) -> list[Any]:
    return [x.to(_double_dtype(x.dtype)) if torch.is_tensor(x) else x for x in leaves]


class Replayer:
    """Replays one trace. `precision` lists the lower precisions that the kernel may use.

    Example:
        replayer = Replayer(record(reference, values))
        exact, shadow = replayer.run(), replayer.run(Noise(seed=1))
    """

    def __init__(self, trace: Trace, precision: Sequence[str] = ()) -> None:
        self.trace, self.analysis, self._precision = trace, TraceAnalysis(trace), precision
        # True while all values are small integers, which any order of operations gets exactly.
        self.exact_integers = self.analysis.is_integer_arithmetic
        in_half = (sums.adds_in_half(s, self.analysis) for s in self.analysis.sums)
        if HALF_ACCUMULATOR in precision or any(in_half):
            self.exact_integers = False
        # These selections may break a tie either way. They keep the indices that they gave when
        # they were recorded, since later shapes may depend on those.
        self.selections_with_any_tie_order = ties.selections_with_any_tie_order(self.analysis)
        self._float64_arguments = {step: self._arguments_in_float64(step) for step in trace.steps}
        # The exact replay fills these in for the shadows.
        self._errors: dict[Step, list[torch.Tensor | None]] = {}  # the RMS error of each result
        self._exact_operands: dict[tuple[Step, int], torch.Tensor] = {}  # by step and tensor id
        self._exact_clips: dict[Step, tuple[torch.Tensor, torch.Tensor]] = {}  # operand and result
        # The typical size of the terms of each element in the latest matrix product.
        self._product_terms: torch.Tensor | None = None

    def run(
        self,
        noise: Noise | None = None,
        draws: torch.Tensor | None = None,
        roundings: Mapping[int, Rounding] | None = None,
    ) -> Replay:
        """Replay the trace, exactly if there is no `noise`.

        A random step gives `draws`, if set. `roundings` has, by tensor id, a further rounding that
        an input or a step's result gets.
        """
        with torch._C._AutoDispatchBelowADInplaceOrView():  # autograd would slow each small op
            return self._run(noise, draws, roundings or {})

    def _run(
        self, noise: Noise | None, draws: torch.Tensor | None, roundings: Mapping[int, Rounding]
    ) -> Replay:
        """Do the work of `run`. A `topk` or `sort` whose ties matter keeps its traced indices."""
        trace, replay = self.trace, Replay()
        tensors = {
            tensor_id: x.to(_double_dtype(x.dtype), copy=True).contiguous()
            for tensor_id, x in trace.initial.items()
        }
        for index in roundings.keys() & tensors.keys():
            roundings[index].add_to(tensors[index], noise)
        for step in trace.steps:
            args, kwargs = self._arguments(step, tensors, noise)
            if step.name in steps.SELECTIONS and step in self.analysis.selections.values():
                replay.candidates[step] = args[0].clone()
            if step.picked is not None and step in self.selections_with_any_tie_order:
                results = [
                    args[0].gather(step.argument("dim", -1), step.picked),
                    step.picked.clone(),
                ]
            else:
                if not noise:
                    unspecified.refuse_ambiguous(step, args, self.analysis)
                results = self._run_step(step, args, kwargs, noise, draws)
            for tensor_id, result in zip(step.outputs, results, strict=True):
                if tensor_id is not None and tensor_id not in step.last_uses:
                    tensors[tensor_id] = self._in_recorded_layout(step, tensor_id, result)
                    if tensor_id in roundings:
                        roundings[tensor_id].add_to(tensors[tensor_id], noise)
            for tensor_id in step.last_uses:
                tensors.pop(tensor_id, None)
        replay.results = {name: tensors[tensor_id] for name, tensor_id in trace.results.items()}
        return replay

    def _accumulator(self, dtype: torch.dtype) -> torch.dtype:
        """Return the dtype that a kernel computes in: float32, unless its inputs are float64."""
        double = self.analysis.is_double and dtype in (torch.float64, torch.complex128)
        return torch.float64 if double else torch.float32

    def _rounding_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Return the dtype to which a kernel may round what the reference had in `dtype`."""
        return dtype if dtype.itemsize == 2 else self._accumulator(dtype)

    def _arguments_in_float64(self, step: Step) -> tuple[Any, dict[str, Any]]:
        """Return the step's arguments for a run in float64. Tensors are still given as ids."""
        dtype = self.trace.first_output(step).dtype if step.outputs else torch.float32
        # A number that ends up in the result, as a fill value or a limit does, gets its dtype.
        stores_numbers = self.analysis.kinds[step] is StepKind.MOVE and dtype.is_floating_point
        stores_numbers &= step.name not in ("mul", "div")

        def convert(leaf: Any) -> Any:
            if isinstance(leaf, torch.dtype):
                return _double_dtype(leaf)
            if isinstance(leaf, float) and stores_numbers:
                return torch.tensor(leaf, dtype=torch.float64).to(dtype).item()
            return None if isinstance(leaf, torch.Generator) else leaf

        args, kwargs = step.map_arguments(convert)
        if step.name == "_softmax":
            args = (*args[:2], False)  # `half_to_float` does not apply to float64
        return args, kwargs

    def _arguments(
        self, step: Step, tensors: dict[int, torch.Tensor], noise: Noise | None
    ) -> tuple[Any, dict[str, Any]]:
        """Return the step's arguments, with the `tensors` of this replay."""
        args, kwargs = self._float64_arguments[step]
        if self.analysis.kinds[step] in (StepKind.MOVE, StepKind.CAST):
            return step.with_tensors(args, kwargs, tensors.__getitem__)
        return step.with_tensors(
            args,
            kwargs,
            lambda tensor_id: self._operand(step, tensor_id, tensors[tensor_id], noise),
        )

    def _operand(
        self, step: Step, tensor_id: int, x: torch.Tensor, noise: Noise | None
    ) -> torch.Tensor:
        """Return the operand `x` with the errors that a kernel may put into it before this step.

        Before a step with a threshold, such as `floor`, the error that `x` already has is
        amplified. Before a matrix product in a half-precision call, an inexact `x` is rounded to
        half. Before a function that may magnify errors, such as `exp`, `x` is rounded once more.
        """
        analysis, dtype = self.analysis, self.trace.tensors[tensor_id].dtype
        kind, inexact = analysis.kinds[step], tensor_id in analysis.inexact_operands[step]
        is_written = tensor_id in step.written
        if not x.is_floating_point() or not x.numel() or (is_written and step.name == "copy"):
            return x
        # DISCRETE is a step such as a comparison, and JUMP is one such as `remainder`.
        if kind in (StepKind.DISCRETE, StepKind.JUMP) and inexact:
            if not noise:
                self._exact_operands[step, tensor_id] = x.clone()
                return x
            extra_error = finite(x - self._exact_operands[step, tensor_id]) * (_AMPLIFICATION - 1)
            return x.add_(extra_error) if is_written else x + extra_error
        if not noise:
            return x
        sensitive = kind is StepKind.POINTWISE and step.name not in steps.WELL_CONDITIONED
        is_exponent = step.name == "pow" and tensor_id != step.operands[0]
        if step.name in steps.PRODUCTS and inexact and analysis.half_dtype and dtype.itemsize > 2:
            # Flash attention, for example, rounds its probabilities before the second product.
            if not self.exact_integers:
                x = x.clone()
                noise.round(x, analysis.half_dtype, 0.5)
        elif (kind is StepKind.OTHER or sensitive) and not is_exponent:
            # `exp`, for example, first multiplies its operand by log2(e), and rounds that.
            x = x if is_written else x.clone()
            noise.round(x, self._accumulator(dtype), 1.0)
        return x

    def _run_step(
        self, step: Step, args: Any, kwargs: Any, noise: Noise | None, draws: torch.Tensor | None
    ) -> list[Any]:
        """Return the step's results, with their errors if there is `noise`.

        With no `noise`, the RMS error of each result is stored for the shadows. With `noise`, the
        elements that PyTorch leaves unspecified get extreme values, and each float gets the stored
        error and one rounding. A random step gives `draws`, if they are set.
        """
        kind, infos = self.analysis.kinds[step], self.trace.tensors
        if kind is StepKind.MOVE and step.op.is_view:
            return self._call_op(step, args, kwargs, noise)
        dtypes = [
            None if tensor_id is None else infos[tensor_id].dtype for tensor_id in step.outputs
        ]
        # These two need the operands, which an in-place step is about to overwrite.
        errors: Sequence[torch.Tensor | None] = self._errors.get(step, ())
        if noise and step.name in steps.ADDITIONS and dtypes[0] and is_float(dtypes[0]):
            errors = [self._addition_error(args, dtypes[0])]
        needs_magnitudes = kind is StepKind.SUM and not noise
        magnitudes = sums.absolute_sums(step, args, kwargs) if needs_magnitudes else []

        clips_floats = step.name in steps.CLIPS and args[0].is_floating_point()
        if clips_floats and step.operands[0] in self.analysis.inexact_operands[step]:
            results = self._call_clip(step, args, kwargs, noise)
        else:
            results = self._call_op(step, args, kwargs, noise)
        # These are the ops, such as `empty`, that allocate a tensor and do not fill it.
        if step.name in steps.UNWRITTEN:
            unspecified.fill_unwritten(results[0], exact=not noise)
        if kind is StepKind.RANDOM and draws is not None:
            results[0].copy_(draws)
        if not noise:
            self._store_step_errors(step, args, kwargs, results, magnitudes)
        elif kind is StepKind.MOVE and step.name in steps.SCATTERS:
            unspecified.vary_overwritten(step, args, results[0], noise)
        elif step.name == "mode":
            unspecified.vary_tied_modes(step, args[0], results[0], noise)
        elif _INTERPOLATION.search(step.name):
            unspecified.vary_interpolated_infinities(args[0], results[0], noise)
        if kind in (StepKind.MOVE, StepKind.RANDOM):
            return results

        for index, (result, dtype) in enumerate(zip(results, dtypes, strict=True)):
            if dtype is None or result is None or not result.numel():
                continue
            if dtype.is_floating_point and not is_float(dtype):  # float8
                result.copy_(result.to(dtype))
            elif noise and is_float(dtype) and kind is StepKind.DISCRETE:
                if step.name in ("div", "floor_divide") and not step.in_place:
                    self._flip_quotient(step, args, result, dtype, noise)
            elif noise and is_float(dtype):
                error = errors[index] if index < len(errors) else None
                if error is not None and not self.exact_integers:
                    _add_error(step, args, result, error, noise)
                self._add_rounding(step, result, dtype, noise)
        return results

    def _call_op(self, step: Step, args: Any, kwargs: Any, noise: Noise | None) -> list[Any]:
        """Call the step's op in float64, or in its recorded dtypes if that is not possible."""
        if step.op is torch.ops.aten.view.dtype or step.name == "nextafter":  # they work on bits
            return self._call_in_recorded_dtypes(step, args, kwargs)
        scaled = "upsample_nearest" in step.name and any(type(x) is float for x in args)
        if scaled and not self.analysis.is_double and args[0].is_floating_point():
            args = (args[0].float(), *args[1:])  # the op computes its indices in this dtype
        try:
            result = step.op(*args, **kwargs)
            if noise and step.name in steps.CASTS:
                source = args[1] if step.name == "copy" else args[0]
                if isinstance(source, torch.Tensor) and source.is_floating_point():
                    unspecified.vary_undefined_casts(source, result, noise)
            return _outputs_in_float64(step, args, kwargs, result)
        except torch.OutOfMemoryError:
            raise
        except _OP_ERRORS as error:
            if step.in_place or step.op.is_view:
                raise _cannot_replay(step, error) from error
        return self._call_in_recorded_dtypes(step, args, kwargs)

    def _call_in_recorded_dtypes(self, step: Step, args: Any, kwargs: Any) -> list[Any]:
        """Run a step in the dtypes that it was recorded in, and return its results widened."""
        dtypes = (self.trace.tensors[tensor_id].dtype for tensor_id in step.operands)
        targets = written_arguments(step.op, args, kwargs)
        args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to(next(dtypes)), (args, kwargs))
        args = [
            recorded if isinstance(recorded, torch.dtype) else arg
            for recorded, arg in zip(step.args, args, strict=True)
        ]
        kwargs |= {name: x for name, x in step.kwargs.items() if isinstance(x, torch.dtype)}
        try:
            outputs = all_outputs(step.op, args, kwargs, step.op(*args, **kwargs))
        except _OP_ERRORS as error:
            raise _cannot_replay(step, error) from error
        # The op has written copies, so their values go back into the tensors of the replay.
        for target, copy in zip(targets, written_arguments(step.op, args, kwargs), strict=True):
            target.resize_(copy.shape).copy_(copy)
            outputs = [target if x is copy else x for x in outputs]
        return _in_float64(outputs)

    def _call_clip(self, step: Step, args: Any, kwargs: Any, noise: Noise | None) -> list[Any]:
        """Call an op such as relu, and allow for an operand's error that crosses the threshold.

        On the flat side a few shadows would all agree, though a rarer error would cross over. So
        the op is also called with the operand's error amplified.
        """
        operand = args[0].clone()
        (result,) = self._call_op(step, args, kwargs, noise)
        if not noise:
            self._exact_clips[step] = (operand, result.clone())
            return [result]
        exact_operand, exact_result = self._exact_clips[step]
        operand.add_(finite(operand - exact_operand), alpha=_AMPLIFICATION - 1)
        kwargs = tree_map_only(torch.Tensor, torch.clone, kwargs)  # `out` holds the result
        (amplified,) = self._call_op(step, (operand, *args[1:]), kwargs, noise)
        error = finite(amplified - exact_result) * (result == exact_result) / _AMPLIFICATION
        return [result.add_(error)]

    def _in_recorded_layout(self, step: Step, tensor_id: int, result: torch.Tensor) -> torch.Tensor:
        """Return `result` with the strides that it had in the reference, as later views need."""
        info = self.trace.tensors[tensor_id]
        if result.shape != info.shape:
            raise not_checked(
                f"the shape of the reference's {step.name} depends on its rounding",
                Obstacle.NO_SINGLE_ANSWER,
            )
        if result.stride() == info.strides or step.op.is_view or step.written or 0 in info.strides:
            return result
        return result.new_empty_strided(info.shape, info.strides).copy_(result)

    def _addition_error(self, args: Any, dtype: torch.dtype) -> torch.Tensor:
        """Return the RMS error of an addition, as one rounding of its larger term.

        The result's own size is not enough, since a kernel may add in another order.
        """
        device = args[0 if torch.is_tensor(args[0]) else 1].device
        a, b = (torch.as_tensor(x, device=device).abs().double() for x in args[:2])
        return finite(a.maximum(b)).mul_(torch.finfo(self._accumulator(dtype)).eps / 2)

    def _store_step_errors(
        self, step: Step, args: Any, kwargs: Any, results: list[Any], magnitudes: list[Any]
    ) -> None:
        """Store the RMS error of each of a step's results, for the shadows to add as noise.

        For a sum, `magnitudes` has the sums of its terms' absolute values. This also clears
        `exact_integers` once a value is too large for float32 to hold exactly.
        """
        kind = self.analysis.kinds[step]
        floats = [x for x in (*results, *magnitudes) if torch.is_tensor(x) and is_float(x.dtype)]
        if self.exact_integers and kind is not StepKind.MOVE:
            self.exact_integers = all(x.abs().max() < _EXACT_INTEGERS for x in floats if x.numel())
        dtypes = [x.dtype for x in self.trace.outputs(step) if is_float(x.dtype)]
        if not (floats and dtypes) or kind not in (
            StepKind.SUM,
            StepKind.OTHER,
            StepKind.POINTWISE,
        ):
            return
        accumulator = self._accumulator(dtypes[0])
        errors = [formulas.formula_error(step, args, floats[0], accumulator)]
        if errors[0] is None and kind is not StepKind.POINTWISE:
            errors = self._accumulation_errors(step, args, kwargs, results, magnitudes, accumulator)
        if _INTERPOLATION.search(step.name):
            extra = formulas.coordinate_error(args, results, accumulator)
            errors = [None if error is None else error + extra for error in errors]
        self._errors[step] = errors

    def _accumulation_errors(
        self,
        step: Step,
        args: Any,
        kwargs: Any,
        results: list[Any],
        magnitudes: list[Any],
        accumulator: torch.dtype,
    ) -> list[torch.Tensor | None]:
        """Return the RMS error of each result of a step that may add up many terms.

        Real sums and softmaxes have estimates of their own, and any other step gets a generic one.
        `magnitudes` is as in `_store_step_errors`, and a kernel adds in the dtype `accumulator`.
        """
        first, roundoff = results[0], torch.finfo(accumulator).eps / 2
        is_complex = any(torch.is_tensor(x) and x.is_complex() for x in results)
        if self.analysis.kinds[step] is StepKind.SUM and not is_complex:
            if step.name in ("mm", "bmm"):
                self._product_terms = finite(magnitudes[0]) / math.sqrt(max(args[0].shape[-1], 1))
            return sums.sum_errors(
                step, args, kwargs, results, magnitudes, self.analysis, self._precision, accumulator
            )
        if step.name in steps.SOFTMAXES and first.numel() and first.dim():
            return [formulas.softmax_error(args[0], first, step.argument("dim"), accumulator)]
        if step.name == "_softmax_backward_data" and first.numel() and first.dim():
            return [self._softmax_backward_error(step, args, roundoff)]
        largest = max((x.numel() for x in tree_leaves(args) if torch.is_tensor(x)), default=1)
        return [
            formulas.generic_error(x, largest, roundoff)
            if torch.is_tensor(x) and is_float(x.dtype)
            else None
            for x in results
        ]

    def _softmax_backward_error(self, step: Step, args: Any, roundoff: float) -> torch.Tensor:
        """Return the RMS error of each row's `sum(gradient * probabilities)`.

        Flash attention gets this sum from its rounded output, so the error of the matrix product
        before this step counts too.
        """
        gradient, p, dim = finite(args[0]), finite(args[1]), step.argument("dim")
        error = (gradient * p).abs_().sum(dim, True) * roundoff * (2 + math.sqrt(p.shape[dim]))
        if self._product_terms is not None and self._product_terms.numel() == p.numel():
            half = self.analysis.half_dtype
            rounding = torch.finfo(half).eps / 2 if half else 4 * roundoff
            terms = (self._product_terms.reshape(p.shape) * p).norm(dim=dim, keepdim=True)
            error += terms * rounding
        return error

    def _flip_quotient(
        self, step: Step, args: Any, result: torch.Tensor, dtype: torch.dtype, noise: Noise
    ) -> None:
        """Move an integer quotient by one where rounding it first could cross an integer."""
        a, b = (torch.as_tensor(x, dtype=torch.float64, device=result.device) for x in args[:2])
        quotient, narrow = (a / b).contiguous(), self._rounding_dtype(dtype)
        inexact = (a.fmod(b) != 0) | (quotient.to(narrow) != quotient)
        rounded = quotient.clone()
        noise.round(rounded, narrow, _AMPLIFICATION / 2, inexact)
        to_integer = torch.trunc if step.argument("rounding_mode") == "trunc" else torch.floor
        result.add_(finite(to_integer(rounded) - to_integer(quotient)) * (quotient.abs() > 0.5))

    def _add_rounding(
        self, step: Step, result: torch.Tensor, dtype: torch.dtype, noise: Noise
    ) -> None:
        """Add the error of the step's last rounding to `result`, in place.

        A cast, or arithmetic on small integers, changes only the values that its dtype cannot hold.
        Any other step is off by half an ulp in half precision, and otherwise by one ulp or more.
        """
        kind, narrow = self.analysis.kinds[step], self._rounding_dtype(dtype)
        if kind is StepKind.CAST and not steps.cast_rounds(step, self.trace):
            return
        if kind is StepKind.CAST or self.exact_integers:
            inexact = None if result.is_complex() else result.to(narrow) != result
            noise.round(result, narrow, 0.5, inexact)
        elif dtype.itemsize == 2:
            noise.round(result, dtype, 0.5)
        else:
            # A GPU's division, exp and log are a few ulps off.
            ulps = 1.0 if kind is StepKind.SUM or step.name in (*steps.ADDITIONS, "mul") else 2.0
            if narrow == torch.float64:
                ulps *= 1.5  # the exact replay then has errors of the same size
            noise.round(result, narrow, ulps)


def _add_error(
    step: Step, args: Any, result: torch.Tensor, error: torch.Tensor, noise: Noise
) -> None:
    """Add noise with the step's RMS `error` to `result`. A softmax's error is a relative one."""
    if step.name in steps.SOFTMAXES and result.dim():
        noise.add(result, finite(result) * error)
    elif step.name == "_softmax_backward_data" and result.dim():
        noise.add(result, finite(args[1]) * error, key=error.contiguous())  # one error for a row
    else:
        noise.add(result, error)


def _cannot_replay(step: Step, error: Exception) -> Exception:
    """Return the exception that ends a case as "not checked", because a step raised `error`."""
    cause = str(error).splitlines()[0][:120] if str(error) else type(error).__name__
    return not_checked(f"the reference's {step.name} cannot be run in float64: {cause}")
