// Copying a box of a tensor whose rows are contiguous to or from shared memory, 16 aligned bytes at a time.
//
// The prelude defines THREADS, and for each box a struct with the fields of `Box` in boxes.py. A box is made of runs,
// each contiguous in the tensor. Every element has the same offset within its 16 bytes on both sides of the copy,
// so rows may have any length. The axes are n, c, d, h and w.

struct Point { int n, c, d, h, w; };

DEVICE int along(Point p, int axis) { return axis == 0 ? p.n : axis == 1 ? p.c : axis == 2 ? p.d : axis == 3 ? p.h : p.w; }

DEVICE void start_copy(void* to, const void* from) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(u32(__cvta_generic_to_shared(to))), "l"(from) : "memory");
#else
    *(uint4*)to = *(const uint4*)from;
#endif
}

// For the whole block.
DEVICE void finish_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
    __syncthreads();
}

template <class B, class T> struct Staged {
    static constexpr int PER_VECTOR = 16 / sizeof(T);
    T* memory;
    int origin[5];
    Index start = 0;  // of the origin in the tensor

    // `corner` may lie before the tensor, and the box may reach past its end. Only what exists is copied.
    __device__ __forceinline__ Staged(uint4* vectors, Point corner) : memory((T*)vectors) {
        UNROLLED for (int axis = 0; axis < 5; ++axis) {
            origin[axis] = B::extents(axis) == B::sizes(axis) ? 0 : max(along(corner, axis), 0);
            start += Index(origin[axis]) * Index(B::strides(axis));
        }
    }

    // Where an element of the tensor is in shared memory.
    __device__ __forceinline__ T* at(Point p) const {
        int offset = start % PER_VECTOR;
        UNROLLED for (int axis = 0; axis < 5; ++axis) offset += (along(p, axis) - origin[axis]) * B::pitches(axis);
        return memory + offset;
    }

    DEVICE int step(int d, int h, int w) { return d * B::pitches(2) + h * B::pitches(3) + w; }

    // Calls copy(offset in the tensor, address here, begin, end). Elements begin to end of the vector are in the box.
    template <class F> __device__ __forceinline__ void for_each_vector(F copy) const {
        constexpr u32 VECTORS = (B::RUN + 2 * PER_VECTOR - 2) / PER_VECTOR;
        const int count = min(B::extents(B::RUN_AXIS), B::sizes(B::RUN_AXIS) - origin[B::RUN_AXIS]);
        if (count <= 0) return;
        const int length = count * B::pitches(B::RUN_AXIS);
#pragma unroll 2
        for (u32 item = threadIdx.x; item < B::RUNS * VECTORS; item += THREADS) {
            u32 run = B::RUNS > 1 ? item / VECTORS : 0, here = start % PER_VECTOR;
            const int vector = item - run * VECTORS;
            Index there = start;
            bool exists = true;
            UNROLLED for (int axis = B::RUN_AXIS - 1; axis >= 0; --axis) {
                const u32 i = run % B::extents(axis);
                run /= B::extents(axis);
                exists &= B::extents(axis) == B::sizes(axis) || origin[axis] + int(i) < B::sizes(axis);
                there += i * Index(B::strides(axis)), here += i * B::pitches(axis);
            }
            const int first = vector * PER_VECTOR - int(here % PER_VECTOR);
            if (exists && first < length) copy(there + first, memory + (int(here) + first), -first, length - first);
        }
    }

    // `finish_copies` must follow. Neighbours of the box come with it, but nothing from past the tensor's end.
    __device__ __forceinline__ void load(const T* tensor) const {
        for_each_vector([&](Index offset, T* to, int, int) {
            constexpr int TAIL = B::SPAN % PER_VECTOR;
            if (TAIL == 0 || offset < B::SPAN - TAIL) start_copy(to, tensor + offset);
            else UNROLLED for (int k = 0; k < TAIL; ++k) to[k] = tensor[offset + k];
        });
    }

    __device__ __forceinline__ void store(T* tensor) const {
        for_each_vector([&](Index offset, const T* from, int begin, int end) {
            T* to = tensor + offset;
            if (begin <= 0 && end >= PER_VECTOR) *(uint4*)to = *(const uint4*)from;
            else UNROLLED for (int k = 0; k < PER_VECTOR; ++k) if (k >= begin && k < end) to[k] = from[k];
        });
    }
};
