"""The report: one HTML file that needs no network and holds no script."""

from base64 import b64encode
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from heapq import nlargest
from importlib.resources import files
from statistics import median

from sketchtune.database import Database, Record, Workload
from sketchtune.errors import Cause, Error
from sketchtune.report.history import History
from sketchtune.report.listing import as_python
from sketchtune.report.records import KEY_DIGITS, row, subject
from sketchtune.report.standing import standing_of
from sketchtune.report.tables import Row
from sketchtune.report.text import duration, figure, printable, printable_lines, span
from sketchtune.target import Target

try:
    import jinja2

    from sketchtune.report import charts
except ImportError as error:
    raise Error(f"the report needs {error.name}; install it with: pip install jinja2 matplotlib") from None

SECTIONS = 32  # each takes up to 300 kB and half a second, and a file to send by mail should stay under 10 MB
LISTING_CHARACTERS = 40_000  # ten times a tuned convolution
NO_KERNEL = {"latency": None, "gflops": None, "pinned": False}


@dataclass(frozen=True)
class Section:
    number: int  # its row in the overview
    best: Record | None
    history: History

    @property
    def gain(self) -> float | None:
        """How many times as fast as the median candidate the best one is."""
        best, latencies = self.best, [point.latency for point in self.history.points.items]
        return median(latencies) / best.latency if best and best.latency and len(latencies) > 1 else None


def render(database: Database, pairs: Iterable[tuple[Workload, Target]]) -> Iterator[str]:
    """Yield the page in pieces. Each pair has a row in the overview, and those with the most trials get a section."""
    overview: list[Row] = []

    def survey() -> Iterator[Section]:
        for number, (workload, target) in enumerate(pairs):
            best = database.best(workload.func, target)
            history = History(database.measurements(workload.func, target), best.timing if best else None)
            counts = {"trials": history.trials, "failed": history.failures.total(), "seconds": history.seconds}
            overview.append({**NO_KERNEL, **(row(best) if best else subject(workload, target)), **counts})
            yield Section(number, best, history)

    sections = nlargest(SECTIONS, survey(), key=lambda section: section.history.trials)
    return _template().generate(
        title=str(database).rpartition("/")[2],  # the folder is no business of those who are sent the page
        written=datetime.now(UTC),
        overview=overview,
        sections=sorted(sections, key=lambda section: section.number),
        standing_of=lambda best: standing_of(database, [(best, 1)]),
        charts=charts,
        Cause=Cause,
        key_digits=KEY_DIGITS,
    )


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "duration": duration,
        "figure": figure,
        "span": span,
        "text": printable,
        "whole": "{:,}".format,
        "python": as_python,
        "listing": _listing,
        "image": _image,
    }
    return environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))


def _listing(code: str) -> str:
    rest = "\n# The rest is left out; `sketchtune show` prints it all." if len(code) > LISTING_CHARACTERS else ""
    return printable_lines(code[:LISTING_CHARACTERS].rstrip()) + rest


def _image(svg: str) -> str:
    """Make a data URL of a chart. As an image, it shares no ids or styles with the page."""
    return "data:image/svg+xml;base64," + b64encode(svg.encode()).decode()
