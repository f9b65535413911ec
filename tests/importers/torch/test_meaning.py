"""A compiled function does what it does in eager mode, beyond its values."""

import pytest
import torch
import torch.nn.functional as F

from harness.torch_cases import assert_agree, compiled
from sketchtune.importers.torch.plan import CompiledPart
from tests.importers.torch.nets import WORDS, Transformer, conv_net

pytestmark = pytest.mark.usefixtures("inference")

LAYOUTS = {
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT,
    "with gaps": lambda x: x[:, :, 1::2, 2:],
    "broadcast": lambda x: x[:, :1].expand(-1, 3, -1, -1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_inputs_may_have_any_strides_and_results_have_eager_s(compile, layout):
    def function(x, weight):
        return x.sin() + 1, F.conv2d(x, weight).relu(), (x * 2).permute(3, 1, 0, 2)[1:]

    args = LAYOUTS[layout](torch.randn(2, 3, 8, 6)), torch.randn(4, 3, 3, 3)
    found, expected = compile(function)(*args), function(*args)
    assert_agree(found, expected)
    assert [x.stride() for x in found] == [x.stride() for x in expected]


def test_a_tensor_without_gaps_reaches_the_kernels_uncopied(compile, plans):
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    run, addresses = compile(torch.exp), []
    run(x)
    part: CompiledPart = plans[0].parts[0]
    model = part.model

    def watched(arrays):
        results = model(arrays)
        addresses.extend(array.ctypes.data for array in (*arrays.values(), *results.values()))
        return results

    part.model = watched
    assert [x.data_ptr(), run(x).data_ptr()] == addresses


def test_results_alias_what_they_alias_in_eager_mode(compile):
    def function(x):
        y = x + 1
        return x[1], y, y.t(), y[0], x + 1, x.clone(), y.view(-1).clone()

    def sharing(results):
        storages = [each.untyped_storage().data_ptr() for each in (x, *results)]
        return [storages.index(each) for each in storages]

    x = torch.randn(3, 4)
    assert_agree(found := compile(function)(x), expected := function(x))
    assert sharing(found) == sharing(expected)


def test_each_call_gives_new_tensors_even_of_constants(compile):
    run = compile(lambda x: (torch.ones(3), x * 2))
    for result in run(torch.ones(3)):
        result.add_(5)
    assert_agree(run(torch.ones(3)), (torch.ones(3), torch.full((3,), 2.0)))


def test_updates_in_place_reach_inputs_and_their_aliases(compile, plans):
    def function(a, b):
        a[1:, ::2] *= 3
        b.add_(1)
        scratch = torch.zeros_like(a)
        scratch[0] = b[:4]
        scratch[scratch.sum(1) == 0] = 7
        return (scratch + a).relu_()

    ours, theirs = (base := torch.randn(3, 4)), base.clone()
    assert_agree([compile(function)(ours, ours.view(-1)), ours], [function(theirs, theirs.view(-1)), theirs])
    assert plans[0].parts


def test_types_are_promoted_as_pytorch_does(compile, plans):
    def function(byte, long, half, flag, double):
        arithmetic = byte * 3, byte - long, long / 4, long * half, half * double, flag + flag, flag * 1.5, byte.sum()
        return *arithmetic, long > 2.5, half == 0.1, byte < long, torch.where(flag, byte, half), long // -2, long.sin()

    long = torch.tensor([-3, 2, 3, 1 << 33])
    args = torch.tensor([0, 7, 100, 255]).byte(), long, torch.tensor([0.1, -2, 3, 0]).bfloat16(), long > 2
    args += (torch.tensor(0.3, dtype=torch.float64),)
    assert_agree(compile(function)(*args), function(*args))
    assert not plans[0].left


@pytest.mark.parametrize("how", ["bfloat16", "autocast"])
@pytest.mark.parametrize("make", [Transformer, conv_net])
def test_networks_run_in_bfloat16(compile, plans, make, how):
    dtype = torch.bfloat16 if how == "bfloat16" else torch.float32
    net, x = make().eval().to(dtype), torch.randn(2, 3, 12, 12, dtype=dtype)
    x = torch.randint(WORDS, (2, 7)) if make is Transformer else x
    with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
        assert_agree(found := compile(net)(x), net(x))
    assert (found.dtype, plans[0].left) == (torch.bfloat16, {})


def test_the_factors_of_a_product_of_integers_are_whole(compile):
    def function(x):
        return torch.addmm(x, x, x, alpha=2.6, beta=0.2)

    x = torch.arange(9).view(3, 3)
    assert_agree(compile(function)(x), function(x))


def test_empty_tensors_work(compile):
    def function(empty, x):
        return empty * 2, empty.sum(0) + x[0], empty.t() @ empty, torch.cat([empty, x, torch.empty(0)]), x[:0].exp()

    args = torch.empty(0, 3), torch.randn(2, 3)
    assert_agree(compile(function)(*args), function(*args))


@pytest.mark.parametrize(
    ("pick", "bad", "error"),
    [
        (lambda x, i: F.embedding(i, x), (4, -1), IndexError),
        (lambda x, i: x[i], (4, -5), IndexError),
        (lambda x, i: x.index_select(1, i), (3, -1), RuntimeError),
        (lambda x, i: x.gather(0, i[None]), (4, -1, 1 << 32), RuntimeError),
        (lambda x, i: F.cross_entropy(x[:2], i), (3, -1), RuntimeError | IndexError),
    ],
)
def test_a_bad_index_raises_pytorch_s_error(plans, pick, bad, error):
    run, x = compiled(lambda x, i: pick(x, i) + 1), torch.randn(4, 3)
    for index in bad:
        with pytest.raises(Exception, match="out of") as caught:
            run(x, torch.tensor([0, index]))
        assert isinstance(caught.value, error)
    assert_agree(run(x, torch.tensor([0, 2])), pick(x, torch.tensor([0, 2])) + 1)
    assert not plans[0].left


def test_dividing_an_integer_by_zero_raises(compile):
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compile(lambda a, b: (a + 1) // b)(torch.arange(3), torch.arange(3))


def test_a_query_that_sees_no_key_gives_zeros(plans):
    (q, k, v), mask = torch.randn(3, 1, 2, 20, 16), torch.rand(20, 20) > 0.5
    mask[3] = False
    found = compiled(F.scaled_dot_product_attention)(q, k, v, mask)
    assert_agree(found, F.scaled_dot_product_attention(q, k, v, mask))
    assert not found[:, :, 3].any()
    assert not plans[0].left


def test_a_sequence_that_is_all_padding_gives_what_the_fused_encoder_layer_gives(compile):
    layer, x = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval(), torch.randn(2, 3, 8)
    padding = torch.tensor([[False, False, True], [True, True, True]])
    with torch.no_grad():
        found, expected = (run(x, src_key_padding_mask=padding) for run in (compile(layer), layer))
    assert expected[1].isnan().all()
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_result_can_be_enlarged(compile, dtype):
    run, x = compile(lambda x: x + 1), torch.arange(6, dtype=dtype)
    assert_agree(run(x).resize_(4096)[:6], x + 1)
    assert_agree(torch.cat([x] * 99, out=run(x).resize_(0)), x.repeat(99))


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_evenly_spaced_numbers_are_eager_modes(compile, dtype):
    def spaced(x):
        return x + torch.linspace(4.3, 1, len(x), dtype=dtype)

    assert_agree(compile(spaced, dynamic=True)(x := torch.zeros(50, dtype=dtype)), spaced(x))
