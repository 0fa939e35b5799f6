"""`ops` from real PyTorch code: autograd, `torch.compile`, and `enabled()`."""

import logging

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from conftest import DEVICE

BACKEND = "inductor" if DEVICE == "cuda" else "aot_eager"


def tensor(values):
    return torch.tensor(values, device=DEVICE, requires_grad=True)


def test_gradients_at_zeros_and_masked_rows(ops):
    x = tensor([2.0, 0.0, 4.0])
    assert torch.autograd.grad(ops.prod(x), x)[0].tolist() == [0, 8, 0]
    x = tensor([1e30, 1e30, 0.0, 0.0])
    assert torch.autograd.grad(ops.prod(x), x)[0].tolist() == [0, 0, 0, 0]
    assert torch.autograd.grad(ops.log_softmax(x, 0).sgn().sum(), x)[0].tolist() == [0, 0, 0, 0]
    x = tensor([[-torch.inf, -torch.inf], [0.0, 0.0]])
    (gradient,) = torch.autograd.grad(ops.safe_softmax(x, 1)[:, 0].sum(), x)
    assert gradient.tolist() == [[0, 0], [0.25, -0.25]]


@pytest.mark.parametrize("dims", [(2,), (0,), (0, 2), (1, 2), (0, 1, 2)])
@pytest.mark.parametrize("keepdim", [False, True])
def test_a_reductions_gradient_follows_changing_shapes_and_any_layout(ops, dims, keepdim):
    for shape in ((3, 4, 5), (3, 4, 6), (2, 6, 5), (3, 4, 5)):
        x = torch.randn(shape, device=DEVICE, requires_grad=True)
        results = ops.logsumexp(x, dims, keepdim), x.logsumexp(dims, keepdim)
        spaced = torch.randn(*results[1].shape, 2, device=DEVICE)[..., 1]
        for grad in (spaced.contiguous(), spaced, spaced.flatten()[0].expand_as(spaced)):
            actual, expected = (torch.autograd.grad(y, x, grad, True) for y in results)
            torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.int8])
def test_a_tiles_padding_leaves_a_product_unchanged(ops, dtype):
    assert ops.prod_dim(torch.full((3, 5), 2, dtype=dtype, device=DEVICE), 1).tolist() == [32] * 3


def test_a_gradient_has_the_dtype_of_its_input(ops):
    x = tensor([0.5, 1.5]).half()
    for result in (ops.log_softmax(x, 0, True), ops.prod(x, dtype=torch.float64)):
        assert torch.autograd.grad(result.sum(), x)[0].dtype == torch.float16


def test_log_softmax_has_a_second_derivative_and_the_others_refuse_one(ops):
    x = tensor([[0.5, 1.5, -1.0]]).double()
    assert torch.autograd.gradgradcheck(lambda x: ops.log_softmax(x, 1), x)
    (first,) = torch.autograd.grad(ops.logsumexp(x, 1), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        first.sum().backward()


def test_exponential_cuts_the_gradient_as_aten_does(ops):
    x = tensor([1.0, 2.0])
    assert torch.autograd.grad(ops.exponential_(x * 2).sum(), x)[0].tolist() == [0, 0]
    with pytest.raises(RuntimeError, match="leaf"):
        ops.exponential_(x)


def test_everything_compiles_as_one_graph(ops):
    def model(x):
        y = ops.log_softmax(x, -1)
        back = ops.log_softmax_backward(x, y, 1, x.dtype)
        rows = ops.logsumexp(back, 1) + ops.prod_dim(ops.safe_softmax(y, 0) + 1, 1)
        return rows.sum() + ops.prod(x[0]) + ops.logsumexp(x, [0, 1])

    compiled = torch.compile(model, fullgraph=True, backend=BACKEND)
    for shape in ((3, 5), (4, 7)):  # the second makes the sizes symbolic
        x = torch.randn(shape, device=DEVICE, requires_grad=True)
        got, due = ((y, torch.autograd.grad(y, x)) for y in (compiled(x), model(x)))
        torch.testing.assert_close(got, due)


def test_compiled_draws_are_fresh_in_every_call(ops):
    def draw(x):
        return [x * ops.exponential_(torch.zeros(64, device=DEVICE), 2.0) for _ in range(2)]

    compiled = torch.compile(draw, fullgraph=True, backend=BACKEND)
    draws = torch.cat([*compiled(tensor(1.0)), *compiled(tensor(1.0))])
    assert len(draws.unique()) == 256
    assert 0.35 < draws.mean() < 0.65


def test_a_compiled_checkpoint_recomputes_the_same_draws(ops):
    def noisy(w):
        return checkpoint(
            lambda w: w * ops.exponential_(torch.empty_like(w)), w, use_reentrant=False
        )

    w = tensor([1.0] * 4)
    y = torch.compile(noisy, fullgraph=True, backend=BACKEND)(w)
    assert torch.equal(torch.autograd.grad(y.sum(), w)[0], y)


def test_a_tangent_is_never_dropped(ops):
    with forward_ad.dual_level():
        x = forward_ad.make_dual(*torch.eye(2, device=DEVICE))
        with pytest.raises(NotImplementedError, match="forward-mode"):
            ops.log_softmax(x, 0)
        with ops.enabled():
            assert forward_ad.unpack_dual(x.log_softmax(0)).tangent is not None


def test_draws_into_a_negated_view_are_positive(ops):
    view = torch.zeros(9, dtype=torch.cfloat, device=DEVICE).conj().imag
    assert (ops.exponential_(view) > 0).all()


def routed(caplog):
    return {record.args[0] for record in caplog.records if "is routed" in record.msg}


def test_enabled_routes_each_op_and_restores_it_even_after_an_error(ops, caplog):
    def calls():
        x = tensor([[0.5, 1.5], [2.0, -1.0]])
        x.log_softmax(1)[0, 0].backward()
        torch.empty(3, device=DEVICE).exponential_()
        left_to_aten = (x.detach() * 1j).prod(), x.detach().prod(0, dtype=torch.cfloat)
        left_to_aten += (x.detach().abs().to(torch.uint16).prod(),)
        softmax = torch.ops.aten._safe_softmax(x, 1)
        return x.grad, x.logsumexp((0, 1)), x.prod(), x.prod(1, True), softmax, left_to_aten

    caplog.set_level(logging.DEBUG, "ops")
    with pytest.raises(ZeroDivisionError), ops.enabled():
        with ops.enabled():
            pass
        inside = calls()
        raise ZeroDivisionError
    assert len(routed(caplog)) == 7
    caplog.clear()
    torch.testing.assert_close(inside, calls())
    assert not routed(caplog)


def train_and_sample():
    torch.manual_seed(0)
    words, width, length = (5003, 128, 32) if DEVICE == "cuda" else (53, 16, 6)
    embed, head = nn.Embedding(words, width), nn.Linear(width, words)
    layers = [nn.TransformerEncoderLayer(width, 2, 64, 0.0, batch_first=True) for _ in range(2)]
    model = nn.ModuleList([embed, head, *layers]).to(DEVICE)

    def logits(tokens):
        x = embed(tokens)
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], DEVICE)
        with sdpa_kernel(SDPBackend.MATH):
            for layer in layers:
                x = layer(x, mask)
        return head(x)

    tokens = torch.randint(words, (4, length), device=DEVICE)
    loss = nn.functional.cross_entropy(logits(tokens[:, :-1]).mT, tokens[:, 1:])
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    with torch.no_grad():
        for _ in range(length):
            tokens = torch.cat([tokens, logits(tokens)[:, -1].softmax(-1).multinomial(1)], 1)
    return loss, [weight.grad for weight in model.parameters()], tokens


def test_a_transformer_trains_and_samples_as_in_plain_torch(ops, caplog):
    caplog.set_level(logging.DEBUG, "ops")
    plain = train_and_sample()
    with ops.enabled():
        ours = train_and_sample()
    used = {"_log_softmax", "_log_softmax_backward_data", "_safe_softmax", "exponential_"}
    assert routed(caplog) == used
    torch.testing.assert_close(ours[:2], plain[:2])
    if DEVICE == "cuda":  # only there are the draws aten's own
        assert torch.equal(ours[2], plain[2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_exponential_treats_an_empty_tensor_as_aten_does(ops, dtype):
    empty = torch.zeros(3, 4, dtype=dtype, device=DEVICE)[2:2]
    assert ops.exponential_(empty) is empty
    with pytest.raises(RuntimeError, match="leaf Variable"):
        ops.exponential_(torch.zeros(0, 4, device=DEVICE, requires_grad=True))
