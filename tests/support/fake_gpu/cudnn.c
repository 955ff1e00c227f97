/* A stand-in for cuDNN that runs no kernel. It refuses a handle that has been destroyed.
 *
 * Every function that is not here returns success, and each that creates a descriptor makes one.
 */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { NOT_INITIALIZED = 1, TYPE_INT64 = 3, TYPE_DESCRIPTOR = 15, TYPE_INT32 = 23 };
typedef struct { int is_alive; } Handle;
typedef struct { int algorithm, status; float ms; size_t bytes; int determinism, math, unused[3]; } Trial;
typedef struct { int type, rank, sizes[8], strides[8]; } Tensor;

static int checked(Handle *handle) { return handle->is_alive ? 0 : NOT_INITIALIZED; }
static int no_bytes(size_t *bytes) { *bytes = 0; return 0; }

size_t cudnnGetVersion(void) { return VERSION; }
const char *cudnnGetErrorString(int status) { return "the cuDNN handle has been destroyed"; }
void cudnnGetLastErrorString(char *text, size_t length) { *text = 0; }
int cudnnCreate(Handle **handle) { *handle = malloc(sizeof **handle); (*handle)->is_alive = 1; return 0; }
int cudnnDestroy(Handle *handle) { if (handle) handle->is_alive = 0; return 0; }
int cudnnConvolutionForward(Handle *handle) { return checked(handle); }
int cudnnConvolutionBackwardData(Handle *handle) { return checked(handle); }
int cudnnConvolutionBackwardFilter(Handle *handle) { return checked(handle); }
int cudnnConvolutionBackwardBias(Handle *handle) { return checked(handle); }

int cudnnSetTensorNdDescriptor(Tensor *tensor, int type, int rank, int *sizes, int *strides) {
    *tensor = (Tensor){type, rank};
    memcpy(tensor->sizes, sizes, rank * sizeof(int));
    memcpy(tensor->strides, strides, rank * sizeof(int));
    return 0;
}

int cudnnGetTensorNdDescriptor(Tensor *tensor, int wanted, int *type, int *rank, int *sizes, int *strides) {
    *type = tensor->type;
    *rank = tensor->rank;
    for (int axis = 0; axis < wanted && axis < tensor->rank; axis++) {
        sizes[axis] = tensor->sizes[axis];
        strides[axis] = tensor->strides[axis];
    }
    return 0;
}

static int found(int *count, Trial *trials) { *count = 1; *trials = (Trial){1}; return 0; }
#define P void *
#define ALGORITHMS(pass) \
    int cudnnGetConvolution##pass##AlgorithmMaxCount(P h, int *count) { *count = 1; return 0; } \
    int cudnnGetConvolution##pass##WorkspaceSize(P h, P a, P b, P c, P d, int e, size_t *bytes) { return no_bytes(bytes); } \
    int cudnnGetConvolution##pass##Algorithm_v7(P h, P a, P b, P c, P d, int e, int *n, Trial *t) { return found(n, t); } \
    int cudnnFindConvolution##pass##Algorithm(P h, P a, P b, P c, P d, int e, int *n, Trial *t) { return found(n, t); } \
    int cudnnFindConvolution##pass##AlgorithmEx(P h, P a, P b, P c, P d, P e, P f, P g, int i, int *n, Trial *t) { return found(n, t); }
ALGORITHMS(Forward)
ALGORITHMS(BackwardData)
ALGORITHMS(BackwardFilter)

int cudnnDropoutGetStatesSize(P handle, size_t *bytes) { *bytes = 256; return 0; }
int cudnnDropoutGetReserveSpaceSize(P x, size_t *bytes) { *bytes = 4; return 0; }
int cudnnGetReductionIndicesSize(P h, P a, P b, P c, size_t *bytes) { return no_bytes(bytes); }
int cudnnGetReductionWorkspaceSize(P h, P a, P b, P c, size_t *bytes) { return no_bytes(bytes); }
int cudnnGetRNNTempSpaceSizes(P h, P a, int b, P c, size_t *work, size_t *kept) { no_bytes(work); return no_bytes(kept); }
int cudnnGetRNNWeightSpaceSize(P handle, P layer, size_t *bytes) { *bytes = 4; return 0; }

int cudnnGetRNNWeightParams(P h, P a, int b, size_t c, P space, int d, Tensor *w, P *w_at, Tensor *bias, P *bias_at) {
    *w = *bias = (Tensor){0, 3, {1, 1, 1}, {1, 1, 1}};
    *w_at = *bias_at = space;
    return 0;
}

/* The older interface, in which MXNet checks the size of a layer's weights. */
typedef struct { int hidden, directions, gates; } Layer;
int cudnnGetRNNWorkspaceSize(P h, P layer, int steps, P x, size_t *bytes) { *bytes = 4; return 0; }
int cudnnGetRNNTrainingReserveSize(P h, P layer, int steps, P x, size_t *bytes) { *bytes = 4; return 0; }

int cudnnSetRNNDescriptor_v6(P h, Layer *layer, int hidden, int count, P a, int b, int is_both_ways, int mode) {
    *layer = (Layer){hidden, 1 + is_both_ways, (int[]){1, 1, 4, 3}[mode]};
    return 0;
}

int cudnnGetRNNParamsSize(P handle, Layer *layer, Tensor *x, size_t *bytes, int type) {
    size_t rows = layer->directions * layer->gates * layer->hidden;
    *bytes = rows * (x->sizes[1] + layer->hidden + 2) * (int[]){4, 8, 2}[type];
    return 0;
}

/* The graph interface. Each list of descriptors has one, as has the list of engines. */
int cudnnBackendCreateDescriptor(int kind, void **descriptor) { *descriptor = malloc(1); return 0; }
int cudnnBackendExecute(Handle *handle) { return checked(handle); }
int cudnnBackendGetAttribute(P descriptor, int name, int type, int64_t wanted, int64_t *count, void *values) {
    if (count) *count = type == TYPE_DESCRIPTOR || type == TYPE_INT64;
    if (values && wanted && type == TYPE_INT64) *(int64_t *)values = 0;
    if (values && wanted && type == TYPE_INT32) *(int32_t *)values = 0;
    return 0;
}
