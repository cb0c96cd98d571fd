// A CUDA driver with two devices and host memory. It is as old as the pool supports: it has no
// cuCtxRecordEvent, and none of the mapping functions that its attributes claim.
//
// -DINIT=n makes cuInit return n, and -DBARE leaves out every other function. -DMODERN adds those of
// fake_modern.c.

#include <stdatomic.h>
#include <stdlib.h>

#ifndef INIT
#define INIT 0
#endif

int cuInit(unsigned flags) { return INIT; }

#ifndef BARE
enum { INVALID_DEVICE = 101, INVALID_CONTEXT = 201, NOT_PERMITTED = 800 };
// A green context is its primary context plus GREEN.
enum { FIRST_CONTEXT = 100, GREEN = 1000, HEADER = 256 };

static _Thread_local size_t stack[8], depth;
static _Thread_local int in_callback;
static atomic_size_t objects, synchronizations, resets;

size_t fake_current_context(void) { return stack[depth]; }
size_t fake_objects(void) { return objects; }
size_t fake_synchronizations(void) { return synchronizations; }

// `objects` is what tells of a leak. This keeps LeakSanitizer from those that a reset abandons.
static char *volatile made[1 << 16];
static atomic_size_t made_count;

// Memory, streams and events each remember their context, and must be destroyed in it.
static int create(char **object, size_t size) {
    if (!stack[depth]) return INVALID_CONTEXT;
    char *header = aligned_alloc(HEADER, (size / HEADER + 2) * HEADER);
    made[made_count++ % (1 << 16)] = header;
    *(size_t *)header = stack[depth];
    ((size_t *)header)[1] = resets;
    *object = header + HEADER;
    objects++;
    return 0;
}

// As the real driver does, it crashes on a handle from before a reset.
static size_t context_of(char *object) {
    if (object <= (char *)2) return stack[depth];
    size_t *header = (size_t *)(object - HEADER);
    if (header[1] != resets) abort();
    return header[0];
}

static int destroy(char *object) {
    if (context_of(object) != stack[depth]) return INVALID_CONTEXT;
    free(object - HEADER);
    objects--;
    return 0;
}

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return in_callback ? NOT_PERMITTED : ordinal < 2 ? 0 : INVALID_DEVICE;
}
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    // Unified addressing, managed memory, concurrent access to it, and device and host mapping.
    *value = attribute == 41 || attribute == 83 || attribute == 89 || attribute == 102 || attribute == 141;
#ifdef MODERN
    // Registering, at the same address, and RDMA.
    *value |= attribute == 99 || attribute == 91 || attribute == 110;
#endif
    return 0;
}
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = 1 << 30; return 0; }
int cuDevicePrimaryCtxRetain(size_t *context, int device) { *context = FIRST_CONTEXT + device; return 0; }
int cuCtxPushCurrent_v2(size_t context) {
    if (in_callback) return NOT_PERMITTED;
    stack[++depth] = context;
    return 0;
}
int cuCtxPopCurrent_v2(size_t *context) { *context = stack[depth--]; return 0; }
int cuCtxSynchronize(void) { synchronizations++; return stack[depth] ? 0 : INVALID_CONTEXT; }
int cuThreadExchangeStreamCaptureMode(int *mode) { return 0; }

int cuMemAlloc_v2(char **start, size_t size) { return create(start, size); }
int cuMemAllocManaged(char **start, size_t size, unsigned flags) { return create(start, size); }
int cuMemHostAlloc(char **start, size_t size, unsigned flags) { return create(start, size); }
int cuMemFree_v2(char *start) { return destroy(start); }
int cuMemFreeHost(char *start) { return destroy(start); }

int cuStreamCreate(char **stream, unsigned flags) { return create(stream, 0); }
int cuStreamDestroy_v2(char *stream) { return destroy(stream); }
int cuStreamGetCtx(char *stream, size_t *context) { *context = context_of(stream); return 0; }
int cuStreamIsCapturing(char *stream, int *status) { *status = 0; return context_of(stream) ? 0 : INVALID_CONTEXT; }

int cuEventCreate(char **event, unsigned flags) { return create(event, 0); }
int cuEventDestroy_v2(char *event) { return destroy(event); }
int cuEventRecord(char *event, char *stream) {
    if (in_callback) abort();
    return context_of(event) == context_of(stream) % GREEN ? 0 : INVALID_CONTEXT;
}
int cuEventQuery(char *event) { context_of(event); return 0; }

#ifdef MODERN
#include "fake_modern.c"
#endif
#endif
