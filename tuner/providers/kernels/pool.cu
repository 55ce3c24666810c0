// Max pooling. A thread writes VECTOR channels of one pixel, and threads follow the target's memory.
//
// The prelude defines Element, Offset, THREADS, VECTOR, COUNT (of vectors), `locate`, which gives a vector's
// index on each of the five axes, and for each tensor's axes and each window's the constants used below.
// An element is compared as a Held, from LOWEST up; HOLD and STORE convert.

struct __align__(VECTOR * sizeof(Element)) Vector {
    Element lanes[VECTOR];
};

DEVICE bool within(Offset position, Offset size) { return position >= 0 && position < size; }

extern "C" __global__ void __launch_bounds__(THREADS) max_pool(const Element* source, Element* target) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    const Offset index = (Offset)blockIdx.x * THREADS + threadIdx.x;
    if (index >= COUNT) return;
    const Index at = locate(index);
    source += at.n * SOURCE_N + at.c * VECTOR * SOURCE_C;

    Held best[VECTOR];
#pragma unroll
    for (int lane = 0; lane < VECTOR; ++lane) best[lane] = LOWEST;

#pragma unroll UNROLL
    for (Offset tap = 0; tap < TAPS_D * TAPS_H * TAPS_W; ++tap) {
        const Offset d = at.d * STRIDE_D + tap / (TAPS_H * TAPS_W) * DILATION_D - PADDING_D;
        const Offset h = at.h * STRIDE_H + tap / TAPS_W % TAPS_H * DILATION_H - PADDING_H;
        const Offset w = at.w * STRIDE_W + tap % TAPS_W * DILATION_W - PADDING_W;
        const bool inside = within(d, SIZE_D) & within(h, SIZE_H) & within(w, SIZE_W);
        // Loading in any case leaves no branch, so that the loads of all taps are in flight together.
        const Vector found = *(const Vector*)(source + (inside ? d * SOURCE_D + h * SOURCE_H + w * SOURCE_W : 0));
#pragma unroll
        for (int lane = 0; lane < VECTOR; ++lane) {
            const Held value = HOLD(found.lanes[lane]);
            best[lane] = inside & ((value > best[lane]) | (value != value)) ? value : best[lane];
        }
    }

    Vector result;
#pragma unroll
    for (int lane = 0; lane < VECTOR; ++lane) result.lanes[lane] = STORE(best[lane]);
    *(Vector*)(target + at.n * TARGET_N + at.c * VECTOR * TARGET_C + at.d * TARGET_D + at.h * TARGET_H +
               at.w * TARGET_W) = result;
}
