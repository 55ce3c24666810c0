// The weight gradient of a depthwise convolution, as PARTS partial sums: target[part][channel][plane][row][column].
//
// A block takes one part of the tiles of dy, one group of channels, and a band of the filter: H::TAPS of its
// FILTER_ROWS rows, in one or all of its FILTER_PLANES planes. Its threads keep those taps in registers, and at the end
// add them up in a fixed order, JOINED at a time, so that the result repeats bit for bit. DY_N to DY_W are dy's strides.

constexpr int ROW_BANDS = (FILTER_ROWS + H::TAPS - 1) / H::TAPS, BANDS = FILTER_PLANES / D::TAPS * ROW_BANDS;
constexpr int BAND_TAPS = D::TAPS * H::TAPS * W::TAPS, TAPS = FILTER_PLANES * FILTER_ROWS * W::TAPS;
static_assert(D::TAPS == 1 || BANDS == 1, "the taps of a band follow each other in the filter");

typedef float Sums[VECTOR * BAND_TAPS];

DEVICE void add_row(
    Sums& sums, const float (&row)[W::WINDOW][VECTOR], const float (&gradients)[W::TILE][VECTOR], int q, int r
) {
    UNROLLED for (int k = 0; k < W::TILE; ++k)
        UNROLLED for (int v = 0; v < VECTOR; ++v)
            UNROLLED for (int s = 0; s < W::TAPS; ++s) {
                const int column = input_of<W>(k, s);
                float& sum = sums[v * BAND_TAPS + (q * H::TAPS + r) * W::TAPS + s];
                if (column >= 0) sum = fmaf(row[column][v], gradients[k][v], sum);
            }
}

DEVICE void add_tile(Sums& sums, const Source* x, const Source* dy, Index tile, int first_plane, int first_row) {
    const auto [n, d, h, w] = locate(tile);
    const int front = window_start<D>(d) + first_plane * D::STEP * D::GAP;
    const int top = window_start<H>(h) + first_row * H::STEP * H::GAP, left = window_start<W>(w);
    if (front >= D::INPUTS || front + (D::WINDOW - 1) * D::GAP < 0) return;
    if (top >= H::INPUTS || top + (H::WINDOW - 1) * H::GAP < 0) return;
    x += i64(n) * SOURCE_N + i64(front) * SOURCE_D + i64(top) * SOURCE_H + i64(left) * SOURCE_W;
    dy += i64(n) * DY_N + i64(d) * DY_D + i64(h) * DY_H + i64(w) * DY_W;

    float gradients[D::TILE][H::TILE][W::TILE][VECTOR];
    UNROLLED for (int m = 0; m < D::TILE; ++m)
        UNROLLED for (int j = 0; j < H::TILE; ++j) {
            Pixel pixels[W::TILE];
            UNROLLED for (int k = 0; k < W::TILE; ++k) {
                const Source* from = dy + i64(m) * D::GAP * DY_D + i64(j) * H::GAP * DY_H + i64(k) * W::GAP * DY_W;
                pixels[k].load(0, from, is_output<D>(d, m) & is_output<H>(h, j) & is_output<W>(w, k));
            }
            convert(gradients[m][j], pixels);
        }
    UNROLLED for (int plane = 0; plane < D::WINDOW; ++plane)
        UNROLLED for (int i = 0; i < H::WINDOW; ++i) {
            Pixel pixels[W::WINDOW] = {};
            float row[W::WINDOW][VECTOR];
            const bool exists = (D::WINDOW == 1 || u32(front + plane * D::GAP) < u32(D::INPUTS)) &
                                (H::WINDOW == 1 || u32(top + i * H::GAP) < u32(H::INPUTS));
            load_row(pixels, x + i64(plane) * D::GAP * SOURCE_D + i64(i) * H::GAP * SOURCE_H, left, exists);
            convert(row, pixels);
            UNROLLED for (int m = 0; m < D::TILE; ++m)
                UNROLLED for (int j = 0; j < H::TILE; ++j) {
                    const int q = tap_of<D>(m, plane), r = tap_of<H>(j, i);
                    if (q >= 0 && r >= 0) add_row(sums, row, gradients[m][j], q, r);
                }
        }
}

// `partial` points at the part's first element. JOINED is odd, which spreads the threads over the banks.
DEVICE void join_slots(float* partial, const Sums& sums, int first_channel, int first_plane, int first_row) {
    constexpr int COUNT = VECTOR * BAND_TAPS, PLANE_TAPS = FILTER_ROWS * W::TAPS;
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
            if (number >= COUNT || c >= CHANNELS || tap >= D::TAPS * PLANE_TAPS) continue;
            float total = 0.0f;
#pragma unroll 16
            for (int slot = 0; slot < SLOTS; ++slot) total += exchange[slot * LANES * JOINED + item];
            partial[i64(c) * TAPS + first_plane * PLANE_TAPS + tap] = total;
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) depthwise_wgrad(
    const Source* x, const Source* dy, float* target
) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    const int first_channel = blockIdx.x % GROUPS * BLOCK_CHANNELS, c = first_channel + threadIdx.x * VECTOR;
    const int band = blockIdx.x / GROUPS % BANDS, part = blockIdx.x / GROUPS / BANDS;
    const int first_plane = band / ROW_BANDS, first_row = band % ROW_BANDS * H::TAPS;

    Sums sums = {};
    if (c < CHANNELS) {
        const Index begin = u64(TILES) * part / PARTS, end = u64(TILES) * (part + 1) / PARTS;
#pragma unroll 1
        for (Index tile = begin + threadIdx.y; tile < end; tile += SLOTS)
            add_tile(sums, x + c, dy + c, tile, first_plane, first_row);
    }
    join_slots(target + i64(part) * CHANNELS * TAPS, sums, first_channel, first_plane, first_row);
}
