// The allocator for TensorRT's safe runtime. C++14.
// SPDX-License-Identifier: MIT OR Apache-2.0

#ifndef STREAMALLOC_TENSORRT_SAFE_HPP
#define STREAMALLOC_TENSORRT_SAFE_HPP

#include <NvInferSafeMemAllocator.h>

#include "../streamalloc.h"

namespace streamalloc {

// Serves every placement from `pool`, which must outlive it. Each call reports to the recorder
// that it is given.
class SafeMemAllocator final : public nvinfer2::safe::ISafeMemAllocator {
    using Recorder = nvinfer2::safe::ISafeRecorder;
    using Placement = nvinfer2::safe::MemoryPlacement;

public:
    explicit SafeMemAllocator(streamalloc_pool const* pool) noexcept : pool_(pool) {}

    void* allocate(uint64_t size, uint64_t alignment, Placement placement,
                   nvinfer2::safe::MemoryUsage usage, Recorder& recorder) noexcept override {
        streamalloc_recorder const to = forwarding_to(recorder);
        return streamalloc_allocate(pool_, size, alignment, static_cast<uint32_t>(placement),
                                    static_cast<uint32_t>(usage), &to);
    }

    bool deallocate(void* block, Placement placement, Recorder& recorder) noexcept override {
        streamalloc_recorder const to = forwarding_to(recorder);
        return streamalloc_deallocate(pool_, block, static_cast<uint32_t>(placement), &to);
    }

    // Suits streamalloc_config::recorder too, which is where leaks are reported.
    static streamalloc_recorder forwarding_to(Recorder& recorder) noexcept {
        // `forward` filters, so a call with nothing to say never asks for the severity.
        return {&forward, &recorder, STREAMALLOC_SEVERITY_DEBUG};
    }

private:
    static void forward(void* context, uint32_t severity, int32_t code, char const* text) noexcept {
        Recorder& recorder = *static_cast<Recorder*>(context);
        if (severity <= STREAMALLOC_SEVERITY_ERROR) {
            recorder.reportError(static_cast<nvinfer2::safe::ErrorCode>(code), text);
        } else if (severity <= static_cast<uint32_t>(recorder.getSeverity())) {
            switch (severity) {
            case STREAMALLOC_SEVERITY_WARNING: recorder.reportWarn(text); break;
            case STREAMALLOC_SEVERITY_INFO: recorder.reportInfo(text); break;
            case STREAMALLOC_SEVERITY_VERBOSE: recorder.reportVerbose(text); break;
            default: recorder.reportDebug(text); break;
            }
        }
    }

    streamalloc_pool const* pool_;
};

} // namespace streamalloc

#endif
