// Tiles of an image, and their way into shared memory. There a pixel's channels are contiguous, whatever the
// tensor's layout, so that every tap reads its matrices at a constant distance from the first tap's.
//
// A tile is cut into columns of ROWS positions, and 16 columns make the side of a matrix. In a FLAT tile, which has
// one spatial axis, the rows of a column lie 16 positions apart. The prelude defines:
//   D, H, W        the fields of `Axis` in halo_tiling.py, with the positions in a TILE and the number of TILES
//   N              TILE and TILES for the batch
//   a struct for each staged image, from `Window` in halo_tiling.py

extern __shared__ __align__(128) char shared[];

constexpr int TAPS = D::TAPS * H::TAPS * W::TAPS, TILES = N::TILES * D::TILES * H::TILES * W::TILES;
constexpr int ACROSS = FLAT ? W::TILE / ROWS : W::TILE, STRIPS = FLAT ? 1 : H::TILE / ROWS;
constexpr int COLUMNS = N::TILE * D::TILE * STRIPS * ACROSS;

// Removes the lowest digit of a number in a mixed radix, and gives it.
DEVICE int take(u32& number, u32 radix) {
    const u32 digit = number % radix;
    number /= radix;
    return digit;
}

DEVICE Point tile_corner(u32 tile) {
    const int w = take(tile, W::TILES), h = take(tile, H::TILES), d = take(tile, D::TILES);
    return {N::TILES > 1 ? int(tile) * N::TILE : 0, d * D::TILE, h * H::TILE, w * W::TILE};
}

// Where in its tile a column starts. One past the last stands for an early one in the same banks.
DEVICE Point column_top(int column) {
    u32 rest = COLUMNS % 16 == 0 || column < COLUMNS ? column : min(column % 8, COLUMNS - 1);
    const int across = take(rest, ACROSS), strip = take(rest, STRIPS), d = take(rest, D::TILE);
    return {int(rest), d, strip * ROWS, FLAT ? across / 16 * 16 * ROWS + across % 16 : across};
}

DEVICE Point scaled(Point p) { return {p.n, p.d * D::DOWN, p.h * H::DOWN, p.w * W::DOWN}; }

DEVICE Point window_corner(Point tile) {
    const Point p = scaled(tile);
    return {p.n, p.d + D::FIRST, p.h + H::FIRST, p.w + W::FIRST};
}

// Where in the window an output meets a tap, or -1 if it meets no input there.
template <class A> DEVICE int input_of(int output, int tap) {
    const int at = output * A::DOWN + tap * A::STEP + A::SHIFT;
    return at % A::UP ? -1 : at / A::UP;
}

// The output of a column that a tap joins to a row of the window, or -1.
DEVICE int output_of(int row, int tap) {
    const int at = row * H::UP - tap * H::STEP - H::SHIFT;
    return at >= 0 && at % H::DOWN == 0 && at / H::DOWN < ROWS * H::UP ? at / H::DOWN : -1;
}

constexpr int WINDOW_ROWS = (ROWS - 1) * H::DOWN + H::REACH;

DEVICE bool is_used(int row) {
    bool used = false;
    UNROLLED for (int tap = 0; tap < H::TAPS; ++tap) used |= output_of(row, tap) >= 0;
    return used;
}

// A strided row is stored phase by phase, so that neighbouring outputs read neighbouring pixels.
template <class T> DEVICE u32 place(Point p) {
    return p.n * T::PITCH_N + p.d * T::PITCH_D + p.h * T::PITCH_H + u32(p.w) % T::PHASES * T::PITCH_PHASE
         + u32(p.w) / T::PHASES * T::PITCH_W;
}

template <class T> DEVICE u32 row_place(int row) { return row * (FLAT ? 16 * T::PITCH_W : T::PITCH_H); }

// Element i of each of 8 packets.
template <int BYTES> DEVICE Packet<16> across(const Packet<BYTES> (&packets)[8], int i) {
    Packet<16> result;
    UNROLLED for (int n = 0; n < 4; ++n)
        result.words[n] = __byte_perm(packets[2 * n].words[i / 2], packets[2 * n + 1].words[i / 2], i % 2 ? 0x7632 : 0x5410);
    return result;
}

// Moves windows of image T into shared memory, in pieces of 8 channels by T::RUN pixels. Padding becomes zeros.
// After `start`, a window is there once the block has been through `finish`, `wait_for_copies` and a barrier.
template <class T> struct Loader {
    static constexpr int SLAB_OCTETS = T::WIDTH / 8, RUNS = (T::LEAD + T::EXTENT_W + T::RUN - 1) / T::RUN;
    static constexpr int PIECES = SLABS * SLAB_OCTETS * RUNS * T::EXTENT_H * T::EXTENT_D * T::EXTENT_N;

    struct Piece { Point at; int octet; };
    Packet<2 * T::RUN> held[T::TURNS][8];

    template <int HEIGHT = T::EXTENT_H> DEVICE Piece piece(u32 number) {
        const int beside = take(number, T::ABREAST), w = take(number, RUNS) * T::RUN - T::LEAD;
        const int h = take(number, HEIGHT), d = take(number, T::EXTENT_D), n = take(number, T::EXTENT_N);
        return {{n, d, h, w}, T::ABREAST == SLABS * SLAB_OCTETS ? beside : int(number) * T::ABREAST + beside};
    }

    // How many channels of a piece exist, if fewer than 8, and where it starts.
    DEVICE int locate(int& offset, Piece piece, Point corner, int slab, int channel) {
        const Point p = corner + piece.at;
        channel += u32(piece.octet) % SLAB_OCTETS * 8;
        offset = offset_of<T>(p, (slab + u32(piece.octet) / SLAB_OCTETS) * T::SLAB + channel);
        return !is_inside<T>(p) ? 0 : T::SLAB % T::WIDTH ? T::SLAB - channel : 8;
    }

    __device__ __forceinline__ void fetch(int first, const Source* image, Point corner, int slab, int channel) {
        UNROLLED for (int turn = 0; turn < T::TURNS; ++turn) {
            const int number = first + turn * THREADS + threadIdx.x;
            int offset, present = locate(offset, piece(number), corner, slab, channel);
            if (number >= PIECES) present = 0;
            const Source* from = image + offset;
            UNROLLED for (int c = 0; c < 8; ++c) {
                held[turn][c] = {};
                load_if(present > (T::SLAB % 8 ? c : 0), held[turn][c], from + i64(c) * T::STRIDE_C);
            }
        }
    }

    __device__ __forceinline__ void deposit(int first, u32 window) {
        UNROLLED for (int turn = 0; turn < T::TURNS; ++turn) {
            const int number = first + turn * THREADS + threadIdx.x;
            const Piece p = piece(number);
            const u32 row = window + place<T>({p.at.n, p.at.d, p.at.h, 0}) + 16 * p.octet;
            UNROLLED for (int i = 0; i < T::RUN; ++i) {
                const u32 at = T::PHASES == 1 ? (p.at.w + i) * T::PITCH_W : place<T>({0, 0, 0, p.at.w + i});
                store_shared_if((number < PIECES) & (u32(p.at.w + i) < T::EXTENT_W), row + at, across(held[turn], i));
            }
        }
    }

    DEVICE u32 window(int step) { return shared_address(shared) + T::START + (PREFETCH && T::ASYNC ? step % 2u * T::BYTES : 0); }

    // `slab` is the block's first, and `channel` the first that is wanted of each slab.
    __device__ __forceinline__ void start(int step, const Source* image, Point corner, int slab, int channel) {
        if constexpr (T::ASYNC) {
            // A thread walks down the rows, so that it works out few addresses.
#pragma unroll 1
            for (int number = threadIdx.x; number < PIECES / T::EXTENT_H; number += THREADS) {
                const Piece p = piece<1>(number);
                int offset;
                const bool wanted = locate(offset, p, {corner.n, corner.d, 0, corner.w}, slab, channel) > 0;
                const Source* const from = image + (offset + corner.h * T::STRIDE_H);
                const u32 to = window(step) + place<T>(p.at) + 16 * p.octet;
                UNROLLED for (int h = 0; h < T::EXTENT_H; ++h)
                    copy_async(to + h * T::PITCH_H, from + i64(h) * T::STRIDE_H, wanted & (u32(corner.h + h) < T::SIZE_H));
            }
        } else if constexpr (PREFETCH) {
            fetch(0, image, corner, slab, channel);
        } else {
#pragma unroll 1
            for (int first = 0; first < PIECES; first += T::TURNS * THREADS) {
                fetch(first, image, corner, slab, channel);
                deposit(first, window(step));
            }
        }
    }

    __device__ __forceinline__ void finish(int step) {
        if constexpr (PREFETCH && !T::ASYNC) deposit(0, window(step));
    }
};
