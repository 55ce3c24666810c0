// The weight gradient of a depthwise convolution, as PARTS partial sums: target[part][channel][row][column].
//
// A block takes one part of the tiles of dy, one group of channels, and H::TAPS of the filter's FILTER_ROWS
// rows. Its threads keep those taps in registers, and at the end add them up in a fixed order, JOINED at a
// time, so that the result repeats bit for bit. DY_N, DY_H and DY_W are dy's strides.

constexpr int BANDS = (FILTER_ROWS + H::TAPS - 1) / H::TAPS, BAND_TAPS = H::TAPS * W::TAPS;
constexpr Index TILES = Index(BATCH) * H::TILES * W::TILES;

typedef float Sums[VECTOR * BAND_TAPS];

DEVICE void add_tile(Sums& sums, const Source* x, const Source* dy, Index tile, int first_row) {
    const Index n = tile / (Index(H::TILES) * W::TILES);
    const int h = first_output<H>(tile / W::TILES % H::TILES), w = first_output<W>(tile % W::TILES);
    const int top = window_start<H>(h) + first_row * H::STEP * H::GAP, left = window_start<W>(w);
    if (top >= H::INPUTS || top + (H::WINDOW - 1) * H::GAP < 0) return;
    x += i64(n) * SOURCE_N + i64(top) * SOURCE_H + i64(left) * SOURCE_W;
    dy += i64(n) * DY_N + i64(h) * DY_H + i64(w) * DY_W;

    float gradients[H::TILE][W::TILE][VECTOR];
    UNROLLED for (int j = 0; j < H::TILE; ++j) {
        Pixel pixels[W::TILE];
        UNROLLED for (int k = 0; k < W::TILE; ++k) {
            const Source* from = dy + i64(j) * H::GAP * DY_H + i64(k) * W::GAP * DY_W;
            pixels[k].load(0, from, is_output<H>(h, j) & is_output<W>(w, k));
        }
        convert(gradients[j], pixels);
    }
    UNROLLED for (int i = 0; i < H::WINDOW; ++i) {
        Pixel pixels[W::WINDOW] = {};
        float row[W::WINDOW][VECTOR];
        const bool exists = H::WINDOW == 1 || u32(top + i * H::GAP) < u32(H::INPUTS);
        load_row(pixels, x + i64(i) * H::GAP * SOURCE_H, left, exists);
        convert(row, pixels);
        UNROLLED for (int j = 0; j < H::TILE; ++j) {
            const int r = tap_of<H>(j, i);
            if (r < 0) continue;
            UNROLLED for (int k = 0; k < W::TILE; ++k)
                UNROLLED for (int v = 0; v < VECTOR; ++v)
                    UNROLLED for (int s = 0; s < W::TAPS; ++s) {
                        const int column = input_of<W>(k, s);
                        float& sum = sums[v * BAND_TAPS + r * W::TAPS + s];
                        if (column >= 0) sum = fmaf(row[column][v], gradients[j][k][v], sum);
                    }
        }
    }
}

// `partial` points at the part's first element. JOINED is odd, which spreads the threads over the banks.
DEVICE void join_slots(float* partial, const Sums& sums, int first_channel, int first_row) {
    constexpr int COUNT = VECTOR * BAND_TAPS, TAPS = FILTER_ROWS * W::TAPS;
    float* exchange = (float*)shared;
    const u32 thread = threadIdx.y * LANES + threadIdx.x;
    UNROLLED for (int first = 0; first < COUNT; first += JOINED) {
        if (first > 0) __syncthreads();
        UNROLLED for (int k = 0; k < JOINED; ++k)
            if (first + k < COUNT) exchange[thread * JOINED + k] = sums[first + k];
        __syncthreads();
#pragma unroll 1
        for (u32 item = thread; item < LANES * JOINED; item += THREADS) {
            const u32 number = first + item % JOINED;
            const int c = first_channel + item / JOINED * VECTOR + number / BAND_TAPS;
            const int tap = first_row * W::TAPS + number % BAND_TAPS;
            if (number >= COUNT || c >= CHANNELS || tap >= TAPS) continue;
            float total = 0.0f;
#pragma unroll 16
            for (int slot = 0; slot < SLOTS; ++slot) total += exchange[slot * LANES * JOINED + item];
            partial[i64(c) * TAPS + tap] = total;
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) depthwise_wgrad(
    const Source* x, const Source* dy, float* target
) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    const int first_channel = blockIdx.x % GROUPS * BLOCK_CHANNELS, c = first_channel + threadIdx.x * VECTOR;
    const int first_row = blockIdx.x / GROUPS % BANDS * H::TAPS, part = blockIdx.x / GROUPS / BANDS;

    Sums sums = {};
    if (c < CHANNELS) {
        const Index begin = u64(TILES) * part / PARTS, end = u64(TILES) * (part + 1) / PARTS;
#pragma unroll 1
        for (Index tile = begin + threadIdx.y; tile < end; tile += SLOTS) add_tile(sums, x + c, dy + c, tile, first_row);
    }
    join_slots(target + i64(part) * CHANNELS * FILTER_ROWS * W::TAPS, sums, first_channel, first_row);
}
