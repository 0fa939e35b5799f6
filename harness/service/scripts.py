"""Running a repro script in a worker that has loaded no user's code and patched nothing."""

import os
import runpy
import sys
import traceback

from .requests import RunScript


def _status_of(path: str) -> int:
    """Run a script as `__main__`, and return the exit status that Python would."""
    try:
        runpy.run_path(path, run_name="__main__")
    except SystemExit as ended:
        return ended.code if isinstance(ended.code, int) else int(ended.code is not None)
    except Exception:
        traceback.print_exc()
        return 1
    return 0


class ScriptRunner:
    """A server that answers only `RunScript`."""

    def __init__(self, *_: object) -> None:
        pass

    def answer(self, request: RunScript) -> int:
        pid, status = os.getpid(), _status_of(request.path)
        if os.getpid() != pid:  # the script has forked, and this is the child
            sys.stderr.flush()
            os._exit(status)
        return status
