/* The part of ONNX Runtime's C API that a custom op needs. Its wheels hold no headers. */
#pragma once
#include <stddef.h>
#include <stdint.h>

enum { API_VERSION = 16, INVALID_ARGUMENT = 2, ANY_ELEMENT_TYPE = 0, VARIADIC = 2, DEFAULT_MEMORY = 0 };

typedef void *Status; /* NULL is success */

/* The API is a table of functions that only ever grows at its end. The numbers are indices into it. */
typedef struct {
    Status (*CreateStatus)(int code, const char *message); /* 0 */
    void *unused1[25];
    Status (*CreateCustomOpDomain)(const char *name, void **domain); /* 26 */
    Status (*CustomOpDomain_Add)(void *domain, const void *op);
    Status (*AddCustomOpDomain)(void *options, void *domain);
    void *unused2[22];
    Status (*GetTensorMutableData)(const void *value, void **data); /* 51 */
    void *unused3[12];
    Status (*GetTensorShapeElementCount)(const void *shape, size_t *count); /* 64 */
    Status (*GetTensorTypeAndShape)(const void *value, void **shape);
    void *unused4[20];
    Status (*KernelInfoGetAttribute_int64)(const void *info, const char *name, int64_t *number); /* 86 */
    void *unused5[3];
    Status (*KernelContext_GetInput)(const void *context, size_t index, const void **value); /* 90 */
    Status (*KernelContext_GetOutput)(void *context, size_t index, const int64_t *shape, size_t rank,
                                      const void **value);
    void *unused6[7];
    void (*ReleaseTensorTypeAndShapeInfo)(void *shape); /* 99 */
    void *unused7[93];
    Status (*KernelContext_GetGPUComputeStream)(const void *context, void **stream); /* 193 */
} Api;

typedef struct {
    const Api *(*GetApi)(uint32_t version);
} ApiBase;

typedef struct {
    uint32_t version;
    void *CreateKernel;
    const char *(*GetName)(const void *op);
    const char *(*GetExecutionProviderType)(const void *op);
    int (*GetInputType)(const void *op, size_t index);
    size_t (*GetInputTypeCount)(const void *op);
    int (*GetOutputType)(const void *op, size_t index);
    size_t (*GetOutputTypeCount)(const void *op);
    void *KernelCompute;
    void (*KernelDestroy)(void *kernel);
    int (*GetInputCharacteristic)(const void *op, size_t index);
    int (*GetOutputCharacteristic)(const void *op, size_t index);
    int (*GetInputMemoryType)(const void *op, size_t index);
    int (*GetVariadicInputMinArity)(const void *op);
    int (*GetVariadicInputHomogeneity)(const void *op);
    int (*GetVariadicOutputMinArity)(const void *op);
    int (*GetVariadicOutputHomogeneity)(const void *op);
    Status (*CreateKernelV2)(const void *op, const Api *api, const void *info, void **kernel);
    Status (*KernelComputeV2)(void *kernel, void *context);
} CustomOp;
