; The C function of an exported kernel or model. It does for a C program what native.py and host.py do for Python.
;
; The placeholders are filled in by cpu.py.

@checked = internal global i32 0
@supported = internal global i1 false
; The workspace of the last call. A call takes it, so one at the same time finds none and allocates its own.
@spare = internal global ptr null

define i32 @sketchtune_exported(${parameters}) nounwind {
entry:
  ${opening}
  call i32 @pthread_once(ptr @checked, ptr @check)
  %supported = load i1, ptr @supported
  br i1 %supported, label %take, label %unsupported
take:
  %spare = atomicrmw xchg ptr @spare, ptr null acquire
  %none = icmp eq ptr %spare, null
  br i1 %none, label %allocate, label %run
allocate:
  %fresh = call ptr @aligned_alloc(i64 ${alignment}, i64 ${bytes})
  %failed = icmp eq ptr %fresh, null
  br i1 %failed, label %no_memory, label %run
run:
  %memory = phi ptr [%spare, %take], [%fresh, %allocate]
  ${calls}
  %displaced = atomicrmw xchg ptr @spare, ptr %memory acq_rel
  call void @free(ptr %displaced)
  %in_range = icmp eq i32 %status, 0
  %is_refused = icmp slt i32 %status, 0
  %reason = select i1 %is_refused, i32 ${bad_state}, i32 ${out_of_range}
  %result = select i1 %in_range, i32 0, i32 %reason
  ret i32 %result
unsupported:
  ret i32 ${unsupported}
no_memory:
  ret i32 ${no_memory}
}

define internal void @check() nounwind {
  %supported = call i1 @has_instructions()
  store i1 %supported, ptr @supported
  call void @sketchtune_start()
  ret void
}

; Like the pool's own functions, this one is shared by all the kernels of a program.
define void @sketchtune_start() nounwind {
  call i32 @pthread_once(ptr @configured, ptr @configure)
  ret void
}

@configured = internal global i32 0
@variable = internal constant [${variable_bytes} x i8] c"${variable}\00"

; The pool gets a thread for each core that the process may use, or as many as the environment allows.
define internal void @configure() nounwind {
entry:
  %set = alloca i1024
  store i1024 1, ptr %set
  call i32 @sched_getaffinity(i32 0, i64 128, ptr %set)
  %allowed = load i1024, ptr %set
  %count = call i1024 @llvm.ctpop.i1024(i1024 %allowed)
  %cores = trunc i1024 %count to i64
  %text = call ptr @getenv(ptr @variable)
  %unset = icmp eq ptr %text, null
  br i1 %unset, label %apply, label %read
read:
  %number = call i64 @atol(ptr %text)
  %valid = icmp sgt i64 %number, 0
  %cap = select i1 %valid, i64 %number, i64 %cores
  %capped = call i64 @llvm.umin.i64(i64 %cap, i64 %cores)
  br label %apply
apply:
  %threads = phi i64 [%cores, %entry], [%capped, %read]
  call void @sketchtune_set_threads(i64 %threads)
  call i32 @pthread_atfork(ptr null, ptr null, ptr @sketchtune_after_fork)
  ret void
}

declare ptr @aligned_alloc(i64, i64)
declare void @free(ptr)
declare ptr @getenv(ptr)
declare i64 @atol(ptr)
declare i32 @pthread_once(ptr, ptr)
declare i32 @pthread_atfork(ptr, ptr, ptr)
