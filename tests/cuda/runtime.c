// libcudart: what ONNX Runtime's provider needs an answer from.
#include <string.h>

#include "gpu.h"

// The fields of CUDA 13's cudaDeviceProp that the provider divides by or chooses kernels by.
typedef struct {
    char name[256], identifiers[32];
    size_t total_bytes, shared_bytes;
    int registers, warp;
    size_t pitch;
    int block_threads, block[3], grid[3];
    size_t constant_bytes;
    int major, minor;
    size_t alignments[2];
    int multiprocessors, others[54], multiprocessor_threads;
} Properties;

static __thread Stream *configured;

int cudaGetDeviceProperties(Properties *properties, int device) {
    *properties = (Properties){
        "Stand-in", .total_bytes = TOTAL_BYTES, .shared_bytes = 48 << 10, .warp = 32,
        .block_threads = 1024, .block = {1024, 1024, 64}, .grid = {0x7fffffff, 65535, 65535},
        .major = 8, .minor = 6, .multiprocessors = 28, .multiprocessor_threads = 1536,
    };
    return OK;
}
int cudaDeviceGetAttribute(int *value, int attribute, int device) {
    enum { WARP = 10, MAJOR = 75, MINOR = 76 };
    *value = attribute == MAJOR ? 8 : attribute == MINOR ? 6 : attribute == WARP ? 32 : 1024;
    return OK;
}
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { *blocks = 1; return OK; }
int cudaGetDeviceCount(int *count) { *count = DEVICES; return OK; }
int cudaGetDevice(int *device) { *device = *current_device(); return OK; }
int cudaSetDevice(int device) { *current_device() = device; return OK; }
int cudaDriverGetVersion(int *version) { *version = VERSION; return OK; }
int cudaRuntimeGetVersion(int *version) { *version = VERSION; return OK; }
int cudaMemGetInfo(size_t *free, size_t *total) { *free = *total = TOTAL_BYTES; return OK; }
int cudaGetLastError(void) { return OK; }
int cudaPeekAtLastError(void) { return OK; }
const char *cudaGetErrorName(int error) { return "cudaErrorIllegalAddress"; }
const char *cudaGetErrorString(int error) { return "an illegal memory access was encountered"; }

int cudaMalloc(void **address, size_t size) {
    note("cudaMalloc on %d", *current_device());
    *address = allocate(size, false);
    return status();
}
int cudaMallocHost(void **address, size_t size) {
    note("cudaMallocHost %zu", size);
    *address = allocate(size, true);
    return status();
}
int cudaHostAlloc(void **address, size_t size, unsigned flags) { return cudaMallocHost(address, size); }
int cudaFree(void *address) { note("cudaFree"); release(address); return OK; }
int cudaFreeHost(void *address) { return cudaFree(address); }

static const char *way(void *target, void *source) {
    return !is_on_device(source) ? "upload" : is_on_device(target) ? "device" : "download";
}
int cudaMemcpy(void *target, void *source, size_t size, int kind) {
    note("cudaMemcpy %s on %d", way(target, source), *current_device());
    memmove(bytes_at(target), bytes_at(source), size);  // It waits for no stream of ours.
    return status();
}
int cudaMemcpyAsync(void *target, void *source, size_t size, int kind, Stream *stream) {
    note("cudaMemcpyAsync %s %p", way(target, source), stream);
    copy_later(stream, target, source, size);
    return OK;
}

int cudaStreamCreate(Stream **stream) { note("cudaStreamCreate"); *stream = new_stream(); return OK; }
int cudaStreamCreateWithFlags(Stream **stream) { return cudaStreamCreate(stream); }
int cudaStreamCreateWithPriority(Stream **stream) { return cudaStreamCreate(stream); }
int cudaStreamIsCapturing(Stream *stream, int *capturing) { *capturing = 0; return OK; }
int cudaStreamSynchronize(Stream *stream) { note("cudaStreamSynchronize"); return wait_for_stream(stream); }
int cudaLaunchHostFunc(Stream *stream, void (*function)(void *), void *argument) {
    call_later(stream, function, argument);
    return OK;
}

// What nvcc makes of a kernel's launch.

typedef struct { unsigned x, y, z; } Dimensions;

int __cudaPushCallConfiguration(Dimensions grid, Dimensions block, size_t shared, Stream *stream) {
    configured = stream;
    return OK;
}
int __cudaPopCallConfiguration(Dimensions *grid, Dimensions *block, size_t *shared, Stream **stream) { return OK; }
int __cudaGetKernel(void **kernel) { *kernel = &configured; return OK; }
int __cudaLaunchKernel(void) { launch(configured); return OK; }
void *__cudaRegisterFatBinary(void) { static void *module; return &module; }
void __cudaRegisterFatBinaryEnd(void) {}
void __cudaUnregisterFatBinary(void) {}
void __cudaRegisterFunction(void) {}
void __cudaRegisterVar(void) {}
