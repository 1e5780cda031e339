// libcuda: what asyncinfer calls through cuda-bindings.
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "gpu.h"

static char contexts[DEVICES];
static __thread int pushed;

#define CALL (note("%s", __func__), require(pushed > 0, "no context is current"))

int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *found) {
    *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
    if (found) *found = !*function;
    return OK;
}

int cuInit(unsigned flags) { return OK; }
int cuDriverGetVersion(int *version) { *version = VERSION; return OK; }
int cuDeviceGet(int *device, int index) { *device = index; return index < DEVICES ? OK : INVALID_DEVICE; }
int cuDeviceGetName(char *name, int size, int device) { strncpy(name, "Stand-in", size); return OK; }
int cuDeviceTotalMem_v2(size_t *total, int device) { *total = TOTAL_BYTES; return OK; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { *free = *total = TOTAL_BYTES; return OK; }

int cuDevicePrimaryCtxRetain(void **context, int device) { *context = contexts + device; return OK; }
int cuDevicePrimaryCtxRelease(int device) { return OK; }
int cuCtxGetCurrent(void **context) { *context = contexts; return OK; }
int cuCtxSetCurrent(char *context) { *current_device() = context - contexts; return OK; }
int cuCtxPushCurrent(void *context) { pushed++; return OK; }
int cuCtxPopCurrent(void **context) { pushed--; return OK; }

int cuStreamCreate(Stream **stream, unsigned flags) {
    require(flags & 1, "a blocking stream waits for the default stream");
    *stream = new_stream();
    return OK;
}
int cuStreamDestroy(Stream *stream) { CALL; return OK; }
int cuStreamSynchronize(Stream *stream) { CALL; return wait_for_stream(stream); }

int cuEventCreate(Event **event, unsigned flags) { CALL; *event = new_event(flags & 1); return OK; }
int cuEventDestroy(Event *event) { CALL; free(event); return OK; }
int cuEventRecord(Event *event, Stream *stream) { note("cuEventRecord %p", stream); record(event, stream); return status(); }
int cuEventSynchronize(Event *event) { CALL; return wait_for_event(event); }
int cuEventElapsedTime(float *ms, Event *start, Event *end) { CALL; *ms = between_ms(start, end); return OK; }

int cuMemAlloc(void **address, size_t size) { CALL; *address = allocate(size, false); return status(); }
int cuMemFree(void *address) { CALL; release(address); return OK; }
int cuMemcpyDtoH(void *target, void *source, size_t size) { CALL; memcpy(target, bytes_at(source), size); return OK; }
int cuMemcpyAsync(void *target, void *source, size_t size, Stream *stream) {
    note("cuMemcpyAsync %s %p", is_on_device(source) ? "device" : "upload", stream);
    copy_later(stream, target, source, has_fault("damage") && is_on_device(source) ? size / 2 : size);
    return status();
}

typedef struct { char bytes[64]; } Handle;

int cuIpcGetMemHandle(Handle *handle, void *address) { CALL; share(address, handle->bytes); return OK; }
int cuIpcCloseMemHandle(void *address) { CALL; release(address); return OK; }
int cuIpcOpenMemHandle(void **address, Handle handle, unsigned flags) {
    CALL;
    *address = open_shared(handle.bytes);
    return has_fault("no ipc") ? INVALID_VALUE : OK;
}

// A mapped GL buffer is a copy of it, at a new address each time.

typedef struct { unsigned buffer; int size; void *address; } Resource;

static void *gl(const char *name) {
    void *egl = dlopen("libEGL.so.1", RTLD_NOW);
    require(((void *(*)(void))dlsym(egl, "eglGetCurrentContext"))(), "no GL context is current");
    return ((void *(*)(const char *))dlsym(egl, "eglGetProcAddress"))(name);
}

static void transfer(const char *name, Resource *resource) {
    void (*function)(unsigned, long, long, void *) = gl(name);
    function(resource->buffer, 0, resource->size, bytes_at(resource->address));
}

int cuGLGetDevices(unsigned *count, int *devices, unsigned room, int which) {
    *count = 1, *devices = has_fault("other gpu");
    return OK;
}
int cuGraphicsGLRegisterBuffer(Resource **resource, unsigned buffer, unsigned flags) {
    enum { GL_BUFFER_SIZE = 0x8764 };
    void (*ask)(unsigned, unsigned, int *) = gl("glGetNamedBufferParameteriv");
    CALL;
    *resource = calloc(1, sizeof **resource);
    ask((*resource)->buffer = buffer, GL_BUFFER_SIZE, &(*resource)->size);
    return OK;
}
int cuGraphicsUnregisterResource(Resource *resource) {
    bool (*exists)(unsigned) = gl("glIsBuffer");
    CALL;
    require(exists(resource->buffer) && !resource->address, "unregistered too late, or while mapped");
    free(resource);
    return OK;
}
int cuGraphicsMapResources(unsigned count, Resource **resource, Stream *stream) {
    CALL;
    require(!(*resource)->address, "mapped twice");
    (*resource)->address = allocate((*resource)->size, false);
    transfer("glGetNamedBufferSubData", *resource);
    return OK;
}
int cuGraphicsResourceGetMappedPointer(void **address, size_t *size, Resource *resource) {
    require(resource->address, "not mapped");
    *address = resource->address, *size = resource->size;
    return OK;
}
int cuGraphicsUnmapResources(unsigned count, Resource **resource, Stream *stream) {
    CALL;
    wait_for_stream(stream);  // Later GL work sees what the stream has done.
    transfer("glNamedBufferSubData", *resource);
    (*resource)->address = NULL;
    return OK;
}
