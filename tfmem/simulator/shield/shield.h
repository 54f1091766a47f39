/* Keeps a simulated run from changing any file, while letting it believe that it has.
 *
 * Preloaded into the worker, this library sends every change to a shadow of the file system. The
 * shadow starts as a stand-in for "/": a marked link to the real thing. To change something, each
 * folder on the way to it is unfolded, from a stand-in into a folder of stand-ins, and a file is
 * copied. So the rest of the tree shows through, and removing or renaming touches only a link.
 *
 * The kernel is never left to follow a user's link, which could lead out of the shadow: paths.c
 * follows each one itself. A stand-in for a folder is never moved, so all that lies below one is
 * real, unchanged, and where it seems to be.
 */
#ifndef TFMEM_SHIELD_H
#define TFMEM_SHIELD_H

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef char path_t[PATH_MAX];

/* What is about to be done to a path: any of these together, or 0 to read it. */
enum {
    NO_FOLLOW = 1,     /* a link in the last place is itself what is meant */
    CREATES = 2,       /* it is made, if it is not there */
    MODIFIES = 4,      /* its content or its attributes change */
    EMPTIES = 8,       /* and its content is thrown away */
    UNLINKS = 16,      /* its name is removed, or given to another */
    MOVES = 32,        /* it gets another name */
    OPENS = 64,        /* it is only opened, which is safe for a pipe or a device */
    READS_NAMES = 128, /* it is a folder, and is listed */
};

/* settings.c: read from the folder that this library was loaded from. */
typedef struct {
    path_t library, folder, root;
    path_t looks;                    /* the record of what is looked at, or empty if none is kept */
    char open_folders[4 * PATH_MAX]; /* where changes are real, one on each line */
    uint64_t device;                 /* that the shadow is on */
} settings;

const settings *shield(void); /* NULL if there is no shadow to use */
bool is_within(const char *path, const char *folder, size_t length);
bool is_open(const char *path);
bool join(path_t result, const char *start, const char *end);
bool link_target(const char *path, path_t target);

/* looks.c */
void note_look(char kind, int at, const char *path);

/* paths.c */
typedef struct {
    path_t logical;  /* from "/", with no link, "." or ".." on the way */
    path_t physical; /* where that is: in the shadow, or real */
    unsigned mode;   /* 0 if there is nothing there */
    uint64_t device, inode, names;
    const char *ending; /* "/" or "/." if the path had it, for the kernel to judge */
} place;

bool locate(int at, const char *path, int intent, place *found);
const char *unshadowed(const char *path);
bool path_of_descriptor(int descriptor, path_t result);

/* shadow.c */
#define STAND_IN "/./." /* opens a stand-in's target, to tell it from a user's link */

/* The path to use in place of `path`, which is relative to the open folder `at`. If the call must
 * fail, this is NULL and errno says why. */
const char *shielded(int at, const char *path, int intent, path_t result);
bool record_of(const char *kind, uint64_t device, uint64_t inode, path_t result);
void restore_identity(uint64_t *device, uint64_t *inode);

/* On x86-64 every argument of the C library's calls here travels in a register, so one signature
 * serves them all. */
typedef intptr_t word;
typedef word (*function)(word, word, word, word, word, word);

#define EXPORT __attribute__((visibility("default")))
#define CALL(name) EXPORT word name(word a, word b, word c, word d, word e, word f)
#define NEXT(name)        \
    static function next; \
    if (!next)            \
        next = (function)(word)dlsym(RTLD_NEXT, #name);

#endif
