/* streamalloc: a stream-ordered CUDA memory pool. C99. The manual is docs/c-and-cpp.md.
 *
 * Every function may be called from any thread. A null handle or an unknown enum value is an
 * error: the call returns NULL or false and changes nothing.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0 */

#ifndef STREAMALLOC_H
#define STREAMALLOC_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* What cudaStream_t and CUstream point to. */
struct CUstream_st;

typedef struct streamalloc_pool streamalloc_pool;
typedef struct streamalloc_stream streamalloc_stream;

/* Placements, usages, severities and error codes have TensorRT's values. */
enum {
    STREAMALLOC_PLACEMENT_NONE = 0, /* always an error */
    STREAMALLOC_PLACEMENT_MANAGED = 1,
    STREAMALLOC_PLACEMENT_GPU = 2,
    STREAMALLOC_PLACEMENT_CPU = 4,
    STREAMALLOC_PLACEMENT_CPU_PINNED = 0x80 /* mapped into the GPU at the same address */
};

enum {
    STREAMALLOC_USAGE_GENERIC = 0,
    STREAMALLOC_USAGE_IMMUTABLE = 3,
    STREAMALLOC_USAGE_SCRATCH = 5,
    STREAMALLOC_USAGE_IO_TENSOR = 6
};

enum {
    STREAMALLOC_SEVERITY_INTERNAL_ERROR = 0,
    STREAMALLOC_SEVERITY_ERROR = 1,
    STREAMALLOC_SEVERITY_WARNING = 2,
    STREAMALLOC_SEVERITY_INFO = 3,
    STREAMALLOC_SEVERITY_VERBOSE = 4,
    STREAMALLOC_SEVERITY_DEBUG = 5
};

enum {
    STREAMALLOC_CODE_SUCCESS = 0,
    STREAMALLOC_CODE_UNSPECIFIED_ERROR = 1,
    STREAMALLOC_CODE_INTERNAL_ERROR = 2,
    STREAMALLOC_CODE_INVALID_ARGUMENT = 3,
    STREAMALLOC_CODE_INVALID_CONFIG = 4,
    STREAMALLOC_CODE_FAILED_ALLOCATION = 5,
    STREAMALLOC_CODE_FAILED_INITIALIZATION = 6,
    STREAMALLOC_CODE_FAILED_EXECUTION = 7,
    STREAMALLOC_CODE_FAILED_COMPUTATION = 8,
    STREAMALLOC_CODE_INVALID_STATE = 9,
    STREAMALLOC_CODE_UNSUPPORTED_STATE = 10
};

enum {
    STREAMALLOC_BACKEND_AUTO = 0, /* GPU 0 if there is one, else the host */
    STREAMALLOC_BACKEND_CUDA = 1,
    STREAMALLOC_BACKEND_HOST = 2 /* no GPU or managed memory, and only the default streams */
};

enum {
    STREAMALLOC_SEAL_GROWTH = 1,    /* take no more from the driver or the process heap */
    STREAMALLOC_SEAL_ALLOCATION = 2 /* hand out nothing either */
};

/* Where errors and messages go. `report` is called from any thread, with no lock held, and must
 * return normally. `text` has at most 255 bytes and lasts for the call. Messages that are not
 * errors carry STREAMALLOC_CODE_SUCCESS.
 *
 * A function that takes a recorder uses the pool's own when given NULL. */
typedef struct streamalloc_recorder {
    void (*report)(void *context, uint32_t severity, int32_t code, const char *text); /* or NULL */
    void *context;
    uint32_t severity; /* the least important level wanted; errors are never filtered */
} streamalloc_recorder;

typedef struct streamalloc_budget {
    uint64_t limit;   /* the most bytes to reserve; 0 for the default, which follows the machine */
    uint64_t reserve; /* bytes to take when the pool is created */
} streamalloc_budget;

/* All zeros gives the defaults. */
typedef struct streamalloc_config {
    uint32_t backend;
    uint32_t device; /* the ordinal, for STREAMALLOC_BACKEND_CUDA; otherwise 0 */
    streamalloc_budget managed, gpu, cpu, cpu_pinned;
    uint64_t reserve_blocks;       /* blocks a sealed pool can track per stream; 0: up to 65,536 */
    uint64_t reclaim_timeout_ms;   /* the wait for pending frees at the limit; 0: two seconds */
    streamalloc_recorder recorder; /* copied; its context must outlive the pool */
    bool debug;                    /* guard bytes, poisoning and a quarantine */
} streamalloc_config;

/* One placement's counters. Live, pending, cached, graph-held and free bytes sum to reserved. */
typedef struct streamalloc_stats {
    uint64_t live_blocks;
    uint64_t live_bytes;
    uint64_t pending_bytes;    /* freed, but queued work may still use them */
    uint64_t cached_bytes;     /* not live, and kept at hand for one stream or thread */
    uint64_t graph_held_bytes; /* freed during a capture whose graph still exists */
    uint64_t free_bytes;
    uint64_t reserved_bytes;
    uint64_t limit_bytes;
    uint64_t unlocked_bytes; /* pinned bytes that the host back end was not allowed to lock */
    uint64_t largest_free_block;
    uint64_t peak_reserved_bytes;
    uint64_t peak_live_bytes; /* an upper bound: separate peaks, summed */
    uint64_t total_allocations;
    uint64_t total_frees;
    uint64_t total_allocated_bytes;
    uint64_t failed_allocations;
    uint64_t rejected_frees;
    uint64_t driver_allocations; /* times memory was taken from the driver; events do not count */
    uint64_t metadata_allocations;
    uint64_t metadata_bytes;
    uint64_t generic_bytes, immutable_bytes, scratch_bytes, io_tensor_bytes; /* live, by usage */
} streamalloc_stats;

/* ---- Pools. These report to the pool's recorder. ---- */

/* `config` may be NULL. Returns NULL on failure. A pool may start helper threads, which end with
 * it. When its device is full, it takes the idle memory of the other unsealed pools there. */
streamalloc_pool *streamalloc_pool_create(const streamalloc_config *config);

/* Waits for the work behind pending frees, reports leaks and gives the memory back. While streams
 * are attached, that is put off until the last is detached. No other call may be using `pool`.
 * Not for use in a stream callback, where the recorder could be called after it has returned. */
bool streamalloc_pool_destroy(streamalloc_pool *pool);

/* Writes STREAMALLOC_BACKEND_CUDA or STREAMALLOC_BACKEND_HOST. */
bool streamalloc_pool_backend(const streamalloc_pool *pool, uint32_t *backend);

bool streamalloc_pool_stats(const streamalloc_pool *pool, uint32_t placement,
                            streamalloc_stats *stats);

/* Calls `visitor` once for each block that is live. It may call the pool. */
typedef void streamalloc_block_visitor (void *context, void *block, uint64_t size,
                                        uint32_t placement, uint32_t usage);
bool streamalloc_pool_visit_blocks(const streamalloc_pool *pool, streamalloc_block_visitor *visitor,
                                   void *context);

/* Ends start-up, for good, and sets bookkeeping aside. Attach streams first. Frees still work. */
bool streamalloc_pool_seal(const streamalloc_pool *pool, uint32_t seal);

/* Waits for pending frees, then gives back idle memory until each placement has at most
 * `keep_bytes` reserved. Fails on a sealed pool. Not for use during a graph capture. */
bool streamalloc_pool_trim(const streamalloc_pool *pool, uint64_t keep_bytes);

/* ---- Blocks ----
 *
 * Allocating returns NULL for size 0, which is not recorded, and for any failure, which is.
 * `alignment` is a power of two, or 0 for any. Every block is aligned to at least 256 bytes.
 *
 * Freeing returns true if the block was released, or is NULL. A double, foreign, interior or
 * wrong-placement free is recorded, returns false and changes nothing. Any of the three pairs of
 * functions may free a block from any other. */

/* Without a stream. As with cudaFree, work queued anywhere on the device may still use a freed
 * block. Not for use during a graph capture. */
void *streamalloc_allocate(const streamalloc_pool *pool, uint64_t size, uint64_t alignment,
                           uint32_t placement, uint32_t usage,
                           const streamalloc_recorder *recorder);
bool streamalloc_deallocate(const streamalloc_pool *pool, void *block, uint32_t placement,
                            const streamalloc_recorder *recorder);

/* With a CUDA stream, which is never touched after the call returns. Work already queued on it may
 * still use a freed block. NULL is the legacy default stream. A capture on the stream stays valid,
 * and holds what is freed during it, without reuse, until its graph is destroyed. Allocating may
 * fence the whole device, which breaks a capture on another stream unless that one is attached.
 *
 * A free on cudaStreamPerThread is refused while that stream captures; the block stays live.
 * On a sealed pool, these two use the process heap only during a capture. */
void *streamalloc_allocate_async(const streamalloc_pool *pool, uint64_t size, uint64_t alignment,
                                 uint32_t placement, uint32_t usage, struct CUstream_st *stream,
                                 const streamalloc_recorder *recorder);
bool streamalloc_deallocate_async(const streamalloc_pool *pool, void *block, uint32_t placement,
                                  struct CUstream_st *stream,
                                  const streamalloc_recorder *recorder);

/* Promises that `stream` lives until it is detached, which lets the pool batch its fences and
 * reuse its device memory at once. Returns NULL on failure, and for cudaStreamPerThread. */
streamalloc_stream *streamalloc_stream_attach(const streamalloc_pool *pool,
                                              struct CUstream_st *stream);

/* As streamalloc_stream_attach, with one more promise: `stream` is not capturing, and each of its
 * captures will be announced. Calls on it then need not ask the driver, and are faster. */
streamalloc_stream *streamalloc_stream_attach_announced(const streamalloc_pool *pool,
                                                        struct CUstream_st *stream);

/* Call the first before the stream begins or joins a capture, and the second after that has ended.
 * The first fences the stream's frees, so that the capture can use their memory. */
bool streamalloc_stream_announce_capture(const streamalloc_stream *stream);
bool streamalloc_stream_end_announcement(const streamalloc_stream *stream);

/* Fences the stream's frees, without waiting for them. No other call may be using `stream`. */
bool streamalloc_stream_detach(streamalloc_stream *stream);

/* With an attached stream: the fast way. As with cudaMallocAsync, another stream must wait for this
 * one before it uses or frees a GPU block from here. A GPU block that is allocated and freed in one
 * capture is reused within it. All that a capture frees is held until its graph is destroyed. */
void *streamalloc_allocate_on(const streamalloc_stream *stream, uint64_t size, uint64_t alignment,
                              uint32_t placement, uint32_t usage,
                              const streamalloc_recorder *recorder);
bool streamalloc_deallocate_on(const streamalloc_stream *stream, void *block, uint32_t placement,
                               const streamalloc_recorder *recorder);

/* ---- For PyTorch ----
 *
 * The Python package installs these; see docs/pytorch.md. Each device gets a pool on first use,
 * which lasts as long as the process and reports to stderr. */

/* For CUDAPluggableAllocator, and safe only with the record_stream hook. PyTorch does not check for
 * NULL, so a failure throws. The first also needs that no stream it has seen is ever destroyed. */
void *streamalloc_torch_ordered_alloc(size_t size, int device, struct CUstream_st *stream);
void *streamalloc_torch_tensor_alloc(size_t size, int device, struct CUstream_st *stream);
void streamalloc_torch_ordered_free(void *block, size_t size, int device,
                                    struct CUstream_st *stream);

/* Its hooks. */
typedef struct streamalloc_torch_pool_id {
    uint64_t first, second;
} streamalloc_torch_pool_id;
void streamalloc_torch_record_stream(void *block, struct CUstream_st *stream);
void streamalloc_torch_empty_cache(void);
void streamalloc_torch_set_memory_fraction(double fraction, int device);
void streamalloc_torch_begin_pool(int device, streamalloc_torch_pool_id pool, const void *filter);
void streamalloc_torch_end_pool(int device, streamalloc_torch_pool_id pool);
void streamalloc_torch_release_pool(int device, streamalloc_torch_pool_id pool);

/* For torch.cuda.MemPool. A failure gives NULL, and a free waits for the device. */
void *streamalloc_torch_segment_alloc(size_t size, int device, struct CUstream_st *stream);
void streamalloc_torch_segment_free(void *block, size_t size, int device,
                                    struct CUstream_st *stream);

/* A device's pool, for statistics and trimming. NULL if the device has had no allocation. */
const streamalloc_pool *streamalloc_torch_pool(int device);

#ifdef __cplusplus
}
#endif

#endif
