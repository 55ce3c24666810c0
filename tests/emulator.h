// Enough of CUDA to run a kernel on the CPU. Blocks run in turn. The threads of a block are fibers, each
// running until it must wait, so that a missing barrier gives a wrong result every time.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))

struct uint3 { unsigned x, y, z; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };

static uint3 threadIdx, blockIdx, blockDim, gridDim;

// Declared here because <math.h> would double the compile time.
extern "C" {
float erff(float), tanhf(float), expf(float), exp2f(float), fabsf(float), sqrtf(float), rintf(float);
float expm1f(float), logf(float), log1pf(float), floorf(float), ceilf(float), truncf(float);
float sinf(float), cosf(float), tanf(float), asinf(float), acosf(float), atanf(float);
float sinhf(float), coshf(float), asinhf(float), acoshf(float), atanhf(float), powf(float, float), fmodf(float, float);
float fmaf(float, float, float), fmaxf(float, float), fminf(float, float);
double erf(double), tanh(double), exp(double), fabs(double), sqrt(double);
double fma(double, double, double), fmax(double, double), fmin(double, double);
double rint(double), frexp(double, int*), ldexp(double, int);
}
#define __expf expf

inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __uint_as_float(unsigned word) { return __builtin_bit_cast(float, word); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
template <class T> T __ldg(const T* address) { return *address; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    const unsigned long long bytes = (unsigned long long)high << 32 | low;
    unsigned result = 0;
    for (int k = 0; k < 4; ++k) result |= (bytes >> 8 * (selector >> 4 * k & 7) & 255) << 8 * k;
    return result;
}

template <class T, class U> T atomicAdd(T* address, U value) {
    const T old = *address;
    *address = old + value;
    return old;
}

template <class T, class U> T atomicMax(T* address, U value) {
    const T old = *address;
    *address = max(old, T(value));
    return old;
}

// What common.cuh does in PTX.
inline float float16_value(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short float16_bits(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }
inline unsigned short bfloat16_bits(float value) {
    const unsigned word = __float_as_uint(value);
    return value != value ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
}
inline unsigned float16_pair(float low, float high) { return float16_bits(low) | unsigned(float16_bits(high)) << 16; }
inline unsigned bfloat16_pair(float low, float high) { return bfloat16_bits(low) | unsigned(bfloat16_bits(high)) << 16; }

namespace emulator {

constexpr unsigned MOST_THREADS = 1024, STACK_BYTES = 64 * 1024;

struct Barrier { unsigned members, waiting, generation; };

static ucontext_t scheduler, fibers[MOST_THREADS];
static bool finished[MOST_THREADS];
static Barrier block_barrier, warp_barriers[MOST_THREADS / 32];
static unsigned long long mailboxes[MOST_THREADS];
static unsigned current, events;
static void (*kernel)();

inline void release_if_full(Barrier& barrier) {
    ++events;
    if (barrier.waiting == barrier.members) barrier.waiting = 0, ++barrier.generation;
}

inline void wait(Barrier& barrier) {
    const unsigned generation = barrier.generation;
    ++barrier.waiting;
    release_if_full(barrier);
    while (barrier.generation == generation) swapcontext(&fibers[current], &scheduler);
}

inline void run_fiber() {
    kernel();
    finished[current] = true;
    --block_barrier.members, --warp_barriers[current / 32].members;
    release_if_full(block_barrier), release_if_full(warp_barriers[current / 32]);
}

inline uint3 unflatten(unsigned n, uint3 size) { return {n % size.x, n / size.x % size.y, n / size.x / size.y}; }

inline void run_block(unsigned threads) {
    static char* stacks = (char*)malloc(threads * STACK_BYTES);
    block_barrier = {threads};
    for (unsigned n = 0; n < threads; ++n) {
        if (n % 32 == 0) warp_barriers[n / 32] = {min(32u, threads - n)};
        getcontext(&fibers[n]);
        fibers[n].uc_stack = {.ss_sp = stacks + n * STACK_BYTES, .ss_size = STACK_BYTES};
        fibers[n].uc_link = &scheduler;
        makecontext(&fibers[n], run_fiber, 0);
        // The sanitizer would otherwise clear this stack's record at every switch.
        fibers[n].uc_stack = {};
        finished[n] = false;
    }
    while (block_barrier.members) {
        const unsigned before = events;
        for (current = 0; current < threads; ++current) {
            threadIdx = unflatten(current, blockDim);
            if (!finished[current]) swapcontext(&scheduler, &fibers[current]);
        }
        if (events == before) fputs("deadlock: threads wait at different barriers\n", stderr), exit(1);
    }
}

static char* buffers[128];
static char* dynamic_shared;

// Each argument names a file that holds a buffer, and gets it back after the run.
inline int run(int argc, char** argv, void (*call)(), uint3 grid, uint3 block, size_t shared_bytes, bool waits) {
    size_t sizes[128];
    for (int n = 1; n < argc; ++n) {
        FILE* file = fopen(argv[n], "rb");
        fseek(file, 0, SEEK_END), sizes[n] = ftell(file), rewind(file);
        buffers[n - 1] = (char*)malloc(sizes[n]);
        if (fread(buffers[n - 1], 1, sizes[n], file) != sizes[n]) return 1;
        fclose(file);
    }
    kernel = call, gridDim = grid, blockDim = block;
    dynamic_shared = (char*)malloc(shared_bytes);
    const unsigned threads = block.x * block.y * block.z;
    for (unsigned number = 0; number < grid.x * grid.y * grid.z; ++number) {
        blockIdx = unflatten(number, grid);
        memset(dynamic_shared, 0xff, shared_bytes);
        if (waits) run_block(threads);
        else for (unsigned n = 0; n < threads; ++n) threadIdx = unflatten(n, block), kernel();
    }
    for (int n = 1; n < argc; ++n) {
        FILE* file = fopen(argv[n], "wb");
        if (fwrite(buffers[n - 1], 1, sizes[n], file) != sizes[n] || fclose(file)) return 1;
    }
    return 0;
}

// Becomes whichever pointer the kernel takes.
struct Pointer {
    char* address;
    template <class T> operator T*() const { return (T*)address; }
};

}  // namespace emulator

inline void __syncthreads() { emulator::wait(emulator::block_barrier); }
inline void __syncwarp(unsigned = ~0u) { emulator::wait(emulator::warp_barriers[emulator::current / 32]); }

// Shuffles are among whole warps.
template <class T> T __shfl_sync(unsigned, T value, unsigned lane) {
    using namespace emulator;
    memcpy(&mailboxes[current], &value, sizeof(T));
    __syncwarp();
    memcpy(&value, &mailboxes[current / 32 * 32 + lane % 32], sizeof(T));
    __syncwarp();
    return value;
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, unsigned bits) {
    return __shfl_sync(mask, value, emulator::current % 32 ^ bits);
}

template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned delta) {
    const unsigned lane = emulator::current % 32;
    return __shfl_sync(mask, value, lane + delta < 32 ? lane + delta : lane);
}
