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

// copy_async: device
template <int width, class T>
__device__ __forceinline__ void copy_async(T* to, int i, const T* from, long long j) {
  unsigned target = (unsigned)__cvta_generic_to_shared(to + i);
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
