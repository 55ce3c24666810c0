// The steps of an epilogue. Each gives NaN for NaN.

#ifdef __CUDACC__
// One instruction each. CUDA's own take several more, for the sake of numbers below 1e-38.
DEVICE float quick_exp2(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
DEVICE float quick_reciprocal(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
#else
DEVICE float quick_exp2(float x) { return exp2f(x); }
DEVICE float quick_reciprocal(float x) { return 1.0f / x; }
#endif

// The chance that a standard normal value is above `size`, to 4e-8 / max(size, 1) before rounding,
// at half erff's cost. Its logarithm is a minimax polynomial, which goes on falling for ever.
DEVICE float normal_tail(float size) {
    constexpr float TERMS[] = {3.37377787e-5f, -1.61293647e-4f, -1.91703992e-4f, 7.12686591e-3f,
                               -0.0525336154f, -0.459198296f,   -1.151106f,      -1.0f};
    float power = -2.33494598e-6f;
#pragma unroll
    for (int k = 0; k < 8; ++k) power = fmaf(power, size, TERMS[k]);
    return quick_exp2(power);
}

DEVICE float step_add(float x, float operand) { return x + operand; }
DEVICE float step_add_scaled(float x, float operand, float value) { return x + operand * value; }
DEVICE float step_mul(float x, float operand) { return x * operand; }
DEVICE float step_scale(float x, float value) { return x * value; }
DEVICE float step_round(float x) { return rintf(x); }
DEVICE float step_relu(float x) { return x < 0.0f ? 0.0f : x; }
DEVICE float step_leaky_relu(float x, float slope) { return x > 0.0f ? x : x * slope; }
DEVICE float step_clamp(float x, float low, float high) { return x < low ? low : x > high ? high : x; }
DEVICE float step_relu6(float x) { return step_clamp(x, 0.0f, 6.0f); }
DEVICE float step_hardsigmoid(float x) { return step_relu6(x + 3.0f) * (1.0f / 6.0f); }
DEVICE float step_hardswish(float x) { return x * step_hardsigmoid(x); }
DEVICE float step_sigmoid(float x) { return quick_reciprocal(1.0f + quick_exp2(x * -1.44269504088896341f)); }
DEVICE float step_silu(float x) { return x * step_sigmoid(x); }
DEVICE float step_tanh(float x) { return tanhf(x); }

DEVICE float step_gelu(float x) {
    const float tail = normal_tail(fabsf(x));
    return x * (x < 0.0f ? tail : 1.0f - tail);
}

// (1 + tanh(u)) / 2 is sigmoid(2u).
DEVICE float step_gelu_tanh(float x) {
    return x * step_sigmoid(1.5957691216057308f * x * (1.0f + 0.044715f * x * x));
}
