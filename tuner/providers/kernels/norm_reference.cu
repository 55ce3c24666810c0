// Test data for a norm, and its outputs in float64. Follows verify.cu and reference.cu.
//
// It is the definition, summed with atomics: it shares no arithmetic with the kernels that it judges.

enum NormPass : i64 { SPREAD, CLEAR_KINKS, MEANS, VARIANCES, FORWARD, GRADIENT_SUMS, BACKWARD };

// Indexed in logical order. `array.data` is null for one that the problem lacks.
struct Input {
    Array array;
    Layout layout;
};

// As in `Expected`. `layout` gives the place of an element. `values` is null for one that the problem lacks.
struct Output {
    double* values;
    float* scales;
    double mean_share;  // the error that a float32 mean may have, of its size, over this output's bound
    Layout layout;
};

struct GroupSums { double mean, variance, plain, scaled, size; };

struct NormJob {
    NormPass pass;
    i64 items, channels, pixels, groups, over_batch, run;  // a thread takes a run of one channel's pixels
    double eps, count;
    i64 activation;  // a Kind, or -1
    double value, upper;  // the slope, or the bounds
    Input x, dy, mean, rstd, weight, bias, residual;
    u64 seed;
    double centre, size;  // of the data that SPREAD makes
    GroupSums* sums;
    Output out, means, rstds, variances, dweight, dbias, dresidual;
};

// Not inlined, since every worker compiles this file.
static __device__ __attribute__((noinline)) i64 place(const Layout& layout, i64 index) { return offset_of(layout, index); }

static __device__ __attribute__((noinline)) double read(const Input& input, i64 index, double absent = 0) {
    return input.array.data ? load_operand(input.array, place(input.layout, index)) : absent;
}

static __device__ __attribute__((noinline)) double activated(i64 kind, double z, double value, double upper) {
    return kind < 0 ? z : apply(Kind(kind), z, value, upper);
}

// How far z is from the nearest place where the activation's slope may jump.
DEVICE double to_kink(const NormJob& job, double z) {
    if (job.activation == CLAMP) return fmin(fabs(z - job.value), fabs(z - job.upper));
    if (job.activation == HARDSIGMOID || job.activation == HARDSWISH) return fabs(fabs(z) - 3);
    return job.activation == RELU6 ? fmin(fabs(z), fabs(z - 6)) : fabs(z);
}

// `moved` is how far the value would move if the mean were off by its whole size.
DEVICE void expect(const Output& output, i64 index, double value, double scale, double moved) {
    if (!output.values) return;
    const i64 at = place(output.layout, index);
    output.values[at] = value, output.scales[at] = scale + moved * output.mean_share;
}

DEVICE void expect_more(const Output& output, i64 index, double value, double scale, double moved) {
    if (!output.values) return;
    atomicAdd(output.values + index, value);
    atomicAdd(output.scales + index, float(scale + moved * output.mean_share));
}

extern "C" __global__ void norm_pass(const __grid_constant__ NormJob job) {
    constexpr double KINK = 0x1p-6, STEP = 0x1p-16;
    const i64 runs = (job.pixels + job.run - 1) / job.run;
    FOR_EACH(task, job.items * runs * job.channels) {
        const i64 channel = task % job.channels, start = task / job.channels % runs * job.run;
        const i64 item = task / job.channels / runs, first = (item * job.channels + channel) * job.pixels;
        const i64 group = (job.over_batch ? 0 : item) * job.groups + channel / (job.channels / job.groups);
        const i64 end = first + (start + job.run < job.pixels ? start + job.run : job.pixels);
        if (job.pass == SPREAD) {
            // Each group gets its own mean and spread. A given mean is off centre, so that no term of dx vanishes.
            const double own_size = job.size * (1 + (i64)draw(job.seed, 2 * group) * 0x1p-64);
            const double own_centre = job.centre + job.size * ((i64)draw(job.seed, 2 * group + 1) * 0x1p-63);
#pragma unroll 1
            for (i64 index = first + start; index < end; ++index)
                store_operand(job.x.array, place(job.x.layout, index), own_centre + own_size * read(job.x, index));
            if (job.dy.array.data) {
                store_operand(job.mean.array, group, own_centre - own_size / 2);
                store_operand(job.rstd.array, group, 1 / own_size);
            }
            continue;
        }
        GroupSums* const sums = job.sums + group;
        const bool is_summed = job.pass == VARIANCES || job.pass == FORWARD;
        const double mean = read(job.mean, group, is_summed ? sums->mean : 0);
        const double rstd = job.pass == FORWARD ? 1 / sqrt(sums->variance + job.eps) : read(job.rstd, group);
        const double weight = read(job.weight, channel, 1), bias = read(job.bias, channel);
        const double offset = fabs(mean) * rstd;
        const double steepest = job.activation == LEAKY_RELU ? fmax(fabs(job.value), 1) : job.activation == HARDSWISH ? 1.5 : 1;
        double total = 0, scaled = 0, size = 0, scaled_size = 0;
#pragma unroll 1
        for (i64 index = first + start; index < end; ++index) {
            const double centred = read(job.x, index) - mean;
            if (job.pass == MEANS || job.pass == VARIANCES) {
                total += job.pass == MEANS ? centred : centred * centred;
                continue;
            }
            const double h = centred * rstd, reach = fmax(fabs(h), 1);
            const double residual = read(job.residual, index), z = h * weight + bias + residual;
            if (job.pass == CLEAR_KINKS) {
                // Rounding decides which slope such an element gets, so it must not matter.
                if (to_kink(job, z) < KINK) store_operand(job.dy.array, place(job.dy.layout, index), 0);
            } else if (job.pass == FORWARD) {
                const double terms = fmax(fabs(weight) * reach, fmax(fabs(bias), fabs(residual)));
                const double least = job.activation >= SIGMOID ? 0.5 : 0;  // as in apply_step
                expect(job.out, index, activated(job.activation, z, job.value, job.upper), fmax(terms * steepest, least),
                       fabs(weight) * reach * steepest * offset);
            } else {
                const double rise = activated(job.activation, z + STEP, job.value, job.upper) -
                                    activated(job.activation, z - STEP, job.value, job.upper);
                const double dy = read(job.dy, index), dz = dy * rise / (2 * STEP);
                const double dz_size = fabs(dy) * steepest;
                total += dz, scaled += dz * h, size += dz_size, scaled_size += dz_size * reach;
                if (job.pass == BACKWARD) {
                    const double dx = rstd * (weight * dz - sums->plain - h * sums->scaled);
                    const double terms = rstd * fmax(fabs(weight) * dz_size, sums->size * reach);
                    expect(job.out, index, dx, terms, terms * offset);
                    expect(job.dresidual, index, dz, dz_size, dz_size * offset);
                }
            }
        }
        if (job.pass == MEANS) atomicAdd(&sums->mean, total / job.count);
        if (job.pass == VARIANCES) atomicAdd(&sums->variance, total / job.count);
        if (job.pass == FORWARD && start == 0) {
            const double unbiased = sums->variance * job.count / fmax(job.count - 1, 1);
            expect(job.means, group, mean, sqrt(sums->variance), 0);
            expect(job.rstds, group, rstd, 0, rstd * offset);
            expect(job.variances, group, unbiased, 0, 4 * sqrt(unbiased) * fabs(mean));
        }
        if (job.pass == GRADIENT_SUMS) {
            atomicAdd(&sums->plain, weight * total / job.count);
            atomicAdd(&sums->scaled, weight * scaled / job.count);
            atomicAdd(&sums->size, fabs(weight) * scaled_size / job.count);
            // On this data the sums come to about a quarter of their terms' sizes.
            expect_more(job.dweight, channel, scaled, scaled_size / 4, scaled_size * offset);
            expect_more(job.dbias, channel, total, size / 4, size * offset);
        }
    }
}
