/* The C library's calls that take a path, each passed on with the shielded one. */
#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS
#define _GNU_SOURCE
#include <asm/stat.h>
#include <dlfcn.h>
#include <errno.h>
#include <linux/fcntl.h>
#include <string.h>
#include <sys/syscall.h>

#include "shield.h"

long syscall(long number, ...); /* its header would declare the calls below in other words */

#define HERE AT_FDCWD
#define IS_FOLDER(mode) (((mode) & 0170000) == 0040000)

/* Swaps a path for the shielded one, or has the call return `failure`. */
#define SHIELD(at, path, intent, failure)                                                   \
    path_t path##_shielded;                                                                 \
    if (path && !(path = (word)shielded((int)(at), (char *)path, intent, path##_shielded))) \
        return failure;

/* Declares a call whose argument `path` is relative to `at`. */
#define RETURNING(failure, name, at, path, intent) \
    CALL(name)                                     \
    {                                              \
        NEXT(name)                                 \
        SHIELD(at, path, intent, failure)          \
        return next(a, b, c, d, e, f);             \
    }
#define WITH_PATH(...) RETURNING(-1, __VA_ARGS__)

static int of_flags(word flags)
{
    if (flags & O_CREAT && flags & O_EXCL)
        return CREATES | NO_FOLLOW;
    return OPENS | (flags & O_CREAT ? CREATES : 0) | (flags & O_ACCMODE ? MODIFIES : 0) |
           (flags & O_TRUNC ? MODIFIES | EMPTIES : 0) | (flags & O_NOFOLLOW ? NO_FOLLOW : 0);
}

static int of_mode(word text)
{
    const char *mode = (const char *)text;
    int flags = mode[0] == 'w' ? O_CREAT | O_TRUNC : mode[0] == 'a' ? O_CREAT | O_RDWR : 0;
    return of_flags(flags | (strchr(mode, '+') ? O_RDWR : 0) | (strchr(mode, 'x') ? O_EXCL : 0));
}

static int of_lookup(word flags) { return flags & AT_SYMLINK_NOFOLLOW ? NO_FOLLOW : 0; }

/* Opening. */

WITH_PATH(open, HERE, a, of_flags(b))
WITH_PATH(open64, HERE, a, of_flags(b))
WITH_PATH(__open_2, HERE, a, of_flags(b))
WITH_PATH(__open64_2, HERE, a, of_flags(b))
WITH_PATH(openat, a, b, of_flags(c))
WITH_PATH(openat64, a, b, of_flags(c))
WITH_PATH(__openat_2, a, b, of_flags(c))
WITH_PATH(__openat64_2, a, b, of_flags(c))
WITH_PATH(creat, HERE, a, of_flags(O_CREAT | O_TRUNC))
WITH_PATH(creat64, HERE, a, of_flags(O_CREAT | O_TRUNC))
RETURNING(0, fopen, HERE, a, of_mode(b))
RETURNING(0, fopen64, HERE, a, of_mode(b))
RETURNING(0, freopen, HERE, a, of_mode(b))
RETURNING(0, freopen64, HERE, a, of_mode(b))
RETURNING(0, opendir, HERE, a, READS_NAMES)
RETURNING(errno, posix_spawn_file_actions_addopen, HERE, c, of_flags(d))
RETURNING(errno, posix_spawn_file_actions_addchdir_np, HERE, b, 0)

/* Looking. The __x forms are what a wheel built for an old C library calls. */

static word with_identity(word status, word result)
{
    struct stat *facts = (struct stat *)result;
    if (!(int)status && IS_FOLDER(facts->st_mode))
        restore_identity(&facts->st_dev, &facts->st_ino);
    return status;
}

#define STATS(name, at, path, intent, result)                 \
    CALL(name)                                                \
    {                                                         \
        NEXT(name)                                            \
        SHIELD(at, path, intent, -1)                          \
        return with_identity(next(a, b, c, d, e, f), result); \
    }
#define STATS_DESCRIPTOR(name, result)                        \
    CALL(name)                                                \
    {                                                         \
        NEXT(name)                                            \
        return with_identity(next(a, b, c, d, e, f), result); \
    }

STATS(stat, HERE, a, 0, b)
STATS(stat64, HERE, a, 0, b)
STATS(__xstat, HERE, b, 0, c)
STATS(__xstat64, HERE, b, 0, c)
STATS(lstat, HERE, a, NO_FOLLOW, b)
STATS(lstat64, HERE, a, NO_FOLLOW, b)
STATS(__lxstat, HERE, b, NO_FOLLOW, c)
STATS(__lxstat64, HERE, b, NO_FOLLOW, c)
STATS(fstatat, a, b, of_lookup(d), c)
STATS(fstatat64, a, b, of_lookup(d), c)
STATS(__fxstatat, b, c, of_lookup(e), d)
STATS(__fxstatat64, b, c, of_lookup(e), d)
STATS_DESCRIPTOR(fstat, b)
STATS_DESCRIPTOR(fstat64, b)
STATS_DESCRIPTOR(__fxstat, c)
STATS_DESCRIPTOR(__fxstat64, c)
WITH_PATH(statx, a, b, of_lookup(c))
WITH_PATH(access, HERE, a, 0)
WITH_PATH(eaccess, HERE, a, 0)
WITH_PATH(euidaccess, HERE, a, 0)
WITH_PATH(faccessat, a, b, of_lookup(d))
WITH_PATH(statfs, HERE, a, 0)
WITH_PATH(statfs64, HERE, a, 0)
WITH_PATH(statvfs, HERE, a, 0)
WITH_PATH(statvfs64, HERE, a, 0)
WITH_PATH(pathconf, HERE, a, 0)
WITH_PATH(readlink, HERE, a, NO_FOLLOW)
WITH_PATH(readlinkat, a, b, NO_FOLLOW)
WITH_PATH(__readlink_chk, HERE, a, NO_FOLLOW)
WITH_PATH(__readlinkat_chk, a, b, NO_FOLLOW)
WITH_PATH(listxattr, HERE, a, 0)
WITH_PATH(llistxattr, HERE, a, NO_FOLLOW)
WITH_PATH(getxattr, HERE, a, 0)
WITH_PATH(lgetxattr, HERE, a, NO_FOLLOW)
WITH_PATH(scandir, HERE, a, READS_NAMES)
WITH_PATH(scandir64, HERE, a, READS_NAMES)
WITH_PATH(inotify_add_watch, HERE, b, 0)
WITH_PATH(chdir, HERE, a, 0)

/* A stand-in must not be listed as a link. With no type given, the caller asks lstat. */
#define LISTS(name)                                        \
    CALL(name)                                             \
    {                                                      \
        NEXT(name)                                         \
        enum { TYPE_OFFSET = 18, UNKNOWN = 0, LINK = 10 }; \
        char *entry = (char *)next(a, b, c, d, e, f);      \
        if (entry && entry[TYPE_OFFSET] == LINK)           \
            entry[TYPE_OFFSET] = UNKNOWN;                  \
        return (word)entry;                                \
    }

LISTS(readdir)
LISTS(readdir64)

/* The folder may have been unfolded since it was opened. */
CALL(fdopendir)
{
    NEXT(fdopendir)
    path_t opened, now;
    int error = errno;
    const char *path =
        path_of_descriptor((int)a, opened) ? shielded(HERE, opened, READS_NAMES, now) : NULL;
    long current = path && strcmp(path, opened) ? syscall(SYS_open, path, O_DIRECTORY) : -1;
    if (current >= 0) {
        syscall(SYS_dup3, current, (int)a, syscall(SYS_fcntl, (int)a, F_GETFD) ? O_CLOEXEC : 0);
        syscall(SYS_close, current);
    }
    errno = error;
    return next(a, b, c, d, e, f);
}

CALL(getcwd)
{
    NEXT(getcwd)
    char *path = (char *)next(a, b, c, d, e, f);
    if (path)
        memmove(path, unshadowed(path), strlen(unshadowed(path)) + 1);
    return (word)path;
}

EXPORT char *realpath(const char *path, char *result)
{
    place found = {.mode = 0};
    errno = path ? ENOENT : EINVAL;
    if (!path || !path[0] || !shield() || !locate(HERE, path, 0, &found))
        return NULL;
    errno = ENOENT;
    if (!found.mode)
        return NULL;
    if (is_within(found.logical, "/proc", 5) && link_target(found.logical, found.physical))
        return realpath(found.physical[0] == '/' ? found.physical : "", result);
    const char *whole = found.logical[0] ? found.logical : "/";
    return result ? strcpy(result, whole) : strdup(whole);
}

EXPORT char *__realpath_chk(const char *path, char *result) { return realpath(path, result); }

EXPORT char *canonicalize_file_name(const char *path) { return realpath(path, NULL); }

CALL(connect)
{
    NEXT(connect)
    note_look('N', HERE, "/");
    return next(a, b, c, d, e, f);
}

/* Changing. */

WITH_PATH(mkdir, HERE, a, CREATES | NO_FOLLOW)
WITH_PATH(mkdirat, a, b, CREATES | NO_FOLLOW)
WITH_PATH(mkfifo, HERE, a, CREATES | NO_FOLLOW)
WITH_PATH(mkfifoat, a, b, CREATES | NO_FOLLOW)
WITH_PATH(mknod, HERE, a, CREATES | NO_FOLLOW)
WITH_PATH(mknodat, a, b, CREATES | NO_FOLLOW)
WITH_PATH(__xmknod, HERE, b, CREATES | NO_FOLLOW)
WITH_PATH(__xmknodat, b, c, CREATES | NO_FOLLOW)
WITH_PATH(symlink, HERE, b, CREATES | NO_FOLLOW)
WITH_PATH(symlinkat, b, c, CREATES | NO_FOLLOW)
WITH_PATH(truncate, HERE, a, MODIFIES)
WITH_PATH(truncate64, HERE, a, MODIFIES)
WITH_PATH(chmod, HERE, a, MODIFIES)
WITH_PATH(lchmod, HERE, a, MODIFIES | NO_FOLLOW)
WITH_PATH(fchmodat, a, b, MODIFIES | of_lookup(d))
WITH_PATH(chown, HERE, a, MODIFIES)
WITH_PATH(lchown, HERE, a, MODIFIES | NO_FOLLOW)
WITH_PATH(fchownat, a, b, MODIFIES | of_lookup(e))
WITH_PATH(utime, HERE, a, MODIFIES)
WITH_PATH(utimes, HERE, a, MODIFIES)
WITH_PATH(lutimes, HERE, a, MODIFIES | NO_FOLLOW)
WITH_PATH(futimesat, a, b, MODIFIES)
WITH_PATH(utimensat, a, b, MODIFIES | of_lookup(d))
WITH_PATH(setxattr, HERE, a, MODIFIES)
WITH_PATH(lsetxattr, HERE, a, MODIFIES | NO_FOLLOW)
WITH_PATH(removexattr, HERE, a, MODIFIES)
WITH_PATH(lremovexattr, HERE, a, MODIFIES | NO_FOLLOW)
WITH_PATH(unlink, HERE, a, UNLINKS | NO_FOLLOW)
WITH_PATH(unlinkat, a, b, UNLINKS | NO_FOLLOW)
WITH_PATH(remove, HERE, a, UNLINKS | NO_FOLLOW)
WITH_PATH(rmdir, HERE, a, UNLINKS | NO_FOLLOW)

/* A descriptor that was opened only to read can still change a real file's attributes. */
static bool is_real(int descriptor, path_t path)
{
    struct stat facts;
    int error = errno;
    bool real = shield() && path_of_descriptor(descriptor, path) && !is_open(path) &&
                !is_within(path, shield()->folder, strlen(shield()->folder)) &&
                syscall(SYS_fstat, descriptor, &facts) == 0 && facts.st_nlink;
    errno = error;
    return real;
}

#define WITH_DESCRIPTOR(name, by_path)                                   \
    CALL(name)                                                           \
    {                                                                    \
        NEXT(name)                                                       \
        path_t real;                                                     \
        word path = (word)real;                                          \
        return is_real((int)a, real) ? by_path : next(a, b, c, d, e, f); \
    }

WITH_DESCRIPTOR(fchmod, chmod(path, b, c, d, e, f))
WITH_DESCRIPTOR(fchown, chown(path, b, c, d, e, f))
WITH_DESCRIPTOR(futimes, utimes(path, b, c, d, e, f))
WITH_DESCRIPTOR(futimens, utimensat(HERE, path, b, 0, e, f))
WITH_DESCRIPTOR(fsetxattr, setxattr(path, b, c, d, e, f))
WITH_DESCRIPTOR(fremovexattr, removexattr(path, b, c, d, e, f))

/* A stand-in must not leave the shadow, so what moves to an open folder is copied first. So are two
 * names of one file, for the kernel to see that they are. */
static int moving(word at, word from, word to_at, word to)
{
    place one, other;
    bool copies = shield() && from && to && locate((int)at, (char *)from, NO_FOLLOW, &one) &&
                  locate((int)to_at, (char *)to, NO_FOLLOW, &other) &&
                  (is_open(other.logical) || (one.mode && other.mode && one.inode == other.inode));
    return UNLINKS | NO_FOLLOW | (copies ? MODIFIES : 0);
}

#define RENAMES(name, at, from, to_at, to)        \
    CALL(name)                                    \
    {                                             \
        NEXT(name)                                \
        int intent = moving(at, from, to_at, to); \
        SHIELD(at, from, intent | MOVES, -1)      \
        SHIELD(to_at, to, intent | CREATES, -1)   \
        return next(a, b, c, d, e, f);            \
    }

RENAMES(rename, HERE, a, HERE, b)
RENAMES(renameat, a, b, c, d)
RENAMES(renameat2, a, b, c, d)

/* A second name for the real file would be a way to write to it. */
CALL(linkat)
{
    NEXT(linkat)
    SHIELD(a, b, MODIFIES | (e & AT_SYMLINK_FOLLOW ? 0 : NO_FOLLOW), -1)
    SHIELD(c, d, CREATES | NO_FOLLOW, -1)
    return next(a, b, c, d, e, f);
}

EXPORT word link(word from, word to) { return linkat(HERE, from, HERE, to, 0, 0); }

/* These fill in the end of the name that they are given. */
#define WITH_TEMPLATE(name, failure)                            \
    CALL(name)                                                  \
    {                                                           \
        NEXT(name)                                              \
        char *given = (char *)a;                                \
        SHIELD(HERE, a, CREATES | NO_FOLLOW, failure)           \
        word made = next(a, b, c, d, e, f);                     \
        if (a != (word)given) {                                 \
            char *name = strrchr((char *)a, '/') + 1;           \
            strcpy(given + strlen(given) - strlen(name), name); \
        }                                                       \
        return made == a ? (word)given : made;                  \
    }

WITH_TEMPLATE(mkstemp, -1)
WITH_TEMPLATE(mkstemp64, -1)
WITH_TEMPLATE(mkstemps, -1)
WITH_TEMPLATE(mkstemps64, -1)
WITH_TEMPLATE(mkostemp, -1)
WITH_TEMPLATE(mkostemp64, -1)
WITH_TEMPLATE(mkostemps, -1)
WITH_TEMPLATE(mkostemps64, -1)
WITH_TEMPLATE(mkdtemp, 0)
