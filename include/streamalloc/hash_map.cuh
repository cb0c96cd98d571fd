// Looks keys up, from a kernel, in a hashbrown map that streamalloc has lent or uploaded.
//
//     __global__ void price(streamalloc::Map prices, const unsigned long long* ids, float* out) {
//         const float* found = streamalloc::find<float>(prices, ids[threadIdx.x]);
//         out[threadIdx.x] = found ? *found : 0.0f;
//     }
//
// It includes nothing, so that NVRTC can compile it too.

#ifndef STREAMALLOC_HASH_MAP_CUH
#define STREAMALLOC_HASH_MAP_CUH

namespace streamalloc {

// Rust's `MapDescriptor`. Pass it to the kernel by value.
struct Map {
    // One control byte for each bucket, with the entries counting down from there. Null if empty.
    const unsigned char* control;
    unsigned long long bucket_mask, seed;
    unsigned group_width, entry_size, key_offset, key_size, value_offset, value_size;
    // Powers of two, of at most 8.
    unsigned key_align, value_align;
};

namespace detail {

typedef unsigned long long Word;

// The bytes from `offset` on of a `size`-byte object, up to eight of them, padded with zeroes.
__device__ __forceinline__ Word word_at(const unsigned char* object, unsigned size, unsigned align,
                                        unsigned offset) {
    const unsigned char* at = object + offset;
    const unsigned left = size - offset;
    if (align == 8) return *reinterpret_cast<const Word*>(at);
    if (align == 4) {
        const unsigned* halves = reinterpret_cast<const unsigned*>(at);
        return halves[0] | (left > 4 ? Word(halves[1]) << 32 : 0);
    }
    Word word = 0;
    for (unsigned i = 0; i < 8 && i < left; i++) word |= Word(at[i]) << 8 * i;
    return word;
}

// One bit for each of the four bytes, from their top bits.
__device__ __forceinline__ unsigned top_bits(unsigned bytes) {
    return (bytes & 0x80808080u) * 0x00204081u >> 28;
}

// Marks, from bit `shift` on, which of sixteen control bytes have the tag and which are empty.
__device__ __forceinline__ void scan(uint4 control, unsigned tag, unsigned shift, unsigned& tagged,
                                     unsigned& empty) {
    const unsigned parts[4] = {control.x, control.y, control.z, control.w};
#pragma unroll
    for (unsigned i = 0; i < 4; i++) {
        const unsigned differs = parts[i] ^ tag * 0x01010101u;
        tagged |= top_bits(~(((differs & 0x7f7f7f7fu) + 0x7f7f7f7fu) | differs)) << (shift + 4 * i);
        empty |= top_bits(parts[i] & parts[i] << 1) << (shift + 4 * i);
    }
}

// The entry whose key is `key(0)`, `key(8)` and so on, or null.
template <class KeyWords>
__device__ __forceinline__ const unsigned char* find_entry(const Map& map, unsigned key_size,
                                                           KeyWords key) {
    if (!map.control) return nullptr;
    const Word multiplier = 0x9e3779b97f4a7c15ull;
    Word hash = map.seed;
    for (unsigned offset = 0; offset < key_size; offset += 8) {
        const Word mixed = hash ^ key(offset);
        hash = mixed * multiplier ^ __umul64hi(mixed, multiplier);
    }
    const unsigned tag = hash >> 57, width = map.group_width, group = (1u << width) - 1;
    Word position = hash & map.bucket_mask;
    for (Word stride = 0; stride <= map.bucket_mask;) {
        // A group lies in one or two aligned words of sixteen bytes.
        const unsigned char* first = map.control + position;
        const unsigned skip = reinterpret_cast<Word>(first) % 16;
        const uint4* words = reinterpret_cast<const uint4*>(first - skip);
        const uint4 low = words[0], high = skip + width > 16 ? words[1] : low;
        unsigned tagged = 0, empty = 0;
        scan(low, tag, 0, tagged, empty);
        scan(high, tag, 16, tagged, empty);
        for (tagged = tagged >> skip & group; tagged; tagged &= tagged - 1) {
            const Word bucket = (position + __ffs(tagged) - 1) & map.bucket_mask;
            const unsigned char* entry = map.control - (bucket + 1) * map.entry_size;
            bool is_equal = true;
            for (unsigned offset = 0; offset < key_size; offset += 8)
                is_equal &=
                    word_at(entry + map.key_offset, key_size, map.key_align, offset) == key(offset);
            if (is_equal) return entry;
        }
        if (empty >> skip & group) break;
        stride += width;
        position = (position + stride) & map.bucket_mask;
    }
    return nullptr;
}

template <class Key>
struct WordsOf {
    Word words[(sizeof(Key) + 7) / 8];

    __device__ __forceinline__ explicit WordsOf(const Key& key) : words() {
        memcpy(words, &key, sizeof(Key));
    }

    __device__ __forceinline__ Word operator()(unsigned offset) const { return words[offset / 8]; }
};

template <class Key>
__device__ __forceinline__ const unsigned char* find_entry(const Map& map, const Key& key) {
    if (map.key_size != sizeof(Key)) __trap();
    return find_entry(map, sizeof(Key), WordsOf<Key>(key));
}

}  // namespace detail

// Whether a map or a set has the key. A key type of the wrong size stops the kernel with an error.
template <class Key>
__device__ __forceinline__ bool contains(const Map& map, const Key& key) {
    return detail::find_entry(map, key) != nullptr;
}

// The key's value, or null. A key or value type of the wrong size stops the kernel with an error.
template <class Value, class Key>
__device__ __forceinline__ const Value* find(const Map& map, const Key& key) {
    if (map.value_size != sizeof(Value)) __trap();
    const unsigned char* entry = detail::find_entry(map, key);
    return entry ? reinterpret_cast<const Value*>(entry + map.value_offset) : nullptr;
}

}  // namespace streamalloc

#endif
