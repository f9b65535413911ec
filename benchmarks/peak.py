"""The machine's peaks, on every core at once: independent multiply-adds in registers, and reading from memory."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import llvmlite.binding as llvm
import numpy as np

CHAINS = 12  # more than two units with a latency of four cycles need, and few enough for any register file
STEPS = 20_000_000  # about 40 ms
PASSES = 5  # over an array, so that the threads overlap for nearly all of their time
LINE = 64  # bytes
LEADS = 0, 8192  # bytes by which a reading loop prefetches; the faster counts


def _source(lanes):
    vector, chains = f"<{lanes} x float>", range(CHAINS)
    fma = f"{vector} @llvm.fma.v{lanes}f32"
    lines = [f"declare {fma}({vector}, {vector}, {vector})", "define void @spin(ptr %data, i64 %steps) {", "start:"]
    lines += [f"%in{i} = load volatile {vector}, ptr %data, align 4" for i in [*chains, "x"]]
    lines += ["br label %loop", "loop:", "%step = phi i64 [0, %start], [%next, %loop]"]
    lines += [f"%old{i} = phi {vector} [%in{i}, %start], [%new{i}, %loop]" for i in chains]
    lines += [f"%new{i} = call {fma}({vector} %inx, {vector} %inx, {vector} %old{i})" for i in chains]
    lines += ["%next = add i64 %step, 1", "%more = icmp ult i64 %next, %steps", "br i1 %more, label %loop, label %end"]
    lines += ["end:", *(f"store volatile {vector} %new{i}, ptr %data, align 4" for i in chains), "ret void", "}"]
    return "\n".join(lines)


def _reading_source(lead):
    vector = f"<{LINE // 8} x i64>"
    return f"""declare void @llvm.prefetch.p0(ptr, i32, i32, i32)
    define void @spin(ptr %data, i64 %steps) {{
    start:
      br label %loop
    loop:
      %step = phi i64 [0, %start], [%next, %loop]
      %line = getelementptr {vector}, ptr %data, i64 %step
      %ahead = getelementptr i8, ptr %line, i64 {lead}
      {"call void @llvm.prefetch.p0(ptr %ahead, i32 0, i32 3, i32 1)" * bool(lead)}
      %value = load volatile {vector}, ptr %line, align 1
      %next = add i64 %step, 1
      %more = icmp ult i64 %next, %steps
      br i1 %more, label %loop, label %end
    end:
      ret void
    }}"""


def _compiled(source):
    """The function `spin(data, steps)` of some LLVM IR."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    host = {"cpu": llvm.get_host_cpu_name(), "features": llvm.get_host_cpu_features().flatten()}
    machine = llvm.Target.from_default_triple().create_target_machine(**host)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(source), machine)
    engine.finalize_object()
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(engine.get_function_address("spin"))
    spin.engine = engine  # which owns the code
    return spin


def peak_timer(target):
    """A function that measures the seconds per floating-point operation, now."""
    spin = _compiled(_source(lanes := target.vector_bytes // 4))

    def rate(_):
        start = time.perf_counter()
        spin((ctypes.c_float * lanes)(), STEPS)
        return 2 * lanes * CHAINS * STEPS / (time.perf_counter() - start)

    return lambda: _on_all_cores(rate, target)


def bandwidth_timer(target, size):
    """A function that measures the seconds per byte of reading an array of this size, now."""
    spins, data = [_compiled(_reading_source(lead)) for lead in LEADS], np.ones(size + LINE, np.uint8)
    lines, aligned = size // LINE // target.cores, data[-data.ctypes.data % LINE :]

    def rate(spin, core):
        start = time.perf_counter()
        for _ in range(PASSES):
            spin(aligned[core * lines * LINE :].ctypes.data, lines)
        return PASSES * lines * LINE / (time.perf_counter() - start)

    return lambda: min(_on_all_cores(partial(rate, spin), target) for spin in spins)


def _on_all_cores(rate, target):
    with ThreadPoolExecutor(target.cores) as pool:
        return 1 / sum(pool.map(rate, range(target.cores)))
