/* Device attributes, which the driver and the runtime number alike.
 *
 * TensorFlow sizes its launches from these and XLA picks its fusions. Limits that
 * follow from the compute capability are NVIDIA's published ones; those that only
 * bear on speed (clocks, bus, multiprocessors) are a V100's for every card, unless PyTorch asks.
 */
#include "simulator.h"

/* PyTorch sizes the workspace of a reduction by it. */
static int threads_per_multiprocessor(void)
{
    int capability = model()->major * 10 + model()->minor;
    if (capability == 75)
        return 1024;
    return (capability > 80 && capability < 90) || capability >= 110 ? 1536 : 2048;
}

static int shared_memory_kib(void)
{
    int capability = model()->major * 10 + model()->minor;
    if (capability >= 90 && capability < 120)
        return 227;
    if (capability == 80)
        return 163;
    if (capability > 80)
        return 99;
    if (capability == 75)
        return 64;
    return capability >= 70 ? 96 : 48;
}

int device_attribute(int attribute, int ordinal)
{
    switch (attribute) {
    case THREADS_PER_BLOCK:
    case BLOCK_X:
    case BLOCK_Y:
        return 1024;
    case BLOCK_Z:
        return 64;
    case GRID_X:
    case PITCH:
        return INT32_MAX;
    case GRID_Y:
    case GRID_Z:
        return 65535;
    case SHARED_PER_BLOCK:
        return 48 * 1024;
    case SHARED_PER_MULTIPROCESSOR:
    case SHARED_PER_BLOCK_OPT_IN:
        return shared_memory_kib() * 1024;
    case CONSTANT_MEMORY:
    case REGISTERS_PER_BLOCK:
    case REGISTERS_PER_MULTIPROCESSOR:
        return 65536;
    case WARP_SIZE:
    case BLOCKS_PER_MULTIPROCESSOR:
        return 32;
    case CLOCK_KHZ:
        return 1530000;
    case MEMORY_CLOCK_KHZ:
        return 877000;
    case BUS_WIDTH:
        return 4096;
    case L2_BYTES:
        return 6 * MIB;
    case MULTIPROCESSORS:
        return pytorch.multiprocessors ?: 80;
    case THREADS_PER_MULTIPROCESSOR:
        return threads_per_multiprocessor();
    case PCI_BUS:
        return card_of_ordinal(ordinal) + 1;
    case MAJOR:
        return model()->major;
    case MINOR:
        return model()->minor;
    case CAN_MAP_HOST_MEMORY:
    case UNIFIED_ADDRESSING:
    case MEMORY_POOLS:
    case VIRTUAL_MEMORY: /* TensorFlow 2.22 refuses a card without it */
        return 1;
    default: /* every other attribute is an optional feature, and 0 declines it */
        return 0;
    }
}
