/* Part of the library that is preloaded into mount-s3. It notes which pod has a file that the
 * bucket does not have yet. agent/s3/recovery/unstored.py reads the notes, and gives their format.
 *
 * Only a witness inside the daemon can know this. mount-s3 may upload a file after its last
 * `close` has returned, and by the time that it logs a failure, the writer has gone.
 */
#define _GNU_SOURCE

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/fuse.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#define NOTES "/unstored"
#define NODES 65536
#define UID_LENGTH 36
#define PATH_LENGTH 128

/* The digests of recent paths, by node. Files have their own table, so they push out no folder. */
static struct node {
    uint64_t id, path;
    int is_new;
} files[NODES], folders[NODES];

static struct writer {
    struct writer *next;
    uint64_t handle, path;
    int has_failed;
    char pod[UID_LENGTH + 1];
} *writers;

/* It guards the nodes, the writers and the notes. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* mount-s3 answers a request in the thread that has read it. */
static __thread struct {
    int fd;
    struct fuse_in_header header;
    uint64_t argument; /* The handle, or the flags of an open. */
    char name[256];
} request;

static uint64_t digest(uint64_t sum, const char *text)
{
    while (*text)
        sum = (sum ^ (unsigned char)*text++) * 0x100000001b3;
    return sum;
}

/* A node that only a listing has named gets a digest that no other path has. */
static struct node node_of(const struct node *table, uint64_t id)
{
    if (id == FUSE_ROOT_ID)
        return (struct node){id, 0xcbf29ce484222325};
    if (table[id % NODES].id == id)
        return table[id % NODES];
    return (struct node){id, id << 24 | getpid()};
}

/* Copies the last pod's UID in a thread's cgroups, in which systemd writes `_` for `-`. */
static void find_pod(uint32_t thread, char *pod)
{
    char text[8192];
    snprintf(text, sizeof text, "/proc/%u/cgroup", thread);
    int fd = open(text, O_RDONLY | O_CLOEXEC);
    ssize_t size = fd < 0 ? 0 : syscall(SYS_read, fd, text, sizeof text - 1);
    if (fd >= 0)
        close(fd);
    text[size < 0 ? 0 : size] = 0;
    for (char *at = text; (at = strstr(at, "pod")); at += 3)
        if (strspn(at + 3, "0123456789abcdef-_") == UID_LENGTH)
            for (int i = 0; i < UID_LENGTH; i++)
                pod[i] = at[3 + i] == '_' ? '-' : at[3 + i];
}

static char *folder_of(const struct writer *writer, char *place)
{
    snprintf(place, PATH_LENGTH, NOTES "/%016" PRIx64, writer->path);
    return place;
}

static char *note_of(const struct writer *writer, int pid, char *place)
{
    snprintf(place, PATH_LENGTH, NOTES "/%016" PRIx64 "/%d.%s", writer->path, pid, writer->pod);
    return place;
}

static void opened(uint64_t handle)
{
    struct node node = node_of(files, request.header.nodeid);
    int access = request.argument & O_ACCMODE;
    int starts_anew = node.is_new || request.argument & (O_TRUNC | O_APPEND);
    struct writer *writer;
    if (access == O_RDONLY || (access == O_RDWR && !starts_anew))
        return;
    if (!(writer = malloc(sizeof *writer)))
        abort(); /* A writer with no note could lose its file unseen. */
    *writer = (struct writer){writers, handle, node.path};
    writers = writer;
    files[node.id % NODES].is_new = 0;
    find_pod(request.header.pid, writer->pod);
    char place[PATH_LENGTH];
    mkdir(folder_of(writer, place), 0700);
    mkdir(note_of(writer, getpid(), place), 0700);
}

/* The bucket has the file, so whoever lost it earlier has lost nothing. */
static void stored(const struct writer *writer)
{
    char place[PATH_LENGTH];
    int is_written_again = 0;
    for (struct writer *other = writers; other; other = other->next)
        is_written_again |= other->path == writer->path && !other->has_failed;
    DIR *notes = is_written_again ? NULL : opendir(folder_of(writer, place));
    if (!notes)
        return;
    for (struct dirent *note; (note = readdir(notes));)
        unlinkat(dirfd(notes), note->d_name, AT_REMOVEDIR);
    closedir(notes);
    rmdir(place);
}

static void used(int error)
{
    struct writer **link = &writers, *writer;
    while (*link && (*link)->handle != request.argument)
        link = &(*link)->next;
    if (!(writer = *link))
        return;
    if (error && !writer->has_failed) {
        char note[PATH_LENGTH], lost[PATH_LENGTH];
        writer->has_failed = 1;
        mkdir(folder_of(writer, lost), 0700);
        mkdir(note_of(writer, 0, lost), 0700);
        rmdir(note_of(writer, getpid(), note));
    }
    if (request.header.opcode == FUSE_RELEASE) {
        *link = writer->next;
        if (!writer->has_failed)
            stored(writer);
        free(writer);
    }
}

static void named(const struct fuse_entry_out *entry)
{
    uint64_t path = digest(digest(node_of(folders, request.header.nodeid).path, "/"), request.name);
    struct node *node = (S_ISDIR(entry->attr.mode) ? folders : files) + entry->nodeid % NODES;
    int was_new = node->id == entry->nodeid && node->is_new;
    *node = (struct node){entry->nodeid, path, was_new || request.header.opcode == FUSE_MKNOD};
}

static void answered(int error, const void *body)
{
    char place[PATH_LENGTH];
    switch (request.header.opcode) {
    case FUSE_INIT: /* This mark tells the agent that it can go by this process's notes. */
        snprintf(place, sizeof place, NOTES "/witness.%d", getpid());
        mkdir(place, 0700);
        break;
    case FUSE_LOOKUP:
    case FUSE_MKNOD:
    case FUSE_MKDIR:
        if (body)
            named(body);
        break;
    case FUSE_OPEN:
        if (body)
            opened(((const struct fuse_open_out *)body)->fh);
        break;
    case FUSE_WRITE:
    case FUSE_FSYNC:
    case FUSE_FLUSH:
    case FUSE_RELEASE:
        used(error);
    }
}

/* Called with each request, before mount-s3 sees it. */
void note_request(int fd, const char *message, size_t size)
{
    size_t at = sizeof request.header;
    request.fd = fd;
    memcpy(&request.header, message, at);
    uint32_t opcode = request.header.opcode;
    request.argument = 0;
    if (size >= at + sizeof request.argument)
        memcpy(&request.argument, message + at, sizeof request.argument);
    at += opcode == FUSE_MKNOD ? sizeof(struct fuse_mknod_in) : 0;
    at += opcode == FUSE_MKDIR ? sizeof(struct fuse_mkdir_in) : 0;
    if (at < size && (opcode == FUSE_LOOKUP || opcode == FUSE_MKNOD || opcode == FUSE_MKDIR))
        snprintf(request.name, sizeof request.name, "%.*s", (int)(size - at), message + at);
}

/* The notes change before the kernel gets the answer, so no caller can be ahead of them. */
ssize_t writev(int fd, const struct iovec *parts, int count)
{
    struct fuse_out_header header;
    if (fd == request.fd && count && parts->iov_len == sizeof header) {
        memcpy(&header, parts->iov_base, sizeof header);
        if (header.unique == request.header.unique && request.header.opcode != FUSE_READ) {
            int has_body = !header.error && count > 1 && parts[1].iov_len;
            pthread_mutex_lock(&lock);
            answered(header.error, has_body ? parts[1].iov_base : NULL);
            pthread_mutex_unlock(&lock);
        }
    }
    return syscall(SYS_writev, fd, parts, count);
}
