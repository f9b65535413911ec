import pytest
import sympy
import torch
import torch.nn.functional as F

from harness.torch_cases import assert_agree, compiled
from sketchtune.importers.torch.sizes import ranges_for
from tests.importers.torch.nets import WORDS, Transformer, conv_net

pytestmark = pytest.mark.usefixtures("inference")


def test_a_new_length_or_batch_costs_no_compile(compile, plans):
    net = Transformer().eval()
    run = compile(net, dynamic=True)
    for shape in (2, 7), (3, 33), (2, 2), (5, 101):
        ids = torch.randint(WORDS, shape)
        assert_agree(run(ids), net(ids))
    assert [(len(plan.parts), plan.left) for plan in plans] == [(1, {})]


def test_images_of_any_size_share_a_plan(compile, plans):
    net = conv_net().eval()
    run = compile(net)
    for shape in (2, 3, 16, 16), (3, 3, 20, 27), (4, 3, 31, 18):
        x = torch.randn(shape)
        assert_agree(run(x), net(x))
    assert [plan.left for plan in plans] == [{}, {}]  # Dynamo first takes the sizes to be fixed


def test_a_length_gets_its_reach_before_a_batch_does():
    batch, length = sympy.symbols("batch length")
    allowed = dict.fromkeys((batch, length), range(2, 1 << 30))
    ranges = ranges_for({batch: 3, length: 50}, allowed, [12 * batch * length**2], {})
    assert ranges == {batch: range(2, 9), length: range(2, 513)}


def test_a_call_beyond_the_range_widens_it_once(plans):
    run = compiled(lambda x: x.softmax(0) * len(x), dynamic=True)
    for length, count in (5, 1), (512, 1), (513, 2), (2000, 2), (3, 2):
        x = torch.randn(length)
        assert_agree(run(x), x.softmax(0) * length)
        assert len(plans) == count
    assert not any(plan.left for plan in plans)


def test_a_cache_that_grows_keeps_its_plan(compile, plans):
    def step(past, new):
        keys = torch.cat([past, new], 2)
        return keys, F.scaled_dot_product_attention(new, keys, keys)[:, :, -1] + torch.arange(keys.shape[2])[-1]

    run, past = compile(step), torch.empty(1, 2, 0, 8)
    for _ in range(6):
        new = torch.randn(1, 2, 1, 8)
        assert_agree(found := run(past, new), step(past, new))
        past = found[0]
    assert len(plans) == 3  # for an empty cache, for one of length 1, and for the rest
    assert not plans[-1].left


def test_a_size_may_be_used_as_a_number(compile, plans):
    def function(x):
        count = x.shape[1]
        return torch.ones(count, count).tril() @ x.t() / count**0.5 + torch.arange(count).sum()

    run = compile(function, dynamic=True)
    for x in torch.randn(3, 9), torch.randn(4, 5):
        assert_agree(run(x), function(x))
    assert [plan.left for plan in plans] == [{}]


def test_an_integer_argument_may_take_any_value(compile):
    run, x = compile(lambda x, n: x * n + 1, dynamic=True), torch.arange(6)
    for n in 3, 400, 0, -5, 1 << 40, 4:
        assert_agree(run(x, n), x * n + 1)


def test_sizes_that_depend_on_the_data_are_left_to_pytorch(compile):
    def function(x):
        return (x * 2)[x > 0].exp().sum() + x.sum()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        run = compile(function, fullgraph=True)
        for x in torch.randn(3, 9):
            assert_agree(run(x), function(x))


def test_a_length_may_have_to_fit_a_table_or_another_length(plans):
    def function(x, mask):
        places = torch.arange(len(x) + 1)
        return F.embedding(places, table) * mask[places, None]

    torch._dynamo.mark_static(table := torch.randn(40, 1))
    run = compiled(function, dynamic=True)
    for length, masked in (5, 6), (39, 70):
        x, mask = torch.randn(length), torch.randn(masked)
        assert_agree(run(x, mask), function(x, mask))
    assert [plan.left for plan in plans] == [{}]
    for length, masked in (40, 70), (9, 7):
        with pytest.raises(IndexError):
            run(torch.randn(length), torch.randn(masked))


@pytest.mark.parametrize("heads", [[(8, 2), (6, 3)], [(4, 4)]])
def test_attention_is_ours_when_all_its_sizes_are_symbolic(compile, plans, heads):
    def attend(q, k):
        return F.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True)

    run = compile(attend, dynamic=True)
    for counts in heads:
        for length in 20, 33:
            q, k = (torch.randn(5, count, length, 16) for count in counts)
            assert_agree(run(q, k), attend(q, k))
    assert [plan.left for plan in plans] == [{}] * len(heads)
