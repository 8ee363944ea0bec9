/* The custom-op library: one op, `native.Kernel`, with any inputs and outputs, that calls kernels in turn. */
#include <omp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernel.h"
#include "ort.h"

/* The node's attribute `plan` is the address of one of these, laid out by loading.py. */
typedef struct {
    int64_t threads, steps, inputs, outputs;
    int64_t inner, inner_bytes; /* the tensors between its steps, which lie in the scratch memory */
    /* The elements of each input, or -1 where they need no check; each output's rank and sizes; where each
       inner tensor starts; and the steps. */
    int64_t numbers[];
} Plan;

typedef struct {
    const char *(*run)(const Call *);
    const char *(*setup)(void **, size_t *, int);
    void (*teardown)(void *);
    const char *layer;
    int64_t scratch, inputs, outputs;
    int64_t places[]; /* the index of each among the node's inputs, outputs and inner tensors */
} Step;

typedef struct {
    const Plan *plan;
    size_t scratch;
    int64_t ready; /* how many steps are set up */
    struct {
        const Step *step;
        void *state;
    } steps[];
} Instance;

enum { ALIGNMENT = 64 };
#define TRY(call) do { Status status_ = (call); if (status_) return status_; } while (0)

static const Api *api;
static pthread_key_t scratch_key;

static Status failure(const char *message) {
    return message ? api->CreateStatus(INVALID_ARGUMENT, message) : NULL;
}

/* The kernels that one thread calls share one block, which starts with its size. */
static void *scratch_of(size_t bytes) {
    size_t *block = pthread_getspecific(scratch_key);
    if (!block || *block < bytes) {
        free(block);
        block = aligned_alloc(ALIGNMENT, (bytes / ALIGNMENT + 2) * ALIGNMENT);
        pthread_setspecific(scratch_key, block);
        if (!block) return NULL;
        *block = bytes;
    }
    return (char *)block + ALIGNMENT;
}

/* The setting is put back after each call, as other libraries in the process may use OpenMP too. */
static int swap_threads(int threads) {
    int before = omp_get_max_threads();
    if (before != threads) omp_set_num_threads(threads);
    return before;
}

static void destroy(void *kernel) {
    Instance *instance = kernel;
    for (int64_t i = 0; instance && i < instance->ready; i++)
        if (instance->steps[i].step->teardown) instance->steps[i].step->teardown(instance->steps[i].state);
    free(instance);
}

static const char *set_up(Instance *made) {
    const Plan *plan = made->plan;
    const int64_t *next = plan->numbers + plan->inputs;
    for (int64_t i = 0; i < plan->outputs; i++) next += 1 + *next;
    for (next += plan->inner; made->ready < plan->steps; made->ready++) {
        const Step *step = made->steps[made->ready].step = (const Step *)next;
        size_t scratch = step->scratch;
        void **state = &made->steps[made->ready].state;
        const char *message = step->setup ? step->setup(state, &scratch, plan->threads) : NULL;
        if (message) return message;
        if (scratch > made->scratch) made->scratch = scratch;
        next = step->places + step->inputs + step->outputs;
    }
    return NULL;
}

static Status create(const void *op, const Api *unused, const void *info, void **kernel) {
    int64_t address;
    TRY(api->KernelInfoGetAttribute_int64(info, "plan", &address));
    const Plan *plan = (const Plan *)(intptr_t)address;
    Instance *made = calloc(1, sizeof *made + plan->steps * sizeof *made->steps);
    if (!made) return failure("out of memory");
    made->plan = plan;
    int before = swap_threads(plan->threads);
    const char *message = set_up(made);
    swap_threads(before);
    if (message) destroy(made);
    else *kernel = made;
    return failure(message);
}

/* A kernel would read past the end of a tensor whose size turns out to depend on the data. */
static Status check_size(const void *value, size_t expected) {
    void *shape;
    size_t count;
    TRY(api->GetTensorTypeAndShape(value, &shape));
    Status status = api->GetTensorShapeElementCount(shape, &count);
    api->ReleaseTensorTypeAndShapeInfo(shape);
    return status ? status : failure(count == expected ? NULL : "a tensor's size changes with the data");
}

static Status run_step(const Step *step, Call call, void *const *tensors) {
    void *own[step->inputs + step->outputs];
    for (int64_t i = 0; i < step->inputs + step->outputs; i++) own[i] = tensors[step->places[i]];
    call.in = (const void *const *)own, call.out = own + step->inputs;
    const char *message = step->run(&call);
    if (!message || !*step->layer) return failure(message);
    char located[1024];
    snprintf(located, sizeof located, "%s (in '%s')", message, step->layer);
    return failure(located);
}

static Status compute(void *kernel, void *context) {
    const Instance *instance = kernel;
    const Plan *plan = instance->plan;
    void *tensors[plan->inputs + plan->outputs + plan->inner], **next = tensors;
    const int64_t *number = plan->numbers;
    const void *value;
    for (int64_t i = 0; i < plan->inputs; i++, number++) {
        TRY(api->KernelContext_GetInput(context, i, &value));
        if (*number >= 0) TRY(check_size(value, *number));
        TRY(api->GetTensorMutableData(value, next++));
    }
    for (int64_t i = 0; i < plan->outputs; i++, number += 1 + *number) {
        TRY(api->KernelContext_GetOutput(context, i, number + 1, *number, &value));
        TRY(api->GetTensorMutableData(value, next++));
    }
    char *scratch = scratch_of(plan->inner_bytes + instance->scratch);
    if (!scratch) return failure("out of memory");
    for (int64_t i = 0; i < plan->inner; i++) *next++ = scratch + *number++;
    Status status = NULL;
    int before = swap_threads(plan->threads);
    for (int64_t i = 0; i < plan->steps && !status; i++) {
        Call call = {NULL, NULL, scratch + plan->inner_bytes, instance->steps[i].state, plan->threads};
        status = run_step(instance->steps[i].step, call, tensors);
    }
    swap_threads(before);
    return status;
}

static const char *name(const void *op) { return "Kernel"; }
static const char *on_cpu(const void *op) { return NULL; }
static int any_type(const void *op, size_t index) { return ANY_ELEMENT_TYPE; }
static size_t one_formal(const void *op) { return 1; }
static int variadic(const void *op, size_t index) { return VARIADIC; }
static int default_memory(const void *op, size_t index) { return DEFAULT_MEMORY; }
static int zero(const void *op) { return 0; }
static int one(const void *op) { return 1; }

static const CustomOp kernel_op = {
    .version = API_VERSION,
    .GetName = name,
    .GetExecutionProviderType = on_cpu,
    .GetInputType = any_type,
    .GetInputTypeCount = one_formal,
    .GetOutputType = any_type,
    .GetOutputTypeCount = one_formal,
    .KernelDestroy = destroy,
    .GetInputCharacteristic = variadic,
    .GetOutputCharacteristic = variadic,
    .GetInputMemoryType = default_memory,
    .GetVariadicInputMinArity = zero,
    .GetVariadicInputHomogeneity = zero,
    .GetVariadicOutputMinArity = one,
    .GetVariadicOutputHomogeneity = zero,
    .CreateKernelV2 = create,
    .KernelComputeV2 = compute,
};

/* A forked child would hang on its parent's OpenMP threads, so they are stopped before a fork. */
static void end_team(void) { omp_pause_resource_all(omp_pause_soft); }

__attribute__((constructor)) static void start(void) {
    pthread_key_create(&scratch_key, free);
    pthread_atfork(end_team, NULL, NULL);
}

/* Python's GIL lets one thread in at a time. All sessions share the domain, which is never freed. */
EXPORT Status RegisterCustomOps(void *options, const ApiBase *base) {
    static void *domain;
    api = base->GetApi(API_VERSION);
    if (!domain) {
        TRY(api->CreateCustomOpDomain("native", &domain));
        TRY(api->CustomOpDomain_Add(domain, &kernel_op));
    }
    return api->AddCustomOpDomain(options, domain);
}
