/* What the parts of libcudnn share. */
#ifndef TFMEM_CUDNN_H
#define TFMEM_CUDNN_H

#include <stdlib.h>

#include "simulator.h"

enum { MOST_AXES = 8 };

/* cuDNN's numbers: a tensor's type, the types of attributes, and a kind of descriptor. */
enum { DOUBLE_DATA = 1 };
enum { HANDLE = 0, DATA_TYPE = 1, BOOLEAN = 2, INT64 = 3, FLOAT = 4, DOUBLE = 5, POINTER = 6 };
enum { MODE = 7, DESCRIPTOR = 15, CHAR = 24 };
enum { OPERATION_GRAPH = 15 };

typedef struct {
    int type, rank, sizes[MOST_AXES], strides[MOST_AXES];
} tensor;

#define KEEPS(kind, type)                                       \
    EXPORT int cudnnCreate##kind##Descriptor(type **descriptor) \
    {                                                           \
        *descriptor = calloc(1, sizeof(type));                  \
        return *descriptor ? OK : OUT_OF_MEMORY;                \
    }                                                           \
    EXPORT int cudnnDestroy##kind##Descriptor(type *descriptor) \
    {                                                           \
        free(descriptor);                                       \
        return OK;                                              \
    }

/* cudnn_graph.c: the calls on which cudnn_legacy.c is built. */
struct descriptor;
int cudnnBackendCreateDescriptor(int type, struct descriptor **made);
int cudnnBackendDestroyDescriptor(struct descriptor *kept);
int cudnnBackendSetAttribute(struct descriptor *kept, int attribute, int kind, int64_t count,
                             const void *values);
int cudnnBackendFinalize(struct descriptor *kept);
int cudnnBackendExecute(void *handle, struct descriptor *plan);

/* cudnn_attention.c: what is kept of a tensor, of a matrix product by its result, or of a graph. */
typedef struct {
    int type;
    bool is_virtual;
    size_t elements, left_elements, workspace;
} attention_part;

const attention_part *part_of(const struct descriptor *kept);
void note_for_attention(attention_part *part, int attribute, int64_t count, const void *values);

#endif
