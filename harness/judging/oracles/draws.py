"""Statistical tests of a sampler's draws against a known distribution.

The distribution turns the results of a call into independent, identically distributed values, so
one set of tests serves every sampler. Each test bounds its probability of a false alarm by ALPHA,
through the bounds of Chernoff and Bernstein. A case makes fewer than 1,000 tests, so a run of
10,000 cases raises a false alarm less than once in 10^6. Repro scripts carry a copy of this module,
so it needs only torch and `randomness`.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .randomness import ALPHA, Complaint, Sampler, SeededCalls, correlations, worst_correlation

# A correct sampler may start from a 23-bit uniform and a fast logarithm, which move any
# probability by up to this much.
RESOLUTION = 2.0**-20
FULL_BITS = 22  # the random bits that a draw in float32 or float64 has at least
PIECE = 2**24  # the number of draws that are processed at once
_WANTED_DRAWS = 2**16  # a small case is called repeatedly to approach this many
_MAX_REPLAYED = 2**15  # a call with more draws is not repeated to test seeding, which is expensive
_SINGLE_CALL = 2**28  # a call with this many draws is not repeated
_MAX_CORRELATED = 2**18  # draws of a call that are tested at every lag
_TAILS = [2.0**-k for k in range(7, 25)]
_QUANTILES = [*_TAILS, *(k / 64 for k in range(1, 64)), *(1 - tail for tail in _TAILS)]


class Draws(NamedTuple):
    """The draws of one call, as independent values that all follow one distribution."""

    values: torch.Tensor  # one-dimensional
    bits: float  # the least number of random bits in a value; 0 if equal values prove nothing
    total_bits: float  # -log2 of the probability that another call gives the same results
    slack: float = RESOLUTION  # how far rounding may move any cumulative probability
    impossible: Complaint | None = None  # a result that no correct sampler gives


class KnownDistribution:
    """The distribution of a random op's results.

    A subclass defines `sample`. The other members describe the sample's values, which are uniform
    on [0, 1] unless the subclass overrides them. `ExponentialDistribution` is an example.
    """

    mean = 0.5

    def sample(self, results: Mapping[str, Any]) -> Draws:
        """Return the draws in one call's results, which are given by name."""
        raise NotImplementedError

    def cdf(self, values: torch.Tensor) -> torch.Tensor:
        return values

    def quantile(self, probabilities: torch.Tensor) -> torch.Tensor:
        return probabilities

    def describe(self, value: float) -> str:
        """Return a value of the sample as a message should show it."""
        return f"the {value:.4%} quantile"


def judge_sampler(
    sampler: Sampler, distribution: KnownDistribution, seed: int, max_calls: int
) -> list[Complaint]:
    """Judge the draws of up to `max_calls` calls from `seed`, and then the sampler's seeding.

    Each complaint is the kind of fault, what happened, and what was expected.
    """
    calls = SeededCalls(sampler, seed)
    first = distribution.sample(calls.results[0])
    size = len(first.values)
    if 0 < size < _SINGLE_CALL:
        calls.extend_to(max(2, min(_WANTED_DRAWS // size, max_calls)))
    samples = [first, *map(distribution.sample, calls.results[1:])]
    must_vary = first.total_bits > -math.log2(ALPHA)
    complaints = judge_samples(samples, distribution)
    return [*complaints, *calls.judge_seeding(size <= _MAX_REPLAYED, must_vary)]


def judge_samples(samples: Sequence[Draws], distribution: KnownDistribution) -> list[Complaint]:
    """Judge the values, the distribution and the independence of consecutive calls' draws."""
    complaints = [sample.impossible for sample in samples if sample.impossible]
    calls = [sample.values for sample in samples]
    if not len(calls[0]):
        return complaints
    slack, bits = max(sample.slack for sample in samples), min(sample.bits for sample in samples)
    # Only the overall histogram sees all of a very large call. The other tests see its two ends.
    ends = torch.stack(
        [torch.cat([x[: PIECE // 2], x[-PIECE // 2 :]]) if len(x) > PIECE else x for x in calls]
    )
    ends = ends.cpu() if ends.device.type == "npu" else ends
    misfit = _judge_histogram(calls, ends, distribution, slack)
    if not misfit and bits >= FULL_BITS:
        misfit = _judge_mean_and_maximum(ends, distribution)
    dependence = _judge_repeats(ends, bits) or _judge_correlation(ends, distribution, slack)
    return complaints + [complaint for complaint in (misfit, dependence) if complaint]


def unlikely(count: Any, trials: Any, low: Any, high: Any, alpha: Any = ALPHA) -> torch.Tensor:
    """Return whether `count` successes in `trials` rule out every probability in [low, high].

    The arguments are numbers or tensors, and broadcast.
    """
    count, low, high, alpha = (
        torch.as_tensor(x, dtype=torch.float64) for x in (count, low, high, alpha)
    )
    share = count / trials
    nearest = share.clamp(low, high)
    divergence = share.xlogy(share / nearest) + (1 - share).xlogy((1 - share) / (1 - nearest))
    return trials * divergence > (2 / alpha).log()


def judge_precision(draws: torch.Tensor) -> Complaint | None:
    """Complain if the float64 draws of a continuous distribution all fit in float32."""
    draws = draws[:PIECE]
    if draws.itemsize == 8 and len(draws) >= 16 and torch.equal(draws.float().double(), draws):
        return "distribution", "every draw is a float32", "the precision of float64"
    return None


def _histograms(
    calls: Sequence[torch.Tensor], ends: torch.Tensor, edges: torch.Tensor
) -> dict[str, torch.Tensor]:
    """Return histograms of the draws over `edges`, each under a phrase for its group of draws.

    The first, under "", counts all draws. The others count parts of `ends`, which has a row for
    each call: all of its draws, or only the first and last ones of a very large call.
    """
    wide, size = torch.promote_types(edges.dtype, torch.float32), len(edges) + 1

    def bins_of(draws: torch.Tensor) -> torch.Tensor:
        return torch.bucketize(draws.to(wide).contiguous(), edges.to(draws.device, wide))

    bins = bins_of(ends)
    groups = {"": bins, " at the end": bins[:, -16:]}
    groups |= {f" in call {i + 1}": call for i, call in enumerate(bins)}
    groups |= {f" in part {i + 1} of 8": part for i, part in enumerate(bins.tensor_split(8, 1))}
    # A counter-based generator makes four draws from one counter.
    groups |= {f" in lane {i} of 4": bins[:, i::4] for i in range(4)}
    counts = {name: x.reshape(-1).bincount(minlength=size).cpu() for name, x in groups.items()}
    if len(calls[0]) > PIECE:
        pieces = (piece for call in calls for piece in call.split(PIECE))
        counts[""] = torch.stack([bins_of(x).bincount(minlength=size) for x in pieces]).sum(0).cpu()
    return counts


def _judge_histogram(
    calls: Sequence[torch.Tensor], ends: torch.Tensor, distribution: KnownDistribution, slack: float
) -> Complaint | None:
    """Test the counts of draws below and between values of the dtype, far into both tails.

    `calls` has each call's draws, and `ends` is as in `_histograms`. Rounding may move a cumulative
    probability by up to `slack`.
    """
    quantiles = distribution.quantile(torch.tensor(_QUANTILES, dtype=torch.float64))
    edges = quantiles.to(calls[0].dtype).unique()
    # A draw is at most an edge if it was, before rounding, below the midpoint to the next value.
    integer = {2: torch.int16, 4: torch.int32, 8: torch.int64}[edges.itemsize]
    next_values = (edges.view(integer) + 1).view(edges.dtype)
    below = distribution.cdf((edges.double() + next_values.double()) / 2)
    histograms = _histograms(calls, ends, edges)
    table = torch.stack(list(histograms.values()))
    # A column for the draws up to each edge, and then one for those between each two edges.
    counts, trials = torch.cat([table.cumsum(1)[:, :-1], table[:, 1:-1]], 1), table.sum(1, True)
    expected = torch.cat([below, below.diff()])
    margins = torch.full_like(expected, slack)
    margins[len(edges) :] += slack - RESOLUTION  # rounding may move both edges
    alphas = torch.full_like(trials, ALPHA / len(table), dtype=torch.float64)
    alphas[0] = ALPHA  # the whole sample gets all of ALPHA, and the groups share another
    wrong = unlikely(counts, trials, expected - margins, expected + margins, alphas)
    if not wrong.any():
        return None
    row = int(wrong.any(1).nonzero()[0])
    shares = counts[row] / trials[row]
    column = int(((shares - expected).abs() * wrong[row]).argmax())
    names = [distribution.describe(edge) for edge in edges.tolist()]
    ranges = [f"at most {name}" for name in names]
    ranges += [f"between {names[i]} and {names[i + 1]}" for i in range(len(names) - 1)]
    mean = ends.float().mean().item()
    return (
        "distribution",
        f"{shares[column]:.4%} of {int(trials[row]):,} draws{list(histograms)[row]} are "
        f"{ranges[column]}, and the mean of all is {distribution.describe(mean)}",
        f"{expected[column]:.4%}, and a mean of {distribution.describe(distribution.mean)}",
    )


def _judge_mean_and_maximum(
    draws: torch.Tensor, distribution: KnownDistribution
) -> Complaint | None:
    """Look for a small error of scale, and for a tail that is clamped."""
    size, mean, describe = draws.numel(), draws.mean().item(), distribution.describe
    ratio = mean / distribution.mean
    ratio = min(max(1, ratio - 2e-4), ratio + 2e-4)  # rounding and a fast log move it this much
    # Chernoff's bound for an exponential holds for any log-concave density of positive values.
    if 0 < ratio < math.inf and size * (ratio - 1 - math.log(ratio)) > math.log(2 / ALPHA):
        actual = f"the mean of {size:,} draws is {describe(mean)}"
        return "distribution", actual, describe(distribution.mean)
    largest = draws.max()
    ties = int((draws == largest).sum())
    if ties > 1 and unlikely(ties - 1, size, 0, RESOLUTION):
        actual = f"the largest of {size:,} draws, {describe(largest.item())}, comes {ties} times"
        return "distribution", actual, "a tail that is not cut off"
    return None


def _judge_repeats(draws: torch.Tensor, bits: float) -> Complaint | None:
    """Look for runs of draws, and for single values, that come twice.

    Each row of `draws` is one call, and each draw has at least `bits` random bits.
    """
    where = "in one call" if len(draws) == 1 else f"in {len(draws)} calls"
    # A run holds 130 random bits, so no two runs of a correct sampler are equal.
    if bits >= 8 and draws.numel() > (run := math.ceil(130 / bits)):
        words = draws.reshape(-1).float().view(torch.int32).long()
        keys = torch.zeros_like(words[run - 1 :])
        for step in range(run):
            keys = (keys ^ (keys >> 29)) * 0x2545F4914F6CDD1D + words[step : step + len(keys)]
        # Among many 64-bit hashes a few may collide, but never four.
        repeated = len(keys) - len(keys.unique())
        if repeated > (0 if len(keys) < 2000 else 3):
            return "repeats", f"{repeated} runs of {run} draws come again {where}", "none"
    if bits >= FULL_BITS:
        for calls in (draws[:1], draws):
            values = calls[:, : 2**17 // len(calls)].reshape(-1)
            repeated, limit = len(values) - len(values.unique()), len(values) * 2.0**-FULL_BITS
            if repeated and unlikely(repeated, len(values), 0, limit):
                actual = f"{repeated} of {len(values)} draws come again {where}"
                return "repeats", actual, f"under {limit:.2%}, by chance"
    return None


def _judge_correlation(
    draws: torch.Tensor, distribution: KnownDistribution, slack: float
) -> Complaint | None:
    """Look for draws that move together, within a call or between calls. Each row is one call.

    `slack` is how far rounding may move a cumulative probability.
    """
    median = distribution.quantile(torch.tensor(0.5, dtype=torch.float64)).item()
    high = draws.reshape(-1).float() > median
    if unlikely(int(high.sum()), len(high), 0.498 - slack, 0.502 + slack):
        return None  # the distribution is wrong, and the tests below would take that for dependence
    bias = 0.001 + 4 * slack**2  # the correlation that rounding alone may cause
    # Neighbours, and one position in consecutive calls, are tested on all of the draws.
    for lag in (1, 2, 3, 4, draws.shape[1]):
        pairs = high[: len(high) // (2 * lag) * 2 * lag].view(-1, 2, lag)
        agree, trials = int((pairs[:, 0] == pairs[:, 1]).sum()), pairs.numel() // 2
        if trials and unlikely(agree, trials, 0.5 - bias, 0.5 + bias):
            which = "in consecutive calls" if lag == draws.shape[1] else f"{lag} apart"
            share = f"{agree / trials:.1%} of the time"
            return "repeats", f"draws {which} fall on one side of the median {share}", "50%"

    starts = draws[:, :_MAX_CORRELATED].cpu().double()
    # A draw's rank is here its cumulative probability, scaled to [-1, 1].
    ranks = (distribution.cdf(starts).nan_to_num(0.5).clamp(0, 1) * 2 - 1).float()
    calls, size = ranks.shape
    # This is the number of pairs of draws at each distance between calls, and at each lag.
    pairs = torch.arange(calls, 0, -1)[:, None] * (torch.arange(2.0 * size) - size).abs()
    exponent = math.log(8 * size / ALPHA)
    # The pairs at a lag form two sets in which no draw comes twice. On each set, Hoeffding's bound
    # holds for the signs, which show a strong dependence in few draws, and Bernstein's holds for
    # the ranks, which show a weak one in many.
    spread = 2 * ((pairs + 1) * exponent).sqrt()
    for scores, limit in (((ranks > 0) * 2.0 - 1, spread), (ranks, spread / 3 + exponent)):
        excess = correlations(scores, scores, calls).abs() / (limit + bias * pairs)
        if worst := worst_correlation(excess):
            return "repeats", f"{worst[2]} are correlated", "independent draws"
    return None
