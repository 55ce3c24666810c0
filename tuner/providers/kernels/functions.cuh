// The scalar functions of a fused kernel, besides the activations. Integers wrap, and by 0 they give 0.

#define INFINITE __uint_as_float(0x7f800000u)
#define FOR_INTEGERS template <class I> DEVICE

// These two never merge with a product. A value that is computed twice is then the same twice, so that a
// softmax's largest score less itself is 0.
DEVICE float op_add(float a, float b) { return __fadd_rn(a, b); }
DEVICE float op_sub(float a, float b) { return __fadd_rn(a, -b); }
DEVICE float op_mul(float a, float b) { return a * b; }
DEVICE float op_div(float a, float b) { return a / b; }
DEVICE float op_neg(float x) { return -x; }
DEVICE float op_abs(float x) { return fabsf(x); }
DEVICE float op_fmod(float a, float b) { return fmodf(a, b); }
DEVICE float op_trunc_div(float a, float b) { return truncf(a / b); }
DEVICE float op_pow(float a, float b) { return b == 2.0f ? a * a : b == 3.0f ? a * a * a : powf(a, b); }

FOR_INTEGERS I op_add(I a, I b) { return I(u64(a) + u64(b)); }
FOR_INTEGERS I op_sub(I a, I b) { return I(u64(a) - u64(b)); }
FOR_INTEGERS I op_mul(I a, I b) { return I(u64(a) * u64(b)); }
FOR_INTEGERS I op_neg(I x) { return op_sub(I(0), x); }
FOR_INTEGERS I op_abs(I x) { return x < 0 ? op_neg(x) : x; }
FOR_INTEGERS I op_fmod(I a, I b) { return b == 0 || b == -1 ? 0 : a % b; }
FOR_INTEGERS I op_trunc_div(I a, I b) { return b == 0 ? 0 : b == -1 ? op_neg(a) : a / b; }

FOR_INTEGERS I op_pow(I a, I b) {
    if (b < 0) return a != 1 && a != -1 ? 0 : b & 1 ? a : 1;
    I result = 1;
    for (; b; b >>= 1, a = op_mul(a, a)) result = b & 1 ? op_mul(result, a) : result;
    return result;
}

// Whether the quotient was rounded up when it was truncated.
template <class T> DEVICE bool overshoots(T rest, T b) { return rest != 0 && (rest < 0) != (b < 0); }

template <class T> DEVICE T op_mod(T a, T b) {
    const T rest = op_fmod(a, b);
    return overshoots(rest, b) ? rest + b : rest;
}

FOR_INTEGERS I op_floor_div(I a, I b) { return op_trunc_div(a, b) - overshoots(op_fmod(a, b), b); }

DEVICE float op_floor_div(float a, float b) {
    const float rest = fmodf(a, b);
    return b == 0.0f ? a / b : rintf((a - rest) / b) - overshoots(rest, b);
}

template <class T> DEVICE T op_sign(T x) { return x > 0 ? T(1) : x < 0 ? T(-1) : x; }
template <class T> DEVICE T op_relu(T x) { return x < 0 ? T(0) : x; }
template <class T> DEVICE T op_maximum(T a, T b) { return (a > b) | (a != a) ? a : b; }
template <class T> DEVICE T op_minimum(T a, T b) { return (a < b) | (a != a) ? a : b; }
template <class T> DEVICE T op_where(bool condition, T a, T b) { return condition ? a : b; }

DEVICE bool op_isnan(float x) { return x != x; }
DEVICE bool op_isinf(float x) { return fabsf(x) == INFINITE; }
DEVICE bool op_logical_not(bool x) { return !x; }
DEVICE float op_round(float x) { return rintf(x); }
DEVICE float op_reciprocal(float x) { return 1.0f / x; }
DEVICE float op_softplus(float x) { return x > 20.0f ? x : log1pf(expf(x)); }
DEVICE float op_mish(float x) { return x * tanhf(op_softplus(x)); }
DEVICE float op_elu(float x, float alpha) { return x > 0.0f ? x : alpha * expm1f(x); }

// An element as it is held while computing, and back.
template <class T> constexpr bool IS_WHOLE = false;
template <> constexpr bool IS_WHOLE<bool> = true;
template <> constexpr bool IS_WHOLE<int8> = true;
template <> constexpr bool IS_WHOLE<uint8> = true;
template <> constexpr bool IS_WHOLE<int32> = true;
template <> constexpr bool IS_WHOLE<int64> = true;

template <class T> DEVICE auto held(T element) {
    if constexpr (IS_WHOLE<T>) return element;
    else return to_float(element);
}

template <class T, class H> DEVICE T stored(H value) {
    if constexpr (IS_WHOLE<T> && IS_WHOLE<H>) return T(value);
    else return from_float<T>(float(value));
}

// Reductions. `combine` is associative and commutative, and `none` changes nothing.
template <class T> DEVICE T extreme(bool highest) {
    if constexpr (IS_WHOLE<T>) return T((1ull << (8 * sizeof(T) - 1)) - highest);
    else return highest ? INFINITE : -INFINITE;
}

#define REDUCTION(name, function, identity)                                          \
    template <class T> struct name {                                                 \
        typedef T Partial;                                                           \
        DEVICE T none() { return identity; }                                         \
        DEVICE T of(T value, i64) { return value; }                                  \
        DEVICE T combine(T a, T b) { return function(a, b); }                        \
        DEVICE T result(T total) { return total; }                                   \
    };
REDUCTION(reduce_sum, op_add, 0)
REDUCTION(reduce_prod, op_mul, 1)
REDUCTION(reduce_max, op_maximum, extreme<T>(false))
REDUCTION(reduce_min, op_minimum, extreme<T>(true))

template <class T> struct Found { T value; i64 index; };

// NaN wins, and then the first of equals.
template <class T, bool GREATEST> struct Finding {
    typedef Found<T> Partial;
    DEVICE Partial none() { return {extreme<T>(!GREATEST), extreme<i64>(true)}; }
    DEVICE Partial of(T value, i64 index) { return {value, index}; }
    DEVICE i64 result(Partial total) { return total.index; }
    DEVICE Partial combine(Partial a, Partial b) {
        const bool a_nan = a.value != a.value, b_nan = b.value != b.value;
        const bool beats = a_nan | (GREATEST ? a.value > b.value : a.value < b.value);
        const bool first = (a.value == b.value) | (a_nan & b_nan) ? a.index < b.index : beats;
        return {first ? a.value : b.value, first ? a.index : b.index};
    }
};
template <class T> using reduce_argmax = Finding<T, true>;
template <class T> using reduce_argmin = Finding<T, false>;
