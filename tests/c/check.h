/* What every driver shares. It compiles as C and as C++. */

#ifndef CHECK_H
#define CHECK_H

#include <stdio.h>
#include <stdlib.h>
#include <streamalloc.h>
#include <string.h>

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition);                \
            abort();                                                                               \
        }                                                                                          \
    } while (0)

#define RUN(test) (test, printf("ok  %s\n", #test), fflush(stdout))

enum {
    MIB = 1 << 20,
    GPU = STREAMALLOC_PLACEMENT_GPU,
    CPU = STREAMALLOC_PLACEMENT_CPU,
    PINNED = STREAMALLOC_PLACEMENT_CPU_PINNED,
    GENERIC = STREAMALLOC_USAGE_GENERIC
};

static inline streamalloc_config config_for(uint32_t backend) {
    streamalloc_config config;
    memset(&config, 0, sizeof config);
    config.backend = backend;
    return config;
}

static inline streamalloc_stats stats_of(const streamalloc_pool *pool, uint32_t placement) {
    streamalloc_stats stats;
    CHECK(streamalloc_pool_stats(pool, placement, &stats));
    return stats;
}

#endif
