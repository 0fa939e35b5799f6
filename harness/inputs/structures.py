"""Structured tensors for an op's `make=` function. Users reach them as `harness.inputs.NAME`.

Each function returns valid random values. While the harness builds a case, it asks one of them at a
time for an edge case, such as an empty sequence. A bug report names it as `offsets:empty`.

Example:
    def inputs(B, T, H, D, dtype):
        q, k, v = torch.randn(3, T, H, D, dtype=dtype)
        return q, k, v, harness.inputs.offsets(B, total=T)
"""

import contextlib
import contextvars
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from . import partitions
from .distributions import GATE_EDGES, LOG_DECAY_EDGES, make_values
from .integers import HIGHEST_FIRST
from .parameters import Domain

Shape = int | Sequence[int]


@dataclass
class StructureCall:
    """One call of a function of this module, in one call of `make=`.

    Attributes:
        name: The function's name, with a number from its second call on.
        edges: The edge cases that it can give.
        lengths: For offsets, counts and lengths: which of those it is, its values and its total.
    """

    name: str
    edges: Sequence[str]
    lengths: tuple[Domain, list[int], int] | None = None


@dataclass
class _MakeState:
    """The state of one call of `make=`: the edge case that is asked for, and the calls so far."""

    values: str  # the case's `values`, such as "offsets:empty"
    calls: list[StructureCall] = field(default_factory=list)


_MAKE_STATE: contextvars.ContextVar[_MakeState | None] = contextvars.ContextVar(
    "build", default=None
)


@contextlib.contextmanager
def building(values: str) -> Iterator[list[StructureCall]]:
    """Make this module's functions give the edge case that `values` names, and log their calls."""
    token = _MAKE_STATE.set(state := _MakeState(values))
    try:
        yield state.calls
    finally:
        _MAKE_STATE.reset(token)


def _record_call(function: str, edges: Sequence[str]) -> tuple[StructureCall, str, int]:
    """Record a call. Return its record, the edge case that it is asked for (or ""), and a seed."""
    state = _MAKE_STATE.get() or _MakeState("")
    earlier = sum(call.name.rstrip("0123456789") == function for call in state.calls)
    call = StructureCall(f"{function}{earlier + 1}" if earlier else function, edges)
    state.calls.append(call)
    target, _, edge = state.values.rpartition(":")
    # `HIGHEST_FIRST` is the distribution "descending", which is given to all calls that have it.
    is_asked = target == call.name or (state.values == HIGHEST_FIRST and edge in edges)
    return call, edge if is_asked else "", int(torch.randint(2**30, (), device="cpu"))


def _shape(shape: Shape) -> tuple[int, ...]:
    return (shape,) if isinstance(shape, int) else tuple(shape)


def _split_total(
    function: str, count: int, total: int, empty: bool
) -> tuple[StructureCall, list[int]]:
    """Record a call of `function`. Return its record, and `count` lengths that sum to `total`."""
    edges = [edge for edge in partitions.SPLIT_EDGES if empty or edge != "empty"]
    call, edge, seed = _record_call(function, edges)
    return call, partitions.split(count, total, edge, seed, minimum=int(not empty))


def offsets(
    count: int, total: int, *, empty: bool = True, dtype: torch.dtype = torch.int32
) -> torch.Tensor:
    """Return `count + 1` offsets that rise from 0 to `total`, as `cu_seqlens` does.

    Parameters:
        empty: Whether a sequence may have no elements.
    """
    call, parts = _split_total("offsets", count, total, empty)
    call.lengths = (Domain.OFFSETS, [0, *itertools.accumulate(parts)], total)
    return torch.tensor(call.lengths[1], dtype=dtype)


def counts(
    count: int, total: int, *, empty: bool = True, dtype: torch.dtype = torch.int32
) -> torch.Tensor:
    """Return `count` numbers that add up to `total`, such as the tokens of each expert.

    Parameters:
        empty: Whether one of them may be 0.
    """
    call, parts = _split_total("counts", count, total, empty)
    call.lengths = (Domain.COUNTS, parts, total)
    return torch.tensor(parts, dtype=dtype)


def lengths(
    count: int, capacity: int, *, empty: bool = False, dtype: torch.dtype = torch.int32
) -> torch.Tensor:
    """Return `count` lengths of at most `capacity`.

    Parameters:
        empty: Whether a length may be 0.
    """
    call, edge, seed = _record_call(
        "lengths", [e for e in partitions.LENGTH_EDGES if empty or e != "empty"]
    )
    values = partitions.lengths_up_to(count, capacity, edge, seed, minimum=int(not empty))
    call.lengths = (Domain.LENGTHS, values, capacity)
    return torch.tensor(values, dtype=dtype)


def _distinct_indices(
    function: str, count: int, capacity: int, padding: bool = False
) -> torch.Tensor:
    """Record a call of `function`, and return `count` distinct indices below `capacity`."""
    if count > capacity:
        raise ValueError(f"{count} distinct values do not fit a capacity of {capacity}")
    _, edge, _ = _record_call(
        function, ["ascending", "descending", *(["ignored"] if padding else [])]
    )
    if edge == "ascending":
        return torch.arange(count)
    if edge == "descending":
        return capacity - 1 - torch.arange(count)
    values = torch.randperm(capacity)[:count]
    return values.masked_fill(torch.arange(count) % 2 == 1, -1) if edge == "ignored" else values


def slots(
    count: int, capacity: int, *, padding: bool = False, dtype: torch.dtype = torch.int64
) -> torch.Tensor:
    """Return `count` distinct indices below `capacity`, such as the cache slots of new tokens.

    Parameters:
        padding: Whether -1 may stand for a token that has no slot.
    """
    return _distinct_indices("slots", count, capacity, padding).to(dtype)


def permutation(count: int, *, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    """Return the numbers from 0 to `count - 1` in some order."""
    return _distinct_indices("permutation", count, count).to(dtype)


def block_table(
    count: int, width: int, pages: int | None = None, *, dtype: torch.dtype = torch.int32
) -> torch.Tensor:
    """Return a `[count, width]` table of distinct pages, out of `pages` or else `count * width`."""
    pages = count * width if pages is None else pages
    return _distinct_indices("block_table", count * width, pages).view(count, width).to(dtype)


def routing(
    tokens: int, experts: int, k: int, *, dtype: torch.dtype = torch.float32
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the `[tokens, k]` weights and int64 expert ids of a top-k router.

    A token's experts are distinct, and its weights add up to 1.
    """
    if not 0 < k <= experts:
        raise ValueError(f"a token cannot choose {k} out of {experts} experts")
    _, edge, seed = _record_call("routing", ["empty", "one_takes_all", "balanced"])
    scores, expert = torch.randn(tokens, experts), torch.arange(experts)
    if edge == "empty":  # every second expert gets no token, as long as k experts are left
        scores -= 100 * (expert % 2 == 0)
    elif edge == "one_takes_all":
        scores += 100 * ((expert + seed) % experts < k)
    elif edge == "balanced":
        scores += 100 * ((expert - k * torch.arange(tokens)[:, None]) % experts < k)
    return torch.randn(tokens, k).softmax(-1).to(dtype), scores.topk(k).indices


def packed(shape: Shape, *, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    """Return integers in which every bit varies, such as eight int4 weights in each int32."""
    _, edge, seed = _record_call("packed", ["dtype_ends"])
    return _from_distribution(edge or "dtype_range", shape, dtype, seed)


def quantised(
    shape: Sequence[int],
    *,
    bits: int = 8,
    group: int | None = None,
    dtype: torch.dtype = torch.float32,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return signed `[K, N]` weights of `bits` bits, as int8, and their positive scales.

    Parameters:
        group: The number of rows that share a scale. The scales are then `[K / group, N]`, and
            with None they are `[N]`.
    """
    rows, columns = shape
    if not 1 < bits <= 8 or (group is not None and (group < 1 or rows % group)):
        raise ValueError(f"{rows} rows cannot be quantised to {bits} bits in groups of {group}")
    _, edge, _ = _record_call("quantised", ["dtype_ends", "wide"])
    limit = 2 ** (bits - 1)
    weights = torch.randint(-limit, limit, (rows, columns), dtype=torch.int8)
    if edge == "dtype_ends":
        weights = torch.where(weights < 0, -limit, limit - 1).to(torch.int8)
    exponents = torch.rand((columns,) if group is None else (rows // group, columns)) * 2 - 1
    return weights, (2 ** (exponents * (6 if edge == "wide" else 1)) / limit).to(dtype)


def gates(shape: Shape, *, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Return values between 0 and 1, such as the forget gates of a recurrence."""
    _, edge, seed = _record_call("gates", GATE_EDGES)
    return _from_distribution(edge or "unit", shape, dtype, seed)


def log_decays(shape: Shape, *, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Return the logarithms of gates, which are at most 0."""
    _, edge, seed = _record_call("log_decays", LOG_DECAY_EDGES)
    return _from_distribution(edge or "log_decay", shape, dtype, seed)


def _from_distribution(
    distribution: str, shape: Shape, dtype: torch.dtype, seed: int
) -> torch.Tensor:
    """Return a tensor on the default device, filled from the named input distribution."""
    sizes, device = _shape(shape), torch.empty(0).device
    if device.type == "meta" or not math.prod(sizes):
        return torch.empty(sizes, dtype=dtype)
    return make_values(distribution, sizes, range(len(sizes))[-1:], dtype, seed, device)
