import copy

import pytest
import torch
import torch.nn.functional as F

from harness.torch_cases import assert_agree, compiled
from tests.importers.torch.nets import WORDS, Transformer, conv_net


def trained(net, wrap, batches):
    """Take an optimiser's step on each batch, and return the losses, the gradients and the final state."""
    net, history = copy.deepcopy(net), []
    optimiser = torch.optim.SGD(net.parameters(), lr=0.1)
    loss_of = wrap(lambda x, labels: F.cross_entropy(net(x).flatten(0, -2), labels.flatten()))
    torch.manual_seed(1)
    for batch in batches:
        optimiser.zero_grad()
        (loss := loss_of(*batch)).backward()
        history.append([loss.detach(), *(p.grad for p in net.parameters() if p.requires_grad)])
        optimiser.step()
    return history, net.state_dict()


def left_to_pytorch(plans):
    return {name for plan in plans for name, _ in plan.left}


def test_a_transformer_trains_as_in_eager_mode_with_the_same_dropout(compile, plans):
    net, batches = Transformer(dropout=0.3), torch.randint(WORDS, (3, 2, 2, 9))
    assert_agree(trained(net, compile, batches), trained(net, lambda f: f, batches))
    assert [len(plan.parts) for plan in plans] == [1, 1]
    assert left_to_pytorch(plans) == {"aten.bernoulli.p", "aten.embedding_dense_backward.default"}


def test_dropout_of_a_transposed_tensor_drops_what_eager_mode_does(compile):
    def outcome(run):
        torch.manual_seed(1)
        return run(x.permute(2, 0, 1), 0.5)

    x = torch.ones(3, 4, 5, requires_grad=True)
    assert_agree(outcome(compile(F.dropout)), outcome(F.dropout))


def test_a_convolutional_net_trains_as_in_eager_mode_and_updates_its_statistics(plans):
    net, batches = conv_net(), [(torch.randn(4, 3, 12, 12), torch.randint(5, (4,))) for _ in range(3)]
    assert_agree(trained(net, compiled, batches), trained(net, lambda f: f, batches))
    assert len(plans) == 2
    assert not left_to_pytorch(plans)


def test_training_at_new_lengths_compiles_nothing_more(compile, plans):
    net, batches = Transformer(), [torch.randint(WORDS, (2, 3, length)) for length in (9, 14, 5)]
    net.words.requires_grad_(False)
    assert_agree(trained(net, lambda f: compile(f, dynamic=True), batches), trained(net, lambda f: f, batches))
    assert len(plans) == 2


@pytest.mark.parametrize("mask", [None, torch.rand(2, 1, 5, 7) > 0.6])
def test_attention_with_shared_heads_has_the_right_gradients(compile, plans, mask):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    operands = [torch.randn(shape, requires_grad=True) for shape in ((2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8))]
    found, expected = (torch.autograd.grad(f(*operands).square().sum(), operands) for f in (compile(attend), attend))
    assert_agree(found, expected)
    assert not left_to_pytorch(plans)


def test_a_max_pools_gradient_is_ours_at_any_size(compile, plans):
    pool = torch.nn.MaxPool2d(3, 2, 1)
    run = compile(pool, dynamic=True)
    for shape in (2, 3, 9, 12), (3, 4, 14, 7):
        x = torch.randn(shape, requires_grad=True)
        assert_agree(*(torch.autograd.grad(each(x).square().sum(), x) for each in (run, pool)))
    assert [plan.left for plan in plans] == [{}, {}]


def test_a_window_that_lies_wholly_in_the_padding_has_no_gradient(compile):
    x = torch.randn(1, 1, 2, 2, requires_grad=True)
    compile(torch.nn.MaxPool2d(2, padding=1, dilation=3))(x).sum().backward()
    assert not x.grad.any()
