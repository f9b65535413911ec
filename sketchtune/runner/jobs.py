"""Making what the cache on disk lacks: side by side in workers if there is much, and otherwise in this process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from typing import Generic, NamedTuple, TypeVar

from sketchtune import cache
from sketchtune.errors import Error
from sketchtune.runner.pool import Forks, Pool, warm_root
from sketchtune.runner.processes import Died
from sketchtune.target.host import usable_cores

WORTH_WORKERS = 4  # jobs; starting workers takes about as long as two
MAX_WORKERS = 8  # each holds the arrays of a check

Result = TypeVar("Result")


class Job(NamedTuple, Generic[Result]):
    call: Callable[[], Result]
    key: str | None  # in the cache. None if it runs the user's code, which neither a key nor a worker can know.


def results(jobs: Sequence[Job[Result]]) -> Iterator[Result]:
    """Yield each job's result in order, or raise its `Error`. Workers take the jobs in order too."""
    found = {job.key: cache.read(job.key) for job in jobs if job.key}
    missing = {job.key: job.call for job in jobs if job.key and found[job.key] is None}
    if len(missing) >= WORTH_WORKERS:
        width = min(usable_cores(), MAX_WORKERS)
        with warm_root() as root, closing(Pool(Forks(root, width), missing.__getitem__, missing)) as pool:
            for key, outcome in pool.outcomes():
                pool.fill()
                found[key] = outcome
                if not isinstance(outcome, Exception):
                    cache.write(key, outcome)
    for job in jobs:
        if isinstance(outcome := found[job.key] if job.key else None, Exception):
            raise Error(f"its worker crashed: {outcome}") if isinstance(outcome, Died) else outcome
        yield outcome if outcome is not None else cache.cached(job.key, job.call) if job.key else job.call()


@contextmanager
def head_start(parts: Sequence[str], setting: object) -> Iterator[None]:
    """Have workers start up now, for a task with a job for each of these parts, unless it has been done before."""
    key = cache.key("done", parts, setting)
    is_new = len(parts) >= WORTH_WORKERS and not cache.read(key)
    with warm_root() if is_new else nullcontext():
        yield
    if is_new:
        cache.write(key, True)
