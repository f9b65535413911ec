"""Finding the processes that a runner has started. It needs Linux's /proc."""

import time
from contextlib import suppress
from pathlib import Path


def _living():
    """The number, the parent and the session of each process."""
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, parent, _, session, *_ = path.read_text().rpartition(")")[2].split()
            if state != "Z":
                yield int(path.parent.name), int(parent), int(session)


def in_session(session):
    return [pid for pid, _, its_session in _living() if its_session == session]


def sessions_started_by(parent):
    return [pid for pid, its_parent, session in _living() if its_parent == parent and session == pid]


def survivors(sessions, spared=()):
    """The processes that are still in these sessions after ten seconds."""
    end = time.monotonic() + 10
    while True:
        left = [pid for session in sessions for pid in in_session(session) if pid not in spared]
        if not left or time.monotonic() > end:
            return left
        time.sleep(0.05)
