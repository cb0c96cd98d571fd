// Drives the C++ shims through base-class pointers, as TensorRT would, on the host back end.

#include <streamalloc/tensorrt.hpp>
#include <streamalloc/tensorrt_safe.hpp>

#include <atomic>
#include <deque>
#include <stdexcept>
#include <string>
#include <thread>

#include "check.h"
#include "timing.hpp"

namespace {

using namespace nvinfer2::safe;

int const THREADS = 4;
int const ROUNDS = 5000;

// Spells the levels that it hears, by their initials. Only `errors` may be raced on.
struct Recorder final : ISafeRecorder {
    explicit Recorder(Severity level = Severity::kERROR) : ISafeRecorder(level) {}

    bool reportError(ErrorCode reported, char const*) noexcept override {
        code = reported;
        return ++errors > 0;
    }
    bool reportWarn(char const*) noexcept override { return hear('W'); }
    bool reportInfo(char const*) noexcept override { return hear('I'); }
    bool reportVerbose(char const*) noexcept override { return hear('V'); }
    bool reportDebug(char const*) noexcept override { return hear('D'); }

    bool hear(char level) {
        heard += level;
        return true;
    }

#ifdef NV_INFER_SAFE_RECORDER_H
    // TensorRT's own base class demands these too.
    int32_t getNbErrors() const noexcept override { return errors; }
    ErrorCode getErrorCode(int32_t) const noexcept override { return code; }
    char const* getErrorDesc(int32_t) const noexcept override { return ""; }
    bool hasOverflowed() const noexcept override { return false; }
    void clear() noexcept override { errors = 0; }
    int32_t incRefCount() noexcept override { return 1; }
    int32_t decRefCount() noexcept override { return 1; }
#endif

    std::atomic<int> errors{0};
    std::atomic<ErrorCode> code{};
    std::string heard;
};

// A pool that must end with no leak, and with no error that a test has not accounted for.
struct Pool {
    Pool() {
        streamalloc_config config = config_for(STREAMALLOC_BACKEND_HOST);
        config.recorder = streamalloc::SafeMemAllocator::forwarding_to(recorder);
        raw = streamalloc_pool_create(&config);
    }
    ~Pool() { CHECK(streamalloc_pool_destroy(raw) && recorder.errors == 0); }

    Recorder recorder;
    streamalloc_pool* raw;
};

template <class Work> void on_threads(Work work) {
    std::vector<std::thread> threads;
    for (int thread = 0; thread < THREADS; thread++) {
        threads.emplace_back(work, thread);
    }
    for (std::thread& thread : threads) {
        thread.join();
    }
}

// Each block is filled with a byte of its own, so an overlap shows when it is freed.
template <class Allocate, class Free> void churn(Allocate allocate, Free free) {
    on_threads([&](int thread) {
        std::deque<std::pair<char*, std::string>> live;
        for (int round = 0; round < ROUNDS || !live.empty(); round++) {
            if (round < ROUNDS) {
                std::string bytes(1 + round * 7919 % 80000, char(round * THREADS + thread));
                uint64_t const align = uint64_t{1} << round % 10;
                char* block = static_cast<char*>(allocate(bytes.size(), align, round));
                CHECK(block && reinterpret_cast<uintptr_t>(block) % align == 0);
                bytes.copy(block, bytes.size());
                live.emplace_back(block, std::move(bytes));
            }
            if (round >= 16) {
                auto const& oldest = live.front();
                CHECK(memcmp(oldest.first, oldest.second.data(), oldest.second.size()) == 0);
                CHECK(free(oldest.first, round));
                live.pop_front();
            }
        }
    });
}

void the_safe_allocator_serves_many_threads() {
    Pool pool;
    streamalloc::SafeMemAllocator shim(pool.raw);
    ISafeMemAllocator* base = &shim;
    auto const pinned = MemoryPlacement::kCPU_PINNED;
    churn(
        [&](uint64_t size, uint64_t align, int) {
            return base->allocate(size, align, pinned, MemoryUsage::kSCRATCH, pool.recorder);
        },
        [&](void* block, int) { return base->deallocate(block, pinned, pool.recorder); });
    CHECK(stats_of(pool.raw, PINNED).total_frees == THREADS * ROUNDS);
}

void the_safe_allocator_reports_to_its_caller() {
    Pool pool;
    Recorder caller(Severity::kINTERNAL_ERROR);
    streamalloc::SafeMemAllocator shim(pool.raw);
    ISafeMemAllocator* base = &shim;
    auto const cpu = MemoryPlacement::kCPU;
    CHECK(!base->allocate(0, 0, cpu, MemoryUsage::kIOTENSOR, caller));
    CHECK(base->deallocate(nullptr, cpu, caller) && caller.errors == 0);
    CHECK(!base->allocate(8, 0, MemoryPlacement::kNONE, MemoryUsage::kIOTENSOR, caller));
    CHECK(caller.errors.exchange(0) == 1 && caller.code == ErrorCode::kINVALID_ARGUMENT);

    void* block = base->allocate(256, 0, cpu, MemoryUsage::kIOTENSOR, caller);
    CHECK(stats_of(pool.raw, CPU).io_tensor_bytes == 256);
    std::atomic<int> freed{0};
    on_threads([&](int) { freed += base->deallocate(block, cpu, caller); });
    CHECK(freed == 1 && caller.errors == THREADS - 1);
}

void lesser_messages_are_filtered_and_errors_are_not() {
    for (uint32_t wanted = 0; wanted <= STREAMALLOC_SEVERITY_DEBUG; wanted++) {
        Recorder recorder(static_cast<Severity>(wanted));
        streamalloc_recorder const to = streamalloc::SafeMemAllocator::forwarding_to(recorder);
        for (uint32_t severity = 0; severity <= to.severity; severity++) {
            to.report(to.context, severity, STREAMALLOC_CODE_INVALID_STATE, "");
        }
        CHECK(recorder.errors == 2 && recorder.code == ErrorCode::kINVALID_STATE);
        CHECK(recorder.heard == std::string("WIVD", wanted < 2 ? 0 : wanted - 1));
    }
}

void the_async_allocator_serves_many_threads_and_streams() {
    Pool pool;
    streamalloc::GpuAsyncAllocator shim(pool.raw, PINNED);
    nvinfer1::IGpuAllocator* base = &shim;
    // The null, legacy and per-thread handles, which need no CUDA.
    auto const stream = [](uintptr_t round) { return reinterpret_cast<cudaStream_t>(round % 3); };
    CHECK(shim.attach(stream(1)) && shim.attach(stream(1)));
    CHECK(!shim.attach(stream(2)) && pool.recorder.errors.exchange(0) == 1);
    churn([&](uint64_t size, uint64_t align,
              int round) { return base->allocateAsync(size, align, 0, stream(round)); },
          [&](void* block, int round) { return base->deallocateAsync(block, stream(round / 3)); });
    CHECK(stats_of(pool.raw, PINNED).total_frees == THREADS * ROUNDS);

    void* block = shim.allocate(8, 0, 0);
    CHECK(block && shim.deallocate(block) && !base->deallocateAsync(block, nullptr));
    CHECK(!base->allocateAsync(0, 0, 0, nullptr) && base->deallocateAsync(nullptr, nullptr));
    CHECK(pool.recorder.errors.exchange(0) == 1);
}

void the_async_allocator_wants_device_memory_by_default() {
    Pool pool;
    CHECK(!streamalloc::GpuAsyncAllocator(pool.raw).allocateAsync(8, 0, 0, nullptr));
    CHECK(pool.recorder.errors.exchange(0) == 1 && stats_of(pool.raw, GPU).failed_allocations == 1);
}

void pytorch_gets_an_exception_rather_than_null() {
    for (auto allocate : {streamalloc_torch_tensor_alloc, streamalloc_torch_ordered_alloc}) {
        CHECK(!allocate(0, 0, nullptr));
        for (int absent : {-1, 127, 128}) {
            std::string what;
            try {
                allocate(8, absent, nullptr);
            } catch (std::runtime_error const& error) {
                what = error.what();
            }
            CHECK(what.find("streamalloc: ") == 0 && what.find("device") != std::string::npos);
            CHECK(!streamalloc_torch_pool(absent));
        }
    }
}

} // namespace

int main(int argc, char** argv) {
    RUN(the_safe_allocator_serves_many_threads());
    RUN(the_safe_allocator_reports_to_its_caller());
    RUN(lesser_messages_are_filtered_and_errors_are_not());
    RUN(the_async_allocator_serves_many_threads_and_streams());
    RUN(the_async_allocator_wants_device_memory_by_default());
    RUN(pytorch_gets_an_exception_rather_than_null());
    if (wants_timing(argc, argv)) {
        printf("Host back end, ");
        time_routes(STREAMALLOC_BACKEND_HOST, PINNED, nullptr);
    }
}
