/* The cards, as described by TFMEM_SIM_* variables, and the ledger of each. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "simulator.h"

static card_model the_model;
static int visible[MAX_CARDS];
static int visible_cards;
static pthread_once_t configured = PTHREAD_ONCE_INIT;
static pthread_once_t enumerated = PTHREAD_ONCE_INIT;

static pthread_mutex_t ledger_lock = PTHREAD_MUTEX_INITIALIZER;
static size_t held[MAX_CARDS];
static bool context_open[MAX_CARDS];

static size_t setting(const char *name)
{
    const char *text = getenv(name);
    return text ? strtoull(text, NULL, 10) : 0;
}

static void configure(void)
{
    const char *name = getenv("TFMEM_SIM_NAME");
    size_t count = setting("TFMEM_SIM_COUNT");
    snprintf(the_model.name, sizeof the_model.name, "%s", name ? name : "Simulated card");
    the_model.count = count < MAX_CARDS ? (int)count : MAX_CARDS;
    the_model.major = (int)setting("TFMEM_SIM_MAJOR");
    the_model.minor = (int)setting("TFMEM_SIM_MINOR");
    the_model.total_bytes = setting("TFMEM_SIM_TOTAL_BYTES");
    the_model.context_bytes = setting("TFMEM_SIM_CONTEXT_BYTES");
    the_model.others_bytes = setting("TFMEM_SIM_OTHERS_BYTES");
    the_model.workspace_bytes = setting("TFMEM_SIM_WORKSPACE_BYTES");
    the_model.reserved_bytes = setting("TFMEM_SIM_RESERVED_BYTES");
    const char *state = getenv("TFMEM_SIM_NVML");
    snprintf(the_model.nvml_state, sizeof the_model.nvml_state, "%s", state ? state : "");
    the_model.hide_processes = setting("TFMEM_SIM_HIDE_PROCESSES") != 0;
}

const card_model *model(void)
{
    pthread_once(&configured, configure);
    return &the_model;
}

/* CUDA reads CUDA_VISIBLE_DEVICES once and stops at the first bad entry. NVML ignores it. */
static void enumerate(void)
{
    int count = model()->count;
    const char *text = getenv("CUDA_VISIBLE_DEVICES");
    if (!text) {
        for (; visible_cards < count; visible_cards++)
            visible[visible_cards] = visible_cards;
        return;
    }
    while (visible_cards < count) {
        char *end;
        long card = strtol(text, &end, 10);
        if (end == text || card < 0 || card >= count)
            return;
        visible[visible_cards++] = (int)card;
        if (*end != ',')
            return;
        text = end + 1;
    }
}

int visible_count(void)
{
    pthread_once(&enumerated, enumerate);
    return visible_cards;
}

int card_of_ordinal(int ordinal)
{
    return ordinal >= 0 && ordinal < visible_count() ? visible[ordinal] : -1;
}

void pci_address(int card, char *text, size_t size)
{
    snprintf(text, size, "0000:%02X:00.0", (unsigned)card + 1);
}

static size_t unused_bytes(int card)
{
    size_t used = model()->others_bytes + held[card];
    return used < model()->total_bytes ? model()->total_bytes - used : 0;
}

static bool take(int card, size_t bytes)
{
    /* To find what a run needs, the card keeps its size, which XLA plans by, and refuses nothing.
     */
    if (bytes > unused_bytes(card) && !getenv("TFMEM_SIM_UNBOUNDED"))
        return false;
    held[card] += bytes;
    return true;
}

/* The context is paid for once, on first use of a card, and only exit returns it. */
int open_context(int card)
{
    pthread_mutex_lock(&ledger_lock);
    if (!context_open[card])
        context_open[card] = take(card, model()->context_bytes);
    bool opened = context_open[card];
    pthread_mutex_unlock(&ledger_lock);
    return opened ? OK : OUT_OF_MEMORY;
}

bool has_context(int card)
{
    pthread_mutex_lock(&ledger_lock);
    bool opened = context_open[card];
    pthread_mutex_unlock(&ledger_lock);
    return opened;
}

/* Each process has a ledger of its own, so tfmem is told of every one that takes card memory. */
static void sign_in(void)
{
    static _Atomic pid_t signed_in;
    const char *path = getenv("TFMEM_CARD_USERS");
    FILE *list = path && signed_in != getpid() ? fopen(path, "ae") : NULL;
    if (list) {
        fprintf(list, "%d\n", signed_in = getpid());
        fclose(list);
    }
}

bool charge(int card, size_t bytes)
{
    pthread_mutex_lock(&ledger_lock);
    bool taken = take(card, bytes);
    pthread_mutex_unlock(&ledger_lock);
    sign_in();
    return taken;
}

void refund(int card, size_t bytes)
{
    pthread_mutex_lock(&ledger_lock);
    held[card] -= bytes;
    pthread_mutex_unlock(&ledger_lock);
}

size_t process_bytes(int card)
{
    pthread_mutex_lock(&ledger_lock);
    size_t bytes = held[card];
    pthread_mutex_unlock(&ledger_lock);
    return bytes;
}

size_t free_bytes(int card)
{
    pthread_mutex_lock(&ledger_lock);
    size_t bytes = unused_bytes(card);
    pthread_mutex_unlock(&ledger_lock);
    return bytes;
}

/* TensorFlow keys maps on handles, so each must differ from every other. */
void *new_handle(void)
{
    static atomic_uintptr_t next = 0x10000;
    return (void *)atomic_fetch_add(&next, 16);
}

static atomic_int assumptions;
static _Atomic size_t largest_guess;

size_t assumed(int library, size_t size)
{
    if (library & (CUFFT | CUSOLVER | CUSPARSE) && size > largest_guess)
        largest_guess = size;
    assumptions |= library;
    return size;
}

/* tfmem's own entry point: the libraries on whose assumed workspace a figure rests. */
EXPORT int tfmemAssumedWorkspaces(void) { return assumptions; }

/* And the largest workspace since it was last asked, of those that no real library has checked. */
EXPORT size_t tfmemTakeLargestGuess(void) { return atomic_exchange(&largest_guess, 0); }
