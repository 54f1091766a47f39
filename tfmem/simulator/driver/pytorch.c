/* Loading PyTorch, which links NVIDIA's libraries where the other frameworks look their calls up.
 *
 * Python would bind every name as it imports, and so fail on one that is never called. Here the
 * libraries are bound lazily, and each name that nothing defines is led to a stop that gives it.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "simulator.h"

enum { MOST_NAMES = 2048, CALL_BYTES = 5 };

pytorch_needs pytorch;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static const char *names[MOST_NAMES];
static size_t name_count;

/* A row of calls, so that the return address tells which of them was entered. */
extern const char unmodelled_row[] __attribute__((visibility("hidden")));
__asm__(".pushsection .text\n"
        "unmodelled_row:\n"
        ".rept 2048\n call 1f\n .endr\n"
        "1: pop %rdi\n and $-16, %rsp\n call stop_at_unmodelled\n"
        ".popsection");

void stop_at_unmodelled(const char *return_address)
{
    char detail[256];
    const char *name = names[(return_address - unmodelled_row) / CALL_BYTES - 1];
    snprintf(detail, sizeof detail, "%.200s. Measure it on a physical card", name);
    stop("the simulated card does not model ", detail);
}

static void *stand_in_for(const char *name)
{
    pthread_mutex_lock(&lock);
    size_t place = 0;
    while (place < name_count && strcmp(names[place], name))
        place++;
    if (place == name_count && place < MOST_NAMES)
        names[name_count++] = strdup(name);
    pthread_mutex_unlock(&lock);
    return place < MOST_NAMES ? (void *)(unmodelled_row + place * CALL_BYTES) : NULL;
}

static void *if_undefined(void *library, const char *name, void *unused UNUSED)
{
    const char *bare = name + strspn(name, "_");
    bool is_nvidias = !strncmp(bare, "cu", 2) || !strncmp(bare, "nv", 2) || strstr(bare, "nccl");
    return is_nvidias && !dlsym(library, name) && !dlsym(RTLD_DEFAULT, name) ? stand_in_for(name)
                                                                             : NULL;
}

/* tfmem's own entry points. This returns an error, or NULL. A bare name is sought in this library's
 * RUNPATH too, which has the names that the other frameworks must not find. */
EXPORT const char *tfmemLoadLazily(const char *path)
{
    void *library = dlopen(path, RTLD_LAZY);
    if (!library)
        return dlerror();
    replace_calls(library, if_undefined, NULL);
    return NULL;
}

/* PyTorch refuses libraries that are older than those it was built with. */
EXPORT void tfmemPoseAs(int cuda_version, int cudnn_version)
{
    pytorch.cuda_version = cuda_version ?: pytorch.cuda_version;
    pytorch.cudnn_version = cudnn_version ?: pytorch.cudnn_version;
}

/* Its attention and its reductions size their scratch by the card's multiprocessors. */
EXPORT void tfmemServePyTorch(int multiprocessors) { pytorch.multiprocessors = multiprocessors; }

/* PyTorch asks the runtime for each call of the driver's that it may need, and wants them all. */
EXPORT int cudaGetDriverEntryPoint(const char *name, void **found, uint64_t flags UNUSED,
                                   int *status)
{
    if (!pytorch.cuda_version) /* then it is the first call of the NCCL in TensorFlow 2.19 */
        stop("the simulated card cannot stand in for the NCCL built into this TensorFlow, ",
             "so several cards need a later one, such as 2.22");
    char newer[256];
    void *own = dlopen("libcuda.so.1", RTLD_LAZY);
    snprintf(newer, sizeof newer, "%s_v2", name);
    *found = dlsym(own, newer) ?: dlsym(own, name) ?: stand_in_for(name);
    if (status)
        *status = OK;
    return OK;
}

EXPORT int cudaGetDriverEntryPointByVersion(const char *name, void **found, unsigned version UNUSED,
                                            uint64_t flags, int *status)
{
    return cudaGetDriverEntryPoint(name, found, flags, status);
}

/* libnvshmem: a variable cannot be bound lazily. Nothing reads it until a call that is missing. */
EXPORT int nvshmem_selected_device_transport;

/* Nor can a function whose address is taken. */
#define UNMODELLED(name) \
    EXPORT void name(void) { ((void (*)(void))stand_in_for(#name))(); }

UNMODELLED(nvshmem_init)
UNMODELLED(cuFileReadAsync)
UNMODELLED(cuFileWriteAsync)
