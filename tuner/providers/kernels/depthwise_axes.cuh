// What all depthwise kernels share. Beside what `place.cuh` needs, the prelude defines:
//   D, H, W               how each spatial axis is tiled: the fields of `Tiling` in depthwise_tiling.py
//   BATCH, CHANNELS       sizes
//   place(n, c, d, h, w)  the offsets of an output in the target and in the epilogue's operands

#define UNROLLED _Pragma("unroll")

template <class A> DEVICE int first_output(int tile) { return tile / A::GAP * A::TILE * A::GAP + tile % A::GAP; }
template <class A> DEVICE int window_start(int output) { return output / A::UP * A::DOWN + A::FIRST; }

// The first two are known when compiling, so that padding costs a test only where tiles differ.
template <class A> DEVICE bool never_inside(int i) {
    return A::LAST_START + i * A::GAP < 0 || A::FIRST + i * A::GAP >= A::INPUTS;
}
template <class A> DEVICE bool always_inside(int i) {
    return A::FIRST + i * A::GAP >= 0 && A::LAST_START + i * A::GAP < A::INPUTS;
}
template <class A> DEVICE bool is_inside(int start, int i) {
    return !never_inside<A>(i) && (always_inside<A>(i) || u32(start + i * A::GAP) < u32(A::INPUTS));
}

template <class A> DEVICE bool is_output(int first, int j) {
    return A::LAST_OUTPUT + j * A::GAP < A::OUTPUTS || first + j * A::GAP < A::OUTPUTS;
}

// Where in the window output j meets a tap, or -1 if it meets no input there.
template <class A> DEVICE int input_of(int j, int tap) {
    const int scaled = j * A::DOWN + tap * A::STEP + A::SHIFT;
    return scaled % A::UP != 0 || never_inside<A>(scaled / A::UP) ? -1 : scaled / A::UP;
}

// The tap that joins output j to place i of the window, or -1.
template <class A> DEVICE int tap_of(int j, int i) {
    const int scaled = i * A::UP - j * A::DOWN - A::SHIFT;
    return scaled % A::STEP == 0 && u32(scaled / A::STEP) < u32(A::TAPS) ? scaled / A::STEP : -1;
}
