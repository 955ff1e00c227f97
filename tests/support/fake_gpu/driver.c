/* A stand-in for NVIDIA's driver and NVML. FAKE_GPU_* variables describe the GPUs.
 *
 * Each process that has a context keeps the bytes that it holds in a file named by its id, so that
 * processes compete for memory, and for a GPU in exclusive mode, as they do on a real one.
 */
#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { OUT_OF_MEMORY = 2, BUSY = 46, EXCLUSIVE = 3, NOT_SUPPORTED = 3, HEADER = 4096 };
static long long held;
static int has_context;

static long long setting(const char *name) {
    const char *text = getenv(name);
    return text ? atoll(text) : 0;
}

static void record(void) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%d", getenv("FAKE_GPU_FOLDER"), getpid());
    FILE *file = fopen(path, has_context ? "r+" : "w");
    fprintf(file, "%20lld", held);
    fclose(file);
    has_context = 1;
}

/* The bytes that living processes hold. `others` counts those besides this one. */
static long long used(int *others) {
    long long total = 0, bytes;
    char path[4096];
    DIR *folder = opendir(getenv("FAKE_GPU_FOLDER"));
    for (struct dirent *entry; (entry = readdir(folder));) {
        int pid = atoi(entry->d_name);
        if (pid <= 0 || kill(pid, 0)) continue;
        snprintf(path, sizeof path, "%s/%d", getenv("FAKE_GPU_FOLDER"), pid);
        FILE *file = fopen(path, "r");
        if (fscanf(file, "%lld", &bytes) == 1) total += bytes;
        fclose(file);
        if (others && pid != getpid()) ++*others;
    }
    closedir(folder);
    return total;
}

int cuInit(unsigned flags) { return setting("FAKE_GPU_INIT_ERROR"); }
int cuDriverGetVersion(int *version) { *version = setting("FAKE_GPU_CUDA"); return 0; }
int cuDeviceGetCount(int *count) { *count = setting("FAKE_GPU_COUNT"); return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = setting("FAKE_GPU_BYTES"); return 0; }
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, device + 1, 16); return 0; }
int cuCtxPushCurrent_v2(void *context) { return 0; }
int cuCtxPopCurrent_v2(void **context) { return 0; }

int cuGetErrorString(int code, const char **text) {
    *text = code == 803 ? "system has unsupported display driver / cuda driver combination" : NULL;
    return !*text;
}

int cuDeviceGetName(char *name, int length, int device) {
    snprintf(name, length, "%s", getenv("FAKE_GPU_NAME"));
    return 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == 20   ? setting("FAKE_GPU_MODE")
             : attribute == 75 ? setting("FAKE_GPU_CAPABILITY") / 10
             : attribute == 76 ? setting("FAKE_GPU_CAPABILITY") % 10
                               : 1024;
    return 0;
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    int others = 0;
    used(&others);
    if (others && setting("FAKE_GPU_MODE") == EXCLUSIVE) return BUSY;
    record();
    *context = &held;
    return 0;
}

int cuMemGetInfo_v2(size_t *free_bytes, size_t *total) {
    *total = setting("FAKE_GPU_BYTES");
    *free_bytes = *total - used(NULL);
    return 0;
}

/* The memory is the host's, and costs nothing until it is written. */
int cuMemAlloc_v2(char **address, size_t bytes) {
    if (used(NULL) + bytes > setting("FAKE_GPU_BYTES")) return OUT_OF_MEMORY;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *start = mmap(NULL, bytes + HEADER, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (start == MAP_FAILED) return OUT_OF_MEMORY;
    *(size_t *)start = bytes;
    *address = start + HEADER;
    __sync_add_and_fetch(&held, bytes);
    record();
    return 0;
}

int cuMemFree_v2(char *address) {
    if (!address) return 0;
    size_t bytes = *(size_t *)(address - HEADER);
    munmap(address - HEADER, bytes + HEADER);
    __sync_sub_and_fetch(&held, bytes);
    record();
    return 0;
}

/* ONNX Runtime and MXNet load some kernels through the driver. */
#define SUCCEEDS(name) int name(void) { return 0; }
SUCCEEDS(cuGetErrorName) SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuModuleLoadData)
SUCCEEDS(cuModuleUnload) SUCCEEDS(cuModuleGetFunction) SUCCEEDS(cuLaunchKernel)
SUCCEEDS(cuLaunchCooperativeKernel) SUCCEEDS(cuLinkCreate_v2) SUCCEEDS(cuLinkAddFile_v2)
SUCCEEDS(cuLinkAddData_v2) SUCCEEDS(cuLinkComplete) SUCCEEDS(cuLinkDestroy)
SUCCEEDS(cuFuncSetCacheConfig)

int nvmlInitWithFlags(unsigned flags) { return setting("FAKE_GPU_NO_NVML") ? NOT_SUPPORTED : 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, void **device) { *device = &held; return 0; }

int nvmlDeviceGetMemoryInfo(void *device, unsigned long long memory[3]) {
    memory[0] = setting("FAKE_GPU_BYTES");
    memory[2] = used(NULL);
    memory[1] = memory[0] - memory[2];
    return 0;
}

int nvmlDeviceGetCurrentClocksThrottleReasons(void *device, unsigned long long *bits) {
    *bits = setting("FAKE_GPU_THROTTLE_BITS");
    return 0;
}
