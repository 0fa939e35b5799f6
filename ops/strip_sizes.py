"""Choosing the strips of `kernels.strips`, which explains slabs, lines, parts, strips and steps.

The sizes come from no table. Each way of cutting a slab gets an estimate of its time, as a multiple
of a copy's, and the quickest is taken. The estimate follows Little's law: a program holds its strip
from its loads until its stores, so the more bytes an SM holds, the less that latency costs.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .geometry import CACHED_BYTES, SECTOR_BYTES, VECTOR_BYTES, RowGeometry
from .integers import cdiv, next_power_of_2
from .targets import Target

_REGISTERS_PER_CORE = 2**16
_LEAST_BYTES = 2**23  # A smaller call takes less time on the GPU than on the host.
_LONG_BACKWARD = 12288  # elements in a row
# With fewer steps, merging the lanes costs more than the data does.
_FEWEST_STEPS, _FEWEST_NARROW_HALF_STEPS = 4, 6
_MOST_WORDS = 8  # that a thread collects from other programs; with more it spills registers
_MOST_WIDE_PARTS = 32  # With more, strips are far slower than tiles.
_LEAST_PART_BYTES = 128  # of one row; with less, the exchange costs more than it saves
_LEAST_FILL = 0.75  # of a tile or an unfolded strip that does not waste too much
_WARPS = (2, 4, 8, 16)
# The warps and the bytes across of the wide strips that are considered.
_WIDE_SHAPES = ((2, 256), (2, 512), (4, 64), (4, 128), (4, 256), (8, 64), (8, 128), (8, 256))

# The terms of the estimate, which were fitted to times on an H200.
_BASE_TIME = 0.74
# These three are divided by the bytes that an SM holds.
_LOAD_LATENCY, _EXCHANGE_LATENCY, _LATENCY_PER_WORD = 21e3, 9e3, 4e3
_IDLE_TIME = 0.22  # is divided by the programs on an SM, whose loads and arithmetic overlap
_BATCH_BYTES = 8e6  # A batch takes as long to start and to drain as a copy of this many bytes.
# A wide strip cuts each line, which costs as much as this many more bytes of the line. The second
# number is added if the cuts go through cache sectors.
_CUT_BYTES, _SPLIT_SECTOR_BYTES = 7, 13
# The time of unfolded strips, and the elements that their cut of a line costs.
_UNFOLDED_TIME, _UNFOLDED_CUT = 1.05, 14


class StripSizes(NamedTuple):
    """How a slab is cut into strips. A bfloat16 slab of shape (3000, 301) may get these sizes:

        StripSizes(is_narrow=False, parts=8, part_width=301, positions=64, lines=32, steps=12,
                   vector=8, warps=8, registers=80)

    It is folded into 375 lines of 8 * 301 positions. A program loads 64 positions of 32 lines in
    each of 12 steps, for which each of its 256 threads loads a vector of 8 elements.

    `registers` is the most that a thread may use, or 0 to leave that to the compiler.
    """

    is_narrow: bool
    parts: int
    part_width: int
    positions: int
    lines: int
    steps: int
    vector: int
    warps: int
    registers: int

    def entries(self, inner: int) -> int:
        """Return the size of a program's vector of statistics, which is the kernel's BLOCK_M."""
        return next_power_of_2(inner) if self.is_narrow else self.positions

    @property
    def programs_per_slab(self) -> int:
        return self.parts * cdiv(self.part_width, self.positions)


class _Loads(NamedTuple):
    """How a wide strip is loaded. Each line starts on a multiple of `boundary` bytes."""

    vector_bytes: int
    boundary: int
    input_registers: int  # the most that a thread may fill


_VECTORS = _Loads(VECTOR_BYTES, VECTOR_BYTES, 96)
_VECTORS_ON_SECTORS = _Loads(VECTOR_BYTES, SECTOR_BYTES, 96)
# Loads of 8 bytes need half as many parts, which have less to exchange. They gain nothing else.
_SHORT_VECTORS = _Loads(VECTOR_BYTES // 2, VECTOR_BYTES // 2, 84)


def sizes_for(geometry: RowGeometry, target: Target) -> StripSizes | None:
    """Return the best strips for adjoining slabs, or None if tiles are as fast or no strips fit."""
    if geometry.family == "reduce" or geometry.nbytes < _LEAST_BYTES or _tiles_suffice(geometry):
        return None
    if not geometry.has_32_bit_slabs:
        return None
    # With no packed maximum, the kernel would hold half-precision values as float32, and spill.
    if geometry.element_bytes == 2 and target.ptx and not target.has_packed_max:
        return None
    in_vectors = (*_narrow_strips(geometry, target), *_wide_strips(geometry, target))
    times = {s: _time(s, geometry, target) for s in in_vectors if _can_run(s, geometry, target)}
    if unfolded := _unfolded_strips(geometry, target):
        is_cut = unfolded.positions < geometry.inner
        times[unfolded] = _UNFOLDED_TIME + is_cut * _UNFOLDED_CUT / unfolded.positions
    return min(times, key=times.__getitem__, default=None)


def word_bytes(geometry: RowGeometry) -> int:
    """Return the size of a word of `kernels.exchange`."""
    return 4 if geometry.family == "backward" else 8


def slabs_per_batch(sizes: StripSizes, geometry: RowGeometry) -> int:
    """Return for how many slabs the scratch buffer has room: a word for each row of each part."""
    return geometry.max_scratch_bytes // (word_bytes(geometry) * sizes.parts * geometry.inner)


def _tiles_suffice(geometry: RowGeometry) -> bool:
    """Return whether tiles load whole vectors, and either hold whole rows or are pipelined well."""
    if not geometry.loads_whole_vectors:
        return False
    # The exchange of strips grows with a row's length, and the cost of pipelined tiles does not.
    is_pipelined = geometry.divisor == 16 and geometry.nbytes >= CACHED_BYTES
    if geometry.family == "backward" and is_pipelined and geometry.length > _LONG_BACKWARD:
        return True
    if not geometry.is_half_softmax:
        return geometry.length <= 1024
    longest = 1024 if geometry.divisor == 16 else 256
    return _LEAST_FILL * next_power_of_2(geometry.length) <= geometry.length <= longest


def _register_limit(needed: int, threads: int) -> int:
    """Return the most registers that let as many programs share an SM as `needed` would."""
    programs = max(1, _REGISTERS_PER_CORE // (threads * cdiv(needed, 8) * 8))
    return _REGISTERS_PER_CORE // (threads * programs) // 8 * 8


def _narrow_strips(geometry: RowGeometry, target: Target) -> Iterator[StripSizes]:
    """Yield strips that span all rows, for slabs of which a step can load several lines."""
    inner, slab_size = geometry.inner, geometry.slab_size
    if geometry.length <= 32 and inner >= 128:  # There would be too many statistics for the data.
        return
    vector, per_step = VECTOR_BYTES // geometry.element_bytes, 4 * geometry.inputs
    others = 56 if geometry.is_half_softmax else 32  # the registers that hold no input
    for warps in _WARPS:
        threads = warps * target.warp_size
        positions = threads * vector
        width = positions - positions % math.lcm(inner, vector)
        if width >= 2 * inner:
            parts = cdiv(slab_size, width * ((128 - others) // per_step))
            steps = cdiv(slab_size, parts * width)
            registers = _register_limit(steps * per_step + others, threads)
            yield StripSizes(True, parts, width, positions, 1, steps, vector, warps, registers)


def _wide_strips(geometry: RowGeometry, target: Target) -> Iterator[StripSizes]:
    """Yield strips of a few positions, with enough parts that each line starts on a boundary."""
    inner, length, size = geometry.inner, geometry.length, geometry.element_bytes
    all_loads = [_VECTORS, _VECTORS_ON_SECTORS]
    if geometry.is_half_softmax and inner % 2:
        all_loads.append(_SHORT_VECTORS)
    for (warps, strip_bytes), loads in itertools.product(_WIDE_SHAPES, all_loads):
        threads, positions = warps * target.warp_size, strip_bytes // size
        vector = loads.vector_bytes // size
        lines = threads * vector // positions
        registers_per_step = loads.vector_bytes // 4 * geometry.inputs
        most_steps = loads.input_registers // registers_per_step
        fewest_parts = loads.boundary // math.gcd(loads.boundary, inner * size)
        parts = fewest_parts * cdiv(length, fewest_parts * lines * most_steps)
        if parts * inner < positions or (loads is _SHORT_VECTORS and parts > fewest_parts):
            continue
        steps = cdiv(length, parts * lines)
        registers = _register_limit(steps * registers_per_step + 32, threads)
        yield StripSizes(False, parts, inner, positions, lines, steps, vector, warps, registers)


def _unfolded_candidates(geometry: RowGeometry) -> Iterable[tuple[int, int]]:
    """Return the bytes across an unfolded strip and its most steps, from the best pair on.

    The wider a strip is, the fewer cache sectors it shares with its neighbours. Unfolded strips
    differ from a tile only in that their length need not be a power of two, which matters little to
    short rows in float32, or to rows that nearly fill a small tile. Those get no pair.
    """
    length = geometry.length
    widths = (512, 256, 128, 64) if geometry.element_bytes == 2 else (512, 256, 128)
    if geometry.loads_whole_vectors or length <= (4 if geometry.element_bytes == 2 else 64):
        return ()
    if not geometry.is_half_softmax:
        return itertools.product(widths, (min(32, 64 // _unfolded_registers(geometry)),))
    if geometry.vector > 1:
        return itertools.product(widths, (16, 32))
    if _LEAST_FILL * next_power_of_2(length) <= length <= 16:
        return ()
    return itertools.product((1024, *widths) if length <= 32 else widths[1:], (32,))


def _unfolded_registers(geometry: RowGeometry) -> int:
    """Return the registers that hold a vector of each input, for an unfolded strip."""
    return geometry.inputs * cdiv(geometry.vector * geometry.element_bytes, 4)


def _unfolded_strips(geometry: RowGeometry, target: Target) -> StripSizes | None:
    """Return strips of whole unaligned rows, which a program loads in less than whole vectors."""
    inner, length, vector = geometry.inner, geometry.length, geometry.vector
    alone_on_a_core = []  # These take so many registers that an SM runs only one program.
    for strip_bytes, most_steps in _unfolded_candidates(geometry):
        positions = strip_bytes // geometry.element_bytes
        lines = next_power_of_2(cdiv(length, most_steps))
        steps = cdiv(length, lines)
        vectors_per_thread = 2 if strip_bytes == 1024 or length * vector <= 8 else 1  # in a step
        warps = positions * lines // (target.warp_size * vector * vectors_per_thread)
        is_filled = inner >= _LEAST_FILL * cdiv(inner, positions) * positions
        if warps in _WARPS and is_filled:
            sizes = StripSizes(False, 1, inner, positions, lines, steps, vector, warps, 0)
            if warps < 16 or steps * _unfolded_registers(geometry) <= 40:
                return sizes
            alone_on_a_core.append(sizes)
    return alone_on_a_core[0] if alone_on_a_core else None


def _words_per_thread(sizes: StripSizes, geometry: RowGeometry, target: Target) -> float:
    words = next_power_of_2(sizes.parts) * sizes.entries(geometry.inner)
    return words / (sizes.warps * target.warp_size)


def _can_run(sizes: StripSizes, geometry: RowGeometry, target: Target) -> bool:
    """Return whether the strips fill the GPU, and their exchange is within every limit."""
    programs = geometry.slabs * sizes.programs_per_slab
    is_narrow_half = sizes.is_narrow and geometry.is_half_softmax
    fewest_steps = _FEWEST_NARROW_HALF_STEPS if is_narrow_half else _FEWEST_STEPS
    if sizes.steps < fewest_steps or programs < target.cores:
        return False
    # A program publishes before it waits. So the GPU need only run one team of narrow strips at
    # once or, of wide ones, three neighbouring teams and the first, which waits for the last.
    can_wait = target.pipelining and sizes.parts * (2 if sizes.is_narrow else 4) <= target.cores
    return sizes.parts == 1 or (
        can_wait
        and (sizes.is_narrow or sizes.parts <= _MOST_WIDE_PARTS)
        and geometry.length * geometry.element_bytes >= _LEAST_PART_BYTES * sizes.parts
        and _words_per_thread(sizes, geometry, target) <= _MOST_WORDS
        and slabs_per_batch(sizes, geometry) > 0
    )


def _time(sizes: StripSizes, geometry: RowGeometry, target: Target) -> float:
    """Estimate the time of narrow or wide strips, as a multiple of a copy's."""
    size, period = geometry.element_bytes, sizes.parts * sizes.part_width
    programs_per_core = _REGISTERS_PER_CORE // (sizes.warps * target.warp_size * sizes.registers)
    strips = sizes.parts if sizes.is_narrow else cdiv(period, sizes.positions)
    strip_bytes = geometry.inputs * geometry.slab_size * size / strips
    time, latency = _BASE_TIME + _IDLE_TIME / programs_per_core, _LOAD_LATENCY
    if sizes.parts > 1:
        words = _words_per_thread(sizes, geometry, target)
        latency += _EXCHANGE_LATENCY + _LATENCY_PER_WORD * words
        batches = cdiv(geometry.slabs, slabs_per_batch(sizes, geometry))
        time += batches * _BATCH_BYTES / geometry.nbytes
        time += _IDLE_TIME * (programs_per_core == 1)  # Nothing runs on its SM while it waits.
    if not sizes.is_narrow:
        splits_sectors = period * size % SECTOR_BYTES > 0
        cut_bytes = _CUT_BYTES * (1 if geometry.is_half_softmax else 2)
        time += (cut_bytes + _SPLIT_SECTOR_BYTES * splits_sectors) / (sizes.positions * size)
    return time + latency / (programs_per_core * strip_bytes)
