// A depthwise convolution, or its data gradient. A thread keeps the sums of a tile of outputs in registers.
// It walks down the rows of the tile's window, converts each once, and adds it to every output that it meets.
//
//   FILTER_C, _H, _W   the filter's strides
//   STAGED             the block first transposes its filters into shared memory; else channels are contiguous
//   UNROLL_ROWS        the walk is straight code, so that all its loads can be in flight together
//   PREFETCH           the next row is loaded while this one is used
//   place(n, c, h, w)  the offsets of an output in the target and in the epilogue's operands

constexpr int TAPS = H::TAPS * W::TAPS;
// The extra vector spreads the taps of one channel over the banks.
constexpr int PITCH = BLOCK_CHANNELS + VECTOR;
constexpr Index TILES = Index(BATCH) * H::TILES * W::TILES;

typedef float Sums[H::TILE][W::TILE][VECTOR];

// A thread keeps to one tap, so that its addresses differ by constants while a warp's lie together.
DEVICE void stage_filters(const Source* filter, int first_channel) {
    constexpr int ABREAST = THREADS > TAPS ? THREADS / TAPS : 1, TURNS = (BLOCK_CHANNELS + ABREAST - 1) / ABREAST;
    const int present = CHANNELS % BLOCK_CHANNELS ? min(BLOCK_CHANNELS, CHANNELS - first_channel) : BLOCK_CHANNELS;
#pragma unroll 1
    for (u32 seat = threadIdx.y * LANES + threadIdx.x; seat < ABREAST * TAPS; seat += THREADS) {
        const int c = seat / TAPS, tap = seat % TAPS;
        const Source* from = filter + i64(first_channel + c) * FILTER_C + tap / W::TAPS * FILTER_H + tap % W::TAPS * FILTER_W;
        Elements<Source, TURNS, 1> weights;
        UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
            const bool exists = (turn + 1) * ABREAST <= present || c + turn * ABREAST < present;
            weights.load(turn, from + i64(turn) * ABREAST * FILTER_C, exists);
        }
        UNROLLED for (int turn = 0; turn < TURNS; ++turn)
            if ((turn + 1) * ABREAST <= BLOCK_CHANNELS || c + turn * ABREAST < BLOCK_CHANNELS)
                ((float*)shared)[tap * PITCH + c + turn * ABREAST] = weights.value(turn);
    }
    __syncthreads();
}

// `filter` points at the thread's first channel.
DEVICE void load_tap(float (&weights)[VECTOR], const Source* filter, int r, int s) {
    if constexpr (STAGED) {
        Elements<float32, VECTOR, 4> tap;
        const float* from = (const float*)shared + threadIdx.x * VECTOR + r * W::TAPS * PITCH + s * PITCH;
        UNROLLED for (int v = 0; v < VECTOR; v += 4) tap.load(v, from + v);
        UNROLLED for (int v = 0; v < VECTOR; ++v) weights[v] = tap.value(v);
    } else {
        Pixel tap;
        tap.load(0, filter + r * FILTER_H + s * FILTER_W);
        UNROLLED for (int v = 0; v < VECTOR; ++v) weights[v] = tap.value(v);
    }
}

DEVICE void add_row(Sums& sums, const float (&row)[W::WINDOW][VECTOR], int i, const Source* filter) {
    UNROLLED for (int j = 0; j < H::TILE; ++j) {
        const int r = tap_of<H>(j, i);
        if (r < 0) continue;
        UNROLLED for (int s = 0; s < W::TAPS; ++s) {
            float weights[VECTOR];
            load_tap(weights, filter, r, s);
            UNROLLED for (int v = 0; v < VECTOR; ++v)
                UNROLLED for (int k = 0; k < W::TILE; ++k) {
                    const int column = input_of<W>(k, s);
                    if (column >= 0) sums[j][k][v] = fmaf(row[column][v], weights[v], sums[j][k][v]);
                }
        }
    }
}

// `window` points at the corner (top, left), which may lie in the padding.
DEVICE void add_window(Sums& sums, const Source* window, int top, int left, const Source* filter) {
    constexpr i64 ROW_STRIDE = i64(H::GAP) * SOURCE_H;
    float row[W::WINDOW][VECTOR];
    if constexpr (UNROLL_ROWS) {
        Pixel pixels[H::WINDOW][W::WINDOW] = {};
        UNROLLED for (int i = 0; i < H::WINDOW; ++i)
            load_row(pixels[i], window + i * ROW_STRIDE, left, is_inside<H>(top, i));
        UNROLLED for (int i = 0; i < H::WINDOW; ++i) {
            convert(row, pixels[i]);
            if (!never_inside<H>(i)) add_row(sums, row, i, filter);
        }
    } else {
        const int begin = (max(-top, 0) + H::GAP - 1) / H::GAP;
        const int end = min(int(H::WINDOW), (H::INPUTS - top + H::GAP - 1) / H::GAP);
        Pixel pixels[W::WINDOW] = {};
        window += begin * ROW_STRIDE;
        if (PREFETCH && begin < end) load_row(pixels, window, left);
#pragma unroll 1
        for (int i = begin; i < end; ++i) {
            if (!PREFETCH) load_row(pixels, window, left);
            window += ROW_STRIDE;
            convert(row, pixels);
            if (PREFETCH && i + 1 < end) load_row(pixels, window, left);
            add_row(sums, row, i, filter);
        }
    }
}

DEVICE void store_tile(PARAMETERS, const Sums& sums, Place corner, int h, int w) {
    Place within[VECTOR];
    UNROLLED for (int v = 0; v < VECTOR; ++v) within[v] = place(0, v, 0, 0);
    UNROLLED for (int j = 0; j < H::TILE; ++j) {
        if (!is_output<H>(h, j)) break;
        Operands<VECTOR> operands[W::TILE];
        UNROLLED for (int k = 0; k < W::TILE; ++k) {
            const Place step = place(0, 0, j * H::GAP, is_output<W>(w, k) ? k * W::GAP : 0);
            operands[k] = load_operands(ARGUMENTS, corner + step, within);
        }
        UNROLLED for (int k = 0; k < W::TILE; ++k) {
            Target* to = address(target, TARGET, corner, Place{}, place(0, 0, j * H::GAP, k * W::GAP));
            if (is_output<W>(w, k)) finish(to, sums[j][k], operands[k]);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) depthwise(
    const Source* source, const Source* filter, FOR_OPERANDS(PARAMETER) Target* target
) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    const int first_channel = blockIdx.x % GROUPS * BLOCK_CHANNELS, c = first_channel + threadIdx.x * VECTOR;
    if constexpr (STAGED) stage_filters(filter, first_channel);

    const Index tile = Index(blockIdx.x / GROUPS) * SLOTS + threadIdx.y, n = tile / (Index(H::TILES) * W::TILES);
    const int h = first_output<H>(tile / W::TILES % H::TILES), w = first_output<W>(tile % W::TILES);
    if (tile >= TILES || c >= CHANNELS || h >= H::OUTPUTS || w >= W::OUTPUTS) return;

    const int top = window_start<H>(h), left = window_start<W>(w);
    Sums sums = {};
    add_window(sums, source + (i64(n) * SOURCE_N + i64(top) * SOURCE_H + i64(left) * SOURCE_W + c), top, left, filter + c);
    store_tile(ARGUMENTS, sums, place(n, c, h, w), h, w);
}
