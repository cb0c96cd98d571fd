// What a recent driver adds to fake_cuda.c: mappings, registering, peers, green contexts and
// context ids. It also has the switches that break them. One thread at a time may map.

#include <sys/mman.h>

enum { INVALID_VALUE = 1, ALREADY_ENABLED = 704, ON_DEVICE = 1, MOST_MAPPINGS = 256 };
enum { HOST_MAPPING, DEVICE_MAPPING, RDMA, REGISTERING, PEERS, ROUTES };

typedef struct { int kind, id; } Location;
typedef struct { int kind, handle_types; Location location; void *win32; char compression, rdma; } Properties;
typedef struct { Location location; int flags; } Access;
typedef struct { size_t start, size, rdma, devices; } Mapping;

static Mapping mappings[MOST_MAPPINGS];
static size_t codes[ROUTES], refusals, mapped, ranges, enabled_peers;

static int refusal(int route) {
    refusals += codes[route] != 0;
    return codes[route];
}

static Mapping *mapping_at(size_t address) {
    for (Mapping *m = mappings; m < mappings + MOST_MAPPINGS; m++)
        if (address - m->start < m->size) return m;
    return NULL;
}

size_t fake_refuse(size_t route, size_t code) { return codes[route] = code; }
size_t fake_refusals(void) { return refusals; }
size_t fake_mapped_bytes(void) { return mapped; }
size_t fake_address_ranges(void) { return ranges; }
size_t fake_enabled_peers(void) { return enabled_peers; }
size_t fake_reset(void) { return ++resets; }
size_t fake_set_in_callback(size_t on) { return in_callback = on; }
size_t fake_is_rdma_capable(size_t address) { return mapping_at(address)->rdma; }
size_t fake_devices_with_access(size_t address) { return mapping_at(address)->devices; }
size_t fake_spans_mappings(size_t start, size_t size) { return mapping_at(start) != mapping_at(start + size - 1); }
size_t fake_stream_in(size_t context) {
    char *stream;
    stack[++depth] = context;
    create(&stream, 0);
    depth--;
    return (size_t)stream;
}

int cuCtxGetId(size_t context, size_t *id) { *id = context + 10 * resets; return in_callback ? NOT_PERMITTED : 0; }
int cuCtxGetDevice(int *device) { *device = stack[depth] % FIRST_CONTEXT; return 0; }
int cuCtxRecordEvent(size_t context, char *event) { return context_of(event) == context ? 0 : INVALID_CONTEXT; }
int cuStreamSynchronize(char *stream) { return context_of(stream) ? 0 : INVALID_CONTEXT; }
int cuStreamGetGreenCtx(char *stream, size_t *green) { *green = context_of(stream) / GREEN; return 0; }

int cuDeviceCanAccessPeer(int *can, int device, int owner) { *can = !refusal(PEERS); return 0; }
int cuCtxEnablePeerAccess(size_t owner, unsigned flags) {
    if (owner == stack[depth]) return INVALID_CONTEXT;
    size_t peer = 1 << stack[depth] % FIRST_CONTEXT;
    if (enabled_peers & peer) return ALREADY_ENABLED;
    enabled_peers |= peer;
    return 0;
}

int cuMemHostRegister_v2(void *start, size_t size, unsigned flags) { return refusal(REGISTERING); }
int cuMemHostUnregister(void *start) { return 0; }

int cuMemGetAllocationGranularity(size_t *size, Properties *properties, int option) { *size = 2 << 20; return 0; }
int cuMemAddressReserve(size_t *start, size_t size, size_t align, size_t hint, size_t flags) {
    void *range = mmap(NULL, size + align, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    *start = ((size_t)range + align - 1) / align * align;
    ranges++;
    return 0;
}
int cuMemAddressFree(void *start, size_t size) { ranges--; return munmap(start, size); }

// The handle is just the RDMA flag.
int cuMemCreate(size_t *memory, size_t size, Properties *properties, size_t flags) {
    int code = refusal(properties->location.kind == ON_DEVICE ? DEVICE_MAPPING : HOST_MAPPING);
    *memory = properties->rdma;
    return code || !properties->rdma ? code : refusal(RDMA);
}
int cuMemRelease(size_t memory) { return 0; }
int cuMemMap(size_t start, size_t size, size_t offset, size_t memory, size_t flags) {
    Mapping *vacant = mappings;
    while (vacant->size) if (++vacant == mappings + MOST_MAPPINGS) abort();
    *vacant = (Mapping){start, size, memory, 0};
    mapped += size;
    return mprotect((void *)start, size, PROT_READ | PROT_WRITE);
}
int cuMemSetAccess(size_t start, size_t size, Access *access, size_t count) {
    Mapping *mapping = mapping_at(start);
    if (!mapping || mapping->size != size) return INVALID_VALUE;
    for (; count--; access++)
        if (access->location.kind == ON_DEVICE) mapping->devices |= 1 << access->location.id;
    return 0;
}
int cuMemUnmap(size_t start, size_t size) {
    mapping_at(start)->size = 0;
    mapped -= size;
    return mprotect((void *)start, size, PROT_NONE);
}
