// Element types and their conversions. CUDA's own headers would take most of the compile time.

typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

// Named as the dtypes are, so that a prelude can write them as they stand.
struct float16 { u16 bits; };
struct bfloat16 { u16 bits; };
typedef float float32;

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

// Rounds to nearest, ties to even.
template <class T> __device__ __forceinline__ T from_float(float x);
template <> __device__ __forceinline__ float32 from_float<float32>(float x) { return x; }
template <> __device__ __forceinline__ float16 from_float<float16>(float x) { return {float16_bits(x)}; }
template <> __device__ __forceinline__ bfloat16 from_float<bfloat16>(float x) { return {bfloat16_bits(x)}; }
