// A stand-in with just the names that the shim and its driver use. Not TensorRT's ABI.
#pragma once

#include <cstdint>

namespace nvinfer2 {
namespace safe {

enum class MemoryPlacement : uint32_t { kNONE, kMANAGED, kGPU, kCPU = 4, kCPU_PINNED = 0x80 };
enum class MemoryUsage : uint32_t { kGENERIC, kIMMUTABLE = 3, kSCRATCH = 5, kIOTENSOR };
enum class Severity : uint32_t { kINTERNAL_ERROR, kERROR, kWARNING, kINFO, kVERBOSE, kDEBUG };
enum class ErrorCode : int32_t { kINVALID_ARGUMENT = 3, kINVALID_STATE = 9 };

class ISafeRecorder {
public:
    explicit ISafeRecorder(Severity level) : level_(level) {}
    virtual ~ISafeRecorder() = default;
    virtual Severity getSeverity() const noexcept { return level_; }
    virtual bool reportError(ErrorCode, char const*) noexcept = 0;
    virtual bool reportWarn(char const*) noexcept = 0;
    virtual bool reportInfo(char const*) noexcept = 0;
    virtual bool reportVerbose(char const*) noexcept = 0;
    virtual bool reportDebug(char const*) noexcept = 0;

private:
    Severity level_;
};

struct ISafeMemAllocator {
    virtual ~ISafeMemAllocator() = default;
    virtual void* allocate(uint64_t, uint64_t, MemoryPlacement, MemoryUsage,
                           ISafeRecorder&) noexcept = 0;
    virtual bool deallocate(void*, MemoryPlacement, ISafeRecorder&) noexcept = 0;
};

} // namespace safe
} // namespace nvinfer2
