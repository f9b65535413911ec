from sketchtune.tuner.search import EvolutionarySearch, best_by_model

MOST = 24  # a program with several reductions has over a hundred sketches, which mix the same few choices


def spread(sketches):
    """All of them, or evenly spaced ones if they are too many for a quick test."""
    count = min(len(sketches), MOST)
    return [sketches[position * len(sketches) // count] for position in range(count)]


def best_by_estimate(sketches, rng, count=8):
    return best_by_model(EvolutionarySearch(sketches, rng), count)
