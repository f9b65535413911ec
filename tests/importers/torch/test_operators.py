"""A seeded part of PyTorch's own samples. `benchmarks/torch_operators.py` runs them all."""

import random

import pytest
import torch

from harness.torch_cases import assert_as_accurate, check, is_claimed, op_infos, samples_of

# One of each family of translations, which must be wholly ours.
FAMILIES = """
    add addmm amax argmax cat clamp constant_pad_nd cumsum diagonal expm1 gather index_put index_select
    log_softmax nn.functional.avg_pool2d nn.functional.conv_transpose2d nn.functional.group_norm
    nn.functional.max_pool2d nn.functional.pad.reflect pow roll scatter_add slice_scatter unfold var
"""
RANDOM_SAMPLES = 40


@pytest.fixture(scope="module")
def infos():
    return op_infos()


@pytest.mark.parametrize("name", FAMILIES.split())
def test_a_sample_of_each_family_is_ours_and_agrees(infos, database, name):
    samples = [each for each in samples_of(infos[name], torch.float32) if is_claimed(infos[name], each)]
    random.Random(0).shuffle(samples)
    outcomes = (check(infos[name], sample, database) for sample in samples)
    assert any(plans and not plans[0].left for plans in outcomes)


def test_random_samples_agree_with_their_gradients(infos, database):
    rng, checked = random.Random(0), 0
    while checked < RANDOM_SAMPLES:
        info = infos[rng.choice(sorted(infos))]
        samples = samples_of(info, rng.choice([torch.float32, torch.bfloat16, torch.int64]), with_gradients=True)
        if samples and is_claimed(info, sample := rng.choice(samples)):
            checked += bool(check(info, sample, database))


def test_a_gradient_whose_terms_cancel_is_as_accurate_as_in_eager_mode(compile):
    def gradient(norm, x):
        return torch.autograd.grad(norm(x := x.clone().requires_grad_()), x, slope.to(x.dtype))[0]

    x, slope, norm = torch.randn(4096, 2), torch.randn(4096, 2), torch.nn.GroupNorm(1, 2, affine=False)
    expected, exact = gradient(norm, x + 9), gradient(norm, (x + 9).double())
    assert_as_accurate(found := gradient(compile(norm), x + 9), expected, exact)
    with pytest.raises(AssertionError):
        assert_as_accurate(found * 1.01, expected, exact)
