"""The machine's multiply-add peak: a loop of independent vector multiply-adds in registers, on every core at once."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm

CHAINS = 12  # more than two units with a latency of four cycles need, and few enough for any register file
STEPS = 20_000_000  # about 40 ms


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


def peak_timer(target):
    """A function that measures the seconds per floating-point operation, now."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    host = {"cpu": llvm.get_host_cpu_name(), "features": llvm.get_host_cpu_features().flatten()}
    lanes = target.vector_bytes // 4
    machine = llvm.Target.from_default_triple().create_target_machine(**host)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(_source(lanes)), machine)
    engine.finalize_object()

    def rate(_):
        spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(engine.get_function_address("spin"))
        start = time.perf_counter()
        spin((ctypes.c_float * lanes)(), STEPS)
        return 2 * lanes * CHAINS * STEPS / (time.perf_counter() - start)

    def seconds():
        with ThreadPoolExecutor(target.cores) as pool:
            return 1 / sum(pool.map(rate, range(target.cores)))

    return seconds
