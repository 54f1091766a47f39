/* libcusparse: CSR matrices and tridiagonal systems.
 *
 * A routine's workspace is assumed to be 16 bytes for each value that it is given. The entries of a
 * sum or a product are assumed never to coincide, which is the most that an even spread can give.
 */
#include <stdlib.h>

#include "simulator.h"

typedef struct {
    int64_t rows, columns, entries;
} matrix;

MAKES_HANDLE(cusparseCreate)
MAKES_HANDLE(cusparseCreateMatDescr)
MAKES_HANDLE(cusparseCreateDnMat)
MAKES_HANDLE(cusparseCreateDnVec)
MAKES_HANDLE(cusparseCreateCsru2csrInfo)
MAKES_HANDLE(cusparseSpGEMM_createDescr)
SUCCEEDS(cusparseDestroy)
SUCCEEDS(cusparseDestroyMatDescr)
SUCCEEDS(cusparseDestroyDnMat)
SUCCEEDS(cusparseDestroyDnVec)
SUCCEEDS(cusparseDestroyCsru2csrInfo)
SUCCEEDS(cusparseSpGEMM_destroyDescr)
SUCCEEDS(cusparseSetStream)
SUCCEEDS(cusparseSetMatType)
SUCCEEDS(cusparseSetMatIndexBase)
SUCCEEDS(cusparseCsrSetPointers)

EXPORT int cusparseCreateCsr(matrix **made, int64_t rows, int64_t columns, int64_t entries)
{
    if (!(*made = malloc(sizeof **made)))
        abort();
    **made = (matrix){rows, columns, entries};
    return OK;
}

EXPORT int cusparseCreateConstCsr(matrix **made, int64_t rows, int64_t columns, int64_t entries)
{
    return cusparseCreateCsr(made, rows, columns, entries);
}

EXPORT int cusparseCreateCoo(matrix **made, int64_t rows, int64_t columns, int64_t entries)
{
    return cusparseCreateCsr(made, rows, columns, entries);
}

EXPORT int cusparseDestroySpMat(matrix *kept)
{
    free(kept);
    return OK;
}

EXPORT int cusparseSpMatGetSize(matrix *kept, int64_t *rows, int64_t *columns, int64_t *entries)
{
    *rows = kept->rows;
    *columns = kept->columns;
    *entries = kept->entries;
    return OK;
}

static size_t workspace(size_t values) { return assumed(CUSPARSE, 16 * (values + 1)); }

#define ROUTINE(name, question, size, values)                                \
    WITH_ARGUMENTS(name##question, *(size_t *)arg[size] = workspace(values)) \
    SUCCEEDS(name)
#define ENTRIES(index) ((size_t)((matrix *)arg[index])->entries)

IN_EVERY_TYPE(ROUTINE, cusparse, gtsv2, _bufferSizeExt, 8, INT(1) * INT(2))
IN_EVERY_TYPE(ROUTINE, cusparse, gtsv2_nopivot, _bufferSizeExt, 8, INT(1) * INT(2))
IN_EVERY_TYPE(ROUTINE, cusparse, gtsv2StridedBatch, _bufferSizeExt, 8, INT(1) * INT(6))
IN_EVERY_TYPE(ROUTINE, cusparse, csrgeam2, _bufferSizeExt, 19, INT(5) + INT(11))
IN_EVERY_TYPE(ROUTINE, cusparse, csru2csr, _bufferSizeExt, 8, INT(3))
ROUTINE(cusparseCsr2cscEx2, _bufferSize, 14, INT(3))
ROUTINE(cusparseSpMM, _bufferSize, 10, ENTRIES(4))
ROUTINE(cusparseSpMV, _bufferSize, 9, ENTRIES(3))
ROUTINE(cusparseSparseToDense, _bufferSize, 4, ENTRIES(1))
WITH_ARGUMENTS(cusparseDenseToSparse_bufferSize, *(size_t *)arg[4] = workspace(ENTRIES(2)))
SUCCEEDS(cusparseDenseToSparse_analysis)
SUCCEEDS(cusparseDenseToSparse_convert)
SUCCEEDS(cusparseCooSetStridedBatch)
SUCCEEDS(cusparseDnMatSetStridedBatch)
SUCCEEDS(cusparseXcoo2csr)
SUCCEEDS(cusparseXcsr2coo)
SUCCEEDS(cusparseSpGEMM_copy)

static size_t at_most(size_t entries, size_t rows, size_t columns)
{
    return assumed(CUSPARSE, entries < rows * columns ? entries : rows * columns);
}

WITH_ARGUMENTS(cusparseXcsrgeam2Nnz,
               *(int *)arg[13] = (int)at_most(INT(4) + INT(8), INT(1), INT(2)))

static size_t multiply(const matrix *left, const matrix *right, matrix *product)
{
    size_t in_a_row = right->rows ? (size_t)((right->entries + right->rows - 1) / right->rows) : 0;
    product->entries = (int64_t)at_most((size_t)left->entries * in_a_row, (size_t)product->rows,
                                        (size_t)product->columns);
    return workspace((size_t)product->entries);
}

#define MULTIPLIES(name)                      \
    WITH_ARGUMENTS(name, *(size_t *)arg[11] = \
                             multiply((matrix *)arg[4], (matrix *)arg[5], (matrix *)arg[7]))

MULTIPLIES(cusparseSpGEMM_workEstimation)
MULTIPLIES(cusparseSpGEMM_compute)
