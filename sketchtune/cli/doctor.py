"""The `doctor` command: what sketchtune finds on this machine, and what to do about anything that is missing."""

import os
import platform
import shutil
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import NamedTuple

from sketchtune import cache
from sketchtune.cli.options import Formatted
from sketchtune.errors import Error
from sketchtune.report.tables import Column, Format, print_rows
from sketchtune.target import Target
from sketchtune.target.cuda import CUDA_PACKAGES, KIB
from sketchtune.target.host import host_archs

COLUMNS = [Column("topic", "topic"), Column("ok", "", lambda ok: "" if ok else "!"), Column("found", "found")]
PACKAGES = ("numpy", "llvmlite", "sqlalchemy", "alembic")
# For each extra, its packages and what to give pip for them.
EXTRAS = {
    "onnx": (("onnx",), "onnx"),
    "report": (("jinja2", "matplotlib"), "jinja2 matplotlib"),
    "postgres": (("psycopg",), "'psycopg[binary]'"),
    "cluster": (("dask", "distributed"), "'dask[distributed]'"),
    "torch": (("torch",), "torch"),
    "cuda": (("cupy", "cuda-bindings", "nvidia-cuda-nvrtc"), CUDA_PACKAGES),
}
BUILDS = ("", "-cuda13x")  # the endings under which CuPy is published


class Finding(NamedTuple):
    topic: str
    found: str
    ok: bool = True


def doctor(format: Formatted = Format.TABLE) -> None:
    """Report the processor, GPU, versions and timing noise."""
    probes = {"processor": _processor, "timing noise": _noise, "GPU": _gpu, "linker": _linker}
    probes |= {"disk cache": _disk_cache, "versions": _versions}
    findings = [finding for topic, probe in probes.items() for finding in _attempt(topic, probe)]
    print_rows(COLUMNS, [finding._asdict() for finding in findings], format)


def installed(package: str) -> str | None:
    """Return a package's version without importing it, or None if it is not installed."""
    return next((found.version for build in BUILDS for found in metadata.distributions(name=package + build)), None)


def _attempt(topic: str, probe: Callable[[], Iterator[Finding]]) -> Iterator[Finding]:
    try:
        yield from probe()
    except Error as error:
        yield Finding(topic, str(error).partition(". ")[0], ok=False)


def _processor() -> Iterator[Finding]:
    cpu = Target("cpu")
    yield Finding("processor", cpu.model)
    yield Finding("target", f"{cpu}; runs code for {', '.join(host_archs())}")
    yield Finding("vectors", f"{cpu.vector_registers} registers of {8 * cpu.vector_bytes} bits")
    caches = enumerate((cpu.l1_bytes, cpu.l2_bytes, cpu.l3_bytes), 1)
    yield Finding("caches", ", ".join(f"L{level} {size // KIB:,} KiB" for level, size in caches))


def _noise() -> Iterator[Finding]:
    from sketchtune.runner.noise import HEAVY_NOISE, timing_noise

    quiet = (noise := timing_noise()) <= HEAVY_NOISE
    yield Finding("timing noise", f"{noise:.1%}" + ("" if quiet else "; stop other work before tuning"), quiet)


def _gpu() -> Iterator[Finding]:
    gpu = Target("cuda")
    yield Finding("GPU", f"{gpu.model}, {gpu}")


def _linker() -> Iterator[Finding]:
    path = shutil.which("cc")
    yield Finding("linker", path or "none; `export` writes .o files, and needs a C compiler for .so", bool(path))


def _disk_cache() -> Iterator[Finding]:
    folder = cache.folder().absolute()
    if not cache.limit():
        yield Finding("disk cache", f"off, by {cache.SIZE_VARIABLE}")
    elif not os.access(next(filter(os.path.exists, (folder, *folder.parents))), os.W_OK | os.X_OK):
        yield Finding("disk cache", f"{folder} cannot be written; name another with {cache.FOLDER_VARIABLE}", ok=False)
    else:
        yield Finding("disk cache", f"{folder}, {cache.used_bytes() / 1e6:,.0f} of {cache.limit() / 1e6:,.0f} MB")


def _versions() -> Iterator[Finding]:
    import llvmlite.binding as llvm

    yield Finding("system", platform.platform())
    yield Finding("Python", platform.python_version())
    yield Finding("LLVM", ".".join(map(str, llvm.llvm_version_info)))
    yield Finding("sketchtune", installed("sketchtune") or "run from its source, not installed")
    yield _xgboost()
    for package in PACKAGES:
        version = installed(package)
        yield Finding(package, version or f"missing; pip install {package}", bool(version))
    for extra, (packages, requirements) in EXTRAS.items():
        versions = {package: installed(package) for package in packages}
        found = ", ".join(f"{package} {version}" for package, version in versions.items())
        whole = all(versions.values())
        yield Finding(f"extra {extra}", found if whole else f"missing; pip install {requirements}", whole)


def _xgboost() -> Finding:
    """Report XGBoost's version, or a conflict: its two distributions overwrite each other's files."""
    small, full = installed("xgboost-cpu"), installed("xgboost")
    if small and full:
        fix = "pip uninstall xgboost xgboost-cpu, then install one of them"
        return Finding("xgboost", f"xgboost-cpu {small} and xgboost {full} overwrite each other; {fix}", ok=False)
    return Finding("xgboost", small or full or "missing; pip install xgboost-cpu", bool(small or full))
