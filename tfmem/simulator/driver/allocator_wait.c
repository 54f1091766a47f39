/* Shortens the 10 s that the BFC allocator waits for memory before it gives up.
 *
 * It has to wait a little: a tensor that is being swapped to the host is freed by another thread.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "simulator.h"

/* tsl::AllocatorRetry::AllocateRaw(std::function<...>, int max_millis_to_wait, size_t, size_t) */
#define ALLOCATE "_ZN3tsl14AllocatorRetry11AllocateRawESt8functionIFPvmmbEEimm"

enum { MILLISECONDS = 200, USUAL_SECONDS = 10 };

static void *(*usual_allocate)(void *, void *, int, size_t, size_t);

static void *allocate(void *retry, void *attempt, int wait UNUSED, size_t alignment, size_t size)
{
    return usual_allocate(retry, attempt, MILLISECONDS, alignment, size);
}

/* tfmem's own entry point. Returns whether it could. */
EXPORT int tfmemShortenWait(void)
{
    usual_allocate = replace_call(FRAMEWORK, ALLOCATE, allocate);
    return usual_allocate != NULL;
}

/* JAX's plugin hides that function. There the wait is known by its deadline, which is a time of day
 * where other waits have a duration, and the thread that waited next reads a clock that is past it.
 */
static _Thread_local bool has_waited;

static long brief_syscall(long number, long a, long operation, long c, long d, long e, long f)
{
    const struct timespec *deadline = (void *)d;
    struct timespec soon;
    if (number != SYS_futex || !(operation & FUTEX_CLOCK_REALTIME) || !deadline)
        return syscall(number, a, operation, c, d, e, f);
    clock_gettime(CLOCK_REALTIME, &soon);
    time_t left = deadline->tv_sec - soon.tv_sec;
    if (left < USUAL_SECONDS - 2 || left > USUAL_SECONDS)
        return syscall(number, a, operation, c, d, e, f);
    soon.tv_nsec += MILLISECONDS * 1000000L;
    soon.tv_sec += soon.tv_nsec / 1000000000L;
    soon.tv_nsec %= 1000000000L;
    long result = syscall(number, a, operation, c, &soon, e, f);
    has_waited = result < 0 && errno == ETIMEDOUT;
    return result;
}

static int clock_after_waiting(clockid_t clock, struct timespec *now)
{
    int result = clock_gettime(clock, now);
    if (has_waited && clock == CLOCK_REALTIME) {
        now->tv_sec += USUAL_SECONDS;
        has_waited = false;
    }
    return result;
}

/* tfmem's own entry point. */
EXPORT void tfmemShortenWaitInJax(void)
{
    replace_call_in_jax("syscall", brief_syscall);
    replace_call_in_jax("clock_gettime", clock_after_waiting);
}
