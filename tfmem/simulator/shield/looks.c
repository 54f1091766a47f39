/* The record of what a run has looked at, by which a plan tells that its trials still stand.
 *
 * Each entry is a letter, a path and a zero: F for a file, D for a folder that was listed, and N
 * for a connection, over which anything may have come.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "shield.h"

void note_look(char kind, int at, const char *path)
{
    if (!shield() || !shield()->looks[0])
        return;
    int error = errno;
    path_t folder = "", entry = {kind};
    bool is_whole = path[0] == '/' || (path_of_descriptor(at, folder) && join(folder, folder, "/"));
    is_whole =
        is_whole && join(entry, entry, unshadowed(folder)) && join(entry, entry, unshadowed(path));
    int book = (int)syscall(SYS_open, shield()->looks, O_WRONLY | O_APPEND | O_CLOEXEC);
    const char *text = is_whole ? entry : "N";
    /* A record with a gap would pass for a whole one, so it is removed. */
    if (write(book, text, strlen(text) + 1) != (ssize_t)strlen(text) + 1)
        syscall(SYS_unlink, shield()->looks);
    close(book);
    errno = error;
}
