// Enough of CUDA for a host compiler to run our kernels, and to catch what a device would let pass.
//
// Blocks run one after another. A block's threads are fibres, which run in a shuffled order each until it has to
// wait for others. Every element that a kernel may write remembers who touched it last, and between which
// barriers, so a race is found whichever way it happens to go.

#undef _FORTIFY_SOURCE  // which forbids a longjmp to another stack
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
#define __syncthreads() emulator::wait(emulator::AT_BARRIER, __LINE__)

#define FUNCTION(name) double name(double) noexcept; float name##f(float) noexcept;
extern "C" {
FUNCTION(exp) FUNCTION(exp2) FUNCTION(log) FUNCTION(sqrt) FUNCTION(tanh) FUNCTION(erf) FUNCTION(sin) FUNCTION(cos)
FUNCTION(log2) FUNCTION(log10) FUNCTION(floor) FUNCTION(ceil) FUNCTION(rint) FUNCTION(fabs)
FUNCTION(asin) FUNCTION(acos) FUNCTION(atan) FUNCTION(sinh) FUNCTION(cosh) FUNCTION(asinh) FUNCTION(acosh)
FUNCTION(atanh)
double atan2(double, double) noexcept, hypot(double, double) noexcept;
float atan2f(float, float) noexcept, hypotf(float, float) noexcept;
double pow(double, double) noexcept, fmod(double, double) noexcept, copysign(double, double) noexcept;
double ldexp(double, int) noexcept;
float powf(float, float) noexcept;
long long atoll(const char*) noexcept;
int dprintf(int, const char*, ...);
}
#undef FUNCTION
inline void* memcpy(void* to, const void* from, unsigned long bytes) { return __builtin_memcpy(to, from, bytes); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __int_as_float(int bits) { float x; __builtin_memcpy(&x, &bits, 4); return x; }
inline int __float_as_int(float x) { int bits; __builtin_memcpy(&bits, &x, 4); return bits; }

struct Half { unsigned short bits; };
inline float to_float(Half x) {
  int exponent = x.bits >> 10 & 31, fraction = x.bits & 1023;
  float size = exponent == 31 ? __int_as_float(0x7f800000 | fraction << 13)
                              : __builtin_ldexpf(fraction + (exponent ? 1024 : 0), (exponent ? exponent : 1) - 25);
  return x.bits >> 15 ? -size : size;
}
inline Half double_to_half(double x) {
  int sign = __builtin_signbit(x) ? 0x8000 : 0, exponent = 0;
  if (!(fabs(x) < 65520)) return {(unsigned short)(sign | (x == x ? 0x7c00 : 0x7e00))};
  __builtin_frexp(x, &exponent);
  if (exponent < -13 || x == 0) exponent = -13;
  return {(unsigned short)(sign | (((exponent + 13) << 10) + (int)rint(__builtin_ldexp(fabs(x), 11 - exponent))))};
}
inline Half to_half(float x) { return double_to_half(x); }

struct { int x; } threadIdx, blockIdx;

namespace emulator {

typedef unsigned long long Word;
const int WARP = 32, MAX_THREADS = 1024, SHARED_WINDOW = 1 << 18, STACK_BYTES = 1 << 20, POISON = 0xff;
const int FAULT = 3;  // the exit status after a line "LINE: what is wrong" on the standard error
const int SEVERAL = -1, IN_FLIGHT = -2, TMA = -3;  // in place of a thread

#define FAIL(line, format, ...) \
  (dprintf(2, "%d: block %d, thread %d " format "\n", line, blockIdx.x, threadIdx.x, ##__VA_ARGS__), \
   __builtin_exit(emulator::FAULT))

// Zeroed memory that costs nothing until it is touched, or with a descriptor the contents of that file.
inline char* map(Word bytes, int file = -1) {
  int flags = file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE : MAP_SHARED;
  void* memory = mmap(0, bytes + 1, PROT_READ | PROT_WRITE, flags, file, 0);
  if (memory == MAP_FAILED) FAIL(0, "cannot have %llu bytes of the host's memory", bytes);
  return (char*)memory;
}

// The last accesses to GRANULE bytes. An epoch is the time between two barriers.
struct Shadow { unsigned written, read; short writer, reader; };
enum Memory { CONSTANT, GLOBAL, SHARED, LOCAL };
enum Sums { UNFENCED, FENCED, BUSY };  // what a local buffer is to wgmma

struct Copy { char* to; const char* from; int bytes, group; };
enum State { READY, AT_BARRIER, AT_SHUFFLE, AT_MEETING, AT_MBARRIER, DONE };
struct Thread {
  jmp_buf context;
  State state;
  int line, source;  // the lane whose value a shuffle takes
  unsigned mask;
  Word offered, received;
  Copy* copies;  // under way, the oldest first
  int pending, groups;
};
const int MAX_COPIES = 1 << 16;

Thread threads[MAX_THREADS];
int started, block_size, order[MAX_THREADS];
jmp_buf scheduler;
void (*kernel)();
unsigned epoch, block_epoch, launch_epoch;
Word seed = 1;
char *global_start, *shared_window, *shared_start;  // an address in shared memory counts from the window
long long shared_bytes;
Shadow *global_shadow, shared_shadow[SHARED_WINDOW / GRANULE];

// Set by emulator_order.h, in the kernels that need it.
void (*follow_access)(char* at, bool writes, int line), (*follow_barrier)(bool ends_block);

inline Shadow* shadow(Memory memory, const char* at) {
  return memory == SHARED ? shared_shadow + (at - shared_window) / GRANULE
                          : global_shadow + (at - global_start) / GRANULE;
}

// Note an access, or fail if nothing orders it after another thread's. Shared memory starts each block as poison.
__attribute__((noinline)) void touch(Memory memory, char* at, int bytes, bool writes, int line) {
  const char *verb = writes ? "writes" : "reads", *place = memory == SHARED ? "shared" : "global";
  int me = threadIdx.x;
  if (memory == SHARED && follow_access) follow_access(at, writes, line);
  for (char* end = at + bytes; at < end; at += GRANULE) {
    Shadow& s = *shadow(memory, at);
    if (s.writer == IN_FLIGHT && s.written >= block_epoch)
      FAIL(line, "%s %s memory that an asynchronous copy may not have filled yet: a wait is missing", verb, place);
    if (s.written == epoch && s.writer != me && s.writer != TMA)
      FAIL(line, "%s %s memory that thread %d writes: a barrier is missing", verb, place, s.writer);
    if (writes && s.read == epoch && s.reader != me)
      FAIL(line, "writes %s memory that another thread reads: a barrier is missing", place);
    bool other_wrote = launch_epoch <= s.written && s.written < block_epoch;
    bool other_read = memory == GLOBAL && launch_epoch <= s.read && s.read < block_epoch;
    if (memory == GLOBAL && (other_wrote || (writes && other_read)))
      FAIL(line, "%s global memory that another block %s", verb, other_wrote ? "writes" : "reads");
    if (memory == SHARED && s.written < block_epoch) __builtin_memset(at, POISON, GRANULE);
    if (writes) s.written = epoch, s.writer = me;
    else if (!other_read) s.reader = s.read == epoch && s.reader != me ? SEVERAL : me, s.read = epoch;
  }
}

// An index, which notes the line that it is on.
struct At {
  long long index;
  int line;
  At(long long index, int line = __builtin_LINE()) : index(index), line(line) {}
};

template <class T> struct Element {
  T* at;
  Memory memory;
  int line;
  operator T() const {
    if (memory == GLOBAL || memory == SHARED) touch(memory, (char*)at, sizeof(T), false, line);
    return *at;
  }
  void operator=(T value) const {
    if (memory == CONSTANT) FAIL(line, "writes to an input");
    if (memory != LOCAL) touch(memory, (char*)at, sizeof(T), true, line);
    *at = value;
  }
  void operator=(const Element& other) const { *this = (T)other; }
};

__attribute__((noinline)) char* locate(Memory memory, void* start, long long size, Sums& sums, int item, At at,
                                       int width) {
  if (sums == BUSY) FAIL(at.line, "uses sums that a product may still be adding to: a wait is missing");
  sums = UNFENCED;
  const char* place = memory == SHARED ? "shared" : memory == LOCAL ? "local" : "global";
  if (at.index < 0 || at.index + width > size)
    FAIL(at.line, "is out of bounds: element %lld of a %s buffer of %lld", at.index + (at.index < 0 ? 0 : width - 1),
         place, size);
  char* address = (char*)start + at.index * item;
  if (memory != LOCAL && (Word)address & (item * width - 1))
    FAIL(at.line, "makes a misaligned access of %d bytes to %s memory", item * width, place);
  return address;
}

template <class T> struct Span {
  T* start;
  long long size;
  Memory memory;
  mutable Sums sums;
  T* address(At at, int width) const { return (T*)locate(memory, start, size, sums, sizeof(T), at, width); }
  Element<T> operator[](At at) const { return {address(at, 1), memory, at.line}; }
};

// A kernel's argument: where it starts, and how many bytes lie behind that.
struct Argument {
  char* start;
  long long bytes;
  template <class T> T* pointer(long long size) const {
    if (size * (long long)sizeof(T) > bytes) FAIL(0, "is out of bounds: an argument is smaller than its buffer");
    return (T*)start;
  }
  // A buffer whose size depends on the call is declared with 0 elements, and has those of its argument.
  template <class T> Span<T> span(long long size, Memory memory) const {
    return {pointer<T>(size), size ? size : bytes / (long long)sizeof(T), memory};
  }
  template <class T> T scalar() const { return *pointer<T>(1); }
  operator int*() const { return pointer<int>(1); }  // the status, which any thread may write
};

inline void wait(State state, int line) {
  Thread& me = threads[threadIdx.x];
  me.state = state, me.line = line;
  if (!_setjmp(me.context)) _longjmp(scheduler, 1);
}

inline void fibre() {
  for (;;) {
    wait(DONE, 0);
    kernel();
    if (threads[threadIdx.x].pending) FAIL(0, "ends while its asynchronous copies are under way");
  }
}

// Switching by swapcontext would cost a system call each time, so it serves only to get on a new stack.
inline void start_thread() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = map(STACK_BYTES), context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, fibre, 0);
  threads[threadIdx.x = started++].copies = (Copy*)map(MAX_COPIES * sizeof(Copy));
  if (!_setjmp(scheduler)) setcontext(&context);
}

__attribute__((noinline)) void resume(int thread) {
  if (!_setjmp(scheduler)) _longjmp(threads[threadIdx.x = thread].context, 1);
}

// Complete the shuffles that all their lanes have reached. Returns whether there was one.
inline bool exchange(int count) {
  bool any = false;
  for (int first = 0; first < count; first += WARP) {
    unsigned arrived = 0;
    for (int lane = 0; lane < WARP && first + lane < count; ++lane)
      arrived |= unsigned(threads[first + lane].state == AT_SHUFFLE) << lane;
    for (int lane = 0; lane < WARP; ++lane) {
      if (!(arrived >> lane & 1)) continue;
      Thread& me = threads[threadIdx.x = first + lane];
      if (me.mask != arrived) FAIL(me.line, "shuffles with the lanes %08x, but %08x arrive", me.mask, arrived);
      int source = me.source;
      me.received = source >= WARP ? me.offered : arrived >> source & 1 ? threads[first + source].offered : ~0ull;
      me.state = READY, any = true;
    }
  }
  return any;
}

inline bool run_ready(int count) {
  bool any = false;
  for (int i = 0; i < count; ++i)
    if (threads[order[i]].state == READY) resume(order[i]), any = true;
  return any;
}

inline void run_block(int count) {
  block_epoch = epoch + 1;
  do {
    ++epoch;
    for (int i = 0; i < count; ++i) {
      int j = (seed = seed * 6364136223846793005 + 1442695040888963407) / (1ull << 33) % (i + 1);
      order[i] = order[j], order[j] = i, threads[i].state = READY;
    }
    while (run_ready(count) || exchange(count)) {}
    for (State stuck = AT_MBARRIER; stuck >= AT_MEETING; stuck = State(stuck - 1))
      for (int i = 0; i < count; ++i)
        if (threads[i].state == stuck) resume(i);  // which finds that it is not ready, and says what it lacks
    for (int i = 1; i < count; ++i)
      if (threads[i].line != threads[0].line) {
        threadIdx.x = threads[i].line ? i : 0;
        FAIL(threads[threadIdx.x].line, "waits at a divergent barrier: thread %d does not reach it", i - threadIdx.x);
      }
    if (follow_barrier) follow_barrier(threads[0].state == DONE);
  } while (threads[0].state != DONE);
}

inline void launch(void (*entry)(), int blocks, int count, long long shared) {
  while (started < count) start_thread();
  kernel = entry, launch_epoch = epoch + 1, shared_bytes = shared, block_size = count;
  for (int block = blocks - 1; block >= 0; --block) blockIdx.x = block, run_block(count);
}

char** command_line;
inline long long given(int position) { return atoll(command_line[position + 1]); }

// All arguments lie in the file that is the standard input. Its size follows the other numbers on the command line.
inline void begin(char** words, int numbers) {
  command_line = words;
  Word bytes = given(numbers);
  global_start = map(bytes, 0);
  global_shadow = (Shadow*)map(bytes / GRANULE * sizeof(Shadow));
  shared_window = map(SHARED_WINDOW);
}

// In place of a kernel's declaration of its shared memory, which is aligned as that asks and no better.
inline char* declare_shared(int alignment) { return shared_start = shared_window + alignment; }

}  // namespace emulator

template <class T, long long count> struct Input : emulator::Span<T> {
  Input(emulator::Argument argument) : emulator::Span<T>(argument.span<T>(count, emulator::CONSTANT)) {}
};

template <class T, long long count> struct Output : emulator::Span<T> {
  Output(emulator::Argument argument) : emulator::Span<T>(argument.span<T>(count, emulator::GLOBAL)) {}
};

template <class T, long long count> struct Shared : emulator::Span<T> {
  Shared(T* start, int line = __builtin_LINE()) : emulator::Span<T>{start, count, emulator::SHARED} {
    using namespace emulator;
    if ((char*)start < shared_start || (char*)(start + count) > shared_start + shared_bytes)
      FAIL(line, "is out of bounds of %lld shared bytes", shared_bytes);
  }
};

template <class T, long long count> struct Local : emulator::Span<T> {
  T elements[count];
  Local() : emulator::Span<T>{elements, count, emulator::LOCAL} {
    __builtin_memset(elements, emulator::POISON, sizeof elements);
  }
};

template <int width, class T>
void load_vector(const emulator::Span<T>& to, emulator::At i, const emulator::Span<T>& from, emulator::At j) {
  to.address(i, width), from.address(j, width);
  for (int lane = 0; lane < width; ++lane, ++i.index, ++j.index) to[i] = from[j];
}
#define store_vector load_vector

// The data arrive as late as they may: when the thread waits for them.
template <int width, class T>
void copy_async(const emulator::Span<T>& to, emulator::At i, const emulator::Span<T>& from, emulator::At j) {
  using namespace emulator;
  const int bytes = width * sizeof(T);
  static_assert(bytes == 4 || bytes == 8 || bytes == 16, "cp.async moves 4, 8 or 16 bytes");
  Thread& me = threads[threadIdx.x];
  Copy copy = {(char*)to.address(i, width), (char*)from.address(j, width), bytes, me.groups};
  if (to.memory != SHARED || from.memory > GLOBAL) FAIL(i.line, "copies asynchronously, but not from global to shared");
  if (me.pending == MAX_COPIES) FAIL(i.line, "has more asynchronous copies under way than the emulator can follow");
  if (from.memory == GLOBAL) touch(GLOBAL, (char*)copy.from, bytes, false, j.line);
  touch(SHARED, copy.to, bytes, true, i.line);
  for (int at = 0; at < bytes; at += GRANULE) shadow(SHARED, copy.to + at)->writer = IN_FLIGHT;
  me.copies[me.pending++] = copy;
}

inline void commit_copies() { ++emulator::threads[threadIdx.x].groups; }

template <int latest> void wait_for_copies(int line = __builtin_LINE()) {
  using namespace emulator;
  Thread& me = threads[threadIdx.x];
  int done = 0;
  for (; done < me.pending && me.copies[done].group < me.groups - latest; ++done) {
    Copy copy = me.copies[done];
    if (follow_access) follow_access(copy.to, true, line);
    __builtin_memcpy(copy.to, copy.from, copy.bytes);
    for (int at = 0; at < copy.bytes; at += GRANULE) *shadow(SHARED, copy.to + at) = {epoch, 0, (short)threadIdx.x, 0};
  }
  __builtin_memmove(me.copies, me.copies + done, (me.pending -= done) * sizeof(Copy));
}

template <class T> T shuffle(unsigned mask, T value, int source, int line) {
  emulator::Thread& me = emulator::threads[threadIdx.x];
  me.mask = mask, me.source = source;
  __builtin_memcpy(&me.offered, &value, sizeof value);
  emulator::wait(emulator::AT_SHUFFLE, line);
  __builtin_memcpy(&value, &me.received, sizeof value);
  return value;
}

template <class T> T __shfl_down_sync(unsigned mask, T value, int distance, int line = __builtin_LINE()) {
  return shuffle(mask, value, threadIdx.x % emulator::WARP + distance, line);
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, int bits, int line = __builtin_LINE()) {
  return shuffle(mask, value, threadIdx.x % emulator::WARP ^ bits, line);
}
