// What kernels use beyond plain C. A source gets only the paragraphs that it needs.
// Each paragraph defines the one name that its first line gives. Those marked "device" are the device's own
// operations, which the emulator replaces; the others it compiles as they are.

// Input: device
template <class T, long long size> using Input = const T* __restrict__;

// Output: device
template <class T, long long size> using Output = T*;

// Shared: device
template <class T, long long size> using Shared = T*;

// Local: device
template <class T, long long size> using Local = T[size];

// Half: device
struct Half { unsigned short bits; };

// to_float: device
__device__ inline float to_float(Half x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits)); return y; }

// to_half: device
__device__ inline Half to_half(float x) { Half y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x)); return y; }

// double_to_half: device
__device__ inline Half double_to_half(double x) {
  Half y;
  asm("cvt.rn.f16.f64 %0, %1;" : "=h"(y.bits) : "d"(x));
  return y;
}

// Vector: device
template <class T, int width> struct alignas(sizeof(T) * width) Vector { T lanes[width]; };

// load_vector: device
template <int width, class T>
__device__ __forceinline__ void load_vector(T* to, int i, const T* from, long long j) {
  Vector<T, width> vector = *(const Vector<T, width>*)(from + j);
#pragma unroll
  for (int lane = 0; lane < width; ++lane) to[i + lane] = vector.lanes[lane];
}

// store_vector: device
template <int width, class T>
__device__ __forceinline__ void store_vector(T* to, long long i, const T* from, int j) {
  Vector<T, width> vector;
#pragma unroll
  for (int lane = 0; lane < width; ++lane) vector.lanes[lane] = from[j + lane];
  *(Vector<T, width>*)(to + i) = vector;
}

// shared_address: device
__device__ __forceinline__ unsigned shared_address(const void* at) { return (unsigned)__cvta_generic_to_shared(at); }

// copy_async: device
template <int width, class T>
__device__ __forceinline__ void copy_async(T* to, int i, const T* from, long long j) {
  unsigned target = shared_address(to + i);
  unsigned long long source = __cvta_generic_to_global(from + j);
  if constexpr (sizeof(T) * width == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(target), "l"(source), "n"((int)sizeof(T) * width)
                 : "memory");
}

// commit_copies: device
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// wait_for_copies: device
template <int latest> __device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(latest) : "memory");
}

// word: device
template <class T> __device__ __forceinline__ unsigned word(const T* elements, int n) {
  unsigned bits;
  memcpy(&bits, (const char*)elements + 4 * n, 4);
  return bits;
}

// ldmatrix: device
template <int transposed, class T> __device__ __forceinline__ void ldmatrix(T* to, int i, const T* from, int j) {
  unsigned w[4], row = shared_address(from + j);
  if constexpr (transposed)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "r"(row) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "r"(row) : "memory");
#pragma unroll
  for (int n = 0; n < 4; ++n) memcpy((char*)(to + i) + 4 * n, w + n, 4);
}

// Shape: device
template <int columns, class A, class B> struct Shape {};  // picks among the instructions that prelude.py writes

// mma_sync: device
template <class C, class A, class B>
__device__ __forceinline__ void mma_sync(C* c, int i, const A* a, int j, const B* b, int k) {
  mma(Shape<8, A, B>{}, c + i, word(a + j, 0), word(a + j, 1), word(a + j, 2), word(a + j, 3), word(b + k, 0),
      word(b + k, 1));
}

// Flag: device
template <int value> struct Flag {};

// wgmma_async: device
template <int columns, int a_transposed, int b_transposed, unsigned long long a_layout, unsigned long long b_layout,
          class C, class A, class B>
__device__ __forceinline__ void wgmma_async(C* c, int i, const A* a, int j, const B* b, int k) {
  wgmma(Shape<columns, A, B>{}, Flag<a_transposed>{}, Flag<b_transposed>{}, c + i,
        a_layout | (shared_address(a + j) & 0x3ffff) >> 4, b_layout | (shared_address(b + k) & 0x3ffff) >> 4);
}

// wgmma_from_registers: device
template <int columns, int b_transposed, unsigned long long b_layout, class C, class A, class B>
__device__ __forceinline__ void wgmma_from_registers(C* c, int i, const A* a, int j, const B* b, int k) {
  wgmma(Shape<columns, A, B>{}, Flag<b_transposed>{}, c + i, word(a + j, 0), word(a + j, 1), word(a + j, 2),
        word(a + j, 3), b_layout | (shared_address(b + k) & 0x3ffff) >> 4);
}

// pin: device
__device__ __forceinline__ void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }  // no use moves past it
__device__ __forceinline__ void pin(int& sum) { asm volatile("" : "+r"(sum)::"memory"); }

// wgmma_fence: device
template <class C, int size> __device__ __forceinline__ void wgmma_fence(C (&c)[size], int) {
#pragma unroll
  for (int i = 0; i < size; ++i) pin(c[i]);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// wgmma_operand: device
template <class A, int size> __device__ __forceinline__ void wgmma_operand(A (&a)[size], int) {  // is ready by now
#pragma unroll
  for (int n = 0; n < size * (int)sizeof(A) / 4; ++n) {
    unsigned bits = word(a, n);
    asm volatile("" : "+r"(bits)::"memory");
    memcpy((char*)a + 4 * n, &bits, 4);
  }
}

// wgmma_commit: device
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// wgmma_wait: device
template <int latest, class C, int size> __device__ __forceinline__ void wgmma_wait(C (&c)[size], int) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(latest) : "memory");
#pragma unroll
  for (int i = 0; i < size * (latest == 0); ++i) pin(c[i]);
}

// proxy_fence: device
__device__ __forceinline__ void proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// mbarrier_init: device
template <int arrivals> __device__ __forceinline__ void mbarrier_init(unsigned long long* mbarriers, int i) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(mbarriers + i)), "n"(arrivals)
               : "memory");
}

// mbarrier_arrive: device
__device__ __forceinline__ void mbarrier_arrive(unsigned long long* mbarriers, int i) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(mbarriers + i)) : "memory");
}

// mbarrier_expect: device
template <int bytes> __device__ __forceinline__ void mbarrier_expect(unsigned long long* mbarriers, int i) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(mbarriers + i)), "n"(bytes)
               : "memory");
}

// mbarrier_wait: device
__device__ __forceinline__ void mbarrier_wait(unsigned long long* mbarriers, int i, int parity) {
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
               ::"r"(shared_address(mbarriers + i)), "r"(parity) : "memory");
}

// TensorMap: device
struct alignas(64) TensorMap { unsigned long long opaque[16]; };

// tma_load: device
template <class T, class... At>
__device__ __forceinline__ void tma_load(T* to, int i, unsigned long long* mbarriers, int j, const TensorMap& map,
                                            At... start) {
  int at[5] = {start...};
#define COPY(rank, coordinates) \
  if constexpr (sizeof...(At) == rank) \
    asm volatile("cp.async.bulk.tensor." #rank "d.shared::cluster.global.mbarrier::complete_tx::bytes " \
                 "[%0], [%2, {" coordinates "}], [%1];" ::"r"(shared_address(to + i)), \
                 "r"(shared_address(mbarriers + j)), "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), \
                 "r"(at[4]) : "memory");
  COPY(2, "%3, %4") COPY(3, "%3, %4, %5") COPY(4, "%3, %4, %5, %6") COPY(5, "%3, %4, %5, %6, %7")
#undef COPY
}

// tma_store: device
template <class T, class... At>
__device__ __forceinline__ void tma_store(const T* from, int i, const TensorMap& map, At... start) {
  int at[5] = {start...};
#define STORE(rank, coordinates) \
  if constexpr (sizeof...(At) == rank) \
    asm volatile("cp.async.bulk.tensor." #rank "d.global.shared::cta.bulk_group [%1, {" coordinates "}], [%0];" \
                 ::"r"(shared_address(from + i)), "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), \
                 "r"(at[4]) : "memory");
  STORE(2, "%2, %3") STORE(3, "%2, %3, %4") STORE(4, "%2, %3, %4, %5") STORE(5, "%2, %3, %4, %5, %6")
#undef STORE
}

// tma_commit: device
__device__ __forceinline__ void tma_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// tma_wait: device
template <int latest> __device__ __forceinline__ void tma_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(latest) : "memory");
}

// sync_warp: device
__device__ __forceinline__ void sync_warp() { __syncwarp(); }

// BFloat
struct BFloat { unsigned short bits; };

// from_bfloat
__device__ inline float from_bfloat(BFloat x) { return __int_as_float((int)((unsigned)x.bits << 16)); }

// to_bfloat
__device__ inline BFloat to_bfloat(float x) {  // Rounds to even. Devices before sm_80 have no instruction for it.
  unsigned bits = (unsigned)__float_as_int(x);
  return {(unsigned short)((x != x ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

// double_to_bfloat
__device__ inline BFloat double_to_bfloat(double x) {  // The first step rounds to odd, so that the two round as one.
  float near = (float)x;
  int bits = __float_as_int(near) - (fabs((double)near) > fabs(x));
  return to_bfloat(__int_as_float(bits | ((double)near != x)));
}

// shuffle_down
template <class T, int threads> __device__ inline T shuffle_down(T value, int distance) {
  bool whole_warp = threads % 32 == 0 || (int)threadIdx.x < threads / 32 * 32;
  return __shfl_down_sync(whole_warp ? 0xffffffffu : (1u << threads % 32) - 1, value, distance);
}

// shuffle_xor
template <class T> __device__ inline T shuffle_xor(T value, int bit) { return __shfl_xor_sync(0xffffffffu, value, bit); }

// minimum
template <class T> __device__ inline T minimum(T a, T b) { return a < b || a != a ? a : b; }

// maximum
template <class T> __device__ inline T maximum(T a, T b) { return a > b || a != a ? a : b; }

// negated
template <class T> __device__ inline T negated(T a) { return (T)-(unsigned long long)a; }

// is_negative
template <class T> __device__ inline bool is_negative(T a) { return a != 0 && !(a > 0); }

// magnitude
template <class T> __device__ inline T magnitude(T a) { return is_negative(a) ? negated(a) : a; }

// floor_quotient
template <class T> __device__ inline T floor_quotient(T a, T b) {
  if (b == 0) return 0;
  if (is_negative(b) && b == (T)-1) return negated(a);
  return a / b - (a % b != 0 && is_negative(a) != is_negative(b));
}

// floor_remainder
template <class T> __device__ inline T floor_remainder(T a, T b) {
  if (b == 0 || (is_negative(b) && b == (T)-1)) return 0;
  T rest = a % b;
  return rest != 0 && is_negative(rest) != is_negative(b) ? rest + b : rest;
}

// shift_left
template <class T> __device__ inline T shift_left(T a, T b) {
  return (unsigned long long)b < 8 * sizeof(T) ? (T)((unsigned long long)a << b) : 0;
}

// shift_right
template <class T> __device__ inline T shift_right(T a, T b) {
  return (unsigned long long)b < 8 * sizeof(T) ? a >> b : is_negative(a) ? (T)-1 : 0;
}

// float_remainder
template <class T> __device__ inline T float_remainder(T a, T b) {
  T rest = (T)fmod((double)a, (double)b);
  return rest == 0 ? (T)copysign(0.0, (double)b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

// float_quotient
template <class T> __device__ inline T float_quotient(T a, T b) {
  if (b == 0) return a / b;
  T rest = (T)fmod((double)a, (double)b);
  T quotient = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
  if (quotient == 0) return (T)copysign(0.0, (double)(a / b));
  T below = (T)floor((double)quotient);
  return quotient - below > (T)0.5 ? below + 1 : below;
}

// reinterpret
template <class To, class From> __device__ inline To reinterpret(From x) { To y; memcpy(&y, &x, sizeof y); return y; }

// bits_of
template <class T> __device__ inline unsigned long long bits_of(T x) { return x & (~0ULL >> (64 - 8 * sizeof x)); }

// set_bits
template <class T> __device__ inline T set_bits(T x) { return (T)__popcll(bits_of(x)); }

// leading_zeros
template <class T> __device__ inline T leading_zeros(T x) { return (T)(__clzll(bits_of(x)) - 64 + 8 * sizeof x); }

// whole_power
template <class T> __device__ inline T whole_power(T base, T exponent) {
  if (is_negative(exponent) && magnitude(base) != 1) return 0;
  unsigned long long result = 1, square = base;
  for (unsigned long long bits = exponent; bits; bits >>= 1, square *= square)
    if (bits & 1) result *= square;
  return (T)result;
}

// exact_log2
template <class T> __device__ inline T exact_log2(T x) {  // CUDA's own is within an ULP, also at a power
  T y = log2(x), whole = rint(y);
  return fabs(whole) < 1100 && ldexp((T)1, (int)whole) == x ? whole : y;
}

// exact_log10
template <class T> __device__ inline T exact_log10(T x) {  // CUDA's own is within two ULPs, also at a power
  T y = log10(x), whole = rint(y);
  if (!(fabs(whole) <= 22 && fabs(y - whole) < (T)1e-5)) return y;
  double power = 1;  // exact, up to 1e22
  for (int n = (int)fabs(whole); n > 0; --n) power *= 10;
  return (T)(whole < 0 ? 1 / power : power) == x ? whole : y;
}

// in_range
__device__ inline long long in_range(long long index, long long extent, int number, int* status) {
  if ((unsigned long long)index < (unsigned long long)extent) return index;
  *status = number;
  return 0;
}
