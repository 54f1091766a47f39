/* libcudart: what TensorFlow's own kernels and Eigen call. */
#include "simulator.h"

/* Every kernel is registered when TensorFlow is imported. */

EXPORT void *__cudaRegisterFatBinary(void) { return new_handle(); }
SUCCEEDS(__cudaRegisterFatBinaryEnd)
SUCCEEDS(__cudaUnregisterFatBinary)
SUCCEEDS(__cudaRegisterFunction)
SUCCEEDS(__cudaRegisterVar)

/* A launch pushes its sizes, and the kernel's host stub pops them and gives up on failure. */

SUCCEEDS(__cudaPushCallConfiguration)

EXPORT int __cudaPopCallConfiguration(unsigned grid[3], unsigned block[3], size_t *shared,
                                      void **stream)
{
    for (int axis = 0; axis < 3; axis++)
        grid[axis] = block[axis] = 1;
    *shared = 0;
    *stream = NULL;
    return OK;
}

MAKES_HANDLE(__cudaGetKernel) /* CUDA 13's stubs launch through these two */
SUCCEEDS(__cudaLaunchKernel)
SUCCEEDS(cudaLaunchKernel)
SUCCEEDS(cudaLaunchKernelExC)
SUCCEEDS(cudaLaunchCooperativeKernel)
SUCCEEDS(cudaFuncSetAttribute)
MAKES_HANDLE(cudaGetFuncBySymbol)

typedef struct {
    size_t shared_bytes, constant_bytes, local_bytes;
    int max_threads, registers, ptx_version, binary_version;
} function_attributes;

/* CUB picks its algorithm, and so the size of its scratch space, by the PTX version. From CUDA 13
 * on it refuses one that it was not built for, and after 7.5 there is one build for each major. */
EXPORT int cudaFuncGetAttributes(function_attributes *attributes)
{
    int version = model()->major * 10 + (model()->major < 8 ? model()->minor : 0);
    *attributes = (function_attributes){0, 0, 0, 1024, 32, version, version};
    return OK;
}

EXPORT int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks)
{
    *blocks = 2;
    return OK;
}

/* Devices. */

EXPORT int cudaDriverGetVersion(int *version)
{
    *version = CUDA_VERSION;
    return OK;
}

EXPORT int cudaRuntimeGetVersion(int *version) { return cudaDriverGetVersion(version); }

EXPORT int cudaGetDeviceCount(int *count)
{
    *count = visible_count();
    return cuInit(0);
}

EXPORT int cudaGetDevice(int *ordinal)
{
    *ordinal = current_ordinal();
    return OK;
}

EXPORT int cudaSetDevice(int ordinal)
{
    void *context;
    int status = cuDevicePrimaryCtxRetain(&context, ordinal);
    return status == OK ? cuCtxSetCurrent(context) : status;
}

EXPORT int cudaDeviceGetAttribute(int *value, int attribute, int ordinal)
{
    *value = device_attribute(attribute, ordinal);
    return OK;
}

SUCCEEDS(cudaDeviceSetSharedMemConfig)
SUCCEEDS(cudaDeviceSynchronize)

/* Memory. TensorFlow calls cudaFree(NULL) to open a context. */

EXPORT int cudaMalloc(address_t *address, size_t size) { return cuMemAlloc_v2(address, size); }

EXPORT int cudaFree(address_t address)
{
    return address ? cuMemFree_v2(address) : cudaSetDevice(current_ordinal());
}

EXPORT int cudaMemGetInfo(size_t *available, size_t *total)
{
    return cuMemGetInfo_v2(available, total);
}

EXPORT int cudaMemcpyAsync(address_t to, address_t from, size_t size)
{
    copy_memory(to, from, size);
    return OK;
}

EXPORT int cudaMemsetAsync(address_t to, int value, size_t size)
{
    uint8_t byte = (uint8_t)value;
    fill_memory(to, &byte, 1, size);
    return OK;
}

EXPORT int cudaMemset2DAsync(address_t to, size_t pitch, int value, size_t width, size_t rows)
{
    for (size_t row = 0; row < rows; row++)
        cudaMemsetAsync(to + row * pitch, value, width);
    return OK;
}

SUCCEEDS(cudaMemcpyToSymbol)

/* Streams and events. */

EXPORT int cudaDeviceGetStreamPriorityRange(int *least, int *greatest)
{
    return cuCtxGetStreamPriorityRange(least, greatest);
}

EXPORT int cudaEventElapsedTime(float *milliseconds) { return cuEventElapsedTime(milliseconds); }

MAKES_HANDLE(cudaStreamCreate)
SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaStreamQuery)
SUCCEEDS(cudaStreamSynchronize)
MAKES_HANDLE(cudaEventCreate)
MAKES_HANDLE(cudaEventCreateWithFlags)
SUCCEEDS(cudaEventDestroy)
SUCCEEDS(cudaEventRecord)
SUCCEEDS(cudaEventSynchronize)

EXPORT int cudaStreamIsCapturing(void *stream UNUSED, int *status)
{
    *status = 0;
    return OK;
}

/* Eigen frees its scratch space from these callbacks. */
EXPORT int cudaStreamAddCallback(void *stream, void (*callback)(void *, int, void *), void *data)
{
    callback(stream, OK, data);
    return OK;
}

/* Errors. No kernel runs, so none fails. */

SUCCEEDS(cudaGetLastError)
SUCCEEDS(cudaPeekAtLastError)

EXPORT const char *cudaGetErrorName(int error)
{
    const char *name;
    cuGetErrorName(error, &name);
    return name;
}

EXPORT const char *cudaGetErrorString(int error)
{
    const char *text;
    cuGetErrorString(error, &text);
    return text;
}

/* cuDNN's front end warms a plan up by capturing it, on made-up addresses, in a graph that it
 * then throws away. */

EXPORT int cudaStreamBeginCapture(void)
{
    is_capturing = true;
    return OK;
}

EXPORT int cudaStreamEndCapture(void *stream UNUSED, void **graph)
{
    is_capturing = false;
    *graph = new_handle();
    return OK;
}

SUCCEEDS(cudaGraphDestroy)
