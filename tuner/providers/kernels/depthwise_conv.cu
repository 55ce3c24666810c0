// A depthwise convolution, or its data gradient. A thread keeps the sums of a tile of outputs in registers.
// It walks down the rows of each plane of the tile's window, loads each once, and adds it to every output that it meets.
//
//   FILTER_C, _D, _H, _W  the filter's strides
//   STAGED                the block first transposes its filters into shared memory; else channels are contiguous
//   UNROLL_ROWS           the walk down a plane is straight code, so that all its loads can be in flight together
//   PREFETCH              the next row is loaded while this one is used
//   RESIDENT              the blocks that must fit in a multiprocessor's registers, or 0 to leave it to the compiler

constexpr int PLANE_TAPS = H::TAPS * W::TAPS, TAPS = D::TAPS * PLANE_TAPS;
// The extra vector spreads the taps of one channel over the banks.
constexpr int PITCH = BLOCK_CHANNELS + VECTOR;

typedef float Sums[H::TILE][W::TILE][VECTOR];

// A thread keeps to one tap, so that its addresses differ by constants while a warp's lie together.
DEVICE void stage_filters(const Source* filter, int first_channel) {
    constexpr int ABREAST = THREADS > TAPS ? THREADS / TAPS : 1, TURNS = (BLOCK_CHANNELS + ABREAST - 1) / ABREAST;
    const int present = CHANNELS % BLOCK_CHANNELS ? min(BLOCK_CHANNELS, CHANNELS - first_channel) : BLOCK_CHANNELS;
#pragma unroll 1
    for (u32 seat = threadIdx.y * LANES + threadIdx.x; seat < ABREAST * TAPS; seat += THREADS) {
        const int c = seat / TAPS, tap = seat % TAPS;
        const Source* from = filter + i64(first_channel + c) * FILTER_C + tap / PLANE_TAPS * FILTER_D +
                             tap % PLANE_TAPS / W::TAPS * FILTER_H + tap % W::TAPS * FILTER_W;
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
DEVICE void load_tap(float (&weights)[VECTOR], const Source* filter, int q, int r, int s) {
    if constexpr (STAGED) {
        Elements<float32, VECTOR, 4> tap;
        const float* from = (const float*)shared + threadIdx.x * VECTOR + q * PLANE_TAPS * PITCH + r * W::TAPS * PITCH + s * PITCH;
        UNROLLED for (int v = 0; v < VECTOR; v += 4) tap.load(v, from + v);
        UNROLLED for (int v = 0; v < VECTOR; ++v) weights[v] = tap.value(v);
    } else {
        Pixel tap;
        tap.load(0, filter + q * FILTER_D + r * FILTER_H + s * FILTER_W);
        UNROLLED for (int v = 0; v < VECTOR; ++v) weights[v] = tap.value(v);
    }
}

// Row i of a plane, which meets these sums at plane q of the filter.
DEVICE void add_row(Sums& sums, const float (&row)[W::WINDOW][VECTOR], int i, int q, const Source* filter) {
    UNROLLED for (int j = 0; j < H::TILE; ++j) {
        const int r = tap_of<H>(j, i);
        if (r < 0) continue;
        UNROLLED for (int s = 0; s < W::TAPS; ++s) {
            float weights[VECTOR];
            load_tap(weights, filter, q, r, s);
            UNROLLED for (int v = 0; v < VECTOR; ++v)
                UNROLLED for (int k = 0; k < W::TILE; ++k) {
                    const int column = input_of<W>(k, s);
                    if (column >= 0) sums[j][k][v] = fmaf(row[column][v], weights[v], sums[j][k][v]);
                }
        }
    }
}

// `window` points at the corner (top, left) of that plane of the window, which may lie in the padding.
DEVICE void add_plane(Sums (&sums)[D::TILE], const Source* window, int plane, int top, int left, const Source* filter) {
    constexpr i64 ROW_STRIDE = i64(H::GAP) * SOURCE_H;
    float row[W::WINDOW][VECTOR];
    if constexpr (UNROLL_ROWS) {
        Pixel pixels[H::WINDOW][W::WINDOW] = {};
        UNROLLED for (int i = 0; i < H::WINDOW; ++i)
            load_row(pixels[i], window + i * ROW_STRIDE, left, is_inside<H>(top, i));
        UNROLLED for (int m = 0; m < D::TILE; ++m) {
            const int q = tap_of<D>(m, plane);
            if (q < 0) continue;
            UNROLLED for (int i = 0; i < H::WINDOW; ++i) {
                convert(row, pixels[i]);
                if (!never_inside<H>(i)) add_row(sums[m], row, i, q, filter);
            }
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
            UNROLLED for (int m = 0; m < D::TILE; ++m)
                if (tap_of<D>(m, plane) >= 0) add_row(sums[m], row, i, tap_of<D>(m, plane), filter);
        }
    }
}

DEVICE void store_tile(PARAMETERS, const Sums& sums, Place corner, int h, int w) {
    Place within[VECTOR];
    UNROLLED for (int v = 0; v < VECTOR; ++v) within[v] = place(0, v, 0, 0, 0);
    UNROLLED for (int j = 0; j < H::TILE; ++j) {
        if (!is_output<H>(h, j)) break;
        Operands<VECTOR> operands[W::TILE];
        UNROLLED for (int k = 0; k < W::TILE; ++k) {
            const Place step = place(0, 0, 0, j * H::GAP, is_output<W>(w, k) ? k * W::GAP : 0);
            operands[k] = load_operands(ARGUMENTS, corner + step, within);
        }
        UNROLLED for (int k = 0; k < W::TILE; ++k) {
            Target* to = address(target, TARGET, corner, Place{}, place(0, 0, 0, j * H::GAP, k * W::GAP));
            if (is_output<W>(w, k)) finish(to, sums[j][k], operands[k]);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) depthwise(
    const Source* source, const Source* filter, FOR_OPERANDS(PARAMETER) Target* target
) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    const int first_channel = blockIdx.x % GROUPS * BLOCK_CHANNELS, c = first_channel + threadIdx.x * VECTOR;
    if constexpr (STAGED) stage_filters(filter, first_channel);

    const Index tile = Index(blockIdx.x / GROUPS) * SLOTS + threadIdx.y;
    const auto [n, d, h, w] = locate(tile);
    if (tile >= TILES || c >= CHANNELS || d >= D::OUTPUTS || h >= H::OUTPUTS || w >= W::OUTPUTS) return;

    const int front = window_start<D>(d), top = window_start<H>(h), left = window_start<W>(w);
    source += i64(n) * SOURCE_N + i64(front) * SOURCE_D + i64(top) * SOURCE_H + i64(left) * SOURCE_W + c;
    Sums sums[D::TILE] = {};
#pragma unroll 1
    for (int plane = 0; plane < D::WINDOW; ++plane)
        if (is_inside<D>(front, plane)) add_plane(sums, source + i64(plane) * D::GAP * SOURCE_D, plane, top, left, filter + c);
    UNROLLED for (int m = 0; m < D::TILE; ++m)
        if (is_output<D>(d, m)) store_tile(ARGUMENTS, sums[m], place(n, c, d + m * D::GAP, h, w), h, w);
}
