/* The CPU's custom-op library. A node calls its kernels in turn. */
#include <omp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "custom_op.h"
#include "kernel.h"

/* The node's attribute `plan` is the address of one of these, laid out by loading.py. */
typedef struct {
    int64_t threads, steps, inner_bytes;
    Tensors tensors; /* the steps follow them */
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

static pthread_key_t scratch_key;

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
    for (const int64_t *next = end_of(&plan->tensors); made->ready < plan->steps; made->ready++) {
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
    char *scratch = scratch_of(plan->inner_bytes + instance->scratch);
    if (!scratch) return failure("out of memory");
    void *tensors[count_of(&plan->tensors)];
    TRY(find_tensors(&plan->tensors, context, scratch, tensors));
    Status status = NULL;
    int before = swap_threads(plan->threads);
    for (int64_t i = 0; i < plan->steps && !status; i++) {
        Call call = {NULL, NULL, scratch + plan->inner_bytes, instance->steps[i].state, plan->threads};
        status = run_step(instance->steps[i].step, call, tensors);
    }
    swap_threads(before);
    return status;
}

static const char *provider(const void *op) { return NULL; }

/* A forked child would hang on its parent's OpenMP threads, so they are stopped before a fork. */
static void end_team(void) { omp_pause_resource_all(omp_pause_soft); }

__attribute__((constructor)) static void start(void) {
    pthread_key_create(&scratch_key, free);
    pthread_atfork(end_team, NULL, NULL);
}
