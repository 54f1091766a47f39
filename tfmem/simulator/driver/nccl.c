/* libnccl: collectives across cards. Its own buffers lie outside the pool, and their size is
 * assumed. */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "simulator.h"

enum { ID_BYTES = 128, BUFFER_BYTES = 656 * MIB }; /* the most in public reports */

/* Once for each card, and only what there is room for, as real ones may be smaller. */
static void take_buffers(int ordinal)
{
    static _Atomic bool taken[MAX_CARDS];
    int card = card_of_ordinal(ordinal);
    if (card >= 0 && !atomic_exchange(&taken[card], true))
        charge(card, free_bytes(card) < BUFFER_BYTES ? free_bytes(card) : BUFFER_BYTES);
}

EXPORT int ncclGetVersion(int *version)
{
    *version = 23007;
    return OK;
}

EXPORT int ncclGetUniqueId(char *id)
{
    void *unique = new_handle();
    memset(id, 0, ID_BYTES);
    memcpy(id, &unique, sizeof unique);
    return OK;
}

/* A communicator is only its number of ranks. */
static int *new_communicator(int ranks, int ordinal)
{
    int *communicator = malloc(sizeof *communicator);
    if (!communicator)
        abort();
    *communicator = ranks;
    take_buffers(ordinal);
    return communicator;
}

EXPORT int ncclCommInitRank(int **communicator, int ranks)
{
    *communicator = new_communicator(ranks, current_ordinal());
    return OK;
}

EXPORT int ncclCommInitAll(int **communicators, int ranks, const int *ordinals)
{
    for (int rank = 0; rank < ranks; rank++)
        communicators[rank] = new_communicator(ranks, ordinals ? ordinals[rank] : rank);
    return OK;
}

EXPORT int ncclCommInitRankConfig(int **communicator, int ranks)
{
    return ncclCommInitRank(communicator, ranks);
}

EXPORT int ncclCommInitRankScalable(int **communicator, int ranks)
{
    return ncclCommInitRank(communicator, ranks);
}

/* XLA splits off a communicator for each axis of a mesh. Each rank calls this on its own, so the
 * size of its group is not known, and is taken for the whole's. */
EXPORT int ncclCommSplit(const int *whole, int colour, int key UNUSED, int **communicator)
{
    *communicator = colour < 0 ? NULL : new_communicator(*whole, current_ordinal());
    return OK;
}

EXPORT int ncclCommCount(const int *communicator, int *ranks)
{
    *ranks = *communicator;
    return OK;
}

EXPORT int ncclCommGetAsyncError(const int *communicator UNUSED, int *error)
{
    *error = OK;
    return OK;
}

/* Registering a buffer of the pool's takes nothing more. */
EXPORT int ncclCommRegister(void *communicator UNUSED, void *buffer, size_t size UNUSED,
                            void **handle)
{
    *handle = buffer;
    return OK;
}

EXPORT const char *ncclGetLastError(void) { return ""; }

/* Replicas gather the indices of an embedding's gradient, and count the distinct ones. Each is
 * answered as if the others held what it holds. */
EXPORT int ncclAllGather(address_t from, address_t to, size_t count, unsigned type, int *ranks)
{
    static const size_t widths[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
    if (type >= sizeof widths / sizeof *widths)
        return INVALID_VALUE;
    repeat_memory(to, from, count * widths[type], (size_t)*ranks);
    return OK;
}

EXPORT const char *ncclGetErrorString(void)
{
    return "the simulated card does not model this call";
}

SUCCEEDS(ncclCommQueryProperties) /* which leaves each feature off, as its caller has set it */
SUCCEEDS(ncclCommDeregister)
SUCCEEDS(ncclCommAbort)
SUCCEEDS(ncclCommDestroy)
SUCCEEDS(ncclGroupStart)
SUCCEEDS(ncclGroupEnd)
SUCCEEDS(ncclAllReduce)
SUCCEEDS(ncclBroadcast)
SUCCEEDS(ncclReduce)
SUCCEEDS(ncclReduceScatter)
SUCCEEDS(ncclAlltoAll)
SUCCEEDS(ncclBcast) /* by PyTorch's DataParallel */
SUCCEEDS(ncclSend)
SUCCEEDS(ncclRecv)
