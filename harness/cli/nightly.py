"""`harness nightly`. It notes that a night has begun before it does anything that may die."""

from pathlib import Path
from typing import Any

from ..model.errors import HarnessError
from ..model.settings import Settings
from ..project.config import load_settings
from ..project.implementations import name_of
from ..runs.regression.attempts import Tonight
from ..runs.results.withdrawal import withdraw
from .loading import imported


def nightly(as_json: bool, bisect: bool, **flags: Any) -> int:
    refusal = None
    try:
        settings = load_settings({"profile": "long", "against": ""}, **flags)
    except HarnessError as error:
        given = {name: flags[name] for name in ("impl", "store", "vendor") if flags[name]}
        settings, refusal = Settings(**given), error
    store = Path(settings.store)
    tonight = Tonight(store, list(map(name_of, settings.impl)), settings.vendor)
    withdraw(store, str(tonight.attempt))
    try:
        if refusal:
            raise refusal
        jobs = imported("jobs")
        answers, runs = jobs.carried_out("nightly", settings, jobs.stages_of("nightly", settings))
    except HarnessError as error:
        tonight.update(error=str(error))
        withdraw(store, str(tonight.attempt))
        raise
    tonight.update(ended=True, devices=tuple(run.header.device for run in runs))
    found = {"culprits": imported("bisect").after_night(runs, as_json)} if bisect else {}
    return jobs.conclude(answers, runs, as_json, **found)
