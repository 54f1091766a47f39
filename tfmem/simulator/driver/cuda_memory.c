/* libcuda: memory. Device memory is address space with no access; host memory is real. */
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "simulator.h"

/* Physical memory, which lasts until its last handle and mapping are gone. */
typedef struct {
    int ordinal; /* or HOST */
    size_t size;
    int references;
} allocation;

#define HOST_LIMITS "which says nothing of the card (see ulimit -v and ulimit -d)"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *mappings; /* spans whose data is an allocation */

static size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

static int create(allocation **created, int ordinal, size_t size)
{
    note_new_region(size);
    int card = card_of_ordinal(ordinal);
    if (ordinal != HOST && card < 0)
        return INVALID_DEVICE;
    if (ordinal != HOST && !charge(card, size))
        return OUT_OF_MEMORY;
    *created = malloc(sizeof **created);
    if (!*created)
        abort();
    **created = (allocation){ordinal, size, 1};
    return OK;
}

EXPORT int cuMemRelease(allocation *memory)
{
    pthread_mutex_lock(&lock);
    bool last = --memory->references == 0;
    pthread_mutex_unlock(&lock);
    if (last) {
        if (memory->ordinal != HOST)
            refund(card_of_ordinal(memory->ordinal), memory->size);
        free(memory);
    }
    return OK;
}

/* Copies out the mapping that covers an address, and the device it is on. */
static bool find_mapping(address_t address, span *found, int *ordinal)
{
    pthread_mutex_lock(&lock);
    span *mapping = span_overlapping(&mappings, address, 1);
    if (mapping) {
        *found = *mapping;
        *ordinal = ((allocation *)mapping->data)->ordinal;
    }
    pthread_mutex_unlock(&lock);
    return mapping != NULL;
}

bool is_device_address(address_t address)
{
    span mapping;
    int ordinal;
    return find_mapping(address, &mapping, &ordinal) && ordinal != HOST;
}

/* The greedy pool is sized from this answer. */
EXPORT int cuMemGetInfo_v2(size_t *available, size_t *total)
{
    int card = card_of_ordinal(current_ordinal());
    if (card < 0)
        return NO_DEVICE;
    *available = free_bytes(card) / GRANULARITY * GRANULARITY; /* only whole pages can be had */
    /* Of under 2 GiB TensorFlow leaves 225 MiB, and 2.22 overruns a pool that is odd in MiB. */
    if (*available && *available < 2048 * MIB)
        *available -= MIB;
    *total = model()->total_bytes;
    return OK;
}

/* Virtual memory: how TensorFlow 2.22 gets its pool, and pinned host memory too. */

EXPORT int cuMemGetAllocationGranularity(size_t *granularity)
{
    *granularity = GRANULARITY;
    return OK;
}

typedef struct {
    int type, handle_types, location_type, location_id;
} allocation_properties;

EXPORT int cuMemCreate(allocation **memory, size_t size, const allocation_properties *wanted)
{
    enum { ON_DEVICE = 1 };
    if (size == 0 || size % GRANULARITY)
        return INVALID_VALUE;
    return create(memory, wanted->location_type == ON_DEVICE ? wanted->location_id : HOST, size);
}

EXPORT int cuMemAddressReserve(address_t *address, size_t size, size_t alignment)
{
    alignment = alignment > GRANULARITY ? alignment : GRANULARITY;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void *space = mmap(NULL, size + alignment, PROT_NONE, flags, -1, 0);
    if (space == MAP_FAILED) /* which TensorFlow would take for a full card */
        stop("the host refused address space for the simulated card's memory, ", HOST_LIMITS);
    *address = round_up((address_t)space, alignment);
    size_t before = *address - (address_t)space;
    if (before)
        munmap(space, before);
    munmap((void *)(*address + size), alignment - before);
    return OK;
}

EXPORT int cuMemAddressFree(address_t address, size_t size)
{
    return munmap((void *)address, size) ? INVALID_VALUE : OK;
}

EXPORT int cuMemMap(address_t address, size_t size, size_t offset UNUSED, allocation *memory)
{
    if (memory->ordinal == HOST && mprotect((void *)address, size, PROT_READ | PROT_WRITE))
        stop("the host refused pinned memory, ", HOST_LIMITS);
    pthread_mutex_lock(&lock);
    memory->references++;
    span_add(&mappings, address, size, memory);
    pthread_mutex_unlock(&lock);
    return OK;
}

EXPORT int cuMemUnmap(address_t address, size_t size)
{
    forget_values(address, size);
    for (;;) {
        pthread_mutex_lock(&lock);
        span *mapping = span_overlapping(&mappings, address, size);
        allocation *memory = mapping ? mapping->data : NULL;
        if (mapping)
            span_remove(&mappings, mapping);
        pthread_mutex_unlock(&lock);
        if (!memory)
            return OK;
        cuMemRelease(memory);
    }
}

EXPORT int cuMemRetainAllocationHandle(allocation **memory, address_t address)
{
    pthread_mutex_lock(&lock);
    span *mapping = span_overlapping(&mappings, address, 1);
    if (mapping) {
        *memory = mapping->data;
        (*memory)->references++;
    }
    pthread_mutex_unlock(&lock);
    return mapping ? OK : INVALID_VALUE;
}

SUCCEEDS(cuMemSetAccess)

/* Plain allocation: how earlier versions of TensorFlow get the same things. */

static int allocate(address_t *address, int ordinal, size_t size)
{
    if (size == 0 || size > SIZE_MAX / 2)
        return size ? OUT_OF_MEMORY : INVALID_VALUE;
    allocation *memory;
    size = round_up(size, GRANULARITY);
    int status = create(&memory, ordinal, size);
    if (status != OK)
        return status;
    status = cuMemAddressReserve(address, size, 0);
    if (status == OK && (status = cuMemMap(*address, size, 0, memory)) != OK)
        cuMemAddressFree(*address, size);
    cuMemRelease(memory);
    return status;
}

EXPORT int cuMemAlloc_v2(address_t *address, size_t size)
{
    return allocate(address, current_ordinal(), size);
}

EXPORT int cuMemHostAlloc(address_t *address, size_t size) { return allocate(address, HOST, size); }

EXPORT int cuMemFree_v2(address_t address)
{
    span mapping;
    int ordinal;
    if (!find_mapping(address, &mapping, &ordinal) || mapping.start != address)
        return address ? INVALID_VALUE : OK;
    cuMemUnmap(address, mapping.size);
    return cuMemAddressFree(address, mapping.size);
}

/* The driver's own pool, for TF_GPU_ALLOCATOR=cuda_malloc_async. It keeps nothing idle here. */

EXPORT int cuDeviceGetDefaultMemPool(void **pool)
{
    *pool = new_handle();
    return OK;
}

SUCCEEDS(cuMemPoolSetAttribute)
SUCCEEDS(cuMemPoolSetAccess)

EXPORT int cuMemPoolGetAttribute(void *pool UNUSED, int attribute, void *value)
{
    enum { FIRST_SIZE = 4 }; /* before it are flags */
    if (attribute < FIRST_SIZE)
        *(int *)value = 0;
    else
        *(uint64_t *)value = 0;
    return OK;
}

EXPORT int cuMemAllocFromPoolAsync(address_t *address, size_t size)
{
    return cuMemAlloc_v2(address, size);
}

EXPORT int cuMemFreeAsync(address_t address) { return cuMemFree_v2(address); }

EXPORT int cuMemFreeHost(address_t address) { return cuMemFree_v2(address); }

EXPORT int cuMemHostGetDevicePointer_v2(address_t *device, address_t host)
{
    *device = host;
    return OK;
}

SUCCEEDS(cuMemHostRegister_v2)
SUCCEEDS(cuMemHostUnregister)

/* Address space that passes for the card's, and is charged to none. */
address_t uncharged_space(size_t size)
{
    static allocation nothing = {0, 0, 1};
    address_t start;
    cuMemAddressReserve(&start, size, 0);
    pthread_mutex_lock(&lock);
    span_add(&mappings, start, size, &nothing);
    pthread_mutex_unlock(&lock);
    return start;
}

/* Questions about a pointer: asked before a copy between cards, and before freeing. */

EXPORT int cuMemGetAddressRange_v2(address_t *start, size_t *size, address_t address)
{
    span mapping;
    int ordinal;
    if (!find_mapping(address, &mapping, &ordinal))
        return NOT_FOUND;
    if (start)
        *start = mapping.start;
    if (size)
        *size = mapping.size;
    return OK;
}

EXPORT int cuPointerGetAttribute(void *value, int attribute, address_t address)
{
    enum { CONTEXT = 1, MEMORY_TYPE, DEVICE_POINTER, HOST_POINTER };
    enum { IS_MANAGED = 8, ORDINAL, RANGE_START = 11, RANGE_SIZE };
    enum { TYPE_HOST = 1, TYPE_DEVICE };
    span mapping;
    int ordinal;
    if (!find_mapping(address, &mapping, &ordinal))
        return INVALID_VALUE;
    int owner = ordinal == HOST ? 0 : ordinal;
    switch (attribute) {
    case CONTEXT:
        *(void **)value = context_of(owner);
        return OK;
    case MEMORY_TYPE:
        *(int *)value = ordinal == HOST ? TYPE_HOST : TYPE_DEVICE;
        return OK;
    case DEVICE_POINTER:
    case HOST_POINTER:
        *(address_t *)value = address;
        return OK;
    case IS_MANAGED:
        *(int *)value = 0;
        return OK;
    case ORDINAL:
        *(int *)value = owner;
        return OK;
    case RANGE_START:
        *(address_t *)value = mapping.start;
        return OK;
    case RANGE_SIZE:
        *(size_t *)value = mapping.size;
        return OK;
    default:
        return NOT_SUPPORTED;
    }
}

/* Unlike the call above, this one succeeds on a pointer that CUDA does not know. */
EXPORT int cuPointerGetAttributes(unsigned count, int *attributes, void **values, address_t address)
{
    for (unsigned i = 0; i < count; i++)
        if (cuPointerGetAttribute(values[i], attributes[i], address) == NOT_SUPPORTED)
            return NOT_SUPPORTED;
    return OK;
}

/* Copies. The addresses themselves tell the direction. */

#define COPIES(name)                                           \
    EXPORT int name(address_t to, address_t from, size_t size) \
    {                                                          \
        copy_memory(to, from, size);                           \
        return charge_if_constant(to, size);                   \
    }

COPIES(cuMemcpyHtoD_v2)
COPIES(cuMemcpyDtoH_v2)
COPIES(cuMemcpyDtoD_v2)
COPIES(cuMemcpyHtoDAsync_v2)
COPIES(cuMemcpyDtoHAsync_v2)
COPIES(cuMemcpyDtoDAsync_v2)

EXPORT int cuMemcpyPeerAsync(address_t to, void *to_context UNUSED, address_t from,
                             void *from_context UNUSED, size_t size)
{
    copy_memory(to, from, size);
    return OK;
}

#define FILLS(name, type)                                   \
    EXPORT int name(address_t to, type value, size_t count) \
    {                                                       \
        fill_memory(to, &value, sizeof value, count);       \
        return OK;                                          \
    }

FILLS(cuMemsetD8_v2, uint8_t)
FILLS(cuMemsetD8Async, uint8_t)
FILLS(cuMemsetD32_v2, uint32_t)
FILLS(cuMemsetD32Async, uint32_t)
