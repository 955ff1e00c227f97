/* A stand-in for CUDA's runtime, on the stand-in driver. It allocates, and runs no kernel.
 *
 * Every function that is not here returns success. The header is that of the runtime in question.
 */
#include <driver_types.h>
#include <stdlib.h>
#include <string.h>

int cuDeviceGetAttribute(int *, int, int), cuDevicePrimaryCtxRetain(void **, int);
int cuMemAlloc_v2(void **, size_t), cuMemFree_v2(void *), cuMemGetInfo_v2(size_t *, size_t *);
int cuDriverGetVersion(int *);

int cudaGetDeviceCount(int *count) { *count = 1; return 0; }
int cudaGetDevice(int *device) { *device = 0; return 0; }
int cudaSetDevice(int device) { void *context; return cuDevicePrimaryCtxRetain(&context, device); }
int cudaDriverGetVersion(int *version) { return cuDriverGetVersion(version); }
int cudaRuntimeGetVersion(int *version) { return cuDriverGetVersion(version); }
int cudaDeviceGetAttribute(int *value, int which, int at) { return cuDeviceGetAttribute(value, which, at); }
const char *cudaGetErrorString(int code) { return code == 2 ? "out of memory" : "fake error"; }
const char *cudaGetErrorName(int code) { return "cudaError"; }

#undef cudaGetDeviceProperties
int cudaGetDeviceProperties(struct cudaDeviceProp *gpu, int device) {
    size_t free_bytes;
    memset(gpu, 0, sizeof *gpu);
    cuMemGetInfo_v2(&free_bytes, &gpu->totalGlobalMem);
    cuDeviceGetAttribute(&gpu->major, 75, device);
    cuDeviceGetAttribute(&gpu->minor, 76, device);
    gpu->warpSize = 32;
    gpu->multiProcessorCount = 80;
    gpu->maxThreadsPerBlock = gpu->maxThreadsDim[0] = gpu->maxThreadsDim[1] = 1024;
    gpu->maxThreadsDim[2] = 64;
    gpu->maxThreadsPerMultiProcessor = 2048;
    gpu->maxGridSize[0] = 2147483647;
    gpu->maxGridSize[1] = gpu->maxGridSize[2] = 65535;
    gpu->sharedMemPerBlock = 49152;
    gpu->sharedMemPerMultiprocessor = gpu->sharedMemPerBlockOptin = 101376;
    return 0;
}
int cudaGetDeviceProperties_v2(struct cudaDeviceProp *gpu, int at) { return cudaGetDeviceProperties(gpu, at); }

int cudaFuncGetAttributes(struct cudaFuncAttributes *kernel, const void *function) {
    memset(kernel, 0, sizeof *kernel);
    kernel->ptxVersion = kernel->binaryVersion = 80;
    kernel->maxThreadsPerBlock = 1024;
    return 0;
}
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { *blocks = 2; return 0; }

int cudaMemGetInfo(size_t *free_bytes, size_t *total) { return cuMemGetInfo_v2(free_bytes, total); }
int cudaMalloc(void **address, size_t bytes) { return cuMemAlloc_v2(address, bytes); }
int cudaFree(void *address) { return cuMemFree_v2(address); }
int cudaMallocHost(void **address, size_t bytes) { *address = calloc(1, bytes); return 0; }
int cudaHostAlloc(void **address, size_t bytes) { return cudaMallocHost(address, bytes); }
int cudaFreeHost(void *address) { free(address); return 0; }

/* No kernel has written what the host reads back, so that is zeros. */
int cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
    if (kind == cudaMemcpyDeviceToHost) memset(to, 0, bytes);
    if (kind == cudaMemcpyHostToHost) memmove(to, from, bytes);
    return 0;
}
int cudaMemcpyAsync(void *to, const void *from, size_t bytes, int kind) { return cudaMemcpy(to, from, bytes, kind); }
int cudaMemcpy2DAsync(char *to, size_t to_step, const char *from, size_t from_step, size_t width, size_t rows, int kind) {
    for (size_t row = 0; row < rows; row++) cudaMemcpy(to + row * to_step, from + row * from_step, width, kind);
    return 0;
}

static int made(void **handle) { *handle = malloc(1); return 0; }
int cudaStreamCreate(void **stream) { return made(stream); }
int cudaStreamCreateWithFlags(void **stream) { return made(stream); }
int cudaEventCreate(void **event) { return made(event); }
int cudaEventCreateWithFlags(void **event) { return made(event); }
int cublasCreate_v2(void **handle) { return made(handle); }
int cublasLtCreate(void **handle) { return made(handle); }
int cusolverDnCreate(void **handle) { return made(handle); }
int cudaStreamIsCapturing(void *stream, int *status) { *status = 0; return 0; }
int cudaStreamEndCapture(void *stream, void **graph) { return made(graph); }
int cudaGraphInstantiate(void **executable) { return made(executable); }
int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *data) { function(data); return 0; }
