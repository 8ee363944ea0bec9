/* Convolutions through cuDNN's graph API. A plan is made before any session opens, and is never freed. */
#pragma once
#include "calling.h"

enum { MAX_RANK = 5, MAX_NOTES = 32, MAX_CONFIGS = 512 };

/* Laid out by convolutions.py, which also has the orders of `kind` and `dtype`. */
typedef struct {
    int64_t kind, dtype, alignment, allows_tf32, rank;
    struct {
        int64_t sizes[MAX_RANK], strides[MAX_RANK];
    } tensors[3]; /* x, w and y, or their gradients; cuDNN finds the groups from their channels */
    int64_t padding[MAX_RANK], strides[MAX_RANK], dilations[MAX_RANK];
} Problem;

typedef struct {
    cudnnHandle_t handle;
    Descriptor plan;
    int64_t workspace_bytes;
} Convolution;

typedef struct {
    int name, type;
    int64_t count;
    const void *values;
} Attribute;

#define OPERATION(kind, direction, x, w, y)                                                                  \
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_##kind##_DESCRIPTOR,                                                \
     CUDNN_ATTR_OPERATION_CONVOLUTION_##direction##_ALPHA,                                                   \
     CUDNN_ATTR_OPERATION_CONVOLUTION_##direction##_BETA,                                                    \
     CUDNN_ATTR_OPERATION_CONVOLUTION_##direction##_CONV_DESC,                                               \
     CUDNN_ATTR_OPERATION_CONVOLUTION_##direction##_##x,                                                     \
     CUDNN_ATTR_OPERATION_CONVOLUTION_##direction##_##w,                                                     \
     CUDNN_ATTR_OPERATION_CONVOLUTION_##direction##_##y}

static const struct {
    int kind, alpha, beta, window, x, w, y;
} OPERATIONS[] = {
    OPERATION(FORWARD, FORWARD, X, W, Y),
    OPERATION(BACKWARD_DATA, BWD_DATA, DX, W, DY),
    OPERATION(BACKWARD_FILTER, BWD_FILTER, X, DW, DY),
};
static const int DTYPES[] = {CUDNN_DATA_FLOAT, CUDNN_DATA_HALF, CUDNN_DATA_BFLOAT16};
static const int64_t TENSOR_IDS[] = {'x', 'w', 'y'};
static const int64_t MODEST_WORKSPACE_BYTES = 1 << 30;

/* `attributes` ends with one that has no values. A descriptor that cuDNN refuses is destroyed. */
static const char *make(Descriptor *made, int kind, const Attribute *attributes) {
    TRY(CUDNN(cudnnBackendCreateDescriptor, kind, made));
    const char *message = NULL;
    for (const Attribute *a = attributes; a->count && !message; a++)
        message = CUDNN(cudnnBackendSetAttribute, *made, a->name, a->type, a->count, a->values);
    if (!message) message = CUDNN(cudnnBackendFinalize, *made);
    if (message) cudnnBackendDestroyDescriptor(*made);
    return message;
}

#define MAKE(made, kind, ...) make(made, kind, (const Attribute[]){__VA_ARGS__, {0}})
#define REFERS(name, descriptor) {name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &(descriptor)}

static const char *describe(const Problem *problem, cudnnHandle_t handle, Descriptor *graph) {
    Descriptor tensors[3], window, operation;
    for (int i = 0; i < 3; i++)
        TRY(MAKE(&tensors[i], CUDNN_BACKEND_TENSOR_DESCRIPTOR,
                 {CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, 1, &DTYPES[problem->dtype]},
                 {CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, problem->rank, problem->tensors[i].sizes},
                 {CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, problem->rank, problem->tensors[i].strides},
                 {CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, 1, &TENSOR_IDS[i]},
                 {CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, 1, &problem->alignment}));
    int64_t axes = problem->rank - 2;
    int mode = CUDNN_CROSS_CORRELATION;
    TRY(MAKE(&window, CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR,
             {CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, 1, &(int){CUDNN_DATA_FLOAT}},
             {CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, 1, &mode},
             {CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, 1, &axes},
             {CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_TYPE_INT64, axes, problem->padding},
             {CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, CUDNN_TYPE_INT64, axes, problem->padding},
             {CUDNN_ATTR_CONVOLUTION_DILATIONS, CUDNN_TYPE_INT64, axes, problem->dilations},
             {CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, CUDNN_TYPE_INT64, axes, problem->strides}));
    __auto_type names = OPERATIONS[problem->kind];
    TRY(MAKE(&operation, names.kind, REFERS(names.x, tensors[0]), REFERS(names.w, tensors[1]),
             REFERS(names.y, tensors[2]), REFERS(names.window, window),
             {names.alpha, CUDNN_TYPE_FLOAT, 1, &(float){1}},
             {names.beta, CUDNN_TYPE_FLOAT, 1, &(float){0}}));
    return MAKE(graph, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR,
                REFERS(CUDNN_ATTR_OPERATIONGRAPH_OPS, operation),
                {CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, 1, &handle});
}

/* A bit for each numerical note of the configuration's engine. All are set if cuDNN does not tell. */
static uint64_t notes_of(Descriptor config) {
    Descriptor engine;
    int notes[MAX_NOTES];
    int64_t count;
    if (cudnnBackendCreateDescriptor(CUDNN_BACKEND_ENGINE_DESCRIPTOR, &engine)) return -1;
    int failed = cudnnBackendGetAttribute(config, CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR,
                                          1, &count, &engine) ||
                 cudnnBackendGetAttribute(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE,
                                          MAX_NOTES, &count, notes);
    cudnnBackendDestroyDescriptor(engine);
    uint64_t bits = failed ? -1 : 0;
    for (int64_t i = 0; !failed && i < count && i < MAX_NOTES; i++) bits |= (uint64_t)1 << notes[i];
    return bits;
}

/* The heuristics also list configurations that turn out not to support the problem. */
static int try_config(Descriptor config, uint64_t barred_notes, int64_t most_bytes, Convolution *made) {
    int64_t count;
    if (notes_of(config) & barred_notes ||
        MAKE(&made->plan, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR,
             {CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, 1, &made->handle},
             REFERS(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, config)))
        return 0;
    int fits = !cudnnBackendGetAttribute(made->plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE,
                                         CUDNN_TYPE_INT64, 1, &count, &made->workspace_bytes) &&
               made->workspace_bytes <= most_bytes;
    if (!fits) cudnnBackendDestroyDescriptor(made->plan);
    return fits;
}

/* Takes the first configuration that is deterministic and needs modest memory, or else the first of all. */
static int choose(Descriptor graph, int mode, uint64_t barred_notes, Convolution *made) {
    Descriptor heuristics, configs[MAX_CONFIGS], chosen = NULL;
    if (MAKE(&heuristics, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR,
             REFERS(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph),
             {CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, 1, &mode}))
        return 0;
    int64_t room = 0, count = 0;
    int name = CUDNN_ATTR_ENGINEHEUR_RESULTS, type = CUDNN_TYPE_BACKEND_DESCRIPTOR;
    if (cudnnBackendGetAttribute(heuristics, name, type, 0, &count, NULL)) count = 0;
    while (room < count && room < MAX_CONFIGS &&
           !cudnnBackendCreateDescriptor(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, &configs[room]))
        room++;
    if (!room || cudnnBackendGetAttribute(heuristics, name, type, room, &count, configs)) count = 0;
    if (count > room) count = room;
    uint64_t strict = barred_notes | 1 << CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC;
    for (int64_t i = 0; i < count && !chosen; i++)
        if (try_config(configs[i], strict, MODEST_WORKSPACE_BYTES, made)) chosen = configs[i];
    for (int64_t i = 0; i < count && !chosen; i++)
        if (try_config(configs[i], barred_notes, INT64_MAX, made)) chosen = configs[i];
    for (int64_t i = 0; i < room; i++)
        if (configs[i] != chosen) cudnnBackendDestroyDescriptor(configs[i]);
    cudnnBackendDestroyDescriptor(heuristics);
    return chosen != NULL;
}

EXPORT size_t cudnn_version(void) { return cudnnGetVersion(); }

EXPORT const char *create_handle(cudnnHandle_t *handle) { return CUDNN(cudnnCreate, handle); }

/* `made` comes with its handle. Sums stay in float32. For float32 operands, tensor cores mean TF32. */
EXPORT const char *plan_convolution(const Problem *problem, Convolution *made) {
    Descriptor graph;
    TRY(describe(problem, made->handle, &graph));
    uint64_t barred = 1 << CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS;
    barred |= 1 << CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION;
    if (DTYPES[problem->dtype] == CUDNN_DATA_FLOAT && !problem->allows_tf32)
        barred |= 1 << CUDNN_NUMERICAL_NOTE_TENSOR_CORE;
    if (choose(graph, CUDNN_HEUR_MODE_A, barred, made)) return NULL;
    return choose(graph, CUDNN_HEUR_MODE_FALLBACK, barred, made) ? NULL : "it has no engine for that";
}

/* `buffers` are the three tensors and the workspace. */
EXPORT const char *convolve(const void *state, void **buffers, int64_t count, CUstream stream) {
    const Convolution *convolution = state;
    Descriptor pack;
    TRY(CUDNN(cudnnSetStream, convolution->handle, stream));
    TRY(MAKE(&pack, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR,
             {CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, 3, TENSOR_IDS},
             {CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, 3, buffers},
             {CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, 1, &buffers[3]}));
    const char *message = CUDNN(cudnnBackendExecute, convolution->handle, convolution->plan, pack);
    cudnnBackendDestroyDescriptor(pack);
    return message;
}
