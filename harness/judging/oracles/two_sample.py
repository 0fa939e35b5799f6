"""Whether two sets of random bits follow one law: an implementation's draws, and its reference's.

Each set is a tensor of calls by elements. Where the reference's own elements move together, as in
dropout by channel, the tests allow for as much.
"""

import math
from collections.abc import Iterator

import torch

from ...model.faults import Kind
from .draws import ALPHA, Complaint

_MOST_CORRELATED = 2**16  # elements that are tried at every distance


def compare_rates(ours: torch.Tensor, theirs: torch.Tensor, event: str) -> Iterator[Complaint]:
    """How often the `event` comes: in all, at each index of each dim, and in each element."""
    dims = range(1, ours.dim())
    groups: list[tuple[tuple[int, ...], str]] = [((), "")]
    groups += [((dim,), f" at index {{}} of dim {dim - 1}") for dim in dims if ours.dim() > 2]
    for kept, where in [*groups, (tuple(dims), " at element {}")]:
        summed = [dim for dim in dims if dim not in kept]
        size = math.prod(ours.shape[dim] for dim in summed)
        a, b = (
            (x.sum(summed) if summed else x).reshape(len(x), -1).double() for x in (ours, theirs)
        )
        independent = (theirs.double().var(0) * torch.ones_like(theirs[0])).sum()
        dispersion = max(1.0, 1.5 * float((b.var(0).sum() / independent).nan_to_num(1.0)))
        evidence = _log_ratio(a.sum(0), len(a) * size, b.sum(0), len(b) * size) / dispersion
        if evidence.max() > math.log(4 * len(evidence) / ALPHA):
            at = int(evidence.argmax())
            actual, expected = (float(x[:, at].mean()) / size for x in (a, b))
            said = f"{event} in {actual:.2%} of {len(a) * size:,} draws{where.format(at)}"
            yield Kind.DISTRIBUTION, said, f"{expected:.2%}"
            return


def _log_ratio(a: torch.Tensor, m: int, b: torch.Tensor, n: int) -> torch.Tensor:
    """Of the likelihoods of two rates and of one, given `a` of `m` and `b` of `n`."""

    def likelihood(hits: torch.Tensor, trials: int) -> torch.Tensor:
        return hits.xlogy(hits / trials) + (trials - hits).xlogy(1 - hits / trials)

    return likelihood(a, m) + likelihood(b, n) - likelihood(a + b, m + n)


def compare_dependence(ours: torch.Tensor, theirs: torch.Tensor) -> Iterator[Complaint]:
    """Whether draws at any distance move together, within a call or from one to the next."""
    ours, theirs = (x.reshape(len(x), -1)[:, :_MOST_CORRELATED].double() for x in (ours, theirs))
    # Two estimates of each element's rate, so that their errors are no correlation.
    first, second, rest = theirs.tensor_split(3)
    rates = (first.mean(0), second.mean(0))
    variance = ((rates[0] + rates[1]) / 2 * (1 - (rates[0] + rates[1]) / 2))[None]
    variances = _correlation(variance, variance).clamp(min=0)
    for where, skip in (("within a call", 0), ("between calls", 1)):
        if len(ours) <= skip:
            continue
        actual, expected = (
            _correlation(x[: len(x) - skip] - rates[0], x[skip:] - rates[1]) / (len(x) - skip)
            for x in (ours, rest)
        )
        weight = 1 / (len(ours) - skip) + 1 / (len(rest) - skip)
        tail = math.log(4 * len(actual) / ALPHA)
        # Bernstein's bound, since rare events have heavy tails.
        limit = (2 * tail * variances * weight).sqrt() + tail * weight
        # Where the reference's elements are related, fewer of them are free to vary.
        scatter = float(
            (expected / (variances + 1).sqrt()).square().sum() * len(rest) / len(actual)
        )
        related = float((expected.abs() / variances.max().sqrt().clamp(min=1e-9) > 0.5).sum())
        excess = (actual - expected).abs() / (limit * math.sqrt(max(1, scatter, related)) * 1.25)
        if not skip:
            excess[0] = 0
        if excess.max() > 1:
            lag = min(at := int(excess.argmax()), len(excess) - at)
            apart = f" {lag} apart" if lag else ""
            more = abs(actual[at]) > abs(expected[at])
            said = "correlated" if more else "less alike than the reference's"
            yield Kind.REPEATS, f"draws{apart} are {said}, {where}", "draws like the reference's"
            return


def _correlation(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """At each distance, summed over the calls."""
    size = 2 * a.shape[1]
    return torch.fft.irfft((torch.fft.rfft(a, size).conj() * torch.fft.rfft(b, size)).sum(0), size)
