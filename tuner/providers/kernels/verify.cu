// Random data, comparison and hashing. Follows common.cuh.
//
// Shapes and dtypes are arguments, so that this is compiled once. Each kernel runs in any number of blocks
// of THREADS threads, and takes one struct of 8-byte fields that tuner/measure packs in the same order.

constexpr int THREADS = 256;
constexpr int MAX_RANK = 8;
constexpr unsigned char POISON = 0xff;

enum Dtype : i64 { FLOAT16, BFLOAT16, FLOAT32, FLOAT64, INT8, FLOAT8_E4M3FN, FLOAT8_E5M2, INT32 };

struct Array {
    void* data;
    Dtype dtype;
};

// Axes from the innermost outwards.
struct Layout {
    i64 rank, size[MAX_RANK], stride[MAX_RANK];
};

#define FOR_EACH(index, count) \
    for (i64 index = (i64)blockIdx.x * THREADS + threadIdx.x; index < (count); index += (i64)gridDim.x * THREADS)

DEVICE int item_bytes(Dtype dtype) { return dtype < FLOAT32 ? 2 : dtype == FLOAT32 || dtype == INT32 ? 4 : 1; }

// Copies of such a function at each use would add much to the compile, which every first search waits for.
#define CALLED static __device__ __attribute__((noinline))

CALLED float load_quantised(const void* data, Dtype dtype, i64 offset) {
    if (dtype == INT32) return ((const int32*)data)[offset];
    const uint8 byte = ((const uint8*)data)[offset];
    if (dtype == INT8) return int8(byte);
    return dtype == FLOAT8_E5M2 ? to_float(float8_e5m2{byte}) : to_float(float8_e4m3fn{byte});
}

DEVICE float load_operand(const Array& array, i64 offset) {
    if (array.dtype == FLOAT32) return ((const float*)array.data)[offset];
    if (array.dtype >= INT8) return load_quantised(array.data, array.dtype, offset);
    const u16 bits = ((const u16*)array.data)[offset];
    return array.dtype == FLOAT16 ? to_float(float16{bits}) : to_float(bfloat16{bits});
}

DEVICE i64 offset_of(const Layout& layout, u64 index) {
    i64 offset = 0;
#pragma unroll 1
    for (int axis = 0; axis < layout.rank; ++axis) {
        const u64 rest = index / layout.size[axis];
        offset += (index - rest * layout.size[axis]) * layout.stride[axis];
        index = rest;
    }
    return offset;
}

// The inverse of `offset_of` for axes that nest; -1 in a gap.
DEVICE i64 index_at(const Layout& layout, u64 offset) {
    if (layout.rank == 1 && layout.stride[0] == 1) return offset;
    i64 index = 0;
#pragma unroll 1
    for (int axis = layout.rank - 1; axis >= 0; --axis) {
        const i64 digit = offset / layout.stride[axis];
        if (digit >= layout.size[axis]) return -1;
        offset -= digit * layout.stride[axis];
        index = index * layout.size[axis] + digit;
    }
    return offset ? -1 : index;
}

// SplitMix64's finaliser: a bijection in which each bit stirs all others.
DEVICE u64 mix(u64 x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ x >> 27) * 0x94d049bb133111ebull;
    return x ^ x >> 31;
}

DEVICE u64 draw(u64 seed, u64 counter) { return mix(mix(seed) + (counter + 1) * 0x9e3779b97f4a7c15ull); }

// Every thread of the block must call this.
template <class T> DEVICE void add_up(T* total, T value) {
    __shared__ T partial[THREADS];
    partial[threadIdx.x] = value;
#pragma unroll 1
    for (u32 half = THREADS / 2; half; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) partial[threadIdx.x] += partial[threadIdx.x + half];
    }
    if (threadIdx.x == 0) atomicAdd(total, partial[0]);
    __syncthreads();
}

DEVICE void store_operand(const Array& array, i64 offset, float value) {
    if (array.dtype == FLOAT32)
        ((float*)array.data)[offset] = value;
    else if (array.dtype == INT32)
        ((int32*)array.data)[offset] = from_float<int32>(value);
    else if (array.dtype == INT8)
        ((int8*)array.data)[offset] = from_float<int8>(value);
    else if (array.dtype == FLOAT8_E4M3FN)
        ((float8_e4m3fn*)array.data)[offset] = from_float<float8_e4m3fn>(value);
    else if (array.dtype == FLOAT8_E5M2)
        ((float8_e5m2*)array.data)[offset] = from_float<float8_e5m2>(value);
    else
        ((u16*)array.data)[offset] = array.dtype == FLOAT16 ? float16_bits(value) : bfloat16_bits(value);
}

struct Fill {
    Array array;
    i64 count;
    u64 seed;
    double bound, centre;
    Layout layout;
};

// A value depends on its offset alone, so indices that share an element agree on it.
extern "C" __global__ void fill_random(const Fill job) {
    FOR_EACH(index, job.count) {
        const i64 offset = offset_of(job.layout, index);
        store_operand(job.array, offset, (double)(i64)draw(job.seed, offset) * 0x1p-63 * job.bound + job.centre);
    }
}

// An element's partner has each digit reflected within its run of `length`, keeping its remainder by `period`.
struct FillIntegers {
    Array array;
    i64 count;
    u64 seed, choices;
    i64 least;
    enum : i64 { ALONE, LESS_PARTNER, MIRRORED } pairing;
    double step;
    i64 rank;
    struct {
        i64 size, stride, length, period;
    } axes[MAX_RANK];
};

// Whole multiples of `step`: `least` plus a draw below `choices`, perhaps less the partner's draw. Where they
// are mirrored, the later of two partners is the earlier's negative.
extern "C" __global__ void fill_integers(const FillIntegers job) {
    FOR_EACH(index, job.count) {
        i64 offset = 0, partner = 0, rest = index;
#pragma unroll 1
        for (int axis = 0; axis < job.rank; ++axis) {
            const auto [size, stride, length, period] = job.axes[axis];
            const i64 digit = rest % size, place = digit % length;
            offset += digit * stride;
            partner += (digit - place + place % period + (length - 1 - place) / period * period) * stride;
            rest /= size;
        }
        const i64 own = draw(job.seed, offset) % job.choices, other = draw(job.seed, partner) % job.choices;
        i64 value = job.least + own - (job.pairing == FillIntegers::LESS_PARTNER ? other : 0);
        if (job.pairing == FillIntegers::MIRRORED && offset >= partner) value = offset > partner ? -job.least - other : 0;
        store_operand(job.array, offset, value * job.step);
    }
}

struct Hash {
    u64* total;
    const u64* words;
    i64 count;
    u64 seed;
};

extern "C" __global__ void hash_words(const Hash job) {
    u64 sum = 0;
    FOR_EACH(index, job.count) sum += mix(job.words[index] ^ draw(job.seed, index));
    add_up(job.total, sum);
}

struct Measure {
    double* totals;  // the sum of squares, and how many values are not zero
    Array array;
    i64 count;
};

extern "C" __global__ void measure(const Measure job) {
    double squares = 0, nonzero = 0;
    FOR_EACH(index, job.count) {
        const double value =
            job.array.dtype == FLOAT64 ? ((const double*)job.array.data)[index] : load_operand(job.array, index);
        squares += value * value;
        nonzero += value != 0;
    }
    add_up(job.totals, squares);
    add_up(job.totals + 1, nonzero);
}

struct Findings {
    double squares, not_finite, wrong, lost_nans, gaps, output_guards, workspace_guards;
};

struct Guarded {
    const unsigned char* data;
    i64 size_bytes;
};

struct Compare {
    Findings* findings;
    Array output;
    i64 span;
    const double* values;
    const float* scales;  // null where `unit` serves for every element
    double unit, bound, smallest, largest;
    i64 rounds_once;  // the result must be the rounding of a value within the bound, which is no part of that
    Layout layout;
    i64 guard_bytes;
    Guarded output_bytes, workspace;
};

DEVICE void count(double* total, i64 found) {
    if (found) atomicAdd(total, (double)found);
}

DEVICE i64 touched(const Guarded& buffer, i64 guard_bytes) {
    i64 found = 0;
    FOR_EACH(index, guard_bytes)
        found += (buffer.data[-1 - index] != POISON) + (buffer.data[buffer.size_bytes + index] != POISON);
    return found;
}

// What the output holds for a result. It shares no code with the conversions of the kernels that it judges.
CALLED double stored(Dtype dtype, double largest, double value) {
    if (dtype == INT32) return value;
    if (dtype == INT8) return fmin(fmax(rint(value), -128.0), 127.0);
    const int fraction = dtype == FLOAT32 ? 23 : dtype == FLOAT16 ? 10 : dtype == BFLOAT16 ? 7 : dtype == FLOAT8_E5M2 ? 2 : 3;
    const int least_exponent = dtype == FLOAT8_E4M3FN ? -6 : dtype == FLOAT8_E5M2 || dtype == FLOAT16 ? -14 : -126;
    int exponent;
    frexp(value, &exponent);
    const double step = ldexp(1.0, max(exponent - 1, least_exponent) - fraction), nearest = rint(value / step) * step;
    if (fabs(nearest) <= largest) return nearest;
    return copysign(dtype >= INT8 ? largest : __uint_as_float(0x7f800000u), value);
}

extern "C" __global__ void compare(const Compare job) {
    double squares = 0;
    i64 not_finite = 0, wrong = 0, lost_nans = 0, gaps = 0;
    FOR_EACH(offset, job.span) {
        const i64 index = index_at(job.layout, offset);
        if (index < 0) {
            const int bytes = item_bytes(job.output.dtype);
            gaps += bytes == 4   ? ((const u32*)job.output.data)[offset] != 0xffffffffu
                    : bytes == 2 ? ((const u16*)job.output.data)[offset] != 0xffffu
                                 : ((const uint8*)job.output.data)[offset] != POISON;
            continue;
        }
        const double value = job.values[index];
        const double found =
            job.output.dtype == INT32 ? double(((const int32*)job.output.data)[offset]) : load_operand(job.output, offset);
        if (value != value) {
            lost_nans += job.output.dtype == INT8 ? found != 0 : found == found;
            continue;
        }
        const double allowed = job.bound * (fabs(value) + (job.scales ? job.scales[index] : job.unit));
        if (job.rounds_once) {
            const auto round = [&](double x) { return stored(job.output.dtype, job.largest, x); };
            const double nearest = round(value), slack = allowed + job.smallest;
            if (found == nearest) continue;
            const bool may_be = round(value - slack) <= found && found <= round(value + slack);
            if (found - found != 0 && !may_be) ++not_finite;
            else wrong += !may_be;
            // The error is how far the value had to move to be rounded the other way.
            const double moved = value - (found + nearest) / 2;
            if (moved - moved == 0) squares += moved * moved;
            continue;
        }
        // Infinity stands for everything past the dtype's range, and underflow loses its smallest step.
        const bool overflowed = fabs(found) > job.largest;
        const double meant = overflowed ? copysign(fmax(fabs(value), job.largest), found) : found;
        const double distance = fabs(meant - value) - job.smallest;
        if (distance != distance || (overflowed && distance > allowed)) {
            ++not_finite;
        } else if (distance > 0) {
            squares += distance * distance;
            wrong += distance > allowed;
        }
    }
    add_up(&job.findings->squares, squares);
    count(&job.findings->not_finite, not_finite);
    count(&job.findings->wrong, wrong);
    count(&job.findings->lost_nans, lost_nans);
    count(&job.findings->gaps, gaps);
    count(&job.findings->output_guards, touched(job.output_bytes, job.guard_bytes));
    count(&job.findings->workspace_guards, touched(job.workspace, job.guard_bytes));
}
