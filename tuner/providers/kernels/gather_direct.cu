// The direct form: a thread loads what a few vectors of the target need, and stores them.
//
// The target is ROWS rows of COLUMNS vectors. A thread keeps to one column, so that it works out `inner`
// once, and takes UNROLL rows that are SLOTS apart. A FLAT target has no rows that vectors fit evenly:
// `inner` then spans all of it, each vector counts as a row, and TAIL elements are left at the end.
//
// LANES threads share each sum of TERMS terms. Each loads BATCH terms at a time.

constexpr int PER_BLOCK = THREADS / LANES;
constexpr Index WORKERS = Index(SLOTS) * COLUMNS;
constexpr Index MAIN_BLOCKS = (WORKERS + PER_BLOCK - 1) / PER_BLOCK;

template <int N>
DEVICE Elements<Source, N, WIDTH> load_term(
    const Source* source, Place base, const Place (&within)[N], Place step, bool wanted
) {
    Elements<Source, N, WIDTH> elements;
#pragma unroll
    for (int j = 0; j < N; j += WIDTH) {
        const Source* from = address(source, SOURCE, base, within[0], within[j]) + Offset(step.at[SOURCE]);
        elements.load(j, from, wanted & inside(base + step + within[j]));
    }
    return elements;
}

template <int R, int N>
DEVICE void add_terms(
    float (&sums)[R][N], const Source* source, const Place (&base)[R], const Place (&within)[R][N], Index lane
) {
#pragma unroll 1
    for (Index start = 0; start < TERMS; start += BATCH * LANES) {
        Elements<Source, N, WIDTH> elements[BATCH][R];
#pragma unroll
        for (int b = 0; b < BATCH; ++b) {
            const Index number = start + b * LANES + lane;
            const bool wanted = TERMS % (BATCH * LANES) == 0 || number < TERMS;
#pragma unroll
            for (int r = 0; r < R; ++r) elements[b][r] = load_term(source, base[r], within[r], term(number), wanted);
        }
#pragma unroll
        for (int b = 0; b < BATCH; ++b)
#pragma unroll
            for (int k = 0; k < R * N; ++k) sums[k / N][k % N] += elements[b][k / N].value(k % N);
    }
}

// Lane 0 adds the others' sums in a fixed order, so that the result repeats bit for bit.
template <int R, int N> DEVICE void join_lanes(float (&sums)[R][N], Index lane) {
    float* partial = (float*)shared + threadIdx.x;
#pragma unroll
    for (int k = 0; k < R * N; ++k) partial[k * THREADS] = sums[k / N][k % N];
    __syncthreads();
    if (lane != 0) return;
#pragma unroll 8
    for (int other = 1; other < LANES; ++other)
#pragma unroll
        for (int k = 0; k < R * N; ++k) sums[k / N][k % N] += partial[k * THREADS + other * PER_BLOCK];
}

// R vectors of N elements. Those that are not `kept` repeat real ones, so their loads are safe.
template <int R, int N>
DEVICE void gather_vectors(
    PARAMETERS, const Place (&base)[R], const Place (&within)[R][N], const bool (&kept)[R], Index lane
) {
    Operands<N> operands[R];
    Target* to[R];
#pragma unroll
    for (int r = 0; r < R; ++r) {
        operands[r] = load_operands(ARGUMENTS, base[r], within[r]);
        to[r] = target + (base[r] + within[r][0]).at[TARGET];
    }
    if constexpr (TERMS == 1) {
        Elements<Source, N, WIDTH> elements[R];
#pragma unroll
        for (int r = 0; r < R; ++r) elements[r] = load_term(source, base[r], within[r], Place{}, true);
#pragma unroll
        for (int r = 0; r < R; ++r)
            if (kept[r]) finish(to[r], elements[r], operands[r]);
    } else {
        float sums[R][N] = {};
        add_terms(sums, source, base, within, lane);
        if constexpr (LANES > 1) join_lanes(sums, lane);
#pragma unroll
        for (int r = 0; r < R; ++r)
            if (kept[r] && lane == 0) finish(to[r], sums[r], operands[r]);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) gather_direct(PARAMETERS) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    const Index lane = LANES > 1 ? threadIdx.x / PER_BLOCK : 0;
    const Index seat = LANES > 1 ? threadIdx.x % PER_BLOCK : threadIdx.x;
    if constexpr (TAIL > 0) {
        if (blockIdx.x == MAIN_BLOCKS) {
            const bool kept = seat < TAIL;
            gather_vectors<1, 1>(ARGUMENTS, {origin()}, {{inner(ROWS, kept ? seat : 0)}}, {kept}, lane);
            return;
        }
    }

    Index worker = Index(blockIdx.x) * PER_BLOCK + seat;
    const bool working = WORKERS % PER_BLOCK == 0 || worker < WORKERS;
    if (!working) {
        if (LANES == 1) return;
        worker = 0;  // It must still reach the barrier.
    }
    const Index column = worker % COLUMNS, slot = worker / COLUMNS;

    Place base[UNROLL], within[UNROLL][VECTOR];
    bool kept[UNROLL];
#pragma unroll
    for (int r = 0; r < UNROLL; ++r) {
        const bool exists = Index(r + 1) * SLOTS <= ROWS || slot + r * Index(SLOTS) < ROWS;
        const Index row = exists ? slot + r * Index(SLOTS) : slot;
        kept[r] = working && exists;
        base[r] = origin() + outer(row);
#pragma unroll
        for (int j = 0; j < VECTOR; ++j) within[r][j] = inner(FLAT ? row : column, j);
    }
    gather_vectors(ARGUMENTS, base, within, kept, lane);
}
