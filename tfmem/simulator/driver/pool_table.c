/* Keeps a large pool from taking much host memory.
 *
 * TensorFlow's allocator has a table on the host with 8 bytes for every 256 of its pool: 20 GiB
 * for eight 80 GB cards. It sets every bit of it, and then touches one entry for each tensor. Here
 * the table has the same content, but as copy-on-write views of one small block. Where that cannot
 * be arranged, TensorFlow fills the table as usual.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "simulator.h"

/* std::vector<size_t>::_M_fill_insert, through which the allocator makes the table. */
#define FILL_SYMBOL \
    "_ZNSt6vectorImSaImEE14_M_fill_insertEN9__gnu_cxx17__normal_iteratorIPmS1_EEmRKm"

/* From LARGE up, glibc gives an allocation a mapping of its own, and unmaps it when it is freed. */
enum { BLOCK = 2 * MIB, LARGE = 32 * MIB };

typedef struct {
    size_t *begin, *end, *end_of_storage;
} vector;

static void (*usual_fill)(vector *, size_t *at, size_t count, const size_t *value);
static void *(*operator_new)(size_t size);

/* A file of one block with every bit set, or -1. */
static int open_block(void)
{
    int file = memfd_create("tfmem-pool-table", MFD_CLOEXEC);
    char *ones = malloc(BLOCK);
    bool written = file >= 0 && ones && write(file, memset(ones, 0xff, BLOCK), BLOCK) == BLOCK;
    free(ones);
    if (!written && file >= 0)
        close(file);
    return written ? file : -1;
}

static void set_every_bit(char *start, size_t size)
{
    char *end = start + size, *next = start + -(address_t)start % BLOCK;
    memset(start, 0xff, next - start);
    int block = open_block(), flags = MAP_PRIVATE | MAP_FIXED;
    while (block >= 0 && end - next >= BLOCK &&
           mmap(next, BLOCK, PROT_READ | PROT_WRITE, flags, block, 0) != MAP_FAILED)
        next += BLOCK;
    if (block >= 0)
        close(block);
    memset(next, 0xff, end - next);
}

static void fill(vector *table, size_t *at, size_t count, const size_t *value)
{
    size_t size;
    if (table->begin || *value != SIZE_MAX || __builtin_mul_overflow(count, sizeof *at, &size) ||
        size < LARGE) {
        usual_fill(table, at, count, value);
        return;
    }
    size_t *entries = operator_new(size);
    set_every_bit((char *)entries, size);
    *table = (vector){entries, entries + count, entries + count};
}

/* Any other allocator replaces memalign too. The address of malloc itself says nothing: in a Python
 * that is not position-independent, such as Debian's, it is a stub in the program. */
bool allocator_is_glibcs(void)
{
    void *libc = dlopen("libc.so.6", RTLD_LAZY | RTLD_NOLOAD);
    return libc && dlsym(libc, "memalign") == dlsym(RTLD_DEFAULT, "memalign");
}

void share_pool_tables(void)
{
    if (!allocator_is_glibcs())
        return; /* another allocator might hand the pages out again as zeros */
    void *tensorflow = dlopen(FRAMEWORK, RTLD_LAZY | RTLD_NOLOAD);
    operator_new = tensorflow ? dlsym(tensorflow, "_Znwm") : NULL;
    if (operator_new)
        usual_fill = replace_call(FRAMEWORK, FILL_SYMBOL, fill);
}
