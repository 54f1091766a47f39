/* libnvrtc: PyTorch compiles some kernels at their first use. They would never run. */
#include <string.h>

#include "simulator.h"

static const char code[] = "no code";

WITH_ARGUMENTS(nvrtcVersion, *(int *)arg[0] = cuda_version() / 1000;
               *(int *)arg[1] = cuda_version() % 1000 / 10)
MAKES_HANDLE(nvrtcCreateProgram)
SUCCEEDS(nvrtcDestroyProgram)
SUCCEEDS(nvrtcAddNameExpression)
SUCCEEDS(nvrtcCompileProgram)
WITH_ARGUMENTS(nvrtcGetLoweredName, *(size_t *)arg[2] = arg[1])

#define GIVES(what)                                                       \
    WITH_ARGUMENTS(nvrtcGet##what##Size, *(size_t *)arg[1] = sizeof code) \
    WITH_ARGUMENTS(nvrtcGet##what, memcpy((void *)arg[1], code, sizeof code))

GIVES(CUBIN)
GIVES(PTX)
GIVES(ProgramLog)
