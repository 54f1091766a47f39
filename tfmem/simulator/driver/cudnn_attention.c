/* libcudnn: the workspace of fused attention, which reaches cuDNN as a graph of matrix products.
 *
 * The sizes are those that cuDNN 9.29 gives for the same graphs on cards of compute capability 8
 * and 12, and the largest that it gives on 9.
 */
#include "cudnn.h"

enum { GRAPH_OPERATIONS = 801, TENSOR_TYPE = 901, TENSOR_SIZES = 902, TENSOR_IS_VIRTUAL = 907 };
enum { PRODUCT_LEFT = 1520, PRODUCT_RESULT = 1522 };
enum { FLOAT_DATA = 0, PRODUCTS_GOING_FORWARD = 2, HALF_WIDTH = 2, FLOAT_WIDTH = 4, HEADER = 128 };

/* The backward pass keeps a gradient of the keys and one of the values for every head of a group.
 * Its last product is the queries' gradient: that is summed in float32, or else made from the
 * scores' gradient, which is then kept whole. */
static size_t workspace_of(struct descriptor *const *operations, int64_t count)
{
    size_t products = 0, for_groups = 0, for_queries = 0;
    for (int64_t i = 0; i < count; i++) {
        const attention_part *each = part_of(operations[i]);
        if (!each->left_elements)
            continue;
        bool is_float = each->type == FLOAT_DATA;
        products++;
        for_groups += each->is_virtual && !is_float ? each->elements * HALF_WIDTH : 0;
        for_queries = is_float ? each->elements * FLOAT_WIDTH : each->left_elements * HALF_WIDTH;
    }
    if (products <= PRODUCTS_GOING_FORWARD)
        return 0;
    return assumed(CUDNN_ATTENTION, for_groups + for_queries + HEADER);
}

void note_for_attention(attention_part *part, int attribute, int64_t count, const void *values)
{
    struct descriptor *const *parts = values;
    switch (attribute) {
    case TENSOR_TYPE:
        part->type = *(const int *)values;
        break;
    case TENSOR_IS_VIRTUAL:
        part->is_virtual = *(const bool *)values;
        break;
    case TENSOR_SIZES:
        part->elements = 1;
        for (int64_t i = 0; i < count; i++)
            part->elements *= (size_t)((const int64_t *)values)[i];
        break;
    case PRODUCT_LEFT:
        part->left_elements = part_of(parts[0])->elements;
        break;
    case PRODUCT_RESULT:
        part->type = part_of(parts[0])->type;
        part->is_virtual = part_of(parts[0])->is_virtual;
        part->elements = part_of(parts[0])->elements;
        break;
    case GRAPH_OPERATIONS:
        part->workspace = workspace_of(parts, count);
    }
}
