"""What a tape shows of each kind of fault. Each rule gives lines with reasons, likeliest first."""

import ast
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from ..triton_internals.interpreting.tape import Launched, Line, Operation, Tape, source_of
from .accesses import Access, accesses_on, addresses_of
from .slices import operand_lanes, slice_of

Clues = Iterator[tuple[Line, str]]
_PRECISION = {"bf16": 2.0**-8, "fp16": 2.0**-11, "fp32": 2.0**-24, "fp64": 2.0**-53}
_MOVES = (
    "splat",
    "broadcast",
    "expand_dims",
    "reshape",
    "trans",
    "select",
    "fp_ext",
    "masked_store",
)
_WORDS = {
    "fadd": "sum",
    "fsub": "difference",
    "fmul": "product",
    "fdiv": "quotient",
    "fp_trunc": "cast",
}
_CANCELS = 2.0**-6
_MOST_LOADED = 2**22


def launch_line(launch: Launched) -> Line:
    """Past a library's own wrappers of `triton.jit`, which have a method `run`."""
    own = (each for each in launch.callers if each.function not in ("run", "<lambda>", "__call__"))
    return next(own, launch.callers[0])._replace(function=launch.kernel)


def _word(operation: Operation) -> str:
    return _WORDS.get(operation.name) or operation.name.replace("reduce _", "").removesuffix(
        "_combine"
    )


class Evidence:
    def __init__(self, tape: Tape, wrong: np.ndarray) -> None:
        """`wrong` has the addresses of the result's wrong elements, the worst first."""
        self._tape, self._wrong, self._accesses = tape, wrong, accesses_on(tape)
        self._stores = [each for each in self._accesses.values() if not each.is_load]
        self._loads = [each for each in self._accesses.values() if each.is_load]
        # If the host has worked on what the kernels stored, any of that may be to blame.
        self.lanes = slice_of(tape, self._accesses, wrong[:1]) or slice_of(
            tape, self._accesses, None
        )

    def _used(self, load: Access) -> np.ndarray:
        return self.lanes.get(load.operation, np.zeros_like(load.active))

    @functools.cached_property
    def _loops(self) -> list[tuple[str, ast.For | ast.While]]:
        trees = ((f.__code__.co_filename, source_of(f)) for f in self._tape.functions)
        return [
            (file, n)
            for file, tree in trees
            for n in ast.walk(tree)
            if isinstance(n, ast.For | ast.While)
        ]

    def _loop_round(self, at: Line) -> list[Line]:
        own = (
            n
            for file, n in self._loops
            if file == at.file and n.lineno < at.line <= (n.end_lineno or 0)
        )
        return [at._replace(line=loop.lineno) for loop in own][::-1]

    def ignored_strides(self) -> Clues:
        for launch in self._tape.launches:
            numbers = [
                n
                for x in launch.named.values()
                for n in (x if isinstance(x, tuple) else [x])
                if type(n) is int
            ]
            for name, x in launch.named.items():
                if torch.is_tensor(x) and not x.is_contiguous():
                    dense = torch.empty(x.shape, device="meta").stride()
                    odd = {
                        own
                        for own, usual, n in zip(x.stride(), dense, x.shape, strict=True)
                        if own != usual and n > 1
                    }
                    if not odd - {1} <= set(numbers) or len(numbers) <= x.dim():
                        yield (
                            launch_line(launch),
                            f"{name} has the strides {x.stride()}, which the launch does not pass on; `.contiguous()` may be missing",
                        )

    def _strays(self, accesses: Sequence[Access], reaching: bool) -> Clues:
        for access in accesses:
            if (lanes := access.outside & self._used(access) if reaching else access.outside).any():
                tensor = access.argument[1]
                yield (
                    access.at,
                    f"{access.told(lanes)}, which is none of its {tensor.numel():,} elements",
                )
                yield from (
                    (line, "this mask lets that lane through")
                    for line in access.mask_lines(lanes, True)[::-1]
                )
                offset = access.pointers.maker and access.pointers.maker.inputs[-1]
                while (maker := getattr(offset, "maker", None)) and maker.name in _MOVES:
                    offset = maker.inputs[maker.name == "splat"]
                yield from [(maker.at, "the offset comes from here")] if maker else ()
                return

    def stray_writes(self) -> Clues:
        return self._strays(self._stores, False)

    def stray_reads(self) -> Clues:
        return self._strays(self._loads, True)

    def masked_loads(self) -> Clues:
        for load in (each for each in self._loads if not each.has_other):
            if (lanes := self._used(load) & ~load.active).any():
                yield (
                    load.at,
                    f"{load.told(lanes)} under a false mask with no `other`, and that lane reaches the result",
                )

    def stores_into(self, tensors: Sequence[torch.Tensor]) -> Clues:
        for store, tensor in ((store, tensor) for store in self._stores for tensor in tensors):
            if (lanes := store.active & np.isin(store.addresses, addresses_of(tensor))).any():
                yield store.at, f"{store.told(lanes)}, which is an input"

    def races(self) -> Clues:
        written: dict[tuple[Launched, int], Access] = {}
        for access in self._accesses.values():
            launch, program = access.operation.launch, access.operation.program
            for address in access.addresses[access.active].tolist():
                if (store := written.get((launch, address))) and store.operation.program != program:
                    yield (
                        access.at,
                        f"{access.told(access.addresses == address)}, with nothing to order it after another program's write",
                    )
                    yield store.at, store.told(store.addresses == address)
                    return
                if access.operation.name == "masked_store":
                    written[launch, address] = access

    def unwritten(self) -> Clues:
        reached = [store.addresses[store.active] for store in self._stores]
        if not (
            missed := np.setdiff1d(self._wrong, np.concatenate([np.zeros(0, np.int64), *reached]))
        ).size:
            return
        for store in self._stores:
            if (lanes := store.addresses == missed[0]).any():
                told = store.told(lanes).replace("writes", "would write")
                yield from (
                    (line, f"this mask is false where {told}")
                    for line in store.mask_lines(lanes, False)
                )
                yield store.at, f"{told}, but for its mask"
                break
        else:
            if self._stores:
                store = min(self._stores, key=lambda each: np.abs(each.addresses - missed[0]).min())
                nearest = np.abs(store.addresses - missed[0])
                yield store.at, f"this store comes nearest: {store.told(nearest == nearest.min())}"
                yield from (
                    (line, "this loop may stop short") for line in self._loop_round(store.at)
                )
        launch = store.operation.launch if self._stores else self._tape.launches[-1]
        yield launch_line(launch), f"the grid {launch.grid}, or a tile's size, may stop short"

    def left_out(self) -> Clues:
        """Elements of an argument that no program loads."""
        by_argument: dict[tuple[Launched, str], list[Access]] = {}
        for load in (each for each in self._loads if torch.is_tensor(each.argument[1])):
            by_argument.setdefault((load.operation.launch, load.argument[0]), []).append(load)
        for (_, name), loads in by_argument.items():
            tensor = loads[0].argument[1]
            for line in dict.fromkeys(load.at for load in loads if tensor.numel() <= _MOST_LOADED):
                own = [load for load in loads if load.at == line]
                missed = np.setdiff1d(
                    addresses_of(tensor), np.concatenate([x.addresses[x.active] for x in own])
                )
                if not missed.size or 2 * missed.size > tensor.numel() + 1:  # it picks a few
                    continue
                said = f"{missed.size:,} of {name}, from {name}[{(missed[0] - tensor.data_ptr()) // tensor.itemsize}] on"
                if masked := next(
                    (load for load in own if (load.addresses == missed[0]).any()), None
                ):
                    yield from (
                        (at, f"this mask leaves out {said}")
                        for at in masked.mask_lines(masked.addresses == missed[0], False)
                    )
                else:
                    yield from (
                        (at, f"this loop may be why no load reaches {said}")
                        for at in self._loop_round(line)
                    )
                yield line, f"this load leaves out {said}"

    def non_finite(self) -> Clues:
        """The first operation on the way that makes NaN; or, if none does, an infinity; or that drops NaN."""
        for test, word in ((np.isnan, "NaN"), (np.isinf, "an infinity")):
            for operation, lanes in reversed(self.lanes.items()):
                if operation.name in _MOVES or operation in self._accesses or not operation.outputs:
                    continue
                result, operands = (
                    operation.outputs[0].numbers,
                    list(operand_lanes(operation, lanes)),
                )
                if (made := lanes & test(result)).any():
                    first = np.zeros_like(made)
                    first.flat[made.argmax()] = True
                    given = [
                        value.numbers[own]
                        for value, own in operand_lanes(operation, first)
                        if own.any()
                    ]
                    if not any(test(each).any() for each in given):
                        shown = " and ".join(f"{each[np.abs(each).argmax()]:.6g}" for each in given)
                        yield operation.at, f"the {_word(operation)} of {shown} first makes {word}"
                        break
                elif (
                    test is np.isnan
                    and "fp" in operation.outputs[0].dtype
                    and any(test(x.numbers[own]).any() for x, own in operands)
                ):
                    yield operation.at, f"the {_word(operation)} drops a NaN"
                    break

    def lost_precision(self, dtype: torch.dtype) -> Clues:
        """The steps that round to the result's precision or less before its store, or that cancel."""
        unit, errors = torch.finfo(dtype).eps / 2 if dtype.is_floating_point else 2.0**-11, {}
        stored = {store.value.maker for store in self._stores if store.value}
        for operation, lanes in self.lanes.items():
            if operation.name in _MOVES or operation in self._accesses or not operation.outputs:
                continue
            result = operation.outputs[0]
            own, given = _PRECISION.get(result.dtype, 0), operation.inputs[0]
            if operation in stored and operation.name == "fp_trunc" and own <= unit:
                continue
            if own > unit or (own == unit > 2.0**-20):
                exact = operation.name == "fp_trunc" and np.array_equal(
                    given.numbers[lanes], result.numbers[lanes]
                )
                why = f"the {_word(operation)} rounds to {result.dtype}"
                errors[operation.at, why] = errors.get((operation.at, why), 0) + own * (not exact)
            elif own and operation.name in ("fadd", "fsub"):
                with np.errstate(all="ignore"):
                    left = np.abs(result.numbers / given.numbers)[lanes]
                if (cancelled := left[(left > 0) & (left < _CANCELS)]).size:
                    errors[operation.at, "this step cancels most of its operands' digits"] = (
                        own / cancelled.min()
                    )
            elif (
                operation.name == "dot"
                and "TF32" in str(operation.inputs[3])
                and given.dtype == "fp32"
            ):
                errors[operation.at, "this product cuts float32 to tf32"] = 2.0**-11
        return (
            key for key in sorted(errors, key=lambda key: -errors[key]) if errors[key] > unit / 2
        )

    def last_store(self) -> Clues:
        store = next((self._accesses[each] for each in self.lanes if each in self._accesses), None)
        if store and not store.is_load:
            yield (
                store.at,
                f"only a guess: this is the last store, where {store.told(self.lanes[store.operation])}",
            )
        elif self._tape.launches:
            yield launch_line(self._tape.launches[-1]), "only a guess: this is the last launch"
