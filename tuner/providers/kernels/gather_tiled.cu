// The tiled form, for transposes: the target is contiguous along x, and the source along y.
//
// A block reads a tile of TILE_X by TILE_Y elements along y into shared memory, and writes it out along x.

constexpr Index TILES_X = (SIZE_X - 1) / TILE_X + 1, TILES_Y = (SIZE_Y - 1) / TILE_Y + 1;
constexpr int LOADS = TILE_X * TILE_Y / WIDTH / THREADS, STORES = TILE_X * TILE_Y / VECTOR / THREADS;

// Neighbouring threads read rows that are VECTOR apart. The padding puts those in different banks.
DEVICE Source* in_tile(u32 x, u32 y) { return (Source*)shared + (x * TILE_Y + x / VECTOR * PADDING + y); }

DEVICE bool exists(Index x, Index y) {
    return (SIZE_X % TILE_X == 0 || x < SIZE_X) & (SIZE_Y % TILE_Y == 0 || y < SIZE_Y);
}

extern "C" __global__ void __launch_bounds__(THREADS) gather_tiled(PARAMETERS) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    // The shorter side goes first, so that blocks that run together cover whole rows of it.
    const Index tile = blockIdx.x % (TILES_X * TILES_Y);
    const Index x0 = (TILES_X < TILES_Y ? tile % TILES_X : tile / TILES_Y) * TILE_X;
    const Index y0 = (TILES_X < TILES_Y ? tile / TILES_X : tile % TILES_Y) * TILE_Y;
    const Place base = origin() + batch(blockIdx.x / (TILES_X * TILES_Y));

    // Threads cover a tile in passes. All sizes are powers of two, so a pass moves every thread alike.
    constexpr u32 ACROSS_Y = TILE_Y / WIDTH, ACROSS_X = TILE_X / VECTOR;
    const auto load_x = [](u32 pass) { return threadIdx.x / ACROSS_Y + pass * THREADS / ACROSS_Y; };
    const auto load_y = [](u32 pass) { return (threadIdx.x % ACROSS_Y + pass * THREADS % ACROSS_Y) * WIDTH; };
    const auto store_x = [](u32 pass) { return (threadIdx.x % ACROSS_X + pass * THREADS % ACROSS_X) * VECTOR; };
    const auto store_y = [](u32 pass) { return threadIdx.x / ACROSS_X + pass * THREADS / ACROSS_X; };

    Elements<Source, WIDTH, WIDTH> loaded[LOADS];
    const Place first = along_x(x0 + load_x(0)) + along_y(y0 + load_y(0));
#pragma unroll
    for (int pass = 0; pass < LOADS; ++pass) {
        const Index x = x0 + load_x(pass), y = y0 + load_y(pass);
        const Place place = along_x(x) + along_y(y);
        loaded[pass].load(0, address(source, SOURCE, base, first, place), exists(x, y) & inside(base + place));
    }

    Operands<VECTOR> operands[STORES];
#pragma unroll
    for (int pass = 0; pass < STORES; ++pass) {
        const Index x = x0 + store_x(pass), y = y0 + store_y(pass);
        Place within[VECTOR];
#pragma unroll
        for (int j = 0; j < VECTOR; ++j) within[j] = along_x(x + j);
        if (exists(x, y)) operands[pass] = load_operands(ARGUMENTS, base + along_y(y), within);
    }

#pragma unroll
    for (int pass = 0; pass < LOADS; ++pass) loaded[pass].store(in_tile(load_x(pass), load_y(pass)));
    __syncthreads();

#pragma unroll
    for (int pass = 0; pass < STORES; ++pass) {
        const Index x = x0 + store_x(pass), y = y0 + store_y(pass);
        Elements<Source, VECTOR, 1> elements;
#pragma unroll
        for (int j = 0; j < VECTOR; ++j) elements.load(j, in_tile(store_x(pass), store_y(pass)) + j * TILE_Y);
        if (exists(x, y)) finish(target + (base + along_x(x) + along_y(y)).at[TARGET], elements, operands[pass]);
    }
}
