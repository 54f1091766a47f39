/* Changing the shadow tree. It makes its own system calls, which do not come back through calls.c.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "shield.h"

static int open_raw(const char *path, int flags)
{
    return (int)syscall(SYS_open, path, flags | O_CLOEXEC, 0600);
}

static bool look_at(const char *path, struct stat *facts)
{
    return syscall(SYS_lstat, path, facts) == 0;
}

/* Calls `visit` with each name in a folder, until it returns false. */
static bool each_entry(const char *folder, bool (*visit)(const char *, const char *, const void *),
                       const void *data)
{
    _Alignas(struct dirent64) char entries[2048];
    int source = open_raw(folder, O_RDONLY | O_DIRECTORY);
    bool going = source >= 0;
    for (long size; going && (size = syscall(SYS_getdents64, source, entries, sizeof entries)) > 0;)
        for (long at = 0; going && at < size; at += ((struct dirent64 *)(entries + at))->d_reclen) {
            const char *name = ((struct dirent64 *)(entries + at))->d_name;
            going = !strcmp(name, ".") || !strcmp(name, "..") || visit(folder, name, data);
        }
    close(source);
    return going;
}

static bool path_in(path_t result, const char *folder, const char *name)
{
    return join(result, strcmp(folder, "/") ? folder : "", "/") && join(result, result, name);
}

bool record_of(const char *kind, uint64_t device, uint64_t inode, path_t result)
{
    char name[64];
    snprintf(name, sizeof name, "/%s/%lu-%lu", kind, device, inode);
    return join(result, shield()->folder, name);
}

/* `rm -r` and `find` check that a folder is the one that they entered, so an unfolded one keeps
 * the numbers of the real one. */
void restore_identity(uint64_t *device, uint64_t *inode)
{
    path_t record, numbers;
    int error = errno;
    if (shield() && *device == shield()->device && record_of("folders", *device, *inode, record) &&
        link_target(record, numbers))
        sscanf(numbers, "%lu-%lu", device, inode);
    errno = error;
}

static void copy_attributes(const char *path, const struct stat *from, mode_t more)
{
    if (!S_ISLNK(from->st_mode))
        syscall(SYS_chmod, path, (from->st_mode | more) & 07777);
    if (geteuid() == 0)
        syscall(SYS_lchown, path, from->st_uid, from->st_gid);
    struct timespec times[] = {from->st_atim, from->st_mtim};
    syscall(SYS_utimensat, AT_FDCWD, path, times, AT_SYMLINK_NOFOLLOW);
}

/* Puts `fresh` in the place of a stand-in, so that other threads see one or the other. */
static bool put_in_place(const char *fresh, const char *path)
{
    path_t parent;
    struct stat before;
    *strrchr(strcpy(parent, path), '/') = '\0';
    look_at(parent, &before);
    bool done = syscall(SYS_renameat2, AT_FDCWD, fresh, AT_FDCWD, path, RENAME_EXCHANGE) == 0
                    ? syscall(SYS_unlink, fresh) == 0
                    : syscall(SYS_unlink, path) == 0 && syscall(SYS_rename, fresh, path) == 0;
    copy_attributes(parent, &before, 0);
    return done;
}

static bool add_stand_in(const char *folder, const char *name, const void *fresh)
{
    path_t real, target, link;
    struct stat facts;
    if (!path_in(real, folder, name) || !path_in(link, fresh, name))
        return false;
    if (!link_target(real, target))
        return join(target, STAND_IN, real) && syscall(SYS_symlink, target, link) == 0;
    if (syscall(SYS_symlink, target, link))
        return false;
    if (look_at(real, &facts))
        copy_attributes(link, &facts, 0);
    return true;
}

static bool unfold(const char *path, const char *real, const struct stat *facts)
{
    path_t fresh, record;
    char numbers[48];
    struct stat made;
    if (!record_of("unfolding", facts->st_dev, facts->st_ino, fresh) ||
        syscall(SYS_mkdir, fresh, 0700) || !each_entry(real, add_stand_in, fresh))
        return false;
    snprintf(numbers, sizeof numbers, "%lu-%lu", facts->st_dev, facts->st_ino);
    if (look_at(fresh, &made) && record_of("folders", made.st_dev, made.st_ino, record)) {
        syscall(SYS_unlink, record);
        syscall(SYS_symlink, numbers, record);
    }
    bool done = put_in_place(fresh, path);
    copy_attributes(path, facts, S_IRWXU);
    return done;
}

typedef struct {
    const char *copy;
    const struct stat *real;
} redirection;

/* Moves a descriptor that is reading the real file on to its copy, so that it sees what follows. */
static bool redirect_reader(const char *folder, const char *name, const void *data)
{
    (void)folder;
    const redirection *change = data;
    struct stat facts;
    int reader = atoi(name), flags = fcntl(reader, F_GETFL), copy;
    if (syscall(SYS_fstat, reader, &facts) || facts.st_ino != change->real->st_ino ||
        facts.st_dev != change->real->st_dev || flags & (O_ACCMODE | O_PATH) ||
        (copy = open_raw(change->copy, flags)) < 0)
        return true;
    lseek(copy, lseek(reader, 0, SEEK_CUR), SEEK_SET);
    dup3(copy, reader, fcntl(reader, F_GETFD) & FD_CLOEXEC ? O_CLOEXEC : 0);
    close(copy);
    return true;
}

static bool copy_content(const char *real, const char *fresh, bool keep_content)
{
    int source = keep_content ? open_raw(real, O_RDONLY) : -1;
    int copy = open_raw(fresh, O_WRONLY | O_CREAT | O_EXCL);
    ssize_t sent = copy < 0 || (keep_content && source < 0) ? -1 : keep_content;
    while (sent > 0)
        sent = sendfile(copy, source, NULL, 1 << 30);
    int error = errno;
    if (source >= 0)
        close(source);
    close(copy);
    errno = error;
    return sent == 0;
}

static bool copy_file(const char *path, const char *real, const struct stat *facts, int intent)
{
    path_t fresh, shared;
    if (!join(fresh, shield()->folder, "/copying") ||
        !record_of("copies", facts->st_dev, facts->st_ino, shared))
        return false;
    syscall(SYS_unlink, fresh);
    if (syscall(SYS_link, shared, fresh)) {
        if (!copy_content(real, fresh, !(intent & EMPTIES)))
            return false;
        if (facts->st_nlink > 1)
            syscall(SYS_link, fresh, shared);
        each_entry("/proc/self/fd", redirect_reader, &(redirection){fresh, facts});
        copy_attributes(fresh, facts, 0);
    }
    return put_in_place(fresh, path);
}

static bool take_over(const char *path, int intent);

static bool take_over_entry(const char *folder, const char *name, const void *intent)
{
    path_t path;
    return path_in(path, folder, name) && take_over(path, *(const int *)intent);
}

/* Makes what a stand-in stands for the shadow's own, as far as the intent needs. */
static bool take_over(const char *path, int intent)
{
    path_t target;
    struct stat facts;
    bool stands_in = link_target(path, target) && !strncmp(target, STAND_IN "/", sizeof STAND_IN);
    const char *real = stands_in ? target + strlen(STAND_IN) : path;
    if (!look_at(real, &facts))
        return true; /* the call itself will fail, or make it */
    if (S_ISDIR(facts.st_mode))
        return (!stands_in || unfold(path, real, &facts)) &&
               (!(intent & MOVES) || each_entry(path, take_over_entry, &intent));
    if (!stands_in || !(intent & MODIFIES))
        return true;
    errno = EPERM; /* a device or a socket cannot be copied */
    return S_ISREG(facts.st_mode) && copy_file(path, real, &facts, intent);
}

/* The journal is the record of what was held back, and its lock keeps processes in order. */
static bool prepare(const char *logical, char *shadow, int intent)
{
    path_t journal;
    join(journal, shield()->folder, "/journal");
    int book = open_raw(journal, O_WRONLY | O_APPEND);
    bool ready = book >= 0 && flock(book, LOCK_EX) == 0;
    char *slash = strchr(shadow + strlen(shield()->root), '/');
    for (; ready && slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        ready = take_over(shadow, 0);
        *slash = '/';
    }
    ready = ready && take_over(shadow, intent) && write(book, logical, strlen(logical) + 1) > 0;
    int error = errno;
    flock(book, LOCK_UN);
    close(book);
    errno = error;
    return ready;
}

/* A folder that is about to move takes this process's working folder with it. */
static void enter_the_shadow(const char *moving)
{
    path_t here;
    if (path_of_descriptor(AT_FDCWD, here) && is_within(here, moving, strlen(moving)) &&
        join(here, shield()->root, here))
        syscall(SYS_chdir, here);
}

const char *shielded(int at, const char *path, int intent, path_t result)
{
    if (!path || !path[0])
        return path;
    int changes = intent & ~(NO_FOLLOW | OPENS | READS_NAMES), error = errno;
    if (!shield()) { /* the run is over, and this process has outlived its shadow */
        errno = changes ? EROFS : error;
        return changes ? NULL : path;
    }
    note_look(intent & READS_NAMES ? 'D' : 'F', at, path);
    if (!changes && link_target(shield()->root, result))
        return path; /* nothing has been changed yet */
    place found;
    if (!locate(at, path, intent, &found))
        return NULL;
    bool is_stream = found.mode && !S_ISREG(found.mode) && !S_ISDIR(found.mode) && intent & OPENS;
    bool acts = found.mode ? changes & (MODIFIES | UNLINKS) && !is_stream : changes & CREATES;
    if (changes && !found.mode && !acts) {
        errno = ENOENT;
        return NULL;
    }
    if (acts && !is_open(found.logical)) {
        if (!join(found.physical, shield()->root, found.logical) ||
            !prepare(found.logical, found.physical, intent))
            return NULL;
        if (intent & MOVES)
            enter_the_shadow(found.logical);
    }
    errno = error;
    return join(result, found.physical, found.ending) ? result : NULL;
}
