"""Offsets, lengths, tables and other structured inputs, from one example or from `make=`.

Each wrong function here is right on its example, and wrong on one kind of edge case.
"""

import itertools

import pytest
import torch

from harness import Op
from harness import inputs as structures
from harness.devices.vendors.adapters import adapter_for
from harness.inputs.generator.fixed import fixed_cases
from harness.inputs.structures import building
from harness.inputs.traits import needs
from harness.judging.checks.calls import FunctionUnderTest
from harness.judging.checks.judge import judge
from harness.model.errors import HarnessError

CPU = torch.device("cpu")


def cases_of(op):
    quick = (case for case, is_quick in fixed_cases(op.inputs).items() if is_quick)
    return [case for case in quick if op.inputs.is_valid(case) and not case.scenario]


def first_failure(op, function):
    under_test = FunctionUnderTest(op, function, adapter_for("cpu"))
    cases = sorted(cases_of(op), key=op.inputs.work)
    return next((case for case in cases if judge(under_test, case).faults), None)


def described(op):
    return " ".join(op.inputs.describe()["signatures"])


def segment_sums(x, offsets):
    return torch.stack([x[a:b].sum(0) for a, b in itertools.pairwise(offsets.tolist())])


def paged_sums(cache, table, lengths):
    pairs = zip(table.long(), lengths.tolist(), strict=True)
    return torch.stack([cache[pages].flatten(0, 1)[:length].sum(0) for pages, length in pairs])


@pytest.fixture(scope="module")
def segments():
    example = (torch.randn(20, 6), torch.tensor([0, 3, 11, 20]))
    return Op("segment_sums", segment_sums, example=example, dtypes=["float32"])


def test_offsets_rise_from_zero_to_the_rows_in_every_case(segments):
    for case in cases_of(segments):
        x, offsets = segments.inputs.make_tensors(case, CPU)
        assert offsets[0] == 0 and (offsets.diff() >= 0).all(), case.id
        assert offsets[-1] == len(x) or case.values.endswith("ends_early"), case.id


def test_a_long_and_an_empty_sequence_are_tried(segments):
    def one_tile(x, offsets):
        ends = itertools.pairwise(offsets.tolist())
        return torch.stack([x[a : min(b, a + 64)].sum(0) for a, b in ends])

    def at_least_one_row(x, offsets):
        ends = itertools.pairwise(offsets.tolist())
        return torch.stack([x[a : max(b, a + 1)].sum(0) for a, b in ends])

    assert first_failure(segments, one_tile)
    assert first_failure(segments, at_least_one_row)
    shrunk = segments.inputs.signatures[0].case(sizes={"M": 1, "K": 2})
    assert "an empty sequence or expert" in [n.text for n in needs(segments.inputs, shrunk)]


def test_the_quick_cases_cross_an_empty_sequence_with_each_option():
    def reference(x, offsets, negate=False):
        return segment_sums(-x if negate else x, offsets)

    example = (torch.randn(20), torch.tensor([0, 3, 11, 20]))
    op = Op("sums", reference, example=example, dtypes=["float32"])
    assert any(case.values == "offsets:empty" and case.arg("negate") for case in cases_of(op))


def test_unused_slots_of_a_cache_are_poisoned_and_lengths_are_not_indices():
    def multiplies_by_a_mask(cache, table, lengths):
        rows = cache[table.long()].flatten(1, 2)
        return (rows * (torch.arange(rows.shape[1]) < lengths[:, None])[..., None]).sum(1)

    table, lengths = torch.tensor([[5, 0, 3], [1, 6, 2]]), torch.tensor([9, 6])
    example = (torch.randn(7, 4, 5), table, lengths)
    op = Op("paged_sums", paged_sums, example=example, dtypes=["float32"])
    assert "lengths from" in described(op)
    assert first_failure(op, multiplies_by_a_mask).values == "unused_nan"


def test_a_length_stays_inside_its_tensor_although_a_window_could_hang_over_the_end():
    def window_sums(x, lengths, window):
        pairs = zip(x, lengths.tolist(), strict=True)
        return torch.stack([row[max(0, n - window) : n].sum(0) for row, n in pairs])

    example = (torch.randn(3, 32, 4), torch.tensor([9, 32, 20]), 15)
    op = Op("window_sums", window_sums, example=example, dtypes=["float32"])
    for case in cases_of(op):
        x, lengths = op.inputs.make_tensors(case, CPU)
        assert (lengths <= x.shape[1]).all(), case.id


def write_slots(keys, values, key_cache, value_cache, slots):
    page, place = slots // key_cache.shape[1], slots % key_cache.shape[1]
    key_cache[page, place], value_cache[page, place] = keys, values


def copy_pages(caches, pairs):
    for (source, target), cache in itertools.product(pairs.tolist(), caches):
        cache[target] = cache[source]


def append(cache, new, starts):
    for row, start in enumerate(starts.tolist()):
        cache[row, start : start + new.shape[1]] = new[row]


def add_positions(x, table, starts):
    return x + table[starts[:, None] + torch.arange(x.shape[1])]


def scale_by_expert(x, scales, ids):
    result = torch.zeros_like(x)
    for expert, scale in enumerate(scales):
        (tokens,) = torch.where(ids == expert)
        result[tokens] = x[tokens] * scale
    return result


def packed_cumsum(x, offsets):
    return torch.cat([x[:, a:b].cumsum(1) for a, b in itertools.pairwise(offsets.tolist())], 1)


@pytest.mark.parametrize(
    ("reference", "shapes", "integers", "is_valid"),
    [
        (
            write_slots,
            [(3, 2), (3, 2), (5, 4, 2), (5, 4, 2)],
            [17, 2, 9],
            lambda k, v, k_cache, v_cache, slots: k_cache.shape == v_cache.shape,
        ),
        (
            lambda a, b, pairs: copy_pages([a, b], pairs),
            [(9, 4), (9, 4)],
            [[0, 4], [2, 7], [5, 8]],
            lambda a, b, pairs: a.shape == b.shape and is_distinct(pairs) and (pairs >= 0).all(),
        ),
        (
            append,
            [(3, 20), (3, 4)],
            [5, 12, 7],
            lambda cache, new, starts: (
                len(cache) == len(new) and (starts + new.shape[1] <= cache.shape[1]).all()
            ),
        ),
        (
            add_positions,
            [(2, 6), (30,)],
            [3, 17],
            lambda x, table, starts: ((starts >= 0) & (starts + x.shape[1] <= len(table))).all(),
        ),
        (
            scale_by_expert,
            [(7,), (3,)],
            [0, 2, 2, 1, 0, 1, 2],
            lambda x, _, ids: len(x) == len(ids),
        ),
        (packed_cumsum, [(1, 20)], [0, 3, 11, 20], lambda x, offsets: len(x) == 1),
    ],
)
def test_every_case_is_a_call_that_a_kernel_takes(reference, shapes, integers, is_valid):
    example = (*map(torch.randn, shapes), torch.tensor(integers))
    op = Op("op", reference, example=example, dtypes=["float32"])
    assert not op.inputs.describe()["notes"]
    for case in cases_of(op):
        if op.inputs.elements(case) < 2**12:
            assert is_valid(*op.inputs.make_tensors(case, CPU)), case.id


def test_a_head_size_is_varied_although_another_size_is_a_multiple_of_it():
    def scale_heads(x, head_size, weight):
        return x.view(len(x), -1, head_size) * weight.view(head_size)

    example = (torch.randn(3, 16), 8, torch.randn(8))
    op = Op("scale_heads", scale_heads, example=example, dtypes=["float32"])
    assert "x: T[M, N*G], N, weight: T[N]" in described(op)


def test_a_routers_k_stays_small_so_that_experts_can_be_idle():
    def mix(x, weights, ids):
        return torch.einsum("td,tkdn->tn", x, weights[ids])

    ids = torch.tensor([[0, 3], [3, 1], [2, 0], [1, 0], [3, 2]])
    example = (torch.randn(5, 3), torch.randn(4, 3, 6), ids)
    op = Op("mix", mix, example=example, dtypes=["float32"])
    (case,) = (case for case in cases_of(op) if case.values == "ids:one_takes_all")
    _, weights, ids = op.inputs.make_tensors(case, CPU)
    assert len(ids.unique()) < len(weights) / 2


def test_a_head_stays_twice_as_wide_as_its_table_of_angles():
    def rotate(x, angles):
        first, second = x[:, : 2 * len(angles)].view(len(x), 2, len(angles)).unbind(1)
        return torch.cat([first * angles.cos(), second * angles.sin(), x[:, 2 * len(angles) :]], 1)

    op = Op("rotate", rotate, example=(torch.randn(3, 16), torch.randn(8)), dtypes=["float32"])
    shapes = [[tensor.shape for tensor in op.inputs.call(case).tensors] for case in cases_of(op)]
    assert all(x[1] >= 2 * angles[0] for x, angles in shapes)
    assert max(angles[0] for _, angles in shapes) > 1000


def test_plain_integers_cover_their_dtype():
    op = Op("halve", lambda x: x // 2, example=(torch.randint(1, 9, (4, 6), dtype=torch.int32),))
    assert first_failure(op, lambda x: x.div(2, rounding_mode="trunc"))
    assert first_failure(op, lambda x: (x.float() / 2).floor().int())
    assert not first_failure(op, lambda x: x >> 1)


def test_flags_and_defaults_are_varied_unless_the_function_lacks_them():
    def reference(x, shift, negate=False):
        return -(x + shift) if negate else x + shift

    op = Op("shifted", reference, example=(torch.randn(4, 6), 3), dtypes=["float32"])
    assert first_failure(op, lambda x, shift, negate=False: reference(x, 3, negate))
    assert first_failure(op, lambda x, shift, negate=False: x + shift).arg("negate")
    assert not first_failure(op, lambda x, shift: x + shift)


def test_two_tensors_get_minus_infinity_at_the_same_places():
    def merged(a, b, guarded):
        top = a.maximum(b)
        shift = top.nan_to_num(neginf=0.0) if guarded else top
        return top + ((a - shift).exp() + (b - shift).exp()).log()

    example = (torch.randn(4, 6), torch.randn(4, 6))
    op = Op("merge", torch.logaddexp, example=example, dtypes=["float32"])
    assert first_failure(op, lambda a, b: merged(a, b, False))
    assert not first_failure(op, lambda a, b: merged(a, b, True))


def test_another_dim_gets_no_row_that_is_all_minus_infinity():
    op = Op("f", lambda x, dim=-1: x.softmax(dim), example=(torch.randn(4, 6),), dtypes=["float32"])
    masked = [case for case in cases_of(op) if "masked" in case.values]
    assert masked and not any(op.inputs.is_valid(case.with_args(dim=0)) for case in masked)


def test_a_sequence_in_front_of_the_heads_spans_several_chunks():
    op = Op("f", lambda x: x.cumsum(1), example=(torch.randn(2, 10, 3, 4),), dtypes=["float32"])
    assert first_failure(op, lambda x: torch.cat([part.cumsum(1) for part in x.split(128, 1)], 1))


def test_the_last_element_decides_a_predicate():
    op = Op("any_of", lambda x: x.any(-1), example=(torch.randn(4, 6),), dtypes=["float32"])
    assert first_failure(op, lambda x: x[:, :256].any(-1)).values == "only_last_true"


def test_a_structure_that_is_not_recognised_is_kept_and_reported():
    def reference(x, squares):
        assert (squares.sqrt() % 1 == 0).all()
        return x * squares[:, None]

    op = Op("scaled", reference, example=(torch.randn(3, 6), torch.tensor([49, 4, 25])))
    assert "make=" in op.inputs.describe()["notes"][0]
    assert {case.shape[0] for case in cases_of(op)} == {3}
    assert max(case.shape[1] for case in cases_of(op)) > 4096


def test_make_varies_sizes_that_limit_each_other_and_asks_for_edge_cases():
    def make(sequences, rows, dtype):
        return torch.randn(rows, 3, dtype=dtype), structures.offsets(sequences, rows, empty=False)

    op = Op("segment_sums", segment_sums, make=make, dtypes=["float32"])
    cases = cases_of(op)
    assert len({case.sizes["sequences"] for case in cases}) > 2
    assert "offsets:one_takes_all" in {case.values for case in cases}
    for case in cases:
        x, offsets = op.inputs.make_tensors(case, CPU)
        assert (offsets.diff() > 0).all() and offsets[-1] == len(x), case.id


def test_a_make_that_raises_is_refused_with_its_cause():
    with pytest.raises(HarnessError, match="ZeroDivisionError"):
        Op("broken", torch.neg, make=lambda n: (torch.randn(n // 0),)).inferred()


def is_distinct(values):
    return len(values.unique()) == values.numel()


@pytest.mark.parametrize(
    ("build", "is_valid"),
    [
        (
            lambda: structures.offsets(5, 203),
            lambda x: x[-1] == 203 and x.diff().min() >= x[0] == 0,
        ),
        (lambda: structures.counts(5, 203, empty=False), lambda x: x.sum() == 203 and x.min() > 0),
        (lambda: structures.lengths(5, 130), lambda x: x.min() >= 1 and x.max() <= 130),
        (lambda: structures.slots(9, 11, padding=True), lambda x: is_distinct(x[x != -1])),
        (lambda: structures.permutation(7), lambda x: sorted(x.tolist()) == list(range(7))),
        (lambda: structures.block_table(3, 4, 20), lambda x: is_distinct(x) and x.max() < 20),
        (lambda: structures.routing(40, 8, 2)[1], lambda x: all(map(is_distinct, x))),
        (lambda: structures.packed((9, 9)), lambda x: x.min() < -(2**24) and x.max() > 2**24),
        (lambda: structures.quantised((8, 9), bits=4)[0], lambda x: x.min() >= -8 and x.max() < 8),
        (lambda: structures.gates(50), lambda x: x.min() > 0 and x.max() <= 1),
        (lambda: structures.log_decays(50), lambda x: x.max() <= 0),
    ],
)
def test_each_structure_is_valid_in_each_of_its_edge_cases(build, is_valid):
    torch.manual_seed(0)
    with building("") as calls:
        assert is_valid(build())
    assert calls[0].edges
    for edge in calls[0].edges:
        with building(f"{calls[0].name}:{edge}"):
            assert is_valid(build()), edge


def test_a_reference_with_a_loop_gets_sizes_that_it_can_bear_and_equal_lengths():
    def scan(x, gates):
        states = [torch.zeros_like(x[0])]
        for t in range(len(x)):
            states.append(gates[t].sigmoid() * states[-1] + x[t])
        return torch.stack(states[1:])

    op = Op("scan", scan, example=(torch.randn(16, 8), torch.randn(16, 8)), dtypes=["float32"])
    shapes = [[t.shape for t in op.inputs.call(case).tensors] for case in fixed_cases(op.inputs)]
    assert all(x[0] == gates[0] for x, gates in shapes)
    *usual, long, longest = sorted(x[0] for x, _ in shapes)
    assert (max(usual), long, longest) == (257, 1025, 2049)


@pytest.mark.parametrize(("key_of", "status"), [(id, "pass"), (torch.Tensor.data_ptr, "fault")])
def test_offsets_may_be_cached_by_their_object_but_not_by_their_address(key_of, status):
    def sums(x, ends):
        return torch.stack([x[start:end].sum() for start, end in itertools.pairwise(ends)])

    def caching(x, offsets):
        return sums(x, cache.setdefault(key_of(offsets), (offsets, offsets.tolist()))[1])

    def make(T, dtype):
        return torch.randn(T, dtype=dtype), structures.offsets(4, total=T)

    cache = {}
    op = Op("sums", lambda x, offsets: sums(x, offsets.tolist()), make=make, dtypes=["float32"])
    case = op.inputs.with_sizes(op.inputs.signatures[0].case(), {"T": 67})
    assert judge(FunctionUnderTest(op, caching, adapter_for("cpu")), case).status == status


def test_special_values_meet_many_tokens_if_the_heads_are_named_after_them():
    op = Op("f", lambda x: x.cumsum(1), {"x": "B T H D"}, dtypes=["float32"])
    special = [case.sizes for case in fixed_cases(op.inputs) if case.values == "peak"]
    assert special and all(sizes["T"] > 16 > sizes["H"] for sizes in special)


def test_two_offsets_from_make_keep_their_own_totals():
    def inputs(B, T, S):
        return (
            torch.randn(T, 4),
            torch.randn(S, 4),
            structures.offsets(B, T),
            structures.offsets(B, S),
        )

    def reference(q, k, cu_q, cu_k):
        return segment_sums(q, cu_q) * segment_sums(k, cu_k)

    signature = described(Op("op", reference, make=inputs))
    assert "offsets up to T" in signature and "offsets up to S" in signature


def test_a_number_that_matters_only_to_a_write_through_data_is_varied():
    def step(weight, gradient, lr):
        weight.data.add_(gradient, alpha=-lr)

    op = Op("step", step, example=(torch.randn(4, 8), torch.randn(4, 8), 0.5), dtypes=["float32"])
    assert first_failure(op, lambda weight, gradient, lr: step(weight, gradient, 0.5))
