/* The GPU's custom-op library. A node only queues work on the provider's stream, so it can be captured. */
#include <unistd.h>

#include "calling.h"
#include "convolution.h"

/* The node's attribute `plan` is the address of one of these, laid out by linking.py. */
typedef struct {
    char *workspace; /* on the GPU; the inner tensors lie there */
    int64_t steps;
    Tensors tensors; /* the steps follow them */
} Plan;

typedef struct {
    const char *(*run)(const void *state, void **buffers, int64_t count, CUstream stream);
    const void *state;
    int64_t count;
    int64_t places[]; /* the index of each buffer among the node's inputs, outputs and inner tensors */
} Step;

typedef struct {
    CUfunction function;
    int64_t grid[3], threads, shared_bytes, parameters, alignment;
} Launch;

typedef struct {
    CUevent previous_ends, next_starts;
} Mark;

enum { PAUSE_MICROSECONDS = 200 };

static const char *provider_name;

/* Returns the name of a function that `find` does not have. */
EXPORT const char *set_up(const char *provider, void *(*find)(const char *name)) {
    provider_name = provider;
#define FIND(result, name, ...) if (!(name = find(#name))) return #name;
    NVIDIA_FUNCTIONS(FIND)
    return NULL;
}

/* Into the current context, for good. `shared` is in bytes, and beyond 48 KB must be asked for. */
EXPORT const char *load_function(const void *cubin, const char *name, int shared, CUfunction *function) {
    CUmodule module;
    TRY(DRIVER(cuModuleLoadData, &module, cubin));
    TRY(DRIVER(cuModuleGetFunction, function, module, name));
    if (!shared) return NULL;
    return DRIVER(cuFuncSetAttribute, *function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared);
}

/* The parameters after the buffers point to scratch memory that the function does not use. */
EXPORT const char *launch(const void *state, void **buffers, int64_t count, CUstream stream) {
    const Launch *how = state;
    void *null = NULL, *parameters[how->parameters];
    for (int64_t i = 0; i < how->parameters; i++) {
        if (i < count && (uintptr_t)buffers[i] % how->alignment) return "a buffer is not aligned";
        parameters[i] = i < count ? &buffers[i] : &null;
    }
    return DRIVER(cuLaunchKernel, how->function, how->grid[0], how->grid[1], how->grid[2], how->threads, 1, 1,
                  how->shared_bytes, stream, parameters, NULL);
}

static void pause_stream(void *unused) { usleep(PAUSE_MICROSECONDS); }

/* For profiles. During the pause the host queues the next node, so that no wait for the host is timed. */
EXPORT const char *mark(const void *state, void **buffers, int64_t count, CUstream stream) {
    const Mark *events = state;
    TRY(DRIVER(cuEventRecord, events->previous_ends, stream));
    TRY(DRIVER(cuLaunchHostFunc, stream, pause_stream, NULL));
    return DRIVER(cuEventRecord, events->next_starts, stream);
}

static const char *provider(const void *op) { return provider_name; }

static Status create(const void *op, const Api *unused, const void *info, void **kernel) {
    int64_t address;
    TRY(api->KernelInfoGetAttribute_int64(info, "plan", &address));
    *kernel = (void *)(intptr_t)address;
    return NULL;
}

static void destroy(void *kernel) {}

static Status run_step(const Step *step, void *const *tensors, CUstream stream) {
    void *buffers[step->count + 1];
    for (int64_t i = 0; i < step->count; i++) buffers[i] = tensors[step->places[i]];
    const char *message = step->run(step->state, buffers, step->count, stream);
    if (!message) return NULL;
    char marked[320]; /* library.py looks for these words */
    snprintf(marked, sizeof marked, "a kernel does not start: %s", message);
    return failure(marked);
}

static Status compute(void *kernel, void *context) {
    const Plan *plan = kernel;
    void *tensors[count_of(&plan->tensors)], *stream;
    TRY(find_tensors(&plan->tensors, context, plan->workspace, tensors));
    TRY(api->KernelContext_GetGPUComputeStream(context, &stream));
    const Step *step = (const Step *)end_of(&plan->tensors);
    for (int64_t i = 0; i < plan->steps; i++, step = (const Step *)(step->places + step->count))
        TRY(run_step(step, tensors, stream));
    return NULL;
}
