// The prebuilt std releases an `Arc` with `fetch_sub(Release)` and `fence(Acquire)`, but ThreadSanitizer
// ignores fences. This linker wrapper makes the decrement `AcqRel`, which gives the same ordering.
#include <stdint.h>

uint64_t __real___tsan_atomic64_fetch_sub(volatile uint64_t *address, uint64_t value, int order);

uint64_t __wrap___tsan_atomic64_fetch_sub(volatile uint64_t *address, uint64_t value, int order) {
    return __real___tsan_atomic64_fetch_sub(address, value, order == __ATOMIC_RELEASE ? __ATOMIC_ACQ_REL : order);
}
