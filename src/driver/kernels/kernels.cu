// The crate's own kernels. After a change, run `.ci/kernels --write` to remake kernels.ptx.

#include "streamalloc/hash_map.cuh"

using streamalloc::detail::Word;

// Rust's `CopyJob`.
struct CopyJob {
    unsigned char* to;
    const unsigned char* from;
    Word size;
};

// Several loads are in flight at once, since each may cross the link.
template <class Unit>
__device__ __forceinline__ void copy_in_warp(CopyJob copy, unsigned lane) {
    const unsigned size = copy.size;
    const unsigned head = min(size, unsigned(-reinterpret_cast<Word>(copy.to) % sizeof(Unit)));
    const unsigned units = (size - head) / sizeof(Unit), tail = head + units * sizeof(Unit);
    Unit* to = reinterpret_cast<Unit*>(copy.to + head);
    const Unit* from = reinterpret_cast<const Unit*>(copy.from + head);
    for (unsigned first = lane; first < units; first += 4 * 32) {
        Unit loaded[4];
#pragma unroll
        for (unsigned i = 0; i < 4; i++)
            if (first + i * 32 < units) loaded[i] = from[first + i * 32];
#pragma unroll
        for (unsigned i = 0; i < 4; i++)
            if (first + i * 32 < units) to[first + i * 32] = loaded[i];
    }
    if (lane < head) copy.to[lane] = copy.from[lane];
    if (tail + lane < size) copy.to[tail + lane] = copy.from[tail + lane];
}

// Each warp takes one copy at a time.
extern "C" __global__ void copy_all(const CopyJob* copies, Word count) {
    const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x, lane = thread % 32;
    for (Word i = thread / 32; i < count; i += gridDim.x * blockDim.x / 32) {
        const CopyJob copy = copies[i];
        const Word skew = reinterpret_cast<Word>(copy.to) ^ reinterpret_cast<Word>(copy.from);
        if (skew % 16 == 0) copy_in_warp<uint4>(copy, lane);
        else if (skew % 4 == 0) copy_in_warp<unsigned>(copy, lane);
        else copy_in_warp<unsigned char>(copy, lane);
    }
}

// Rust's `Lookup`.
struct Lookup {
    streamalloc::Map map;
    const unsigned char* keys;
    // Null if only `found` is wanted.
    unsigned char* values;
    unsigned char* found;
    Word count;
};

struct KeyInMemory {
    const unsigned char* key;
    unsigned size, align;

    __device__ __forceinline__ Word operator()(unsigned offset) const {
        return streamalloc::detail::word_at(key, size, align, offset);
    }
};

template <class Unit>
__device__ __forceinline__ void copy_or_zero(unsigned char* to, const unsigned char* from,
                                             unsigned size) {
#pragma unroll 1
    for (unsigned offset = 0; offset < size; offset += sizeof(Unit))
        *reinterpret_cast<Unit*>(to + offset) =
            from ? *reinterpret_cast<const Unit*>(from + offset) : 0;
}

// With a size and an alignment that are constants, the key's loops unroll.
__device__ __forceinline__ const unsigned char* find_key(Lookup lookup, Word i, unsigned size,
                                                         unsigned align) {
    lookup.map.key_align = align;
    const KeyInMemory key = {lookup.keys + i * size, size, align};
    return streamalloc::detail::find_entry(lookup.map, size, key);
}

extern "C" __global__ void look_up(Lookup lookup) {
    const streamalloc::Map& map = lookup.map;
    for (Word i = Word(blockIdx.x) * blockDim.x + threadIdx.x; i < lookup.count;
         i += Word(gridDim.x) * blockDim.x) {
        const unsigned size = map.key_size, align = map.key_align;
        const unsigned char* entry = size == 8 && align == 8   ? find_key(lookup, i, 8, 8)
                                     : size == 4 && align == 4 ? find_key(lookup, i, 4, 4)
                                                               : find_key(lookup, i, size, align);
        lookup.found[i] = entry != nullptr;
        if (!lookup.values) continue;
        const unsigned char* from = entry ? entry + map.value_offset : nullptr;
        unsigned char* to = lookup.values + i * map.value_size;
        if (map.value_align == 8) copy_or_zero<Word>(to, from, map.value_size);
        else if (map.value_align == 4) copy_or_zero<unsigned>(to, from, map.value_size);
        else copy_or_zero<unsigned char>(to, from, map.value_size);
    }
}
