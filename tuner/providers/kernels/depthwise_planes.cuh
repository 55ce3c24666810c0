// What the channels-first depthwise kernels share. A block stages a box of the source with its halo in shared
// memory. LANES threads share the tiles of each channel of the box, so a thread needs only one filter.
//
//   BOX_N, BOX_C           the images and channels of a box
//   BOX_D, BOX_H, BOX_W    its tiles along each axis
//   SourceBox, OutputBox   where its inputs and its outputs are. For the weight gradient, those are x and dy
//   SOURCE_VECTOR, VECTOR  the neighbours in a row of each that are aligned, and all inside the row or all outside

constexpr int TAPS = D::TAPS * H::TAPS * W::TAPS, BOX_TILES = BOX_N * BOX_D * BOX_H * BOX_W;
constexpr u32 GROUPS = (CHANNELS + BOX_C - 1) / BOX_C;
constexpr u32 BOXES_D = (D::TILES + BOX_D - 1) / BOX_D, BOXES_H = (H::TILES + BOX_H - 1) / BOX_H;
constexpr u32 BOXES_W = (W::TILES + BOX_W - 1) / BOX_W, IMAGE_BOXES = BOXES_D * BOXES_H * BOXES_W;

// The first output of one of a channel's boxes.
DEVICE Point box_corner(u32 box, u32 group) {
    return {int(box / IMAGE_BOXES * BOX_N), int(group * BOX_C), first_output<D>(box / (BOXES_H * BOXES_W) % BOXES_D * BOX_D),
            first_output<H>(box / BOXES_W % BOXES_H * BOX_H), first_output<W>(box % BOXES_W * BOX_W)};
}

DEVICE Point window_corner(Point p) { return {p.n, p.c, window_start<D>(p.d), window_start<H>(p.h), window_start<W>(p.w)}; }

DEVICE int own_channel(u32 group) { return group * BOX_C + (BOX_C > 1 ? threadIdx.x / LANES : 0); }
DEVICE bool has_channel(u32 group) { return threadIdx.x < BOX_C * LANES && own_channel(group) < CHANNELS; }

// Calls work(first output) for the thread's tiles of a box.
template <class F> DEVICE void for_each_tile(Point corner, int channel, F work) {
#pragma unroll 1
    for (u32 tile = threadIdx.x % LANES; tile < BOX_TILES; tile += LANES) {
        const Point p = {corner.n + (BOX_N > 1 ? int(tile / (BOX_D * BOX_H * BOX_W)) : 0), channel,
                         corner.d + first_output<D>(tile / (BOX_H * BOX_W) % BOX_D),
                         corner.h + first_output<H>(tile / BOX_W % BOX_H), corner.w + first_output<W>(tile % BOX_W)};
        if (p.n < BATCH && p.d < D::OUTPUTS && p.h < H::OUTPUTS && p.w < W::OUTPUTS) work(p);
    }
}

// Places I to I + N of a row of the window, or the half of them that the window needs.
template <class A, int I, int N> DEVICE void load_piece(float (&row)[A::WINDOW], const Source* from, int left, bool wanted) {
    if constexpr (N > 1 && I + N / 2 <= 0) {
        load_piece<A, I + N / 2, N / 2>(row, from, left, wanted);
    } else if constexpr (N > 1 && I + N / 2 >= A::WINDOW) {
        load_piece<A, I, N / 2>(row, from, left, wanted);
    } else {
        Elements<Source, N, N> piece;
        piece.load(0, from + I * A::GAP, wanted & is_inside<A>(left, I));
        UNROLLED for (int k = 0; k < N; ++k)
            if (I + k >= 0 && I + k < A::WINDOW) row[I + k] = piece.value(k);
    }
}

// A row of the window, with zeros for the padding. `from` points at its place 0, which is column `left`.
template <class A, int N, int I = -(A::FIRST & (N - 1))>
DEVICE void load_row(float (&row)[A::WINDOW], const Source* from, int left, bool wanted) {
    load_piece<A, I, N>(row, from, left, wanted);
    if constexpr (I + N < A::WINDOW) load_row<A, N, I + N>(row, from, left, wanted);
}

// Loads each row of a tile's window once. For each row (m, j) of outputs that it meets, calls meet(row, first tap, m, j).
template <class F> DEVICE void for_each_meeting(const Staged<SourceBox, Source>& box, Point output, F meet) {
    const Point corner = window_corner(output);
    const Source* window = box.at(corner);
    UNROLLED for (int plane = 0; plane < D::WINDOW; ++plane)
        UNROLLED for (int i = 0; i < H::WINDOW; ++i) {
            if (never_inside<D>(plane) || never_inside<H>(i)) continue;
            float row[W::WINDOW];
            const bool exists = is_inside<D>(corner.d, plane) & is_inside<H>(corner.h, i);
            load_row<W, SOURCE_VECTOR>(row, window + box.step(plane * D::GAP, i * H::GAP, 0), corner.w, exists);
            UNROLLED for (int m = 0; m < D::TILE; ++m)
                UNROLLED for (int j = 0; j < H::TILE; ++j) {
                    const int q = tap_of<D>(m, plane), r = tap_of<H>(j, i);
                    if (q >= 0 && r >= 0) meet(row, (q * H::TAPS + r) * W::TAPS, m, j);
                }
        }
}
