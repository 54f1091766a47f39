/* libcudnn: recurrent layers. TensorFlow reads back what it set, and the weights' layout.
 *
 * The size of the weights is exact. The rest follows the sizes that cuDNN 9.29 works out for one
 * direction of one layer before it asks for a card, which is all that Keras gives it at once.
 */
#include <string.h>

#include "cudnn.h"

enum { LSTM = 2, GRU = 3, HALF = 2, BFLOAT16 = 9, TRAINING = 1, PADDED = 1 };
enum { STEPS_AT_ONCE = 256, FIXED_WORKSPACE = 8 * MIB };

typedef struct {
    int algorithm, cell, bias, bidirectional, input_mode, type, precision, math;
    int inputs, hidden, projected, layers;
    void *dropout;
    unsigned flags;
} network;

typedef struct {
    int steps, batch;
} sequences;

KEEPS(RNN, network)
KEEPS(RNNData, sequences)

EXPORT int cudnnGetTensorNdDescriptor(tensor *kept, int room, int *type, int *rank, int *sizes,
                                      int *strides)
{
    *type = kept->type;
    *rank = kept->rank;
    for (int axis = 0; axis < room && axis < kept->rank; axis++) {
        sizes[axis] = kept->sizes[axis];
        strides[axis] = kept->strides[axis];
    }
    return OK;
}

EXPORT int cudnnSetRNNDescriptor_v8(network *kept, int algorithm, int cell, int bias,
                                    int bidirectional, int input_mode, int type, int precision,
                                    int math, int inputs, int hidden, int projected, int layers,
                                    void *dropout, unsigned flags)
{
    *kept = (network){algorithm, cell,   bias,   bidirectional, input_mode, type,    precision,
                      math,      inputs, hidden, projected,     layers,     dropout, flags};
    return OK;
}

EXPORT int cudnnGetRNNDescriptor_v8(network *kept, int *algorithm, int *cell, int *bias,
                                    int *bidirectional, int *input_mode, int *type, int *precision,
                                    int *math, int *inputs, int *hidden, int *projected,
                                    int *layers, void **dropout, unsigned *flags)
{
#define GIVE(field) (field ? (void)(*field = kept->field) : (void)0)
    GIVE(algorithm);
    GIVE(cell);
    GIVE(bias);
    GIVE(bidirectional);
    GIVE(input_mode);
    GIVE(type);
    GIVE(precision);
    GIVE(math);
    GIVE(inputs);
    GIVE(hidden);
    GIVE(projected);
    GIVE(layers);
    GIVE(dropout);
    GIVE(flags);
#undef GIVE
    return OK;
}

EXPORT int cudnnSetRNNDataDescriptor(sequences *kept, int type UNUSED, int layout UNUSED, int steps,
                                     int batch)
{
    *kept = (sequences){steps, batch};
    return OK;
}

static size_t width(const network *rnn)
{
    return rnn->type == DOUBLE_DATA ? 8 : rnn->type == HALF || rnn->type == BFLOAT16 ? 2 : 4;
}

static int gates(const network *rnn) { return rnn->cell == LSTM ? 4 : rnn->cell == GRU ? 3 : 1; }

static int directions(const network *rnn) { return rnn->bidirectional ? 2 : 1; }

/* Each direction of each layer has a matrix for every gate's input, then one for its state. */
static int columns(const network *rnn, int layer, int matrix)
{
    if (matrix >= gates(rnn))
        return rnn->hidden;
    return layer < directions(rnn) ? rnn->inputs : rnn->hidden * directions(rnn);
}

/* The elements of the matrices before one. All the biases follow all the matrices. */
static size_t elements_before(const network *rnn, int layer, int matrix)
{
    size_t count = 0;
    for (int place = 0; place < layer * 2 * gates(rnn) + matrix; place++) {
        int wide = columns(rnn, place / (2 * gates(rnn)), place % (2 * gates(rnn)));
        count += (size_t)rnn->hidden * (size_t)wide;
    }
    return count;
}

static size_t elements_before_bias(const network *rnn, int layer, int matrix)
{
    size_t biases = (size_t)(layer * 2 * gates(rnn) + matrix) * (size_t)rnn->hidden;
    return elements_before(rnn, rnn->layers * directions(rnn), 0) + biases;
}

EXPORT int cudnnGetRNNWeightSpaceSize(void *handle UNUSED, network *rnn, size_t *bytes)
{
    *bytes = elements_before_bias(rnn, rnn->layers * directions(rnn), 0) * width(rnn);
    return OK;
}

EXPORT int cudnnGetRNNWeightParams(void *handle UNUSED, network *rnn, int layer, size_t size UNUSED,
                                   address_t space, int matrix, tensor *weights,
                                   address_t *weights_at, tensor *bias, address_t *bias_at)
{
    int hidden = rnn->hidden, wide = columns(rnn, layer, matrix);
    if (weights) { /* PyTorch asks for one of the two at a time */
        *weights = (tensor){rnn->type, 3, {1, hidden, wide}, {hidden * wide, wide, 1}};
        *weights_at = space + elements_before(rnn, layer, matrix) * width(rnn);
    }
    if (bias) {
        *bias = (tensor){rnn->type, 3, {1, hidden, 1}, {hidden, 1, 1}};
        *bias_at = space + elements_before_bias(rnn, layer, matrix) * width(rnn);
    }
    return OK;
}

static size_t larger(size_t a, size_t b) { return a > b ? a : b; }

/* Of one direction of one layer, beside its matrices. Padded data is copied, once for each pass. */
static size_t working_elements(const network *rnn, sequences data, bool trains)
{
    size_t batch = (size_t)data.batch, positions = (size_t)data.steps * batch;
    size_t hidden = (size_t)rnn->hidden, inputs = (size_t)rnn->inputs, gated = gates(rnn) * hidden;
    size_t at_once = (size_t)(data.steps < STEPS_AT_ONCE ? data.steps : STEPS_AT_ONCE);
    size_t copy = rnn->flags & PADDED ? positions * (inputs + hidden) : 0;
    size_t cells = rnn->cell == LSTM ? 2 : 0, states = copy ? 2 * cells + 2 : cells;
    size_t forward = at_once * batch * gated + batch * (gated + states * hidden) + copy;
    size_t backward = positions * (larger(inputs, hidden) + hidden) + 3 * batch * hidden + 2 * copy;
    return larger(forward, trains ? backward : 0);
}

static _Atomic size_t largest_workspace;

/* tfmem's own entry point. */
EXPORT size_t tfmemRecurrentWorkspace(void) { return largest_workspace; }

EXPORT int cudnnGetRNNTempSpaceSizes(void *handle UNUSED, network *rnn, int mode, sequences *data,
                                     size_t *workspace, size_t *reserve)
{
    size_t stacked = (size_t)(rnn->layers * directions(rnn)), units = stacked * (size_t)rnn->hidden;
    size_t matrices = elements_before(rnn, (int)stacked, 0);
    size_t working = stacked * working_elements(rnn, *data, mode == TRAINING);
    size_t kept = mode != TRAINING ? 0 : rnn->cell == LSTM ? 5 : rnn->cell == GRU ? 6 : 1;
    size_t size = assumed(CUDNN_RNN, FIXED_WORKSPACE + (matrices + working) * width(rnn));
    largest_workspace = larger(largest_workspace, size);
    if (workspace)
        *workspace = size;
    if (reserve)
        *reserve = (size_t)data->steps * (size_t)data->batch * units * kept * width(rnn);
    return OK;
}

EXPORT int cudnnDropoutGetStatesSize(void *handle UNUSED, size_t *bytes)
{
    *bytes = 256; /* the state of a generator that never runs */
    return OK;
}

MAKES_HANDLE(cudnnCreateDropoutDescriptor)
SUCCEEDS(cudnnDestroyDropoutDescriptor)
SUCCEEDS(cudnnSetDropoutDescriptor)
SUCCEEDS(cudnnRestoreDropoutDescriptor)
SUCCEEDS(cudnnBuildRNNDynamic)
SUCCEEDS(cudnnRNNForward)
SUCCEEDS(cudnnRNNBackwardData_v8)
SUCCEEDS(cudnnRNNBackwardWeights_v8)
