// A norm's forward pass. Follows norm.cuh.
//
// Sums of squares are always taken about a running mean and merged by Chan's rule, so a large mean cancels
// nothing.

// Neighbouring channels that are in one slab and one group, and so share their partial statistics.
constexpr int UNITS = CHANNELS / UNIT, SLAB_UNITS = SLAB / UNIT, GROUP_UNITS = GROUP_CHANNELS / UNIT;

struct Moments { float count, mean, squares; };

DEVICE Moments merged(Moments a, Moments b) {
    const float count = a.count + b.count, gap = b.mean - a.mean;
    const float share = a.count ? __fdividef(b.count, count) : 1.0f, moved = gap * share;
    return {count, a.mean + moved, a.squares + b.squares + moved * a.count * gap};
}

// How many elements of a channel the block of a part takes.
DEVICE float part_count(int part) {
    constexpr Index ROUND = (Index)CHUNK * PARTS, REST = ROWS % ROUND;
    const Index before = (Index)part * CHUNK;
    const Index rows = ROWS / ROUND * CHUNK + (before < REST ? min(REST - before, (Index)CHUNK) : 0);
    return float(rows) * (VECTOR / WIDTH);
}

// Calls `finish(unit, moments)` for each unit of the slab. `xs` is left holding the last chunk.
template <class Finish>
DEVICE void measure(const X* x, Vector<X> (&xs)[UNROLL], const Thread& me, Moments* scratch, Finish finish) {
    float count = 0, means[WIDTH] = {}, squares[WIDTH] = {};
#pragma unroll 1
    for (int turn = 0; turn < TURNS; ++turn) {
        load(xs, x, me, turn);
        float sums[WIDTH] = {}, more[WIDTH] = {};
#pragma unroll
        for (int k = 0; k < WIDTH; ++k) means[k] = turn ? means[k] : element(xs[0], k);
#pragma unroll
        for (int u = 0; u < UNROLL; ++u) {
            if (!me.has(turn, u)) continue;
            count += VECTOR / WIDTH;
#pragma unroll
            for (int k = 0; k < VECTOR; ++k) {
                const float centred = element(xs[u], k) - means[k % WIDTH];
                sums[k % WIDTH] += centred;
                more[k % WIDTH] = fmaf(centred, centred, more[k % WIDTH]);
            }
        }
        const float share = __fdividef(1.0f, fmaxf(count, 1.0f));
#pragma unroll
        for (int k = 0; k < WIDTH; ++k) {
            const float moved = sums[k] * share;
            means[k] += moved;
            squares[k] += fmaf(-moved, sums[k], more[k]);
        }
    }
    let_next_kernel_start();

    __shared__ float2 cells[SLOTS][SLAB];
    __shared__ float counts[SLOTS];
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) cells[me.slot][me.lane * WIDTH + k] = {means[k], squares[k]};
    if (me.lane == 0) counts[me.slot] = count;
    __syncthreads();
    const auto term = [&](int unit, int number) {
        const float2 cell = cells[number / UNIT][unit * UNIT + number % UNIT];
        return Moments{counts[number / UNIT], cell.x, cell.y};
    };
    merge_columns<Moments, SLAB_UNITS, SLOTS * UNIT>(scratch, term, finish);
}

#define PARAMETERS                                                                                          \
    const X *x, const Weight *weight, const Bias *bias, const Residual *residual, Out *y, float *mean, float *rstd, \
        float *variance, float2 *partials

#if !ONE_BLOCK
KERNEL norm_sums(PARAMETERS) {
    wait_for_previous_kernel();
    __shared__ Moments scratch[THREADS];
    const Thread me = this_thread();
    Vector<X> xs[UNROLL];
    measure(x, xs, me, scratch, [&](int column, Moments total) {
        const int unit = me.first_channel / UNIT + column;
        if (unit < UNITS) partials[((Index)me.sample * PARTS + me.part) * UNITS + unit] = {total.mean, total.squares};
    });
}
#endif

KERNEL norm_apply(PARAMETERS) {
    wait_for_previous_kernel();
    __shared__ Moments scratch[THREADS];
    __shared__ float2 statistics[SLAB_GROUPS];
    const Thread me = this_thread();
    float gains[WIDTH], shifts[WIDTH], means[WIDTH];
#pragma unroll
    for (int k = 0; k < WIDTH; ++k)
        gains[k] = weight_of(weight, me.channel_of(k)), shifts[k] = bias_of(bias, me.channel_of(k));

    const auto finish = [&](int column, Moments total) {
        const int group = me.first_group() + column;
        const float squares = total.squares < 0.0f ? 0.0f : total.squares;
        const float scale = 1.0f / sqrtf(squares * float(1.0 / GROUP_ELEMENTS) + EPS);
        statistics[column] = {total.mean, scale};
        // The block that has the group's first element reports it.
        const int start = group * GROUP_CHANNELS - me.first_channel;
        if (STATISTICS && me.part == 0 && group < GROUPS && start >= 0 && start < SLAB) {
            const Index at = (Index)me.sample * GROUPS + group;
            mean[at] = total.mean, rstd[at] = scale;
            if (STATISTICS > 2) variance[at] = squares * float(1.0 / (GROUP_ELEMENTS > 1 ? GROUP_ELEMENTS - 1 : 1));
        }
    };
    // The chunks go last to first, as the last are the likeliest to be in a cache still.
    Vector<X> xs[UNROLL];
    Vector<Residual> residuals[UNROLL] = {};
    if (HAS_RESIDUAL) load(residuals, residual, me, TURNS - 1);
#if ONE_BLOCK
    measure(x, xs, me, scratch, finish);
#else
    load(xs, x, me, TURNS - 1);
    const auto term = [&](int column, Index number) {
        const int part = number / GROUP_UNITS, group = min(me.first_group() + column, GROUPS - 1);
        const float2 partial =
            partials[((Index)me.sample * PARTS + part) * UNITS + group * GROUP_UNITS + number % GROUP_UNITS];
        return Moments{part_count(part) * UNIT, partial.x, partial.y};
    };
    merge_columns<Moments, SLAB_GROUPS, (i64)PARTS * GROUP_UNITS>(scratch, term, finish);
    let_next_kernel_start();
#endif
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) {
        const float2 own = statistics[me.channel_of(k) / GROUP_CHANNELS - me.first_group()];
        means[k] = own.x, gains[k] *= own.y;
    }
#pragma unroll 1
    for (int turn = TURNS - 1; turn >= 0; --turn) {
#pragma unroll
        for (int u = 0; u < UNROLL; ++u) {
            float values[VECTOR];
#pragma unroll
            for (int k = 0; k < VECTOR; ++k) {
                const int c = k % WIDTH;
                values[k] = activate(
                    activation_argument(element(xs[u], k) - means[c], gains[c], shifts[c], element(residuals[u], k)));
            }
            if (me.has(turn, u)) store(y + me.offset(turn, u), values);
        }
        if (turn) load(xs, x, me, turn - 1);
        if (turn && HAS_RESIDUAL) load(residuals, residual, me, turn - 1);
    }
}
