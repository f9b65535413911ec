import json
import os
import pickle

import pytest

from sketchtune.errors import Error
from sketchtune.target import Target, cgroup_quotas, host_archs, usable_cores


def test_what_is_left_out_is_read_from_this_machine():
    target = Target()
    assert (target.kind, target.arch, target.cores) == ("cpu", host_archs()[-1], usable_cores())
    assert target == Target.of("llvm") == Target.of(str(target))
    assert 0 < target.l1_bytes <= target.l2_bytes


@pytest.mark.parametrize(
    ("arch", "vector_bytes", "registers"), [("x86-64-v3", 32, 16), ("x86-64-v4", 64, 32), ("aarch64", 16, 32)]
)
def test_a_named_arch_gives_its_own_registers(arch, vector_bytes, registers):
    target = Target.of(f"cpu:cores=18, arch={arch}")
    assert (target.cores, target.vector_bytes, target.vector_registers) == (18, vector_bytes, registers)


def test_a_cuda_target_comes_from_a_table():
    target = Target("cuda", arch="sm_90")
    assert (target.cores, target.limits.max_threads, target.limits.warp_size) == (132, 1024, 32)
    assert target.limits.shared_bytes == 227 * 1024


@pytest.mark.parametrize("target", [Target(cores=3, model="Other", l2_bytes=1024), Target("cuda", arch="sm_75")])
def test_a_target_survives_json_and_pickle(target):
    assert {Target.from_json(target.as_json()), pickle.loads(pickle.dumps(target))} == {target}


def test_extensions_are_features_and_part_of_the_key():
    plain, target = Target(arch="x86-64-v4"), Target.of("cpu:arch=x86-64-v4,extensions=avxvnni+avx512vnni")
    assert target.features - plain.features == {"avx512vnni", "avxvnni"}
    assert "/x86-64-v4+avx512vnni+avxvnni/" in target.key
    assert target == Target.of(str(target)) == Target.from_json(json.loads(json.dumps(target.as_json())))
    assert target == Target(arch="x86-64-v4", extensions=["avx512vnni", "avxvnni"])


def test_extensions_come_from_this_machine_only_with_its_arch(monkeypatch):
    monkeypatch.setattr("sketchtune.target.host_archs", lambda: ("x86-64-v2", "x86-64-v3"))
    monkeypatch.setattr("sketchtune.target._host_features", lambda: frozenset(["avxvnni", "avx512vnni"]))
    assert Target().extensions == ("avxvnni",)
    assert Target(arch="x86-64-v3").extensions == Target.of("cpu:extensions=").extensions == ()


def test_the_key_tells_cores_and_archs_apart_and_the_processor_ignores_cores():
    two, four, arm = (
        Target(cores=2, arch="x86-64-v3"),
        Target(cores=4, arch="x86-64-v3"),
        Target(cores=2, arch="aarch64"),
    )
    assert len({two.key, four.key, arm.key}) == 3
    assert two.processor == four.processor != arm.processor


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tpu", "cpu .* and cuda"),
        ("cpu:arch=pentium", "x86-64-v3"),
        ("cpu:cores=0", "from 1"),
        ("cpu:cores=many", "whole number"),
        ("cpu:l1_bytes=-1", "l1_bytes"),
        ("cpu:threads=2", "arch, cores"),
        ("cpu:arch=x86-64-v3,extensions=avx512vnni", "'avx512vnni' is no extension of x86-64-v3; choose from avxvnni"),
        ("cuda:arch=sm_90,extensions=dotprod", "it has none"),
        ("cpu:arch=aarch64,extensions=7", "choose from dotprod"),
        (3, "not int"),
    ],
)
def test_a_bad_target_is_refused_with_the_choices(text, message):
    with pytest.raises(Error, match=message):
        Target.of(text)


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, (3,)),
        ("0::/", {"cpu.max": "50000 100000"}, (1,)),
        (
            "4:cpu,cpuacct:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            (4,),
        ),
        ("4:cpu:/\n5:memory:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, ()),
    ],
)
def test_quotas_are_read_from_a_cgroup_and_its_parents(tmp_path, membership, files, quotas):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroup_quotas(tmp_path / "membership", tmp_path) == quotas


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no affinity")
def test_cores_respect_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert Target().cores == 1
    finally:
        os.sched_setaffinity(0, allowed)
