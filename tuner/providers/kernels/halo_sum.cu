// Adds up the PARTS that halo_wgrad.cu wrote, in a fixed order, and applies the epilogue. OUT is the filter.
// A block takes LANES elements, and SHARES threads divide the parts of each.

constexpr u32 TAP_ELEMENTS = OUT::SIZE_N * OUT::SIZE_C, ELEMENTS = TAP_ELEMENTS * OUT::SIZE_D * OUT::SIZE_H * OUT::SIZE_W;

extern "C" __global__ void __launch_bounds__(LANES * SHARES) halo_sum(const float* parts, PARAMETERS) {
    __shared__ float shares[SHARES][LANES];
    const u32 wanted = blockIdx.x * LANES + threadIdx.x, element = min(wanted, ELEMENTS - 1);
    wait_for_previous_kernel();
    let_next_kernel_start();

    float total[1] = {};
#pragma unroll 16
    for (int first = 0; first < PARTS; first += SHARES) {
        const int part = first + threadIdx.y;
        const float term = parts[i64(min(part, PARTS - 1)) * ELEMENTS + element];
        total[0] += part < PARTS ? term : 0.0f;
    }
    if (SHARES > 1) {
        shares[threadIdx.y][threadIdx.x] = total[0];
        __syncthreads();
        if (threadIdx.y) return;
        UNROLLED for (int share = 1; share < SHARES; ++share) total[0] += shares[share][threadIdx.x];
    }
    const int tap = element / TAP_ELEMENTS, k = element % TAP_ELEMENTS / OUT::SIZE_C, c = element % OUT::SIZE_C;
    const Point p = {k, tap / OUT::SIZE_W / OUT::SIZE_H, tap / OUT::SIZE_W % OUT::SIZE_H, tap % OUT::SIZE_W};
    apply_epilogue(ARGUMENTS, total, p, c);
    store_if(wanted < ELEMENTS, target + offset_of<OUT>(p, c), rounded(total));
}
