import sys
from dataclasses import replace

import pytest

from sketchtune.report.progress import show_progress
from sketchtune.report.standing import Standing
from sketchtune.tuner.progress import Overview, Progress

STATE = Progress(
    name="[red]mm", trials=10, failures=1, max_trials=100, elapsed=5.0, time_limit=20.0, latency=2e-3, flops=10**8
)
FIGURES = "10/100 trials (1 failed), best 2.00 ms, 50.0 GFLOP/s"


def test_a_pipe_gets_a_plain_line_now_and_then(capsys, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("sketchtune.report.progress.time.monotonic", lambda: now[0])
    with show_progress(True) as update:
        for now[0] in range(8):
            update(STATE)
    assert capsys.readouterr() == ("", f"[red]mm: {FIGURES}, 15 s left\n[red]mm: {FIGURES}, in 5.0 s\n")


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    with show_progress(True) as update:
        update(STATE)
    assert f"\r[red]mm ████░░░░░░░░░░░░ {FIGURES}, 15 s left " in capsys.readouterr().err


def test_the_best_so_far_is_shown_on_an_interrupt(capsys):
    with pytest.raises(KeyboardInterrupt), show_progress(True) as update:
        update(replace(STATE, trials=0, latency=None, max_trials=None, time_limit=None))
        update(STATE)
        raise KeyboardInterrupt
    assert capsys.readouterr().err == f"[red]mm: {FIGURES}, in 5.0 s\n"


def test_it_can_be_silenced(capsys):
    with show_progress(False) as update:
        update(STATE)
    assert capsys.readouterr() == ("", "")


def test_the_summary_of_several_workloads_is_not_cut_to_their_table(capsys):
    with show_progress(True) as update:
        update(Overview(**vars(STATE), tasks=(STATE, STATE), weights=(1, 1)))
        update(Standing(1.5, 0.25, "compute"))
    assert "1.50 times as fast as with no trials, 25% of the compute limit" in " ".join(capsys.readouterr().err.split())
