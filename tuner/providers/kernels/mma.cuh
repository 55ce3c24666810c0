// Tensor-core products and the copies that feed them, for sm_80 and later.
// A place in shared memory is its 32-bit address there.

// A 16x16 matrix of 16-bit elements, spread over a warp as four 8x8 ones.
struct Fragment { u32 words[4]; };

// What one access moves. Two bytes take the low half of a register.
template <int BYTES> struct Packet { u32 words[(BYTES + 3) / 4]; };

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

// 16 bytes, or zeros where they are not wanted, and then `from` is not read.
DEVICE void copy_async(u32 to, const void* from, bool wanted) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(to), "l"(__cvta_generic_to_global(from)), "r"(wanted ? 16 : 0) : "memory");
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Accesses under a predicate. Behind a branch, the loads that a stored value needs would move there too and wait one
// after another, and a loaded value would be waited for where the branch ends.
#define GLOBAL(pointer) "l"(__cvta_generic_to_global(pointer))
#define STORE_IF(KIND, ADDRESS, VALUES, ...) \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st." KIND " [%1], " VALUES "; }" \
                 :: "r"(int(wanted)), ADDRESS, __VA_ARGS__ : "memory")
#define STORES(NAME, PLACE, SPACE, ADDRESS) \
    DEVICE void NAME(bool wanted, PLACE to, const Packet<2>& p) { STORE_IF(SPACE ".b16", ADDRESS, "%2", "h"(u16(p.words[0]))); } \
    DEVICE void NAME(bool wanted, PLACE to, const Packet<4>& p) { STORE_IF(SPACE ".b32", ADDRESS, "%2", "r"(p.words[0])); } \
    DEVICE void NAME(bool wanted, PLACE to, const Packet<8>& p) { \
        STORE_IF(SPACE ".v2.b32", ADDRESS, "{%2, %3}", "r"(p.words[0]), "r"(p.words[1])); \
    } \
    DEVICE void NAME(bool wanted, PLACE to, const Packet<16>& p) { \
        STORE_IF(SPACE ".v4.b32", ADDRESS, "{%2, %3, %4, %5}", \
                 "r"(p.words[0]), "r"(p.words[1]), "r"(p.words[2]), "r"(p.words[3])); \
    }
STORES(store_if, void*, "global", GLOBAL(to))
STORES(store_shared_if, u32, "shared", "r"(to))

// What is not wanted keeps its value.
#define LOAD_IF(WANTED, KIND, VALUES, FROM, ...) \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " WANTED ", 0; @p ld.global" KIND " " VALUES ", [" FROM "]; }" \
                 : __VA_ARGS__ : "r"(int(wanted)), GLOBAL(from) : "memory")
DEVICE void load_if(bool wanted, Packet<2>& p, const void* from) { LOAD_IF("%1", ".u16", "%0", "%2", "+r"(p.words[0])); }
DEVICE void load_if(bool wanted, Packet<4>& p, const void* from) { LOAD_IF("%1", ".b32", "%0", "%2", "+r"(p.words[0])); }
DEVICE void load_if(bool wanted, Packet<8>& p, const void* from) {
    LOAD_IF("%2", ".v2.b32", "{%0, %1}", "%3", "+r"(p.words[0]), "+r"(p.words[1]));
}
DEVICE void load_if(bool wanted, Packet<16>& p, const void* from) {
    LOAD_IF("%4", ".v4.b32", "{%0, %1, %2, %3}", "%5", "+r"(p.words[0]), "+r"(p.words[1]), "+r"(p.words[2]), "+r"(p.words[3]));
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
