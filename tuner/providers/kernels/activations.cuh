// The steps of an epilogue. Each gives NaN for NaN.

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
DEVICE float step_sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }
DEVICE float step_silu(float x) { return x * step_sigmoid(x); }
DEVICE float step_tanh(float x) { return tanhf(x); }
DEVICE float step_gelu(float x) { return 0.5f * x * (1.0f + erff(x * 0.70710678118654752f)); }

// (1 + tanh(u)) / 2 is sigmoid(2u).
DEVICE float step_gelu_tanh(float x) {
    return x * step_sigmoid(1.5957691216057308f * x * (1.0f + 0.044715f * x * x));
}
