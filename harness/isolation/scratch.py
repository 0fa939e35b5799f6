"""A scratch home folder for users' code, so that a check leaves no trace in their tools.

Libraries keep their autotuning results under the home folder, and production reads them. In a
check, an autotuner's trials are cut short, share the GPU with other workers or, in the interpreter,
have invented times. So users' code gets a home of its own, in which no hidden file or folder of the
real one exists, except for the caches of compilers and downloads. Visible files and folders are
linked, so that `~/data` is still found.
"""

import contextlib
import functools
import os
import site
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..project.config import cache_folder

# The hidden folders that stay shared, relative to the home folder and to its cache folder.
_SHARED_IN_HOME = (".nv", ".cupy", ".ccache", ".deep_gemm", ".tilelang", ".pyenv", ".conda")
_SHARED_IN_CACHE = ("torch", "huggingface", "flashinfer", "ccache", "comgr", "tvm-ffi")
# A variable such as FLAGGEMS_CACHE_DIR is sent to the scratch home, unless it starts with one of
# these.
_SHARED_VARIABLES = ("TRITON_", "TORCHINDUCTOR_", "CUPY_", "DG_JIT_", "TILELANG_", "NUMBA_")
# These variables are removed, since they would point outside the scratch home.
_UNSET = ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME", "FLAGGEMS_DB_URL")


def make_home(folder: Path) -> dict[str, str]:
    """Fill the empty `folder`, and return this process's environment with that as its home."""
    home, harness_cache = Path.home(), cache_folder()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")
    extensions = cache / "torch_extensions"
    links = {path.name: path for path in home.glob("[!.]*")}
    links |= {name: home / name for name in _SHARED_IN_HOME}
    links |= {f".cache/{name}": cache / name for name in _SHARED_IN_CACHE}
    links[f".cache/{harness_cache.name}"] = harness_cache
    # An extension takes minutes to build, so workers share even the first build.
    links[".cache/torch_extensions"] = (
        extensions if extensions.is_dir() else harness_cache / "built"
    )
    with contextlib.suppress(OSError):  # a home that cannot be written has nothing to share
        (harness_cache / "built").mkdir(parents=True, exist_ok=True)
    (folder / ".cache").mkdir()
    for name, target in links.items():
        if os.path.exists(target):
            (folder / name).symlink_to(target)

    environment = {name: value for name, value in os.environ.items() if name not in _UNSET}
    for name in {*environment, "HELION_CACHE_DIR"}:  # Helion's default is inside Inductor's cache
        if name.endswith("_CACHE_DIR") and not name.startswith(_SHARED_VARIABLES):
            environment[name] = str(folder / ".cache" / name.lower())
    triton_cache = Path(os.environ.get("TRITON_HOME") or home, ".triton", "cache")
    defaults = {"TRITON_CACHE_DIR": str(triton_cache), "PYTHONUSERBASE": site.getuserbase()}
    return {**defaults, **environment, "HOME": str(folder)}


def use_environment(environment: dict[str, str]) -> None:
    """Replace this process's environment variables by exactly these."""
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment)


@functools.cache
def _process_temp_folder() -> tempfile.TemporaryDirectory[str]:
    """Return a folder that lasts as long as the process, since libraries remember their paths."""
    return tempfile.TemporaryDirectory(prefix="harness-home-", ignore_cleanup_errors=True)


@contextlib.contextmanager
def scratch_home() -> Iterator[None]:
    """Give this process a scratch home folder inside the block.

    Afterwards the environment is restored, except for variables that the block itself has set.
    """
    before = dict(os.environ)
    use_environment(during := make_home(Path(tempfile.mkdtemp(dir=_process_temp_folder().name))))
    try:
        yield
    finally:
        use_environment(before | dict(os.environ.items() - during.items()))
