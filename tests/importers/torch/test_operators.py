"""A seeded part of PyTorch's own samples. `benchmarks/torch_operators.py` runs them all."""

import random

import pytest
import torch

from harness.torch_cases import check, is_claimed, op_infos, samples_of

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
