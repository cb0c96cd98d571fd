// Prints what each way into the library costs, on an idle stream.
#pragma once

#include <algorithm>
#include <chrono>

#include "check.h"

inline bool wants_timing(int argc, char** argv) {
    return argc > 1 && strcmp(argv[1], "--time") == 0;
}

// `pair` allocates and frees one block. The figure is the median of five rounds.
template <class Pair> void time_pairs(char const* name, Pair pair) {
    int const pairs = 50000;
    double rounds[5];
    for (double& round : rounds) {
        auto const start = std::chrono::steady_clock::now();
        for (int i = 0; i < pairs; i++) {
            pair();
        }
        std::chrono::duration<double, std::nano> const took =
            std::chrono::steady_clock::now() - start;
        round = took.count() / (2 * pairs);
    }
    std::sort(rounds, rounds + 5);
    printf("  %-32s %7.1f ns per call\n", name, rounds[2]);
}

inline void time_routes(uint32_t backend, uint32_t placement, CUstream_st* raw) {
    streamalloc_config const config = config_for(backend);
    streamalloc_pool* pool = streamalloc_pool_create(&config);
    printf("4 KiB blocks, placement %#x\n", placement);
    time_pairs("streamalloc_allocate", [&] {
        void* block = streamalloc_allocate(pool, 4096, 0, placement, GENERIC, nullptr);
        CHECK(block && streamalloc_deallocate(pool, block, placement, nullptr));
    });
    time_pairs("streamalloc_allocate_async", [&] {
        void* block = streamalloc_allocate_async(pool, 4096, 0, placement, GENERIC, raw, nullptr);
        CHECK(block && streamalloc_deallocate_async(pool, block, placement, raw, nullptr));
    });
    streamalloc_stream* stream = streamalloc_stream_attach(pool, raw);
    time_pairs("streamalloc_allocate_on", [&] {
        void* block = streamalloc_allocate_on(stream, 4096, 0, placement, GENERIC, nullptr);
        CHECK(block && streamalloc_deallocate_on(stream, block, placement, nullptr));
    });
    CHECK(streamalloc_stream_detach(stream) && streamalloc_pool_destroy(pool));
}
