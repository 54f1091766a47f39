/* Where the shadow is. It takes no variable, so a child needs only to preload this library. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "shield.h"

bool join(path_t result, const char *start, const char *end)
{
    size_t first = strlen(start), second = strlen(end);
    if (first + second >= PATH_MAX) {
        errno = ENAMETOOLONG;
        return false;
    }
    memmove(result + first, end, second + 1);
    memmove(result, start, first);
    return true;
}

bool link_target(const char *path, path_t target)
{
    long length = syscall(SYS_readlink, path, target, PATH_MAX - 1);
    target[length > 0 ? length : 0] = '\0';
    return length > 0;
}

static bool read_settings(settings *found)
{
    Dl_info own;
    if (!dladdr(read_settings, &own) || !strrchr(own.dli_fname, '/'))
        return false;
    path_t list;
    strcpy(found->library, own.dli_fname);
    *strrchr(strcpy(found->folder, own.dli_fname), '/') = '\0';
    join(found->root, found->folder, "/root");
    join(list, found->folder, "/open");
    join(found->looks, found->folder, "/looks");
    if (syscall(SYS_access, found->looks, F_OK))
        found->looks[0] = '\0';
    struct stat facts;
    int file = (int)syscall(SYS_open, list, O_RDONLY | O_CLOEXEC);
    bool whole = file >= 0 && syscall(SYS_fstat, file, &facts) == 0 &&
                 read(file, found->open_folders, sizeof found->open_folders - 1) == facts.st_size;
    found->device = whole ? facts.st_dev : 0;
    close(file);
    return whole;
}

/* Another library's constructor may come before this one's, so the first use reads them too. */
const settings *shield(void)
{
    static settings found;
    static enum { UNREAD, PRESENT, ABSENT } state;
    if (state == UNREAD) {
        int error = errno;
        state = read_settings(&found) ? PRESENT : ABSENT;
        errno = error;
    }
    return state == PRESENT ? &found : NULL;
}

__attribute__((constructor)) static void read_before_any_thread(void) { shield(); }

bool is_within(const char *path, const char *folder, size_t length)
{
    return length && !strncmp(path, folder, length) && (!path[length] || path[length] == '/');
}

bool is_open(const char *path)
{
    for (const char *line = shield()->open_folders; *line;) {
        size_t length = strcspn(line, "\n");
        if (is_within(path, line, length))
            return true;
        line += length + (line[length] == '\n');
    }
    return false;
}
