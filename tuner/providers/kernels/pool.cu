// Max pooling. A thread writes VECTOR channels of one pixel, and threads follow the target's memory.
//
// The prelude defines Element, Offset, THREADS, VECTOR, COUNT (of vectors), `locate`, which gives a vector's
// index on each of the five axes, and for each tensor's axes and each window's the constants used below.
// An element is compared as a Held, from LOWEST up; HOLD and STORE convert. IN_WORDS is 0 or 1.

#if IN_WORDS
// Int8, four channels to a word. Taking the words apart would take longer than reading them.
constexpr int PARTS = VECTOR / 4;
constexpr u32 LOWEST_BYTES = 0x80808080u;

struct __align__(VECTOR) Vector {
    u32 words[PARTS];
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

struct Largest {
    u32 even = LOWEST_BYTES, odd = LOWEST_BYTES;  // channels, each in the upper byte of a half
};

DEVICE void take(Largest& best, const Vector& found, int part, bool inside) {
    const u32 word = inside ? found.words[part] : LOWEST_BYTES;
    best.even = larger_halves(best.even, word << 8);
    best.odd = larger_halves(best.odd, word);
}

DEVICE void put(Vector& result, int part, Largest best) {
    result.words[part] = (best.odd & 0xff00ff00u) | (best.even >> 8 & 0x00ff00ffu);
}
#else
constexpr int PARTS = VECTOR;

struct __align__(VECTOR * sizeof(Element)) Vector {
    Element lanes[VECTOR];
};

struct Largest {
    Held value = LOWEST;
};

DEVICE void take(Largest& best, const Vector& found, int part, bool inside) {
    const Held value = HOLD(found.lanes[part]);
    best.value = inside & ((value > best.value) | (value != value)) ? value : best.value;
}

DEVICE void put(Vector& result, int part, Largest best) { result.lanes[part] = STORE(best.value); }
#endif

DEVICE bool within(Offset position, Offset size) { return position >= 0 && position < size; }

extern "C" __global__ void __launch_bounds__(THREADS) max_pool(const Element* source, Element* target) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    const Offset index = (Offset)blockIdx.x * THREADS + threadIdx.x;
    if (index >= COUNT) return;
    const Index at = locate(index);
    source += at.n * SOURCE_N + at.c * VECTOR * SOURCE_C;

    Largest best[PARTS];
#pragma unroll UNROLL
    for (Offset tap = 0; tap < TAPS_D * TAPS_H * TAPS_W; ++tap) {
        const Offset d = at.d * STRIDE_D + tap / (TAPS_H * TAPS_W) * DILATION_D - PADDING_D;
        const Offset h = at.h * STRIDE_H + tap / TAPS_W % TAPS_H * DILATION_H - PADDING_H;
        const Offset w = at.w * STRIDE_W + tap % TAPS_W * DILATION_W - PADDING_W;
        const bool inside = within(d, SIZE_D) & within(h, SIZE_H) & within(w, SIZE_W);
        // Loading in any case leaves no branch, so that the loads of all taps are in flight together.
        const Vector found = *(const Vector*)(source + (inside ? d * SOURCE_D + h * SOURCE_H + w * SOURCE_W : 0));
#pragma unroll
        for (int part = 0; part < PARTS; ++part) take(best[part], found, part, inside);
    }

    Vector result;
#pragma unroll
    for (int part = 0; part < PARTS; ++part) put(result, part, best[part]);
    *(Vector*)(target + at.n * TARGET_N + at.c * VECTOR * TARGET_C + at.d * TARGET_D + at.h * TARGET_H +
               at.w * TARGET_W) = result;
}
