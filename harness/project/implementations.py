"""Finding, describing and importing an implementation."""

import ast
import dataclasses
import hashlib
import importlib
import importlib.machinery
import importlib.util
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from ..model.errors import HarnessError
from ..model.header import Version
from .needs import Needs

ROOT = Path(__file__).resolve().parents[2]
OURS = "ops"
OUR_PACKAGES = ("harness", "reports", OURS)
COMPILED_ATEN = "torch.compile"  # a peer that has no source: each op's aten call, compiled
OWN_ATEN = "aten"  # another: the device's own PyTorch kernels
BASE = " (base)"  # ends the name of the other side of `--against`
_SOURCES = (".py", ".cu", ".cuh", ".cpp", ".h")


@dataclass(frozen=True)
class Implementation:
    name: str
    path: str  # a file or a package's folder
    module: str = ""  # set if it is imported by name
    root: str = ""  # the folder that its imports start from, if not the current one
    search: tuple[str, ...] = ()  # more such folders

    @property
    def is_users(self) -> bool:
        """Whether it is neither one of ours nor an installed library."""
        return self.name not in (OURS, COMPILED_ATEN, OWN_ATEN) and not is_installed(self.path)

    @property
    def is_aten(self) -> bool:
        return not self.path and self.name.removesuffix(BASE) == OWN_ATEN

    @property
    def start(self) -> Path:
        """The folder that its imports start from."""
        return Path(self.root or Path.cwd())

    def code_hash(self) -> str:
        """Return a hash of its source, and of the user's own modules that it imports."""
        path = Path(self.path)
        own = source_hash(path)
        if is_ours(path) or is_installed(self.path):
            return own
        imported = Needs(path, self.start, self.module).modules()
        others = [file for file in imported if not (file.is_relative_to(path) or is_ours(file))]
        contents = sorted(file.name.encode() + file.read_bytes() for file in others)
        return (
            hashlib.sha256(b"".join([own.encode(), *contents])).hexdigest()[:16] if others else own
        )

    def version(self) -> Version:
        if not self.path:
            return Version()
        path = Path(self.path)
        folder = path if path.is_dir() else path.parent
        if not _git(folder, "ls-files", "--", self.path):
            return Version(self.path, source_hash=self.code_hash())
        dirty = bool(_git(folder, "status", "--porcelain", "--", self.path))
        return Version(self.path, _git(folder, "rev-parse", "HEAD"), dirty, self.code_hash())


def is_ours(path: Path) -> bool:
    return any(path.is_relative_to(ROOT / package) for package in OUR_PACKAGES)


def source_hash(path: Path) -> str:
    is_ops = path == ROOT / OURS
    suffixes = (*_SOURCES, ".json") if is_ops else _SOURCES  # its table of tiles
    files = [path] if path.is_file() else [f for f in path.rglob("*") if f.suffix in suffixes]
    digest = hashlib.sha256()
    for file in sorted(files):
        content = _code_of(file) if is_ops and file.suffix == ".py" else file.read_bytes()
        digest.update(file.relative_to(path).as_posix().encode() + content)
    return digest.hexdigest()[:16]


def _code_of(file: Path) -> bytes:
    """Without lines of comment or docstring, so that those leave the reference runs current."""
    source = file.read_bytes()
    texts = (n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Expr))
    spans = (range(n.lineno - 1, n.end_lineno or 0) for n in texts if type(n.value) is ast.Constant)
    prose = {number for span in spans for number in span}
    lines = (line for number, line in enumerate(source.splitlines()) if number not in prose)
    return b"\n".join(line for line in lines if line.strip()[:1] not in (b"", b"#"))


def _git(folder: Path, *args: str) -> str:
    try:
        done = subprocess.run(["git", "-C", folder, *args], capture_output=True, text=True)
    except OSError:
        return ""
    return done.stdout.strip() if done.returncode == 0 else ""


def name_of(given: str) -> str:
    """The name that results are stored under. Another folder called `ops` is `./ops`."""
    path = Path(given)
    if given == OURS or not (path.suffix == ".py" or "/" in given or given == "."):
        return given
    if path.resolve() == ROOT / OURS:
        return OURS
    stem = path.resolve().name.removesuffix(".py")
    return f"./{stem}" if stem == OURS else stem


def is_installed(path: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)


def resolve(given: Sequence[str], against: str = "") -> list[Implementation]:
    """Find each `--impl`, and last the base of `--against`, without running any of their code."""
    found = [_resolve(one) for one in dict.fromkeys(given)]
    if against:
        if len(found) > 1:
            raise HarnessError("--against takes one --impl: the change to judge")
        base = _resolve(against, "--against")
        # If the base is another checkout, its own root stands in for the current folder.
        inner = Path(os.path.relpath(found[0].path or ".")).parts
        parts = Path(base.path).parts
        root = str(Path(*parts[: -len(inner)])) if inner and parts[-len(inner) :] == inner else ""
        return [found[0], dataclasses.replace(base, name=base.name + BASE, root=root)]
    names = [each.name for each in found]
    return [
        each if names.count(each.name) == 1 else dataclasses.replace(each, name=text)
        for text, each in zip(dict.fromkeys(given), found, strict=True)
    ]


def _resolve(given: str, flag: str = "--impl") -> Implementation:
    if given == OURS:
        return Implementation(OURS, str(ROOT / OURS))
    if given in (COMPILED_ATEN, OWN_ATEN) and not (
        os.path.isdir(given) or os.path.isfile(f"{given}.py")
    ):
        return Implementation(given, "")
    path = Path(os.path.expanduser(given))
    if path.is_dir() or (path.suffix == ".py" and path.is_file()):
        return Implementation(name_of(given), str(path.resolve()))
    parts = given.split(".")
    if path.suffix != ".py" and all(part.isidentifier() for part in parts):
        spec = importlib.machinery.PathFinder.find_spec(parts[0], [str(Path.cwd())])
        if spec := spec or importlib.util.find_spec(parts[0]):
            place = next(iter(spec.submodule_search_locations or [str(spec.origin)]))
            return Implementation(given, str(place), module=given)
    raise HarnessError(f"{flag} {given}: no such .py file, folder or module")


class _UsersOps:
    """Lets the user's `import ops` find theirs, even a bare folder, which would lose to ours."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        if name != OURS:
            return None
        others = [entry for entry in sys.path if Path(entry).resolve() != ROOT]
        for entry in others:
            if spec := importlib.machinery.PathFinder.find_spec(name, [entry]):
                if spec.origin is None:  # or its folders are looked up again, ours among them
                    spec.submodule_search_locations = list(spec.submodule_search_locations or [])
                return spec
        return None


def load(implementation: Implementation) -> ModuleType:
    if _UsersOps not in sys.meta_path:
        sys.meta_path.insert(0, _UsersOps)  # type: ignore[arg-type]
    if not implementation.path:
        return importlib.import_module("torch" if implementation.is_aten else "torch._dynamo")
    if implementation.path == str(ROOT / OURS):
        return import_path(implementation.path, private=True)
    sys.path[:0] = [str(implementation.start), *implementation.search]
    if implementation.module:
        return importlib.import_module(implementation.module)
    return import_path(implementation.path)


def import_path(location: str, private: bool = False) -> ModuleType:
    """Import a file or folder: under its own name if that is free, so that it may import itself."""
    path = top = Path(location)
    while (top.parent / "__init__.py").is_file():
        top = top.parent
    name, inside = top.name.removesuffix(".py"), path.relative_to(top).with_name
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
        else:  # a bare folder offers the functions of all its files
            for file in sorted(top.glob("*.py")):
                part = vars(importlib.import_module(f"{name}.{file.stem}"))
                vars(module).update({k: v for k, v in part.items() if callable(v) or k.isupper()})
    parts = () if path == top else inside(path.stem).parts
    return importlib.import_module(".".join([name, *parts]))
