"""Packing the harness, the implementations and the specs for a machine that has none of them.

A worker's `Setup` holds their paths, and perhaps that of a folder of captured calls, which were
recorded from a user's program with their tensors.
"""

import dataclasses
import functools
import io
import os
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from reports.groups import abbreviated_list

from ...model.errors import HarnessError
from ...model.settings import DEFAULT_IMPL
from ...project.dependencies import Dependencies, files_under, top_of
from ...project.implementations import OUR_PACKAGES, ROOT, Implementation, is_ours
from ...project.problem_files import is_described_problem
from ..setup import Setup

_MAX_BYTES = 64 * 2**20  # the most that is sent, before compression
_MAX_NAMED = 20  # the most Python modules that `described` lists by name
_OUR_SUFFIXES = (".py", ".jinja", ".json")
_CAPTURED_SUFFIXES = (".json", ".safetensors")


class Package(NamedTuple):
    """What is sent to a node."""

    archive: bytes  # a zip
    setup: Setup  # with paths relative to where the archive is unpacked
    users_files: list[Path]  # the files in the archive that are not the harness's


@functools.cache
def _needed(path: Path, start: Path, module: str) -> set[Path]:
    """Return the files that the code at `path` needs. Finding them is slow, and done repeatedly."""
    return Dependencies(path, start, module).files()


def pack(setup: Setup) -> Package:
    """Zip the harness, and the implementations and specs of `setup` with all that they import."""
    our_files = (file for top in OUR_PACKAGES for file in files_under(ROOT / top, "*"))
    files = {file.relative_to(ROOT): file for file in our_files if file.suffix in _OUR_SUFFIXES}
    users_files = set[Path]()
    # Such a `--spec` is a benchmark's problem, as JSON, YAML or a folder, and no Python file.
    for file in filter(is_described_problem, map(Path, setup.spec_files)):
        raise HarnessError(
            f"--spec {file} cannot be sent to a cluster; `harness grade` can send it"
        )

    def add_to_archive(
        path: Path, subfolder: str, start: Path, module: str = ""
    ) -> tuple[str, str]:
        """Add `path` and the files that it needs to the archive, under the folder `subfolder`.

        `start` is the folder that its imports start from, and `module` is the name that it is
        imported by, if any. Return where `path` and `start` are inside the archive.
        """
        needed = {file for file in _needed(path, start, module) if not is_ours(file)}
        # `top_of` gives the outermost package that holds the path.
        package_parent = top_of(path).parent
        if module and all(file.is_relative_to(package_parent) for file in needed):
            start = package_parent  # it was found on `sys.path`, and needs nothing from `start`
        common_root = Path(os.path.commonpath([package_parent, start]))
        files.update({subfolder / file.relative_to(common_root): file for file in needed})
        users_files.update(needed)
        return str(subfolder / path.relative_to(common_root)), str(
            subfolder / start.relative_to(common_root)
        )

    def add_implementation(implementation: Implementation, subfolder: str) -> Implementation:
        """Ship an implementation, and return it with its paths inside the archive."""
        if not implementation.path or implementation.path == str(ROOT / DEFAULT_IMPL):
            return dataclasses.replace(implementation, path=implementation.path and DEFAULT_IMPL)
        path, root = add_to_archive(
            Path(implementation.path), subfolder, implementation.start, implementation.module
        )
        return dataclasses.replace(implementation, path=path, root=root)

    setup = dataclasses.replace(
        setup,
        implementations=tuple(
            add_implementation(impl, f"impl{i}") for i, impl in enumerate(setup.implementations)
        ),
        spec_files=tuple(
            add_to_archive(Path(file), f"spec{i}", Path.cwd())[0]
            for i, file in enumerate(setup.spec_files)
        ),
    )
    if setup.captured:  # a run gets this far only if the user has agreed to share the tensors
        folder = Path(setup.captured)
        captured = [file for file in folder.rglob("*") if file.suffix in _CAPTURED_SUFFIXES]
        files.update({"captured" / file.relative_to(folder): file for file in captured})
        users_files.add(folder)
        setup = dataclasses.replace(setup, captured="captured")
    if (size := sum(file.stat().st_size for file in files.values())) > _MAX_BYTES:
        raise HarnessError(
            f"the implementation and what it imports take {size >> 20} MB, and at most "
            f"{_MAX_BYTES >> 20} MB are sent to a cluster: install the larger part on the nodes"
        )
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", strict_timestamps=False) as archive:
        for name, file in files.items():
            archive.write(file, name, zipfile.ZIP_DEFLATED)
    return Package(buffer.getvalue(), setup, sorted(users_files))


def unpacked(setup: Setup, folder: Path) -> Setup:
    """Return a package's `setup` with its paths pointing into `folder`, where it is unpacked."""

    def placed(path: str) -> str:
        return path and str(folder / path)

    implementations = tuple(
        dataclasses.replace(
            implementation, path=placed(implementation.path), root=placed(implementation.root)
        )
        for implementation in setup.implementations
    )
    spec_files = tuple(map(placed, setup.spec_files))
    return dataclasses.replace(
        setup,
        implementations=implementations,
        spec_files=spec_files,
        captured=placed(setup.captured),
    )


def described(files: Collection[Path]) -> str:
    """Return a line that names each data file that was sent, and the first few Python modules."""
    paths = sorted(os.path.relpath(file) for file in files)
    data = [path for path in paths if not path.endswith(".py")]
    modules = abbreviated_list([path for path in paths if path.endswith(".py")], _MAX_NAMED)
    return f"Sent to the cluster: {', '.join(filter(None, ['the harness', modules, *data]))}."
