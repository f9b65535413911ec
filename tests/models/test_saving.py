"""A compiled model as a file, and as a pickle."""

import copy
import errno
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sketchtune
from harness.onnx_cases import unscheduled
from sketchtune import Error
from sketchtune.runtime.model import file
from sketchtune.runtime.processor import check_for, has_instructions
from sketchtune.target.host import host_archs
from tests.models.graphs import Built, encoder, on_sampled_schedules


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def compiled(built):
    return on_sampled_schedules(built.model)


@pytest.fixture
def saved(compiled, tmp_path):
    compiled.save(tmp_path / "encoder.st")
    return tmp_path / "encoder.st"


@pytest.fixture
def older_processor(monkeypatch):
    """The saved code's own check fails, and this machine seems to have only the oldest arch."""
    monkeypatch.setattr("sketchtune.runtime.model.compiled.has_instructions", lambda check: False)
    oldest = host_archs()[:1]
    monkeypatch.setattr("sketchtune.target.host.host_archs", lambda: oldest)


def test_a_loaded_model_is_the_one_that_was_saved(built, compiled, saved):
    loaded = sketchtune.load(str(saved))
    built.check(loaded)
    assert_array_equal(loaded(built.inputs())["y"], compiled(built.inputs())["y"])
    assert (loaded.inputs, loaded.outputs, loaded.target) == (built.model.inputs, built.model.outputs, compiled.target)
    assert [x._replace(latency=0) for x in loaded.profile()] == [x._replace(latency=0) for x in compiled.profile()]
    with pytest.raises(Error, match="into 'table' is out of bounds: it must be 0 to 4; correct the data in 'ids'"):
        loaded(built.inputs() | {"ids": np.full((1, 8), 5)})


def test_a_loaded_model_can_be_saved_over_its_own_file(built, saved):
    before, loaded = saved.read_bytes(), sketchtune.load(saved)
    loaded.save(saved)
    assert saved.read_bytes() == before
    saved.unlink()
    built.check(loaded)


def test_a_saved_model_is_not_mistaken_for_an_onnx_file_or_a_library(built, compiled, saved):
    before = built.path.read_bytes()
    for path in built.path, saved.with_suffix(".so"):
        with pytest.raises(Error, match=rf"a saved model is no \{path.suffix} file; name one such as .*\.st"):
            compiled.save(path)
    assert built.path.read_bytes() == before and list(saved.parent.iterdir()) == [saved]
    with pytest.raises(Error, match=r"is a saved model.*sketchtune\.load"):
        sketchtune.from_onnx(saved)


def test_a_pickle_or_a_copy_gives_the_same_bits(built, compiled):
    for other in (pickle.loads(pickle.dumps(compiled)), copy.deepcopy(compiled)):
        assert_array_equal(other(built.inputs())["y"], compiled(built.inputs())["y"])


def test_loading_needs_no_compiler_and_leaves_unread_weights_on_the_disk(tmp_path):
    text = "g (int64[2] i) => (float[2, 1024] y) { y = Gather(table, i) }"
    unscheduled(Built(tmp_path, text, table=np.arange(1 << 24, dtype="float32").reshape(-1, 1024)).model).save(
        tmp_path / "table.st"
    )
    script = """
import re, sys, numpy, sketchtune
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
before = peak()
sketchtune.set_num_threads(1)
print(sketchtune.load("table.st")(i=numpy.array([1, 3]))["y"][:, 0].tolist(), peak() - before, *sys.modules, sep="\\n")
"""
    environment = os.environ | {"PYTHONPATH": str(Path(sketchtune.__file__).parents[1])}
    output = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=tmp_path, env=environment)
    rows, grown_mib, *modules = output.splitlines()
    parts = {name.split(".")[1] for name in modules if name.startswith("sketchtune.")}
    assert rows == "[1024.0, 3072.0]" and not {"onnx", "sqlalchemy"} & set(modules)
    if "x86" in host_archs()[0]:  # Other machines link with LLVM.
        assert parts == {"cache", "errors", "forks", "ir", "paths", "runtime", "target"} and "llvmlite" not in modules
        assert int(grown_mib) < 32  # of a table of 64


def test_a_processor_that_lacks_the_instructions_builds_it_again(built, saved, older_processor):
    loaded = sketchtune.load(saved)
    assert loaded.target.arch == host_archs()[0]
    built.check(loaded)


@pytest.mark.skipif("x86-64-v3" not in host_archs(), reason="it needs an intrinsic that the oldest arch lacks")
def test_an_intrinsic_that_the_processor_lacks_becomes_loops(tmp_path, request):
    dot = sketchtune.parse("""
def dot(A: T.Buffer((2,), "int16"), B: T.Buffer((8, 2), "int16"), C: T.Buffer((8,), "int32")):
    for n, k in T.grid(8, 2):
        with T.block("C"):
            vn, vk = T.axis.remap("SR", [n, k])
            with T.init():
                C[vn] = 0
            C[vn] = C[vn] + T.int32(A[vk]) * T.int32(B[vn, vk])
""")
    text = "g (int16[2] a) => (int32[8] y) { y = my.Dot(a, b) }"
    model = Built(tmp_path, text, {"my.Dot": dot}, b=(b := np.arange(16, dtype="int16").reshape(8, 2))).model
    sch, database = sketchtune.Schedule(model.workloads[0].func), sketchtune.Database(None)
    sch.decompose_reduction("C", outer := sch.get_loops("C")[0])
    sch.tensorize(outer, "pmaddwd_256")
    database.pin(sketchtune.measure(sch, database=database))
    model.compile(database=database, strict=True).save(tmp_path / "dot.st")
    request.getfixturevalue("older_processor")
    assert_array_equal(sketchtune.load(tmp_path / "dot.st")(a=np.int16([3, -700]))["y"], b @ [3, -700])


def test_the_saved_check_knows_this_processor_from_another(saved):
    other = "aarch64" if "x86" in host_archs()[0] else "x86-64-v2"
    check = file.read(saved).native.check
    assert has_instructions(check) and not has_instructions(check._replace(machine=other))
    assert has_instructions(check_for(sketchtune.Target(arch=host_archs()[0])))


@pytest.mark.parametrize("is_older", [False, True])
def test_a_file_of_format_1_still_runs_on_its_own_code_and_on_its_traces(request, is_older):
    """It holds relu(table[ids] @ w) for x86-64-v3, for batches of 1 and 2 and lengths of 1 to 32."""
    if is_older:
        request.getfixturevalue("older_processor")
    path = Path(__file__).parent / "formats" / "model-1.st"
    pickled = b"csketchtune.runtime.model.compiled\nrestore\n(" + pickle.dumps(path.read_bytes(), 3)[2:-1] + b"tR."
    table, w = (np.arange(np.prod(shape), dtype="float32").reshape(shape) % 7 - 3 for shape in ((5, 16), (16, 32)))
    for run in (sketchtune.load(path), pickle.loads(pickled)):
        assert run.inputs["ids"].ranges == (range(1, 3), range(1, 33))
        for shape in ((1, 1), (2, 7), (2, 32)):
            ids = np.arange(np.prod(shape)).reshape(shape) % 5
            assert_array_equal(run(ids=ids)["y"], np.maximum(table[ids] @ w, 0), strict=True)


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "is cut short: it has only 0 bytes"),
        (lambda data: data[:20], "is cut short: it has only 20 bytes"),
        (lambda data: data[:-1], r"is cut short: it has [\d,]+ of its [\d,]+ bytes"),
        (lambda data: data + b"\0", "is damaged"),
        (lambda data: flipped(data, len(data) // 2), "is damaged"),
        (lambda data: data.replace(b"\r\n", b"\n"), "is not a saved model"),
        (lambda data: data[:16] + b"\2\0\0\0" + bytes(50), "is in the newer format 2, .* upgrade sketchtune"),
    ],
)
def test_a_bad_file_is_refused_by_name(saved, change, message):
    saved.write_bytes(change(saved.read_bytes()))
    with pytest.raises(Error, match=rf"encoder\.st {message}"):
        sketchtune.load(saved)


def test_no_flipped_bit_goes_unnoticed(saved):
    data = saved.read_bytes()
    for at in (*range(64), *range(64, len(data), len(data) // 200), -1):
        with pytest.raises(Error):
            file.from_bytes(flipped(data, at))


def test_other_paths_are_refused(built, compiled, tmp_path):
    with pytest.raises(Error, match=r"model\.onnx is not a saved model; read it with from_onnx"):
        sketchtune.load(built.path)
    for path, message in ((tmp_path / "no" / "such.st", "such.st: No such file"), (tmp_path, "which is not a file")):
        for action in (sketchtune.load, compiled.save):
            with pytest.raises(Error, match=message):
                action(path)


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file_and_nothing_else(compiled, tmp_path, monkeypatch, failure):
    def fail(descriptor):
        raise failure

    (path := tmp_path / "model.st").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(Error if isinstance(failure, OSError) else KeyboardInterrupt):
        compiled.save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_saving_again_keeps_a_link_and_the_permissions(built, compiled, tmp_path):
    (path := tmp_path / "private.st").touch(0o600)
    (link := tmp_path / "latest.st").symlink_to(path)
    compiled.save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    built.check(sketchtune.load(path))
