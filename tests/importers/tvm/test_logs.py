"""MetaSchedule's work directories. Those in logs/ were made by the TVM releases of their names.

Each has two records of a 16x32 by 24x32 product with layout-free weights, and two of a 4x64 softmax. The times in them
are made up: the later record is the faster.
"""

import base64
import json
import shutil
from pathlib import Path
from random import Random

import numpy as np
import pytest

import sketchtune
from sketchtune import Database, Error, Target, te
from sketchtune.database import Record
from sketchtune.importers.tvm.log import RECORDS, WORKLOADS, Reason, read_log
from sketchtune.importers.tvm.measuring import import_log
from sketchtune.importers.tvm.traces import replay
from sketchtune.importers.tvm.workloads import function_from_base64, function_from_json
from sketchtune.tuner.adapt import adapt
from sketchtune.tuner.resume import experience
from tests.programs import inputs_of

LOGS = Path(__file__).parent / "logs"
FORMULAS = {"C": lambda a, b: a @ b.T, "T_softmax_norm": lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)}


def product():
    a, b, k = te.placeholder((16, 32)), te.placeholder((24, 32)), te.reduce_axis((0, 32))
    c = te.compute((16, 24), lambda i, j: te.sum(a[i, k] * b[j, k], k), "C")
    return te.create_prim_func([a, b, c]).with_attr("layout_free_buffers", [1])


def lines(name, release="0.27"):
    return [json.loads(line) for line in (LOGS / release / name).read_text().splitlines()]


def with_records(folder, texts):
    shutil.copy(LOGS / "0.27" / WORKLOADS, folder)
    (folder / RECORDS).write_bytes("".join(texts).encode())
    return read_log(folder, "cpu")


@pytest.mark.parametrize("release", ["0.25", "0.27"])
def test_traces_replay_on_the_programs_that_were_tuned(release):
    log = read_log(LOGS / release, "cpu")
    assert not log.unused and next(iter(log.entries)) == product()
    assert [[entry.line for entry in entries] for entries in log.entries.values()] == [[2, 1], [4, 3]]
    for func, entries in log.entries.items():
        for entry in entries:
            sch = replay(func, entry.trace)
            assert len(sch.trace.instructions) == len(entry.trace[0])
            assert sch.trace.decisions == [decision for _, decision in entry.trace[1]]
            arrays = inputs_of(func)
            np.testing.assert_allclose(sketchtune.build(sch)(*arrays), FORMULAS[func.name](*arrays), 1e-5)


def in_the_older_format(saved):
    """Spell a module as releases up to 0.20 did: with other names, and with every field as a string."""
    nodes = []
    for node in saved["nodes"]:
        kind = node["type"].replace("tirx.", "tir.").replace("SBlock", "Block").removeprefix("ffi.")
        data = node.get("data")
        if kind in ("int", "bool"):
            nodes.append({"type_key": "IntImm", "attrs": {"dtype": "int32", "value": str(int(data))}})
        elif isinstance(data, dict):
            texts = {k: saved["nodes"][v]["data"] for k, v in data.items() if k in ("name_hint", "thread_tag")}
            nodes.append({"type_key": kind, "attrs": {k: str(v) for k, v in (data | texts).items()}})
        elif isinstance(data, str):
            nodes.append({"type_key": kind.replace("String", "runtime.String"), "repr_str": data})
        else:
            nodes.append({"type_key": kind.replace("None", ""), "data": data})
    return json.dumps({"root": saved["root_index"], "nodes": nodes, "b64ndarrays": []})


def test_the_older_format_gives_the_same_programs_and_schedules():
    for _, text in lines(WORKLOADS, "0.25"):
        older = in_the_older_format(json.loads(base64.b64decode(text)[8:]))
        assert function_from_json(older) == function_from_base64(text)
    _, (trace, *_) = lines(RECORDS)[0]
    short = {"Split": 0, "Fuse": 0, "ReverseComputeAt": 1}
    older = [
        [kind.replace("SBlock", "Block"), ins, attrs[: short.get(kind)], outs] for kind, ins, attrs, outs in trace[0]
    ]
    assert replay(product(), [older, trace[1]]).func == replay(product(), trace).func


def test_each_line_that_cannot_be_read_has_its_reason(tmp_path):
    good = json.dumps(lines(RECORDS)[0])
    texts = [good, "", good.replace('"llvm"', '"cuda"'), "[7" + good[2:], "[]", good[:200]]
    log = with_records(tmp_path, ["\ufeff", "\r\n".join(texts)])
    assert [entry.line for entry in log.entries[product()]] == [1]
    reasons = [Reason.OTHER_TARGET, Reason.WORKLOAD, Reason.DAMAGED, Reason.DAMAGED]
    assert [each[:2] for each in log.unused] == list(enumerate(reasons, 3))
    with pytest.raises(Error, match="no work directory"):
        read_log(tmp_path / "missing", "cpu")


@pytest.mark.parametrize(
    ("instruction", "message"),
    [
        (["UnsafeSetDType", ["b0"], [0, "float16"], []], "UnsafeSetDType: it is not supported"),
        (["Show", [], [], []], "Show: it is not supported"),
        (["GetLoops", ["print(1)"], [], []], "GetLoops"),
        (["GetLoops", ["b0"], [], ["l1"]], "gives 3 results here, and gave 1"),
        (["Tensorize", ["b0"], ["dot_16x4_vnni", 1], []], "dot_16x4_vnni"),
    ],
)
def test_an_instruction_that_cannot_be_replayed_is_named(instruction, message):
    func = function_from_base64(lines(WORKLOADS)[0][1])
    with pytest.raises(Error, match=f"instruction 1, .*{message}"):
        replay(func, [[["GetBlock", [], ["C", "main"], ["b0"]], instruction], []])


def test_names_in_a_log_stay_names_and_a_module_cannot_grow_without_end():
    saved = base64.b64decode(lines(WORKLOADS)[0][1])[8:].decode()
    assert function_from_json(saved.replace('"C"', json.dumps('x"):\n    print(1) #'))) == product()
    graph = json.loads(saved)
    store = next(node["data"] for node in graph["nodes"] if node["type"].endswith("BufferStore"))
    for _ in range(60):
        graph["nodes"].append({"type": "prim.Add", "data": {"a": store["value"], "b": store["value"]}})
        store["value"] = len(graph["nodes"]) - 1
    with pytest.raises(Error, match="size of its script"):
        function_from_json(json.dumps(graph))


def test_imported_records_have_times_of_their_own_and_seed_the_search(tmp_path):
    first, second = map(json.dumps, lines(RECORDS)[:2])
    log = with_records(tmp_path, [f"{first}\n{second}\n", first.replace('"GetLoops"', '"GetLeaps"')])
    with Database(tmp_path / "records.db") as db:
        *records, unused = import_log(log, db, Target())
        assert all(isinstance(record, Record) and record.latency < 1e-4 for record in records) and len(records) == 2
        assert unused[:2] == (3, Reason.REPLAY) and db.best(product()) in records
        again = [each.reason for each in import_log(log, db, Target(), best=2)]
        assert again == [Reason.SLOW, Reason.KNOWN, Reason.KNOWN] and db.count() == 2
        hints = experience(db, product(), Target(), "warm").hints
        assert set(hints) == set(records)
        assert adapt(hints[0], sketchtune.design_space(product()), Random(0))
