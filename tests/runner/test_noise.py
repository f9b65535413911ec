import pytest

from sketchtune.runner import noise


def test_noise_is_the_mean_s_excess_over_the_fastest():
    assert noise.noise_of([2, 2, 2]) == 0 and noise.noise_of([1, 1, 4]) == 1
    assert noise.timing_noise() > 0


def test_lasting_noise_gives_one_warning_and_a_burst_none(recwarn):
    noise._warn_once.cache_clear()
    watch = noise.NoiseWatch()
    for level in [0.01] * 5 + [3, None, 3] + [0.01] * 7:
        watch.add(level)
    assert not recwarn
    with pytest.warns(UserWarning, match="timings are noisy") as caught:
        for watch in (noise.NoiseWatch(), noise.NoiseWatch()):
            for _ in range(20):
                watch.add(1.0)
    assert len(caught) == 1
