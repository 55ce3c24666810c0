// A norm's backward pass. Follows norm.cuh.
//
// With dz the gradient of the activation's argument and h = (x - mean) * rstd, everything follows from each
// channel's sums of dz and of dz * h. Over the samples they are dbias and dweight. Weighted and averaged over
// a group they are a and b in dx = rstd * (weight * dz - a - h * b).

DEVICE float back_relu(float dy, float z) { return z <= 0.0f ? 0.0f : dy; }
DEVICE float back_leaky_relu(float dy, float z, float slope) { return z > 0.0f ? dy : dy * slope; }

DEVICE float back_clamp(float dy, float z, float low, float high) { return z >= low && z <= high ? dy : 0.0f; }
DEVICE float back_relu6(float dy, float z) { return z <= 0.0f || z >= 6.0f ? 0.0f : dy; }
DEVICE float back_hardsigmoid(float dy, float z) { return z > -3.0f && z < 3.0f ? dy * (1.0f / 6.0f) : 0.0f; }
DEVICE float back_hardswish(float dy, float z) { return z <= -3.0f ? 0.0f : z < 3.0f ? dy * fmaf(z, 1.0f / 3.0f, 0.5f) : dy; }

DEVICE float back_sigmoid(float dy, float z) {
    const float s = step_sigmoid(z);
    return dy * s * (1.0f - s);
}

DEVICE float back_silu(float dy, float z) {
    const float s = step_sigmoid(z);
    return dy * s * fmaf(z, 1.0f - s, 1.0f);
}

DEVICE float back_tanh(float dy, float z) {
    const float t = tanhf(z);
    return dy * fmaf(-t, t, 1.0f);
}

DEVICE float back_gelu(float dy, float z) {
    return dy * (0.5f + 0.5f * erff(z * 0.70710678118654752f) + z * 0.3989422804014327f * __expf(-0.5f * z * z));
}

DEVICE float back_gelu_tanh(float dy, float z) {
    const float s = step_sigmoid(1.5957691216057308f * z * (1.0f + 0.044715f * z * z));
    return dy * (s + s * (1.0f - s) * z * 1.5957691216057308f * (1.0f + 0.134145f * z * z));
}

struct alignas(8) Sums { float plain, scaled; };  // of dz, and of dz * h

DEVICE Sums merged(Sums a, Sums b) { return {a.plain + b.plain, a.scaled + b.scaled}; }

#define PARAMETERS                                                                                           \
    const X *x, const Dy *dy, const float *mean, const float *rstd, const Weight *weight, const Bias *bias, \
        const Residual *residual, Out *dx, Weight *dweight, Bias *dbias, Residual *dresidual, Sums *partials

// What a thread knows of its channels, and its share of one chunk.
struct Work {
    Thread me;
    float means[WIDTH], rstds[WIDTH], gains[WIDTH], shifts[WIDTH];
    Vector<X> xs[UNROLL];
    Vector<Dy> dys[UNROLL];
    Vector<Residual> residuals[UNROLL];

    __device__ __forceinline__ Work(const float* mean, const float* rstd, const Weight* weight, const Bias* bias)
        : me(this_thread()), residuals{} {
#pragma unroll
        for (int k = 0; k < WIDTH; ++k) {
            const int channel = me.channel_of(k);
            const Index at = (Index)me.sample * GROUPS + channel / GROUP_CHANNELS;
            means[k] = mean[at], rstds[k] = rstd[at];
            gains[k] = weight_of(weight, channel) * rstds[k], shifts[k] = bias_of(bias, channel);
        }
    }

    __device__ __forceinline__ void fetch(int turn, const X* x, const Dy* dy, const Residual* residual) {
        load(xs, x, me, turn), load(dys, dy, me, turn);
        if (HAS_RESIDUAL) load(residuals, residual, me, turn);
    }

    __device__ __forceinline__ float centred(int u, int k) const { return element(xs[u], k) - means[k % WIDTH]; }

    __device__ __forceinline__ float dz(int u, int k) const {
        const float z = activation_argument(centred(u, k), gains[k % WIDTH], shifts[k % WIDTH], element(residuals[u], k));
        return BACK(element(dys[u], k), z);
    }
};

// Calls `finish(column, sums)` for each channel of the slab. `work` is left holding the last chunk.
template <class Finish>
DEVICE void add_up(Work& work, const X* x, const Dy* dy, const Residual* residual, Residual* dresidual, Sums* scratch,
                   Finish finish) {
    const Thread& me = work.me;
    Sums sums[WIDTH] = {};
#pragma unroll 1
    for (int turn = 0; turn < TURNS; ++turn) {
        work.fetch(turn, x, dy, residual);
#pragma unroll
        for (int u = 0; u < UNROLL; ++u) {
            if (!me.has(turn, u)) continue;
            float dzs[VECTOR];
            Sums row[WIDTH] = {};  // so that a long sum takes one rounding a row, not one an element
#pragma unroll
            for (int k = 0; k < VECTOR; ++k) {
                Sums& own = CHANNELS_LAST ? sums[k % WIDTH] : row[0];
                dzs[k] = work.dz(u, k);
                own = {own.plain + dzs[k], fmaf(dzs[k], work.centred(u, k), own.scaled)};
            }
            if (!CHANNELS_LAST) sums[0] = merged(sums[0], row[0]);
            if (HAS_RESIDUAL) store(dresidual + me.offset(turn, u), dzs);
        }
    }
    let_next_kernel_start();

    __shared__ Sums cells[SLOTS][SLAB];
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) cells[me.slot][me.lane * WIDTH + k] = {sums[k].plain, sums[k].scaled * work.rstds[k]};
    __syncthreads();
    merge_columns<Sums, SLAB, SLOTS>(scratch, [&](int column, int slot) { return cells[slot][column]; }, finish);
}

DEVICE void keep(Sums* partials, const Thread& me, int column, Sums total) {
    const int channel = me.first_channel + column;
    if (channel < CHANNELS) partials[((Index)me.sample * PARTS + me.part) * CHANNELS + channel] = total;
}

DEVICE void report(Weight* dweight, Bias* dbias, int channel, Sums total) {
    if (HAS_WEIGHT && channel < CHANNELS) dweight[channel] = from_float<Weight>(total.scaled);
    if (HAS_BIAS && channel < CHANNELS) dbias[channel] = from_float<Bias>(total.plain);
}

// dweight and dbias of a slab, from the partial sums of all blocks.
DEVICE void report_slab(const Thread& me, const Sums* partials, Weight* dweight, Bias* dbias, Sums* scratch) {
    merge_columns<Sums, SLAB, (i64)SAMPLES * PARTS>(
        scratch,
        [&](int column, Index block) { return partials[block * CHANNELS + min(me.first_channel + column, CHANNELS - 1)]; },
        [&](int column, Sums total) { report(dweight, dbias, me.first_channel + column, total); });
}

#if !ONE_BLOCK
KERNEL norm_sums(PARAMETERS) {
    wait_for_previous_kernel();
    __shared__ Sums scratch[THREADS];
    Work work(mean, rstd, weight, bias);
    add_up(work, x, dy, residual, dresidual, scratch, [&](int column, Sums total) { keep(partials, work.me, column, total); });
}
#elif REPORTS_LATER
KERNEL norm_parameters(PARAMETERS) {
    wait_for_previous_kernel();
    __shared__ Sums scratch[THREADS];
    report_slab(this_thread(), partials, dweight, dbias, scratch);
}
#endif

KERNEL norm_apply(PARAMETERS) {
    wait_for_previous_kernel();
    __shared__ Sums scratch[THREADS], averages[SLAB_GROUPS];
    Work work(mean, rstd, weight, bias);
    const Thread& me = work.me;
    // Where dresidual is exactly dz, reading that back spares one tensor's traffic.
    const auto fetch = [&](int turn) {
        if (READS_DZ) load(work.xs, x, me, turn), load(work.residuals, (const Residual*)dresidual, me, turn);
        else work.fetch(turn, x, dy, residual);
    };
    // With one channel to a group and one sample, a group's sums are also the parameters' gradients.
    constexpr bool GROUPS_REPORT = !ONE_BLOCK && GROUP_CHANNELS == 1 && SAMPLES == 1;
#if ONE_BLOCK
    __shared__ Sums channels[SLAB];
    add_up(work, x, dy, residual, dresidual, scratch, [&](int column, Sums total) {
        channels[column] = total;
        if (REPORTS_LATER) keep(partials, me, column, total);
        else report(dweight, dbias, me.first_channel + column, total);
    });
    const auto partial = [&](int, int channel) { return channels[channel - me.first_channel]; };
#else
    fetch(TURNS - 1);
    const auto partial = [&](int part, int channel) { return partials[((Index)me.sample * PARTS + part) * CHANNELS + channel]; };
#endif
    const auto term = [&](int column, Index number) {
        const int channel = min(me.first_group() + column, GROUPS - 1) * GROUP_CHANNELS + number % GROUP_CHANNELS;
        const Sums sums = partial(number / GROUP_CHANNELS, channel);
        const float factor = GROUP_CHANNELS > 1 ? weight_of(weight, channel) : 1.0f;  // else it is in the gain
        return Sums{sums.plain * factor, sums.scaled * factor};
    };
    merge_columns<Sums, SLAB_GROUPS, (i64)PARTS * GROUP_CHANNELS>(scratch, term, [&](int column, Sums total) {
        averages[column] = {total.plain * float(1.0 / GROUP_ELEMENTS), total.scaled * float(1.0 / GROUP_ELEMENTS)};
        if (GROUPS_REPORT && me.part == 0) report(dweight, dbias, me.first_channel + column, total);
    });
    if (!ONE_BLOCK) let_next_kernel_start();

    float offsets[WIDTH], slopes[WIDTH];
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) {
        const Sums own = averages[me.channel_of(k) / GROUP_CHANNELS - me.first_group()];
        const float factor = GROUP_CHANNELS > 1 ? work.rstds[k] : work.gains[k];
        offsets[k] = -own.plain * factor, slopes[k] = -own.scaled * factor * work.rstds[k];
    }
    // The chunks go last to first, as the last are the likeliest to be in a cache still.
#pragma unroll 1
    for (int turn = TURNS - 1; turn >= 0; --turn) {
#pragma unroll
        for (int u = 0; u < UNROLL; ++u) {
            float values[VECTOR];
#pragma unroll
            for (int k = 0; k < VECTOR; ++k) {
                const int c = k % WIDTH;
                const float dz = READS_DZ ? element(work.residuals[u], k) : work.dz(u, k);
                values[k] = fmaf(dz, work.gains[c], fmaf(work.centred(u, k), slopes[c], offsets[c]));
            }
            if (me.has(turn, u)) store(dx + me.offset(turn, u), values);
        }
        if (turn) fetch(turn - 1);
    }
    // The same for every thread of a block.
    if (!ONE_BLOCK && !GROUPS_REPORT && (HAS_WEIGHT || HAS_BIAS) && me.sample == 0 && me.part == PARTS - 1)
        report_slab(me, partials, dweight, dbias, scratch);
}
