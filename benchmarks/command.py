"""Tuning by the command, in a process of its own, so that start-up and memory count as they do for a user."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

MEMORY_INTERVAL = 1.0  # seconds between readings of memory, each of which takes a core for a few milliseconds


def tune(func, database, seconds, seed=0):
    """Returns the wall time, and the peak memory of all the processes together."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "workload.py")
        script.write_text(func.script(), encoding="utf-8")
        flags = f"--db={database}", f"--time-limit={seconds}", f"--seed={seed}", "--quiet"
        start, peak = time.monotonic(), 0
        command = [sys.executable, "-m", "sketchtune", "tune", script, *flags]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                peak = max(peak, _memory_of_tree(process.pid))
                with suppress(subprocess.TimeoutExpired):
                    process.wait(MEMORY_INTERVAL)
        return time.monotonic() - start, peak


def _memory_of_tree(pid):
    """Resident bytes of a process and its descendants. Where the system can tell, a shared page counts once."""
    total = 0
    with suppress(psutil.Error):
        for process in (root := psutil.Process(pid), *root.children(recursive=True)):
            with suppress(psutil.Error):
                memory = process.memory_full_info()
                total += getattr(memory, "pss", memory.rss)
    return total
