/* Preloaded into mount-s3, this answers every rename with EXDEV before mount-s3 sees it.
 *
 * mount-s3 believes any success of its rename request, and most stores take that request for an
 * empty upload. No flag turns it off. On EXDEV, `mv` and its like copy and delete instead.
 */
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE /* It would define `read` too. */

#include <errno.h>
#include <linux/fuse.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

void note_request(int fd, const char *message, size_t size); /* In unstored.c. */

static int is_fuse(int fd)
{
    struct stat file;
    return fstat(fd, &file) == 0 && S_ISCHR(file.st_mode) && file.st_rdev == makedev(10, 229);
}

/* Logs the refusal as mount-s3 would, so that the agent tells the pod. */
static void tell(const struct fuse_in_header *request, const char *message, size_t size)
{
    size_t at = sizeof *request + (request->opcode == FUSE_RENAME ? sizeof(struct fuse_rename_in)
                                                                  : sizeof(struct fuse_rename2_in));
    char name[256] = "";
    for (size_t i = 0; i < sizeof name - 1 && at + i < size && message[at + i]; i++) {
        unsigned char c = message[at + i];
        name[i] = c < ' ' || c == '"' || c == '\\' ? '?' : c;
    }
    dprintf(STDERR_FILENO,
            "- WARN rename{name=\"%s\" pid=%u}: guard: rename failed: rename is not supported\n",
            name, request->pid);
}

ssize_t read(int fd, void *buffer, size_t size)
{
    for (;;) {
        struct fuse_in_header request;
        ssize_t count = syscall(SYS_read, fd, buffer, size);
        if (count < (ssize_t)sizeof request)
            return count;
        memcpy(&request, buffer, sizeof request);
        if (request.len != count || !is_fuse(fd))
            return count;
        note_request(fd, buffer, count);
        int is_rename = request.opcode == FUSE_RENAME || request.opcode == FUSE_RENAME2;
        if (!is_rename || getenv("GUARD_ALLOWS_RENAMES"))
            return count;
        tell(&request, buffer, count);
        struct fuse_out_header reply = {sizeof reply, -EXDEV, request.unique};
        /* This fails only if nobody waits for the reply any more. */
        syscall(SYS_write, fd, &reply, sizeof reply);
    }
}
