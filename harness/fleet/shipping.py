"""Packing the harness, the implementations and the specs for a machine that has none of them."""

import dataclasses
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path

from ..errors import HarnessError
from ..implementations import ROOT, Implementation
from ..workers.setup import Setup

_MOST_BYTES = 64 * 2**20
_SUFFIXES = (".py", ".jinja", ".json", ".yaml", ".yml", ".toml", ".cu", ".cuh", ".cpp", ".h", ".so")


def pack(setup: Setup) -> tuple[bytes, Setup]:
    """A zip, and `setup` with paths relative to where it is unpacked."""
    files = {
        f.relative_to(ROOT): f for top in ("harness", "reports", "ops") for f in _in(ROOT / top)
    }

    def shipped(location: str, slot: str) -> str:
        path = top = Path(location)
        while (top.parent / "__init__.py").is_file():
            top = top.parent
        # It may import the modules and packages beside it, unless it is installed among others.
        beside = [] if top.parent.name.endswith("-packages") else _importable(top.parent)
        for file in (file for each in {top, *beside} for file in _in(each)):
            files[slot / file.relative_to(top.parent)] = file
        return str(slot / path.relative_to(top.parent))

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
            f"the implementation and the code beside it take {size >> 20} MB, and at most "
            f"{_MOST_BYTES >> 20} MB are sent to a cluster: give it a folder of its own"
        )
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", strict_timestamps=False) as archive:
        for name, file in files.items():
            archive.write(file, name, zipfile.ZIP_DEFLATED)
    return buffer.getvalue(), setup


def unpacked(setup: Setup, folder: Path) -> Setup:
    def placed(path: str) -> str:
        return path and str(folder / path)

    implementations = tuple(
        dataclasses.replace(each, path=placed(each.path), root=placed(each.root))
        for each in setup.implementations
    )
    spec_files = tuple(map(placed, setup.spec_files))
    return dataclasses.replace(setup, implementations=implementations, spec_files=spec_files)


def _importable(folder: Path) -> list[Path]:
    return [*folder.glob("*.py"), *(marker.parent for marker in folder.glob("*/__init__.py"))]


def _in(path: Path) -> Iterator[Path]:
    for file in [path] if path.is_file() else path.rglob("*"):
        hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
        if file.suffix in _SUFFIXES and not hidden and file.is_file():
            yield file
