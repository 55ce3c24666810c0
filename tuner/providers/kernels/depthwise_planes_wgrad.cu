// The weight gradient of a channels-first depthwise convolution, as PARTS partial sums: target[part][channel][tap].
//
// A block takes one group of channels and one part of their boxes. A thread keeps all taps of its channel in registers.
// At the end they are added up in a fixed order, so that the result repeats bit for bit: JOINED taps at a time,
// each by SHARERS neighbours in a warp.

constexpr u32 BOXES = (BATCH + BOX_N - 1) / BOX_N * IMAGE_BOXES;

// A row of a tile of dy, described as a window.
struct OutputRow {
    static constexpr int WINDOW = W::TILE, GAP = W::GAP, FIRST = 0, INPUTS = W::OUTPUTS, LAST_START = W::LAST_OUTPUT;
};

// `partial` points at the first tap of the block's first channel.
DEVICE void join_lanes(Target* partial, const float (&sums)[TAPS], int channels) {
    constexpr int PITCH = THREADS + SHARERS, SEATS = BOX_C * JOINED * SHARERS;
    float* exchange = (float*)shared;
    UNROLLED for (int first = 0; first < TAPS; first += JOINED) {
        __syncthreads();
        UNROLLED for (int k = 0; k < JOINED; ++k)
            if (first + k < TAPS) exchange[k * PITCH + threadIdx.x] = sums[first + k];
        __syncthreads();
#pragma unroll 1
        for (int turn = 0; turn < (SEATS + THREADS - 1) / THREADS; ++turn) {
            const u32 seat = turn * THREADS + threadIdx.x;
            const int sharer = seat % SHARERS, k = seat / SHARERS % JOINED, c = seat / (SHARERS * JOINED);
            const bool exists = c < channels && first + k < TAPS;
            float total = 0.0f;
#pragma unroll 8
            for (int lane = 0; lane < LANES; lane += SHARERS)
                if (exists && lane + sharer < LANES) total += exchange[k * PITCH + c * LANES + lane + sharer];
            UNROLLED for (int apart = SHARERS / 2; apart > 0; apart /= 2) total += __shfl_xor_sync(~0u, total, apart);
            if (exists && sharer == 0) partial[c * TAPS + first + k] = from_float<Target>(total);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) depthwise_planes_wgrad(
    const Source* x, const Source* dy, Target* target
) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    const u32 group = blockIdx.x % GROUPS, part = blockIdx.x / GROUPS;
    const u32 begin = u64(BOXES) * part / PARTS, end = u64(BOXES) * (part + 1) / PARTS;

    float sums[TAPS] = {};
#pragma unroll 1
    for (u32 box = begin; box < end; ++box) {
        const Point corner = box_corner(box, group);
        const Staged<SourceBox, Source> inputs(shared, window_corner(corner));
        const Staged<OutputBox, Source> outputs(shared + SourceBox::VECTORS, corner);
        if (box > begin) __syncthreads();
        inputs.load(x);
        outputs.load(dy);
        finish_copies();

        if (has_channel(group)) for_each_tile(corner, own_channel(group), [&](Point p) {
            float gradients[D::TILE][H::TILE][W::TILE];
            UNROLLED for (int m = 0; m < D::TILE; ++m)
                UNROLLED for (int j = 0; j < H::TILE; ++j) {
                    const Source* from = outputs.at(p) + outputs.step(m * D::GAP, j * H::GAP, 0);
                    load_row<OutputRow, VECTOR>(gradients[m][j], from, p.w, is_output<D>(p.d, m) & is_output<H>(p.h, j));
                }
            for_each_meeting(inputs, p, [&](const float (&row)[W::WINDOW], int tap, int m, int j) {
                UNROLLED for (int k = 0; k < W::TILE; ++k)
                    UNROLLED for (int s = 0; s < W::TAPS; ++s) {
                        const int column = input_of<W>(k, s);
                        if (column >= 0) sums[tap + s] = fmaf(row[column], gradients[m][j][k], sums[tap + s]);
                    }
            });
        });
    }
    const int first_channel = group * BOX_C;
    join_lanes(target + (i64(part) * CHANNELS + first_channel) * TAPS, sums, min(BOX_C, CHANNELS - first_channel));
}
