// A channels-first depthwise convolution, or its data gradient. A thread keeps its filter and the sums of a tile
// in registers. FILTER_C, _D, _H and _W are the filter's strides. Where the rows of a tile are not whole aligned
// vectors, STAGES_OUTPUT is set, and the results leave through shared memory.

typedef float Sums[H::TILE][W::TILE / VECTOR][VECTOR];

// One plane of a tile, whose first output is `p`.
DEVICE void store_plane(PARAMETERS, const Staged<OutputBox, Target>& box, const Sums& sums, Point p) {
    constexpr int PIECES = W::TILE / VECTOR, APART = VECTOR * W::GAP;
    const Place corner = place(p.n, p.c, p.d, p.h, p.w);
    Place within[VECTOR];
    UNROLLED for (int v = 0; v < VECTOR; ++v) within[v] = place(0, 0, 0, 0, v);
    Operands<VECTOR> operands[H::TILE][PIECES];
    UNROLLED for (int j = 0; j < H::TILE; ++j)
        UNROLLED for (int k = 0; k < PIECES; ++k) {
            const int down = is_output<H>(p.h, j) ? j * H::GAP : 0, across = is_output<W>(p.w, k * VECTOR) ? k * APART : 0;
            operands[j][k] = load_operands(ARGUMENTS, corner + place(0, 0, 0, down, across), within);
        }
    UNROLLED for (int j = 0; j < H::TILE; ++j)
        UNROLLED for (int k = 0; k < PIECES; ++k) {
            Target* to = STAGES_OUTPUT ? box.at(p) + box.step(0, j * H::GAP, k * APART)
                                       : address(target, TARGET, corner, Place{}, place(0, 0, 0, j * H::GAP, k * APART));
            if (is_output<H>(p.h, j) & is_output<W>(p.w, k * VECTOR)) finish(to, sums[j][k], operands[j][k]);
        }
}

extern "C" __global__ void __launch_bounds__(THREADS) depthwise_planes(
    const Source* source, const Source* filter, FOR_OPERANDS(PARAMETER) Target* target
) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    // Blocks follow the tensor's memory.
    const u32 group = blockIdx.x / IMAGE_BOXES % GROUPS;
    const Point corner = box_corner(blockIdx.x / (IMAGE_BOXES * GROUPS) * IMAGE_BOXES + blockIdx.x % IMAGE_BOXES, group);
    const Staged<SourceBox, Source> inputs(shared, window_corner(corner));
    const Staged<OutputBox, Target> outputs(shared + SourceBox::VECTORS, corner);

    // The filter is asked for first and converted last, so that it arrives while the box does.
    const int channel = min(own_channel(group), CHANNELS - 1);
    Elements<Source, TAPS, 1> taps;
    UNROLLED for (int tap = 0; tap < TAPS; ++tap) {
        const i64 q = tap / (H::TAPS * W::TAPS), r = tap / W::TAPS % H::TAPS, s = tap % W::TAPS;
        taps.load(tap, filter + i64(channel) * FILTER_C + (q * FILTER_D + r * FILTER_H + s * FILTER_W));
    }
    inputs.load(source);
    finish_copies();
    float weights[TAPS];
    UNROLLED for (int tap = 0; tap < TAPS; ++tap) weights[tap] = taps.value(tap);

    if (has_channel(group)) for_each_tile(corner, channel, [&](Point p) {
        Sums sums[D::TILE] = {};
        for_each_meeting(inputs, p, [&](const float (&row)[W::WINDOW], int tap, int m, int j) {
            UNROLLED for (int s = 0; s < W::TAPS; ++s)
                UNROLLED for (int k = 0; k < W::TILE; ++k) {
                    const int column = input_of<W>(k, s);
                    float& sum = sums[m][j][k / VECTOR][k % VECTOR];
                    if (column >= 0) sum = fmaf(row[column], weights[tap + s], sum);
                }
        });
        UNROLLED for (int m = 0; m < D::TILE; ++m)
            if (is_output<D>(p.d, m)) store_plane(ARGUMENTS, outputs, sums[m], {p.n, p.c, p.d + m * D::GAP, p.h, p.w});
    });
    if constexpr (STAGES_OUTPUT) {
        __syncthreads();
        outputs.store(target);
    }
}
