/* libcusolver: factorisations. Each is assumed to need one more matrix as its workspace. */
#include <limits.h>

#include "simulator.h"

MAKES_HANDLE(cusolverDnCreate)
SUCCEEDS(cusolverDnDestroy)
SUCCEEDS(cusolverDnSetStream)
MAKES_HANDLE(cusolverDnCreateGesvdjInfo)
SUCCEEDS(cusolverDnDestroyGesvdjInfo)

/* These routines count elements, whose type is a letter of their name. */
static void ask_for(const char *name, size_t result, size_t elements)
{
    char type = name[sizeof "cusolverDn" - 1];
    assumed(CUSOLVER, elements * (type == 'S' ? 4 : type == 'Z' ? 16 : 8));
    *(int *)result = elements < INT_MAX ? (int)elements : INT_MAX;
}

/* A routine with the question that comes before it. `size` and `info` are their results. */
#define ROUTINE(name, size, elements, info, count)                         \
    WITH_ARGUMENTS(name##_bufferSize, ask_for(#name, arg[size], elements)) \
    REPORTS(name, info, count)

IN_EVERY_TYPE(ROUTINE, cusolverDn, potrf, 5, INT(2) * INT(2), 7, 1)
IN_EVERY_TYPE(ROUTINE, cusolverDn, getrf, 5, INT(1) * INT(2), 7, 1)
IN_EVERY_TYPE(ROUTINE, cusolverDn, geqrf, 5, INT(1) * INT(2), 8, 1)
IN_EVERY_TYPE(ROUTINE, cusolverDn, gesvd, 3, INT(1) * INT(2), 15, 1)
IN_EVERY_TYPE(ROUTINE, cusolverDn, gesvdjBatched, 11, INT(2) * INT(3) * INT(13), 13, INT(15))
IN_EVERY_TYPE(REPORTS, cusolverDn, potrfBatched, 5, INT(6))
IN_EVERY_TYPE(REPORTS, cusolverDn, getrs, 9, 1)

/* A batched eigendecomposition asks for about so many elements more for each small matrix. The
 * first is from https://github.com/cupy/cupy/issues/7261, and the second from an H200, at 32 x 32.
 */
enum { EACH_BY_JACOBI = 1032, EACH_BY_DIVIDING = 90000 };

/* These have one name for real matrices and another for complex ones. */
#define REAL_AND_COMPLEX(real, complex, ...)   \
    ROUTINE(cusolverDnS##real, __VA_ARGS__)    \
    ROUTINE(cusolverDnD##real, __VA_ARGS__)    \
    ROUTINE(cusolverDnC##complex, __VA_ARGS__) \
    ROUTINE(cusolverDnZ##complex, __VA_ARGS__)

REAL_AND_COMPLEX(orgqr, ungqr, 7, INT(1) * INT(2), 9, 1)
REAL_AND_COMPLEX(ormqr, unmqr, 11, INT(3) * INT(4), 13, 1)
REAL_AND_COMPLEX(syevd, heevd, 7, INT(3) * INT(3), 9, 1)
REAL_AND_COMPLEX(syevj, heevj, 7, INT(3) * INT(3), 9, 1)
REAL_AND_COMPLEX(syevjBatched, heevjBatched, 7, (INT(3) * INT(3) + EACH_BY_JACOBI) * INT(9), 9,
                 INT(11))
REAL_AND_COMPLEX(sytrd, hetrd, 8, INT(2) * INT(2), 10, 1)
IN_EVERY_TYPE(ROUTINE, cusolverDn, gesvdj, 12, INT(3) * INT(4), 14, 1)

MAKES_HANDLE(cusolverDnCreateSyevjInfo)
SUCCEEDS(cusolverDnDestroySyevjInfo)
MAKES_HANDLE(cusolverDnCreateParams)
SUCCEEDS(cusolverDnDestroyParams)
WITH_ARGUMENTS(cusolverGetVersion, *(int *)arg[0] = 11705)

static size_t width(size_t type) { return type == 0 ? 4 : type == 5 ? 16 : 8; }

#define WIDE_ROUTINE(name, size, type, elements, info, count)                             \
    WITH_ARGUMENTS(name##_bufferSize,                                                     \
                   *(size_t *)arg[size] = assumed(CUSOLVER, width(INT(type)) * elements); \
                   *(size_t *)arg[size + 1] = 0)                                          \
    REPORTS(name, info, count)

WIDE_ROUTINE(cusolverDnXsyevBatched, 11, 5, (arg[4] * arg[4] + EACH_BY_DIVIDING) * arg[13], 15,
             arg[16])
WIDE_ROUTINE(cusolverDnXgesvd, 18, 6, arg[4] * arg[5], 22, 1)
WIDE_ROUTINE(cusolverDnXgesvdp, 18, 6, arg[4] * arg[5], 22, 1)
WIDE_ROUTINE(cusolverDnXgeev, 17, 5, arg[4] * arg[4], 21, 1)
WIDE_ROUTINE(cusolverDnXpotrf, 8, 4, arg[3] * arg[3], 12, 1)
WIDE_ROUTINE(cusolverDnXgetrf, 8, 4, arg[2] * arg[3], 13, 1)
WIDE_ROUTINE(cusolverDnXgeqrf, 10, 4, arg[2] * arg[3], 14, 1)
WIDE_ROUTINE(cusolverDnXsyevd, 11, 5, arg[4] * arg[4], 15, 1)
REPORTS(cusolverDnXpotrs, 11, 1)
IN_EVERY_TYPE(REPORTS, cusolverDn, potrs, 8, 1)
IN_EVERY_TYPE(REPORTS, cusolverDn, potrsBatched, 8, 1)
SUCCEEDS(cusolverDnXgesvdjSetTolerance)
SUCCEEDS(cusolverDnXgesvdjSetMaxSweeps)
SUCCEEDS(cusolverDnXgesvdjSetSortEig)
SUCCEEDS(cusolverDnXsyevjSetSortEig)
