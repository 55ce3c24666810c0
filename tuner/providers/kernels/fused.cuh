// What a fused kernel's generated body is made of.
//
// The work is ROWS by COLUMNS vectors of LANES elements; without reductions it is one row. A TEAM of threads
// shares a row and takes it a chunk at a time, each thread SLOTS vectors of it. The lanes lie along the row,
// unless ACROSS: then each belongs to a row of its own, and neighbouring threads take neighbouring rows.
// SPLITS blocks share a row's chunks. The prelude defines these, Index, THREADS and EXCHANGE_BYTES.

#define EACH(name, count) _Pragma("unroll") for (int name = 0; name < (count); ++name)

constexpr int TEAMS = THREADS / TEAM;
constexpr int APART = ACROSS ? TEAMS : 1;   // the members of a team, in threadIdx.x
constexpr int TOTALS = ACROSS ? LANES : 1;  // the rows that a thread takes part in

// What a thread holds of a value. A size of 1 means that all slots, or all lanes, share it.
template <class T, int S, int L> struct Values {
    T at[S][L];
    __device__ __forceinline__ T& operator()(int slot, int lane) { return at[S > 1 ? slot : 0][L > 1 ? lane : 0]; }
};

#define MAP(name, T, S, L, ...) \
    Values<T, S, L> name;       \
    EACH(slot, S) EACH(lane, L) name(slot, lane) = __VA_ARGS__

// Threads beyond the end repeat the last row or column, so that only stores and totals need a test.
DEVICE Index member() { return threadIdx.x / APART % TEAM; }
DEVICE Index split() { return blockIdx.x % SPLITS; }
DEVICE Index own_row() { return Index(blockIdx.x / SPLITS) * TEAMS + (ACROSS ? threadIdx.x % TEAMS : threadIdx.x / TEAM); }
DEVICE Index own_column(Index chunk, int slot) { return (chunk * SLOTS + slot) * TEAM + member(); }
DEVICE bool has_row() { return ROWS % TEAMS == 0 || own_row() < ROWS; }
DEVICE bool has_column(Index chunk, int slot) { return COLUMNS % (TEAM * SLOTS) == 0 || own_column(chunk, slot) < COLUMNS; }
DEVICE bool leads_row() { return has_row() && member() == 0; }
DEVICE Index row() { return has_row() ? own_row() : ROWS - 1; }
DEVICE Index column(Index chunk, int slot) { return has_column(chunk, slot) ? own_column(chunk, slot) : COLUMNS - 1; }

template <int BYTES> struct Access;
template <> struct Access<1> { typedef uint8 Bits; };
template <> struct Access<2> { typedef u16 Bits; };
template <> struct Access<4> { typedef u32 Bits; };
template <> struct Access<8> { typedef uint2 Bits; };
template <> struct Access<16> { typedef uint4 Bits; };

// Lanes lie `stride` apart, and one access takes WIDTH of them.
template <int WIDTH, class H, int L, class T> DEVICE void load(H (&lanes)[L], const T* at, Index stride) {
    typedef typename Access<WIDTH * sizeof(T)>::Bits Bits;
    EACH(part, L / WIDTH) {
        const Bits bits = *(const Bits*)(at + part * WIDTH * stride);
        T elements[WIDTH];
        memcpy(elements, &bits, sizeof(bits));
        EACH(n, WIDTH) lanes[part * WIDTH + n] = held(elements[n]);
    }
}

// Loading in any case, from the start, leaves no branch, so that all of a thread's loads are in flight together.
template <int WIDTH, class H, int L, class T>
DEVICE void gather(H (&lanes)[L], const T* at, Index stride, bool inside, Index offset) {
    load<WIDTH>(lanes, at + (inside ? offset : 0), stride);
    EACH(lane, L) lanes[lane] = inside ? lanes[lane] : H(0);
}

template <class H, class T> DEVICE H gather(const T* at, bool inside, Index offset) {
    H one[1];
    gather<1>(one, at, 0, inside, offset);
    return one[0];
}

template <class T, int N, class H> DEVICE void convert(void* target, H (&values)[N], T*) {
    T elements[N];
    EACH(n, N) elements[n] = stored<T>(values[n]);
    memcpy(target, elements, sizeof(elements));
}

// One instruction rounds and packs two 16-bit floats.
#define CONVERT_PAIRS(T)                                                                 \
    template <int N, class = char[N % 2 ? -1 : 1]> DEVICE void convert(void* target, float (&values)[N], T*) { \
        u32 pairs[N / 2];                                                                \
        EACH(n, N / 2) pairs[n] = T##_pair(values[2 * n], values[2 * n + 1]);            \
        memcpy(target, pairs, sizeof(pairs));                                            \
    }
CONVERT_PAIRS(float16)
CONVERT_PAIRS(bfloat16)

template <int WIDTH, int COUNT, class H, int S, int L, class T>
DEVICE void store(Values<H, S, L>& value, int slot, T* at, Index stride) {
    typedef typename Access<WIDTH * sizeof(T)>::Bits Bits;
    EACH(part, COUNT / WIDTH) {
        H lanes[WIDTH];
        EACH(n, WIDTH) lanes[n] = value(slot, part * WIDTH + n);
        Bits bits;
        convert(&bits, lanes, at);
        *(Bits*)(at + part * WIDTH * stride) = bits;
    }
}

template <class R> struct Totals {
    typename R::Partial at[TOTALS];
    __device__ __forceinline__ Totals() { EACH(n, TOTALS) at[n] = R::none(); }
    __device__ __forceinline__ void add(int n, typename R::Partial more) { at[n] = R::combine(at[n], more); }
};

#if EXCHANGE_BYTES
__shared__ __align__(16) char exchange[EXCHANGE_BYTES];

template <class T> DEVICE T from_neighbour(T value, int bit) { return __shfl_xor_sync(~0u, value, bit); }
template <class T> DEVICE Found<T> from_neighbour(Found<T> found, int bit) {
    return {from_neighbour(found.value, bit), from_neighbour(found.index, bit)};
}

// Give each member the team's totals. The result is the totals of the members before it.
template <class R> DEVICE Totals<R> share(Totals<R>& totals) {
    Totals<R> before;
    EACH(step, 5) if (const int bit = 1 << step; bit >= APART && bit < APART * TEAM) EACH(n, TOTALS) {
        const typename R::Partial other = from_neighbour(totals.at[n], bit);
        if (threadIdx.x & bit) before.add(n, other);
        totals.add(n, other);
    }
    constexpr int STEP = APART > 32 ? APART : 32, WARPS = APART * TEAM / STEP;  // that a team spans
    if constexpr (WARPS > 1) {
        typename R::Partial* posted = (typename R::Partial*)exchange;
        EACH(n, TOTALS) posted[n * THREADS + threadIdx.x] = totals.at[n];
        __syncthreads();
        const int own = threadIdx.x / STEP % WARPS;
        totals = Totals<R>();
        EACH(warp, WARPS) EACH(n, TOTALS) {
            const typename R::Partial other = posted[n * THREADS + threadIdx.x + (warp - own) * STEP];
            if (warp < own) before.add(n, other);
            totals.add(n, other);
        }
        __syncthreads();
    }
    return before;
}

// A chunk is summed by itself first, which keeps the rounding error of a long row small.
template <class R, class X, class I> DEVICE void accumulate(Totals<R>& totals, X& x, I& index, Index chunk) {
    Totals<R> own;
    EACH(slot, SLOTS) if (has_column(chunk, slot)) EACH(lane, LANES)
        own.add(ACROSS ? lane : 0, R::of(x(slot, lane), index(slot, lane)));
    EACH(n, TOTALS) totals.add(n, own.at[n]);
}

// `carried` holds the sums of the chunks before this one.
template <class T, class X>
DEVICE void cumulate(Values<T, SLOTS, LANES>& sums, Totals<reduce_sum<T>>& carried, X& x, Index chunk) {
    EACH(slot, SLOTS) {
        Totals<reduce_sum<T>> own;
        EACH(lane, LANES) {
            own.add(ACROSS ? lane : 0, has_column(chunk, slot) ? T(x(slot, lane)) : T(0));
            sums(slot, lane) = own.at[ACROSS ? lane : 0];
        }
        const Totals<reduce_sum<T>> before = share(own);
        EACH(lane, LANES) {
            const int n = ACROSS ? lane : 0;
            sums(slot, lane) = op_add(carried.at[n], op_add(before.at[n], sums(slot, lane)));
        }
        EACH(n, TOTALS) carried.add(n, own.at[n]);
    }
}

// Where blocks share a row, one kernel leaves each block's totals in the workspace, and later ones collect them.
template <class R> DEVICE void leave(Totals<R>& totals, char* workspace) {
    typename R::Partial* parts = (typename R::Partial*)workspace;
    if (leads_row()) EACH(n, TOTALS) parts[(row() * SPLITS + split()) * TOTALS + n] = totals.at[n];
}

template <int PARTS, class R> DEVICE void collect(Totals<R>& totals, const char* workspace) {
    const typename R::Partial* parts = (const typename R::Partial*)workspace;
    for (Index part = member(); part < PARTS; part += TEAM)
        EACH(n, TOTALS) totals.add(n, parts[(row() * PARTS + part) * TOTALS + n]);
}
#endif
