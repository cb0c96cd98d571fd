// A stand-in with just the names that the shim and its driver use. Not TensorRT's ABI.
#pragma once

#include <cstdint>

using cudaStream_t = struct CUstream_st*;

namespace nvinfer1 {

using AllocatorFlags = uint32_t;

struct IGpuAllocator {
    virtual ~IGpuAllocator() = default;
    virtual void* allocate(uint64_t, uint64_t, AllocatorFlags) noexcept = 0;
    virtual bool deallocate(void*) noexcept = 0;
    virtual void* allocateAsync(uint64_t, uint64_t, AllocatorFlags, cudaStream_t) noexcept = 0;
    virtual bool deallocateAsync(void*, cudaStream_t) noexcept = 0;
};

struct IGpuAsyncAllocator : IGpuAllocator {};

} // namespace nvinfer1
