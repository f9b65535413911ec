"""The primitives of a `Schedule` that compute the same function by other arithmetic."""

from sketchtune.schedule.forms import Forms


class Algorithms(Forms):
    """Each takes a `version`, which the trace holds, so that a stored trace always replays as the same arithmetic."""
