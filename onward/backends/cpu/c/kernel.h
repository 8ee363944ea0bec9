/* The interface between a kernel and the custom op that calls it. */
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef struct {
    const void *const *in; /* dense, in row-major order */
    void *const *out;
    void *scratch; /* aligned to 64 bytes; other kernels use it between calls */
    void *state;   /* what `setup` left */
    int threads;   /* also the size of an OpenMP team during the call */
} Call;

#define EXPORT __attribute__((visibility("default")))

/* These return NULL, or a static message that says what went wrong. Only `run` must exist. */
EXPORT const char *run(const Call *call);
/* Once for each node of a session. It may raise `*scratch`, the bytes that `run` gets. */
EXPORT const char *setup(void **state, size_t *scratch, int threads);
EXPORT void teardown(void *state);
