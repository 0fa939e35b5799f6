"""The sampler, the parts of large calls, and reading a capture's files."""

import functools
import json
import sys
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
import triton

from harness.devices.emulation.gaps import is_gap_in_the_fake_device
from harness.devices.triton_internals import driver
from harness.devices.triton_internals.building.source import Bundle
from harness.devices.vendors.adapters import adapter_for
from harness.frontends.captured import folder as captured
from harness.frontends.loading import load_specs
from harness.frontends.tracer.harness_capture import host, storing
from harness.frontends.tracer.harness_capture.arguments import Arguments, items_of, results_in
from harness.frontends.tracer.harness_capture.capture_files import CaptureFiles
from harness.frontends.tracer.harness_capture.host import bits_on_host, range_of, values_of
from harness.frontends.tracer.harness_capture.libraries import _kernel_of
from harness.frontends.tracer.harness_capture.operators import operator_of
from harness.frontends.tracer.harness_capture.parts import index_of_largest
from harness.frontends.tracer.harness_capture.sampling import Priority, Sampler, Signature
from harness.frontends.tracer.harness_capture.sites import CallSite, CallSiteFinder
from harness.judging.checks.calls import FunctionUnderTest
from harness.judging.checks.judge import judge
from harness.judging.oracles.oracle import Tolerance
from harness.model.errors import HarnessError
from harness.service.recorded import JudgeRecorded, RecordedJudge
from harness.workers.setup import Setup

aten = torch.ops.aten


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.fixture
def folder(tmp_path):
    for name in ("calls", "tensors", "spool"):
        (tmp_path / name).mkdir()
    return tmp_path


def store(folder, op, args, spoil=lambda result: None, kernel=None, nth=1, **kwargs):
    """Make a call, store it with parts of 64 elements, and return the fields of its event."""
    operator, name = operator_of(op), op.name().removesuffix(".default")
    arguments = Arguments(args, kwargs, operator.parameters)
    call = storing.Call(name, operator, arguments, Signature(0, name, nth), CallSite())
    call.before = {i: bits_on_host(x, must_copy=True) for i, x in enumerate(arguments.tensors)}
    results = results_in((kernel or op)(*args))
    spoil([*results.values(), *arguments.tensors][0])
    call.ranges = {i: range_of(x) for i, x in enumerate(arguments.tensors)}
    event = storing.store(CaptureFiles(str(folder)), call, results, 64, 1e9)
    captured.write_index(folder, [captured.Entry(name, event["key"])])
    return event


def spec_and_case(folder, most_elements=float("inf")):
    (entry,) = captured.read_index(folder)
    spec = captured.with_captured_calls(load_specs(), folder, most_elements)[entry.op]
    return spec, spec.inputs.case_of(entry.key)


def recorded_verdict(folder, event, runs_all_shadows=False):
    request = JudgeRecorded(
        spec_and_case(folder)[1],
        Tolerance(),
        str(folder / "spool" / event["results"]),
        tuple(event["shared"]),
        runs_all_shadows,
    )
    return RecordedJudge(Setup((), "cpu", captured=str(folder)), None).answer(request)


def _targets(*shape):
    return (torch.arange(torch.Size(shape).numel()) % 7 - 1).view(shape)


def attention_backward():
    q, k, v = randn(2, 4, 9, 8), randn(2, 4, 10, 8), randn(2, 4, 10, 8) + 1
    return randn(2, 4, 9, 8) * 2, q, k, v, *_ATTENTION(q, k, v), 0.0, False


_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
_ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_ONES = torch.ones(6)
CALLS = {
    aten.addmm.default: lambda: (randn(40), randn(30, 5), randn(40, 5).t()),
    aten.bmm.default: lambda: (randn(5, 9, 3), randn(5, 3, 11)),
    aten.mul_.Tensor: lambda: (randn(30, 40), randn(30, 1).expand(30, 40)),
    aten.embedding.default: lambda: (randn(50, 40), torch.tensor([[49, 0, 7]] * 4)),
    aten._log_softmax.default: lambda: (randn(6, 7, 20), 1, False),
    aten.max.dim: lambda: (randn(20, 7, 30), 1),
    aten.sort.default: lambda: (randn(30, 7),),  # the dispatcher leaves out `dim=-1`
    aten.topk.default: lambda: (randn(30, 7), 3),
    aten.stack.default: lambda: ([randn(30, 4), randn(4, 30).t()], 1),
    aten.glu.default: lambda: (randn(30, 8),),
    aten.constant_pad_nd.default: lambda: (randn(9, 3, 20), [0, 0, 2, -1], 0.5),
    aten.reflection_pad1d_backward.default: lambda: (randn(6, 7, 8), randn(6, 7, 5), [1, 2]),
    aten.zeros.default: lambda: ([30, 40],),
    aten.new_full.default: lambda: (randn(50, 20), [3, 400], 2.5),
    aten.cat.default: lambda: ([randn(30, 4), torch.ones(1, 4).expand(30, 4)], -1),
    aten.native_layer_norm.default: lambda: (randn(4, 9, 6), [6], randn(6), None, 1e-5),
    aten.native_batch_norm.default: lambda: (
        *(randn(2, 6, 4, 4), randn(6), None, _ONES * 0, _ONES * 1, True, 0.1, 1e-5),
    ),
    aten.convolution.default: lambda: (
        *(randn(4, 2, 6, 6), randn(5, 2, 3, 3), randn(5), [1, 1], [0, 0], [1, 1], False, [0, 0], 1),
    ),
    aten.convolution_backward.default: lambda: (
        *(randn(2, 3, 4, 4), randn(2, 8, 6, 6), randn(3, 8, 3, 3), [3], [1, 1], [0, 0], [1, 1]),
        *(False, [0, 0], 1, [True] * 3),
    ),
    _ATTENTION_BACKWARD: attention_backward,
    aten.slice_backward.default: lambda: (randn(5, 4, 30), [5, 8, 30], 1, 4, 2**63 - 1, 1),
    aten.index.Tensor: lambda: (randn(9, 40), [torch.tensor([8, 0, 3])]),
    aten.index_add.default: lambda: (randn(5, 40), 0, torch.tensor([4, 4, 0]), randn(3, 40)),
    aten.gather.default: lambda: (randn(30, 2, 7), 2, _targets(30, 1, 3) + 1),
    aten.native_group_norm.default: lambda: (randn(20, 4, 3), randn(4), None, 20, 4, 3, 2, 1e-5),
    aten.select_backward.default: lambda: (randn(9, 30), [9, 3, 30], 1, 2),
    aten.upsample_bilinear2d.default: lambda: (randn(6, 7, 3, 3), [4, 4], False),
    aten.upsample_nearest2d_backward.default: lambda: (randn(6, 7, 6, 6), [6, 6], [6, 7, 3, 3]),
    aten._foreach_addcdiv_.ScalarList: lambda: (
        *([randn(300)], [randn(300) * 2], [randn(300).exp()], [-0.1]),
    ),
}


@pytest.mark.parametrize("op", CALLS, ids=str)
def test_a_part_of_a_call_is_right_exactly_if_the_call_is(folder, op):
    event = store(folder, op, CALLS[op]())
    outcome = recorded_verdict(folder, event)
    assert event["is_part"] and outcome.status == "pass" and not outcome.compared_nothing
    for most_elements in (float("inf"), 100):  # replayed at its own size, and shrunk
        spec, case = spec_and_case(folder, most_elements)
        assert (
            judge(FunctionUnderTest(spec, spec.adapt(op), adapter_for("cpu")), case).status
            == "pass"
        )

    def spoil_the_last(result):
        result[(-1,) * result.dim()] += 0.01

    assert recorded_verdict(folder, store(folder, op, CALLS[op](), spoil_the_last)).faults


@pytest.mark.parametrize("shape", [(30, 40), (30, 40, 9)], ids=str)
def test_no_dim_that_a_mask_indexes_is_cut(folder, shape):
    x, mask = randn(*shape), randn(30, 40) > 2
    for op, rest in ((aten.index.Tensor, ()), (aten.index_put_.default, (torch.tensor(1.0),))):
        event = store(folder, op, (x, [mask], *rest))
        assert event["is_part"] == (len(shape) == 3)
        assert recorded_verdict(folder, event).status == "pass"


def test_a_call_on_lists_is_split_although_it_starts_with_a_number(folder):
    items = items_of((0.9, [randn(3), randn(4)]), {})
    assert len(items) == 2
    for args, _ in items:
        event = store(folder, aten._foreach_pow.ScalarAndTensor, args)
        assert recorded_verdict(folder, event).status == "pass"


def test_a_norms_gradient_that_is_too_large_is_judged_without_its_sums(folder, monkeypatch):
    monkeypatch.setattr(storing, "_MOST_UNCUT_ELEMENTS", 200)
    op, (grad, x), weight = aten.native_layer_norm_backward.default, randn(2, 50, 6), randn(6)
    call = (grad, x, [6], *aten.native_layer_norm(x, [6], None, None, 0)[1:], weight, weight)
    for factor, status in ((1, "pass"), (1.05, "fault")):
        event = store(folder, op, (*call, [True] * 3), lambda result, by=factor: result.mul_(by))
        assert event["is_part"] and recorded_verdict(folder, event).status == status
    spec, case = spec_and_case(folder)
    assert judge(FunctionUnderTest(spec, op, adapter_for("cpu")), case).status == "pass"


REDUCTIONS = {
    aten.sum.default: lambda: (randn(40, 90).t(),),
    aten.mean.dim: lambda: (randn(1, 3000).bfloat16() + 1, [1], True),
    aten._foreach_norm.Scalar: lambda: ([randn(30, 100)], 2),
    aten.linalg_vector_norm.default: lambda: (randn(3000).half(), float("inf")),
    aten.std_mean.correction: lambda: (randn(60, 50) + 9,),
    aten.var.dim: lambda: (randn(1, 900), [1], False),
    aten.max.default: lambda: (randn(3000)[::2],),
    aten.argmin.default: lambda: (randn(60, 50).round().t(),),
    aten.count_nonzero.default: lambda: (randn(3000) > 0,),
    aten.dot.default: lambda: (randn(3000), randn(3000) + 1),
    aten.smooth_l1_loss.default: lambda: (randn(60, 50), randn(50).expand(60, 50)),
    aten.binary_cross_entropy_with_logits.default: lambda: (
        *(randn(60, 50) * 5, randn(50, 60).t().sigmoid(), None, randn(50).exp()),
    ),
    aten.nll_loss_forward.default: lambda: (randn(500, 6) - 3, _targets(500), _ONES * 2, 1, -1),
    aten.nll_loss2d_forward.default: lambda: (
        *(randn(9, 6, 7, 8) - 3, _targets(9, 7, 8), None, 2, -1),
    ),
}


@pytest.fixture
def _tiny_limits(monkeypatch):
    monkeypatch.setattr(storing, "_MOST_UNCUT_ELEMENTS", 600)
    monkeypatch.setattr(host, "_BLOCK_ELEMENTS", 500)
    monkeypatch.setattr("harness.frontends.captured.aten._MOST_SHADOWED", 200)


@pytest.mark.usefixtures("_tiny_limits")
@pytest.mark.parametrize("op", REDUCTIONS, ids=str)
def test_a_reduction_that_is_too_large_to_store_is_judged_from_its_sums(folder, op):
    def spoil(result):
        result.mul_(1.05) if result.is_floating_point() else result.add_(1)

    assert recorded_verdict(folder, store(folder, op, REDUCTIONS[op](), spoil)).faults
    outcome = recorded_verdict(folder, store(folder, op, REDUCTIONS[op]()))
    assert outcome.status == "pass" and not outcome.compared_nothing
    assert max(file.stat().st_size for file in folder.glob("tensors/*")) < 2500
    spec, case = spec_and_case(folder)
    assert spec.inputs.captured(case).is_summed
    assert judge(FunctionUnderTest(spec, op, adapter_for("cpu")), case).status == "pass"


def long_attention():
    q, k, v = randn(1, 4, 60, 4), randn(1, 2, 60, 4), randn(1, 2, 60, 4).flip(2)
    return q, k, v, 0.0, True


def long_attention_backward():
    q, k, v, *options = long_attention()
    return q.flip(3), q, k, v, *_ATTENTION(q, k, v, *options), *options


def convolution_backward():
    tensors = randn(9, 8, 4, 4), randn(9, 8, 6, 6), randn(8, 8, 3, 3)
    return *tensors, [8], [1, 1], [0, 0], [1, 1], False, [0, 0], 1, [True] * 3


def layer_norm_backward():
    (grad, x), weight = randn(2, 10, 4, 30), randn(4, 30)
    _, *saved = aten.native_layer_norm(x, [4, 30], None, None, 1e-5)
    return grad, x, [4, 30], *saved, weight, weight * 2, [True] * 3


@pytest.mark.usefixtures("_tiny_limits")
@pytest.mark.parametrize(
    "op, call, nth_call, judged",
    [
        (_ATTENTION, long_attention, 1, 0),
        (_ATTENTION_BACKWARD, long_attention_backward, 1, 0),
        (_ATTENTION_BACKWARD, long_attention_backward, 2, 1),
        (aten.convolution_backward.default, convolution_backward, 1, 0),
        (aten.convolution_backward.default, convolution_backward, 2, 1),
        (aten.native_layer_norm_backward.default, layer_norm_backward, 2, 1),
        (aten.native_layer_norm_backward.default, layer_norm_backward, 2, 2),
    ],
)
def test_calls_take_turns_at_the_results_that_need_different_parts(
    folder, op, call, nth_call, judged
):
    def wrong(*args):
        results = op(*args)
        results[judged][(-1,) * results[judged].dim()] += 0.01
        return results

    assert recorded_verdict(folder, store(folder, op, call(), kernel=wrong, nth=nth_call)).faults
    assert recorded_verdict(folder, store(folder, op, call(), nth=nth_call)).status == "pass"
    spec, case = spec_and_case(folder)
    assert judge(FunctionUnderTest(spec, op, adapter_for("cpu")), case).status == "pass"


@pytest.mark.usefixtures("_tiny_limits")
def test_a_call_that_does_not_fit_on_the_host_is_copied_in_blocks(folder, monkeypatch):
    monkeypatch.setattr(storing, "_MOST_HOST_BYTES", 1000)
    call = (randn(40).expand(70, 40), randn(70, 5), randn(40, 5).t())
    for change, status in ((0, "pass"), (0.01, "fault")):
        event = store(folder, aten.addmm.default, call, lambda x, by=change: x[-1, -1].add_(by))
        assert recorded_verdict(folder, event).status == status


def test_a_part_holds_a_dead_channel(folder):
    mean, variance = torch.zeros(64), torch.ones(64)
    x, variance[37] = randn(2, 64, 2, 2), 1e-20
    x[:, 37] *= 1e-6

    def spoil(result):
        result[:, 37] *= 2

    call = (x, None, None, mean, variance, False, 0.1, 1e-5)
    assert recorded_verdict(
        folder, store(folder, aten.native_batch_norm.default, call, spoil)
    ).faults


def test_a_gpus_norm_backward_has_float32_statistics_beside_half_weights(folder):
    op, (grad, x), weight = aten.native_layer_norm_backward.default, randn(2, 3, 6), randn(6)
    grad, x, weight = grad.bfloat16(), x.bfloat16(), weight.bfloat16()
    _, *saved = aten.native_layer_norm(x.float(), [6], None, None, 1e-5)

    def on_a_gpu(*args):
        wide = (each.float() if torch.is_tensor(each) else each for each in args)
        return tuple(each.bfloat16() for each in op(*wide))

    call = (grad, x, [6], *saved, weight, weight * 2, [True] * 3)
    for factor, status in ((1, "pass"), (1.05, "fault")):
        event = store(folder, op, call, lambda result, by=factor: result.mul_(by), on_a_gpu)
        assert recorded_verdict(folder, event).status == status


def test_a_gpus_fused_adam_rounds_its_betas(folder):
    op, grad = aten._fused_adam_.default, randn(40)
    options = {"lr": 1e-3, "weight_decay": 0.0, "eps": 1e-8, "amsgrad": False, "maximize": False}
    in_float32 = {"beta1": torch.tensor(0.9).item(), "beta2": torch.tensor(0.999).item()}
    for betas, status in ((in_float32, "pass"), ({"beta1": 0.9, "beta2": 0.99899}, "fault")):
        call = ([randn(41)[1:]], [grad], [grad * 0], [grad * 0], [], [torch.tensor(1.0)])
        kernel = functools.partial(op, **options, **betas)
        event = store(folder, op, call, kernel=kernel, beta1=0.9, beta2=0.999, **options)
        assert recorded_verdict(folder, event).status == status


def test_a_result_that_is_an_input_is_a_fault_unless_atens_is_too(folder):
    call = ([torch.ones(0), randn(30, 4)], 0)
    event = store(folder, aten.cat.default, call, kernel=lambda tensors, dim: tensors[1])
    assert [fault.kind for fault in recorded_verdict(folder, event).faults] == ["output_reused"]
    spec, case = spec_and_case(folder)
    under_test = FunctionUnderTest(spec, lambda tensors, dim: tensors[1], adapter_for("cpu"))
    assert judge(under_test, case).fault("output_reused")  # so that it can be shrunk
    event = store(folder, aten.type_as.default, (randn(4, 4), randn(1)))
    assert event["shared"] and recorded_verdict(folder, event).status == "pass"


def test_a_margin_is_not_that_of_the_first_few_shadows(folder, monkeypatch):
    monkeypatch.setattr(storing, "_cuts_along", lambda *_: [])
    event = store(folder, aten.silu_backward.default, (randn(150, 151), randn(151, 150).t()))
    first, settled = (recorded_verdict(folder, event, x).error_ratio for x in (False, True))
    assert 0 < settled < 0.3 and 1.5 * settled < first


def test_the_gradient_of_a_slice_is_shrunk_only_across_the_slice(folder):
    store(folder, aten.slice_backward.default, (randn(6, 4), [6, 8], 1, 4, 2**63 - 1, 1))
    spec, case = spec_and_case(folder)
    assert spec.inputs.size_names(case) == ["grad_output.shape[0]"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_values_are_read_without_torchs_kernels(dtype):
    x = torch.arange(256, dtype=torch.uint8).view(dtype)
    values = torch.from_numpy(values_of(bits_on_host(x), dtype)).float()
    torch.testing.assert_close(values, x.float(), rtol=0, atol=0, equal_nan=True)
    for sign in (1, -1):
        x = (torch.tensor([[1.0, -3.0], [4.0, 2.0]]) * sign).to(dtype).t()
        assert index_of_largest(bits_on_host(x)) == (0, 1)


def test_a_vendors_compiler_is_asked_for_its_own_libdevice():
    libdevice, bundle = driver._libdevice("triton.language.extra.ascend.libdevice"), Bundle()
    bundle.name_of(libdevice.pow, "_pow")
    assert "from triton.language.extra.ascend.libdevice import pow as _pow" in bundle.text
    assert triton.language.core.is_builtin(libdevice.pow)  # else its callers cannot be hashed
    with pytest.raises(AttributeError) as raised:
        libdevice.only_the_vendor_has_this()
    assert is_gap_in_the_fake_device(raised.value)


def test_a_kernel_in_a_librarys_folder_is_that_librarys(tmp_path, monkeypatch):
    for folder in ("gems", "gems/_nvidia", "gems/_nvidia/hopper"):
        name = folder.rpartition("/")[2]
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(__name__=name))
        sys.modules[name].__path__ = [str(tmp_path / folder)]
    function = SimpleNamespace(__module__="hopper.ops", __name__="mul", __qualname__="mul")
    assert _kernel_of("aten::mul.Tensor", function).library == "gems"


def test_equal_tensors_are_stored_once(folder):
    x = randn(8, 8)
    store(folder, aten.add.Tensor, (x, x.clone()))
    store(folder, aten.neg.default, (x,))
    assert len(list(folder.glob("tensors/*"))) == 1


def test_the_first_call_past_any_threshold_is_captured():
    sampler, signature, captured_peaks = Sampler(), Signature(0, "form"), []
    for signature.calls, peak in enumerate([3, 2, 3.1, 1, 3.05, 2.5, 3.2, 3, 2, 0.01, 2], 1):
        ranges = [(-peak, peak)]
        priority = sampler.by_inputs(signature, "layer", 2**20, ranges)
        if priority is not None:
            sampler.note_captured(signature, priority, "layer", ranges, [])
            captured_peaks += [peak] * (priority <= Priority.UNUSUAL_VALUES)
    assert captured_peaks == [3, 3.1, 3.2, 0.01]
    assert sampler.by_results(signature, [(0, 1)], [(float("nan"),) * 2]) is Priority.FIRST


def test_a_module_that_is_called_alone_has_its_name_in_the_model(monkeypatch):
    monkeypatch.setattr("torch.nn.modules.module._global_module_registration_hooks", OrderedDict())
    sites = CallSiteFinder()

    class Layer(torch.nn.Module):
        def forward(self):
            return sites.here().module

    model = torch.nn.ModuleDict({"encoder": torch.nn.ModuleList([Layer(), Layer()])})
    assert (model.encoder[:1][0](), Layer()()) == ("encoder.0", "Layer")


def test_a_damaged_capture_is_refused_and_runs_nothing(folder):
    event = store(folder, aten.neg.default, (randn(4),))
    path = folder / "calls" / f"{event['key']}.json"
    described = json.loads(path.read_text())
    for arguments in ([[{"torch": "load"}], {}], [[{"tensor": 5}], {}]):
        path.write_text(json.dumps(described | {"arguments": arguments}))
        with pytest.raises(HarnessError, match="damaged"):
            spec_and_case(folder)
    described["tensors"][0]["file"] = "../elsewhere"
    path.write_text(json.dumps(described))
    with pytest.raises(HarnessError, match="names none of its tensors"):
        spec_and_case(folder)
    captured.write_index(folder, [captured.Entry("aten::from_file", event["key"])])
    assert "aten::from_file" not in dict(captured.with_captured_calls(load_specs(), folder, 1))


def test_a_call_with_no_input_tensor_is_shrunk_by_its_size(folder):
    store(folder, aten.ones.default, ([512, 512],))
    spec, case = spec_and_case(folder, most_elements=1024)
    assert spec.inputs.call(case).leaves == [32, 32]
