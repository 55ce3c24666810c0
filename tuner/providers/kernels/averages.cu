// Moves a batch norm's running averages a share of the way to a batch's, and counts the batch. It follows
// convert.cu. A thread takes one channel.

extern "C" __global__ void __launch_bounds__(THREADS) advance_averages(
    const float* mean, const float* variance, float* running_mean, float* running_variance, i64* batches, u64 channels,
    u64 share_bits
) {
    const u64 c = u64(blockIdx.x) * THREADS + threadIdx.x;
    const float share = __uint_as_float(u32(share_bits));
    if (c == 0) ++*batches;
    if (c >= channels) return;
    running_mean[c] = (1.0f - share) * running_mean[c] + share * mean[c];
    running_variance[c] = (1.0f - share) * running_variance[c] + share * variance[c];
}
