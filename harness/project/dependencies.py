"""The files that an implementation or a spec needs, as far as its source says.

These files are hashed into a version, and shipped to a cluster's nodes. A folder of code also holds
settings and credentials, so no file is included merely because it is in that folder. A module is
included if it is imported, and any other file if a string in the code names it.
"""

import ast
import collections
import functools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

_INCLUDE = re.compile(rb'#\s*include\s*"([^"]+)"')
_NATIVE_SUFFIXES = (".cu", ".cuh", ".cpp", ".h")
_FILE_NAME = re.compile(r"[^\s\0]*\.[A-Za-z]\w*")


def top_of(path: Path) -> Path:
    """Return the outermost package that holds `path`, or `path` itself."""
    while (path.parent / "__init__.py").is_file():
        path = path.parent
    return path


def files_under(folder: Path, pattern: str) -> list[Path]:
    """Return the files under `folder` that match `pattern`, apart from hidden ones."""
    files = (file for file in folder.rglob(pattern) if file.is_file())
    return [file for file in files if not _is_hidden(file.relative_to(folder))]


def _is_hidden(relative: Path) -> bool:
    return any(part.startswith(".") and part != ".." for part in relative.parts)


class Dependencies:
    """Finds the files that one implementation or spec needs, by reading its source.

    Parameters:
        path: A .py file or a folder.
        start: The folder that the command was started in, from which the code may import too.
        module: The name that it is imported by, if `path` is the outermost package of that name.
    """

    def __init__(self, path: Path, start: Path, module: str = "") -> None:
        self._path, self._module, self._top = path, module, top_of(path)
        self._is_package = (path / "__init__.py").is_file()
        # The packages beside an installed library are installed too, so they are not included.
        is_installed = self._top.parent.name.endswith("-packages")
        self._only_package = self._top.stem if is_installed else None
        # The folders in which imports are looked up. No file outside them is included.
        self._roots = [self._top.parent, *([] if is_installed else [start])]

    def modules(self) -> set[Path]:
        """Return its own Python files, and those that they import from its folder or `start`."""
        pending, modules = self._entry_modules(), set[Path]()
        while pending:
            if (file := pending.pop()) not in modules and os.path.isfile(file):
                modules.add(file)
                if file.suffix == ".py":
                    pending += self._imported_by(file)
        return modules

    def files(self) -> set[Path]:
        """Return the modules, the files that they name, and the headers that those include."""
        files = self.modules()
        pending = [
            named
            for file in files
            if file.suffix == ".py"
            for named in self._data_files_named_by(file)
        ]
        while pending:
            file = Path(os.path.normpath(pending.pop()))
            inside = [file.relative_to(root) for root in self._roots if file.is_relative_to(root)]
            if inside and not _is_hidden(inside[0]) and file not in files and os.path.isfile(file):
                files.add(file)
                headers = (
                    _INCLUDE.findall(file.read_bytes()) if file.suffix in _NATIVE_SUFFIXES else ()
                )
                for name in map(os.fsdecode, headers):
                    pending += [file.parent / name, *self._package_files_named(name)]
        return files

    def _entry_modules(self) -> list[Path]:
        """Return the modules that are needed whether or not any other imports them."""
        path = self._path
        enclosing_packages = [
            folder / "__init__.py" for folder in path.parents if self._top.parent in folder.parents
        ]
        if self._is_package:  # it may import by computed names, as FlagGems does its back ends
            return [*files_under(path, "*.py"), *files_under(path, "*.so"), *enclosing_packages]
        if "." in self._module:
            return list(self._files_of(self._module.split("."), whole=True))
        return [*(path.glob("*.py") if path.is_dir() else [path]), *enclosing_packages]

    @functools.cached_property
    def _outside_import_pattern(self) -> re.Pattern[bytes]:
        """A quick test for whether a module may import from outside its outermost package."""
        paths = (path for root in self._roots for path in root.iterdir() if path != self._top)
        names = {name for path in paths if (name := path.name.partition(".")[0]).isidentifier()}
        words = "|".join(names) or "$^"
        return re.compile(rf"(import[^\n]*|from\s+)\b({words})\b".encode())

    def _imported_by(self, file: Path) -> Iterator[Path]:
        """Yield the files that a module's imports may run. Some of them may not exist."""
        # All of a library's own modules are included anyway, and parsing thousands takes seconds.
        is_inside = self._is_package and self._path == self._top and file.is_relative_to(self._top)
        if is_inside and not self._outside_import_pattern.search(file.read_bytes()):
            return
        root = next(root for root in self._roots if file.is_relative_to(root))
        package = list(file.relative_to(root).parent.parts)
        for node in ast.walk(_parsed(file)):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield from self._files_of(alias.name.split("."))
            elif isinstance(node, ast.ImportFrom):
                start = package[: len(package) + 1 - node.level] if node.level else []
                module = [*start, *(node.module.split(".") if node.module else ())]
                for alias in node.names:
                    yield from self._files_of([*module, alias.name])
            elif isinstance(node, ast.keyword) and node.arg == "function":  # of a `harness.Op`
                for name in _strings(node):
                    yield from self._files_of(name.split("."))
            elif isinstance(node, ast.Call) and _is_an_import(node.func):
                # A name is "backends.cuda", or the start of f".backends.{vendor}".
                for name in _strings(node):
                    start = package if name.startswith(".") else []
                    parts = [*start, *filter(None, name.split("."))]
                    yield from self._files_of(parts, whole=name.endswith("."))

    def _files_of(self, parts: Sequence[str], whole: bool = False) -> Iterator[Path]:
        """Yield the files that importing a name may run; if `whole`, all those of that package."""
        if not parts or self._only_package not in (None, parts[0]):
            return
        for folder in self._roots:
            for part in parts:
                if not (part.isidentifier() and folder.is_dir()):
                    break
                yield from (folder / f"{part}.py", folder / part / "__init__.py")
                yield from folder.glob(f"{part}.*so")
                folder = folder / part
            else:
                if whole:
                    yield from files_under(folder, "*.py")

    def _package_files_named(self, name: str) -> list[Path]:
        """Return the files of the package at `path` whose own path ends with `name`."""
        files = self._package_files.get(name.rpartition("/")[2], ())
        return [file for file in files if file.as_posix().endswith(f"/{name}")]

    @functools.cached_property
    def _package_files(self) -> dict[str, list[Path]]:
        """All the files of the package at `path`, by file name. It is empty for a non-package."""
        by_name = collections.defaultdict(list)
        for file in files_under(self._path, "*") if self._is_package else ():
            by_name[file.name].append(file)
        return by_name

    def _data_files_named_by(self, file: Path) -> Iterator[Path]:
        """Yield the candidate paths of the data files that the module's string literals name.

        A pattern such as "*.json", or the end of f"{arch}.json", stands for the matching files in
        the folders that the module finds from its own `__file__`.
        """
        tree = _parsed(file)
        if not (names := list(filter(_FILE_NAME.fullmatch, _strings(tree)))):
            return
        f_string_endings = {
            str(node.values[-1].value)
            for node in ast.walk(tree)
            if isinstance(node, ast.JoinedStr) and len(node.values) > 1
            if isinstance(node.values[-1], ast.Constant)
        }
        parent_folders = [
            f for f in file.parents if any(map(f.is_relative_to, self._roots))
        ] + self._roots
        folders = list(_folders_from_file(tree, parent_folders))
        if self._is_package and not folders and b"__file__" in file.read_bytes():
            folders = [file.parent]
        for text in names:
            ending = re.split(r"[*}]|%[sd]", text)[-1]
            is_only_a_suffix = ending == f".{text.rpartition('.')[2]}"
            if ending != text or is_only_a_suffix or text in f_string_endings:
                entries = (entry for folder in folders for entry in folder.iterdir())
                yield from (entry for entry in entries if entry.as_posix().endswith(ending))
            yield from (folder / text.lstrip("/") for folder in (*parent_folders, *folders))
            if self._is_package and file.is_relative_to(self._path):
                yield from self._package_files_named(text.lstrip("/"))


def _parsed(file: Path) -> ast.AST:
    try:
        return ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # whoever imports it reports that
        return ast.parse("")


def _strings(tree: ast.AST) -> set[str]:
    constants = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return {text for text in constants if isinstance(text, str)}


def _is_an_import(function: ast.expr) -> bool:
    name = getattr(function, "attr", getattr(function, "id", ""))
    return name in ("import_module", "__import__")


def _folders_from_file(tree: ast.AST, parent_folders: Sequence[Path]) -> Iterator[Path]:
    """Yield each folder named beside `__file__`, as in `Path(__file__).parent / "tiles"`.

    Each string in the statement is tried as a folder in `parent_folders`, and again in each folder
    that is found. Of a `with` statement, only the context managers are read.
    """
    for statement in ast.walk(tree):
        is_simple = isinstance(statement, ast.stmt) and not hasattr(statement, "body")
        parts = [statement] if is_simple else getattr(statement, "items", ())
        for part in parts:
            if any(getattr(node, "id", "") == "__file__" for node in ast.walk(part)):
                words = [word for text in _strings(part) for word in text.split("/")]
                names = [word for word in words if word.strip(".")]
                pending = [base / name for base in parent_folders for name in names]
                while pending:
                    if os.path.isdir(folder := pending.pop()):
                        yield folder
                        pending += (folder / name for name in names if name != folder.name)
