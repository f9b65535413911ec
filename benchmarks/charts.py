"""The charts of the results page, as SVG."""

from math import ceil

import matplotlib
from matplotlib.figure import Figure

OURS, THEIRS, SHORT = "#2166ac", "#d6604d", "#999999"
matplotlib.rcParams.update(
    {"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}
)


def bars(path, groups, title):
    """`groups` maps a heading to the speed ratio of each of its rows."""
    figure = Figure(figsize=(9, 3.3), layout="constrained")
    widths = [len(ratios) for ratios in groups.values()]
    panels = figure.subplots(1, len(groups), sharey=True, width_ratios=widths, squeeze=False)[0]
    for panel, (heading, ratios) in zip(panels, groups.items()):
        drawn = panel.bar(ratios.keys(), ratios.values(), color=[OURS if r >= 1 else SHORT for r in ratios.values()])
        panel.bar_label(drawn, fmt="%.2f", fontsize=7)
        panel.axhline(1, color=THEIRS, linewidth=1)
        panel.set_title(heading, fontsize=9)
        panel.tick_params(axis="x", rotation=90)
    panels[0].set_ylabel("speed / fastest library")
    figure.suptitle(title)
    figure.savefig(path, metadata={"Date": None})


def curves(path, runs, title):
    """`runs` maps a workload to our runs and to TVM's one, each a list of (seconds, speed over TVM's final)."""
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    panels = figure.subplots(ceil(len(runs) / 3), 3, sharex=True, squeeze=False).ravel()
    for panel, (name, (ours, theirs)) in zip(panels, runs.items()):
        for points, colour, label in [*((run, OURS, "sketchtune") for run in ours), (theirs, THEIRS, "TVM")]:
            panel.step(*zip(*points), where="post", color=colour, label=label, linewidth=1.2)
        panel.axhline(1, color=SHORT, linewidth=0.7, linestyle=":")
        panel.set(title=name, xscale="log", ylim=(0, None))
    handles, labels = panels[0].get_legend_handles_labels()
    panels[0].legend(handles[-2:], labels[-2:], frameon=False, loc="lower center")
    figure.supxlabel("seconds since the process started")
    figure.supylabel("best speed / TVM's at 256 trials")
    figure.suptitle(title)
    figure.savefig(path, metadata={"Date": None})
