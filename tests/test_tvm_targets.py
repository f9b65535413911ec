"""TVM's target strings, dicts and tags."""

import pytest

from sketchtune import Error, Target

ARM = "llvm -mtriple=aarch64-linux-gnu"


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("llvm -num-cores=3 -keys=cpu -opt-level=3 -link-params=0", "cpu:cores=3"),
        ("llvm --num-cores=1 -mcpu=native", "cpu:cores=1"),
        ("llvm -mcpu=skylake-avx512 -num-cores=4", "cpu:arch=x86-64-v4,cores=4"),
        ("llvm -mcpu=skylake", "cpu:arch=x86-64-v3"),
        ("llvm -mcpu=cascadelake", "cpu:arch=x86-64-v4,extensions=avx512vnni"),
        ("llvm -mcpu=sapphirerapids -mattr=-avx512f", "cpu:arch=x86-64-v3,extensions=avxvnni"),
        ("llvm -mcpu=nehalem -mattr=+avx", "cpu:arch=x86-64-v2"),
        ("llvm -mtriple=x86_64-pc-linux-gnu -mattr=+avx2,+fma", "cpu:arch=x86-64-v3"),
        (f"{ARM} -device=arm_cpu -mattr=+neon", "cpu:arch=aarch64"),
        (f"{ARM} -mattr=+v8.2a,+dotprod", "cpu:arch=aarch64,extensions=dotprod"),
        ({"kind": "llvm", "mcpu": "znver3", "num-cores": 2, "keys": ["cpu"], "tag": ""}, "cpu:arch=x86-64-v3,cores=2"),
        ('{"kind": "cuda", "arch": "sm_90a", "max_num_threads": 1024, "host": {"kind": "llvm"}}', "cuda:arch=sm_90"),
        ("cuda -arch=sm_80 -max_shared_memory_per_block=49152", "cuda:arch=sm_80,l1_bytes=49152"),
        ("nvidia/nvidia-a100", "cuda:arch=sm_80"),
        ({"tag": "nvidia/geforce-rtx-3090-ti"}, "cuda:arch=sm_86"),
        ("aws/cpu/c5.4xlarge", "cpu:arch=x86-64-v4,cores=8"),
        ("raspberry-pi/4b-aarch64 -num-cores=2", "cpu:arch=aarch64,cores=2"),
    ],
)
def test_a_target_of_tvms_is_one_of_ours(theirs, ours):
    assert Target.of(theirs) == Target(theirs) == Target.of(ours)
    assert Target(theirs, cores=7).cores == 7


@pytest.mark.parametrize(
    ("spelling", "message"),
    [
        ("llvm -mcpu=core2", "mcpu=core2"),
        ("llvm -mcpu=haswell -fast-math", "fast-math"),
        ("llvm -libs=cblas", "libs=cblas"),
        ("llvm -opt-level=0", "opt-level"),
        ("llvm -mcpu=haswell -vector-width=128", "has 256 bits"),
        ("llvm -mcpu=haswell -mattr=-sse4.2", "without sse4.2"),
        (f"{ARM} -mattr=+sve", "with sve"),
        (f"{ARM} -mcpu=haswell", "no processor of aarch64"),
        ("llvm -mtriple=arm64-apple-macos", "mtriple"),
        ("llvm -num_cores=4", "num_cores"),
        ("llvm -num-cores=many", "whole number"),
        ("llvm -num-cores 4", "as -name=value"),
        ("cuda -arch=sm_80 -max_num_threads=256", "max_num_threads=256"),
        ("cuda -arch=sm_61", "sm_61"),
        ("nvidia/geforce-gtx-1080", "geforce-gtx-1080"),
        ("opencl -device=mali", "opencl"),
        ('{"kind": ', "cannot read"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_its_name(spelling, message):
    with pytest.raises(Error, match=message):
        Target.of(spelling)
