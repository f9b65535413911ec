"""The cache on disk as a store: its limit, its privacy, and what it survives."""

import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest

import sketchtune
from sketchtune import cache

pytestmark = pytest.mark.usefixtures("cache_folder")


def entries(folder):
    return sorted(folder.glob("*/*.entry"))


def python(script, **options):
    return subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True, **options)


def test_a_value_is_made_once():
    assert [cache.cached(cache.key("a"), lambda made=made: made) for made in (1, 2)] == [1, 1]
    assert cache.read(cache.key("b")) is None


@pytest.mark.parametrize(("xdg", "below"), [("{home}/xdg", "xdg"), ("", ".cache"), ("relative", ".cache")])
def test_it_lies_in_the_users_cache_folder(xdg, below, tmp_path, monkeypatch):
    monkeypatch.delenv("SKETCHTUNE_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", xdg.format(home=tmp_path))
    cache.write(cache.key("a"), 1)
    assert len(entries(tmp_path / below / "sketchtune")) == 1


def test_turned_off_it_is_neither_read_nor_written(cache_folder, monkeypatch):
    cache.write(cache.key("a"), 1)
    monkeypatch.setenv("SKETCHTUNE_CACHE_MB", "0")
    assert [cache.cached(cache.key(name), lambda: 2) for name in "ab"] == [2, 2]
    assert len(entries(cache_folder)) == 1


@pytest.mark.parametrize("size", ["-1", "1G", "off"])
def test_a_bad_size_is_refused_by_name(size, monkeypatch):
    monkeypatch.setenv("SKETCHTUNE_CACHE_MB", size)
    with pytest.raises(sketchtune.Error, match=f"SKETCHTUNE_CACHE_MB must be .* not '{size}'"):
        cache.read(cache.key("a"))


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:40] + bytes([data[40] ^ 1]) + data[41:]]
)
def test_a_damaged_entry_is_made_again(damage, cache_folder):
    cache.write(key := cache.key("a"), "old")
    (path,) = entries(cache_folder)
    path.write_bytes(damage(path.read_bytes()))
    assert cache.cached(key, lambda: "new") == cache.read(key) == "new"


def test_an_entry_under_anothers_name_is_not_served(cache_folder):
    for name in "ab":
        cache.write(cache.key(name), name)
    first, second = entries(cache_folder)
    first.replace(second)
    assert cache.read(cache.key("a")) is cache.read(cache.key("b")) is None


def test_it_is_private_whatever_the_umask(cache_folder):
    before = os.umask(0)
    try:
        cache.write(cache.key("a"), 1)
    finally:
        os.umask(before)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (cache_folder, *cache_folder.rglob("*"))]
    assert modes == [0o700, 0o700, 0o600]


def test_an_entry_that_another_user_could_have_written_is_not_read(cache_folder, monkeypatch):
    cache.write(key := cache.key("a"), 1)
    (path,) = entries(cache_folder)
    for mode, value in ((0o620, None), (0o602, None), (0o644, 1)):
        path.chmod(mode)
        assert cache.read(key) == value
    monkeypatch.setattr("os.geteuid", lambda: path.stat().st_uid + 1)
    assert cache.read(key) is None


def test_a_folder_that_cannot_be_written_is_done_without(cache_folder):
    cache_folder.write_text("a file is in the way")
    assert [cache.cached(cache.key("a"), lambda made=made: made) for made in (1, 2)] == [1, 2]


def test_at_the_limit_those_used_longest_ago_go_and_no_other_file(cache_folder, monkeypatch):
    monkeypatch.setenv("SKETCHTUNE_CACHE_MB", "1")
    keys, rng = [cache.key(number) for number in range(300)], Random(0)
    cache.write(keys[0], "in use")
    (stranger := entries(cache_folder)[0].with_name("notes.txt")).write_bytes(bytes(10**6))
    for key in keys[1:]:
        cache.write(key, rng.randbytes(10_000))
        assert cache.read(keys[0]) == "in use"
    assert 0.5e6 < cache.used_bytes() == sum(path.stat().st_size for path in entries(cache_folder)) <= 1e6
    assert cache.read(keys[-1]) and sum(cache.read(key) is not None for key in keys[:50]) < 10 and stranger.exists()
    cache.write(huge := cache.key("huge"), rng.randbytes(10**6))
    assert cache.read(huge) is None and cache.read(keys[0])


def test_processes_that_write_and_evict_at_once_read_only_whole_values(monkeypatch):
    monkeypatch.setenv("SKETCHTUNE_CACHE_MB", "1")
    script = """
from random import Random
from sketchtune import cache
made = []
for n in Random().choices(range(60), k=200):
    value = Random(n).randbytes(25_000)
    assert cache.cached(cache.key(n), lambda: made.append(n) or value) == value
print(len(made))
"""
    processes = [python(script) for _ in range(4)]
    assert all(0 < int(process.communicate()[0]) < 200 for process in processes)
    assert cache.used_bytes() <= 1e6


def test_another_code_generator_has_entries_of_its_own(tmp_path):
    shutil.copytree(Path(sketchtune.__file__).parent, copy := tmp_path / "sketchtune")

    def served(made, first=""):
        script = f"from sketchtune import cache\n{first}\nprint(cache.cached(cache.key(), lambda: {made}))"
        return int(python(script, cwd=tmp_path).communicate()[0])

    edit = f"open({str(copy / 'runtime' / 'pool.ll')!r}, 'a').write(';')"
    assert [served(1), served(2)] == [1, 1]
    assert served(3, "import llvmlite; llvmlite.__version__ = 'next'") == 3
    # This process runs the code from before the edit, so it must leave nothing for those that run the new.
    assert served(4, f"import time; time.sleep(0.02); {edit}") == 4
    assert [served(5), served(6)] == [5, 5]
