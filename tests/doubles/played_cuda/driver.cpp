// The driver's functions, as NVIDIA's header declares them. A module is a library of CPU code.
#include <cuda.h>
#include <dlfcn.h>
#include <ucontext.h>

#include <cstring>
#include <span>
#include <string>

#include "kernel.hpp"
#include "machine.hpp"

Index threadIdx, blockIdx, blockDim, gridDim;

namespace {

struct Loaded {
    int gpu;
    void* address;  // of a library, or of a Kernel in it
};

// The threads of a block take turns, each from one barrier to the next. `swapcontext` would make a
// system call for each turn, so a context only starts a fiber, which then serves every block.
using Jump = void* [5];
struct Fiber {
    Jump resume;
    bool started, ended;
    char stack[32 << 10];
};
Jump scheduler;
Fiber* running;
std::function<void()> thread_body;
int running_gpu;

void for_each(Index size, Index& index, auto visit) {
    for (unsigned z = 0; z < size.z; ++z) {
        for (unsigned y = 0; y < size.y; ++y) {
            for (unsigned x = 0; x < size.x; ++x) index = {x, y, z}, visit();
        }
    }
}

[[gnu::noinline]] void jump(Jump to) { __builtin_longjmp(to, 1); }

[[gnu::noinline]] void give_way() {
    if (!__builtin_setjmp(running->resume)) jump(scheduler);
}

[[gnu::noinline]] void start_fiber() {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = running->stack, .ss_flags = 0, .ss_size = sizeof running->stack};
    auto serve = [] {
        for (;; give_way()) thread_body(), running->ended = true;
    };
    makecontext(&context, serve, 0);
    running->started = true;
    setcontext(&context);
}

[[gnu::noinline]] void take_turn() {
    if (!__builtin_setjmp(scheduler)) running->started ? jump(running->resume) : start_fiber();
}

void run_block_with_barriers() {
    static Fiber fibers[1024];
    for (Fiber& fiber : std::span(fibers, blockDim.x * blockDim.y * blockDim.z))
        fiber.ended = false;
    for (bool ended = false; !ended;) {
        ended = true;
        running = fibers;
        for_each(blockDim, threadIdx, [&] {
            if (!running->ended) take_turn();
            ended &= running++->ended;
        });
    }
}

void run_grid(const Kernel& kernel, std::vector<std::vector<char>>& values) {
    std::vector<void*> arguments;
    for (auto& value : values) arguments.push_back(value.data());
    auto run_thread = [&] { kernel.run_thread(arguments.data()); };
    thread_body = run_thread;
    for_each(gridDim, blockIdx, [&] {
        kernel.has_barriers ? run_block_with_barriers() : for_each(blockDim, threadIdx, run_thread);
    });
}

int bound_gpu() {
    require(!context_stack().empty(), CUDA_ERROR_INVALID_CONTEXT);
    return context_stack().back();
}

CUcontext context_of(Gpu& gpu) { return reinterpret_cast<CUcontext>(&gpu); }

}  // namespace

void __syncthreads() { give_way(); }
void __trap() { machine().gpus[running_gpu].fault = cudaErrorLaunchFailure; }

CUresult cuGetErrorName(CUresult status, const char** name) {
    static const std::map<int, const char*> names = {
        {1, "CUDA_ERROR_INVALID_VALUE"},     {2, "CUDA_ERROR_OUT_OF_MEMORY"},
        {3, "CUDA_ERROR_NOT_INITIALIZED"},   {46, "CUDA_ERROR_DEVICE_UNAVAILABLE"},
        {201, "CUDA_ERROR_INVALID_CONTEXT"}, {400, "CUDA_ERROR_INVALID_HANDLE"},
        {500, "CUDA_ERROR_NOT_FOUND"},       {719, "CUDA_ERROR_LAUNCH_FAILED"}};
    *name = names.contains(status) ? names.at(status) : "CUDA_ERROR_UNKNOWN";
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult status, const char** text) {
    return cuGetErrorName(status, text);
}

CUresult cuInit(unsigned) {
    return api<CUresult>([](Call&) {});
}

// The unpublished interface, through which NVRTC and CUPTI would reach a driver.
CUresult cuGetExportTable(const void** table, const CUuuid*) {
    *table = nullptr;
    return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuDeviceGetCount(int* count) { return CUresult(cudaGetDeviceCount(count)); }

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    return api<CUresult>([&](Call& call) { *device = call.gpu(ordinal).null.gpu; });
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
    return api<CUresult>(
        [&](Call& call) { std::memcpy(uuid, call.gpu(device).uuid().data(), 16); });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    return api<CUresult>([&](Call& call) { *context = context_of(call.open(device)); });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) { return cuInit(0); }

CUresult cuCtxPushCurrent(CUcontext context) {
    return api<CUresult>([&](Call&) {
        require(context, CUDA_ERROR_INVALID_CONTEXT);
        context_stack().push_back(reinterpret_cast<Gpu*>(context)->null.gpu);
    });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
    return api<CUresult>([&](Call& call) {
        const CUcontext popped = context_of(call.gpu(bound_gpu()));
        if (context) *context = popped;
        context_stack().pop_back();
    });
}

CUresult cuModuleLoadData(CUmodule* module, const void* path) {
    // One from a cache may be linked to an earlier build of this driver.
    const std::string file = static_cast<const char*>(path);
    void* library =
        file.starts_with(std::getenv("PLAYED_CUDA")) ? dlopen(file.c_str(), RTLD_NOW) : nullptr;
    return api<CUresult>([&](Call&) {
        require(library, CUDA_ERROR_INVALID_IMAGE);
        *module = reinterpret_cast<CUmodule>(new Loaded{bound_gpu(), library});
    });
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }  // its kernels may still be in a queue

CUresult cuModuleGetFunction(CUfunction* function, CUmodule handle, const char* name) {
    const auto& module = *reinterpret_cast<Loaded*>(handle);
    void* kernel = dlsym(module.address, (std::string("played_") + name).c_str());
    if (!kernel) return CUDA_ERROR_NOT_FOUND;
    *function = reinterpret_cast<CUfunction>(new Loaded{module.gpu, kernel});
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction handle, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned, CUstream on,
                        void** arguments, void**) {
    return api<CUresult>([&](Call& call) {
        const auto& function = *reinterpret_cast<Loaded*>(handle);
        const auto& kernel = *static_cast<Kernel*>(function.address);
        const int gpu = bound_gpu();
        Stream& stream = call.stream(on);
        require(function.gpu == gpu && stream.gpu == gpu, CUDA_ERROR_INVALID_HANDLE);
        const size_t threads = size_t{block_x} * block_y * block_z;
        require(grid_x && threads && threads <= 1024, CUDA_ERROR_INVALID_VALUE);
        std::vector<std::vector<char>> values;
        for (size_t i = 0; i < kernel.parameter_count; ++i) {
            const auto* value = static_cast<char*>(arguments[i]);
            values.emplace_back(value, value + kernel.parameter_sizes[i]);
        }
        call.enqueue(stream, [=, &kernel]() mutable {
            running_gpu = gpu;
            gridDim = {grid_x, grid_y, grid_z};
            blockDim = {block_x, block_y, block_z};
            run_grid(kernel, values);
        });
    });
}
