// What the forms of the gather kernel share. The prelude before this file defines:
//   Index, Offset   unsigned and signed integers wide enough for every field. Index arithmetic may wrap
//   Source, Target  element types; MOVES_BITS is set where there is nothing to compute
//   Place           offsets into the source, the target and each operand, then the coordinates to check
//   origin, inside  the place where all loops start, and whether a place passes the checks
//   FOR_OPERANDS    calls F(field, type, width) for each operand of EPILOGUE
//   VECTOR, WIDTH   the elements in one store to the target, and in one load from the source
//
// No pointer is __restrict__, since an epilogue may run in place. Instead a thread issues all its loads
// before its first store.

constexpr int SOURCE = 0, TARGET = 1;

extern __shared__ uint4 shared[];

DEVICE Place operator+(Place a, Place b) {
#pragma unroll
    for (int field = 0; field < int(sizeof(Place) / sizeof(Index)); ++field) a.at[field] += b.at[field];
    return a;
}

template <int BYTES> DEVICE void load_words(u32* words, const void* address) {
    if constexpr (BYTES == 16) {
        const uint4 v = *(const uint4*)address;
        words[0] = v.x, words[1] = v.y, words[2] = v.z, words[3] = v.w;
    } else if constexpr (BYTES == 8) {
        const uint2 v = *(const uint2*)address;
        words[0] = v.x, words[1] = v.y;
    } else if constexpr (BYTES == 4) {
        words[0] = *(const u32*)address;
    } else if constexpr (BYTES == 2) {
        words[0] = *(const u16*)address;
    } else {
        words[0] = *(const uint8*)address;
    }
}

template <int BYTES> DEVICE void store_words(void* address, const u32* words) {
    if constexpr (BYTES == 16) *(uint4*)address = uint4{words[0], words[1], words[2], words[3]};
    else if constexpr (BYTES == 8) *(uint2*)address = uint2{words[0], words[1]};
    else if constexpr (BYTES == 4) *(u32*)address = words[0];
    else if constexpr (BYTES == 2) *(u16*)address = u16(words[0]);
    else *(uint8*)address = uint8(words[0]);
}

DEVICE int8 bits_of(int8 x) { return x; }
DEVICE uint8 bits_of(uint8 x) { return x; }
DEVICE bool bits_of(bool x) { return x; }
DEVICE uint8 bits_of(float8_e4m3fn x) { return x.bits; }
DEVICE uint8 bits_of(float8_e5m2 x) { return x.bits; }

DEVICE float unpack(float32, u32 word) { return __uint_as_float(word); }
DEVICE float unpack(float16, u32 word) { return to_float(float16{u16(word)}); }
DEVICE float unpack(bfloat16, u32 word) { return to_float(bfloat16{u16(word)}); }
DEVICE float unpack(int32, u32 word) { return int32(word); }
template <class Byte> DEVICE float unpack(Byte, u32 word) { return to_float(Byte{decltype(bits_of(Byte{}))(word & 0xff)}); }

// One word from the first N `values`.
template <int N> DEVICE u32 pack(float32, const float* values) { return __float_as_uint(values[0]); }
template <int N> DEVICE u32 pack(float16, const float* values) { return float16_pair(values[0], values[N - 1]); }
template <int N> DEVICE u32 pack(bfloat16, const float* values) { return bfloat16_pair(values[0], values[N - 1]); }
template <int N> DEVICE u32 pack(int32, const float* values) { return from_float<int32>(values[0]); }

template <int N, class Byte> DEVICE u32 pack(Byte, const float* values) {
    u32 word = 0;
#pragma unroll
    for (int k = 0; k < N; ++k) word |= u32(uint8(bits_of(from_float<Byte>(values[k])))) << 8 * k;
    return word;
}

// How many elements share a word, where `count` of them lie together.
template <class T, int COUNT>
constexpr int SHARING = sizeof(T) >= 4 ? 1 : COUNT < 4 / sizeof(T) ? COUNT : 4 / sizeof(T);

// N elements in registers, loaded up to MOST at a time. They stay as they came until they are used, so
// that one load never waits for another. Those of 64 bits can only be moved.
template <class T, int N, int MOST> struct Elements {
    static constexpr int STEP = MOST < N ? MOST : N;
    static constexpr int PER_WORD = SHARING<T, STEP>, BITS = 8 * sizeof(T), WORDS_EACH = BITS > 32 ? 2 : 1;
    u32 words[N / PER_WORD * WORDS_EACH];

    // Elements j to j + STEP, or zeros.
    __device__ __forceinline__ void load(int j, const T* address, bool wanted = true) {
#pragma unroll
        for (int k = 0; k < STEP / PER_WORD * WORDS_EACH; ++k) words[j / PER_WORD * WORDS_EACH + k] = 0;
        if (wanted) load_words<STEP * sizeof(T)>(words + j / PER_WORD * WORDS_EACH, address);
    }

    __device__ __forceinline__ float value(int j) const {
        return unpack(T{}, words[j / PER_WORD] >> j % PER_WORD * BITS);
    }

    // All N in one access, bit for bit.
    __device__ __forceinline__ void store(void* address) const {
        if constexpr (sizeof(T) == 2 && PER_WORD == 1 && N > 1) {
            u32 pairs[N / 2];
#pragma unroll
            for (int k = 0; k < N / 2; ++k) pairs[k] = __byte_perm(words[2 * k], words[2 * k + 1], 0x5410);
            store_words<N * sizeof(T)>(address, pairs);
        } else if constexpr (PER_WORD < SHARING<T, N>) {
            u32 full[N / SHARING<T, N>] = {};
#pragma unroll
            for (int j = 0; j < N; j += PER_WORD) full[j / 4] |= words[j / PER_WORD] << j % 4 * 8;
            store_words<N * sizeof(T)>(address, full);
        } else {
            store_words<N * sizeof(T)>(address, words);
        }
    }
};

// The operands of the epilogue for N neighbouring elements of the target.
template <int N> struct Operands {
#define MEMBER(field, type, width) Elements<type, N, width> elements##field;
    FOR_OPERANDS(MEMBER)
};

#define PARAMETER(field, type, width) const type* operand##field,
#define ARGUMENT(field, type, width) operand##field,
#define PARAMETERS const Source* source, FOR_OPERANDS(PARAMETER) Target* target
#define ARGUMENTS source, FOR_OPERANDS(ARGUMENT) target

// The address of an element, given how far it is from the first of its vector. That distance is often a
// constant, which then becomes part of the load instruction.
template <class T> DEVICE T* address(T* tensor, int field, Place base, Place first, Place element) {
    return tensor + Offset(base.at[field] + first.at[field]) + Offset(element.at[field] - first.at[field]);
}

// Element j is at `base + within[j]`.
template <int N> DEVICE Operands<N> load_operands(PARAMETERS, Place base, const Place (&within)[N]) {
    Operands<N> operands;
#define LOAD(field, type, width)                            \
    _Pragma("unroll") for (int j = 0; j < N; j += width)    \
        operands.elements##field.load(j, address(operand##field, field, base, within[0], within[j]));
    FOR_OPERANDS(LOAD)
    return operands;
}

// Run the epilogue, round and store.
template <int N> DEVICE void finish(Target* address, const float (&sums)[N], const Operands<N>& operands) {
    constexpr int PER_WORD = SHARING<Target, N>;
    float results[N];
    u32 words[N / PER_WORD];
#define OPERAND_VALUE(field) operands.elements##field.value(j)
#pragma unroll
    for (int j = 0; j < N; ++j) results[j] = EPILOGUE(sums[j], OPERAND_VALUE);
#pragma unroll
    for (int j = 0; j < N; j += PER_WORD) words[j / PER_WORD] = pack<PER_WORD>(Target{}, results + j);
    store_words<N * sizeof(Target)>(address, words);
}

// The same for elements that are not summed.
template <int N, int MOST>
DEVICE void finish(Target* address, const Elements<Source, N, MOST>& elements, const Operands<N>& operands) {
    if constexpr (MOVES_BITS) {
        elements.store(address);
    } else {
        float values[N];
#pragma unroll
        for (int j = 0; j < N; ++j) values[j] = elements.value(j);
        finish(address, values, operands);
    }
}
