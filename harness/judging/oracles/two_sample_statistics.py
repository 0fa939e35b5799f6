"""Tests of whether a random event is as frequent, and as independent, in two sets of calls.

`actual` holds the implementation's calls and `expected` the reference's. Each is a bool tensor with
a row for each call, which says in which elements the event happened. Where the reference's elements
move together, as in dropout by channel, the tests allow for as much. A test returns a `Complaint`
(the kind of fault, what happened and what was expected), or None if it finds no difference.
"""

import math

import torch

from .randomness import ALPHA, Complaint, correlations, worst_correlation

_MAX_CORRELATED = 2**16  # elements that are tested at every lag


def compare_rates(actual: torch.Tensor, expected: torch.Tensor, event: str) -> Complaint | None:
    """Compare the event's frequency overall, at each index of each dim, and in each element."""
    dims = range(1, actual.dim())
    groups: list[tuple[tuple[int, ...], str]] = [((), "")]
    groups += [((dim,), f" at index {{}} of dim {dim - 1}") for dim in dims if actual.dim() > 2]
    independent_variance = expected.double().var(0).sum()
    for kept, where in [*groups, (tuple(dims), " at element {}")]:
        summed = [dim for dim in dims if dim not in kept]
        size = math.prod(actual.shape[dim] for dim in summed)
        a, b = (
            (x.sum(summed) if summed else x).reshape(len(x), -1).double()
            for x in (actual, expected)
        )
        # This is above 1 if the reference's elements move together, so that counts vary more.
        dispersion = max(1.0, 1.5 * float((b.var(0).sum() / independent_variance).nan_to_num(1.0)))
        # The log of the likelihood ratio of two different rates against a common one.
        evidence = _log_likelihood(a, size) + _log_likelihood(b, size)
        evidence -= _log_likelihood(torch.cat([a, b]), size)
        # `ALPHA` is the accepted chance of a false alarm.
        if evidence.max() / dispersion > math.log(4 * len(evidence) / ALPHA):
            index = int(evidence.argmax())
            rate, expected_rate = (float(x[:, index].mean()) / size for x in (a, b))
            text = f"{event} in {rate:.2%} of {len(a) * size:,} draws{where.format(index)}"
            return "distribution", text, f"{expected_rate:.2%}"
    return None


def _log_likelihood(counts: torch.Tensor, size: int) -> torch.Tensor:
    """Return each column's log-likelihood at its best rate. Each count is out of `size` trials."""
    hits, trials = counts.sum(0), len(counts) * size
    return hits.xlogy(hits / trials) + (trials - hits).xlogy(1 - hits / trials)


def compare_dependence(actual: torch.Tensor, expected: torch.Tensor) -> Complaint | None:
    """Compare the correlations at every lag, within a call and from one call to the next.

    A *lag* is the distance between two elements. A *gap* is the distance between their calls, which
    is 0 or 1.
    """
    actual, expected = (
        x.reshape(len(x), -1)[:, :_MAX_CORRELATED].double() for x in (actual, expected)
    )
    # Each factor is centred on its own estimate of the rates, so their errors do not correlate.
    first, second, expected = expected.tensor_split(3)
    rates = (first.mean(0), second.mean(0))
    rate = (rates[0] + rates[1])[None] / 2
    variance = rate * (1 - rate)
    variances = correlations(variance, variance, 1).clamp(min=0)
    gaps = torch.arange(min(2, len(actual)), dtype=torch.float64)[:, None]
    measured, reference = (
        correlations(x - rates[0], x - rates[1], len(gaps)) / (len(x) - gaps)
        for x in (actual, expected)
    )
    weight = 1 / (len(actual) - gaps) + 1 / (len(expected) - gaps)
    exponent = math.log(4 * variances.numel() / ALPHA)
    # This is Bernstein's bound, since rare events have heavy tails.
    limit = (2 * exponent * variances * weight).sqrt() + exponent * weight
    # Where the reference's elements are related, fewer of them are free to vary.
    scatter = (reference.square() / (variances + 1)).mean(1, True) * len(expected)
    related = (reference.abs() > 0.5 * variances.max().sqrt().clamp(min=1e-9)).sum(1, True)
    limit *= scatter.maximum(related).clamp(min=1).sqrt() * 1.25
    if not (worst := worst_correlation((measured - reference).abs() / limit)):
        return None
    gap, lag, which = worst
    stronger = measured[gap, lag].abs() > reference[gap, lag].abs()
    how = "correlated" if stronger else "less alike than the reference's"
    return "repeats", f"{which} are {how}", "draws like the reference's"
