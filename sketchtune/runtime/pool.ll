; The thread pool: one per process, shared by all kernels.
;
; A parallel loop is cut into even shares. Share 0 is the caller's, and share n is posted to worker n, so that a core
; meets the same data on every call. The caller takes back any share that is not started when its own is done. It never
; waits for a worker to wake up, or for one that could not be created.
;
; Where another library already has a team of OpenMP threads, as PyTorch does, the shares go to those instead. Two pools
; would each spin on the cores that the other needs.
;
; The placeholders are filled in by native.py.

; The state of a worker's share is 0 (none), 1 (posted) or 2 (running). Each worker has cache lines of its own.
;              state asleep         mutex      condition
%worker = type { i32, i32, [56 x i8], [64 x i8], [128 x i8] }
;           task args workspace stride iterations shares
%job = type { ptr, ptr, ptr, i64, i64, i64 }

;              GOMP_parallel, omp_get_thread_num, omp_get_num_threads; all null unless a team is shared
%openmp = type { ptr, ptr, ptr }

@openmp = internal global %openmp zeroinitializer, align 8
@workers = internal global [${max_threads} x %worker] zeroinitializer, align 128
@job = internal global %job zeroinitializer, align 128
@busy = internal global i32 0, align 128
@started = internal global i64 1
@limit = internal global i64 1
@callers_core = internal global i32 -1

define void @sketchtune_set_threads(i64 %count) nounwind {
  store atomic i64 %count, ptr @limit monotonic, align 8
  ret void
}

define void @sketchtune_share_team(ptr %parallel, ptr %thread_number, ptr %team_size) nounwind {
  store ptr %thread_number, ptr getelementptr (%openmp, ptr @openmp, i64 0, i32 1)
  store ptr %team_size, ptr getelementptr (%openmp, ptr @openmp, i64 0, i32 2)
  store atomic ptr %parallel, ptr @openmp release, align 8
  ret void
}

; A child process has none of its parent's threads, whatever they were doing. OpenMP would wait for them for ever.
define void @sketchtune_after_fork() nounwind {
  store ptr null, ptr @openmp
  store i32 0, ptr @busy
  store i64 1, ptr @started
  ret void
}

; Calls task(args, workspace + thread * stride, start, end) over range(iterations), on at most %threads threads.
define void @sketchtune_parallel(ptr %task, ptr %args, ptr %workspace, i64 %stride, i64 %iterations, i64 %threads) nounwind {
entry:
  %own_job = alloca %job
  %limit = load atomic i64, ptr @limit monotonic, align 8
  %shares = call i64 @llvm.umin.i64(i64 %threads, i64 %limit)
  %several = icmp ugt i64 %shares, 1
  br i1 %several, label %describe, label %alone
describe:
  %job1 = insertvalue %job poison, ptr %task, 0
  %job2 = insertvalue %job %job1, ptr %args, 1
  %job3 = insertvalue %job %job2, ptr %workspace, 2
  %job4 = insertvalue %job %job3, i64 %stride, 3
  %job5 = insertvalue %job %job4, i64 %iterations, 4
  %job6 = insertvalue %job %job5, i64 %shares, 5
  %fork = load atomic ptr, ptr @openmp acquire, align 8
  %has_team = icmp ne ptr %fork, null
  br i1 %has_team, label %team, label %acquire
team:
  ; The whole team is asked for, since OpenMP ends the threads that a smaller one leaves out.
  store %job %job6, ptr %own_job
  call void %fork(ptr @in_team, ptr %own_job, i32 0, i32 0)
  ret void
acquire:
  %was_busy = atomicrmw xchg ptr @busy, i32 1 acquire
  %free = icmp eq i32 %was_busy, 0
  br i1 %free, label %pool, label %alone
alone:
  call void %task(ptr %args, ptr %workspace, i64 0, i64 %iterations)
  ret void
pool:
  store %job %job6, ptr @job
  %core = call i32 @sched_getcpu()
  store atomic i32 %core, ptr @callers_core monotonic, align 4
  call void @each_worker(ptr @post, i64 %shares)
  call void @run_share(i64 0, i64 0)
  call void @each_worker(ptr @take_back, i64 %shares)
  call void @each_worker(ptr @await, i64 %shares)
  store atomic i32 0, ptr @busy release, align 4
  ret void
}

define internal void @in_team(ptr %own_job) nounwind {
entry:
  %job = load %job, ptr %own_job
  %functions = load %openmp, ptr @openmp
  %thread_number = extractvalue %openmp %functions, 1
  %team_size = extractvalue %openmp %functions, 2
  %number = call i32 %thread_number()
  %size = call i32 %team_size()
  %thread = zext i32 %number to i64
  %members = zext i32 %size to i64
  %wanted = extractvalue %job %job, 5
  %shares = call i64 @llvm.umin.i64(i64 %wanted, i64 %members)
  %has_share = icmp ult i64 %thread, %shares
  br i1 %has_share, label %run, label %done
run:
  %fitted = insertvalue %job %job, i64 %shares, 5
  call void @run_part(%job %fitted, i64 %thread, i64 %thread)
  br label %done
done:
  ret void
}

define internal void @each_worker(ptr %action, i64 %shares) nounwind {
entry:
  br label %loop
loop:
  %n = phi i64 [1, %entry], [%next, %loop]
  %worker = getelementptr %worker, ptr @workers, i64 %n
  call void %action(ptr %worker, i64 %n)
  %next = add i64 %n, 1
  %more = icmp ult i64 %next, %shares
  br i1 %more, label %loop, label %done
done:
  ret void
}

define internal void @run_share(i64 %share, i64 %thread) nounwind {
  %job = load %job, ptr @job
  call void @run_part(%job %job, i64 %share, i64 %thread)
  ret void
}

define internal void @run_part(%job %job, i64 %share, i64 %thread) nounwind {
  %task = extractvalue %job %job, 0
  %args = extractvalue %job %job, 1
  %workspace = extractvalue %job %job, 2
  %stride = extractvalue %job %job, 3
  %iterations = extractvalue %job %job, 4
  %shares = extractvalue %job %job, 5
  %offset = mul i64 %thread, %stride
  %own = getelementptr i8, ptr %workspace, i64 %offset
  %low = mul i64 %share, %iterations
  %high = add i64 %low, %iterations
  %start = udiv i64 %low, %shares
  %end = udiv i64 %high, %shares
  call void %task(ptr %args, ptr %own, i64 %start, i64 %end)
  ret void
}

define internal void @post(ptr %worker, i64 %n) nounwind {
entry:
  %thread = alloca i64
  %asleep = getelementptr %worker, ptr %worker, i64 0, i32 1
  %mutex = getelementptr %worker, ptr %worker, i64 0, i32 3
  %condition = getelementptr %worker, ptr %worker, i64 0, i32 4
  %started = load i64, ptr @started
  %exists = icmp ult i64 %n, %started
  br i1 %exists, label %hand_over, label %create
create:
  %count = add i64 %n, 1
  store i64 %count, ptr @started
  store i64 0, ptr %worker
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  %argument = inttoptr i64 %n to ptr
  call i32 @pthread_create(ptr %thread, ptr null, ptr @serve, ptr %argument)
  br label %hand_over
hand_over:
  ; The worker sets its flag and then reads the state, and we do the reverse, so one of us sees the other.
  store atomic i32 1, ptr %worker seq_cst, align 4
  %flag = load atomic i32, ptr %asleep seq_cst, align 4
  %awake = icmp eq i32 %flag, 0
  br i1 %awake, label %done, label %wake
wake:
  call i32 @pthread_mutex_lock(ptr %mutex)
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_signal(ptr %condition)
  br label %done
done:
  ret void
}

define internal void @take_back(ptr %worker, i64 %n) nounwind {
entry:
  %swap = cmpxchg ptr %worker, i32 1, i32 0 acquire acquire
  %taken = extractvalue { i32, i1 } %swap, 1
  br i1 %taken, label %run, label %done
run:
  call void @run_share(i64 %n, i64 0)
  br label %done
done:
  ret void
}

define internal void @await(ptr %worker, i64 %n) nounwind {
entry:
  br label %spin
spin:
  %finished = call i1 @spin_until(ptr %worker, i32 0)
  br i1 %finished, label %done, label %yield
yield:
  ; The worker may be waiting for this very core.
  call i32 @sched_yield()
  br label %spin
done:
  ret void
}

define internal ptr @serve(ptr %argument) nounwind {
entry:
  %n = ptrtoint ptr %argument to i64
  %worker = getelementptr %worker, ptr @workers, i64 %n
  %asleep = getelementptr %worker, ptr %worker, i64 0, i32 1
  %mutex = getelementptr %worker, ptr %worker, i64 0, i32 3
  %condition = getelementptr %worker, ptr %worker, i64 0, i32 4
  br label %awake
awake:
  call void @leave_callers_core()
  br label %idle
idle:
  %posted = call i1 @spin_until(ptr %worker, i32 1)
  br i1 %posted, label %claim, label %doze
claim:
  %swap = cmpxchg ptr %worker, i32 1, i32 2 acquire acquire
  %claimed = extractvalue { i32, i1 } %swap, 1
  br i1 %claimed, label %run, label %idle
run:
  call void @run_share(i64 %n, i64 %n)
  store atomic i32 0, ptr %worker release, align 4
  br label %idle
doze:
  call i32 @pthread_mutex_lock(ptr %mutex)
  store atomic i32 1, ptr %asleep seq_cst, align 4
  %state = load atomic i32, ptr %worker seq_cst, align 4
  %nothing = icmp eq i32 %state, 0
  br i1 %nothing, label %sleep, label %rise
sleep:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %rise
rise:
  store atomic i32 0, ptr %asleep seq_cst, align 4
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %awake
}

; Linux may wake a worker on the core of the thread that woke it, though another is idle. The two then take turns, the
; worker sleeps before any balancing sees it, and this can last for seconds. So it briefly bars itself from that core.
define internal void @leave_callers_core() nounwind {
entry:
  %set = alloca i1024
  %core = call i32 @sched_getcpu()
  %callers = load atomic i32, ptr @callers_core monotonic, align 4
  %same = icmp eq i32 %core, %callers
  %in_set = icmp ult i32 %core, 1024
  %shared = and i1 %same, %in_set
  br i1 %shared, label %ask, label %done
ask:
  %status = call i32 @sched_getaffinity(i32 0, i64 128, ptr %set)
  %known = icmp eq i32 %status, 0
  br i1 %known, label %move, label %done
move:
  %number = lshr i32 %core, 3
  %place = getelementptr i8, ptr %set, i32 %number
  %allowed = load i8, ptr %place
  %low = trunc i32 %core to i8
  %shift = and i8 %low, 7
  %others = call i8 @llvm.fshl.i8(i8 -2, i8 -2, i8 %shift)
  %without = and i8 %allowed, %others
  store i8 %without, ptr %place
  call i32 @sched_setaffinity(i32 0, i64 128, ptr %set)
  store i8 %allowed, ptr %place
  call i32 @sched_setaffinity(i32 0, i64 128, ptr %set)
  br label %done
done:
  ret void
}

; Whether the state became %wanted before the time for spinning ran out.
define internal i1 @spin_until(ptr %worker, i32 %wanted) nounwind {
entry:
  %start = call i64 @sketchtune_now()
  br label %look
look:
  %state = load atomic i32, ptr %worker acquire, align 4
  %reached = icmp eq i32 %state, %wanted
  br i1 %reached, label %done, label %pause
pause:
  ${pause}
  %now = call i64 @sketchtune_now()
  %spent = sub i64 %now, %start
  %patient = icmp slt i64 %spent, ${spin_ns}
  br i1 %patient, label %look, label %done
done:
  ret i1 %reached
}

; Nanoseconds on the monotonic clock.
define i64 @sketchtune_now() nounwind {
  %time = alloca { i64, i64 }
  call i32 @clock_gettime(i32 ${clock}, ptr %time)
  %parts = load { i64, i64 }, ptr %time
  %seconds = extractvalue { i64, i64 } %parts, 0
  %rest = extractvalue { i64, i64 } %parts, 1
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %rest
  ret i64 %now
}

declare i32 @clock_gettime(i32, ptr)
declare i32 @sched_yield()
declare i32 @sched_getcpu()
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @sched_setaffinity(i32, i64, ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_signal(ptr)
