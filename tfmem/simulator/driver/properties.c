/* libcudart: a card's properties, whose layout CUDA 13 changed. Only fields in use are named. */
#include <stdio.h>

#include "simulator.h"

#define OPENING_FIELDS                    \
    char name[256];                       \
    char identity[32];                    \
    size_t total_bytes, shared_per_block; \
    int registers_per_block, warp_size;   \
    size_t pitch;                         \
    int threads_per_block, block[3], grid[3]

#define CLOSING_FIELDS                                                        \
    int bus_width, l2_bytes, persisting_l2_bytes, threads_per_multiprocessor; \
    int cache_features[3];                                                    \
    size_t shared_per_multiprocessor;                                         \
    int registers_per_multiprocessor

#define LAUNCH_FIELDS                                              \
    size_t shared_per_block_opt_in;                                \
    int host_features[2], blocks_per_multiprocessor, window_bytes; \
    size_t reserved_shared_per_block

typedef struct {
    OPENING_FIELDS;
    int clock_khz;
    size_t constant_bytes;
    int major, minor;
    size_t texture_alignment[2];
    int overlap, multiprocessors;
    char textures[192];
    int pci_bus;
    char bus[20];
    int memory_clock_khz;
    CLOSING_FIELDS;
    char features[44];
    LAUNCH_FIELDS;
    char rest[304];
} properties_12;

typedef struct {
    OPENING_FIELDS;
    size_t constant_bytes;
    int major, minor;
    size_t texture_alignment[2];
    int multiprocessors;
    char textures[180];
    int pci_bus;
    char bus[20];
    CLOSING_FIELDS;
    char features[36];
    LAUNCH_FIELDS;
    char rest[304];
} properties_13;

_Static_assert(sizeof(properties_12) == 1032, "cudaDeviceProp is 1032 bytes in CUDA 12");
_Static_assert(sizeof(properties_13) == 1008, "and 1008 in CUDA 13");

#define GET(attribute) device_attribute(attribute, ordinal)
#define DESCRIBES(call, layout, ...)                                                      \
    EXPORT int call(layout *properties, int ordinal)                                      \
    {                                                                                     \
        if (card_of_ordinal(ordinal) < 0)                                                 \
            return INVALID_DEVICE;                                                        \
        *properties =                                                                     \
            (layout){.total_bytes = model()->total_bytes,                                 \
                     .shared_per_block = (size_t)GET(SHARED_PER_BLOCK),                   \
                     .registers_per_block = GET(REGISTERS_PER_BLOCK),                     \
                     .warp_size = GET(WARP_SIZE),                                         \
                     .pitch = (size_t)GET(PITCH),                                         \
                     .threads_per_block = GET(THREADS_PER_BLOCK),                         \
                     .block = {GET(BLOCK_X), GET(BLOCK_Y), GET(BLOCK_Z)},                 \
                     .grid = {GET(GRID_X), GET(GRID_Y), GET(GRID_Z)},                     \
                     .constant_bytes = (size_t)GET(CONSTANT_MEMORY),                      \
                     .major = GET(MAJOR),                                                 \
                     .minor = GET(MINOR),                                                 \
                     .multiprocessors = GET(MULTIPROCESSORS),                             \
                     .pci_bus = GET(PCI_BUS),                                             \
                     .bus_width = GET(BUS_WIDTH),                                         \
                     .l2_bytes = GET(L2_BYTES),                                           \
                     .threads_per_multiprocessor = GET(THREADS_PER_MULTIPROCESSOR),       \
                     .shared_per_multiprocessor = (size_t)GET(SHARED_PER_MULTIPROCESSOR), \
                     .registers_per_multiprocessor = GET(REGISTERS_PER_MULTIPROCESSOR),   \
                     .shared_per_block_opt_in = (size_t)GET(SHARED_PER_BLOCK_OPT_IN),     \
                     .blocks_per_multiprocessor = GET(BLOCKS_PER_MULTIPROCESSOR),         \
                     __VA_ARGS__};                                                        \
        snprintf(properties->name, sizeof properties->name, "%s", model()->name);         \
        return OK;                                                                        \
    }

DESCRIBES(cudaGetDeviceProperties_v2, properties_12, .clock_khz = GET(CLOCK_KHZ),
          .memory_clock_khz = GET(MEMORY_CLOCK_KHZ))
DESCRIBES(cudaGetDeviceProperties, properties_13)
