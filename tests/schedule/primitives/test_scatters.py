import numpy as np
import pytest

from sketchtune import Error, Schedule, ScheduleError, Target, build, parse
from tests.builder.building import fenced
from tests.fuzz.differential import check_round_trips
from tests.scatters import UPDATES, arguments, assert_gives, expected_of, scatter

TARGET = Target("cpu", cores=2)
ORDERED = ("last writer", "in order")


def start(name, n=1501, bins=11, width=20):
    sch = Schedule(scatter(UPDATES.get(name, name), n, bins, width))
    return sch, sch.fuse(*sch.get_loops("scatter")) if "j" not in UPDATES.get(name, name) else sch.get_loops("scatter")[
        0
    ]


def check(sch, forks=True):
    kernel = build(sch, TARGET)
    assert ("call void @sketchtune_parallel" in kernel.source) == forks
    assert_gives(kernel, sch.original, expected_of(sch.original))
    check_round_trips(sch)


def with_private_bins(sch, loop):
    part, _, copy = sch.split(loop, [3, None, 2])
    sch.privatize(part)
    sch.parallel(part)
    sch.privatize(copy)


def with_owners(sch, loop):
    sch.parallel(sch.partition_scatter(loop, 3))


def in_pairs(sch, loop):
    part, rest = sch.split(loop, [2, None])
    sch.privatize(part)
    sch.parallel(part)
    sch.count_in_pairs(rest)


@pytest.mark.parametrize("name", [*(name for name in UPDATES if name not in ORDERED), "N[L[i]] *= -1"])
def test_threads_may_share_a_scatter_with_private_bins(name):
    with_private_bins(*(started := start(name)))
    check(started[0])


@pytest.mark.parametrize("name", [name for name in UPDATES if name not in ("two bins", "with a total")])
def test_threads_may_share_a_scatter_with_an_owner_for_each_bin(name):
    with_owners(*(started := start(name)))
    check(started[0])


@pytest.mark.parametrize("n", [4000, 4001, 4002])
@pytest.mark.parametrize(("name", "bins"), [("count", 256), ("count of checked labels", 11)])
def test_counting_in_pairs_carries_past_a_byte_and_misses_no_label(name, bins, n):
    in_pairs(*(started := start(name, n, bins)))
    check(started[0])


@pytest.mark.parametrize(
    "update", ["from floats", "weights", "if i > 0 and X[i, 1] > 0: H[L[i - 1], 2] = T.min(H[L[i - 1], 2], X[i, 0])"]
)
def test_a_label_and_its_condition_can_be_worked_out_ahead(update):
    sch, loop = start(update)
    sch.compute_at(labels := sch.cache_label("scatter"), sch.split(loop, [None, 16])[0])
    sch.vectorize(sch.get_loops(labels)[-1])
    assert "if " not in sch.func.script()
    check(sch, forks=False)


@pytest.mark.parametrize("label", [-1, 11, 1 << 30])
@pytest.mark.parametrize("share", [with_private_bins, with_owners, in_pairs])
def test_a_label_out_of_range_is_an_error_that_names_the_arrays(share, label):
    share(*(started := start("count of checked labels")))
    arrays = [fenced(array, "start" if label < 0 else "end") for array in arguments(started[0].original)]
    arrays[1][700] = label
    with pytest.raises(Error, match="an index into N is out of bounds: it must be 0 to 10; correct the data in L"):
        build(started[0], TARGET)(*arrays)


@pytest.mark.parametrize(
    ("share", "update", "reason"),
    [
        (with_private_bins, "last writer", "does more to H"),
        (with_private_bins, "in order", "does more to H"),
        (with_private_bins, "H[L[i], 0] *= X[i, 0]", "running product of floats"),
        (with_private_bins, "N[L[i]] += 1; N[B[i]] *= 2", "does more to N"),
        (with_private_bins, "if N[L[i]] < 20: N[L[i]] += 1", "does more to N"),
        (with_private_bins, "if X[i, 0] > H[L[i], 0]: H[L[i], 0] = X[i, 0]; N[L[i]] += 1", "does more to H"),
        (with_private_bins, "N[0] += L[i]", "stores at no loaded index"),
        (with_owners, "two bins", "has no one loaded index"),
        (with_owners, "N[L[i]] += N[0]", "has no one loaded index"),
        (with_owners, "N[L[i]] += 1; L[i] = 0", "has no one loaded index"),
        (with_owners, "if i > 0: N[L[i - 1]] += 1", "has no one loaded index"),
        (in_pairs, "N[L[i]] += L[i]", "adds a whole constant"),
        (in_pairs, "from floats", "under no condition on data"),
        (lambda sch, _: sch.cache_label("scatter"), "last writer", "is not one `x = x op term`"),
        (lambda sch, _: sch.cache_label("scatter"), "if N[3] < 9: N[L[i]] += 1", "its own loops change"),
    ],
)
def test_what_would_change_the_result_is_refused(share, update, reason):
    with pytest.raises(ScheduleError, match=reason):
        share(*start(update))


def test_iterations_whose_loaded_indices_may_overlap_stay_serial():
    def program(width):
        return parse(f"""
def f(L: T.Buffer((4, 50), "uint8"), H: T.Buffer((1024,), "int32")):
    for b, i in T.grid(4, 50):
        with T.block("count"):
            H[b * 8 + L[b, i] % {width}] += 1
""")

    apart, overlapping = Schedule(program(8)), Schedule(program(9))
    apart.parallel(apart.get_loops("count")[0])
    labels, counts = np.arange(200, dtype="uint8").reshape(4, 50), np.zeros(1024, "int32")
    build(apart)(labels, counts)
    assert np.array_equal(counts, np.bincount((np.arange(4)[:, None] * 8 + labels % 8).ravel(), minlength=1024))
    with pytest.raises(ScheduleError, match="may meet"):
        overlapping.parallel(overlapping.get_loops("count")[0])
