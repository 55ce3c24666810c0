// A convolution or its data gradient, from tiles of the image X in shared memory. A block keeps to some channels and
// takes every PARTS-th tile. A warp sums 16 columns of the tile for MADE times 16 output channels.
//
// A slab is one group, or MERGED narrow ones under a block-diagonal filter. Its input channels come in CHUNKS.
//   F           the filter: its STRIDE_s, and its place in shared memory as [slab][ROWS made][tap][WIDTH summed].
//               It is staged once, unless it is STREAMED with the chunks. The EVERY_s order its pieces as in memory
//   ALONG_W     the target is written in vectors along W, and not along the channels
//   HALVES      1 where 8 output channels are enough
//   Y           a tile of results, if it is STAGED in the window's place to be written in whole rows, RUN at a time
//
// A lane holds neighbouring columns of a product. So what the target has contiguous goes along those, in an order that
// gives each lane four neighbours, and four lanes write a whole sector.

constexpr int SLAB_MADE = MERGED * GROUP_MADE, BLOCK_MADE = MADE_WARPS * MADE * 16;
constexpr int MADE_BLOCKS = (SLAB_MADE + BLOCK_MADE - 1) / BLOCK_MADE, SLAB_BLOCKS = OUT::SIZE_C / SLAB_MADE / SLABS;
constexpr bool TWO_WINDOWS = PREFETCH && X::ASYNC;

typedef Product Sums[ROWS * H::UP][W::UP][MADE];

// Which of 16 items a lane addresses, and the bytes to its half of the 16 summed channels. The upper lanes of each
// four swap their pairs, so that the 8 rows of a matrix still differ modulo 8 and share no bank.
DEVICE int item_of(int lane, bool is_column) {
    const int row = lane % 8;
    return !is_column ? lane % 16 : HALVES == 1 ? row : row / 2 * 4 + (lane / 16 ^ row / 4) * 2 + row % 2;
}
DEVICE int half_of(int lane, bool is_column) { return (is_column ? lane / 8 % 2 : lane / 16) * 16; }

// Item i of the lane's neighbours, in its row o.
DEVICE float sum_of(const Product& sums, int o, int i) {
    const bool swapped = HALVES == 2 && threadIdx.x % 4 >= 2;
    const float own = sums.at[i / 2][2 * o + i % 2], other = sums.at[1 - i / 2][2 * o + i % 2];
    return swapped ? other : own;
}

DEVICE u32 filter_place(int step) {
    return shared_address(shared) + F::START + (PREFETCH && F::STREAMED ? step % 2u * F::BYTES : 0);
}

DEVICE void stage_filter(int step, const Source* filter, int first_slab, int first_made, int first_summed) {
    constexpr int OCTETS = F::WIDTH / 8, SLAB_PIECES = F::ROWS * TAPS * OCTETS, PIECES = SLABS * SLAB_PIECES;
#pragma unroll 1
    for (u32 first = threadIdx.x; first < PIECES; first += F::TURNS * THREADS) {
        u32 to[F::TURNS];
        Packet<2> held[F::TURNS][8] = {};
        UNROLLED for (int turn = 0; turn < F::TURNS; ++turn) {
            const u32 number = first + turn * THREADS, slab = number / SLAB_PIECES, row = number / F::EVERY_ROW % F::ROWS;
            const u32 octet = number / F::EVERY_OCTET % OCTETS, made = first_made + row, summed = first_summed + 8 * octet;
            u32 tap = number / F::EVERY_TAP % TAPS;
            to[turn] = filter_place(step) + (slab * F::ROWS + row) * F::PITCH + (tap * OCTETS + octet) * 16;

            const int s = take(tap, W::TAPS), r = take(tap, H::TAPS), group = MERGED > 1 ? made / GROUP_MADE : 0;
            const int c = int(summed) - group * GROUP_SUMMED;
            const int offset = ((first_slab + int(slab)) * MERGED + group) * F::STRIDE_GROUP + c * F::STRIDE_SUMMED
                             + (int(made) - group * GROUP_MADE) * F::STRIDE_MADE
                             + int(tap) * F::STRIDE_D + r * F::STRIDE_H + s * F::STRIDE_W;
            const bool exists = number < PIECES && made < SLAB_MADE;
            if constexpr (F::ASYNC) {
                const bool wanted = exists && u32(c) < GROUP_SUMMED;
                if (number < PIECES) copy_async(to[turn], filter + offset, wanted);
            } else {
                UNROLLED for (int i = 0; i < 8; ++i)
                    load_if(exists & (u32(c + i) < GROUP_SUMMED), held[turn][i], filter + offset + i64(i) * F::STRIDE_SUMMED);
            }
        }
        if constexpr (!F::ASYNC) UNROLLED for (int turn = 0; turn < F::TURNS; ++turn)
            store_shared_if(first + turn * THREADS < PIECES, to[turn], across(held[turn], 0));
    }
}

// One column of taps on 16 channels. Each row of the window is loaded once, for all the taps that meet it.
DEVICE void add_taps(Sums& sums, int phase, u32 pixels, const u32 (&filters)[MADE], u32 first_tap) {
    Fragment weights[H::TAPS][MADE];
    UNROLLED for (int r = 0; r < H::TAPS; ++r)
        UNROLLED for (int m = 0; m < MADE; ++m)
            load_matrices(weights[r][m].words, filters[m] + first_tap + r * W::TAPS * F::WIDTH * 2);
    UNROLLED for (int row = 0; row < WINDOW_ROWS; ++row) {
        if (!is_used(row)) continue;
        Fragment inputs;
        load_matrices(inputs.words, pixels + row_place<X>(row));
        UNROLLED for (int r = 0; r < H::TAPS; ++r) {
            const int i = output_of(row, r);
            if (i >= 0) UNROLLED for (int m = 0; m < MADE; ++m)
                multiply<Source, HALVES>(sums[i][phase][m], ALONG_W ? weights[r][m] : inputs, ALONG_W ? inputs : weights[r][m]);
        }
    }
}

DEVICE void add_chunk(Sums& sums, int phase_d, u32 pixels, const u32 (&filters)[MADE], u32 filter) {
#pragma unroll 1
    for (int t = 0; t < D::TAPS; ++t) {
        const int d = input_of<D>(phase_d, t);
        if (d < 0) continue;
#pragma unroll UNROLLED_CHANNELS
        for (int c = 0; c < X::WIDTH; c += 16) {
#pragma unroll UNROLLED_TAPS
            for (int s = 0; s < W::TAPS; ++s)
                UNROLLED for (int phase = 0; phase < W::UP; ++phase) {
                    const int w = input_of<W>(phase, s), tap = t * H::TAPS * W::TAPS + s;
                    const u32 top = pixels + place<X>({0, d, 0, w}) + 2 * c;
                    if (W::UP == 1 || w >= 0) add_taps(sums, phase, top, filters, filter + 2 * (tap * F::WIDTH + c));
                }
        }
    }
}

// A lane's results are RUNS runs of positions along W, for each of its channels and rows.
constexpr int RUN = !ALONG_W ? 1 : ACROSS % 4 == 0 ? 4 : 2 - ACROSS % 2, RUNS = ALONG_W ? 4 / RUN : 2;
constexpr int LANE_CHANNELS = ALONG_W ? 2 : 2 * HALVES;
constexpr int VECTORS_W = RUN * W::UP / (ALONG_W ? VECTOR : 1), VECTORS_C = LANE_CHANNELS / (ALONG_W ? 1 : VECTOR);

DEVICE Point first_output(Point p) { return {p.n, p.d * D::UP, p.h * H::UP, p.w * W::UP}; }

// The first pass applies the epilogue and the second stores, so that no load of an operand waits behind a store.
// `staged` is the place in Y of the slab's channel 0, which may lie before the block's first.
DEVICE void store_tile(
    PARAMETERS, const Sums& sums, Point corner, int first_column, int phase_d, int slab, int first_made, u32 staged
) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    float results[RUNS][MADE][VECTORS_C][ROWS * H::UP][VECTORS_W][VECTOR];
    UNROLLED for (int pass = 0; pass < 2; ++pass) UNROLLED for (int run = 0; run < RUNS; ++run) {
        const int column = first_column + (ALONG_W ? 4 * t + run * RUN : g + 8 * run);
        Point top = first_output(column_top(min(column, COLUMNS - RUN)));
        top.d += phase_d;
        const Point p = corner + top;
        UNROLLED for (int m = 0; m < MADE; ++m) UNROLLED for (int k = 0; k < VECTORS_C; ++k) {
            const int made = first_made + 16 * m + (ALONG_W ? g + 8 * k : LANE_CHANNELS * t + k * VECTOR);
            const int c = slab * SLAB_MADE + (SLAB_MADE % BLOCK_MADE ? min(made, SLAB_MADE - (ALONG_W ? 1 : VECTOR)) : made);
            const bool exists = (column < COLUMNS) & (p.n < OUT::SIZE_N) & (p.d < OUT::SIZE_D)
                              & (SLAB_MADE % BLOCK_MADE == 0 || made < SLAB_MADE);
            Target* const to = target + offset_of<OUT>(p, c);
            UNROLLED for (int i = 0; i < ROWS * H::UP; ++i) UNROLLED for (int j = 0; j < VECTORS_W; ++j) {
                const Point by = {0, 0, FLAT ? 0 : i, (FLAT ? 16 * W::UP * i : 0) + j * (ALONG_W ? VECTOR : 1)};
                const bool has_row = H::TILES * H::TILE * H::UP == OUT::SIZE_H || p.h < OUT::SIZE_H - by.h;
                const bool has_column = W::TILES * W::TILE * W::UP == OUT::SIZE_W || p.w < OUT::SIZE_W - by.w;
                float(&values)[VECTOR] = results[run][m][k][i][j];
                if (pass == 1) {
                    const Results packet = rounded(values);
                    if (Y::STAGED) store_shared_if(exists, staged + offset_of<Y>(top + by, made) * sizeof(Target), packet);
                    else store_if(exists & has_row & has_column, to + offset_of<OUT>(by, 0), packet);
                    continue;
                }
                UNROLLED for (int v = 0; v < VECTOR; ++v) {
                    const int along = j * VECTOR + v;
                    values[v] = ALONG_W ? sum_of(sums[i][along % W::UP][m], k, run * RUN + along / W::UP)
                                        : sum_of(sums[i][j][m], run, k * VECTOR + v);
                }
                // Results beyond an edge take their operands from inside, and are dropped.
                const int h = has_row ? p.h + by.h : 0, w = has_column ? p.w + by.w : 0;
                apply_epilogue(ARGUMENTS, values, {min(p.n, OUT::SIZE_N - 1), min(p.d, OUT::SIZE_D - 1), h, w}, c);
            }
        }
    }
}

template <int BYTES> DEVICE Packet<BYTES> load_packet(const void* from) {
    if constexpr (BYTES == 2) return {*(const u16*)from};
    else return ((const Several<Packet<BYTES>, 1>*)from)->at[0];
}

// `present` of the tile's channels exist.
DEVICE void write_staged(Target* target, u32 place, Point corner, int first_channel, int present) {
    const Target* const staged = (const Target*)(shared + (place - shared_address(shared)));
    constexpr int PIECES = Y::SIZE_N * Y::SIZE_C * Y::SIZE_D * Y::SIZE_H * Y::SIZE_W / Y::RUN;
#pragma unroll 4
    for (int first = 0; first < PIECES; first += THREADS) {
        const int number = first + threadIdx.x;
        u32 rest = min(number, PIECES - 1);
        const int inner = take(rest, (ALONG_W ? Y::SIZE_W : Y::SIZE_C) / Y::RUN) * Y::RUN;
        const int w = ALONG_W ? inner : take(rest, Y::SIZE_W), h = take(rest, Y::SIZE_H), d = take(rest, Y::SIZE_D);
        const int c = ALONG_W ? take(rest, Y::SIZE_C) : inner;
        const Point own = {int(rest), d, h, w}, p = corner + own;
        const auto run = load_packet<Y::RUN * sizeof(Target)>(staged + offset_of<Y>(own, c));
        store_if((number < PIECES) & (c < present) & is_inside<OUT>(p), target + offset_of<OUT>(p, first_channel + c), run);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) halo_conv(
    const Source* source, const Source* filter, PARAMETERS
) {
    u32 block = blockIdx.x, warp = threadIdx.x / 32;
    const int block_made = take(block, MADE_BLOCKS) * BLOCK_MADE, first_slab = take(block, SLAB_BLOCKS) * SLABS;
    const int warp_made = take(warp, MADE_WARPS) * MADE * 16, slab = take(warp, SLABS), phase_d = take(warp, D::UP);
    const int lane = threadIdx.x % 32, first_column = 16 * warp;

    const Point top = scaled(column_top(first_column + item_of(lane, ALONG_W)));
    const u32 pixels = place<X>(top) + slab * X::WIDTH * 2 + half_of(lane, ALONG_W);
    u32 filters[MADE];
    UNROLLED for (int m = 0; m < MADE; ++m) {
        const int row = warp_made + 16 * m + item_of(lane, !ALONG_W);
        filters[m] = (slab * F::ROWS + (F::ROWS < BLOCK_MADE ? min(row, F::ROWS - 1) : row)) * F::PITCH + half_of(lane, !ALONG_W);
    }

    Loader<X> image;
    const auto start = [&](int step, int tile, int chunk) {
        image.start(step, source, window_corner(tile_corner(tile)), first_slab, chunk * X::WIDTH);
        if (F::STREAMED) stage_filter(step, filter, first_slab, block_made, chunk * X::WIDTH);
    };
    wait_for_previous_kernel();
    start(0, block, 0);
    if (!F::STREAMED) stage_filter(0, filter, first_slab, block_made, 0);

    int step = 0;
#pragma unroll 1
    for (int tile = block; tile < TILES; tile += PARTS) {
        const bool is_last_tile = PARTS == TILES || tile + PARTS >= TILES;
        Sums sums = {};
#pragma unroll 1
        for (int chunk = 0; chunk < CHUNKS; ++chunk, ++step) {
            const bool is_last = chunk == CHUNKS - 1;
            image.finish(step);
            wait_for_copies();
            __syncthreads();
            if (PREFETCH && !(is_last && is_last_tile)) start(step + 1, is_last ? tile + PARTS : tile, is_last ? 0 : chunk + 1);
            const u32 chunk_filter = filter_place(step) + (F::STREAMED ? 0 : chunk * X::WIDTH * 2);
            add_chunk(sums, phase_d, image.window(step) + pixels, filters, chunk_filter);
            if ((Y::STAGED && is_last) || !(TWO_WINDOWS || (is_last && is_last_tile))) __syncthreads();
            if (!PREFETCH && !is_last) start(step + 1, tile, chunk + 1);
        }
        // Copies that need no registers can run while the results are written.
        constexpr bool STARTS_EARLY = X::ASYNC && !Y::STAGED;
        if (!PREFETCH && STARTS_EARLY && !is_last_tile) start(step, tile + PARTS, 0);
        const Point corner = first_output(tile_corner(tile));
        const u32 staged = image.window(step - 1);
        const u32 slab_staged = staged + (slab * SLAB_MADE - block_made) * Y::STRIDE_C * sizeof(Target);
        if (is_last_tile) let_next_kernel_start();
        store_tile(ARGUMENTS, sums, corner, first_column, phase_d, first_slab + slab, block_made + warp_made, slab_staged);
        if (Y::STAGED) {
            __syncthreads();
            write_staged(target, staged, corner, first_slab * SLAB_MADE + block_made, SLABS * SLAB_MADE - block_made);
            if (!TWO_WINDOWS && !is_last_tile) __syncthreads();
        }
        if (!PREFETCH && !STARTS_EARLY && !is_last_tile) start(step, tile + PARTS, 0);
        if (PARTS == TILES) break;
    }
}
