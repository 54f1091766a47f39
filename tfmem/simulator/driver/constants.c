/* libcuda: XLA's constants, which a real driver keeps in a program's module, outside the pool.
 *
 * No module is really compiled, so a constant's size is first seen when XLA copies it in. XLA does
 * that straight after asking for its address, on the same thread.
 */
#include <pthread.h>
#include <stdlib.h>

#include "simulator.h"

typedef struct constant {
    void *module;
    int card;
    size_t size;
    struct constant *next;
} constant;

#define LARGEST ((size_t)1 << 36)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static constant *loaded;
static size_t held[MAX_CARDS], most_wanted[MAX_CARDS];
static bool was_refused[MAX_CARDS];
static _Atomic address_t shared; /* the address of every one */
static _Thread_local void *asked_of;

/* Less than a page of them is taken to lie within the assumed context. */
static size_t in_pages(size_t size) { return size / GRANULARITY * GRANULARITY; }

EXPORT int cuModuleGetGlobal_v2(address_t *address, size_t *size, void *module)
{
    pthread_mutex_lock(&lock);
    if (!shared)
        shared = uncharged_space(LARGEST);
    pthread_mutex_unlock(&lock);
    asked_of = module;
    if (address)
        *address = shared;
    if (size)
        *size = LARGEST;
    return OK;
}

int charge_if_constant(address_t to, size_t size)
{
    int card = to == shared && asked_of ? card_of_ordinal(current_ordinal()) : -1;
    constant *made = card < 0 ? NULL : malloc(sizeof *made);
    if (!made)
        return OK;
    pthread_mutex_lock(&lock);
    size_t wanted = in_pages(held[card] + size);
    bool fits = charge(card, wanted - in_pages(held[card]));
    most_wanted[card] = wanted > most_wanted[card] ? wanted : most_wanted[card];
    was_refused[card] |= !fits;
    *made = (constant){asked_of, card, fits ? size : 0, loaded};
    loaded = made;
    held[card] += made->size;
    pthread_mutex_unlock(&lock);
    asked_of = NULL;
    return fits ? OK : OUT_OF_MEMORY;
}

EXPORT int cuModuleUnload(void *module)
{
    pthread_mutex_lock(&lock);
    for (constant **link = &loaded, *each; (each = *link);) {
        if (each->module != module) {
            link = &each->next;
            continue;
        }
        size_t before = in_pages(held[each->card]);
        held[each->card] -= each->size;
        refund(each->card, before - in_pages(held[each->card]));
        *link = each->next;
        free(each);
    }
    pthread_mutex_unlock(&lock);
    return OK;
}

/* tfmem's own entry points: the most that they came to, with any that found no room. */

EXPORT size_t tfmemConstantBytes(int ordinal) { return most_wanted[card_of_ordinal(ordinal)]; }

EXPORT int tfmemRefusedConstant(int ordinal) { return was_refused[card_of_ordinal(ordinal)]; }
