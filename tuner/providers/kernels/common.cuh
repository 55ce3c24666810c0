// Element types and their conversions. CUDA's own headers would take most of the compile time.

typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

// Named as the dtypes are, so that a prelude can write them as they stand.
struct float16 { u16 bits; };
struct bfloat16 { u16 bits; };
typedef float float32;
struct float8_e4m3fn { unsigned char bits; };
struct float8_e5m2 { unsigned char bits; };
typedef signed char int8;
typedef unsigned char uint8;
typedef int int32;
typedef i64 int64;

#define DEVICE static __device__ __forceinline__

// A programmatic launch may start while the previous kernel of its stream still runs. Every thread must then
// wait before it touches global memory, and before it returns. No pointer may be __restrict__, since the
// compiler is free to move a load of memory that it takes for constant above the wait.
DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once every block has called this, a programmatic launch may start. Its own wait lasts until this kernel ends.
DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A host compiler must be given these five.
#ifdef __CUDACC__
DEVICE float float16_value(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE u16 float16_bits(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

DEVICE u16 bfloat16_bits(float value) {
#if __CUDA_ARCH__ >= 800
    u16 bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    const u32 word = __float_as_uint(value);
    return value != value ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
#endif
}

DEVICE u32 float16_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
#else
    return float16_bits(low) | (u32)float16_bits(high) << 16;
#endif
}

DEVICE u32 bfloat16_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
#else
    return bfloat16_bits(low) | (u32)bfloat16_bits(high) << 16;
#endif
}
#endif

DEVICE float to_float(float32 x) { return x; }
DEVICE float to_float(float16 x) { return float16_value(x.bits); }
DEVICE float to_float(bfloat16 x) { return __uint_as_float((u32)x.bits << 16); }
DEVICE float to_float(int8 x) { return x; }
DEVICE float to_float(uint8 x) { return x; }
DEVICE float to_float(int32 x) { return x; }
DEVICE float to_float(int64 x) { return x; }
DEVICE float to_float(bool x) { return x; }
DEVICE float to_float(float8_e5m2 x) { return float16_value(x.bits << 8); }

// Its bits are those of a float16 that is 256 times smaller, but for the one NaN.
DEVICE float to_float(float8_e4m3fn x) {
    const u32 size = x.bits & 0x7f;
    return float16_value((x.bits & 0x80) << 8 | (size == 0x7f ? 0x7fff : size << 7)) * 256.0f;
}

// The nearest 8-bit float with this many bits of fraction and this bias, of at most the `largest` size.
template <int FRACTION, int BIAS> DEVICE unsigned char float8_bits(float value, float largest) {
#if __CUDA_ARCH__ >= 890
    u16 pair;
    if constexpr (FRACTION == 3) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
    else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
    return pair;
#else
    if (value != value) return 0x7f;
    const float size = fminf(fabsf(value), largest);
    const u32 own = __float_as_uint(size) >> 23, exponent = own > 128 - BIAS ? own : 128 - BIAS;
    const u32 steps = rintf(size * __uint_as_float((254 + FRACTION - exponent) << 23));
    return (__float_as_uint(value) >> 24 & 0x80) | (((exponent - (128 - BIAS)) << FRACTION) + steps);
#endif
}

// The nearest integer from `least` to `largest`, and 0 for NaN.
template <class T> DEVICE T saturated(float x, T least, T largest) {
    return x != x ? T(0) : x <= float(least) ? least : x >= float(largest) ? largest : T(rintf(x));
}

// Rounds to nearest, ties to even. Integers and 8-bit floats saturate.
template <class T> __device__ __forceinline__ T from_float(float x);
template <> __device__ __forceinline__ float32 from_float<float32>(float x) { return x; }
template <> __device__ __forceinline__ float16 from_float<float16>(float x) { return {float16_bits(x)}; }
template <> __device__ __forceinline__ bfloat16 from_float<bfloat16>(float x) { return {bfloat16_bits(x)}; }
template <> __device__ __forceinline__ uint8 from_float<uint8>(float x) { return saturated(x, 0, 255); }
template <> __device__ __forceinline__ int32 from_float<int32>(float x) { return saturated(x, ~0x7fffffff, 0x7fffffff); }
template <> __device__ __forceinline__ bool from_float<bool>(float x) { return x != 0.0f; }

template <> __device__ __forceinline__ int8 from_float<int8>(float x) {
#ifdef __CUDACC__
    int value;
    asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(value) : "f"(x));
    return value;
#else
    return saturated(x, -128, 127);
#endif
}

template <> __device__ __forceinline__ int64 from_float<int64>(float x) {
    return saturated(x, ~0x7fffffffffffffffll, 0x7fffffffffffffffll);
}

template <> __device__ __forceinline__ float8_e4m3fn from_float<float8_e4m3fn>(float x) {
    return {float8_bits<3, 7>(x, 448.0f)};
}

template <> __device__ __forceinline__ float8_e5m2 from_float<float8_e5m2>(float x) {
    return {float8_bits<2, 15>(x, 57344.0f)};
}
