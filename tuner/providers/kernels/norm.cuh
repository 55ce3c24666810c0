// What the forward and backward norm kernels share. Follows common.cuh, activations.cuh and the prelude.
//
// A row is one access of VECTOR elements. Channels-last those are of WIDTH = VECTOR channels, and
// channels-first of WIDTH = 1 channel. A thread keeps to its channels, and a block to a SLAB of them in one
// sample. The sample's ROWS are cut into chunks, which PARTS blocks take in turn. Of each chunk a thread
// takes UNROLL rows, SLOTS apart.
//
// Every sum has a fixed order, every loop a constant bound, and every thread reaches every barrier.

constexpr int THREADS = LANES * SLOTS;
constexpr int WIDTH = CHANNELS_LAST ? VECTOR : 1;
constexpr int SLAB = LANES * WIDTH;
constexpr int SLABS = (CHANNELS + SLAB - 1) / SLAB;
constexpr int CHUNK = SLOTS * UNROLL;
constexpr int TURNS = (ROWS + (i64)CHUNK * PARTS - 1) / ((i64)CHUNK * PARTS);
constexpr int GROUP_CHANNELS = CHANNELS / GROUPS;
// The most groups that a slab can have channels of.
constexpr int SLAB_GROUPS = SLAB % GROUP_CHANNELS == 0   ? SLAB / GROUP_CHANNELS
                            : GROUP_CHANNELS % SLAB == 0 ? 1
                                                         : (SLAB + GROUP_CHANNELS - 2) / GROUP_CHANNELS + 1;

// Without RESIDENT the compiler saves registers by holding back some of a chunk's loads.
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)

// As words, which keeps a vector of 16-bit elements in half as many registers.
template <class T, int BYTES = VECTOR * sizeof(T)> struct alignas(BYTES) Vector { u32 words[BYTES / 4]; };
template <class T> struct Vector<T, 2> { u16 words[1]; };

template <class T> DEVICE float element(const Vector<T>& vector, int k) {
    if constexpr (sizeof(T) == 4) return __uint_as_float(vector.words[k]);
    else return to_float(T{u16(vector.words[k / 2] >> k % 2 * 16)});
}

DEVICE u32 pair(float16, float low, float high) { return float16_pair(low, high); }
DEVICE u32 pair(bfloat16, float low, float high) { return bfloat16_pair(low, high); }

template <class T> DEVICE void store(T* address, const float (&values)[VECTOR]) {
    if constexpr (VECTOR == 1) {
        *address = from_float<T>(values[0]);
    } else {
        Vector<T> vector;
#pragma unroll
        for (int k = 0; k < VECTOR * sizeof(T) / 4; ++k) {
            if constexpr (sizeof(T) == 4) vector.words[k] = __float_as_uint(values[k]);
            else vector.words[k] = pair(T{}, values[2 * k], values[2 * k + 1]);
        }
        *(Vector<T>*)address = vector;
    }
}

struct Thread {
    int lane, slot, part, sample;
    int first_channel;  // of the block
    int channel;        // its own first

    __device__ __forceinline__ bool is_active() const { return CHANNELS % SLAB == 0 || channel < CHANNELS; }

    __device__ __forceinline__ Index row(int turn, int u) const {
        return ((Index)turn * PARTS + part) * CHUNK + u * SLOTS + slot;
    }

    __device__ __forceinline__ bool has(int turn, int u) const {
        return is_active() && (ROWS % ((i64)CHUNK * PARTS) == 0 || row(turn, u) < ROWS);
    }

    __device__ __forceinline__ Index offset(int turn, int u) const {
        const Index at = row(turn, u);
        if (CHANNELS_LAST) return ((Index)sample * ROWS + at) * CHANNELS + channel;
        constexpr Index RUN = PIXELS / VECTOR + CHANNELS_LAST;  // the rows of one item; never 0
        const Index item = RUN == ROWS ? sample : at / RUN;
        return (item * CHANNELS + channel) * PIXELS + (RUN == ROWS ? at : at % RUN) * VECTOR;
    }

    // The channel of its k-th column; some valid one for a thread that is not active.
    __device__ __forceinline__ int channel_of(int k) const { return (is_active() ? channel : first_channel) + k; }

    __device__ __forceinline__ int first_group() const { return first_channel / GROUP_CHANNELS; }
};

// Neighbouring threads and blocks take neighbouring memory.
DEVICE Thread this_thread() {
    const u32 thread = threadIdx.x, block = blockIdx.x;
    const int lane = CHANNELS_LAST ? thread % LANES : thread / SLOTS;
    const int slot = CHANNELS_LAST ? thread / LANES : thread % SLOTS;
    const int first_channel = block % SLABS * SLAB;
    const int part = block / SLABS % PARTS, sample = block / SLABS / PARTS;
    return {lane, slot, part, sample, first_channel, first_channel + lane * WIDTH};
}

// A thread's share of a chunk. Rows that it lacks are zero.
template <class T> DEVICE void load(Vector<T> (&rows)[UNROLL], const T* tensor, const Thread& me, int turn) {
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
        rows[u] = {};
        if (me.has(turn, u)) rows[u] = *(const Vector<T>*)(tensor + me.offset(turn, u));
    }
}

DEVICE float weight_of(const Weight* weight, int channel) { return HAS_WEIGHT ? to_float(weight[channel]) : 1.0f; }
DEVICE float bias_of(const Bias* bias, int channel) { return HAS_BIAS ? to_float(bias[channel]) : 0.0f; }

// Both passes compute it by this, so that they agree on which side of zero it is.
DEVICE float activation_argument(float centred, float gain, float shift, float residual) {
    const float normalised = fmaf(centred, gain, shift);
    return HAS_RESIDUAL ? normalised + residual : normalised;
}

// Calls `finish(column, total)` once for each column, with the merge of its `term(column, 0 .. TERMS - 1)`.
// All threads call it. `T{}` is an empty total. What `finish` writes can be read as soon as this returns.
template <class T, int COLUMNS, i64 TERMS, class Term, class Finish>
DEVICE void merge_columns(T* scratch, Term term, Finish finish) {
    constexpr int ROOM = THREADS > COLUMNS ? THREADS / COLUMNS : 1;
    constexpr int TEAM = TERMS <= 4 ? 1 : ROOM < TERMS ? ROOM : TERMS;  // the threads that share a column
    constexpr int RADIX = 8;
    const int member = TEAM == 1 ? 0 : threadIdx.x / COLUMNS;
    const auto own_terms = [&](int column) {
        T total = {};
#pragma unroll 4
        for (Index number = member; number < TERMS; number += TEAM) total = merged(total, term(column, number));
        return total;
    };
    if constexpr (TEAM == 1) {
#pragma unroll 1
        for (int column = threadIdx.x; column < COLUMNS; column += THREADS) finish(column, own_terms(column));
    } else {
        const int column = threadIdx.x % COLUMNS;
        T total = {};
        if (member < TEAM) total = own_terms(column);
#pragma unroll
        for (int left = TEAM; left > 1; left = (left + RADIX - 1) / RADIX) {
            // Those that stay read only what the others write, and those write only once.
            const int staying = (left + RADIX - 1) / RADIX;
            if (member >= staying && member < left) scratch[threadIdx.x] = total;
            __syncthreads();
            if (member < staying) {
#pragma unroll
                for (int k = 1; k < RADIX; ++k)
                    if (member + k * staying < left) total = merged(total, scratch[threadIdx.x + k * staying * COLUMNS]);
            }
        }
        if (member == 0) finish(column, total);
    }
    __syncthreads();
}
