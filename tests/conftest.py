import os
import signal
import time

import pytest

import sketchtune

# Tuners take turns to time, so the tests that tune would hold each other up if they ran side by side.
TUNING = (
    "tests/cli/",
    "tests/database/",
    "tests/report/",
    "tests/runner/",
    "tests/runtime/",
    "tests/tuner/",
    "tests/test_",
)


def pytest_configure():
    # Tests patch the compiler, which no key can see. And the developer's own cache is none of their business.
    os.environ["SKETCHTUNE_CACHE_MB"] = "0"
    # A shell starts a background job with Ctrl-C ignored, and the tests that send one would wait for ever.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--regenerate", action="store_true", help="rewrite the reference sketches instead of comparing")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        file = item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group("tuning" if file.startswith(TUNING) else file))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            sketchtune.Target("cuda")
        except sketchtune.Error as error:
            pytest.skip(str(error).partition(";")[0])


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """Turn the cache on, in a folder that does not exist yet."""
    monkeypatch.delenv("SKETCHTUNE_CACHE_MB")
    monkeypatch.setenv("SKETCHTUNE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("sketchtune.cache._IMPORTED", time.time_ns())  # An edit during the run must not fail a test.
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def no_registered_intrinsics(monkeypatch):
    """One that a test registers would join the design spaces of all later tests."""
    monkeypatch.setattr("sketchtune.schedule.intrinsics._REGISTRY", {})


@pytest.fixture
def tiny_blocks(monkeypatch):
    """Even the short sums of random programs are then added in blocks, and those in blocks again."""
    lengths = {"BLOCK": 2, "BLOCKS": 2, "LONG_BLOCK": 3, "SHORTEST_PATH": 1, "LONGEST_CHAIN": {"cpu": 3, "cuda": 3}}
    for name, value in lengths.items():
        monkeypatch.setattr(f"sketchtune.builder.block_sums.{name}", value)
