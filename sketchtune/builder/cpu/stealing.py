"""Share a parallel loop between threads by work stealing, where it is long or its iterations differ in length.

Each thread has a queue: the even share of the iterations that it would have had anyway, so that it mostly meets the
same data on every call. It takes chunks from that, and then from the queues of the others. Iterations are independent,
so who runs which changes no result.
"""

from sketchtune.builder.cpu.code import Code, Value, constant
from sketchtune.builder.cpu.memory import advance
from sketchtune.ir import ops
from sketchtune.ir.expr import Expr
from sketchtune.ir.index import MEMORY, Index
from sketchtune.ir.rewrite import substitute
from sketchtune.ir.sizes import is_size
from sketchtune.ir.stmt import For, loops_in
from sketchtune.ir.trips import entry_conditions, is_stop, trips_of

CHUNKS = 32  # in a queue: threads then end within about 3% of each other, and taking one costs some 20 cycles
# In the units of size.py, about 25 us. From there on stealing costs nothing that shows, and it makes up for a core that
# is slowed by its caches or by its sibling thread.
LONG_SHARE = 1 << 20
MAX_QUEUES = 64  # they are on the stack; further threads share them
SLOTS = 8  # the 64-bit words in a cache line: one line describes the loop, and each queue's counter has its own

STEAL = Value("@steal", "ptr")

# A task for the pool, whose `%first` is the number of the thread's own queue.
SOURCE = f"""define internal void @steal(ptr %job, ptr %workspace, i64 %first, i64 %unused) #0 {{
entry:
  %loop = load {{ ptr, ptr, i64, i64 }}, ptr %job
  %task = extractvalue {{ ptr, ptr, i64, i64 }} %loop, 0
  %args = extractvalue {{ ptr, ptr, i64, i64 }} %loop, 1
  %iterations = extractvalue {{ ptr, ptr, i64, i64 }} %loop, 2
  %queues = extractvalue {{ ptr, ptr, i64, i64 }} %loop, 3
  %chunks = mul i64 %queues, {CHUNKS}
  %fewer = udiv i64 %iterations, %chunks
  %chunk = add i64 %fewer, 1
  br label %visit
visit:
  %visited = phi i64 [0, %entry], [%next, %leave]
  %turn = add i64 %first, %visited
  %queue = urem i64 %turn, %queues
  %line = add i64 %queue, 1
  %counter = getelementptr [{SLOTS} x i64], ptr %job, i64 %line
  %low = mul i64 %queue, %iterations
  %high = add i64 %low, %iterations
  %head = udiv i64 %low, %queues
  %tail = udiv i64 %high, %queues
  br label %take
take:
  %taken = atomicrmw add ptr %counter, i64 %chunk monotonic
  %start = add i64 %head, %taken
  %left = icmp ult i64 %start, %tail
  br i1 %left, label %run, label %leave
run:
  %whole = add i64 %start, %chunk
  %short = icmp ult i64 %tail, %whole
  %end = select i1 %short, i64 %tail, i64 %whole
  call void %task(ptr %args, ptr %workspace, i64 %start, i64 %end)
  br label %take
leave:
  %next = add i64 %visited, 1
  %more = icmp ult i64 %next, %queues
  br i1 %more, label %visit, label %done
done:
  ret void
}}"""


def is_uneven(loop: For) -> bool:
    """Whether the trip counts inside a loop differ between its iterations: by data, or as a triangle's rows do."""
    if any(is_size(var) for condition in _guards_in(loop) for var in ops.variables(condition)):
        return True
    early, late = ({loop.var: Index(loop.extent * quarters // 4)} for quarters in (1, 3))
    for inner in loops_in(loop.body):
        trips = trips_of(inner)
        if trips.condition != ops.TRUE:
            return True
        for bound in (*trips.starts, *trips.stops):
            if MEMORY in bound.vars and len(bound.vars) > 1:
                return True
            # A tail's guard is a bound too, but one that cuts nothing before the last iterations.
            first, second = substitute(bound, early), substitute(bound, late)
            if first != second and all(each.lo < inner.extent and each.hi > 0 for each in (first, second)):
                return True
    return False


def _guards_in(loop: For) -> list[Expr]:
    """The conditions under which an iteration does anything, that depend on which it is but do not end the loop."""
    return [each for each in entry_conditions(loop.body) if loop.var in ops.variables(each) and not is_stop(each, loop)]


def job_for(code: Code, task: Value, args: Value, iterations: Value, threads: int) -> Value:
    """Emit the description of a loop that `STEAL` takes as its arguments, with all its queues full."""
    queues = min(threads, MAX_QUEUES)
    job = code.on_entry("ptr", f"alloca [{SLOTS * (queues + 1)} x i64], align 64")
    slots = dict(enumerate((task, args, iterations, constant(queues, "index"))))
    slots |= {SLOTS * (queue + 1): constant(0, "index") for queue in range(queues)}
    for slot, value in slots.items():
        code.line(f"store {value}, {advance(code, 'index', job, constant(slot, 'index'))}")
    return job
