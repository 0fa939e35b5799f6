"""The tile for each kind of problem, family of op, and width of element in bytes.

Each is the best on the whole of those timed on an H100 or H200, or follows its neighbours. `plans`
says of which kind a problem is, and fits a tile to other cards.
"""

import functools
import itertools
from typing import NamedTuple

LAST_DIM, OUTER_DIM, CHANNELS_LAST, PIPELINED = (
    "last dim",
    "outer dim",
    "channels-last",
    "pipelined",
)


class Kind(NamedTuple):
    layout: str  # PIPELINED: an outer dim that is long enough for the pipelined two-pass schedule
    size: str = ""  # of a row
    alignment: str = ""  # "odd" or "skewed"
    loose: bool = False  # a row leaves much of a power of two empty
    packed: bool = False
    mixed: bool = False
    cols: int = 0  # the width of a tile that spans a row


class Tile(NamedTuple):
    size: int  # elements
    warps: int  # for that size; a larger tile gets more
    rows: int = 0  # 0: the tile spans whole rows, as many as fill it, and at least one
    depth: int = 0  # the columns that one thread folds; over an outer dim, 0 is all that it loads
    fill: int = 0  # rows are split until each core has this many warps
    lag: float = 0  # tiles a core between the two pipelined passes


_ANY = 0  # width
_TILES = {
    (Kind(LAST_DIM, "short"), "normalise", 2): Tile(1024, 1),
    (Kind(LAST_DIM, "short"), "normalise", 4): Tile(1024, 2),
    (Kind(LAST_DIM, "short"), "backward", 2): Tile(1024, 1),
    (Kind(LAST_DIM, "short"), "backward", 4): Tile(1024, 2),
    (Kind(LAST_DIM, "short"), "reduce", 2): Tile(1024, 1),
    (Kind(LAST_DIM, "short"), "reduce", 4): Tile(1024, 1),
    (Kind(LAST_DIM, "short", loose=True), "reduce", 2): Tile(512, 1, rows=16),
    (Kind(LAST_DIM, "short", "odd"), "normalise", 2): Tile(2048, 2, depth=8),
    (Kind(LAST_DIM, "short", "odd"), "normalise", 4): Tile(2048, 2, depth=8),
    (Kind(LAST_DIM, "short", "odd"), "backward", 2): Tile(2048, 2, depth=2),
    (Kind(LAST_DIM, "short", "odd"), "backward", 4): Tile(2048, 2, depth=2),
    (Kind(LAST_DIM, "short", "odd"), "reduce", 2): Tile(2048, 2, depth=32),
    (Kind(LAST_DIM, "short", "odd"), "reduce", 4): Tile(2048, 4, depth=16),
    (Kind(LAST_DIM, "short", "odd", cols=4), "reduce", 2): Tile(1024, 2, depth=4),
    (Kind(LAST_DIM, "short", "odd", packed=True), "normalise", 2): Tile(2048, 2, depth=32),
    (Kind(LAST_DIM, "short", "odd", packed=True), "normalise", 4): Tile(2048, 4, depth=16),
    (Kind(LAST_DIM, "short", "odd", packed=True), "backward", 2): Tile(2048, 4, depth=16),
    (Kind(LAST_DIM, "short", "odd", packed=True), "backward", 4): Tile(1024, 4, depth=4),
    (Kind(LAST_DIM, "short", "odd", packed=True, cols=4), "normalise", 2): Tile(1024, 2, depth=4),
    (Kind(LAST_DIM, "medium"), "normalise", 2): Tile(2048, 1),
    (Kind(LAST_DIM, "medium"), "normalise", 4): Tile(1024, 2),
    (Kind(LAST_DIM, "medium"), "backward", 2): Tile(1024, 1),
    (Kind(LAST_DIM, "medium"), "backward", 4): Tile(1024, 2),
    (Kind(LAST_DIM, "medium"), "reduce", 2): Tile(2048, 1),
    (Kind(LAST_DIM, "medium"), "reduce", 4): Tile(1024, 1, rows=1),
    (Kind(LAST_DIM, "medium", cols=1024), "normalise", 4): Tile(1024, 1),
    (Kind(LAST_DIM, "medium", cols=1024), "reduce", 4): Tile(1024, 1),
    (Kind(LAST_DIM, "medium", loose=True), "normalise", 4): Tile(1024, 1),
    (Kind(LAST_DIM, "medium", loose=True), "reduce", 2): Tile(512, 1, rows=2),
    (Kind(LAST_DIM, "medium", loose=True), "reduce", 4): Tile(512, 1, rows=1),
    (Kind(LAST_DIM, "wide"), "normalise", 2): Tile(2048, 1),
    (Kind(LAST_DIM, "wide"), "normalise", 4): Tile(2048, 1),
    (Kind(LAST_DIM, "wide"), "backward", 2): Tile(2048, 1),
    (Kind(LAST_DIM, "wide"), "backward", 4): Tile(1024, 1),
    (Kind(LAST_DIM, "wide"), "reduce", 2): Tile(4096, 4, rows=1, fill=16),
    (Kind(LAST_DIM, "wide"), "reduce", 4): Tile(4096, 4, rows=1, fill=16),
    (Kind(LAST_DIM, "wide", loose=True), "normalise", 2): Tile(2048, 2, rows=1),
    (Kind(LAST_DIM, "wide", loose=True), "backward", 2): Tile(4096, 8, rows=1),
    (Kind(LAST_DIM, "wide", loose=True), "reduce", 2): Tile(1024, 1, rows=1, fill=16),
    (Kind(LAST_DIM, "wide", loose=True), "reduce", 4): Tile(1024, 1, rows=1, fill=16),
    (Kind(LAST_DIM, "wide", loose=True, cols=16384), "normalise", 2): Tile(4096, 4, rows=1),
    (Kind(LAST_DIM, "wider"), "normalise", 2): Tile(16384, 8, rows=1),
    (Kind(LAST_DIM, "wider"), "normalise", 4): Tile(1024, 1),
    (Kind(LAST_DIM, "wider"), "backward", 2): Tile(1024, 1),
    (Kind(LAST_DIM, "wider"), "backward", 4): Tile(16384, 16, rows=1),
    (Kind(LAST_DIM, "wider"), "reduce", 2): Tile(8192, 4, rows=1, depth=8, fill=16),
    (Kind(LAST_DIM, "wider"), "reduce", 4): Tile(4096, 4, rows=1, fill=32),
    (Kind(LAST_DIM, "wider"), "product", 2): Tile(8192, 8, rows=1, fill=32),
    (Kind(LAST_DIM, "wider"), "product", 4): Tile(8192, 8, rows=1, fill=32),
    (Kind(LAST_DIM, "wider", loose=True), "normalise", 2): Tile(8192, 8, rows=1),
    (Kind(LAST_DIM, "wider", loose=True), "backward", 4): Tile(8192, 8, rows=1),
    (Kind(LAST_DIM, "long"), "normalise", 2): Tile(8192, 4, rows=1, fill=16, lag=5),
    (Kind(LAST_DIM, "long"), "normalise", 4): Tile(8192, 4, rows=1, fill=16, lag=2.75),
    (Kind(LAST_DIM, "long"), "backward", 2): Tile(8192, 4, rows=1, fill=16, lag=5),
    (Kind(LAST_DIM, "long"), "backward", 4): Tile(8192, 4, rows=1, fill=16, lag=2.75),
    (Kind(LAST_DIM, "long"), "reduce", 2): Tile(4096, 2, rows=1, fill=16),
    (Kind(LAST_DIM, "long"), "reduce", 4): Tile(4096, 4, rows=1, fill=32),
    (Kind(LAST_DIM, "long"), "product", 2): Tile(8192, 16, rows=1, fill=64),
    (Kind(LAST_DIM, "long"), "product", 4): Tile(8192, 16, rows=1, fill=64),
    (Kind(LAST_DIM, "long", "odd"), "reduce", 2): Tile(2048, 1, rows=1, fill=16),
    (Kind(LAST_DIM, "few"), "normalise", 2): Tile(4096, 4, rows=1, fill=32),
    (Kind(LAST_DIM, "few"), "normalise", 4): Tile(2048, 4, rows=1, fill=32),
    (Kind(LAST_DIM, "few"), "backward", 2): Tile(2048, 4, rows=1, fill=64),
    (Kind(LAST_DIM, "few"), "backward", 4): Tile(4096, 8, rows=1, fill=64),
    (Kind(LAST_DIM, "few"), "reduce", 2): Tile(4096, 4, rows=1, fill=32),
    (Kind(LAST_DIM, "few"), "reduce", 4): Tile(2048, 4, rows=1, fill=32),
    (Kind(OUTER_DIM), "normalise", 2): Tile(4096, 4, rows=64, depth=4, fill=16),
    (Kind(OUTER_DIM), "normalise", 4): Tile(4096, 4, rows=32, depth=8, fill=16),
    (Kind(OUTER_DIM), "backward", 2): Tile(4096, 4, rows=64, depth=4, fill=16),
    (Kind(OUTER_DIM), "backward", 4): Tile(4096, 4, rows=32, depth=8, fill=16),
    (Kind(OUTER_DIM), "reduce", 2): Tile(4096, 2, rows=64, depth=8, fill=16),
    (Kind(OUTER_DIM), "reduce", 4): Tile(4096, 4, rows=32, depth=8, fill=16),
    (Kind(OUTER_DIM), "product", 2): Tile(2048, 2, rows=64, depth=4, fill=16),
    (Kind(OUTER_DIM), "product", 4): Tile(2048, 4, rows=32, depth=4, fill=32),
    (Kind(OUTER_DIM, alignment="skewed"), "normalise", 2): Tile(4096, 4, rows=256, fill=16),
    (Kind(OUTER_DIM, alignment="skewed"), "normalise", 4): Tile(4096, 4, rows=256, fill=16),
    (Kind(OUTER_DIM, alignment="skewed"), "backward", 2): Tile(4096, 4, rows=256, fill=16),
    (Kind(OUTER_DIM, alignment="skewed"), "backward", 4): Tile(4096, 4, rows=256, fill=16),
    (Kind(OUTER_DIM, alignment="skewed"), "reduce", 2): Tile(4096, 4, rows=32, fill=16),
    (Kind(OUTER_DIM, alignment="skewed"), "reduce", 4): Tile(4096, 4, rows=64, fill=16),
    (Kind(OUTER_DIM, alignment="odd"), "normalise", 2): Tile(2048, 4, rows=128, fill=32),
    (Kind(OUTER_DIM, alignment="odd"), "normalise", 4): Tile(2048, 4, rows=128, fill=32),
    (Kind(OUTER_DIM, alignment="odd"), "backward", 2): Tile(2048, 4, rows=128, fill=32),
    (Kind(OUTER_DIM, alignment="odd"), "backward", 4): Tile(2048, 4, rows=128, fill=32),
    (Kind(OUTER_DIM, alignment="odd"), "reduce", 2): Tile(4096, 4, rows=64, fill=16),
    (Kind(OUTER_DIM, alignment="odd"), "reduce", 4): Tile(4096, 4, rows=64, fill=16),
    (Kind(OUTER_DIM, "short"), "normalise", 2): Tile(1024, 1, rows=256),
    (Kind(OUTER_DIM, "short"), "normalise", 4): Tile(1024, 1, rows=128),
    (Kind(OUTER_DIM, "short"), "backward", 2): Tile(2048, 1, rows=256),
    (Kind(OUTER_DIM, "short"), "backward", 4): Tile(2048, 1),
    (Kind(OUTER_DIM, "short"), "reduce", 2): Tile(1024, 1, rows=256),
    (Kind(OUTER_DIM, "short"), "reduce", 4): Tile(512, 1, rows=128),
    (Kind(OUTER_DIM, "short", cols=32), "normalise", 2): Tile(1024, 1, rows=128),
    (Kind(OUTER_DIM, "short", cols=32), "normalise", 4): Tile(4096, 1, rows=128),
    (Kind(OUTER_DIM, "short", cols=32), "backward", 2): Tile(1024, 1, rows=128),
    (Kind(OUTER_DIM, "short", "odd"), "reduce", 2): Tile(1024, 1, rows=128),
    (Kind(OUTER_DIM, "short", "odd", cols=32), "normalise", 4): Tile(1024, 1, rows=128),
    (Kind(OUTER_DIM, "narrow"), "normalise", 2): Tile(16384, 4, rows=64),
    (Kind(OUTER_DIM, "narrow"), "normalise", 4): Tile(16384, 8, rows=64),
    (Kind(OUTER_DIM, "narrow"), "backward", 2): Tile(8192, 8, rows=32),
    (Kind(OUTER_DIM, "narrow"), "backward", 4): Tile(16384, 8, rows=64),
    (Kind(OUTER_DIM, "narrow"), "reduce", 2): Tile(2048, 1, rows=64, depth=8),
    (Kind(OUTER_DIM, "narrow"), "reduce", 4): Tile(2048, 2, rows=64, depth=8),
    (Kind(OUTER_DIM, "narrow", cols=256), "normalise", 4): Tile(16384, 4, rows=64),
    (Kind(OUTER_DIM, "narrow", loose=True), "normalise", 2): Tile(4096, 2, rows=64),
    (Kind(OUTER_DIM, "narrow", loose=True), "backward", 2): Tile(4096, 4, rows=64),
    (Kind(OUTER_DIM, "narrow", "skewed"), "reduce", 2): Tile(1024, 1, rows=64),
    (Kind(OUTER_DIM, "narrow", "odd"), "normalise", 2): Tile(4096, 4, rows=64),
    (Kind(OUTER_DIM, "narrow", "odd"), "normalise", 4): Tile(8192, 4, rows=64),
    (Kind(OUTER_DIM, "narrow", "odd"), "backward", 2): Tile(4096, 4, rows=64),
    (Kind(OUTER_DIM, "narrow", "odd"), "backward", 4): Tile(8192, 8, rows=32),
    (Kind(OUTER_DIM, "narrow", "odd"), "reduce", 2): Tile(1024, 1, rows=64),
    (Kind(OUTER_DIM, "narrow", "odd"), "reduce", 4): Tile(1024, 1, rows=64),
    (Kind(OUTER_DIM, "narrow", "odd", cols=64), "normalise", 2): Tile(2048, 2, rows=64),
    (Kind(OUTER_DIM, "narrow", "odd", cols=64), "backward", 2): Tile(2048, 2, rows=64),
    (Kind(OUTER_DIM, "narrow", "odd", cols=64), "backward", 4): Tile(2048, 2, rows=64),
    (Kind(OUTER_DIM, "narrow", "odd", cols=256), "normalise", 2): Tile(4096, 4, rows=32),
    (Kind(OUTER_DIM, "narrow", "odd", cols=256), "backward", 2): Tile(4096, 4, rows=32),
    (Kind(OUTER_DIM, "narrow", "odd", cols=256), "normalise", 4): Tile(8192, 4, rows=32),
    (Kind(OUTER_DIM, "narrow", "odd", loose=True), "normalise", 2): Tile(4096, 4, rows=64),
    (Kind(OUTER_DIM, "narrow", "odd", loose=True), "backward", 2): Tile(4096, 4, rows=64),
    (Kind(OUTER_DIM, "medium"), "normalise", 2): Tile(16384, 4),
    (Kind(OUTER_DIM, "medium"), "normalise", 4): Tile(16384, 4),
    (Kind(OUTER_DIM, "medium"), "backward", 2): Tile(32768, 16),
    (Kind(OUTER_DIM, "medium"), "backward", 4): Tile(16384, 16),
    (Kind(OUTER_DIM, "medium"), "reduce", 4): Tile(8192, 4, rows=32, depth=16, fill=16),
    (Kind(OUTER_DIM, "medium", cols=1024), "normalise", 2): Tile(16384, 8, rows=32),
    (Kind(OUTER_DIM, "medium", loose=True), "normalise", 2): Tile(8192, 4, rows=64, lag=3),
    (Kind(OUTER_DIM, "medium", loose=True), "backward", 2): Tile(8192, 4, rows=64, lag=2.1),
    (Kind(OUTER_DIM, "medium", "skewed"), "normalise", 2): Tile(8192, 4, rows=64, lag=3),
    (Kind(OUTER_DIM, "medium", "skewed"), "normalise", 4): Tile(8192, 4, rows=128, lag=1.5),
    (Kind(OUTER_DIM, "medium", "skewed"), "backward", 2): Tile(8192, 4, rows=64, lag=2.1),
    (Kind(OUTER_DIM, "medium", "odd"), "normalise", 2): Tile(4096, 4, rows=64, lag=4.2),
    (Kind(OUTER_DIM, "medium", "odd"), "normalise", 4): Tile(4096, 4, rows=64, lag=2.1),
    (Kind(OUTER_DIM, "medium", "odd"), "backward", 2): Tile(4096, 4, rows=64, lag=2.9),
    (Kind(OUTER_DIM, "medium", "odd"), "backward", 4): Tile(4096, 4, rows=64, lag=1.4),
    (Kind(OUTER_DIM, "medium", "odd"), "reduce", 4): Tile(4096, 4, rows=64, fill=16),
    (Kind(CHANNELS_LAST, "tiny"), "normalise", _ANY): Tile(512, 1),
    (Kind(CHANNELS_LAST, "tiny"), "backward", _ANY): Tile(512, 1),
    (Kind(CHANNELS_LAST, "short"), "normalise", _ANY): Tile(2048, 4),
    (Kind(CHANNELS_LAST, "short"), "backward", _ANY): Tile(2048, 2),
    (Kind(CHANNELS_LAST, "short", "odd"), "normalise", _ANY): Tile(2048, 4, depth=8),
    (Kind(CHANNELS_LAST, "short", "odd", cols=8), "normalise", _ANY): Tile(1024, 2, depth=4),
    (Kind(CHANNELS_LAST, "short", "odd", cols=16), "normalise", _ANY): Tile(1024, 2, depth=8),
    (Kind(CHANNELS_LAST, "narrow"), "normalise", _ANY): Tile(4096, 2),
    (Kind(CHANNELS_LAST, "narrow"), "backward", _ANY): Tile(4096, 4),
    (Kind(CHANNELS_LAST, "narrow", cols=64), "backward", 2): Tile(2048, 2),
    (Kind(CHANNELS_LAST, "narrow", cols=64), "backward", 4): Tile(4096, 2),
    (Kind(CHANNELS_LAST, "narrow", "odd", cols=64), "normalise", _ANY): Tile(2048, 4, depth=8),
    (Kind(CHANNELS_LAST, "narrow", "odd", cols=128), "normalise", _ANY): Tile(4096, 4, depth=16),
    (Kind(CHANNELS_LAST, "narrow", "odd", cols=256), "normalise", _ANY): Tile(4096, 4, depth=32),
    (Kind(CHANNELS_LAST, "medium"), "normalise", _ANY): Tile(16384, 4),
    (Kind(CHANNELS_LAST, "medium"), "backward", 2): Tile(32768, 16),
    (Kind(CHANNELS_LAST, "medium"), "backward", 4): Tile(16384, 16),
    (Kind(CHANNELS_LAST, "medium", cols=512), "normalise", _ANY): Tile(8192, 4),
    (Kind(PIPELINED), "normalise", 2): Tile(16384, 4, rows=64, lag=1.15),
    (Kind(PIPELINED), "normalise", 4): Tile(8192, 4, rows=32, lag=0.95),
    (Kind(PIPELINED), "backward", 2): Tile(16384, 8, rows=64, lag=0.8),
    (Kind(PIPELINED), "backward", 4): Tile(8192, 8, rows=32, lag=0.8),
    (Kind(PIPELINED, alignment="skewed"), "normalise", 2): Tile(8192, 4, rows=64, lag=3),
    (Kind(PIPELINED, alignment="skewed"), "normalise", 4): Tile(16384, 8, rows=64, lag=0.75),
    (Kind(PIPELINED, alignment="skewed"), "backward", 2): Tile(8192, 4, rows=128, lag=2.1),
    (Kind(PIPELINED, alignment="skewed"), "backward", 4): Tile(8192, 4, rows=128, lag=1.05),
    (Kind(PIPELINED, alignment="odd"), "normalise", 2): Tile(4096, 4, rows=64, lag=4.2),
    (Kind(PIPELINED, alignment="odd"), "normalise", 4): Tile(8192, 8, rows=128, lag=1.05),
    (Kind(PIPELINED, alignment="odd"), "backward", 2): Tile(4096, 4, rows=64, lag=2.9),
    (Kind(PIPELINED, alignment="odd"), "backward", 4): Tile(8192, 8, rows=128, lag=0.75),
    (Kind(PIPELINED, alignment="odd", mixed=True), "normalise", _ANY): Tile(
        4096, 4, rows=32, lag=3
    ),
}


@functools.lru_cache(maxsize=4096)
def tile_for(kind: Kind, family: str, multiplies: bool, element_bytes: int) -> Tile:
    """A kind with no entry falls back on its fields' defaults, the last field first.

    A product with no entry takes that of "reduce".
    """
    choices = ((getattr(kind, name), default) for name, default in Kind._field_defaults.items())
    kinds = (Kind(kind.layout, *fields) for fields in itertools.product(*choices))
    families, width = (
        ("product", family) if multiplies else (family,),
        2 if element_bytes <= 2 else 4,
    )
    keys = ((each, name, size) for each in kinds for name in families for size in (width, _ANY))
    return next(_TILES[key] for key in keys if key in _TILES)
