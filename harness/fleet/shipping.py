"""Packing the harness, the implementations and the specs for a machine that has none of them."""

import dataclasses
import io
import os
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from reports.groups import some_of

from ..errors import HarnessError
from ..implementations import ROOT, Implementation
from ..workers.setup import Setup
from .needs import files_under, needed_by, top_of

_MOST_BYTES = 64 * 2**20
_MOST_NAMED = 20
_OUR_SUFFIXES = (".py", ".jinja", ".json")


class Parcel(NamedTuple):
    archive: bytes  # a zip
    setup: Setup  # with paths relative to where the archive is unpacked
    users_files: list[Path]  # all that it holds besides this package


def pack(setup: Setup) -> Parcel:
    ours = (
        f for top in ("harness", "reports", "ops") for f in files_under(ROOT / top, _OUR_SUFFIXES)
    )
    files, users = {file.relative_to(ROOT): file for file in ours}, set[Path]()

    def shipped(location: str, slot: str) -> str:
        root, needed = top_of(Path(location)).parent, needed_by(Path(location))
        files.update({slot / file.relative_to(root): file for file in needed})
        users.update(needed)
        return str(slot / Path(location).relative_to(root))

    def moved(each: Implementation, slot: str) -> Implementation:
        if not each.path or each.path == str(ROOT / "ops"):
            return dataclasses.replace(each, path=each.path and "ops")
        return dataclasses.replace(each, path=shipped(each.path, slot), root=slot)

    setup = dataclasses.replace(
        setup,
        implementations=tuple(moved(e, f"impl{i}") for i, e in enumerate(setup.implementations)),
        spec_files=tuple(shipped(file, f"spec{i}") for i, file in enumerate(setup.spec_files)),
    )
    if (size := sum(file.stat().st_size for file in files.values())) > _MOST_BYTES:
        raise HarnessError(
            f"the implementation and what it imports take {size >> 20} MB, and at most "
            f"{_MOST_BYTES >> 20} MB are sent to a cluster: install the larger part on the nodes"
        )
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", strict_timestamps=False) as archive:
        for name, file in files.items():
            archive.write(file, name, zipfile.ZIP_DEFLATED)
    return Parcel(buffer.getvalue(), setup, sorted(users))


def unpacked(setup: Setup, folder: Path) -> Setup:
    def placed(path: str) -> str:
        return path and str(folder / path)

    implementations = tuple(
        dataclasses.replace(each, path=placed(each.path), root=placed(each.root))
        for each in setup.implementations
    )
    spec_files = tuple(map(placed, setup.spec_files))
    return dataclasses.replace(setup, implementations=implementations, spec_files=spec_files)


def described(files: Collection[Path]) -> str:
    """Return what was sent. Only Python modules may be left to a count."""
    paths = sorted(os.path.relpath(file) for file in files)
    data = [path for path in paths if not path.endswith(".py")]
    modules = some_of([path for path in paths if path.endswith(".py")], _MOST_NAMED)
    return f"Sent to the cluster: {', '.join(filter(None, ['the harness', modules, *data]))}."
