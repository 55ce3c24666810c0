// Adds up the PARTS that halo_wgrad.cu wrote, in a fixed order, and applies the epilogue. OUT is the filter.
// A block takes LANES elements of each of RUN taps, and SHARES threads divide the parts of each element.
// It reads along the channels and writes along the taps, so a RUN above 1 suits a channels-first filter.

constexpr u32 TAP_ELEMENTS = OUT::SIZE_N * OUT::SIZE_C, TAPS = OUT::SIZE_D * OUT::SIZE_H * OUT::SIZE_W;
constexpr u32 RUNS = (TAPS + RUN - 1) / RUN;

extern "C" __global__ void __launch_bounds__(LANES * SHARES * RUN) halo_sum(const float* parts, PARAMETERS) {
    __shared__ float shares[SHARES][RUN][LANES + 1];
    const u32 first_element = blockIdx.x / RUNS * LANES, first_tap = blockIdx.x % RUNS * RUN;
    parts += min(first_tap + threadIdx.z, TAPS - 1) * TAP_ELEMENTS + min(first_element + threadIdx.x, TAP_ELEMENTS - 1);
    wait_for_previous_kernel();
    let_next_kernel_start();

    float total[1] = {};
#pragma unroll 16
    for (int first = 0; first < PARTS; first += SHARES) {
        const int part = first + threadIdx.y;
        const float term = parts[i64(min(part, PARTS - 1)) * TAPS * TAP_ELEMENTS];
        total[0] += part < PARTS ? term : 0.0f;
    }
    const u32 writer = threadIdx.z * LANES + threadIdx.x, lane = writer / RUN, step = writer % RUN;
    if (SHARES * RUN > 1) {
        shares[threadIdx.y][threadIdx.z][threadIdx.x] = total[0];
        __syncthreads();
        if (threadIdx.y) return;
        total[0] = shares[0][step][lane];
        UNROLLED for (int share = 1; share < SHARES; ++share) total[0] += shares[share][step][lane];
    }
    const bool is_inside = first_tap + step < TAPS && first_element + lane < TAP_ELEMENTS;
    const int tap = min(first_tap + step, TAPS - 1), element = min(first_element + lane, TAP_ELEMENTS - 1);
    const int k = element / OUT::SIZE_C, c = element % OUT::SIZE_C;
    const Point p = {k, tap / OUT::SIZE_W / OUT::SIZE_H, tap / OUT::SIZE_W % OUT::SIZE_H, tap % OUT::SIZE_W};
    apply_epilogue(ARGUMENTS, total, p, c);
    store_if(is_inside, target + offset_of<OUT>(p, c), rounded(total));
}
