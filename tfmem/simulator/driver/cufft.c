/* libcufft. A plan is assumed to need one complex copy of its signals as its work area. */
#include "simulator.h"

static size_t work_bytes(size_t points, size_t type)
{
    enum { DOUBLE_PRECISION = 0x40 };
    return assumed(CUFFT, points * (type & DOUBLE_PRECISION ? 16 : 8));
}

static size_t product(const long long *lengths, size_t rank)
{
    return rank ? (size_t)lengths[0] * product(lengths + 1, rank - 1) : 1;
}

#define PLANS(name, size, points, type) \
    WITH_ARGUMENTS(name, *(size_t *)arg[size] = work_bytes(points, INT(type)))

PLANS(cufftMakePlan1d, 4, INT(1) * INT(3), 2)
PLANS(cufftMakePlan2d, 4, INT(1) * INT(2), 3)
PLANS(cufftMakePlan3d, 5, INT(1) * INT(2) * INT(3), 4)
PLANS(cufftMakePlanMany64, 11, product((long long *)arg[2], INT(1)) * arg[10], 9)

/* PyTorch's. Its last argument is the type in which it works, of which 5 is complex128. */
WITH_ARGUMENTS(cufftXtMakePlanMany,
               *(size_t *)arg[12] = assumed(CUFFT, product((long long *)arg[2], INT(1)) * arg[11] *
                                                       (INT(13) == 5 ? 16 : 8)))
SUCCEEDS(cufftXtExec)

/* A plan's handle is an int. Without a call above, cuFFT keeps the work area outside the pool. */
#define MAKES_PLAN(name) WITH_ARGUMENTS(name, *(int *)arg[0] = 1)

MAKES_PLAN(cufftCreate)
MAKES_PLAN(cufftPlan1d)
MAKES_PLAN(cufftPlan2d)
MAKES_PLAN(cufftPlan3d)
MAKES_PLAN(cufftPlanMany)
SUCCEEDS(cufftDestroy)
SUCCEEDS(cufftSetAutoAllocation)
SUCCEEDS(cufftSetStream)
SUCCEEDS(cufftSetWorkArea)
SUCCEEDS(cufftExecC2C)
SUCCEEDS(cufftExecC2R)
SUCCEEDS(cufftExecR2C)
SUCCEEDS(cufftExecZ2Z)
SUCCEEDS(cufftExecZ2D)
SUCCEEDS(cufftExecD2Z)
