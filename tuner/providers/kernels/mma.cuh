// Tensor-core products and the copies that feed them, for sm_80 and later.
// A place in shared memory is its 32-bit address there.

// A 16x16 matrix of 16-bit elements, spread over a warp as four 8x8 ones.
struct Fragment { u32 words[4]; };

template <int BYTES> struct alignas(BYTES) Packet { u32 words[BYTES / 4]; };
template <> struct Packet<2> { u16 words[1]; };

// A host compiler must be given these.
#ifdef __CUDACC__
DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Lanes 8m to 8m + 7 give the addresses of the rows of matrix m.
DEVICE void load_matrices(u32 (&to)[4], u32 row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory");
}

DEVICE void load_transposed(u32 (&to)[4], u32 row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory");
}

#define MMA(TYPE) \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 " \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
DEVICE void mma_float16(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) { MMA("f16"); }
DEVICE void mma_bfloat16(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) { MMA("bf16"); }

// 16 bytes, or zeros where `from` is not wanted.
DEVICE void copy_async(u32 to, const void* from, bool wanted) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(to), "l"(__cvta_generic_to_global(from)), "r"(wanted ? 16 : 0) : "memory");
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

DEVICE void store_shared(u32 to, const u32 (&words)[4]) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
                 :: "r"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}

// Behind a branch, the loads that a stored value needs would move there too, and wait one after another.
#define STORE_IF(KIND, VALUES, ...) \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global" KIND " [%1], " VALUES "; }" \
                 :: "r"(int(wanted)), "l"(__cvta_generic_to_global(to)), __VA_ARGS__)
DEVICE void store_if(bool wanted, void* to, const u16 (&w)[1]) { STORE_IF(".b16", "%2", "h"(w[0])); }
DEVICE void store_if(bool wanted, void* to, const u32 (&w)[1]) { STORE_IF(".b32", "%2", "r"(w[0])); }
DEVICE void store_if(bool wanted, void* to, const u32 (&w)[2]) { STORE_IF(".v2.b32", "{%2, %3}", "r"(w[0]), "r"(w[1])); }
DEVICE void store_if(bool wanted, void* to, const u32 (&w)[4]) {
    STORE_IF(".v4.b32", "{%2, %3, %4, %5}", "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
}
#endif

DEVICE void mma(float16, float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) { mma_float16(sums, a, b0, b1); }
DEVICE void mma(bfloat16, float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) { mma_bfloat16(sums, a, b0, b1); }

// The sums of a 16x16 product. Lane 4g + t has `at[half][2 * o + e]` for row g + 8o and column 8 * half + 2t + e.
struct Product { float at[2][4]; };

template <class T, int HALVES = 2> DEVICE void multiply(Product& sums, const Fragment& rows, const Fragment& columns) {
    mma(T{}, sums.at[0], rows.words, columns.words[0], columns.words[1]);
    if (HALVES == 2) mma(T{}, sums.at[1], rows.words, columns.words[2], columns.words[3]);
}
