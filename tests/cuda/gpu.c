#define _GNU_SOURCE
#include "gpu.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

// Addresses on the device are a window that cannot be read. Their bytes lie in a shadow of it.
static char *window, *shadow, *pinned;
static int shadow_file, log_file = -1;
static size_t used;

__attribute__((constructor)) static void start(void) {
    int anonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, writable = PROT_READ | PROT_WRITE;
    shadow_file = memfd_create("gpu", MFD_CLOEXEC);
    if (ftruncate(shadow_file, TOTAL_BYTES)) abort();
    window = mmap(NULL, TOTAL_BYTES, PROT_NONE, anonymous, -1, 0);
    shadow = mmap(NULL, TOTAL_BYTES, writable, MAP_SHARED, shadow_file, 0);
    pinned = mmap(NULL, TOTAL_BYTES, writable, anonymous, -1, 0);
    if (getenv("GPU_LOG")) log_file = open(getenv("GPU_LOG"), O_WRONLY | O_APPEND | O_CREAT, 0600);
}

void note(const char *format, ...) {
    char text[200];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (log_file >= 0) dprintf(log_file, "%d %d %s\n", getpid(), gettid(), text);
}

void require(bool holds, const char *rule) {
    if (!holds) note("BREACH %s", rule);
}

bool has_fault(const char *name) {
    return getenv("GPU_FAULT") && !strcmp(getenv("GPU_FAULT"), name);
}

int status(void) {
    static bool is_lost;
    is_lost |= getenv("GPU_POISON") && !unlink(getenv("GPU_POISON"));
    return is_lost ? ILLEGAL_ADDRESS : OK;
}

int *current_device(void) {
    static __thread int device;
    return &device;
}

// Streams.

typedef struct Work {
    struct Work *next;
    long number;
    void (*function)(void *);
    char *target, *source, *staged;
    size_t size;
} Work;

struct Stream {
    Stream *older;
    Work *first, *last;
    long queued;
    double free_at_ms;
};

struct Event {
    Stream *stream;
    long number;
    double at_ms;
    bool sleeps;
};

static Stream default_stream, *streams = &default_stream;

static double now_ms(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

static Stream *awake(Stream *stream) {
    if ((size_t)stream <= 2) stream = &default_stream;
    if (stream->free_at_ms < now_ms()) stream->free_at_ms = now_ms();
    return stream;
}

static void enqueue(Stream *stream, Work work) {
    pthread_mutex_lock(&lock);
    stream = awake(stream);
    work.number = ++stream->queued;
    Work *kept = memcpy(malloc(sizeof work), &work, sizeof work);
    stream->last = *(stream->first ? &stream->last->next : &stream->first) = kept;
    pthread_mutex_unlock(&lock);
}

static int catch_up(Stream *stream, long number, double at_ms) {
    double left_ms = at_ms - now_ms();
    if (left_ms > 0) usleep(left_ms * 1000);
    pthread_mutex_lock(&lock);
    for (Work *work; (work = stream->first) && work->number <= number; free(work)) {
        stream->first = work->next;
        if (work->function) work->function(work->target);
        else memmove(bytes_at(work->target), work->staged ?: bytes_at(work->source), work->size);
        free(work->staged);
    }
    pthread_mutex_unlock(&lock);
    return status();
}

Stream *new_stream(void) {
    Stream *stream = calloc(1, sizeof *stream);
    pthread_mutex_lock(&lock);
    stream->older = streams;
    streams = stream;
    pthread_mutex_unlock(&lock);
    return stream;
}

void launch(Stream *stream) {
    note("kernel %p", stream);
    awake(stream)->free_at_ms += atof(getenv("GPU_KERNEL_US") ?: "0") / 1000;
}

static bool is_pageable(const char *address) {
    return !is_on_device(address) && !(pinned <= address && address < pinned + TOTAL_BYTES);
}

// A copy from pageable memory takes its bytes at once, and a copy into it waits.
void copy_later(Stream *stream, void *target, const void *source, size_t size) {
    char *staged = is_pageable(source) ? memcpy(malloc(size), source, size) : NULL;
    enqueue(stream, (Work){.target = target, .source = (char *)source, .staged = staged, .size = size});
    if (is_pageable(target)) wait_for_stream(stream);
}

void call_later(Stream *stream, void (*function)(void *), void *argument) {
    enqueue(stream, (Work){.function = function, .target = argument});
}

int wait_for_stream(Stream *stream) {
    stream = awake(stream);
    return catch_up(stream, stream->queued, stream->free_at_ms);
}

Event *new_event(bool sleeps) {
    Event *event = calloc(1, sizeof *event);
    *event = (Event){.stream = &default_stream, .sleeps = sleeps};
    return event;
}

void record(Event *event, Stream *stream) {
    stream = awake(stream);
    *event = (Event){stream, stream->queued, stream->free_at_ms, event->sleeps};
}

int wait_for_event(Event *event) {
    require(event->sleeps, "waiting for this event spins a core");
    return catch_up(event->stream, event->number, event->at_ms);
}

float between_ms(Event *start, Event *end) {
    require(!end->stream->first || end->stream->first->number > end->number, "event not ready");
    return end->at_ms - start->at_ms;
}

// Memory. Each allocation has a page in front, which holds its size.

enum { PAGE = 4096 };

bool is_on_device(const void *address) {
    return window <= (char *)address && (char *)address < window + TOTAL_BYTES;
}

void *bytes_at(const void *address) {
    return is_on_device(address) ? shadow + ((char *)address - window) : (void *)address;
}

static size_t *size_of(char *address) { return bytes_at(address - PAGE); }

void *allocate(size_t size, bool is_pinned) {
    size_t offset = __sync_fetch_and_add(&used, (size / PAGE + 2) * PAGE);
    char *address = (is_pinned ? pinned : window) + offset + PAGE;
    *size_of(address) = size;
    return address;
}

void release(void *address) {
    char *start = address, *end = address ? start + *size_of(start) : NULL;
    pthread_mutex_lock(&lock);
    for (Stream *stream = streams; stream; stream = stream->older)
        for (Work *work = stream->first; work; work = work->next)
            require(!(start <= work->target && work->target < end) &&
                    !(start <= work->source && work->source < end), "freed before its event");
    pthread_mutex_unlock(&lock);
}

typedef struct { long process, file, offset, size; } Shared;

void share(void *address, char handle[64]) {
    *(Shared *)handle = (Shared){getpid(), shadow_file, (char *)address - window, *size_of(address)};
}

void *open_shared(const char handle[64]) {
    Shared shared = *(Shared *)handle;
    require(shared.process != getpid(), "a handle is for other processes");
    char path[64], *address = allocate(shared.size, false);
    sprintf(path, "/proc/%ld/fd/%ld", shared.process, shared.file);
    int file = open(path, O_RDWR);
    mmap(bytes_at(address), shared.size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, shared.offset);
    close(file);
    return address;
}
