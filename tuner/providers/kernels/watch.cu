// A GPU runs one process's kernels at a time, so a thread that reads the clock in a loop sees it jump
// whenever another process has had a turn.

__device__ unsigned long long now_ns() {
    unsigned long long time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

extern "C" __global__ void watch(unsigned long long* lost_ns, unsigned long long span_ns,
                                 unsigned long long least_gap_ns) {
    const unsigned long long start = now_ns();
    unsigned long long last = start, lost = 0;
    // No pass takes under a nanosecond, so the count ends the loop only if the clock stands still.
    for (unsigned long long pass = 0; pass < span_ns && last - start < span_ns; ++pass) {
        const unsigned long long now = now_ns();
        if (now > last && now - last >= least_gap_ns) lost += now - last;
        last = now;
    }
    *lost_ns = lost;
}
