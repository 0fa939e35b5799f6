"""Elements that the reference ignores hold NaN."""

import torch

from harness.frontends.user.unused import poisoned


def test_the_page_that_a_masked_load_of_a_block_table_gives_is_unused():
    def run(tensors):
        cache, table, lengths = tensors
        return torch.stack([cache[row[:n]].sum() for row, n in zip(table, lengths, strict=True)])

    given = [torch.arange(24.0).view(6, 4), torch.arange(6).view(2, 3), torch.tensor([3, 2])]
    cache, table, lengths = poisoned(run, given, "unused_nan")
    assert table.tolist() == [[5, 1, 2], [3, 4, 0]]
    assert cache[0].isnan().all() and run([cache, table, lengths]).isfinite().all()


def test_a_reference_that_asserts_on_nan_keeps_its_tensor():
    def run(tensors):
        assert tensors[0].isfinite().all()
        return tensors[0][:2] * 2

    assert poisoned(run, [torch.ones(4)], "unused_nan")[0].isfinite().all()
