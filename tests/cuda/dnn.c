// libcudnn: enough for the provider to choose one engine for each convolution.
#include <stdint.h>
#include <stdlib.h>

#include "gpu.h"

size_t cudnnGetVersion(void) { return 91200; }
size_t cudnnGetCudartVersion(void) { return VERSION; }
const char *cudnnGetErrorString(int error) { return "the stand-in has no errors"; }
void cudnnGetLastErrorString(char *message, size_t room) { *message = 0; }

int cudnnBackendCreateDescriptor(int kind, void **descriptor) { *descriptor = malloc(1); return OK; }
int cudnnBackendGetAttribute(void *descriptor, int name, int type, int64_t room, int64_t *count, void *values) {
    enum { TYPE_INT64 = 3, HEURISTIC_RESULTS = 202, SHARED_MEMORY_USED = 304 };
    if (count) *count = name == HEURISTIC_RESULTS || room == 1;
    if (values && room && type == TYPE_INT64) *(int64_t *)values = 0;
    if (values && name == SHARED_MEMORY_USED) *(int32_t *)values = 0;
    return OK;
}
