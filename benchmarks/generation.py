"""Generating text with a cache: tokens a second on the prompt and on the steps, beside ONNX Runtime and llama.cpp.

Each side has a process of its own, and they take turns. Prints Markdown tables, and fails if greedy decoding in float32
gives other tokens than ONNX Runtime's.
"""

import argparse
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.decoders import DECODERS, fetch, write_gguf
from benchmarks.models import RIVAL, loaded, peak_mib
from benchmarks.table import print_head, print_row
from benchmarks.timing import PAUSE

CONTEXTS = 128, 1024  # tokens in the cache after the last step
STEPS = 16
CAPACITY = 2048
DEPTH = 64  # of a head, which some files leave open


def present_of(name):
    return name.replace("past_key_values", "present")


def inputs_for(names, tokens, past):
    total = past + len(tokens)
    every = {"input_ids": tokens, "attention_mask": np.ones(total, np.int64), "position_ids": np.arange(past, total)}
    return {name: np.asarray(every[name])[None] for name in names}


def saved(name, source, folder, time_limit):
    """Tune a model if there is a budget, then compile and save it; unless the folder has it."""
    import onnx

    import sketchtune

    if not (path := folder / f"{name}.st").exists():
        start, inputs = time.perf_counter(), onnx.load(source, load_external_data=False).graph.input
        sizes = {"batch_size": 1, "kv_cache_dim": DEPTH, "sequence_length": range(1, max(CONTEXTS) + 1)}
        sizes |= {"past_sequence_length": range(CAPACITY + 1)}
        sizes |= {"total_sequence_length": "past_sequence_length + sequence_length"}
        named = {dim.dim_param for each in inputs for dim in each.type.tensor_type.shape.dim}
        state = {each.name: present_of(each.name) for each in inputs if present_of(each.name) != each.name}
        model = sketchtune.from_onnx(source, {size: sizes[size] for size in named & sizes.keys()}, state=state)
        with warnings.catch_warnings(action="ignore"):
            if time_limit:
                model.tune(time_limit=time_limit, database=folder / "decoders.db", progress=False, seed=0)
            model.compile(database=folder / "decoders.db").save(path)
        print(f"{name}: {time.perf_counter() - start:.0f} s in all, with {time_limit:g} s of tuning.", flush=True)
    return path


def load_ours(path):
    import sketchtune

    load, idle = sketchtune.load, peak_mib()
    run = load(path)
    names = list(run.inputs)
    loaded.update(idle=idle, run=run, step=lambda tokens, past: run(inputs_for(names, tokens, past))["logits"])
    loaded.update(reset=run.reset)


def load_rival(path, threads):
    """Where the file's operators allow it, the cache is bound as both input and output, and grows in place."""
    import onnxruntime

    idle, options = peak_mib(), onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    heads = {each.name: each.shape[1] for each in session.get_inputs() if present_of(each.name) != each.name}
    names = [each.name for each in session.get_inputs() if each.name not in heads]
    caches, binding = {}, session.io_binding()

    def reset(rows=0):
        caches.update({name: np.zeros((1, count, rows, DEPTH), np.float32) for name, count in heads.items()})

    def copying(tokens, past):
        logits, *presents = session.run(["logits", *map(present_of, heads)], inputs_for(names, tokens, past) | caches)
        caches.update(zip(heads, presents))
        return logits

    def in_place(tokens, past):
        for name, array in (inputs := inputs_for(names, tokens, past)).items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("logits")
        session.run_with_iobinding(binding)
        del inputs
        return binding.get_outputs()[0].numpy()

    loaded.update(idle=idle, step=copying, reset=reset)
    if path.with_name("genai_config.json").exists():
        reset(max(CONTEXTS))
        binding.bind_output("logits")
        for name, cache in caches.items():
            binding.bind_ortvalue_input(name, value := onnxruntime.OrtValue.ortvalue_from_numpy(cache))
            binding.bind_ortvalue_output(present_of(name), value)
        loaded.update(step=in_place, reset=lambda: None)


def generate(context, piece):
    """Return the tokens a second on a prompt and on the greedy steps that follow it, and the tokens of those."""
    loaded["reset"]()
    tokens, clock = np.random.default_rng(0).integers(1000, 30000, context - STEPS).tolist(), [time.perf_counter()]
    *starts, last = range(0, len(tokens), piece)
    for past in starts:
        loaded["step"](tokens[past : past + piece], past)
    for past in (last, *range(len(tokens), context)):
        tokens.append(int(loaded["step"](tokens[past:], past)[0, -1].argmax()))
        clock.append(time.perf_counter())
    prompt, *steps = np.diff(clock)
    return (context - STEPS) / prompt, 1 / statistics.median(steps), tokens[context - STEPS :]


def used_mib():
    return peak_mib() - loaded["idle"]


def workloads(context):
    """Where the milliseconds go, on the prompt and on a step."""
    run, lines = loaded["run"], []
    run.reset()
    for length, past in (context - STEPS, 0), (1, context - STEPS):
        times, inputs = Counter(), inputs_for(run.inputs, [1] * length, past)
        for layer in run.profile(inputs):
            times[layer.workload] += layer.latency
        run(inputs)
        lines.append(", ".join(f"{name} {seconds * 1e3:.2f}" for name, seconds in times.most_common(10)))
    return lines


def needed_mib(source):
    """The weights as the model's files hold them, and a cache at the longest context."""
    import onnx

    inputs = onnx.load(source, load_external_data=False).graph.input
    heads = sum(x.type.tensor_type.shape.dim[1].dim_value for x in inputs if present_of(x.name) != x.name)
    files = sum(file.stat().st_size for file in source.parent.glob("model.onnx*"))
    return (files + heads * max(CONTEXTS) * DEPTH * 4) / 2**20


def compare(name, source, path, cores, options):
    """Print a row for each context, and return whether both sides chose the same tokens."""
    spawn, is_same = multiprocessing.get_context("spawn"), True
    with ProcessPoolExecutor(1, spawn) as ours, ProcessPoolExecutor(1, spawn) as rival:
        ours.submit(load_ours, path).result()
        rival.submit(load_rival, source, cores).result()
        for context in CONTEXTS:
            turns = {ours: [], rival: []}
            for side in [ours, rival] * (options.rounds + 1):
                time.sleep(PAUSE)
                turns[side].append(side.submit(generate, context, options.piece).result())
            cells = [name, context]
            for phase in range(2):
                own, other = ([turn[phase] for turn in turns[side][1:]] for side in (ours, rival))
                cells += [f"{statistics.median(own):.0f}", f"{statistics.median(other):.0f}"]
                cells += [f"{statistics.median(np.divide(own, other)):.2f}"]
            is_same &= (agree := turns[ours][-1][2] == turns[rival][-1][2])
            memory = [f"{side.submit(used_mib).result() / needed_mib(source):.2f}" for side in (ours, rival)]
            print_row([*cells, "yes" if agree else "no", *(memory if context == max(CONTEXTS) else ["", ""])])
        for context in CONTEXTS if options.workloads else ():
            print(*ours.submit(workloads, context).result(), sep="\n")
    return is_same


def time_llama(programs, folder, cores):
    if not (whole := folder / "smollm2-F32.gguf").exists():
        write_gguf(whole)
    print_head(["llama.cpp", "Context", "Prompt", "Steps"])
    for kind in ("F32", "Q8_0", "Q4_0"):
        if not (path := folder / f"smollm2-{kind}.gguf").exists():
            subprocess.run([programs / "llama-quantize", whole, path, kind], check=True, capture_output=True)
        for context in CONTEXTS:
            common, speeds = [programs / "llama-bench", "-m", path, "-t", str(cores), "-r", "2", "-o", "json"], []
            for test in f"-p {context - STEPS} -n 0", f"-p 0 -n {STEPS} -d {context - STEPS}":
                (result,) = json.loads(subprocess.run([*common, *test.split()], check=True, capture_output=True).stdout)
                speeds.append(f"{result['avg_ts']:.0f}")
            print_row([kind, context, *speeds])


def main():
    import sketchtune

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(DECODERS)}; by default all")
    parser.add_argument("--time-limit", type=float, default=0, help="seconds of tuning for each; by default none")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the saved models here, and reuse them")
    parser.add_argument("--models", type=Path, metavar="FOLDER", help="keep the models' files here, and reuse them")
    parser.add_argument("--llama", type=Path, metavar="FOLDER", help="where llama-bench and llama-quantize are")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each side gets at a context; 0 only compiles")
    parser.add_argument("--piece", type=int, default=max(CONTEXTS), help="the most tokens of a prompt in one call")
    parser.add_argument("--workloads", action="store_true", help="also print where the milliseconds go")
    options, cores = parser.parse_args(), sketchtune.Target("cpu").cores
    if unknown := [name for name in options.names if name not in DECODERS]:
        parser.error(f"unknown model {unknown[0]}; the known ones are {', '.join(DECODERS)}")
    with tempfile.TemporaryDirectory() as temporary:
        (folder := options.keep or Path(temporary)).mkdir(parents=True, exist_ok=True)
        sources = {name: fetch(name, options.models or temporary) for name in options.names or DECODERS}
        paths = {name: saved(name, source, folder, options.time_limit) for name, source in sources.items()}
        if options.rounds:
            sides = "ours", RIVAL, "speed"
            headings = [f"{phase}: {side}" for phase in ("Prompt", "Steps") for side in sides]
            print_head(["Model", "Context", *headings, "Same tokens", *(f"Memory: {side}" for side in sides[:2])])
            same = {name: compare(name, sources[name], paths[name], cores, options) for name in sources}
            if wrong := [name for name in sources if not same[name] and "bit" not in name]:
                sys.exit(f"failed: {', '.join(wrong)}")
        if options.llama:
            time_llama(options.llama, options.models or Path(temporary), cores)


if __name__ == "__main__":
    main()
