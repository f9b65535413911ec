// Signals (mbarrier) and the copy engine (cp.async.bulk.tensor), after the PTX manual's sections of those names.

// Its strides are in bytes, and begin with the size of an element.
struct TensorMap {
  emulator::Argument array;
  int rank;
  long long shape[5], strides[5], box[5];
};

namespace emulator {

typedef Span<Word> Signals;
const Word SIGNAL_MARK = 0x5167a1c0ffee0000;  // a signal's memory holds this plus its number
const int MAX_COUNT = (1 << 20) - 1;  // of arrivals, and of bytes

struct Signal {
  int arrivals, missing, bytes, phase;  // a phase ends when neither arrivals nor bytes are missing
  Clock gathered, released;             // what those knew who have arrived so far, and until the last phase ended
} signals[MAX_SIGNALS];
Signal* awaited[MAX_THREADS];

inline int signal_at(const Signals& span, At at) {
  in_shared(span, at, sizeof(Word));
  Word number = span[at] - SIGNAL_MARK;
  if (number >= signal_count) FAIL(at.line, "uses a signal that is not set up, or has been overwritten");
  return number;
}

// Count arrivals and bytes towards a phase, which the thread must be sure of.
inline void advance(int number, int arrivals, int bytes, int line) {
  Signal& signal = signals[number];
  int me = threadIdx.x;
  if (known[me].of[number][COPY] < signal.phase)
    FAIL(line, "adds to a signal whose last phase may not be over: a wait is missing, or it expects too little");
  if (signal.missing < arrivals) FAIL(line, "arrives at a signal that has had all its %d arrivals", signal.arrivals);
  if (arrivals) ++known[me].of[me][READ], signal.gathered.learn(known[me]);
  signal.missing -= arrivals, signal.bytes += bytes;
  if (signal.missing || signal.bytes) return;
  signal.missing = signal.arrivals;
  signal.gathered.of[number][COPY] = ++signal.phase;
  signal.released.learn(signal.gathered);
  for (int i = 0; i < block_size; ++i)
    if (awaited[i] == &signal) threads[i].state = READY;
}

// Fill a piece from these coordinates on. What lies outside the tensor is zero.
inline void fetch(char* to, const TensorMap& map, const long long* at, int line) {
  long long item = map.strides[0], offset = 0;
  __builtin_memset(to, 0, PIECE);
  for (int d = 0; d < map.rank; ++d) {
    if (at[d] < 0 || at[d] >= map.shape[d]) return;
    offset += at[d] * map.strides[d];
  }
  long long rest = (map.shape[0] - at[0]) * item, bytes = rest < PIECE ? rest : PIECE;
  if (offset + bytes > map.array.bytes) FAIL(line, "is out of bounds: a tensor map is larger than its array");
  touch(GLOBAL, map.array.start + offset, bytes, false, line);
  __builtin_memcpy(to, map.array.start + offset, bytes);
}

inline void require_copy(const TensorMap& map, int rank, int item, Word address, int first, int line) {
  if (rank != map.rank || item != map.strides[0]) FAIL(line, "copies with a map of another rank or element size");
  if (address % 128) FAIL(line, "copies a tensor to misaligned shared memory: it takes a multiple of 128 bytes");
  if (first * item % PIECE) FAIL(line, "copies from a misaligned box: it starts at byte %d of a row", first * item);
}

}  // namespace emulator

template <int arrivals> void init_signal(const emulator::Signals& span, emulator::At at) {
  using namespace emulator;
  static_assert(0 < arrivals && arrivals <= MAX_COUNT, "a signal cannot count so many arrivals");
  if (signal_count == MAX_SIGNALS) FAIL(at.line, "sets up more signals than the emulator can follow");
  in_shared(span, at, sizeof(Word));
  span[at] = SIGNAL_MARK + signal_count;
  Signal& signal = signals[signal_count++];
  signal.arrivals = signal.missing = arrivals, signal.bytes = signal.phase = 0;
  signal.gathered.clear(), signal.released.clear();
}

template <int bytes> void arrive_expecting(const emulator::Signals& span, emulator::At at) {
  static_assert(0 <= bytes && bytes <= emulator::MAX_COUNT, "a signal cannot count so many bytes");
  emulator::advance(emulator::signal_at(span, at), 1, bytes, at.line);
}

inline void arrive(const emulator::Signals& span, emulator::At at) { arrive_expecting<0>(span, at); }

// The device lets a thread pass while the current phase has the other parity. The thread may be as early as what it
// knows allows, so if it would pass then, it does, and learns nothing.
inline void wait_for_signal(const emulator::Signals& span, emulator::At at, int parity) {
  using namespace emulator;
  int me = threadIdx.x, number = signal_at(span, at), phase = known[me].of[number][COPY];
  Signal& signal = signals[number];
  if (parity != 0 && parity != 1) FAIL(at.line, "waits for the parity %d, which is neither 0 nor 1", parity);
  bool passes = phase % 2 != parity;
  if (!passes && signal.phase == phase) awaited[me] = &signal, wait(AT_SIGNAL, at.line), awaited[me] = nullptr;
  if (!passes && signal.phase == phase)
    FAIL(at.line, "is in a deadlock: phase %d of its signal lacks %d of %d arrivals, and %d bytes", phase,
         signal.missing, signal.arrivals, signal.bytes);
  if (signal.phase > phase + !passes)
    FAIL(at.line, "may miss the phase that it waits for: its signal can go on to the next without it");
  if (!passes) known[me].learn(signal.released);
}

template <class T, class... Coordinates>
void copy_tensor(const emulator::Span<T>& to, emulator::At i, const emulator::Signals& span, emulator::At j,
                 const TensorMap& map, Coordinates... coordinates) {
  using namespace emulator;
  const int start[] = {coordinates...}, number = signal_at(span, j), width = map.box[0] * sizeof(T);
  Word address = in_shared(to, i, PIECE) - shared_window;
  require_copy(map, sizeof...(coordinates), sizeof(T), address, start[0], i.line);
  int bytes = sizeof(T);
  for (int d = 0; d < map.rank; ++d) bytes *= map.box[d];
  for (int byte = 0; byte < bytes; byte += PIECE) {
    long long at[5];
    for (int d = 0, rest = byte / sizeof(T); d < map.rank; rest /= map.box[d++]) at[d] = start[d] + rest % map.box[d];
    char* piece = swizzled(address + byte, width);
    require_inside(to, piece, i.line);
    note_unit({COPY, number, signals[number].phase + 1}, known[threadIdx.x], piece, i.line);
    fetch(piece, map, at, i.line);
  }
  advance(number, 0, -bytes, j.line);
}
