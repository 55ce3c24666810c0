// How the halo kernels write VECTOR neighbouring results. The prelude defines:
//   Source, Target      the element types
//   OUT                 the target's SIZE_ and STRIDE_ along N, C, D, H and W
//   FOR_OPERANDS(F)     F(number, type, layout) for each operand of the epilogue. A layout has the STRIDE_s,
//                       the STEP between the elements of a vector, and whether that can be loaded WHOLE
//   EPILOGUE(x, OPERAND)

#define UNROLLED _Pragma("unroll")
#define PARAMETER(number, type, layout) const type* operand##number,
#define ARGUMENT(number, type, layout) operand##number,
#define PARAMETERS FOR_OPERANDS(PARAMETER) Target* target
#define ARGUMENTS FOR_OPERANDS(ARGUMENT) target

struct Point { int n, d, h, w; };

DEVICE Point operator+(Point a, Point b) { return {a.n + b.n, a.d + b.d, a.h + b.h, a.w + b.w}; }

template <class T> DEVICE bool is_inside(Point p) {
    return (u32(p.n) < T::SIZE_N) & (u32(p.d) < T::SIZE_D) & (u32(p.h) < T::SIZE_H) & (u32(p.w) < T::SIZE_W);
}

template <class T> DEVICE int offset_of(Point p, int c) {
    return p.n * T::STRIDE_N + c * T::STRIDE_C + p.d * T::STRIDE_D + p.h * T::STRIDE_H + p.w * T::STRIDE_W;
}

template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Several { T at[N]; };

template <class Layout, class T> DEVICE Several<T, VECTOR> load_operand(const T* operand, Point p, int c) {
    operand += offset_of<Layout>(p, c);
    if (Layout::WHOLE) return *(const Several<T, VECTOR>*)operand;
    Several<T, VECTOR> values;
    UNROLLED for (int v = 0; v < VECTOR; ++v) values.at[v] = operand[v * Layout::STEP];
    return values;
}

// The point must lie in the target.
DEVICE void apply_epilogue(PARAMETERS, float (&values)[VECTOR], Point p, int c) {
#define LOAD(number, type, layout) const auto loaded##number = load_operand<layout>(operand##number, p, c);
#define OPERAND(number) to_float(loaded##number.at[v])
    FOR_OPERANDS(LOAD)
    UNROLLED for (int v = 0; v < VECTOR; ++v) {
        const float x = values[v];
        values[v] = EPILOGUE(x, OPERAND);
    }
}

DEVICE u32 word_of(float32, const float* values, int i) { return __float_as_uint(values[i]); }
DEVICE u32 word_of(float16, const float* values, int i) { return float16_pair(values[2 * i], values[(2 * i + 1) % VECTOR]); }
DEVICE u32 word_of(bfloat16, const float* values, int i) { return bfloat16_pair(values[2 * i], values[(2 * i + 1) % VECTOR]); }

typedef Packet<VECTOR * sizeof(Target)> Results;

DEVICE Results rounded(const float (&values)[VECTOR]) {
    Results results;
    UNROLLED for (int i = 0; i < int(sizeof(Results) + 3) / 4; ++i) results.words[i] = word_of(Target{}, values, i);
    return results;
}
