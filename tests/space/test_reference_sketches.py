"""The sketches of every workload, as whole programs in `reference/`. `make sketches` writes them again."""

from pathlib import Path

import pytest

from sketchtune import Target, design_space, parse, workloads
from tests.space.sketches import spread

REFERENCE = Path(__file__).parent / "reference"

# Nothing is left for the host to fill in, so the text is the same on every machine.
TARGETS = {
    "cpu": Target(
        "cpu", arch="x86-64-v3", cores=18, model="generic", l1_bytes=1 << 15, l2_bytes=1 << 20, l3_bytes=1 << 25
    ),
    "cuda": Target("cuda", arch="sm_90"),
}


def described(sketch):
    """With random decisions at the sites of its trace, and the usual ones of its planners."""
    sch = sketch.apply(dict(zip(sketch.own_sites, sketch.sample(0).trace.decisions)))
    assert parse(sch.func.script()) == sch.func and parse(sch.func.script()).script() == sch.func.script()
    sites = [f"# {site.args.get('name', site.kind)}: {site.decision}" for site in sch.trace.sites]
    return "\n".join([*sites, sch.func.script().rstrip(), ""])


@pytest.mark.parametrize("side", TARGETS)
@pytest.mark.parametrize("name", workloads.names())
def test_sketches_are_the_reference_ones(name, side, request):
    text = "\n\n".join(map(described, spread(design_space(workloads.get(name), TARGETS[side]))))
    file = REFERENCE / side / f"{name}.txt"
    if request.config.getoption("--regenerate"):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8")
    assert text == file.read_text(encoding="utf-8"), "if the change is meant, run `make sketches` and review the diff"
