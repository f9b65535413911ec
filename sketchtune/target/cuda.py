"""The CUDA archs with their limits, the rates that estimates assume of a GPU, and the device that is current."""

from functools import cache
from typing import Any, NamedTuple

from sketchtune.errors import Error

KIB = 1024
CP_ASYNC_FEATURE = "sm_80"  # the arch that brought `cp.async`; it is among the `features` of every later one


class CudaArch(NamedTuple):
    """The limits of a compute capability, from the CUDA programming guide, and the size of its best-known device."""

    multiprocessors: int
    l2_bytes: int
    shared_bytes: int  # per block, dynamic shared memory included
    threads_per_multiprocessor: int
    max_threads: int = 1024  # per block
    static_shared_bytes: int = 48 * KIB
    registers: int = 64 * KIB  # per multiprocessor
    registers_per_thread: int = 255
    warp_size: int = 32
    is_tegra: bool = False


CUDA_ARCHS = {
    "sm_70": CudaArch(80, 6144 * KIB, 96 * KIB, 2048),  # V100
    "sm_75": CudaArch(46, 4096 * KIB, 64 * KIB, 1024),  # RTX 2080
    "sm_80": CudaArch(108, 40960 * KIB, 163 * KIB, 2048),  # A100
    "sm_86": CudaArch(82, 6144 * KIB, 99 * KIB, 1536),  # RTX 3090
    "sm_87": CudaArch(16, 4096 * KIB, 163 * KIB, 1536, is_tegra=True),  # Jetson AGX Orin
    "sm_89": CudaArch(128, 73728 * KIB, 99 * KIB, 1536),  # RTX 4090
    "sm_90": CudaArch(132, 51200 * KIB, 227 * KIB, 2048),  # H100 SXM
    "sm_100": CudaArch(148, 129024 * KIB, 227 * KIB, 2048),  # B200
    "sm_110": CudaArch(20, 32768 * KIB, 227 * KIB, 1536, is_tegra=True),  # Jetson AGX Thor
    "sm_120": CudaArch(170, 98304 * KIB, 99 * KIB, 1536),  # RTX 5090
}
CUDA_PACKAGES = "cupy-cuda13x 'cuda-bindings==13.*' 'nvidia-cuda-nvrtc==13.*' 'nvidia-cuda-runtime==13.*'"
INSTALL_CUDA = f"running on a GPU needs an NVIDIA driver for CUDA 13 and: pip install {CUDA_PACKAGES}"


class GpuRates(NamedTuple):
    """How fast one multiprocessor works. The cost model's estimate prices all work by this.

    Each value's source is in brackets. [spec]: NVIDIA's figure. [fit]: fitted to the times of 423 sampled float32
    candidates of 16 workloads on an H100, and rounded. [eye]: fitted by eye to some 130 timings of tensor-core products
    and convolutions on an H100. [guess]: a round figure, never fitted.
    """

    hertz: float = 1.98e9  # the clock [fit]
    launch_seconds: float = 1e-6  # that any kernel takes, beside its work [fit]
    schedulers: int = 4  # each issues one warp's instruction in a cycle, and has a tensor core [spec]
    wgmma_bytes_per_cycle: int = 4096  # the tensor cores' peak, in bytes of A times columns of B [eye]
    mma_share: float = 0.62  # of that peak, which `mma.sync` reaches [eye]
    l1_bytes_per_cycle: int = 128  # from the L1 cache, or from the 32 banks of shared memory [spec]
    l2_line_bytes_per_cycle: int = 60  # from L2 at best, in whole lines; only the limit in `explain` uses it [eye]
    l2_read_bytes_per_cycle: int = 44  # from L2, in the sectors that ordinary loads ask for [fit]
    l2_write_cost: int = 6  # a byte written to L2 takes as long as so many that are read [fit]
    dram_bytes_per_cycle: int = 12  # to or from device memory, while all multiprocessors use it [fit, eye]
    load_cycles: int = 400  # until one load from global memory arrives [guess]
    tile_fetch_cycles: int = 1200  # until the first bytes of a tensor-core tile arrive in shared memory [eye]
    shuffle_cycles: int = 75  # for each halving in a cross-thread reduction [fit]
    loads_in_flight: int = 64  # of one thread, if nothing stands between them [fit]


RATES = GpuRates()


class CudaDevice(NamedTuple):
    number: int
    name: str
    capability: tuple[int, int]
    cores: int
    l2_bytes: int

    @property
    def archs(self) -> list[str]:
        """The archs whose cubins this device runs, the newest first.

        A cubin runs on later minor versions of its major one. NVIDIA makes no such promise to or from a Tegra.
        """
        major, minor = self.capability
        own = f"sm_{major}{minor}"
        if own in CUDA_ARCHS and CUDA_ARCHS[own].is_tegra:
            return [own]
        names = (f"sm_{major}{older}" for older in range(minor, -1, -1))
        return [name for name in names if name in CUDA_ARCHS and not CUDA_ARCHS[name].is_tegra]


@cache
def cupy() -> Any:
    """CuPy, once it has found a driver and a device. This starts CUDA, which does not survive a fork."""
    try:
        import cupy

        cupy.cuda.runtime.getDeviceCount()  # which fails if there is none
    except (ImportError, RuntimeError) as error:
        reason = str(error).strip().splitlines()[0] if isinstance(error, RuntimeError) else "CuPy cannot be imported"
        raise Error(
            f"there is no usable GPU ({reason}); {INSTALL_CUDA}. Without one, Target('cuda', arch='sm_90') still "
            "gives a kernel's source, and kernel.emulate runs it"
        ) from None
    return cupy


def current_device() -> CudaDevice:
    return _device(cupy().cuda.runtime.getDevice())


@cache
def _device(number: int) -> CudaDevice:
    found = cupy().cuda.runtime.getDeviceProperties(number)
    sizes = found["multiProcessorCount"], found["l2CacheSize"]
    return CudaDevice(number, found["name"].decode(), (found["major"], found["minor"]), *sizes)
