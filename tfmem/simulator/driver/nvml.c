/* libnvidia-ml: what nvidia-smi would show. XLA asks it about links; tfmem, about memory. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "simulator.h"

enum { NVML_INVALID_ARGUMENT = 2, NVML_NOT_SUPPORTED = 3, NVML_NOT_FOUND = 6, NVML_TOO_SMALL = 7 };
enum { NVML_NO_PERMISSION = 4, NVML_VERSION_MISMATCH = 18 };

static char devices[MAX_CARDS];

static int card_of(const char *device) { return (int)(device - devices); }

static bool is(const char *state) { return !strcmp(model()->nvml_state, state); }

EXPORT int nvmlInit_v2(void) { return is("mismatch") ? NVML_VERSION_MISMATCH : OK; }
EXPORT int nvmlInitWithFlags(void) { return nvmlInit_v2(); }
SUCCEEDS(nvmlShutdown)

EXPORT const char *nvmlErrorString(int error)
{
    return error == NVML_NOT_SUPPORTED ? "Not Supported" : "Invalid Argument";
}

EXPORT int nvmlSystemGetDriverVersion(char *text, unsigned size)
{
    snprintf(text, size, "575.57.08"); /* a release that goes with CUDA_VERSION */
    return OK;
}

WITH_ARGUMENTS(nvmlSystemGetCudaDriverVersion_v2, *(int *)arg[0] = cuda_version())

EXPORT int nvmlDeviceGetCount_v2(unsigned *count)
{
    *count = (unsigned)model()->count;
    return OK;
}

EXPORT int nvmlDeviceGetHandleByIndex_v2(unsigned index, char **device)
{
    if (index >= (unsigned)model()->count)
        return NVML_INVALID_ARGUMENT;
    *device = &devices[index];
    return OK;
}

EXPORT int nvmlDeviceGetHandleByPciBusId_v2(const char *address, char **device)
{
    unsigned domain, bus;
    if (sscanf(address, "%x:%x", &domain, &bus) != 2)
        return NVML_INVALID_ARGUMENT;
    return nvmlDeviceGetHandleByIndex_v2(bus - 1, device) == OK ? OK : NVML_NOT_FOUND;
}

EXPORT int nvmlDeviceGetName(char *device UNUSED, char *name, unsigned size)
{
    snprintf(name, size, "%s", model()->name);
    return OK;
}

typedef struct {
    uint64_t total, free, used;
} memory_info;

/* Version 1 counts the driver's reserve as used. */
EXPORT int nvmlDeviceGetMemoryInfo(char *device, memory_info *memory)
{
    if (is("mig") || is("unified"))
        return is("mig") ? NVML_NO_PERMISSION : NVML_NOT_SUPPORTED;
    size_t total = model()->total_bytes + model()->reserved_bytes;
    size_t available = free_bytes(card_of(device));
    *memory = (memory_info){total, available, total - available};
    return OK;
}

typedef struct {
    unsigned version;
    uint64_t total, reserved, free, used;
} memory_info_2;

EXPORT int nvmlDeviceGetMemoryInfo_v2(char *device, memory_info_2 *memory)
{
    memory_info old = {0};
    size_t reserved = model()->reserved_bytes;
    int status = nvmlDeviceGetMemoryInfo(device, &old);
    *memory = (memory_info_2){memory->version, old.total, reserved, old.free, old.used - reserved};
    return status;
}

EXPORT int nvmlDeviceGetMigMode(char *device UNUSED, unsigned *current, unsigned *pending)
{
    *current = *pending = is("mig");
    return is("mig") ? OK : NVML_NOT_SUPPORTED;
}

EXPORT int nvmlDeviceGetCudaComputeCapability(char *device UNUSED, int *major, int *minor)
{
    *major = model()->major;
    *minor = model()->minor;
    return OK;
}

typedef struct {
    unsigned pid;
    uint64_t used;
    unsigned gpu_instance, compute_instance;
} process_info;

/* Each process has a ledger of its own, so this lists the caller and the stand-in for
 * other users of the card, which has no process to point to and is given id 0. */
EXPORT int nvmlDeviceGetComputeRunningProcesses_v3(char *device, unsigned *count,
                                                   process_info *processes)
{
    process_info found[2];
    unsigned length = 0, capacity = *count;
    unsigned own_id = (unsigned)getpid() + (is("host_ids") ? 1u << 22 : 0);
    int card = card_of(device);
    if (model()->others_bytes && !model()->hide_processes)
        found[length++] = (process_info){0, model()->others_bytes, ~0u, ~0u};
    if (has_context(card) && !model()->hide_processes)
        found[length++] = (process_info){own_id, process_bytes(card), ~0u, ~0u};
    *count = length;
    if (length > capacity)
        return NVML_TOO_SMALL;
    if (length)
        memcpy(processes, found, length * sizeof *found);
    return OK;
}

EXPORT int nvmlDeviceGetGraphicsRunningProcesses_v3(char *device UNUSED, unsigned *count)
{
    *count = 0;
    return OK;
}

/* PyTorch lists them in an OOM's message, which does as well with none. */
WITH_ARGUMENTS(nvmlDeviceGetComputeRunningProcesses, *(unsigned *)arg[1] = 0)

/* XLA's cost model wants the link to the host: PCIe 3 x16, and no NVLink or fabric. */

EXPORT int nvmlDeviceGetCurrPcieLinkGeneration(char *device UNUSED, unsigned *generation)
{
    *generation = 3;
    return OK;
}

EXPORT int nvmlDeviceGetCurrPcieLinkWidth(char *device UNUSED, unsigned *width)
{
    *width = 16;
    return OK;
}

typedef struct {
    unsigned field, scope;
    int64_t timestamp, latency;
    int type, status;
    uint64_t value;
} field_value;

EXPORT int nvmlDeviceGetFieldValues(char *device UNUSED, int count, field_value *values)
{
    enum { UNSIGNED_INT = 1 };
    for (int i = 0; i < count; i++)
        values[i] = (field_value){values[i].field, values[i].scope, 0, 0, UNSIGNED_INT, OK, 0};
    return OK;
}

#define DECLINES(name) \
    EXPORT int name(void) { return NVML_NOT_SUPPORTED; }

DECLINES(nvmlDeviceGetNvLinkRemoteDeviceType)
DECLINES(nvmlDeviceGetNvLinkRemotePciInfo_v2)
DECLINES(nvmlDeviceGetNvLinkState)
DECLINES(nvmlDeviceGetNvLinkCapability)
DECLINES(nvmlDeviceGetGpuFabricInfoV)
DECLINES(nvmlDeviceGetP2PStatus)
