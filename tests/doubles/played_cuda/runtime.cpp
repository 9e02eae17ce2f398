// The CUDA runtime's functions, as NVIDIA's header declares them.
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "machine.hpp"

namespace {

constexpr size_t kLongestPitch = (size_t{1} << 31) - 1;

struct Event {
    int gpu;
    bool timed;
    Point point;
    std::shared_ptr<double> reached_ms;
};

Event& event_of(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }
bool is_done(Point point) { return !point.stream || point.stream->done >= point.count; }

void* new_block(Blocks& blocks, size_t size, int gpu) {
    auto* block = static_cast<char*>(std::aligned_alloc(512, (size + 511) / 512 * 512));
    require(block, cudaErrorMemoryAllocation);
    std::memset(block, 0xa5, size);  // so that reading too early gives a wrong result
    blocks[block] = {size, gpu};
    return block;
}

Block take_block(Blocks& blocks, void* address, int status) {
    auto node = blocks.extract(static_cast<char*>(address));
    require(!node.empty(), status);
    return node.mapped();
}

Block unpin(Call& call, void* address, int status) {
    call.current();
    for (int gpu = 0; gpu < std::ssize(machine().gpus); ++gpu) call.wait_for_gpu(gpu);
    return take_block(machine().pinned_memory, address, status);
}

enum class Where { Device, Pinned, Pageable };

Where locate(const void* start, size_t size) {
    const auto* on_device = find(machine().device_memory, start);
    const auto* block = on_device ? on_device : find(machine().pinned_memory, start);
    if (!block) return Where::Pageable;
    const char* end = static_cast<const char*>(start) + size;
    require(end <= block->first + block->second.size, cudaErrorInvalidValue);
    return on_device ? Where::Device : Where::Pinned;
}

// Pageable memory is read before the call returns, and a copy into it blocks.
void copy(Call& call, void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width,
          size_t height, cudaMemcpyKind kind, Stream& stream) {
    if (!width || !height) return;
    const size_t extent = (height - 1) * from_pitch + width;
    const Where source = locate(from, extent), target = locate(to, (height - 1) * to_pitch + width);
    const int direction = 2 * (source == Where::Device) + (target == Where::Device);
    require(kind == cudaMemcpyDefault || kind == direction, cudaErrorInvalidValue);
    machine().pageable_copies += source == Where::Pageable || target == Where::Pageable;
    const auto* bytes = static_cast<const char*>(from);
    std::vector<char> staged(bytes, bytes + (source == Where::Pageable ? extent : 0));
    const Point end = call.enqueue(stream, [=, staged = std::move(staged)] {
        const char* first = staged.empty() ? bytes : staged.data();
        for (size_t row = 0; row < height; ++row) {
            std::memmove(static_cast<char*>(to) + row * to_pitch, first + row * from_pitch, width);
        }
    });
    if (target == Where::Pageable) call.wait(end);
}

}  // namespace

extern "C" cudaError_t played_unknown_call() { return cudaErrorNotSupported; }

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaDriverGetVersion(int* version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

// Devices

cudaError_t cudaGetDeviceCount(int* count) {
    return api([&](Call&) { *count = machine().gpus.size(); });
}

cudaError_t cudaGetDevice(int* ordinal) {
    return api([&](Call&) { *ordinal = context_stack().empty() ? 0 : context_stack().back(); });
}

cudaError_t cudaSetDevice(int ordinal) {
    return api([&](Call& call) {
        call.open(ordinal);  // since CUDA 12
        if (!context_stack().empty()) context_stack().pop_back();
        context_stack().push_back(ordinal);
    });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int ordinal) {
    return api([&](Call& call) {
        *properties = {.name = "Played H100", .memPitch = kLongestPitch, .major = 9};
        properties->totalGlobalMem = size_t{1} << 30;
        std::memcpy(properties->uuid.bytes, call.gpu(ordinal).uuid().data(), 16);
    });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int ordinal) {
    return api([&](Call& call) {
        call.gpu(ordinal);
        *value = attribute == cudaDevAttrComputeCapabilityMajor ? 9 : 0;
    });
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int ordinal) {
    return api(
        [&](Call& call) { snprintf(text, size, "0000:F%d:00.0", call.gpu(ordinal).number); });
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int ordinal, int peer) {
    return api([&](Call& call) { *can = &call.gpu(ordinal) != &call.gpu(peer); });
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned) {
    return api([&](Call& call) {
        call.open(peer);
        const bool is_new = call.gpu(call.current()).peers.insert(peer).second;
        require(is_new, cudaErrorPeerAccessAlreadyEnabled);
    });
}

cudaError_t cudaDeviceSynchronize() {
    return api([&](Call& call) {
        call.wait_for_gpu(call.current());
        call.current();
    });
}

// Memory

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    return api([&](Call& call) {
        const Gpu& gpu = call.gpu(call.current());
        *free = gpu.memory - gpu.used;
        *total = size_t{1} << 30;
    });
}

cudaError_t cudaMalloc(void** address, size_t size) {
    return api([&](Call& call) {
        Gpu& gpu = call.gpu(call.current());
        require(size <= gpu.memory - gpu.used, cudaErrorMemoryAllocation);
        *address = size ? new_block(machine().device_memory, size, call.current()) : nullptr;
        gpu.used += size;
    });
}

cudaError_t cudaFree(void* address) {
    return api([&](Call& call) {
        call.current();
        if (!address) return;
        const Block block = take_block(machine().device_memory, address, cudaErrorInvalidValue);
        call.wait_for_gpu(block.gpu);
        call.gpu(block.gpu).used -= block.size;
        std::free(address);
    });
}

cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) {
    return api(
        [&](Call& call) { *address = new_block(machine().pinned_memory, size, call.current()); });
}

cudaError_t cudaFreeHost(void* address) {
    return api([&](Call& call) {
        unpin(call, address, cudaErrorInvalidValue);
        std::free(address);
    });
}

cudaError_t cudaHostRegister(void* address, size_t size, unsigned) {
    return api([&](Call& call) {
        Blocks& pinned = machine().pinned_memory;
        const char* start = static_cast<char*>(address);
        const auto next = pinned.lower_bound(start);
        require(!find(pinned, start) && (next == pinned.end() || next->first >= start + size),
                cudaErrorHostMemoryAlreadyRegistered);
        pinned[start] = {size, call.current()};
    });
}

cudaError_t cudaHostUnregister(void* address) {
    return api([&](Call& call) { unpin(call, address, cudaErrorHostMemoryNotRegistered); });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
    return api([&](Call&) {
        *attributes = {.type = cudaMemoryTypeUnregistered, .device = cudaInvalidDeviceId};
        void* same = const_cast<void*>(address);
        if (const auto* block = find(machine().device_memory, address)) {
            *attributes = {cudaMemoryTypeDevice, block->second.gpu, same, nullptr};
        } else if ((block = find(machine().pinned_memory, address))) {
            *attributes = {cudaMemoryTypeHost, block->second.gpu, same, same};
        }
    });
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                              size_t width, size_t height, cudaMemcpyKind kind, cudaStream_t on) {
    return api([&](Call& call) {
        for (size_t pitch : {to_pitch, from_pitch}) {
            require(width <= pitch && pitch <= kLongestPitch, cudaErrorInvalidPitchValue);
        }
        copy(call, to, to_pitch, from, from_pitch, width, height, kind, call.stream(on));
    });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t on) {
    return api([&](Call& call) { copy(call, to, 0, from, 0, size, 1, kind, call.stream(on)); });
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
    const cudaError_t status = cudaMemcpyAsync(to, from, size, kind, nullptr);
    return status ? status : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int to_gpu, const void* from, int from_gpu, size_t size,
                                cudaStream_t on) {
    return api([&](Call& call) {
        for (auto [address, gpu] : {std::pair<const void*, int>(to, to_gpu), {from, from_gpu}}) {
            const auto* block = find(machine().device_memory, address);
            require(block && block->second.gpu == gpu, cudaErrorInvalidValue);
        }
        copy(call, to, 0, from, 0, size, 1, cudaMemcpyDeviceToDevice, call.stream(on));
    });
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t size, cudaStream_t on) {
    return api([&](Call& call) {
        require(!size || locate(address, size) == Where::Device, cudaErrorInvalidValue);
        call.enqueue(call.stream(on), [=] { std::memset(address, value, size); });
    });
}

// Streams and events

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned flags, int) {
    return api([&](Call& call) {
        // Never deleted, since events may point to it.
        auto* stream = new Stream{call.current(), !(flags & cudaStreamNonBlocking)};
        machine().live_streams.insert(stream);
        call.gpu(stream->gpu).streams.insert(stream);
        *handle = reinterpret_cast<cudaStream_t>(stream);
    });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned flags) {
    return cudaStreamCreateWithPriority(handle, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* handle) { return cudaStreamCreateWithFlags(handle, 0); }

cudaError_t cudaStreamDestroy(cudaStream_t handle) {
    return api([&](Call& call) { machine().live_streams.erase(&call.stream(handle)); });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
    *status = cudaStreamCaptureStatusNone;
    return api([&](Call& call) { call.stream(handle); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
    return api([&](Call& call) { call.wait(call.enqueue(call.stream(handle), {})); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
    return api([&](Call& call) { call.enqueue(call.stream(handle), {}, event_of(event).point); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned flags) {
    return api([&](Call& call) {
        auto* event = new Event{call.current(), !(flags & cudaEventDisableTiming)};
        *handle = reinterpret_cast<cudaEvent_t>(event);
    });
}

cudaError_t cudaEventDestroy(cudaEvent_t handle) {
    return api([&](Call& call) {
        call.current();
        delete &event_of(handle);
    });
}

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t on) {
    return api([&](Call& call) {
        Event& event = event_of(handle);
        Stream& stream = call.stream(on);
        require(event.gpu == stream.gpu, cudaErrorInvalidResourceHandle);
        auto reached_ms = event.reached_ms = std::make_shared<double>();
        event.point =
            call.enqueue(stream, [reached_ms, &stream] { *reached_ms = stream.clock_ms; });
    });
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
    return api([&](Call& call) {
        call.current();
        call.wait(event_of(handle).point);
    });
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
    return api([&](Call& call) {
        call.current();
        require(is_done(event_of(handle).point), cudaErrorNotReady);
    });
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t first, cudaEvent_t second) {
    return api([&](Call& call) {
        call.current();
        for (const Event& event : {event_of(first), event_of(second)}) {
            require(event.timed && event.reached_ms, cudaErrorInvalidResourceHandle);
            require(is_done(event.point), cudaErrorNotReady);
        }
        *ms = *event_of(second).reached_ms - *event_of(first).reached_ms;
    });
}
