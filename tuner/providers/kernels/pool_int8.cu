// Max pooling of int8, four channels to a word. Taking the words apart would take longer than reading them.
//
// The prelude and the threads' places are those of pool.cu.

constexpr int WORDS = VECTOR / 4;
constexpr u32 LOWEST_BYTES = 0x80808080u;

struct __align__(VECTOR) Vector {
    u32 words[WORDS];
};

// Of each signed half. A half's upper byte decides, so that byte of the result is the larger upper byte.
DEVICE u32 larger_halves(u32 a, u32 b) {
#if __CUDA_ARCH__ >= 900
    u32 larger;
    asm("max.s16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
    return larger;
#else
    return ((int(a) > int(b) ? a : b) & 0xffff0000u) | ((short(a) > short(b) ? a : b) & 0xffffu);
#endif
}

DEVICE bool within(Offset position, Offset size) { return position >= 0 && position < size; }

extern "C" __global__ void __launch_bounds__(THREADS) max_pool(const Element* source, Element* target) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    const Offset index = (Offset)blockIdx.x * THREADS + threadIdx.x;
    if (index >= COUNT) return;
    const Index at = locate(index);
    source += at.n * SOURCE_N + at.c * VECTOR;

    u32 even[WORDS], odd[WORDS];  // channels, each in the upper byte of a half
#pragma unroll
    for (int k = 0; k < WORDS; ++k) even[k] = odd[k] = LOWEST_BYTES;

#pragma unroll UNROLL
    for (Offset tap = 0; tap < TAPS_D * TAPS_H * TAPS_W; ++tap) {
        const Offset d = at.d * STRIDE_D + tap / (TAPS_H * TAPS_W) * DILATION_D - PADDING_D;
        const Offset h = at.h * STRIDE_H + tap / TAPS_W % TAPS_H * DILATION_H - PADDING_H;
        const Offset w = at.w * STRIDE_W + tap % TAPS_W * DILATION_W - PADDING_W;
        const bool inside = within(d, SIZE_D) & within(h, SIZE_H) & within(w, SIZE_W);
        const Vector found = *(const Vector*)(source + (inside ? d * SOURCE_D + h * SOURCE_H + w * SOURCE_W : 0));
#pragma unroll
        for (int k = 0; k < WORDS; ++k) {
            const u32 word = inside ? found.words[k] : LOWEST_BYTES;
            even[k] = larger_halves(even[k], word << 8);
            odd[k] = larger_halves(odd[k], word);
        }
    }

    Vector result;
#pragma unroll
    for (int k = 0; k < WORDS; ++k) result.words[k] = (odd[k] & 0xff00ff00u) | (even[k] >> 8 & 0x00ff00ffu);
    *(Vector*)(target + at.n * TARGET_N + at.c * VECTOR + at.d * TARGET_D + at.h * TARGET_H + at.w * TARGET_W) = result;
}
