"""What the planners know about a call: its sizes, and how its rows lie in memory.

A row is the set of elements that the op reduces over, and a tile is several rows by a block of
columns. A row is *peeled* if its unaligned ends are loaded apart from its body.
"""

from dataclasses import dataclass

from .integers import cdiv
from .targets import Target

VECTOR_BYTES = 16  # the most that a thread loads at once
SECTOR_BYTES = 32  # the least that the cache moves
CACHED_BYTES = 2**25  # A smaller input is still in L2 when a second launch reads it.
SCRATCH_BYTES = 990_000  # This stays under 1 MB after the allocator has rounded it up.
SHORT_ROW = 256  # Rows up to this length are never peeled.
LOOSE = 0.7  # A row is loose if it fills less than this share of the next power of two.


@dataclass(frozen=True)
class RowGeometry:
    """The sizes and the layout of one call.

    A softmax over the last dim of a contiguous float32 (64, 1000) tensor has `rows=64`, `inner=64`
    and `length=1000`. It is `dense`, and `ragged` because 16 does not divide 1,000.

    Attributes:
        family: "reduce" if the result is one value for each row. Otherwise "normalise" with one
            input of full size, and "backward" with two.
        rows: The number of rows.
        inner: The size of the inner axis, along which rows lie one stride apart.
        length: The number of elements in a row.
        element_bytes: The size of an element of the first input.
        accumulator_bytes: The size of the dtype in which the kernel computes.
        outer_dim: Whether, in some tensor, adjacent elements belong to different rows.
        dense: Whether the elements of a row are adjacent in every tensor.
        ragged: Whether the rows are dense, but their length or a stride is no multiple of 16.
        y_per_row: Whether the second input has one value for each row.
        is_product: Whether the op is `prod`, which has far less arithmetic than a sum of exps.
        contiguous_rows: Whether, in every tensor, each row starts where the previous one ends.
        divisor: In an `outer_dim` call, the number of elements, up to 16, to which accesses along
            the inner axis are aligned. In any other call it is 16.
        mixed: Whether the call is `outer_dim` although some tensor has dense rows.
        channels_last: Whether the call is `mixed` and that tensor is the first input.
    """

    family: str
    rows: int
    inner: int
    length: int
    element_bytes: int
    accumulator_bytes: int
    outer_dim: bool
    dense: bool
    ragged: bool
    y_per_row: bool = False
    is_product: bool = False
    contiguous_rows: bool = False
    divisor: int = 16
    mixed: bool = False
    channels_last: bool = False

    @property
    def nbytes(self) -> int:
        return self.rows * self.length * self.element_bytes

    @property
    def slabs(self) -> int:
        """The number of (`length`, `inner`) matrices, which some schedules call slabs."""
        return self.rows // self.inner

    @property
    def slab_size(self) -> int:
        return self.length * self.inner

    @property
    def has_32_bit_slabs(self) -> bool:
        """Whether the offsets within a slab fit in 32 bits, with room for a tile's overhang."""
        return self.slab_size < 2**30

    @property
    def inputs(self) -> int:
        """The number of inputs of full size."""
        return 2 if self.family == "backward" else 1

    @property
    def is_half_softmax(self) -> bool:
        """Whether this is the call with the most arithmetic for each byte that it moves."""
        return self.element_bytes == 2 and self.family == "normalise"

    @property
    def max_scratch_bytes(self) -> int:
        """The most extra memory that a call may take: 1% of its input, or nearly 1 MB."""
        return max(self.nbytes // 100, SCRATCH_BYTES)

    @property
    def alignment(self) -> str:
        """The `ShapeKind.alignment` of an `outer_dim` call.

        "odd" accesses are one element wide. "skewed" ones are vectors, but neighbouring tiles share
        cache sectors.
        """
        if self.divisor == 16:
            return ""
        return "odd" if self.divisor == 1 else "skewed"

    @property
    def vector(self) -> int:
        """The number of rows that one load covers, in an `outer_dim` call."""
        return min(self.divisor, VECTOR_BYTES // self.element_bytes)

    @property
    def loads_whole_vectors(self) -> bool:
        """Whether a tile of an `outer_dim` call can load 16 bytes at a time."""
        return self.vector * self.element_bytes == VECTOR_BYTES

    @property
    def is_flat(self) -> bool:
        """Whether the rows are short and ragged, and they and their results lie with no gaps."""
        result_per_element = self.family != "reduce" and not self.y_per_row
        return (
            result_per_element and self.ragged and self.contiguous_rows and self.length <= SHORT_ROW
        )

    def is_loose_in(self, cols: int) -> bool:
        """Return whether a row fills more than half of `cols` columns, but less than 70%."""
        return cols / 2 < self.length < LOOSE * cols

    def peels(self, target: Target) -> bool:
        """Return whether a row's unaligned edges are split off, to move its body in vectors."""
        # `scattered_rows` says that a tile's rows may lie anywhere, and need not be one stride
        # apart.
        return self.ragged and target.scattered_rows and self.length > SHORT_ROW

    def loads_by_element(self, target: Target) -> bool:
        """Return whether the rows are short and unaligned, so that threads load single elements."""
        float32_accumulator = self.accumulator_bytes == 4
        unaligned = self.ragged or (self.channels_last and self.length % 16 > 0)
        return target.nvidia and float32_accumulator and unaligned and self.length <= SHORT_ROW

    def packs(self, target: Target) -> bool:
        """Return whether the rows suit the kernel `packed`, which writes across their ends."""
        return target.has_gather and self.is_flat and self.loads_by_element(target)

    def body_length(self, target: Target) -> int:
        """Return the most elements that a row has between its peeled edges."""
        return peeled_length(self.length) if self.peels(target) else self.length

    def wraps(self, block_rows: int, target: Target) -> bool:
        """Return whether a tile's rows carry on past the end of the inner axis, into the next one.

        They do if padding the inner axis to whole tiles would add over 25% to it.
        """
        wasteful = cdiv(self.inner, block_rows) * block_rows > 1.25 * self.inner
        return target.scattered_rows and self.inner < self.rows and wasteful

    def tiles(self, block_rows: int, target: Target) -> int:
        """Return how many tiles of `block_rows` rows cover all rows."""
        if self.wraps(block_rows, target):
            return cdiv(self.rows, block_rows)
        return self.slabs * cdiv(self.inner, block_rows)

    def column_blocks(self, block_cols: int, target: Target) -> int:
        """Return how many blocks of `block_cols` columns cover a row."""
        return max(1, cdiv(self.body_length(target), block_cols))


def peeled_length(length: int) -> int:
    """Return the length of a ragged row's body: a multiple of 8, unless the row is short."""
    return length - length % 8 if length > SHORT_ROW else length
