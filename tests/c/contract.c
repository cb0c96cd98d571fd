/* The C interface's contract, from C99, on the host back end. */

#include "check.h"

#define PER_THREAD ((struct CUstream_st *)2)

static struct {
    int errors, messages;
    int32_t code;
    char text[256];
} seen;

static void record(void *context, uint32_t severity, int32_t code, const char *text) {
    CHECK(context == &seen && strlen(text) < sizeof seen.text);
    if (severity <= STREAMALLOC_SEVERITY_ERROR) {
        seen.errors++;
        seen.code = code;
        strcpy(seen.text, text);
    } else {
        CHECK(code == STREAMALLOC_CODE_SUCCESS);
        seen.messages++;
    }
}

static const streamalloc_recorder recorder = {record, &seen, STREAMALLOC_SEVERITY_ERROR};

/* Whether exactly one error has come since the last call, and is this one. */
static bool recorded(int32_t code, const char *words) {
    bool is_match = seen.errors == 1 && seen.code == code && strstr(seen.text, words);
    seen.errors = 0;
    return is_match;
}

static bool invalid(const char *words) {
    return recorded(STREAMALLOC_CODE_INVALID_ARGUMENT, words);
}

static streamalloc_config host_config(void) {
    streamalloc_config config = config_for(STREAMALLOC_BACKEND_HOST);
    config.recorder = recorder;
    return config;
}

/* One of the three pairs of functions. Null handles stand for a missing pool. */
typedef struct route {
    enum { NO_STREAM, ASYNC, ATTACHED } kind;
    streamalloc_pool *pool;
    streamalloc_stream *stream;
    const streamalloc_recorder *recorder;
} route;

static char *take(route r, uint64_t size, uint64_t align, uint32_t placement, uint32_t usage) {
    switch (r.kind) {
    case NO_STREAM: return streamalloc_allocate(r.pool, size, align, placement, usage, r.recorder);
    case ASYNC:
        return streamalloc_allocate_async(r.pool, size, align, placement, usage, NULL, r.recorder);
    default: return streamalloc_allocate_on(r.stream, size, align, placement, usage, r.recorder);
    }
}

static bool give(route r, void *block, uint32_t placement) {
    switch (r.kind) {
    case NO_STREAM: return streamalloc_deallocate(r.pool, block, placement, r.recorder);
    case ASYNC: return streamalloc_deallocate_async(r.pool, block, placement, NULL, r.recorder);
    default: return streamalloc_deallocate_on(r.stream, block, placement, r.recorder);
    }
}

static void blocks_are_aligned_writable_and_counted(route r) {
    uint64_t align;
    for (align = 0; align <= MIB; align = align ? 2 * align : 1) {
        char *block = take(r, 1000, align, PINNED, STREAMALLOC_USAGE_SCRATCH);
        streamalloc_stats stats = stats_of(r.pool, PINNED);
        CHECK(block && (align == 0 || (uintptr_t)block % align == 0));
        CHECK(stats.live_blocks == 1 && stats.scratch_bytes == stats.live_bytes);
        CHECK(stats.live_bytes == 1024 || (align > 1024 && stats.live_bytes == align));
        memset(block, 7, 1000);
        CHECK(give(r, block, PINNED));
    }
}

static void nothing_is_not_an_error(route r) {
    CHECK(!take(r, 0, 0, CPU, GENERIC));
    CHECK(give(r, NULL, CPU) && give(r, NULL, STREAMALLOC_PLACEMENT_NONE));
    CHECK(seen.errors == 0);
}

static void bad_requests_are_recorded(route r) {
    CHECK(!take(r, 8, 3, CPU, GENERIC) && invalid("power of two"));
    CHECK(!take(r, UINT64_MAX, 0, CPU, GENERIC) && invalid("overflow"));
    CHECK(!take(r, 8, 0, STREAMALLOC_PLACEMENT_NONE, GENERIC) && invalid("placement"));
    CHECK(!take(r, 8, 0, GPU | CPU, GENERIC) && invalid("placement"));
    CHECK(!take(r, 8, 0, CPU, 1) && invalid("usage"));
    CHECK(!take(r, 8, 0, GPU, GENERIC) && recorded(STREAMALLOC_CODE_UNSUPPORTED_STATE, "Gpu"));
    CHECK(!take(r, 9 * MIB, 0, CPU, GENERIC));
    CHECK(recorded(STREAMALLOC_CODE_FAILED_ALLOCATION, "limit 8388608"));
}

static void bad_frees_change_nothing(route r) {
    char *block = take(r, 4096, 0, CPU, GENERIC);
    CHECK(!give(r, block + 256, CPU) && invalid("inside"));
    CHECK(!give(r, block, PINNED) && invalid("was freed as"));
    CHECK(!give(r, block, 3) && invalid("placement"));
    CHECK(!give(r, &seen, CPU) && invalid("not allocated"));
    CHECK(give(r, block, CPU));
    CHECK(!give(r, block, CPU) && invalid("double free"));
}

static void any_route_frees_the_block(route r) {
    route other = r;
    for (other.kind = NO_STREAM; other.kind <= ATTACHED; other.kind++) {
        CHECK(give(other, take(r, 4096, 0, CPU, GENERIC), CPU));
    }
    CHECK(stats_of(r.pool, CPU).total_frees > 0 && stats_of(r.pool, CPU).live_blocks == 0);
}

static void a_given_recorder_replaces_the_pools(route r) {
    const streamalloc_recorder deaf = {NULL, NULL, 0};
    r.recorder = &deaf;
    CHECK(!take(r, 8, 3, CPU, GENERIC) && !give(r, &seen, CPU) && seen.errors == 0);
}

static void null_handles_are_errors(route r) {
    r.pool = NULL;
    r.stream = NULL;
    CHECK(!take(r, 8, 0, CPU, GENERIC) && !give(r, NULL, CPU) && seen.errors == 0);
    r.recorder = &recorder;
    CHECK(!take(r, 8, 0, CPU, GENERIC) && invalid("null"));
    CHECK(!give(r, &seen, CPU) && invalid("null"));
}

static void streams_are_checked(streamalloc_pool *pool) {
    struct CUstream_st *foreign = (struct CUstream_st *)&seen;
    void *block = streamalloc_allocate_async(pool, 8, 0, CPU, GENERIC, PER_THREAD, NULL);
    CHECK(block);
    CHECK(!streamalloc_allocate_async(pool, 8, 0, CPU, GENERIC, foreign, NULL) && invalid("host"));
    CHECK(!streamalloc_deallocate_async(pool, block, CPU, foreign, NULL) && invalid("host"));
    CHECK(streamalloc_deallocate_async(pool, block, CPU, PER_THREAD, NULL));
    CHECK(!streamalloc_stream_attach(pool, PER_THREAD) && invalid("per-thread"));
}

static void pool_calls_check_their_arguments(streamalloc_pool *pool) {
    streamalloc_stats stats;
    uint32_t backend;
    CHECK(streamalloc_pool_backend(pool, &backend) && backend == STREAMALLOC_BACKEND_HOST);
    CHECK(!streamalloc_pool_backend(pool, NULL) && invalid("null"));
    CHECK(!streamalloc_pool_stats(pool, CPU, NULL) && invalid("null"));
    CHECK(!streamalloc_pool_stats(pool, 0, &stats) && invalid("placement"));
    CHECK(!streamalloc_pool_seal(pool, 0) && invalid("seal"));
    CHECK(!streamalloc_pool_backend(NULL, &backend) && !streamalloc_pool_stats(NULL, CPU, &stats));
    CHECK(!streamalloc_pool_seal(NULL, STREAMALLOC_SEAL_GROWTH) && !streamalloc_pool_trim(NULL, 0));
    CHECK(!streamalloc_stream_attach(NULL, NULL) && !streamalloc_stream_detach(NULL));
    CHECK(!streamalloc_pool_destroy(NULL));
}

static void trim_gives_memory_back(streamalloc_pool *pool) {
    CHECK(streamalloc_pool_trim(pool, UINT64_MAX) && stats_of(pool, CPU).reserved_bytes > 0);
    CHECK(streamalloc_pool_trim(pool, 0) && stats_of(pool, CPU).reserved_bytes == 0);
}

static void configurations_are_checked(void) {
    streamalloc_config config = host_config();
    CHECK(streamalloc_pool_destroy(streamalloc_pool_create(NULL)));
    config.device = 1000;
    CHECK(!streamalloc_pool_create(&config) && invalid("device"));
    config.backend = STREAMALLOC_BACKEND_CUDA;
    CHECK(!streamalloc_pool_create(&config));
    CHECK(recorded(STREAMALLOC_CODE_FAILED_INITIALIZATION, "device 1000"));
    config.backend = 3;
    CHECK(!streamalloc_pool_create(&config) && invalid("back end"));
    config = host_config();
    config.cpu.limit = MIB;
    config.cpu.reserve = 2 * MIB;
    CHECK(!streamalloc_pool_create(&config) && invalid("reservation"));
}

static void a_sealed_pool_lives_on_its_reservation(void) {
    streamalloc_config config = host_config();
    route r = {NO_STREAM, NULL, NULL, NULL};
    char *block;
    config.cpu_pinned.reserve = 2 * MIB;
    r.pool = streamalloc_pool_create(&config);
    CHECK(stats_of(r.pool, PINNED).reserved_bytes == 2 * MIB);
    CHECK(streamalloc_pool_seal(r.pool, STREAMALLOC_SEAL_GROWTH));
    CHECK((block = take(r, MIB, 0, PINNED, GENERIC)));
    CHECK(!take(r, 2 * MIB, 0, PINNED, GENERIC) && recorded(STREAMALLOC_CODE_INVALID_STATE, "seal"));
    CHECK(streamalloc_pool_seal(r.pool, STREAMALLOC_SEAL_ALLOCATION));
    CHECK(!take(r, 8, 0, PINNED, GENERIC) && recorded(STREAMALLOC_CODE_INVALID_STATE, "seal"));
    CHECK(give(r, block, PINNED) && streamalloc_pool_destroy(r.pool));
}

static void debug_mode_finds_an_overrun(void) {
    streamalloc_config config = host_config();
    route r = {NO_STREAM, NULL, NULL, NULL};
    char *block;
    config.debug = true;
    r.pool = streamalloc_pool_create(&config);
    CHECK((block = take(r, 100, 0, CPU, GENERIC)));
    block[100] = 0;
    CHECK(give(r, block, CPU) && streamalloc_pool_destroy(r.pool));
    CHECK(recorded(STREAMALLOC_CODE_INVALID_STATE, "overrun"));
}

static void the_last_handle_reports_leaks(uint32_t severity, int messages) {
    streamalloc_config config = host_config();
    route r = {ATTACHED, NULL, NULL, NULL};
    config.recorder.severity = severity;
    r.pool = streamalloc_pool_create(&config);
    r.stream = streamalloc_stream_attach(r.pool, NULL);
    seen.messages = 0;
    CHECK(streamalloc_pool_destroy(r.pool) && take(r, 8, 0, CPU, GENERIC) && seen.errors == 0);
    CHECK(streamalloc_stream_detach(r.stream));
    CHECK(recorded(STREAMALLOC_CODE_INVALID_STATE, "never freed") && seen.messages == messages);
}

static void add_size(void *total, void *block, uint64_t size, uint32_t placement, uint32_t usage) {
    CHECK(block && placement == PINNED && usage == STREAMALLOC_USAGE_SCRATCH);
    *(uint64_t *)total += size;
}

static void live_blocks_are_visited(route r) {
    uint64_t total = 0;
    void *small = take(r, 1024, 0, PINNED, STREAMALLOC_USAGE_SCRATCH);
    void *large = take(r, MIB, 0, PINNED, STREAMALLOC_USAGE_SCRATCH);
    CHECK(streamalloc_pool_visit_blocks(r.pool, add_size, &total) && total == MIB + 1024);
    CHECK(!streamalloc_pool_visit_blocks(r.pool, NULL, NULL) && invalid("visitor"));
    CHECK(give(r, small, PINNED) && give(r, large, PINNED));
}

static void announcements_come_in_pairs(const streamalloc_pool *pool) {
    streamalloc_stream *stream = streamalloc_stream_attach_announced(pool, NULL);
    CHECK(stream && !streamalloc_stream_end_announcement(stream) && invalid("no capture"));
    CHECK(streamalloc_stream_announce_capture(stream) && streamalloc_stream_end_announcement(stream));
    CHECK(!streamalloc_stream_announce_capture(NULL) && !streamalloc_stream_end_announcement(NULL));
    CHECK(streamalloc_stream_announce_capture(stream) && streamalloc_stream_detach(stream));
}

int main(void) {
    streamalloc_config config = host_config();
    route r = {NO_STREAM, NULL, NULL, NULL};
    config.cpu.limit = 8 * MIB;
    r.pool = streamalloc_pool_create(&config);
    r.stream = streamalloc_stream_attach(r.pool, NULL);
    RUN(announcements_come_in_pairs(r.pool));
    for (; r.kind <= ATTACHED; r.kind++) {
        RUN(blocks_are_aligned_writable_and_counted(r));
        RUN(live_blocks_are_visited(r));
        RUN(nothing_is_not_an_error(r));
        RUN(bad_requests_are_recorded(r));
        RUN(bad_frees_change_nothing(r));
        RUN(any_route_frees_the_block(r));
        RUN(a_given_recorder_replaces_the_pools(r));
        RUN(null_handles_are_errors(r));
    }
    RUN(streams_are_checked(r.pool));
    RUN(pool_calls_check_their_arguments(r.pool));
    RUN(trim_gives_memory_back(r.pool));
    CHECK(streamalloc_stream_detach(r.stream) && streamalloc_pool_destroy(r.pool));
    CHECK(seen.errors == 0);
    RUN(configurations_are_checked());
    RUN(a_sealed_pool_lives_on_its_reservation());
    RUN(debug_mode_finds_an_overrun());
    RUN(the_last_handle_reports_leaks(STREAMALLOC_SEVERITY_INTERNAL_ERROR, 0));
    RUN(the_last_handle_reports_leaks(STREAMALLOC_SEVERITY_WARNING, 1));
    return 0;
}
