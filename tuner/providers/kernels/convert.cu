// Converts up to three packed arrays at once between float32 and a 16-bit type. It follows common.cuh.
// A thread takes 8 elements, and each array takes whole blocks. Every pointer is aligned to 16 bytes.

constexpr u32 THREADS = 256, WIDTH = 8;

template <class T> struct __align__(16) Run { T at[WIDTH]; };

template <class Source, class Target>
DEVICE void convert(const Source* source, Target* target, u64 count, u64 block) {
    const u64 first = (block * THREADS + threadIdx.x) * WIDTH;
    if (first + WIDTH <= count) {
        const Run<Source> in = *(const Run<Source>*)(source + first);
        Run<Target> out;
#pragma unroll
        for (u32 i = 0; i < WIDTH; ++i) out.at[i] = from_float<Target>(to_float(in.at[i]));
        *(Run<Target>*)(target + first) = out;
    } else {
        for (u64 i = first; i < count; ++i) target[i] = from_float<Target>(to_float(source[i]));
    }
}

DEVICE u64 blocks_for(u64 count) { return (count + THREADS * WIDTH - 1) / (THREADS * WIDTH); }

#define CONVERSION(Source, Target)                                                                        \
    extern "C" __global__ void __launch_bounds__(THREADS) Source##_to_##Target(                           \
        const Source* s0, Target* t0, const Source* s1, Target* t1, const Source* s2, Target* t2, u64 n0, \
        u64 n1, u64 n2) {                                                                                 \
        const u64 block = blockIdx.x, second = blocks_for(n0), third = second + blocks_for(n1);           \
        if (block < second) convert(s0, t0, n0, block);                                                   \
        else if (block < third) convert(s1, t1, n1, block - second);                                      \
        else convert(s2, t2, n2, block - third);                                                          \
    }

CONVERSION(float32, float16)
CONVERSION(float32, bfloat16)
CONVERSION(float16, float32)
CONVERSION(bfloat16, float32)
