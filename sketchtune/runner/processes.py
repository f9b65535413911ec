"""Worker processes that may crash or hang, and are replaced in milliseconds.

One fresh interpreter is started, so the user's main module is never imported and a notebook is like any script. All
other workers are forks, of that root or of each other, and so begin with the imports and the state of a warm process.
They share a session of their own: the terminal's Ctrl-C does not reach them, and one signal ends them all.
"""

from __future__ import annotations

import gc
import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import connection as connections
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import sketchtune.ir.func  # noqa: F401 - or pickling a program would import it, where a fork does not wait
from sketchtune.deadlines import NEVER, seconds_until
from sketchtune.errors import Error, needs_memory

PARENT_CHECK_INTERVAL = 0.25  # seconds for which workers may outlive a parent that was killed outright
COLLECT_EVERY = 50_000  # new objects, in place of Python's 700: a build makes many, and hardly any cycles

# Forking is safe only without threads, and a BLAS thread that spins would disturb a timing.
_ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_START = "from sketchtune.runner.processes import serve_as_root; serve_as_root()"


class Died(Exception):
    """A worker ended before it answered."""

    def __init__(self, status: int | None) -> None:
        """`status` is an exit status, or a signal's number negated."""
        super().__init__(
            "lost" if status is None else signal.strsignal(-status) if status < 0 else f"exit status {status}"
        )
        self.timed_out = status in (-signal.SIGALRM, -signal.SIGPROF)


class Worker:
    """A process that runs one call at a time."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.pid: int | None = None  # known once it has greeted us
        self.calls = 0
        self.idle_forks: list[Worker] = []
        self._forking = threading.Lock()

    def start(self, call: Callable[[], object]) -> None:
        """Have the worker run a call that can be pickled. If it is dead, `outcome` will say so."""
        self.calls += 1
        self._send(call)

    def outcome(self) -> Any:
        """What the call returned, the `Error` that it raised, or `Died`. Ask once `ready` has named the worker."""
        kind, value = self._receive()
        if kind == "bug":
            raise RuntimeError(f"in a worker process:\n{value}")
        return Died(value) if kind == "died" else value

    def fork(self) -> Worker:
        """A copy of this worker, made when it has finished what it was asked before. This does not wait."""
        ours, theirs = socket.socketpair()
        with theirs, self._forking, suppress(OSError), _as_socket(self.connection) as channel:
            self._send(None)  # which asks for a fork
            socket.send_fds(channel, [b"."], [theirs.fileno()])
        return Worker(_as_connection(ours))

    def close(self) -> None:
        """Let it go. A worker that is idle ends by itself."""
        self.connection.close()

    def kill(self) -> None:
        with suppress(OSError):
            if self.pid is None:
                # Either its greeting is here already, or it will fail to send one and end.
                with _as_socket(self.connection) as channel:
                    channel.shutdown(socket.SHUT_RD)
                self.greet()
            if self.pid:
                os.kill(self.pid, signal.SIGKILL)
        self.pid = None
        self.close()

    def greet(self) -> bool:
        """Read its first message, and say whether it came to life."""
        kind, pid = self._receive()
        self.pid = pid if kind == "hello" else None
        return kind == "hello"

    def _send(self, request: object) -> None:
        with suppress(OSError):
            self.connection.send(request)

    def _receive(self) -> tuple[str, Any]:
        try:
            kind, value = self.connection.recv()
        except (EOFError, OSError):
            kind, value = "died", None
        if kind == "died":
            self.pid = None
        return kind, value


class Root(Worker):
    """The first worker. Give it no long calls: while idle, it watches for our death."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **_ONE_THREAD, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,
            )
        super().__init__(_as_connection(ours))
        self.kill_all = weakref.finalize(self, _kill_session, self._process, os.getpid())


def ready(workers: Iterable[Worker], deadline: float) -> list[Worker]:
    """Wait until some workers have an outcome. None are returned at the deadline."""
    by_connection: dict[object, Worker] = {worker.connection: worker for worker in workers}
    while True:
        timeout = None if deadline == NEVER else max(0.0, seconds_until(deadline))
        waiting = [worker.connection for worker in by_connection.values()]
        found = [by_connection[connection] for connection in connections.wait(waiting, timeout)]
        strangers = [worker for worker in found if worker.pid is None]
        if not all(worker.greet() for worker in strangers):
            raise Error("the worker processes were lost; if they printed no reason, memory may have run out")
        if not strangers:
            return found


@contextmanager
def time_limit(seconds: float | None, *, processor_time: bool = False) -> Iterator[None]:
    """In a worker: die if the block takes longer. The system does it, so it works in the middle of native code."""
    if seconds is None:
        yield
        return
    timer = signal.ITIMER_PROF if processor_time else signal.ITIMER_REAL
    signal.setitimer(timer, seconds)
    try:
        yield
    finally:
        signal.setitimer(timer, 0)


def in_worker() -> bool:
    return _START in sys.orig_argv


def serve_as_root() -> NoReturn:
    import resource

    # A crash is an everyday event here, and a core dump would make it a slow one.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # What the user's process ignores or blocks is inherited, and `time_limit` needs its signals.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for number in (signal.SIGALRM, signal.SIGPROF):
        signal.signal(number, signal.SIG_DFL)
    connection, parent = Connection(int(sys.argv[1])), int(sys.argv[2])
    gc.set_threshold(COLLECT_EVERY)
    try:
        _serve(connection, parent)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    os.killpg(0, signal.SIGKILL)
    raise AssertionError


def _serve(connection: Connection, parent: int | None = None) -> NoReturn:
    children: dict[int, Connection] = {}

    def report_deaths(*_: object) -> None:
        for pid in list(children):
            if pid in children and (ended := _reap(pid)) is not None:
                with suppress(OSError), children.pop(pid) as line:
                    line.send(("died", ended))

    signal.signal(signal.SIGCHLD, report_deaths)
    connection.send(("hello", os.getpid()))
    while True:
        # The pipe's end is not enough to go by: a process that the parent has forked holds it open too.
        while parent and not connection.poll(PARENT_CHECK_INTERVAL):
            if os.getppid() != parent:
                raise EOFError
        if call := connection.recv():
            connection.send(_run(call))
            continue
        gc.freeze()  # or the child's first full collection would copy every page
        with _as_socket(connection) as channel:
            line = Connection(socket.recv_fds(channel, 1, 1)[1][0])
        if pid := os.fork():
            children[pid] = line
            report_deaths()
            continue
        try:
            for inherited in (connection, *children.values()):
                inherited.close()
            _serve(line)
        finally:
            os._exit(1)


def _reap(pid: int) -> int | None:
    """A child's exit status, if it has ended and a nested signal handler did not take the status first."""
    with suppress(ChildProcessError):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
    return None


def _run(call: Callable[[], object]) -> tuple[str, object]:
    try:
        with needs_memory("finish the work of a worker process"):
            return "ended", call()
    except Error as error:
        return "ended", error
    except Exception:
        return "bug", traceback.format_exc()


def _as_connection(end: socket.socket) -> Connection:
    end.setblocking(True)  # whatever `socket.setdefaulttimeout` says
    return Connection(end.detach())


def _as_socket(connection: Connection) -> socket.socket:
    channel = socket.socket(fileno=os.dup(connection.fileno()))
    channel.setblocking(True)
    return channel


def _kill_session(process: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
