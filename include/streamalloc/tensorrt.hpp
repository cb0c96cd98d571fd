// The allocator for ordinary TensorRT, version 10 or later. C++14.
// SPDX-License-Identifier: MIT OR Apache-2.0

#ifndef STREAMALLOC_TENSORRT_HPP
#define STREAMALLOC_TENSORRT_HPP

#include <NvInferRuntime.h>

#include <memory>
#include <utility>
#include <vector>

#include "../streamalloc.h"

namespace streamalloc {

// Serves one placement from `pool`, which must outlive it, and reports to the pool's recorder.
class GpuAsyncAllocator final : public nvinfer1::IGpuAsyncAllocator {
public:
    explicit GpuAsyncAllocator(streamalloc_pool const* pool,
                               uint32_t placement = STREAMALLOC_PLACEMENT_GPU) noexcept
        : pool_(pool), placement_(placement) {}

    // Gives the fast path to a stream that outlives this allocator. Other streams work without it.
    // Not thread-safe: call it before handing the allocator to TensorRT.
    bool attach(cudaStream_t stream) {
        if (find(stream) == nullptr) {
            Attached attached(streamalloc_stream_attach(pool_, stream), &streamalloc_stream_detach);
            if (attached == nullptr) {
                return false;
            }
            streams_.emplace_back(stream, std::move(attached));
        }
        return true;
    }

    void* allocateAsync(uint64_t size, uint64_t alignment, nvinfer1::AllocatorFlags,
                        cudaStream_t stream) noexcept override {
        uint32_t const usage = STREAMALLOC_USAGE_GENERIC;
        if (streamalloc_stream const* attached = find(stream)) {
            return streamalloc_allocate_on(attached, size, alignment, placement_, usage, nullptr);
        }
        return streamalloc_allocate_async(pool_, size, alignment, placement_, usage, stream,
                                          nullptr);
    }

    bool deallocateAsync(void* block, cudaStream_t stream) noexcept override {
        if (streamalloc_stream const* attached = find(stream)) {
            return streamalloc_deallocate_on(attached, block, placement_, nullptr);
        }
        return streamalloc_deallocate_async(pool_, block, placement_, stream, nullptr);
    }

    // The base class would order these two on the default stream, which does not cover
    // non-blocking streams as cudaMalloc and cudaFree do.
    void* allocate(uint64_t size, uint64_t alignment, nvinfer1::AllocatorFlags) noexcept override {
        return streamalloc_allocate(pool_, size, alignment, placement_, STREAMALLOC_USAGE_GENERIC,
                                    nullptr);
    }

    bool deallocate(void* block) noexcept override {
        return streamalloc_deallocate(pool_, block, placement_, nullptr);
    }

private:
    using Attached = std::unique_ptr<streamalloc_stream, bool (*)(streamalloc_stream*)>;

    streamalloc_stream const* find(cudaStream_t stream) const noexcept {
        for (auto const& known : streams_) {
            if (known.first == stream) {
                return known.second.get();
            }
        }
        return nullptr;
    }

    streamalloc_pool const* pool_;
    uint32_t placement_;
    std::vector<std::pair<cudaStream_t, Attached>> streams_;
};

} // namespace streamalloc

#endif
