// What mma.cuh does in PTX, with the fragment layouts of the PTX manual. It follows emulator.h.

namespace emulator {

static bool forbids_bank_conflicts;

inline void fault(const char* text) { fprintf(stderr, "%s\n", text), exit(1); }

// The sanitizer checks the bounds.
inline char* shared_vector(unsigned address) {
    if (address % 16) fault("misaligned address in shared memory");
    return dynamic_shared + address;
}

struct Operands { const void* instruction; unsigned row, a[4], b[2]; void* result; };

static Operands operands[MOST_THREADS];
static Barrier meetings[MOST_THREADS / 32];

// The lanes hand on to each other, and the last to arrive does the work of all. So a warp runs as far ahead of the
// others as the barriers allow, and one that is missing shows.
inline void as_a_warp(void (*instruction)(const Operands*), Operands own) {
    const unsigned self = current, first = self / 32 * 32, next = first + (self + 1) % 32;
    Barrier& meeting = meetings[self / 32];
    own.instruction = (const void*)instruction, operands[self] = own, ++events;
    if (++meeting.waiting == 32) {
        for (unsigned lane = first; lane < first + 32; ++lane)
            if (operands[lane].instruction != own.instruction) fault("the lanes of a warp run different instructions");
        instruction(operands + first);
        meeting.waiting = 0, ++meeting.generation;
        return;
    }
    for (const unsigned generation = meeting.generation; meeting.generation == generation;) {
        if (finished[next] || next >= blockDim.x * blockDim.y * blockDim.z) fault("a lane is missing from its warp");
        current = next, threadIdx = unflatten(next, blockDim);
        swapcontext(&fibers[self], &fibers[next]);
    }
}

// Lane 4g + t gets elements 2t and 2t + 1 of row g of each matrix, or of column g if it is transposed.
template <bool TRANSPOSED> void ldmatrix(const Operands* lanes) {
    for (int m = 0; m < 4; ++m) {
        unsigned short matrix[8][8];
        for (int row = 0; row < 8; ++row) {
            const unsigned address = lanes[8 * m + row].row;
            memcpy(matrix[row], shared_vector(address), 16);
            for (int earlier = 0; forbids_bank_conflicts && earlier < row; ++earlier)
                if (const unsigned other = lanes[8 * m + earlier].row; other != address && other % 128 == address % 128)
                    fault("bank conflict in ldmatrix");
        }
        for (int lane = 0; lane < 32; ++lane) {
            const int g = lane / 4, at = lane % 4 * 2;
            ((unsigned*)lanes[lane].result)[m] =
                TRANSPOSED ? matrix[at][g] | matrix[at + 1][g] << 16 : matrix[g][at] | matrix[g][at + 1] << 16;
        }
    }
}

template <bool BFLOAT> __attribute__((no_sanitize("address", "undefined"), optimize("O1"))) void m16n8k16(const Operands* lanes) {
    float a[16][16], b[16][8];
    for (int lane = 0; lane < 32; ++lane) {
        const int g = lane / 4, t = lane % 4;
        for (int i = 0; i < 12; ++i) {
            const unsigned short bits = (i < 8 ? lanes[lane].a[i / 2] : lanes[lane].b[i / 2 - 4]) >> i % 2 * 16;
            const float value = BFLOAT ? __uint_as_float(unsigned(bits) << 16) : float16_value(bits);
            if (i < 8) a[i < 2 || (4 <= i && i < 6) ? g : g + 8][2 * t + i % 2 + (i >= 4 ? 8 : 0)] = value;
            else b[2 * t + i % 2 + (i - 8 >= 2 ? 8 : 0)][g] = value;
        }
    }
    for (int lane = 0; lane < 32; ++lane)
        for (int i = 0; i < 4; ++i) {
            float& sum = ((float*)lanes[lane].result)[i];
            for (int k = 0; k < 16; ++k) sum += a[lane / 4 + (i >= 2 ? 8 : 0)][k] * b[k][lane % 4 * 2 + i % 2];
        }
}

struct Copy { char* to; char bytes[16]; Copy* earlier; };
static Copy* copies[MOST_THREADS];

}  // namespace emulator

inline unsigned shared_address(const void* pointer) { return (const char*)pointer - emulator::dynamic_shared; }

inline void load_matrices(unsigned (&to)[4], unsigned row) { emulator::as_a_warp(emulator::ldmatrix<false>, {.row = row, .result = to}); }
inline void load_transposed(unsigned (&to)[4], unsigned row) { emulator::as_a_warp(emulator::ldmatrix<true>, {.row = row, .result = to}); }

inline void mma_float16(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    emulator::as_a_warp(emulator::m16n8k16<false>, {.a = {a[0], a[1], a[2], a[3]}, .b = {b0, b1}, .result = sums});
}
inline void mma_bfloat16(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    emulator::as_a_warp(emulator::m16n8k16<true>, {.a = {a[0], a[1], a[2], a[3]}, .b = {b0, b1}, .result = sums});
}

// The place holds NaN from now until the thread waits, as it may hold either the old bytes or the new.
inline void copy_async(unsigned to, const void* from, bool wanted) {
    using namespace emulator;
    if ((size_t)from % 16) fault("misaligned source of an asynchronous copy");
    Copy* copy = (Copy*)malloc(sizeof(Copy));
    *copy = {shared_vector(to), {}, copies[current]}, copies[current] = copy;
    if (wanted) memcpy(copy->bytes, from, 16);
    memset(copy->to, 0xff, 16);
}

inline void wait_for_copies() {
    using namespace emulator;
    while (Copy* copy = copies[current]) memcpy(copy->to, copy->bytes, 16), copies[current] = copy->earlier, free(copy);
}

template <int BYTES> struct Packet;

template <int BYTES> void load_if(bool wanted, Packet<BYTES>& packet, const void* from) {
    if (wanted && (size_t)from % BYTES) emulator::fault("misaligned load");
    if (wanted) packet = {}, memcpy(&packet, from, BYTES);
}

template <int BYTES> void store_if(bool wanted, void* to, const Packet<BYTES>& packet) {
    if (wanted && (size_t)to % BYTES) emulator::fault("misaligned store");
    if (wanted) memcpy(to, &packet, BYTES);
}

template <int BYTES> void store_shared_if(bool wanted, unsigned to, const Packet<BYTES>& packet) {
    store_if(wanted, emulator::dynamic_shared + to, packet);
}
