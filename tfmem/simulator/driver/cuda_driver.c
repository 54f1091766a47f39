/* libcuda: devices, contexts, streams and kernels. Its memory is in cuda_memory.c. */
#include <pthread.h>
#include <stdio.h>

#include "simulator.h"

/* Devices. TensorFlow lists them, and names each in its "Created device" line. */

EXPORT int cuInit(unsigned flags UNUSED)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, share_pool_tables);
    name_unmodelled_calls(); /* each time, as each framework starts the driver for itself */
    return visible_count() ? OK : NO_DEVICE;
}

EXPORT int cuDriverGetVersion(int *version)
{
    *version = cuda_version();
    return OK;
}

EXPORT int cuDeviceGetCount(int *count)
{
    *count = visible_count();
    return OK;
}

EXPORT int cuDeviceGet(int *device, int ordinal)
{
    *device = ordinal;
    return card_of_ordinal(ordinal) < 0 ? INVALID_DEVICE : OK;
}

EXPORT int cuDeviceGetName(char *name, int size, int ordinal UNUSED)
{
    snprintf(name, (size_t)size, "%s", model()->name);
    return OK;
}

EXPORT int cuDeviceGetPCIBusId(char *text, int size, int ordinal)
{
    pci_address(card_of_ordinal(ordinal), text, (size_t)size);
    return OK;
}

EXPORT int cuDeviceTotalMem_v2(size_t *bytes, int ordinal UNUSED)
{
    *bytes = model()->total_bytes;
    return OK;
}

EXPORT int cuDeviceGetAttribute(int *value, int attribute, int ordinal)
{
    *value = device_attribute(attribute, ordinal);
    return OK;
}

EXPORT int cuDeviceCanAccessPeer(int *can)
{
    *can = 1;
    return OK;
}

/* Contexts. One per card; a thread's current one decides where it allocates. */

enum { STACK_DEPTH = 32 };
static char contexts[MAX_CARDS];
static _Thread_local void *current;
static _Thread_local void *stack[STACK_DEPTH];
static _Thread_local int depth;

void *context_of(int ordinal) { return &contexts[ordinal]; }

int current_ordinal(void) { return current ? (int)((char *)current - contexts) : 0; }

EXPORT int cuDevicePrimaryCtxRetain(void **context, int ordinal)
{
    int card = card_of_ordinal(ordinal);
    if (card < 0)
        return INVALID_DEVICE;
    *context = context_of(ordinal);
    return open_context(card);
}

EXPORT int cuDevicePrimaryCtxGetState(int ordinal, unsigned *flags, int *active)
{
    int card = card_of_ordinal(ordinal);
    if (card < 0)
        return INVALID_DEVICE;
    *flags = 0;
    *active = has_context(card);
    return OK;
}

EXPORT int cuCtxSetCurrent(void *context)
{
    current = context;
    return OK;
}

EXPORT int cuCtxGetCurrent(void **context)
{
    /* Any call of a real runtime gives a thread its context, and PyTorch warns if it has none. */
    bool is_implied = !current && pytorch.multiprocessors && has_context(card_of_ordinal(0));
    *context = is_implied ? context_of(0) : current;
    return OK;
}

EXPORT int cuCtxGetDevice(int *ordinal)
{
    *ordinal = current_ordinal();
    return OK;
}

EXPORT int cuCtxPushCurrent_v2(void *context)
{
    if (depth == STACK_DEPTH)
        return INVALID_VALUE;
    stack[depth++] = current;
    current = context;
    return OK;
}

EXPORT int cuCtxPopCurrent_v2(void **context)
{
    if (context)
        *context = current;
    current = depth ? stack[--depth] : NULL;
    return OK;
}

EXPORT int cuCtxGetStreamPriorityRange(int *least, int *greatest)
{
    if (least)
        *least = 0;
    if (greatest)
        *greatest = 0;
    return OK;
}

SUCCEEDS(cuDevicePrimaryCtxSetFlags_v2)
SUCCEEDS(cuDevicePrimaryCtxRelease_v2)
SUCCEEDS(cuCtxEnablePeerAccess)
SUCCEEDS(cuCtxSynchronize)
SUCCEEDS(cuCtxSetLimit) /* Triton makes room for its kernels to print */
WITH_ARGUMENTS(cuCtxGetLimit, *(size_t *)arg[0] = 0)
SUCCEEDS(cuDeviceGraphMemTrim)

/* Streams and events. All work is done by the time it is queued. */

MAKES_HANDLE(cuStreamCreate)
MAKES_HANDLE(cuStreamCreateWithPriority)
SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuStreamQuery)
SUCCEEDS(cuStreamSynchronize)
SUCCEEDS(cuStreamWaitEvent)
MAKES_HANDLE(cuEventCreate)
SUCCEEDS(cuEventDestroy_v2)
SUCCEEDS(cuEventQuery)
SUCCEEDS(cuEventRecord)
SUCCEEDS(cuEventSynchronize)

EXPORT int cuStreamIsCapturing(void *stream UNUSED, int *status)
{
    *status = 0;
    return OK;
}

/* Autotuning times each candidate, and takes a time of zero for a failure. */
EXPORT int cuEventElapsedTime(float *milliseconds)
{
    *milliseconds = 1.0f;
    return OK;
}

/* TensorFlow releases buffers and completes copies from these callbacks. */
EXPORT int cuLaunchHostFunc(void *stream UNUSED, void (*callback)(void *), void *data)
{
    callback(data);
    return OK;
}

/* Kernels. They load and launch, and compute nothing. */

MAKES_HANDLE(cuModuleLoad)
MAKES_HANDLE(cuModuleLoadData)
MAKES_HANDLE(cuModuleLoadDataEx)
MAKES_HANDLE(cuModuleLoadFatBinary)
MAKES_HANDLE(cuModuleGetFunction)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuLaunchKernel)
SUCCEEDS(cuLaunchKernelEx)
SUCCEEDS(cuTensorMapEncodeTiled)

EXPORT int cuFuncGetAttribute(int *value, int attribute)
{
    enum { MAX_THREADS = 0, REGISTERS = 4 };
    *value = attribute == MAX_THREADS ? 1024 : attribute == REGISTERS ? 32 : 0;
    return OK;
}

/* Launch sizes are divided by this, so it must not be zero. */
EXPORT int cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks)
{
    *blocks = 2;
    return OK;
}

EXPORT int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks)
{
    return cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks);
}

/* PyTorch would add the driver's own log to an error. */
SUCCEEDS(cuLogsRegisterCallback)
SUCCEEDS(cuLogsUnregisterCallback)

/* Errors. These names reach TensorFlow's log, so they are the real ones. */

static const struct {
    int code;
    const char *name, *text;
} errors[] = {
    {OK, "CUDA_SUCCESS", "no error"},
    {INVALID_VALUE, "CUDA_ERROR_INVALID_VALUE", "invalid argument"},
    {OUT_OF_MEMORY, "CUDA_ERROR_OUT_OF_MEMORY", "out of memory"},
    {NO_DEVICE, "CUDA_ERROR_NO_DEVICE", "no CUDA-capable device is detected"},
    {INVALID_DEVICE, "CUDA_ERROR_INVALID_DEVICE", "invalid device ordinal"},
    {NOT_FOUND, "CUDA_ERROR_NOT_FOUND", "named symbol not found"},
    {NOT_SUPPORTED, "CUDA_ERROR_NOT_SUPPORTED", "the simulated card does not model this call"},
};

/* Any other code comes from TensorFlow's own stub for a symbol that is missing here. */
static size_t error_index(int code)
{
    size_t index = 0, last = sizeof errors / sizeof *errors - 1;
    while (index < last && errors[index].code != code)
        index++;
    return index;
}

EXPORT int cuGetErrorName(int error, const char **name)
{
    *name = errors[error_index(error)].name;
    return OK;
}

EXPORT int cuGetErrorString(int error, const char **text)
{
    *text = errors[error_index(error)].text;
    return OK;
}
