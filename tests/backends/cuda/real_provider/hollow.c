// CUDA without a GPU: ONNX Runtime's real provider runs its host code on this, and no kernel computes.
// It keeps CUDA's rules for capture and for the size of a launch.

#include <cuda_runtime_api.h>
#include <elf.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

long pinned_bytes, replays, last_threads;  // read by the tests
long lacks_code, spoils_capture;           // set by them

// A test that sets this sees the launcher's calls, with their arguments as 64-bit numbers.
void (*observer)(const char *function, int capturing, const long *arguments);
#define OBSERVED(...) (observer ? observer(__func__, capturing, (long[]){__VA_ARGS__}) : (void)0)

static int capturing, spoilt;
static cudaError_t last_error;
static dim3 next_grid, next_block;

static cudaError_t fail(cudaError_t error) { return last_error = error; }

static cudaError_t not_while_capturing(void) {
    spoilt |= capturing;
    return capturing ? fail(cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorName(cudaError_t error) { return "cudaError"; }
const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorNoKernelImageForDevice ? "no kernel image is available" : "refused";
}

#define GIVES(function, number) \
    cudaError_t function(int *answer) { return *answer = number, cudaSuccess; }
GIVES(cuDeviceGetCount, 1)
GIVES(cudaGetDeviceCount, 1)
GIVES(cudaGetDevice, 0)
GIVES(cuDriverGetVersion, 13000)
GIVES(cudaDriverGetVersion, 13000)
GIVES(cudaRuntimeGetVersion, 13000)

cudaError_t cudaDeviceGetAttribute(int *answer, enum cudaDeviceAttr which, int device) {
    *answer = which == cudaDevAttrComputeCapabilityMajor ? 9 : which == cudaDevAttrComputeCapabilityMinor ? 0 : 1024;
    return cudaSuccess;
}
int cuDeviceGetAttribute(int *answer, int which, int device) { return cudaDeviceGetAttribute(answer, which, device); }

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .major = 9, .warpSize = 32, .multiProcessorCount = 132, .totalGlobalMem = 80L << 30,
        .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .sharedMemPerBlock = 48 << 10,
        .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {0x7FFFFFFF, 65535, 65535}};
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) { return *free = *total = 80L << 30, cudaSuccess; }

cudaError_t cudaMalloc(void **address, size_t size) {
    *address = mmap(0, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return not_while_capturing();
}
cudaError_t cudaMallocHost(void **address, size_t size) { return pinned_bytes += size, cudaMalloc(address, size); }
cudaError_t cudaFree(void *address) { return not_while_capturing(); }

// Only small tensors are ever read again, as shapes and flags.
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t on) {
    if (size < 1 << 16) memmove(to, from, size);
    return cudaSuccess;
}
cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    return cudaMemcpyAsync(to, from, size, kind, 0), not_while_capturing();
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return not_while_capturing(); }
cudaError_t cudaDeviceSynchronize(void) { return not_while_capturing(); }
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t call, void *data) { return call(data), cudaSuccess; }

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    if (capturing) return fail(cudaErrorIllegalState);
    return capturing = 1, spoilt = spoils_capture, cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    return *status = capturing ? 1 + spoilt : 0, cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    if (!capturing) return fail(cudaErrorIllegalState);
    capturing = 0, *graph = spoilt ? 0 : malloc(1);
    return spoilt ? fail(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) { return replays++, cudaSuccess; }

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block) { return next_grid = grid, next_block = block, 0; }
cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block) { return *grid = next_grid, *block = next_block, 0; }
cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block) {
    last_threads = (long)grid.x * block.x;
    if (!grid.x || grid.y > 65535 || grid.z > 65535 || block.x * block.y * block.z > 1024)
        return fail(cudaErrorInvalidConfiguration);
    if (capturing && spoilt) return fail(cudaErrorStreamCaptureInvalidated);
    return lacks_code ? fail(cudaErrorNoKernelImageForDevice) : cudaSuccess;
}

// A module is its cubin, of which this reads only the parameters of the one function.
typedef struct {
    long parameters, most_shared_bytes;
} Function;
enum { PARAMETER_INFO = 0x17, HAS_SIZE = 4, MAX_DYNAMIC_SHARED_SIZE_BYTES = 8 };

int cuModuleLoadData(const void **module, const void *image) {
    *module = image;
    return memcmp(image, ELFMAG, SELFMAG) ? cudaErrorInvalidKernelImage : not_while_capturing();
}
int cuModuleGetFunction(Function **function, const char *image, const char *name) {
    const Elf64_Ehdr *header = (const void *)image;
    const Elf64_Shdr *sections = (const void *)(image + header->e_shoff);
    for (const Elf64_Shdr *section = sections; section < sections + header->e_shnum; section++) {
        const char *title = image + sections[header->e_shstrndx].sh_offset + section->sh_name;
        if (strncmp(title, ".nv.info.", 9) || strcmp(title + 9, name)) continue;
        *(*function = malloc(sizeof **function)) = (Function){0, 48 << 10};
        const unsigned char *entry = (const void *)(image + section->sh_offset), *end = entry + section->sh_size;
        for (; entry < end; entry += 4 + (entry[0] == HAS_SIZE ? entry[2] | entry[3] << 8 : 0))
            (*function)->parameters += entry[1] == PARAMETER_INFO;
        return 0;
    }
    return cudaErrorSymbolNotFound;
}
int cuFuncSetAttribute(Function *function, int attribute, int value) {
    if (attribute != MAX_DYNAMIC_SHARED_SIZE_BYTES || value > 227 << 10) return cudaErrorInvalidValue;
    return function->most_shared_bytes = value, 0;
}
int cuLaunchKernel(Function *function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned block_y,
                   unsigned block_z, unsigned shared_bytes, void *stream, void **parameters, void **extra) {
    if (shared_bytes > function->most_shared_bytes || block_y * block_z != 1 || extra) return cudaErrorInvalidValue;
    OBSERVED((long)stream, x, y, z, threads, shared_bytes, function->parameters, (long)parameters);
    __cudaLaunchKernel(0, (dim3){x, y, z}, (dim3){threads, 1, 1});
    return cudaGetLastError();  // the driver keeps no last error
}
int cuLaunchHostFunc(void *stream, cudaHostFn_t call, void *data) { return OBSERVED((long)stream), call(data), 0; }
int cuEventRecord(void *event, void *stream) { return OBSERVED((long)stream, (long)event), 0; }
int cuGetErrorName(int error, const char **name) { return *name = "CUDA_ERROR", 0; }

#define MAKES(function) \
    int function(void **handle) { return *handle = malloc(1), 0; }
MAKES(cublasCreate_v2)
MAKES(cublasLtCreate)
MAKES(cudnnCreate)

// cuDNN offers one engine for anything, which needs `workspace_bytes`.
enum { HEURISTIC_RESULTS = 202, ENGINE = 300, WORKSPACE_SIZE = 402, TYPE_INT64 = 3, TYPE_INT32 = 23 };
long workspace_bytes;
size_t cudnnGetVersion(void) { return 91900; }
const char *cudnnGetErrorString(int status) { return "refused"; }
int cudnnBackendCreateDescriptor(int kind, void **descriptor) { return cudnnCreate(descriptor); }
int cudnnBackendGetAttribute(void *descriptor, int name, int type, long room, long *count, void *answer) {
    if (count) *count = name == HEURISTIC_RESULTS || name == ENGINE || type == TYPE_INT64;
    if (answer && room) memset(answer, 0, type == TYPE_INT64 ? 8 : type == TYPE_INT32 ? 4 : 0);
    if (name == WORKSPACE_SIZE) *(long *)answer = workspace_bytes;
    return 0;
}
int cudnnBackendSetAttribute(void *descriptor, int name, int type, long count, const void *values) {
    return OBSERVED((long)descriptor, name, type, count, (long)values), 0;
}
int cudnnSetStream(void *handle, void *stream) { return OBSERVED((long)stream, (long)handle), 0; }
int cudnnBackendExecute(void *handle, void *plan, void *pack) { return OBSERVED((long)handle, (long)pack), 0; }
int cudnnGetReductionWorkspaceSize(void *handle, void *how, void *x, void *y, size_t *size) { return *size = 0; }
int cudnnGetReductionIndicesSize(void *handle, void *how, void *x, void *y, size_t *size) { return *size = 0; }
