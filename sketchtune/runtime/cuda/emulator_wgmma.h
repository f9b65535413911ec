// wgmma: four warps multiply matrices that lie in shared memory, while their threads go on.
//
// The layouts are those of the PTX manual's "Matrix Descriptor Format", "Canonical Layouts" and "Register Fragments".

namespace emulator {

const int WARPGROUP = 4 * WARP, PRODUCT_ROWS = 64, PRODUCT_BYTES = 32;  // the last: one instruction's K, in bytes
int committed[MAX_THREADS];  // groups of products
bool readied[MAX_THREADS];   // whether an operand in registers still waits for its fence

// The address of a matrix's piece, which starts at this row (of A; of B, the column) and term.
template <class T> char* piece_of(Word descriptor, bool transposed, int row, int term) {
  static const int swizzles[] = {PIECE, 128, 64, 32};
  Word start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4;
  Word stride = (descriptor >> 32 & 0x3fff) << 4;
  int width = swizzles[descriptor >> 62];
  // An atom is eight lines of that width.
  int line = transposed ? term : row, byte = (transposed ? row : term) * sizeof(T);
  bool exchanged = transposed && width == PIECE;
  Word atom = line / 8 * (exchanged ? leading : stride) + byte / width * (exchanged ? stride : leading);
  return swizzled(start + atom + line % 8 * width + byte % width, width);
}

// Read an operand as values[term][row]. Each warp takes its own rows of A, and all of B.
template <int rows, class T, class Sum>
void read_operand(Sum (*values)[rows], const Span<T>& span, Word descriptor, bool transposed, bool is_a, int line) {
  const int length = PIECE / sizeof(T), first_warp = threadIdx.x / WARPGROUP * 4;
  for (int row = 0; row < rows; row += transposed ? length : 1)
    for (int term = 0; term < PRODUCT_BYTES / sizeof(T); term += transposed ? 1 : length) {
      char* at = piece_of<T>(descriptor, transposed, row, term);
      require_inside(span, at, line);
      for (int warp = first_warp; warp < first_warp + 4; ++warp)
        if (!is_a || warp % 4 == row / 16)
          note_unit({PRODUCT, warp, committed[threadIdx.x] + 1}, known[warp * WARP], at, line);
      for (int n = 0; n < length; ++n) values[term + n * !transposed][row + n * transposed] = widened(((T*)at)[n]);
    }
}

template <Word layout, class T> Word describe(const Span<T>& span, At at) {
  static_assert(!(layout & ~0xc0003fff3fff0000), "a layout has two offsets and a swizzle mode, and no other bits");
  return layout | (in_shared(span, at, PIECE) - shared_window) >> 4;
}

inline void meet_warpgroup(int line) { meet<WARPGROUP>(&line, line); }

// A thread's part in one instruction. It has either a descriptor of A, or registers that hold its elements of A.
template <class C, class A> struct Share { C* c; Word a, b; A* held; };

template <int columns, class C, class A, class B>
void multiply(const Span<C>& c, At i, const Span<A>& a, At j, const Span<B>& b, At k, Share<C, A> mine,
              bool a_transposed, bool b_transposed) {
  static_assert(CAN_MULTIPLY<C, A, B>, "wgmma does not take these types");
  static_assert(0 < columns && columns <= 256 && columns % (sizeof(A) == 1 && columns > 32 ? 16 : 8) == 0,
                "wgmma has no such shape");
  if (c.sums == UNFENCED) FAIL(i.line, "multiplies into sums that it has used since its last wgmma.fence, if any");
  c.sums = FENCED;  // products into the same sums may follow each other
  mine.c = registers(c, i, columns / 2);
  c.sums = BUSY;
  Share<C, A>** lanes = meet<WARPGROUP>(&mine, i.line);
  if (!lanes) return;

  typedef decltype(widened(*a.start)) Sum;
  typedef Sum Pair __attribute__((vector_size(8), aligned(4)));  // a lane's sums are neighbours two by two
  const int depth = PRODUCT_BYTES / sizeof(A), packed = 4 / sizeof(A);
  Sum left[depth][PRODUCT_ROWS], right[depth][columns];
  if (!mine.held) read_operand(left, a, mine.a, a_transposed, true, j.line);
  for (int thread = 0; mine.held && thread < WARPGROUP; ++thread)
    for (int n = 0, lane = thread % WARP; n < 4 * packed; ++n) {
      int word = n / packed, term = lane % 4 * packed + n % packed + word / 2 * depth / 2;
      left[term][thread / WARP * 16 + lane / 4 + word % 2 * 8] = widened(lanes[thread]->held[n]);
    }
  read_operand(right, b, mine.b, b_transposed, false, k.line);
  for (int thread = 0; thread < WARPGROUP; ++thread) {
    if (lanes[thread]->a != mine.a || lanes[thread]->b != mine.b)
      FAIL(i.line, "names other matrices than thread %d of its warpgroup", thread);
    for (int n = 0; n < columns / 2; n += 2) {
      int row = thread / WARP * 16 + sum_row(thread % WARP, n), column = sum_column(thread % WARP, n);
      Pair sums = {};
      for (int term = 0; term < depth; ++term) sums += left[term][row] * *(Pair*)&right[term][column];
      *(Pair*)(lanes[thread]->c + n) += sums;
    }
  }
}

}  // namespace emulator

template <int columns, int a_transposed, int b_transposed, emulator::Word a_layout, emulator::Word b_layout, class C,
          class A, class B>
void wgmma_async(const emulator::Span<C>& c, emulator::At i, const emulator::Span<A>& a, emulator::At j,
                     const emulator::Span<B>& b, emulator::At k) {
  using namespace emulator;
  static_assert(sizeof(A) == 2 || !(a_transposed || b_transposed), "wgmma transposes only 16-bit elements");
  Share<C, A> mine = {nullptr, describe<a_layout>(a, j), describe<b_layout>(b, k), nullptr};
  multiply<columns>(c, i, a, j, b, k, mine, a_transposed, b_transposed);
}

template <int columns, int b_transposed, emulator::Word b_layout, class C, class A, class B>
void wgmma_from_registers(const emulator::Span<C>& c, emulator::At i, const emulator::Span<A>& a, emulator::At j,
                          const emulator::Span<B>& b, emulator::At k) {
  using namespace emulator;
  static_assert(sizeof(A) == 2 || !b_transposed, "wgmma transposes only 16-bit elements");
  if (a.sums != FENCED || readied[threadIdx.x])
    FAIL(j.line, "multiplies registers that it has used since its last wgmma.fence, if any");
  Share<C, A> mine = {nullptr, 0, describe<b_layout>(b, k), registers(a, j, PIECE / sizeof(A))};
  a.sums = FENCED;
  multiply<columns>(c, i, a, j, b, k, mine, false, b_transposed);
}

template <class A> void wgmma_operand(const emulator::Span<A>& a, emulator::At) {
  a.sums = emulator::FENCED, emulator::readied[threadIdx.x] = true;
}

template <class C> void wgmma_fence(const emulator::Span<C>& c, emulator::At at) {
  emulator::meet_warpgroup(at.line);
  emulator::readied[threadIdx.x] = false;
  if (c.sums == emulator::UNFENCED) c.sums = emulator::FENCED;
}

inline void wgmma_commit(int line = __builtin_LINE()) {
  emulator::meet_warpgroup(line);
  ++emulator::committed[threadIdx.x];
}

// A thread learns only of its own warp's products. The sums are free once none is left: only then does the prelude keep
// the compiler from moving their uses before the wait.
template <int latest, class C> void wgmma_wait(const emulator::Span<C>& c, emulator::At at) {
  using namespace emulator;
  meet_warpgroup(at.line);
  int me = threadIdx.x, over = committed[me] - latest;
  int& time = known[me].of[me / WARP][PRODUCT];
  if (time < over) time = over;
  if (c.sums == BUSY && latest == 0 && begun.of[me / WARP][PRODUCT] <= over) c.sums = FENCED;
}
