// The float64 reference of any problem. Follows verify.cu, and keeps its conventions.

constexpr int TILE = 64;   // rows and columns of the result that a block computes
constexpr int DEPTH = 16;  // terms of the sum that are in shared memory at once
constexpr int SIDE = 16;   // the block as a square of threads
constexpr int EACH = TILE / SIDE;
constexpr int MAX_AXES = 6;
constexpr int SPATIAL = 3;

// What an index moves: an offset in each tensor, and the position in a convolution's image.
enum Field { IN_A, IN_B, IN_C, POSITION, FIELDS = POSITION + SPATIAL };

// An index made of axes, innermost first.
struct Space {
    i64 count, rank;
    struct {
        i64 size, step[FIELDS];
    } axes[MAX_AXES];
};

// C[group, row, column] += A[group, row, term] * B[group, term, column], where the image is A or C and
// positions outside it are left out.
struct Contract {
    Array a, b;
    double* c;
    Space groups, rows, columns, terms;
    i64 image;                                  // IN_A or IN_C
    i64 corner[FIELDS];                         // where the padding begins
    u64 extent[SPATIAL];                        // of the image
    i64 a_along_terms, b_along_terms;           // which way neighbouring threads read neighbouring memory
    i64 row_tiles, column_tiles, chunk, tasks;  // a task is `chunk` terms of one tile, or of THREADS results
    i64 inner_groups;                           // how many groups lie closer together than rows and columns
};

template <int SLOTS> DEVICE void locate(const Space& space, u64 index, i64 (&table)[FIELDS][SLOTS], int slot) {
    i64 place[FIELDS] = {};
#pragma unroll 1
    for (int axis = 0; axis < space.rank; ++axis) {
        const u64 rest = index / space.axes[axis].size;
        const i64 digit = index - rest * space.axes[axis].size;
#pragma unroll
        for (int field = 0; field < FIELDS; ++field) place[field] += digit * space.axes[axis].step[field];
        index = rest;
    }
#pragma unroll
    for (int field = 0; field < FIELDS; ++field) table[field][slot] = place[field];
}

template <int ROWS, int SLOTS>
DEVICE bool inside(const Contract& job, const i64 (&rows)[FIELDS][ROWS], int row, const i64 (&others)[FIELDS][SLOTS],
                   int other) {
    bool result = true;
#pragma unroll
    for (int field = POSITION; field < FIELDS; ++field)
        result &= (u64)(job.corner[field] + rows[field][row] + others[field][other]) < job.extent[field - POSITION];
    return result;
}

DEVICE int at_most(int limit, i64 value) { return value < limit ? (int)value : limit; }

extern "C" __global__ void __launch_bounds__(THREADS, 2) contract(const Contract job) {
    __shared__ i64 group[FIELDS][1], rows[FIELDS][TILE], columns[FIELDS][TILE], terms[FIELDS][THREADS];
    __shared__ double a_tile[DEPTH][TILE + 1], b_tile[DEPTH][TILE + 1];
    // A thread's columns are neighbours, so that whole warps rest when there are few, as in a depthwise layer.
    const int thread = threadIdx.x, my_row = thread % SIDE, my_column = thread / SIDE * EACH;

    for (u64 task = blockIdx.x; task < (u64)job.tasks; task += gridDim.x) {
        // Blocks that run together take different groups, which keeps their atomic adds apart.
        const u64 in_group = task / job.groups.count, in_column = in_group / job.column_tiles;
        const i64 first_column = in_group % job.column_tiles * TILE, first_row = in_column % job.row_tiles * TILE;
        const i64 begin = in_column / job.row_tiles * job.chunk;
        const i64 end = begin + job.chunk < job.terms.count ? begin + job.chunk : job.terms.count;
        const int row_count = at_most(TILE, job.rows.count - first_row);
        const int column_count = at_most(TILE, job.columns.count - first_column);

        __syncthreads();
        if (thread < TILE)
            locate(job.rows, first_row + thread, rows, thread);
        else if (thread < 2 * TILE)
            locate(job.columns, first_column + thread - TILE, columns, thread - TILE);
        else if (thread == 2 * TILE)
            locate(job.groups, task % job.groups.count, group, 0);

        double sums[EACH][EACH] = {};
        for (i64 first_term = begin; first_term < end; first_term += DEPTH) {
            // Divisions are slow, so all threads share them, for many tiles ahead.
            const int slot = (u64)(first_term - begin) % THREADS, depth = at_most(DEPTH, end - first_term);
            if (slot == 0 && first_term + thread < end) locate(job.terms, first_term + thread, terms, thread);
            __syncthreads();

#pragma unroll
            for (int part = 0; part < TILE * DEPTH / THREADS; ++part) {
                const u32 cell = part * THREADS + thread;
                const int row = job.a_along_terms ? cell / DEPTH : cell % TILE;
                const int a_term = job.a_along_terms ? cell % DEPTH : cell / TILE;
                const int column = job.b_along_terms ? cell / DEPTH : cell % TILE;
                const int b_term = job.b_along_terms ? cell % DEPTH : cell / TILE;
                float a = 0, b = 0;
                if (row < row_count && a_term < depth &&
                    (job.image != IN_A || inside(job, rows, row, terms, slot + a_term)))
                    a = load_operand(job.a, job.corner[IN_A] + group[IN_A][0] + rows[IN_A][row] +
                                                terms[IN_A][slot + a_term]);
                if (column < column_count && b_term < depth)
                    b = load_operand(job.b, group[IN_B][0] + columns[IN_B][column] + terms[IN_B][slot + b_term]);
                a_tile[a_term][row] = a;
                b_tile[b_term][column] = b;
            }
            __syncthreads();

            if (my_column >= column_count) continue;
#pragma unroll 2
            for (int term = 0; term < depth; ++term)
#pragma unroll
                for (int i = 0; i < EACH; ++i)
#pragma unroll
                    for (int j = 0; j < EACH; ++j)
                        sums[i][j] += a_tile[term][my_row + i * SIDE] * b_tile[term][my_column + j];
        }

#pragma unroll
        for (int i = 0; i < EACH; ++i)
#pragma unroll
            for (int j = 0; j < EACH; ++j) {
                const int row = my_row + i * SIDE, column = my_column + j;
                if (row < row_count && column < column_count &&
                    (job.image != IN_C || inside(job, rows, row, columns, column)))
                    atomicAdd(job.c + (job.corner[IN_C] + group[IN_C][0] + rows[IN_C][row] + columns[IN_C][column]),
                              sums[i][j]);
            }
    }
}

// The same where a tile would be nearly empty, as in a depthwise layer: each thread has a result of its own.
extern "C" __global__ void __launch_bounds__(THREADS) contract_thin(const Contract job) {
    __shared__ i64 terms[FIELDS][THREADS];
    const u64 results = job.groups.count * job.rows.count * job.columns.count;
    const u64 per_chunk = (results + THREADS - 1) / THREADS;

    for (u64 task = blockIdx.x; task < (u64)job.tasks; task += gridDim.x) {
        const u64 result = task % per_chunk * THREADS + threadIdx.x, outer = result / job.inner_groups;
        const u64 line = outer / job.columns.count;
        const i64 begin = task / per_chunk * job.chunk;
        const i64 end = begin + job.chunk < job.terms.count ? begin + job.chunk : job.terms.count;
        i64 group[FIELDS][1], row[FIELDS][1], column[FIELDS][1];
        locate(job.groups, line / job.rows.count * job.inner_groups + result % job.inner_groups, group, 0);
        locate(job.rows, line % job.rows.count, row, 0);
        locate(job.columns, outer % job.columns.count, column, 0);
        const bool wanted = result < results && (job.image != IN_C || inside(job, row, 0, column, 0));
        const i64 in_a = job.corner[IN_A] + group[IN_A][0] + row[IN_A][0], in_b = group[IN_B][0] + column[IN_B][0];

        double sum = 0;
        for (i64 first_term = begin; first_term < end; first_term += THREADS) {
            __syncthreads();
            if (first_term + threadIdx.x < end) locate(job.terms, first_term + threadIdx.x, terms, threadIdx.x);
            __syncthreads();
            const int count = wanted ? at_most(THREADS, end - first_term) : 0;
            for (int term = 0; term < count; ++term)
                if (job.image != IN_A || inside(job, row, 0, terms, term))
                    sum += (double)load_operand(job.a, in_a + terms[IN_A][term]) *
                           load_operand(job.b, in_b + terms[IN_B][term]);
        }
        if (wanted) atomicAdd(job.c + (job.corner[IN_C] + group[IN_C][0] + row[IN_C][0] + column[IN_C][0]), sum);
    }
}

enum Kind : i64 { ADD, MUL, SCALE, RELU, LEAKY_RELU, CLAMP, RELU6, HARDSIGMOID, HARDSWISH, ADD_SCALED, ROUND,
                  GELU, GELU_TANH, SILU, SIGMOID, TANH };

DEVICE double clamped(double x, double low, double high) { return x < low ? low : x > high ? high : x; }

// `factor` is the step's operand, value or lower bound. `upper` is its upper bound, or its operand's scale.
DEVICE double apply(Kind kind, double x, double factor, double upper = 0) {
    switch (kind) {
        case ADD: return x + factor;
        case ADD_SCALED: return x + factor * upper;
        case ROUND: return rint(x);
        case MUL:
        case SCALE: return x * factor;
        case RELU: return x < 0 ? 0 : x;
        case LEAKY_RELU: return x > 0 ? x : x * factor;
        case CLAMP: return clamped(x, factor, upper);
        case RELU6: return clamped(x, 0, 6);
        case HARDSIGMOID: return clamped(x + 3, 0, 6) / 6;
        case HARDSWISH: return x * (clamped(x + 3, 0, 6) / 6);
        case GELU: return x / 2 * (1 + erf(x * 0.7071067811865476));
        default: break;
    }
    // The rest are all the logistic function, which is long to compile.
    const double argument = kind == GELU_TANH ? 1.5957691216057308 * (x + 0.044715 * x * x * x)
                            : kind == TANH    ? 2 * x
                                              : x;
    const double logistic = 1 / (1 + exp(-argument));
    return kind == SIGMOID ? logistic : kind == TANH ? 2 * logistic - 1 : x * logistic;
}

struct Step {
    double* values;
    float* scales;
    i64 count;
    double unit;  // the scale of every element before the first step; 0 afterwards
    double bound;
    Kind kind;
    double value, upper;
    Array operand;
    Layout layout;
};

// One step of the epilogue. An element's scale is the size to which its honest error is proportional: it
// is how far the step moves when its input is off by as much as `bound` allows.
extern "C" __global__ void apply_step(const Step job) {
    FOR_EACH(index, job.count) {
        const double x = job.values[index];
        const double factor = job.operand.data ? load_operand(job.operand, offset_of(job.layout, index)) : job.value;
        const double slack = job.bound * fmax(job.unit ? job.unit : job.scales[index], fabs(x));
        double y = 0, moved = 0;
#pragma unroll 1
        for (int probe = 0; probe < 3; ++probe) {
            const double near = apply(job.kind, probe == 0 ? x : probe == 1 ? x - slack : x + slack, factor, job.upper);
            if (probe == 0) y = near;
            moved = fmax(moved, fabs(near - y));
        }
        // Engines build these from 1 + tanh or 1 + erf, whose error stays where the function flattens out.
        const double least = job.kind >= SIGMOID ? 0.5 : job.kind >= GELU ? fabs(x) / 2 : 0;
        job.values[index] = y;
        job.scales[index] = fmax(moved / job.bound * 1.001, least);  // a float must not round it down
    }
}
