"""`harness nightly`: check and time everything, and compare that with earlier nightly runs.

It first records in the store that an attempt has begun, and replaces the last report with a notice.
A night that crashes then cannot be mistaken for one that passed.
"""

from pathlib import Path
from typing import Any

import msgspec

from ..model.errors import HarnessError
from ..model.settings import Settings
from ..project.config import load_settings
from ..project.implementations import name_of
from ..runs.regression.attempts import AttemptWriter
from ..runs.results.withdrawal import withdraw_report
from .dispatch import import_command


def nightly(as_json: bool, bisect: bool, **flags: Any) -> int:
    """Run the nightly job, bisect its regressions if asked, and return the exit status."""
    settings_error = None
    try:
        settings = load_settings({"profile": "long", "against": ""}, **flags)
    except HarnessError as error:  # the failed night is still noted, in the store of the flags
        given = {name: flags[name] for name in ("impl", "store", "vendor") if flags[name]}
        settings, settings_error = Settings(**given), error
    store = Path(settings.store)
    tonight = AttemptWriter(store, list(map(name_of, settings.impl)), settings.vendor)
    withdraw_report(store, str(tonight.attempt))
    try:
        if settings_error:
            raise settings_error
        jobs = import_command("jobs")
        summaries = jobs.run_jobs("nightly", settings, jobs.stages_of("nightly", settings))
    except HarnessError as error:
        tonight.update(error=str(error))
        withdraw_report(store, str(tonight.attempt))
        raise
    runs = [summary.run for summary in summaries]
    tonight.update(ended=True, devices=tuple(run.header.device for run in runs))
    if not bisect:
        return jobs.conclude(summaries, as_json)
    culprits = import_command("bisect").bisect_after_night(runs, as_json)
    return jobs.conclude(summaries, as_json, culprits=msgspec.to_builtins(culprits))
