"""Seeing which config each autotuner runs, and making it run a chosen one, on any device.

A config's number is its position in the autotuner's list, from 1. An autotuner tunes once for each
value of its `key` arguments, and the config that it picks is the winner for that key.
"""

import contextlib
import math
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from ...model.faults import ConfigUse

# For each autotuner, its cache of winners under each forced config number.
_CACHES: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def watching_configs(forced: int, for_later_keys: int = 0) -> Iterator[dict[ConfigUse, str]]:
    """Yield a dict that collects the configs that run inside the block, each with its text.

    If `forced` is not 0, each autotuner uses its config of that number. A number past the end of
    the list wraps round to its start. A config that is pruned, or that does not fit the device,
    gives way to the next one, as it would in real tuning.

    `for_later_keys` is a second config number. If it is not 0 either, `forced` applies only to the
    first key that an autotuner meets, and this to the rest. In real tuning, too, keys may differ
    in their winners.
    """
    used: dict[ConfigUse, str] = {}
    if (module := sys.modules.get("triton.runtime.autotuner")) is None:
        yield used
        return
    autotuner = module.Autotuner
    run, prune, bench = autotuner.run, autotuner.prune_configs, autotuner._bench
    has_winner = False
    caches: Any = weakref.WeakKeyDictionary() if for_later_keys else _CACHES

    def watched_run(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Run the autotuner, with a separate cache if a config is forced, and record its choice."""
        real_cache, self.best_config = self.cache, None
        if forced:
            self.cache = caches.setdefault(self, {}).setdefault(forced, {})
        try:
            return run(self, *args, **kwargs)
        finally:
            self.cache = real_cache
            if len(self.configs) > 1 and self.best_config is not None:
                number = _index_of(self, self.best_config) + 1
                pruned = _pruned(self, args, kwargs)
                use = ConfigUse(self.base_fn.__name__, number, len(self.configs), pruned)
                used[use] = _text_of(self.best_config)

    def forced_first(self: Any, *args: Any, **kwargs: Any) -> list[Any]:
        """Prune as usual, and rotate the configs so that the forced one is tried first."""
        nonlocal has_winner
        has_winner, total = False, len(self.configs)
        configs = prune(self, *args, **kwargs)
        number = for_later_keys if for_later_keys and self.cache else forced
        return sorted(configs, key=lambda config: (_index_of(self, config) + 1 - number) % total)

    def until_one_works(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Time configs until one runs, and give the rest an infinite time so that it wins."""
        nonlocal has_winner
        times = [math.inf] * 3 if has_winner else bench(self, *args, **kwargs)
        has_winner |= math.isfinite(times[0] if isinstance(times, Sequence) else times)
        return times

    autotuner.run = watched_run
    if forced:
        autotuner.prune_configs, autotuner._bench = forced_first, until_one_works
    try:
        yield used
    finally:
        autotuner.run, autotuner.prune_configs, autotuner._bench = run, prune, bench


def _pruned(autotuner: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[int, ...]:
    """Return the numbers of the configs that the kernel's own rule drops for these arguments."""
    if not autotuner.early_config_prune:
        return ()
    named = dict(zip(autotuner.arg_names, args, strict=False))
    kept = list(autotuner.early_config_prune(list(autotuner.configs), named, **kwargs))
    return tuple(n for n, config in enumerate(autotuner.configs, 1) if config not in kept)


def _index_of(autotuner: Any, config: Any) -> int:
    """Return a config's index. A config that pruning created is given the last index."""
    indices = (index for index, listed in enumerate(autotuner.configs) if listed == config)
    return next(indices, len(autotuner.configs) - 1)


def _text_of(config: Any) -> str:
    fields = {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}
    return ", ".join(f"{name}={value}" for name, value in fields.items())
