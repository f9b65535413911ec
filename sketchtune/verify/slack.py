"""How much further from the reference a kernel may be if its trace holds an algorithm, which rounds in its own way."""

from sketchtune.schedule.trace import Trace

# By primitive, the multiple of the derived tolerance. Each is over 1, which stands for no algorithm.
SLACK = {
    "reassociate": 2,  # the same products, summed in chains of other lengths
    "factor_scales": 2,  # the sums are exact, but are scaled in another order
    "fold_scales": 2,  # the same factors in another order
    "online_reduce": 2,  # each term is scaled once more
    "fuse_attention": 2,  # each term is scaled once for each chunk, and a weight is rounded as coarsely as the result
    "winograd": 8,  # the transforms of F(4x4, 3x3) scale an error by about ten, and derived tolerances have room
}


def slack_of(trace: Trace) -> float:
    """Return the slack of a trace's loosest algorithm. Errors add up from stage to stage, as the tolerance does."""
    return max((SLACK.get(instruction.name, 1) for instruction in trace.instructions), default=1)
