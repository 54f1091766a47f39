/* libcublas and libcublasLt. The framework allocates every operand and workspace itself. */
#include <string.h>

#include "simulator.h"

MAKES_HANDLE(cublasCreate_v2)
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetSmCountTarget)
SUCCEEDS(cublasSetPointerMode_v2)

/* TensorFlow saves these two modes around each call, to put them back afterwards. */
EXPORT int cublasGetMathMode(void *handle UNUSED, int *mode)
{
    *mode = 0;
    return OK;
}

EXPORT int cublasGetPointerMode_v2(void *handle, int *mode)
{
    return cublasGetMathMode(handle, mode);
}

EXPORT int cublasGetStream_v2(void *handle UNUSED, void **stream)
{
    *stream = NULL;
    return OK;
}

EXPORT int cublasGetVersion_v2(void *handle UNUSED, int *version)
{
    *version = 120901;
    return OK;
}

EXPORT const char *cublasGetStatusString(void)
{
    return "the simulated card does not model this call";
}

IN_EVERY_TYPE(SUCCEEDS, cublas, gemm_v2)
IN_EVERY_TYPE(SUCCEEDS, cublas, gemmBatched)
IN_EVERY_TYPE(SUCCEEDS, cublas, gemmStridedBatched)
IN_EVERY_TYPE(SUCCEEDS, cublas, gemv_v2)
IN_EVERY_TYPE(SUCCEEDS, cublas, scal_v2)
IN_EVERY_TYPE(SUCCEEDS, cublas, geam)
IN_EVERY_TYPE(SUCCEEDS, cublas, trsm_v2)
IN_EVERY_TYPE(SUCCEEDS, cublas, trsmBatched)
IN_EVERY_TYPE(SUCCEEDS, cublas, trsv_v2)
IN_EVERY_TYPE(REPORTS, cublas, getrfBatched, 5, INT(6))
IN_EVERY_TYPE(REPORTS, cublas, getriBatched, 7, INT(8))
IN_EVERY_TYPE(REPORTS, cublas, getrsBatched, 9, 1)
IN_EVERY_TYPE(REPORTS, cublas, matinvBatched, 6, INT(7))
IN_EVERY_TYPE(REPORTS, cublas, geqrfBatched, 6, 1)
IN_EVERY_TYPE(SUCCEEDS, cublas, syrk_v2)
SUCCEEDS(cublasCsscal_v2)
SUCCEEDS(cublasZdscal_v2)
SUCCEEDS(cublasSdot_v2)
SUCCEEDS(cublasDdot_v2)
SUCCEEDS(cublasCdotc_v2)
SUCCEEDS(cublasCdotu_v2)
SUCCEEDS(cublasZdotc_v2)
SUCCEEDS(cublasZdotu_v2)
SUCCEEDS(cublasDotEx)
SUCCEEDS(cublasSgemmEx)
SUCCEEDS(cublasGemmEx)
SUCCEEDS(cublasGemmBatchedEx)
SUCCEEDS(cublasGemmStridedBatchedEx)

/* cuBLASLt, for products fused with a bias and an activation. */

MAKES_HANDLE(cublasLtCreate)
SUCCEEDS(cublasLtDestroy)
MAKES_HANDLE(cublasLtMatmulDescCreate)
SUCCEEDS(cublasLtMatmulDescDestroy)
SUCCEEDS(cublasLtMatmulDescSetAttribute)
MAKES_HANDLE(cublasLtMatrixLayoutCreate)
SUCCEEDS(cublasLtMatrixLayoutDestroy)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)
MAKES_HANDLE(cublasLtMatmulPreferenceCreate)
SUCCEEDS(cublasLtMatmulPreferenceDestroy)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cublasLtMatmul)

EXPORT int cublasLtMatmulDescGetAttribute(void *descriptor UNUSED, int attribute UNUSED,
                                          void *value, size_t size, size_t *written)
{
    if (value)
        memset(value, 0, size);
    if (written)
        *written = size;
    return OK;
}

EXPORT int cublasLtMatrixLayoutGetAttribute(void *layout, int attribute, void *value, size_t size,
                                            size_t *written)
{
    return cublasLtMatmulDescGetAttribute(layout, attribute, value, size, written);
}

typedef struct {
    uint64_t algorithm[8];
    size_t workspace_bytes;
    int status;
    float waves;
    int reserved[4];
} heuristic_result;

/* One algorithm that needs no workspace, which leaves autotuning nothing to choose. */
EXPORT int cublasLtMatmulAlgoGetHeuristic(void *handle UNUSED, void *operation UNUSED,
                                          void *a UNUSED, void *b UNUSED, void *c UNUSED,
                                          void *d UNUSED, void *preference UNUSED, int wanted,
                                          heuristic_result *results, int *count)
{
    *count = wanted > 0;
    if (*count)
        results[0] = (heuristic_result){.waves = 1.0f};
    return OK;
}

/* NVIDIA's cuDNN offers its FFT, Winograd and GEMM engines only if it finds these too. */

EXPORT size_t cublasLtGetVersion(void) { return 120901; }

EXPORT int cublasLtGetProperty(unsigned part, int *value)
{
    *value = part == 0 ? 12 : part == 1 ? 9 : 1;
    return OK;
}

SUCCEEDS(cublasLtGroupedMatrixLayoutCreate)
SUCCEEDS(cublasLtMatmulDescInit_internal)
SUCCEEDS(cublasLtMatmulPreferenceInit_internal)
SUCCEEDS(cublasLtMatrixLayoutInit_internal)
SUCCEEDS(cublasLtMatrixTransform)
SUCCEEDS(cublasLtMatrixTransformDescCreate)
SUCCEEDS(cublasLtMatrixTransformDescDestroy)
SUCCEEDS(cublasLtMatrixTransformDescGetAttribute)
SUCCEEDS(cublasLtMatrixTransformDescInit_internal)
SUCCEEDS(cublasLtMatrixTransformDescSetAttribute)
