/* A FUSE daemon with mount-s3's command line, for testing the rename guard where mount-s3 is absent.
 * It has at most one folder, and reports success for any rename. With -DRAW it reads its requests
 * without the C library, as a later mount-s3 might.
 */
#include <errno.h>
#include <linux/fuse.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#ifdef RAW
#define read(...) syscall(SYS_read, __VA_ARGS__)
#endif

static struct {
    struct fuse_in_header header;
    char body[1 << 16];
} request;

static void reply(int error, void *body, size_t size)
{
    struct fuse_out_header header = {sizeof header + size, -error, request.header.unique};
    writev(3, (struct iovec[]){{&header, sizeof header}, {body, size}}, 2);
}

int main(int count, char **arguments)
{
    if (count == 2)
        return puts("mount-s3 1.24.0") < 0;
    struct fuse_init_out init = {.major = 7, .minor = 28, .max_write = 4096};
    struct fuse_attr_out attributes = {.attr = {.mode = S_IFDIR | 0777, .nlink = 2}};
    struct fuse_entry_out folder = {.nodeid = 2, .attr = attributes.attr};
    int exists = 0;
    while (read(3, &request, sizeof request) > 0) {
        int opcode = request.header.opcode;
        exists |= opcode == FUSE_MKDIR;
        if (opcode == FUSE_INIT)
            reply(0, &init, sizeof init);
        else if (opcode == FUSE_GETATTR)
            reply(0, &attributes, sizeof attributes);
        else if (opcode == FUSE_LOOKUP && !(exists && !strcmp(request.body, "old")))
            reply(ENOENT, NULL, 0);
        else if (opcode == FUSE_LOOKUP || opcode == FUSE_MKDIR)
            reply(0, &folder, sizeof folder);
        else if (opcode == FUSE_RENAME || opcode == FUSE_RENAME2)
            reply(0, NULL, 0);
        else if (opcode != FUSE_FORGET && opcode != FUSE_BATCH_FORGET)
            reply(ENOSYS, NULL, 0);
    }
}
