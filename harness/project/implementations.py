"""Finding, describing and importing an implementation: the code under test, named by `--impl`."""

import ast
import dataclasses
import hashlib
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from ..model.errors import HarnessError
from ..model.header import Version
from ..model.settings import DEFAULT_IMPL
from .dependencies import Dependencies
from .worktrees import git

ROOT = Path(__file__).resolve().parents[2]
_DEFAULT_PATH = ROOT / DEFAULT_IMPL
OUR_PACKAGES = ("harness", "reports", DEFAULT_IMPL)

# Two implementations have no source of their own, and are there to be compared with.
COMPILED_ATEN = "torch.compile"  # each op's aten call, compiled
EAGER_ATEN = "aten"  # the device's own PyTorch kernels

BASE = " (base)"  # ends the name of the older version, which `--against` names
_SOURCE_SUFFIXES = (".py", ".cu", ".cuh", ".cpp", ".h")


@dataclass(frozen=True)
class Implementation:
    """The code that an `--impl` names, as in `Implementation("mine", "/home/me/mine.py")`."""

    name: str  # the name under which its results are stored
    path: str  # a file or a package's folder; empty for `aten` and `torch.compile`
    module: str = ""  # set if it is imported by name
    root: str = ""  # the folder that its imports start from, if not the current one
    search: tuple[str, ...] = ()  # more folders to put on `sys.path`
    is_base: bool = False  # whether it is the older version in `--against` or in a bisection

    @property
    def is_default(self) -> bool:
        """Whether it is the package of built-in kernels, which runs when there is no `--impl`."""
        return self.name == DEFAULT_IMPL

    @property
    def is_users(self) -> bool:
        """Whether it is the user's code, and not `ops`, PyTorch or an installed library."""
        is_pytorch = self.name in (COMPILED_ATEN, EAGER_ATEN)
        return not (self.is_default or is_pytorch or is_installed(self.path))

    @property
    def is_aten(self) -> bool:
        return not self.path and self.name.removesuffix(BASE) == EAGER_ATEN

    @property
    def start(self) -> Path:
        """The folder that its imports start from."""
        return Path(self.root or Path.cwd())

    def code_hash(self) -> str:
        """Return a hash of its source, and of the user's own modules that it imports."""
        path = Path(self.path)
        digest = source_hash(path)
        if is_ours(path) or is_installed(self.path):
            return digest
        imported = Dependencies(path, self.start, self.module).modules()
        outside = [file for file in imported if not (file.is_relative_to(path) or is_ours(file))]
        if not outside:
            return digest
        contents = sorted(file.name.encode() + file.read_bytes() for file in outside)
        return hashlib.sha256(b"".join([digest.encode(), *contents])).hexdigest()[:16]

    def version(self) -> Version:
        """Return its hash and, if git tracks it, its commit."""
        if not self.path:
            return Version()
        path = Path(self.path)
        folder = path if path.is_dir() else path.parent
        if not _git(folder, "ls-files", "--", self.path):
            return Version(self.path, source_hash=self.code_hash())
        dirty = bool(_git(folder, "status", "--porcelain", "--", self.path))
        return Version(self.path, _git(folder, "rev-parse", "HEAD"), dirty, self.code_hash())


def is_ours(path: Path) -> bool:
    """Return whether the path is inside a package that is installed with the harness."""
    return any(path.is_relative_to(ROOT / package) for package in OUR_PACKAGES)


def source_hash(path: Path) -> str:
    """Return a hash of a file, or of the source files under a folder.

    For the built-in kernels it also covers their JSON table of tiles, and ignores comments and
    docstrings, so that editing those leaves the shipped reference runs current.
    """
    is_default = path == _DEFAULT_PATH
    suffixes = (*_SOURCE_SUFFIXES, ".json") if is_default else _SOURCE_SUFFIXES
    files = [path] if path.is_file() else [f for f in path.rglob("*") if f.suffix in suffixes]
    digest = hashlib.sha256()
    for file in sorted(filter(Path.is_file, files)):  # an editor's lock may be a broken link
        content = file.read_bytes()
        if is_default and file.suffix == ".py":
            content = _without_prose(content)
        digest.update(file.relative_to(path).as_posix().encode() + content)
    return digest.hexdigest()[:16]


def _without_prose(source: bytes) -> bytes:
    """Return Python source without its docstrings, comment lines and blank lines."""
    docstring_lines: set[int] = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            docstring_lines.update(range(node.lineno, (node.end_lineno or 0) + 1))
    return b"\n".join(
        line
        for number, line in enumerate(source.splitlines(), 1)
        if number not in docstring_lines and line.strip()[:1] not in (b"", b"#")
    )


def _git(folder: Path, *args: str) -> str:
    """Return the output of a git command, or "" if it fails."""
    try:
        return git(folder, *args)
    except HarnessError:
        return ""


def name_of(given: str) -> str:
    """Return the name that the results of an `--impl` are stored under.

    A user's file or folder that has the default implementation's name gets "./" before it.
    """
    path = Path(given)
    if not (path.suffix == ".py" or "/" in given or given == "."):
        return given
    if path.resolve() == _DEFAULT_PATH:
        return DEFAULT_IMPL
    stem = path.resolve().name.removesuffix(".py")
    return f"./{stem}" if stem == DEFAULT_IMPL else stem


def is_installed(path: str) -> bool:
    """Return whether the path lies among Python's installed packages."""
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)


def resolve(given: Sequence[str], against: str = "") -> list[Implementation]:
    """Find each `--impl`, and then the older version of `--against`, without running them."""
    given = list(dict.fromkeys(given))
    impls = [_resolve(text) for text in given]
    if against:
        if len(impls) > 1:
            raise HarnessError("--against takes one --impl: the change to judge")
        return [impls[0], _as_base(_resolve(against, "--against"), impls[0])]
    # Implementations that would share a name are stored under what the user typed.
    names = [impl.name for impl in impls]
    return [
        impl if names.count(impl.name) == 1 else dataclasses.replace(impl, name=text)
        for text, impl in zip(given, impls, strict=True)
    ]


def _as_base(base: Implementation, change: Implementation) -> Implementation:
    """Return `base` marked as the older version, with which `change` is compared.

    If it is the same file or folder in another checkout, its imports start from that checkout.
    """
    relative = Path(os.path.relpath(change.path or ".")).parts
    parts, root = Path(base.path).parts, ""
    if relative and parts[-len(relative) :] == relative:
        root = str(Path(*parts[: -len(relative)]))
    return dataclasses.replace(base, name=base.name + BASE, root=root, is_base=True)


def _resolve(given: str, flag: str = "--impl") -> Implementation:
    """Return the implementation that a built-in name, file, folder or module name refers to."""
    if given == DEFAULT_IMPL:
        return Implementation(given, str(_DEFAULT_PATH))
    names_a_users_path = os.path.isdir(given) or os.path.isfile(f"{given}.py")
    if given in (COMPILED_ATEN, EAGER_ATEN) and not names_a_users_path:
        return Implementation(given, "")
    path = Path(os.path.expanduser(given))
    if path.is_dir() or (path.suffix == ".py" and path.is_file()):
        return Implementation(name_of(given), str(path.resolve()))
    parts = given.split(".")
    if path.suffix != ".py" and all(part.isidentifier() for part in parts):
        spec = importlib.machinery.PathFinder.find_spec(parts[0], [str(Path.cwd())])
        if spec := spec or importlib.util.find_spec(parts[0]):
            location = next(iter(spec.submodule_search_locations or [str(spec.origin)]))
            return Implementation(given, str(location), module=given)
    raise HarnessError(f"{flag} {given}: no such .py file, folder or module")


class _UsersPackageFinder:
    """Lets the user import a package of their own that has the default implementation's name.

    Without this finder, a folder with no `__init__.py` would lose to the installed package.
    """

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        """Find a package named `ops` on `sys.path`, anywhere but in the harness's own folder."""
        if name != DEFAULT_IMPL:
            return None
        others = [entry for entry in sys.path if Path(entry).resolve() != ROOT]
        for entry in others:
            if spec := importlib.machinery.PathFinder.find_spec(name, [entry]):
                if spec.origin is None:  # freeze its folders, or ours would be found again
                    spec.submodule_search_locations = list(spec.submodule_search_locations or [])
                return spec
        return None


def load(implementation: Implementation) -> ModuleType:
    """Import an implementation. This runs the user's code, so it belongs in a worker."""
    if _UsersPackageFinder not in sys.meta_path:
        sys.meta_path.insert(0, _UsersPackageFinder)  # type: ignore[arg-type]
    if not implementation.path:
        return importlib.import_module("torch" if implementation.is_aten else "torch._dynamo")
    if implementation.path == str(_DEFAULT_PATH):
        return import_path(implementation.path, private=True)
    sys.path[:0] = [str(implementation.start), *implementation.search]
    if implementation.module:
        return importlib.import_module(implementation.module)
    return import_path(implementation.path)


def import_path(location: str, private: bool = False) -> ModuleType:
    """Import a file or folder, through the outermost package that holds it.

    That package gets its own name if the name is free, so that it can import itself. If the name is
    taken, or `private` is set, it gets a name made from its path.
    """
    # Repro scripts carry a copy of this function, so it uses nothing else of the harness.
    path = top = Path(location)
    while (top.parent / "__init__.py").is_file():
        top = top.parent
    name = top.name.removesuffix(".py")
    if not private:
        sys.path.insert(0, str(top.parent))
    if private or name in sys.modules or not name.isidentifier():
        name = "_harness_" + "".join(c if c.isalnum() else "_" for c in str(top))
    if name not in sys.modules:
        source = top / "__init__.py" if top.is_dir() else top
        spec = importlib.util.spec_from_file_location(name, source)
        assert spec and spec.loader
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        if source.is_file():
            spec.loader.exec_module(module)
        else:  # a folder with no __init__.py offers the functions and constants of all its files
            for file in sorted(top.glob("[!.]*.py")):
                names = vars(importlib.import_module(f"{name}.{file.stem}"))
                vars(module).update({k: v for k, v in names.items() if callable(v) or k.isupper()})
    parts = () if path == top else path.relative_to(top).with_name(path.stem).parts
    return importlib.import_module(".".join([name, *parts]))
