// Stream order and graph capture through the TensorRT shim, on a real GPU.

#include <cuda_runtime_api.h>
#include <streamalloc/tensorrt.hpp>

#include <atomic>
#include <thread>

#include "check.h"
#include "timing.hpp"

#define CUDA(call) CHECK((call) == cudaSuccess)

namespace {

// Large enough for a fence after each free.
size_t const BLOCK = 2 * MIB;

cudaStream_t new_stream() {
    cudaStream_t stream;
    CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
}

// Holds back a stream for a fixed time, so that a call that waits by mistake cannot hang the test.
struct Delay {
    explicit Delay(cudaStream_t stream) { CUDA(cudaLaunchHostFunc(stream, sleep, this)); }
    ~Delay() { CUDA(cudaDeviceSynchronize()); }

    static void sleep(void* self) {
        std::this_thread::sleep_for(std::chrono::milliseconds(300));
        static_cast<Delay*>(self)->is_over = true;
    }

    std::atomic<bool> is_over{false};
};

// A pool with room for two blocks, one of them taken for good: a freed block is the only one left.
struct Tight {
    Tight() : pool(create(), &streamalloc_pool_destroy), shim(pool.get()) {
        CHECK((ballast = shim.allocate(BLOCK, 0, 0)));
    }
    ~Tight() { CHECK(shim.deallocate(ballast) && stats_of(pool.get(), GPU).live_blocks == 0); }

    static streamalloc_pool* create() {
        streamalloc_config config = config_for(STREAMALLOC_BACKEND_CUDA);
        config.gpu.limit = config.gpu.reserve = 2 * BLOCK;
        config.recorder.report = [](void*, uint32_t, int32_t, char const* text) {
            printf("    recorded: %s\n", text);
        };
        return streamalloc_pool_create(&config);
    }

    void* take(cudaStream_t stream) { return shim.allocateAsync(BLOCK, 256, 0, stream); }

    std::unique_ptr<streamalloc_pool, bool (*)(streamalloc_pool*)> pool;
    streamalloc::GpuAsyncAllocator shim;
    void* ballast;
};

// `make` gives the stream that frees; a created one is destroyed with its work still queued.
template <class Make> void a_free_waits_for_queued_work(Make make) {
    Tight tight;
    cudaStream_t const other = new_stream(), stream = make();
    void* block = tight.take(stream);
    Delay delay(stream);
    CHECK(block && tight.shim.deallocateAsync(block, stream) && !delay.is_over);
    if (stream != nullptr && stream != cudaStreamPerThread) {
        CUDA(cudaStreamDestroy(stream));
    }
    CHECK(tight.take(other) == block && delay.is_over);
    CHECK(tight.shim.deallocateAsync(block, other));
    CUDA(cudaStreamDestroy(other));
}

void an_attached_stream_reuses_at_once(cudaStream_t stream) {
    Tight tight;
    CHECK(tight.shim.attach(stream));
    void* block = tight.take(stream);
    Delay delay(stream);
    CHECK(block && tight.shim.deallocateAsync(block, stream));
    CHECK(tight.take(stream) == block && !delay.is_over);
    CHECK(tight.shim.deallocateAsync(block, stream));
}

void an_announced_capture_reuses_and_holds_its_block(cudaStream_t raw) {
    Tight tight;
    streamalloc_stream* stream = streamalloc_stream_attach_announced(tight.pool.get(), raw);
    auto take_and_free = [&] {
        void* block = streamalloc_allocate_on(stream, BLOCK, 0, GPU, 0, nullptr);
        CHECK(block);
        CUDA(cudaMemsetAsync(block, 42, BLOCK, raw));
        CHECK(streamalloc_deallocate_on(stream, block, GPU, nullptr));
    };
    take_and_free();
    CUDA(cudaStreamSynchronize(raw));
    cudaGraph_t graph;
    CHECK(streamalloc_stream_announce_capture(stream));
    CUDA(cudaStreamBeginCapture(raw, cudaStreamCaptureModeGlobal));
    for (int round = 0; round < 4; round++) take_and_free();
    CUDA(cudaStreamEndCapture(raw, &graph));
    CHECK(streamalloc_stream_end_announcement(stream));
    CHECK(stats_of(tight.pool.get(), GPU).graph_held_bytes == BLOCK);
    CUDA(cudaGraphDestroy(graph));
    for (int waited = 0; stats_of(tight.pool.get(), GPU).graph_held_bytes > 0; waited++) {
        CHECK(waited < 2000);
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    CHECK(streamalloc_stream_detach(stream));
}

void a_capture_survives_and_holds_its_block(cudaStream_t stream, bool attached) {
    Tight tight;
    CHECK(!attached || tight.shim.attach(stream));
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    void* block = tight.take(stream);
    CHECK(block);
    CUDA(cudaMemsetAsync(block, 42, BLOCK, stream));
    CUDA(cudaMemcpyAsync(tight.ballast, block, BLOCK, cudaMemcpyDeviceToDevice, stream));
    CHECK(tight.shim.deallocateAsync(block, stream));
    if (attached) CHECK(tight.take(stream) == block);
    CHECK(!tight.take(stream)); // This goes through every way of finding room.
    if (attached) CHECK(tight.shim.deallocateAsync(block, stream));
    CUDA(cudaStreamEndCapture(stream, &graph));
    CUDA(cudaGraphInstantiateWithFlags(&executable, graph, 0));
    CUDA(cudaGraphDestroy(graph));
    CUDA(cudaGraphLaunch(executable, stream));
    CUDA(cudaStreamSynchronize(stream));
    char byte = 0;
    CUDA(cudaMemcpy(&byte, tight.ballast, 1, cudaMemcpyDeviceToHost));
    CHECK(byte == 42 && stats_of(tight.pool.get(), GPU).graph_held_bytes == BLOCK);

    // The driver says that a graph has gone from a thread of its own.
    CUDA(cudaGraphExecDestroy(executable));
    for (int waited = 0; stats_of(tight.pool.get(), GPU).graph_held_bytes > 0; waited++) {
        CHECK(waited < 2000);
        CUDA(cudaDeviceSynchronize());
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    CHECK(tight.take(stream) == block && tight.shim.deallocateAsync(block, stream));
}

void a_per_thread_capture_refuses_a_free_and_survives() {
    Tight tight;
    cudaGraph_t graph;
    CUDA(cudaStreamBeginCapture(cudaStreamPerThread, cudaStreamCaptureModeGlobal));
    void* block = tight.take(cudaStreamPerThread);
    CHECK(block && !tight.shim.deallocateAsync(block, cudaStreamPerThread));
    CUDA(cudaStreamEndCapture(cudaStreamPerThread, &graph));
    CUDA(cudaGraphDestroy(graph));
    CHECK(tight.shim.deallocateAsync(block, cudaStreamPerThread));
}

void time_everything(cudaStream_t stream) {
    for (uint32_t placement : {GPU, PINNED}) {
        printf("CUDA back end, ");
        time_routes(STREAMALLOC_BACKEND_CUDA, placement, stream);
    }
    printf("4 KiB blocks, device memory\n");
    time_pairs("streamalloc_torch_ordered_alloc", [&] {
        void* block = streamalloc_torch_ordered_alloc(4096, 0, stream);
        streamalloc_torch_ordered_free(block, 4096, 0, stream);
    });
    time_pairs("cudaMallocAsync", [&] {
        void* block;
        CUDA(cudaMallocAsync(&block, 4096, stream));
        CUDA(cudaFreeAsync(block, stream));
    });
}

} // namespace

int main(int argc, char** argv) {
    cudaStream_t const stream = new_stream();
    if (wants_timing(argc, argv)) {
        time_everything(stream);
    }
    RUN(a_free_waits_for_queued_work(new_stream));
    RUN(a_free_waits_for_queued_work([] { return cudaStream_t{}; }));
    RUN(a_free_waits_for_queued_work([] { return cudaStreamPerThread; }));
    RUN(an_attached_stream_reuses_at_once(stream));
    RUN(an_announced_capture_reuses_and_holds_its_block(stream));
    RUN(a_capture_survives_and_holds_its_block(stream, false));
    RUN(a_capture_survives_and_holds_its_block(stream, true));
    RUN(a_per_thread_capture_refuses_a_free_and_survives());
}
