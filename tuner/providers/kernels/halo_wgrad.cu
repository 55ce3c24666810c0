// Parts of a weight gradient, from tiles of the images X and DY in shared memory. A block keeps to some channels and
// taps, sums every PARTS-th tile in registers, and writes its part as float32 [tap][k][c of the group].
//
// A warp holds HELD_K by HELD_C products of 16 by 16 channels, for each tap of a band: one tap along D, all along H
// and HELD_TAPS along W. PIXEL_WARPS warps share the columns of a tile, and at the end add up their sums, JOINED
// products at a time. A slab is one group, or MERGED narrow ones whose products with each other are dropped.

constexpr int JOBS = C_WARPS * K_WARPS * SLABS * BAND_WARPS, PIXEL_WARPS = THREADS / 32 / JOBS;
constexpr int ROW_BANDS = (W::TAPS + HELD_TAPS - 1) / HELD_TAPS, BANDS = D::TAPS * ROW_BANDS;
constexpr int PRODUCTS = H::TAPS * HELD_TAPS * HELD_K * HELD_C;

typedef Product Sums[PRODUCTS];

DEVICE int product_of(int r, int s, int k, int c) { return ((r * HELD_TAPS + s) * HELD_K + k) * HELD_C + c; }

// 16 columns. Each row of either image is loaded once for all the taps along H that meet it.
DEVICE void add_columns(Sums& sums, int first_column, u32 x, u32 dy, const u32 (&taps)[HELD_TAPS]) {
    const int lane = threadIdx.x % 32;
    x += place<X>(scaled(column_top(first_column + lane % 16))) + lane / 16 * 16;
    dy += place<DY>(column_top(first_column + lane % 8 + lane / 16 * 8)) + lane / 8 % 2 * 16;
    // Columns past the last repeat others, and must not count.
    u32 masks[2];
    UNROLLED for (int half = 0; half < 2; ++half) {
        const int left = COLUMNS - (first_column + 8 * half + lane % 4 * 2);
        masks[half] = COLUMNS % 16 == 0 || left > 1 ? ~0u : left == 1 ? 0xffffu : 0u;
    }
    Fragment gradients[ROWS][HELD_K];
    UNROLLED for (int row = 0; row < WINDOW_ROWS; ++row) {
        if (output_of(row, 0) >= 0) UNROLLED for (int k = 0; k < HELD_K; ++k) {
            Fragment& loaded = gradients[output_of(row, 0)][k];
            load_transposed(loaded.words, dy + row_place<DY>(output_of(row, 0)) + 32 * k);
            UNROLLED for (int i = 0; i < 4; ++i) loaded.words[i] &= masks[i / 2];
        }
        if (is_used(row)) UNROLLED for (int s = 0; s < HELD_TAPS; ++s) UNROLLED for (int c = 0; c < HELD_C; ++c) {
            Fragment inputs;
            load_transposed(inputs.words, x + taps[s] + row_place<X>(row) + 32 * c);
            UNROLLED for (int r = 0; r < H::TAPS; ++r) {
                const int i = output_of(row, r);
                if (i >= 0) UNROLLED for (int k = 0; k < HELD_K; ++k)
                    multiply<Source>(sums[product_of(r, s, k, c)], gradients[i][k], inputs);
            }
        }
    }
}

// The first of the warps that share a job gets the sums of all, added in a fixed order.
DEVICE void join(Sums& sums, int share) {
    constexpr int PITCH = JOBS * 32;
    float4* const own = (float4*)shared + threadIdx.x % PITCH;
    UNROLLED for (int first = 0; first < PRODUCTS; first += JOINED) {
        __syncthreads();
        if (share) UNROLLED for (int i = 0; i < 2 * JOINED && first + i / 2 < PRODUCTS; ++i) {
            const float(&at)[4] = sums[first + i / 2].at[i % 2];
            own[((share - 1) * 2 * JOINED + i) * PITCH] = {at[0], at[1], at[2], at[3]};
        }
        __syncthreads();
#pragma unroll 1
        for (int other = 0; other < (share ? 0 : PIXEL_WARPS - 1); ++other)
            UNROLLED for (int i = 0; i < 2 * JOINED && first + i / 2 < PRODUCTS; ++i) {
                float(&at)[4] = sums[first + i / 2].at[i % 2];
                const float4 more = own[(other * 2 * JOINED + i) * PITCH];
                at[0] += more.x, at[1] += more.y, at[2] += more.z, at[3] += more.w;
            }
    }
}

// `part` points at the slab's first filter, for the band's first tap.
DEVICE void store_part(float* part, const Sums& sums, int first_k, int first_c, int taps_left) {
    constexpr int PAIR = 2 - GROUP_C % 2;
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    UNROLLED for (int k = 0; k < 2 * HELD_K; ++k) UNROLLED for (int c = 0; c < 2 * HELD_C; ++c)
    UNROLLED for (int e = 0; e < 2; e += PAIR) {
        const int row = first_k + 8 * k + g, column = first_c + 8 * c + 2 * t + e - (MERGED > 1 ? row / GROUP_K * GROUP_C : 0);
        const bool exists = row < DY::SLAB && u32(column) < GROUP_C;
        float* const to = part + (row * GROUP_C + column);
        UNROLLED for (int r = 0; r < H::TAPS; ++r) UNROLLED for (int s = 0; s < HELD_TAPS; ++s) {
            Packet<4 * PAIR> pair;
            const Product& product = sums[product_of(r, s, k / 2, c / 2)];
            UNROLLED for (int i = 0; i < PAIR; ++i) pair.words[i] = __float_as_uint(product.at[c % 2][k % 2 * 2 + e + i]);
            store_if(exists && (W::TAPS % HELD_TAPS == 0 || s < taps_left), to + (r * W::TAPS + s) * OUT::SIZE_N * GROUP_C, pair);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) halo_wgrad(const Source* x, const Source* dy, float* parts) {
    u32 block = blockIdx.x, share = threadIdx.x / 32;
    const int block_c = take(block, (X::SLAB + X::WIDTH - 1) / X::WIDTH) * X::WIDTH;
    const int block_k = take(block, (DY::SLAB + DY::WIDTH - 1) / DY::WIDTH) * DY::WIDTH;
    const int first_band = take(block, (BANDS + BAND_WARPS - 1) / BAND_WARPS) * BAND_WARPS;
    const int first_slab = take(block, OUT::SIZE_N / DY::SLAB / SLABS) * SLABS;
    const int warp_c = take(share, C_WARPS) * HELD_C * 16, warp_k = take(share, K_WARPS) * HELD_K * 16;
    const int slab = take(share, SLABS), band = first_band + take(share, BAND_WARPS);

    // Taps past the last repeat it, and are not written.
    const int t = min(band / ROW_BANDS, D::TAPS - 1), first_s = band % ROW_BANDS * HELD_TAPS;
    u32 taps[HELD_TAPS];
    UNROLLED for (int s = 0; s < HELD_TAPS; ++s)
        taps[s] = place<X>({0, 0, 0, (W::TAPS % HELD_TAPS ? min(first_s + s, W::TAPS - 1) : first_s + s) * W::STEP});
    const u32 own_x = t * D::STEP * X::PITCH_D + (slab * X::WIDTH + warp_c) * 2, own_dy = (slab * DY::WIDTH + warp_k) * 2;

    Loader<X> inputs;
    Loader<DY> gradients;
    const auto start = [&](int step, int tile) {
        inputs.start(step, x, window_corner(tile_corner(tile)), first_slab, block_c);
        gradients.start(step, dy, tile_corner(tile), first_slab, block_k);
    };
    wait_for_previous_kernel();
    if (PREFETCH) start(0, block);

    Sums sums = {};
#pragma unroll 1
    for (int tile = block, step = 0; tile < TILES; tile += PARTS, ++step) {
        if (step && !(PREFETCH && X::ASYNC && DY::ASYNC)) __syncthreads();
        if (!PREFETCH) start(step, tile);
        inputs.finish(step);
        gradients.finish(step);
        wait_for_copies();
        __syncthreads();
        if (PREFETCH && tile + PARTS < TILES) start(step + 1, tile + PARTS);
#pragma unroll 1
        for (int column = 16 * share; column < COLUMNS; column += 16 * PIXEL_WARPS)
            add_columns(sums, column, inputs.window(step) + own_x, gradients.window(step) + own_dy, taps);
    }

    let_next_kernel_start();
    if (PIXEL_WARPS > 1) join(sums, share);
    const int tap = (int(block) * D::TAPS + t) * H::TAPS * W::TAPS + first_s;
    float* const part = parts + (i64(tap) * OUT::SIZE_N + (first_slab + slab) * DY::SLAB) * GROUP_C;
    if (share == 0 && band < BANDS) store_part(part, sums, block_k + warp_k, block_c + warp_c, W::TAPS - first_s);
}
