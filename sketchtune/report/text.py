"""Figures and names as people read them."""

from sketchtune.runtime.figures import duration, figure

__all__ = ["duration", "figure", "printable", "printable_lines", "span"]


def span(seconds: float) -> str:
    """A length of time as a clock would tell it, such as "2 min 5 s"; 0 stands for one that is not known."""
    if seconds < 59.5:
        return f"{seconds:.{int(seconds < 9.95)}f} s" if seconds else "-"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60} min"


def printable(text: str) -> str:
    """`text` on one line, with whatever a terminal would act on written as an escape."""
    return text if text.isprintable() else "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
