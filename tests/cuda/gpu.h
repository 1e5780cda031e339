// A GPU that computes nothing, for ONNX Runtime's real CUDA provider and the real cuda-bindings.
//
// Kernels only take time. Copies are real, but happen as late as CUDA allows: when something waits
// for them. So a missing wait, or memory that is reused too soon, gives wrong numbers. The host
// cannot read device memory without crashing.
//
//   GPU_LOG        a file that gets every call, and every BREACH of a rule
//   GPU_FAULT      "no ipc", "other gpu" or "damage"
//   GPU_POISON     once this file exists, one process loses its context for good
//   GPU_KERNEL_US  how long each kernel takes
#include <stdbool.h>
#include <stddef.h>

enum { OK = 0, INVALID_VALUE = 1, INVALID_DEVICE = 101, ILLEGAL_ADDRESS = 700 };
enum { DEVICES = 2, VERSION = 13000 };
#define TOTAL_BYTES (16UL << 30)

typedef struct Stream Stream;
typedef struct Event Event;

void note(const char *format, ...);
void require(bool holds, const char *rule);
bool has_fault(const char *name);
int status(void);
int *current_device(void);

void *allocate(size_t size, bool is_pinned);
void release(void *address);
bool is_on_device(const void *address);
void *bytes_at(const void *address);
void share(void *address, char handle[64]);
void *open_shared(const char handle[64]);

Stream *new_stream(void);
void launch(Stream *stream);
void copy_later(Stream *stream, void *target, const void *source, size_t size);
void call_later(Stream *stream, void (*function)(void *), void *argument);
int wait_for_stream(Stream *stream);

Event *new_event(bool sleeps);
void record(Event *event, Stream *stream);
int wait_for_event(Event *event);
float between_ms(Event *start, Event *end);
