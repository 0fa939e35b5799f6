"""The files that an implementation or a spec needs, as far as its source says.

A folder of code also holds settings and credentials, so nothing is taken for lying there. A module
is taken if it is imported, and any other file if a string in the code names it.
"""

import ast
from collections.abc import Iterator
from pathlib import Path

_NATIVE = (".cu", ".cuh", ".cpp", ".h", ".so")
_DATA = (".jinja", ".json", ".yaml", ".yml", ".toml", ".csv", ".txt", ".pt", ".npy", *_NATIVE)


def top_of(path: Path) -> Path:
    """Return the outermost package that holds `path`, or `path` itself."""
    while (path.parent / "__init__.py").is_file():
        path = path.parent
    return path


def files_under(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    return [
        file
        for file in folder.rglob("*")
        if file.suffix in suffixes and file.is_file()
        if not any(part.startswith(".") for part in file.relative_to(folder).parts)
    ]


def needed_by(path: Path) -> set[Path]:
    """Return the files for a .py file or a folder. They all lie beside or within its `top_of`."""
    top = top_of(path)
    is_package = (path / "__init__.py").is_file()
    # A package may import its own modules by computed names, as FlagGems does its back ends.
    own = files_under(path, (".py",)) if is_package else [*path.glob("*.py")] or [path]
    waiting, needed = [*own, *_packages_above(path, top.parent)], set[Path]()
    while waiting:
        if (file := waiting.pop()) in needed or not file.is_file():
            continue
        needed.add(file)
        if file.suffix == ".py":
            tree = _parsed(file)
            waiting += (each for name in _imports(tree, file, top) for each in _module(name, top))
            waiting += _named_files(tree, file, path if is_package else file, top.parent)
    return needed


def _parsed(file: Path) -> ast.AST:
    try:
        return ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # whoever imports it reports that
        return ast.parse("")


def _strings(tree: ast.AST) -> set[str]:
    constants = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return {text for text in constants if isinstance(text, str) and 0 < len(text) < 200}


def _packages_above(path: Path, root: Path) -> list[Path]:
    return [folder / "__init__.py" for folder in path.parents if root in folder.parents]


def _imports(tree: ast.AST, file: Path, top: Path) -> Iterator[list[str]]:
    """Yield each name that may be a module, as its parts from the folder that holds `top`."""
    package = list(file.relative_to(top.parent).parent.parts)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else []
            module = [*start, *(node.module.split(".") if node.module else ())]
            yield from ([*module, alias.name] for alias in node.names)
        elif isinstance(node, ast.Call) and "import" in ast.unparse(node.func):
            for name in _strings(node):  # as in importlib.import_module("kernels.softmax")
                yield [*(package if name.startswith(".") else ()), *name.strip(".").split(".")]


def _module(parts: list[str], top: Path) -> Iterator[Path]:
    """Yield the files that importing it may run. An installed package's neighbours are left out."""
    if not parts or (top.parent.name.endswith("-packages") and parts[0] != top.stem):
        return
    folder = top.parent
    for part in parts:
        if not part.isidentifier():
            return
        yield from (folder / f"{part}.py", folder / part / "__init__.py")
        yield from folder.glob(f"{part}.*so")
        if not (folder := folder / part).is_dir():
            return


def _named_files(tree: ast.AST, file: Path, own: Path, root: Path) -> Iterator[Path]:
    """Yield the data that strings name: beside the module, in a folder that it names, or above.

    A string such as "*.json", or the end of f"{arch}.json", stands for all such files, but only in
    the implementation's own package or in a folder that the module names.
    """
    strings = _strings(tree)
    if not (names := [text for text in strings if text.endswith(_DATA)]):
        return
    homes = [folder for folder in file.parents if folder.is_relative_to(root)]
    words = {part for text in strings for part in text.split("/") if part.isidentifier()}
    named = [home / word for home in homes for word in words if (home / word).is_dir()]
    named = [folder for folder in named if not (folder / "__init__.py").is_file()]
    is_own = own.is_dir() and file.is_relative_to(own)
    searched = [*named, *([own] if is_own else ())]
    for name in names:
        ending = name.rpartition("*")[2].lstrip("/")
        exact = [(home / name).resolve() for home in homes]
        found = [each for each in exact if each.is_file() and each.is_relative_to(root)]
        yield from found or (
            each
            for folder in searched
            for each in files_under(folder, _DATA)
            if each.as_posix().endswith(ending)
        )
