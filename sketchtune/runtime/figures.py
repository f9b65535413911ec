"""Times and other figures as people read them, in a kernel's explanation and in reports."""


def duration(seconds: float) -> str:
    """A time to three digits, such as "41.7 us"."""
    for unit, size in (("ns", 1e-9), ("us", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * size:
            return f"{figure(seconds / size)} {unit}"
    return f"{figure(seconds)} s"


def figure(number: float) -> str:
    """A number to at least three digits, with no exponent."""
    exponent = int(f"{number:.2e}".partition("e")[2])
    return f"{number:.{max(0, 2 - exponent)}f}"
