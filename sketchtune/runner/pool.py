"""The pool that hands tasks to workers, for making candidates, building, guessing, timing and clusters alike."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from itertools import chain
from typing import Any, Generic, Protocol, TypeVar

from sketchtune.deadlines import NEVER, is_past
from sketchtune.forks import no_fork
from sketchtune.runner import processes
from sketchtune.runner.processes import Root, Worker
from sketchtune.runtime.native import THREADS_VARIABLE, runtime
from sketchtune.target.host import usable_cores

Task = TypeVar("Task")

# LLVM keeps some memory from every kernel that it builds or loads, so a worker is then replaced.
CALLS_PER_PROCESS = 200
_VARIABLES = THREADS_VARIABLE, "CUDA_VISIBLE_DEVICES"  # those of the environment that say what workers run kernels on


class Workers(Protocol):
    """Where a pool's workers come from. Each has the `start`, `outcome` and `kill` of a `Worker`."""

    def acquire(self, busy: Collection[Any]) -> Any:
        """One more worker, or None if there is none to spare."""

    def release(self, worker: Any) -> None:
        """Take back a worker that has given its outcome."""

    def ready(self, workers: Collection[Any], deadline: float) -> list[Any]:
        """Wait until some of these have an outcome, or for the deadline."""


class Pool(Generic[Task]):
    """Tasks that are put in `waiting` start in order, as workers come free. `call_of` makes each one's call then."""

    def __init__(self, workers: Workers, call_of: Callable[[Task], Any], tasks: Iterable[Task] = ()) -> None:
        self.waiting = deque(tasks)
        self.running: dict[Any, Task] = {}
        self._workers, self._call_of = workers, call_of

    def __bool__(self) -> bool:
        return bool(self.waiting or self.running)

    def fill(self) -> None:
        """Start as many of the waiting tasks as there are workers for."""
        while self.waiting and (worker := self._workers.acquire(self.running)):
            self.running[worker] = task = self.waiting.popleft()
            worker.start(self._call_of(task))

    def collect(self, deadline: float = NEVER, idle_work: Iterable[object] = ()) -> list[tuple[Task, Any]]:
        """Wait for some running tasks to end, and give their outcomes; none at the deadline."""
        outcomes = []
        for worker in wait(self._workers.ready, self.running, deadline, idle_work):
            outcomes.append((self.running.pop(worker), worker.outcome()))
            self._workers.release(worker)
        return outcomes

    def outcomes(self, deadline: float = NEVER, idle_work: Iterable[object] = ()) -> Iterator[tuple[Task, Any]]:
        """Run the tasks, and yield each with its outcome, until all have ended or the deadline has come."""
        while self and not is_past(deadline):
            self.fill()
            yield from self.collect(deadline, idle_work)

    def recall(self) -> None:
        """Kill the running tasks, which then wait again."""
        while self.running:
            worker, task = self.running.popitem()
            worker.kill()
            self.waiting.append(task)

    def close(self) -> None:
        self.recall()
        self.waiting.clear()


def wait(
    ready: Callable[[Any, float], list[Any]], workers: Collection[Any], deadline: float, idle_work: Iterable[object]
) -> list[Any]:
    """As `ready`, but for as long as `idle_work` has steps to take, they are taken in place of waiting."""
    for _ in chain([None], idle_work):
        if (ended := ready(workers, 0)) or is_past(deadline):
            return ended
    return ready(workers, deadline)


class Forks:
    """Up to `width` workers that are forks of `parent`, and so begin with its imports and its state.

    All pools of one parent share its idle forks.
    """

    def __init__(self, parent: Worker, width: int) -> None:
        self._parent, self._width, self._idle = parent, width, parent.idle_forks

    def acquire(self, busy: Collection[Worker]) -> Worker | None:
        if len(busy) >= self._width:
            return None
        with suppress(IndexError):
            while (worker := self._idle.pop()).connection.poll():  # An idle worker sends nothing but its death.
                worker.close()
            return worker
        return self._parent.fork()

    def release(self, worker: Worker) -> None:
        if worker.pid and worker.calls < CALLS_PER_PROCESS:
            self._idle.append(worker)
        else:
            worker.close()

    ready = staticmethod(processes.ready)

    def close(self) -> None:
        """End the idle workers. Later tasks get new forks."""
        while self._idle:
            self._idle.pop().kill()


_roots: dict[object, tuple[Root, int]] = {}  # by what their processes have inherited; each with its number of users
_roots_lock = threading.RLock()


@contextmanager
def warm_root() -> Iterator[Root]:
    """The process to fork workers from. All who need one at the same time share it, and the last ends it."""
    inherited = os.getpid(), usable_cores(), *sys.path, *map(os.environ.get, _VARIABLES)
    with no_fork(), _roots_lock:
        root, users = _roots.get(inherited) or (Root(), 0)
        _roots[inherited] = root, users + 1
        if not users:
            root.start(_warm_up)
    try:
        yield root
    finally:
        with no_fork(), _roots_lock:
            if users := _roots.pop(inherited)[1] - 1:
                _roots[inherited] = root, users
            else:
                root.kill_all()
                for worker in (root, *root.idle_forks):
                    worker.close()


def _warm_up() -> None:
    """Do once, in the root, what every fork would otherwise do for itself."""
    for module in ("runner.bench", "runner.building", "space.portable"):
        import_module(f"sketchtune.{module}")
    runtime()
