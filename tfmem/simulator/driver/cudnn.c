/* libcudnn: all but recurrent layers (cudnn_rnn.c) and convolutions (cudnn_graph.c,
 * cudnn_legacy.c). */
#include <string.h>

#include "simulator.h"

/* XLA refuses a library older than the one it was built against, which for CUDA 13 is 9.12. */
EXPORT size_t cudnnGetVersion(void) { return (size_t)pytorch.cudnn_version ?: 91200; }

EXPORT size_t cudnnGetCudartVersion(void) { return (size_t)cuda_version(); }

EXPORT int cudnnGetProperty(unsigned part, int *value)
{
    int whole = (int)cudnnGetVersion(), parts[] = {whole / 10000, whole / 100 % 100, whole % 100};
    if (part > 2)
        return INVALID_VALUE;
    *value = parts[part];
    return OK;
}

EXPORT const char *cudnnGetErrorString(void)
{
    return "the simulated card does not model this call";
}

EXPORT void cudnnGetLastErrorString(char *text, size_t size)
{
    if (size)
        text[0] = '\0';
}

EXPORT int cudnnGetStream(void *handle UNUSED, void **stream)
{
    *stream = NULL;
    return OK;
}

MAKES_HANDLE(cudnnCreate)
SUCCEEDS(cudnnDestroy)
SUCCEEDS(cudnnSetStream)
SUCCEEDS(cudnnGraphVersionCheck)
SUCCEEDS(cudnnOpsVersionCheck)
SUCCEEDS(cudnnAdvVersionCheck)

#define DESCRIPTOR(kind)                        \
    MAKES_HANDLE(cudnnCreate##kind##Descriptor) \
    SUCCEEDS(cudnnDestroy##kind##Descriptor)

DESCRIPTOR(Pooling)
DESCRIPTOR(Activation)
SUCCEEDS(cudnnSetTensor4dDescriptor)
SUCCEEDS(cudnnSetConvolutionGroupCount)
SUCCEEDS(cudnnSetPoolingNdDescriptor)
SUCCEEDS(cudnnSetActivationDescriptor)
SUCCEEDS(cudnnTransformTensor)
SUCCEEDS(cudnnPoolingForward)
SUCCEEDS(cudnnPoolingBackward)
SUCCEEDS(cudnnReorderFilterAndBias)

/* Local response normalisation, and the CTC loss. */

DESCRIPTOR(LRN)
SUCCEEDS(cudnnSetLRNDescriptor)
SUCCEEDS(cudnnLRNCrossChannelForward)
SUCCEEDS(cudnnLRNCrossChannelBackward)
DESCRIPTOR(CTCLoss)
SUCCEEDS(cudnnSetCTCLossDescriptorEx)
SUCCEEDS(cudnnCTCLoss)
WITH_ARGUMENTS(cudnnGetCTCLossWorkspaceSize,
               *(size_t *)arg[8] = assumed(CUDNN, model()->workspace_bytes))

SUCCEEDS(cudnnSetCTCLossDescriptor_v9)
SUCCEEDS(cudnnCTCLoss_v8)
WITH_ARGUMENTS(cudnnGetCTCLossWorkspaceSize_v8,
               *(size_t *)arg[5] = assumed(CUDNN, model()->workspace_bytes))

/* PyTorch's `affine_grid` and `grid_sample`. */

DESCRIPTOR(SpatialTransformer)
SUCCEEDS(cudnnSetSpatialTransformerNdDescriptor)
SUCCEEDS(cudnnSpatialTfGridGeneratorForward)
SUCCEEDS(cudnnSpatialTfGridGeneratorBackward)
SUCCEEDS(cudnnSpatialTfSamplerForward)
SUCCEEDS(cudnnSpatialTfSamplerBackward)

/* Batch normalisation, taken to need no space beyond its outputs. */

SUCCEEDS(cudnnBatchNormalizationForwardInference)
SUCCEEDS(cudnnBatchNormalizationForwardTraining)
SUCCEEDS(cudnnBatchNormalizationForwardTrainingEx)
SUCCEEDS(cudnnBatchNormalizationBackward)
SUCCEEDS(cudnnBatchNormalizationBackwardEx)

static int needs_nothing(size_t *bytes)
{
    *bytes = 0;
    return OK;
}

#define HANDLE_AND_MODES void *handle UNUSED, int mode UNUSED, int operations UNUSED

EXPORT int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(HANDLE_AND_MODES,
                                                                void *activation UNUSED,
                                                                void *x UNUSED, size_t *bytes)
{
    return needs_nothing(bytes);
}

EXPORT int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(
    HANDLE_AND_MODES, void *x UNUSED, void *z UNUSED, void *y UNUSED, void *scale UNUSED,
    void *activation UNUSED, size_t *bytes)
{
    return needs_nothing(bytes);
}

EXPORT int cudnnGetBatchNormalizationBackwardExWorkspaceSize(HANDLE_AND_MODES, void *x UNUSED,
                                                             void *y UNUSED, void *dy UNUSED,
                                                             void *dz UNUSED, void *dx UNUSED,
                                                             void *scale UNUSED,
                                                             void *activation UNUSED, size_t *bytes)
{
    return needs_nothing(bytes);
}
