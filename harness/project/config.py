"""Settings: flags first, then `[tool.harness]` of the nearest pyproject.toml, then defaults."""

import copy
import difflib
import functools
import os
import re
import sys
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from ..model.case import ATEN, FLOAT8S, FLOATS, INTEGERS, PROMISES
from ..model.errors import HarnessError
from ..model.faults import CLASSES
from ..model.settings import DEFAULT_IMPL, PROFILES, Settings
from .textfiles import read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_DTYPE_NAMES = {name: name for name in FLOATS + INTEGERS + FLOAT8S} | {
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "float": "float32",
    "fp64": "float64",
    "double": "float64",
    "long": "int64",
}
# The pairs of settings that may not both be given.
_INCOMPATIBLE = (
    ("cases", "shape"),
    ("devices", "ray"),
    ("failed", "cases"),
    ("failed", "shape"),
    ("failed", "against"),
    ("exitfirst", "against"),
)
# For each flag, the keys of pyproject.toml that are ignored when the flag is given.
_OVERRIDES = {
    "failed": ("cases", "shape", "dim"),
    "shape": ("cases",),
    "cases": ("shape", "dim"),
    "ray": ("devices",),
    "devices": ("ray",),
}
_MAX_BYTES = 4 * 2**20  # of a pyproject.toml


def one_of(what: str, given: Any, known: Collection[str]) -> str:
    """Return `given` if it is in `known`, and else raise HarnessError with a suggestion.

    For example, `one_of("profile", "quik", PROFILES)` says "no profile 'quik'; did you mean quick?"
    """
    if isinstance(given, str) and given in known:
        return given
    close = difflib.get_close_matches(str(given), known, 1)
    advice = f"did you mean {close[0]}?" if close else f"there are {', '.join(list(known)[:60])}"
    raise HarnessError(f"no {what} {given!r}; {advice}")


def dtype_named(given: Any) -> str:
    """Return the name of a dtype, as in "float16" for `torch.half`, "fp16" or "half"."""
    name = str(given).strip().lower().removeprefix("torch.")
    return _DTYPE_NAMES.get(name) or one_of("dtype", given, FLOATS + INTEGERS)


def op_named(given: str) -> str:
    """Return the harness's name of an op, as in "aten::relu" for "torch.ops.aten.relu.default"."""
    name = re.sub(r"^(torch\.ops\.)?aten\.", ATEN, given)
    return name.removesuffix(".default") if name.startswith(ATEN) else name


def names_in(given: Iterable[str] | None) -> list[str]:
    """Return the values of a repeatable flag, each of which may hold several, split by commas."""
    return [part.strip() for item in given or () for part in item.split(",")]


def load_settings(defaults: Mapping[str, Any] | None = None, /, **flags: Any) -> Settings:
    """Return the validated settings.

    Parameters:
        defaults: A command's own values, which override pyproject.toml but not the flags.
        flags: The command line, by setting. A flag that is None, empty or False was not given.
    """
    given = {name: value for name, value in flags.items() if value or type(value) in (int, float)}
    overridden = {key for name in given for key in _OVERRIDES.get(name, ())}
    from_file = {name: value for name, value in _from_pyproject().items() if name not in overridden}
    merged = {**from_file, **(defaults or {}), **given}
    for name in ("op", "dtype", "fail_on"):
        if name in merged:
            merged[name] = names_in(merged[name])
    if "op" in merged:
        merged["op"] = [op_named(name) for name in merged["op"]]
    fields: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in merged.items()}
    settings = Settings(**fields)
    _validate(settings)
    return msgspec.structs.replace(settings, dtype=tuple(map(dtype_named, settings.dtype)))


def _validate(settings: Settings) -> None:
    """Raise HarnessError if a setting is invalid or two settings conflict."""
    one_of("profile", settings.profile, PROFILES)
    for name in settings.fail_on:
        one_of("class of fault", name, CLASSES)
    non_negative = settings.jobs >= 0 and settings.budget >= 0 and 0 <= settings.seed < 2**63
    if not (settings.timeout > 0 and non_negative):
        raise HarnessError(
            "timeout must be above 0, and jobs, budget and seed must not be negative"
        )
    for first, second in _INCOMPATIBLE:
        if getattr(settings, first) and getattr(settings, second):
            raise HarnessError(f"--{first} and --{second} do not go together")
    if settings.dim and not settings.shape:
        raise HarnessError("--dim needs --shape")


def stored_settings(stored: Settings, **flags: Any) -> Settings:
    """Return the settings that a run began with, overridden by `flags`."""
    return load_settings(msgspec.structs.asdict(stored), **flags)


@functools.lru_cache(maxsize=1)  # `assert_matches` reads the settings at each call
def _harness_table(pyproject: str) -> Any:
    """Return the table `[tool.harness]`, given the text of a pyproject.toml."""
    return tomllib.loads(pyproject).get("tool", {}).get("harness", {})


def _from_pyproject() -> dict[str, Any]:
    """Return the settings in the nearest pyproject.toml at or above the current folder."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (path := folder / "pyproject.toml").is_file():
            try:
                table = copy.deepcopy(_harness_table(read_text(path, _MAX_BYTES)))
                return {k.replace("-", "_"): _setting(k, v, folder) for k, v in table.items()}
            except (OSError, ValueError, AttributeError, HarnessError) as error:
                raise HarnessError(f"{path}: {error}") from error
    return {}


def _setting(key: str, value: Any, folder: Path) -> Any:
    """Return the validated value of one key of `[tool.harness]`. Paths are relative to `folder`."""
    names = [name.replace("_", "-") for name in Settings.__struct_fields__]
    name = one_of("[tool.harness] setting", key.replace("_", "-"), names).replace("-", "_")
    value = str(value) if name == "dim" else value
    if isinstance(getattr(Settings(), name), tuple) and not isinstance(value, list):
        value = [value]
    try:
        msgspec.convert({name: value}, Settings)
    except msgspec.ValidationError as error:
        raise HarnessError(f"[tool.harness] {key} cannot be {value!r}") from error
    if name in ("impl", "spec"):  # the default implementation and a module are not paths
        return [
            str(folder / v) if v != DEFAULT_IMPL and (folder / v).exists() else v for v in value
        ]
    # `cases` and `against` may name other things, such as a run. They are paths only if they exist.
    is_path = name in ("store", "known_failures_file") or (
        name in ("cases", "against") and value and (folder / value).exists()
    )
    return str(folder / value) if is_path else value


def cache_folder() -> Path:
    """Return the harness's folder in the user's cache."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "triton-op-harness")
    return folder.resolve()  # when a worker has a temporary HOME, this folder is a link


def promises_named(names: Iterable[Any]) -> tuple[str, ...]:
    """Return the names if each is a property that a user may promise, such as "deterministic".

    Raises HarnessError for any other name.
    """
    return tuple(one_of("invariant", name, sorted({*PROMISES.values()})) for name in names)
