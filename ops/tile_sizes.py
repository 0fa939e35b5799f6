"""Tables of tiles: one for each kind of problem. `tiles.json` is the built-in one, for Hopper.

`plans` says of which kind a problem is, and fits a tile to other cards.
"""

import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

FORMAT = 2
LAST_DIM, OUTER_DIM, CHANNELS_LAST = "last dim", "outer dim", "channels-last"
# An outer dim that is long enough for the pipelined schedule, or whose rows `Rows.grouped` aligns.
PIPELINED, GROUPED = "pipelined", "grouped"


class Kind(NamedTuple):
    layout: str
    size: str = ""  # of a row
    alignment: str = ""  # "odd" or "skewed"
    loose: bool = False  # a row leaves much of a power of two empty
    packed: bool = False
    along_rows: str = ""  # of a transposition: whether it "reads" or "writes" along the rows
    cols: int = 0  # the width of a tile that spans a row
    family: str = ""  # as `Problem` has it, or "product"
    bytes: int = 0  # of an element: 2, or 4 for any that is wider

    @property
    def is_valid(self) -> bool:
        typed = all(type(getattr(self, name)) is type(n) for name, n in _KIND_DEFAULTS.items())
        layouts = (LAST_DIM, OUTER_DIM, CHANNELS_LAST, PIPELINED, GROUPED)
        families = ("normalise", "backward", "reduce", "product")
        return typed and self.layout in layouts and self.family in families

    def fallbacks(self) -> Iterator["Kind"]:
        """Itself, and then with fields at their defaults, the last first.

        The layout and the family stay, but a product falls back on "reduce".
        """
        choices = {name: (getattr(self, name), usual) for name, usual in _KIND_DEFAULTS.items()}
        choices["family"] = self.family, self.family.replace("product", "reduce")
        distinct = map(dict.fromkeys, choices.values())
        return (Kind(self.layout, *fields) for fields in itertools.product(*distinct))


class Tile(NamedTuple):
    elements: int
    warps: int  # for so many elements; a larger tile gets more
    rows: int = 0  # 0: the tile spans whole rows, as many as fill it, and at least one
    depth: int = 0  # the columns that one thread folds; over an outer dim, 0 is all that it loads
    fill: int = 0  # rows are split until each core has this many warps
    lag: float = 0  # tiles a core between the two pipelined passes
    hints: bool = True  # loads tell the cache what will be read again
    overlaps: bool = False  # pipelined tiles overlap at the ends, and so need no masks
    keeps: bool = False  # the cache is to evict a streamed row last, until its second pass

    @property
    def is_valid(self) -> bool:
        sizes = (self.elements, self.warps, self.rows or 1, self.depth or 1)
        powers = all(type(n) is int and n > 0 and not n & (n - 1) for n in sizes)
        return powers and self.elements >= 32 and type(self.fill) is int and 0 <= self.lag < 1e3


_KIND_DEFAULTS = Kind._field_defaults
Table = Mapping[Kind, Tile]


def entry_for(kind: Kind, table: Table) -> Kind | None:
    return next(filter(table.__contains__, kind.fallbacks()), None)


def read(path: Path) -> Table:
    stored = json.loads(path.read_text("utf-8-sig"))
    if stored["format"] != FORMAT:
        raise ValueError(f"it has format {stored['format']}; `harness tune` writes {FORMAT}")
    table = {Kind(**each["kind"]): Tile(**each["tile"]) for each in stored["tiles"]}
    for kind, tile in table.items():
        if not (kind.is_valid and tile.is_valid):
            raise ValueError(f"no kernel takes {tile if kind.is_valid else kind}")
    return table


def fields_of(record: Kind | Tile) -> dict[str, Any]:
    """Those that are not at their defaults."""
    usual = record._field_defaults
    return {name: value for name, value in record._asdict().items() if value != usual.get(name)}


def text_of(table: Table) -> str:
    entries = ({"kind": fields_of(kind), "tile": fields_of(table[kind])} for kind in sorted(table))
    lines = ",\n".join(map(json.dumps, entries))
    return f'{{"format": {FORMAT}, "tiles": [\n{lines}\n]}}\n'


BUILT_IN = read(Path(__file__).with_name("tiles.json"))
