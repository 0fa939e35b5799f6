"""Tests of an exponential sampler. They need only torch, since repro scripts carry a copy.

Each test bounds its chance of a false alarm by ALPHA, through Chernoff's bound. A case makes
fewer than 1,000 of them, so a run of 10,000 random cases errs less than once in 10^6.
"""

import math
from collections.abc import Callable, Iterator

import torch

ALPHA = 1e-13
# A right sampler may start from a 23-bit uniform and a fast logarithm, which move any
# probability by up to this much.
RESOLUTION = 2.0**-20
_LARGEST = 800  # times the mean: more than -log(u) can be, even for the least u of float64
_SAMPLE = 2**24
_CORRELATED = 2**18  # the draws that are tried at every distance

Complaint = tuple[str, str, str]  # the kind of fault, the actual, the expected


def unlikely(count: int, trials: int, low: float, high: float) -> bool:
    """Whether no chance from `low` to `high` makes `count` of `trials` believable."""
    share = count / trials
    chance = min(max(share, low), high)
    if share == chance:
        return False
    if not 0 < chance < 1:
        return True
    sides = ((share, chance), (1 - share, 1 - chance))
    return trials * sum(a * math.log(a / b) for a, b in sides if a) > math.log(2 / ALPHA)


def _unlikely_mean(ratio: float, draws: int) -> bool:
    """`ratio` is their mean over the true one, which rounding and a fast log move a little."""
    ratio = min(max(1, ratio - 2e-4), ratio + 2e-4)
    return 0 < ratio < math.inf and draws * (ratio - 1 - math.log(ratio)) > math.log(2 / ALPHA)


def judge_range(x: torch.Tensor, lambd: float) -> Iterator[Complaint]:
    """Draws are positive and finite, but for as many zeros as rounding to the dtype gives."""
    parts = x.reshape(-1).split(_SAMPLE * 4)
    if lambd == math.inf:
        if any((part != 0).any() for part in parts):
            yield "distribution", "a draw that is not 0 at rate inf", "zeros"
        return
    bad = sum(int((~part.isfinite() | part.signbit()).sum()) for part in parts)
    zeros = sum(int((part == 0).sum()) for part in parts)
    info = torch.finfo(x.dtype)
    chance = -math.expm1(-lambd * info.tiny * info.eps)
    if bad:
        yield "zero_draw", f"{bad} of {x.numel()} draws are negative, -0.0 or not finite", "none"
    elif zeros and unlikely(zeros, x.numel(), 0, 4 * chance):
        yield "zero_draw", f"{zeros} of {x.numel()} draws are 0", "positive draws"
    elif (largest := max(part.max().item() for part in parts)) * lambd > _LARGEST:
        yield "distribution", f"a draw of {largest:.4g}", f"draws about {1 / lambd:.4g}"


def judge_distribution(x: torch.Tensor, lambd: float) -> Iterator[Complaint]:
    """Count the draws below and between values of the dtype, down into both tails."""
    size, tails = x.numel(), [2.0**-k for k in range(7, 25)]
    shares = [*tails, *(k / 64 for k in range(1, 64)), *(1 - tail for tail in tails)]
    quantiles = torch.tensor([-math.log1p(-share) / lambd for share in shares], dtype=torch.float64)
    edges = quantiles.to(x.dtype).unique()
    # A draw is at most an edge if it was, before rounding, below the midpoint to the next value.
    integer = {2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize]
    above = (edges.view(integer) + 1).view(x.dtype)
    chances = (-torch.expm1(-lambd * (edges.double() + above.double()) / 2)).tolist()
    wide = torch.float64 if x.dtype == torch.float64 else torch.float32
    bins = sum(
        torch.bucketize(part.to(wide).contiguous(), edges.to(x.device, wide)).bincount(
            minlength=len(edges) + 1
        )
        for part in x.reshape(-1).split(_SAMPLE)
    )
    counts = torch.as_tensor(bins).cumsum(0).tolist()[:-1]
    points = list(zip(edges.tolist(), counts, chances, strict=True))
    tests = [(f"at most {edge:.4g}", count, chance) for edge, count, chance in points]
    for (left, below, before), (edge, count, chance) in zip(points, points[1:], strict=False):  # noqa: RUF007
        tests.append((f"from {left:.4g} to {edge:.4g}", count - below, chance - before))
    wrong = [t for t in tests if unlikely(t[1], size, t[2] - RESOLUTION, t[2] + RESOLUTION)]
    sample = x.reshape(-1)[:_SAMPLE]
    mean = sample.to(wide).mean().item()
    if wrong:
        where, count, chance = max(wrong, key=lambda test: abs(test[1] / size - test[2]))
        actual = f"{count / size:.4%} of {size} draws are {where}, and their mean is {mean:.4g}"
        yield "distribution", actual, f"{chance:.4%}, and a mean of {1 / lambd:.4g}"
    elif x.itemsize > 2:  # half precision is too coarse for these
        ties = max(int((sample == sample.max()).sum()) - 1, 0)
        if _unlikely_mean(mean * lambd, len(sample)):
            yield "distribution", f"a mean of {mean:.5g} in {len(sample)} draws", f"{1 / lambd:.5g}"
        elif unlikely(ties, len(sample), 0, RESOLUTION):
            actual = (
                f"the largest of {len(sample)} draws, {sample.max():.4g}, comes {ties + 1} times"
            )
            yield "distribution", actual, "a tail that is not cut off"
        elif x.itemsize == 8 and size >= 16 and torch.equal(sample.float().double(), sample):
            yield "distribution", "every draw is a float32", "the precision of float64"


def judge_independence(calls: list[torch.Tensor], lambd: float) -> Iterator[Complaint]:
    """Look for repeats at any distance, and for neighbours that move together."""
    where = "within a call" if len(calls) == 1 else "between calls"
    flats = [x.reshape(-1) for x in calls]
    ends = [
        f if len(f) <= _SAMPLE else torch.cat([f[: _SAMPLE // 2], f[-_SAMPLE // 2 :]])
        for f in flats
    ]
    draws = torch.cat(ends).cpu() if flats[0].device.type == "npu" else torch.cat(ends)
    # So many draws in a row hold some 130 bits: no two such runs of a right sampler are equal.
    run = 16 if draws.itemsize == 2 else 6
    if len(draws) > run:
        bits = draws.float().view(torch.int32).long()
        keys = torch.zeros_like(bits[run - 1 :])
        for step in range(run):
            keys = (keys ^ (keys >> 29)) * 0x2545F4914F6CDD1D + bits[step : step + len(keys)]
        # The 64-bit keys themselves collide a few times in 10^5, but never four times.
        repeated = len(keys) - len(keys.unique())
        if repeated > (0 if len(keys) < 1000 else 3):
            yield "repeats", f"{repeated} runs of {run} draws come again {where}", "none"
            return
    if draws.itemsize > 2:
        few = torch.cat([f[: 2**17 // len(flats)] for f in flats])
        repeated, chance = len(few) - len(few.unique()), len(few) * 2.0**-22
        if unlikely(repeated, len(few), 0, chance):
            actual = f"{repeated} of {len(few)} draws come again {where}"
            yield "repeats", actual, f"under {chance:.2%}, by chance"
            return
    high = draws.float() > math.log(2) / lambd
    if unlikely(int(high.sum()), len(high), 0.498, 0.502):
        return  # the distribution is wrong, and the tests below would take that for dependence
    for lag in (1, 2, 3, 4) if len(calls) == 1 else (len(ends[0]),):
        pairs = high[: len(high) // (2 * lag) * 2 * lag].view(-1, 2, lag)
        agree = int((pairs[:, 0] == pairs[:, 1]).sum())
        if pairs.numel() and unlikely(agree, pairs.numel() // 2, 0.499, 0.501):
            actual = (
                f"draws {lag} apart fall on one side of the median {2 * agree / pairs.numel():.1%}"
            )
            yield "repeats", f"{actual} of the time, {where}", "50%"
            return
    starts = torch.cat([call[: _CORRELATED // len(calls)] for call in high.chunk(len(calls))])
    if lag := _related_lag(starts.cpu()):
        apart = f" {lag} apart" if len(calls) == 1 else ""
        yield "repeats", f"draws{apart} are correlated, {where}", "independent draws"


def _related_lag(high: torch.Tensor) -> int:
    """A distance at which draws are too often on one side of the median, or too rarely; or 0."""
    size = len(high)
    spectrum = torch.fft.rfft(high.double() * 2 - 1, 2 ** (2 * size).bit_length())
    sums, pairs = torch.fft.irfft(spectrum.abs().square())[1:size], torch.arange(size - 1, 0, -1)
    # Hoeffding's bound, on each of two sets of pairs that share no draw.
    excess = sums.abs() - 2 * ((pairs + 1) * math.log(4 * size / ALPHA)).sqrt() - 0.001 * pairs
    return int(excess.argmax()) + 1 if (excess > 0).any() else 0


def judge_draws(x: torch.Tensor, lambd: float) -> list[Complaint]:
    if not x.numel():
        return []
    complaints = list(judge_range(x, lambd))
    if lambd != math.inf:
        complaints += [*judge_distribution(x, lambd), *judge_independence([x], lambd)]
    return complaints


def judge_sampler(
    draw: Callable[[], torch.Tensor],
    lambd: float,
    default: torch.Generator,
    own: torch.Generator | None,
    seed: int,
    replays: bool = True,
) -> list[Complaint]:
    """Call `draw` again and again. It uses `own` if there is one, and else `default`."""
    generator = own or default
    default.manual_seed(seed + 1)
    generator.manual_seed(seed)
    untouched = default.get_state()
    first = draw()
    complaints = judge_draws(first, lambd)
    if own and not torch.equal(default.get_state(), untouched):
        complaints.append(("seeding", "the default generator moved", "only the given one moves"))
    if not replays or lambd == math.inf or not first.numel():
        return complaints

    state = generator.get_state()
    second = draw()
    if not any(kind == "repeats" for kind, _, _ in complaints):
        complaints += judge_independence([first, second], lambd)
    if not complaints and first.numel() < _SAMPLE:  # twice the draws show a smaller error
        both = judge_distribution(torch.cat([first.reshape(-1), second.reshape(-1)]), lambd)
        complaints += [
            (kind, f"over two calls, {actual}", expected) for kind, actual, expected in both
        ]
    if first.numel() > 2**15:  # seeding does not depend on the size, and calls are dear
        return complaints
    default.manual_seed(seed + 2)
    generator.set_state(state)
    if not torch.equal(draw(), second):
        complaints.append(("seeding", "other draws from the same generator state", "the same"))
    generator.manual_seed(seed)
    if not torch.equal(draw(), first):
        complaints.append(("seeding", "other draws from the same seed", "the same"))
    generator.manual_seed(seed + 3)
    if first.numel() >= 16 and torch.equal(draw(), first):
        complaints.append(("seeding", "the same draws from another seed", "other draws"))
    return complaints
