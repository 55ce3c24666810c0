// What the channels-last depthwise kernels share. The prelude also defines:
//   LANES, SLOTS          a block is SLOTS rows of LANES threads, each thread with VECTOR channels
//   SOURCE_N, _D, _H, _W  the strides of the source, whose channels are contiguous

constexpr int THREADS = LANES * SLOTS, BLOCK_CHANNELS = LANES * VECTOR;
constexpr int GROUPS = (CHANNELS + BLOCK_CHANNELS - 1) / BLOCK_CHANNELS;
constexpr Index IMAGE_TILES = Index(D::TILES) * H::TILES * W::TILES, TILES = BATCH * IMAGE_TILES;

typedef Elements<Source, VECTOR, VECTOR> Pixel;

struct Tile { Index n; int d, h, w; };

// Depth goes first, since tiles share most along it, and the slots of a block then find that in L1.
DEVICE Tile locate(Index tile) {
    const Index flat = tile / D::TILES;
    return {tile / IMAGE_TILES, first_output<D>(tile % D::TILES), first_output<H>(flat / W::TILES % H::TILES),
            first_output<W>(flat % W::TILES)};
}

// Pixels in the padding are left as they are, so the caller zeroes them once for all rows.
DEVICE void load_row(Pixel (&row)[W::WINDOW], const Source* from, int left, bool wanted = true) {
    UNROLLED for (int i = 0; i < W::WINDOW; ++i)
        if (wanted & is_inside<W>(left, i)) row[i].load(0, from + i64(i) * W::GAP * SOURCE_W);
}

template <int N> DEVICE void convert(float (&values)[N][VECTOR], const Pixel (&pixels)[N]) {
    UNROLLED for (int i = 0; i < N; ++i)
        UNROLLED for (int v = 0; v < VECTOR; ++v) values[i][v] = pixels[i].value(v);
}
