/* Part of the library that is preloaded into mount-s3. It notes which pod has a file that the
 * bucket does not have yet. agent/s3/recovery/unstored.py reads the notes, and gives their format.
 *
 * Only a witness inside the daemon can know this. mount-s3 may upload a file after its last
 * `close` has returned, and by the time that it logs a failure, the writer has gone.
 */
#define _GNU_SOURCE

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/fuse.h>
#include <pthread.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#define NOTES "/unstored"
#define NODES 65536
#define MOST_NOTED_PATHS 4096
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
    enum { STORED, PENDING, LOST } state;
    int is_whole; /* It writes the file from its start, so it can make up for a loss. */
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

static uint64_t digest(uint64_t sum, const char *text, size_t size)
{
    while (size--)
        sum = (sum ^ (unsigned char)*text++) * 0x100000001b3;
    return sum;
}

/* A node that has been pushed out of its table gets a digest that no other path has. */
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

static char *folder_of(uint64_t path, char *place)
{
    snprintf(place, PATH_LENGTH, NOTES "/%016" PRIx64, path);
    return place;
}

static char *note_of(uint64_t path, int pid, const char *pod, char *place)
{
    snprintf(place, PATH_LENGTH, NOTES "/%016" PRIx64 "/%d.%s", path, pid, pod);
    return place;
}

/* The agent or another daemon process may remove the folder while it is empty. */
static void add_note(uint64_t path, int pid, const char *pod)
{
    char place[PATH_LENGTH];
    for (int tries = 0; tries < 3; tries++) {
        mkdir(folder_of(path, place), 0700);
        if (mkdir(note_of(path, pid, pod, place), 0700) == 0 || errno != ENOENT)
            return;
    }
}

static void remove_own_note(const struct writer *writer)
{
    char place[PATH_LENGTH];
    rmdir(note_of(writer->path, getpid(), writer->pod, place));
    rmdir(folder_of(writer->path, place));
}

static void pending(struct writer *writer)
{
    if (writer->state != STORED)
        return;
    writer->state = PENDING;
    add_note(writer->path, getpid(), writer->pod);
}

/* If the bucket has the whole file, whoever lost it earlier has lost nothing. */
static void stored(struct writer *writer)
{
    char place[PATH_LENGTH];
    if (writer->state != PENDING)
        return;
    writer->state = STORED;
    DIR *notes = writer->is_whole ? opendir(folder_of(writer->path, place)) : NULL;
    if (notes) {
        for (struct dirent *note; (note = readdir(notes));)
            unlinkat(dirfd(notes), note->d_name, AT_REMOVEDIR);
        closedir(notes);
    }
    remove_own_note(writer);
}

/* Notes take the daemon's memory. So past a limit, losses are noted under no path at all. */
static void lost(struct writer *writer)
{
    struct stat notes;
    if (writer->state == LOST)
        return;
    writer->state = LOST;
    int is_full = stat(NOTES, &notes) == 0 && notes.st_nlink > MOST_NOTED_PATHS;
    add_note(is_full ? 0 : writer->path, 0, writer->pod);
    remove_own_note(writer);
}

/* An open first finishes the upload of the file's last writer, and fails with EIO if that does.
 * The release of that writer then reports no error.
 */
static void opened(int error, const struct fuse_open_out *answer)
{
    struct node node = node_of(files, request.header.nodeid);
    int access = request.argument & O_ACCMODE, appends = request.argument & O_APPEND;
    int starts_anew = node.is_new || request.argument & O_TRUNC;
    int writes = answer && (access == O_WRONLY || (access == O_RDWR && (starts_anew || appends)));
    struct writer *writer;
    for (writer = writers; writer; writer = writer->next) {
        if (writer->path != node.path || writer->state != PENDING)
            continue;
        if (error == -EIO)
            lost(writer);
        else if (writes)
            stored(writer);
    }
    if (!writes)
        return;
    if (!(writer = malloc(sizeof *writer)))
        abort(); /* A writer with no note could lose its file unseen. */
    *writer = (struct writer){writers, answer->fh, node.path, STORED, starts_anew && !appends};
    writers = writer;
    if (node.is_new)
        files[node.id % NODES].is_new = 0;
    find_pod(request.header.pid, writer->pod);
    pending(writer);
}

static void used(int error)
{
    uint32_t opcode = request.header.opcode;
    struct writer **link = &writers, *writer;
    while (*link && (*link)->handle != request.argument)
        link = &(*link)->next;
    if (!(writer = *link))
        return;
    if (error)
        lost(writer);
    else if (opcode == FUSE_WRITE) /* With incremental uploads, a file goes on after a sync. */
        pending(writer);
    else if (opcode != FUSE_FLUSH) /* A flush may leave the upload to the release. */
        stored(writer);
    if (opcode == FUSE_RELEASE) {
        *link = writer->next;
        free(writer);
    }
}

static void named(const struct fuse_entry_out *entry, const char *name, size_t size)
{
    uint64_t folder = digest(node_of(folders, request.header.nodeid).path, "/", 1);
    struct node *node = (S_ISDIR(entry->attr.mode) ? folders : files) + entry->nodeid % NODES;
    int is_new = request.header.opcode == FUSE_MKNOD;
    if (is_new || !node->is_new) /* A file that is about to be opened keeps its place. */
        *node = (struct node){entry->nodeid, digest(folder, name, size), is_new};
}

static void listed(const char *entries, size_t size)
{
    struct fuse_direntplus entry;
    for (size_t at = 0; at + sizeof entry <= size; at += FUSE_DIRENTPLUS_SIZE(&entry)) {
        memcpy(&entry, entries + at, sizeof entry);
        const char *name = entries + at + sizeof entry;
        size_t length = entry.dirent.namelen;
        if (length > 2 || memcmp(name, "..", length)) /* It is neither `.` nor `..`. */
            named(&entry.entry_out, name, length);
    }
}

static void answered(int error, const void *body, size_t size)
{
    char place[PATH_LENGTH];
    switch (request.header.opcode) {
    case FUSE_INIT: /* This mark tells the agent that it can go by this process's notes. */
        snprintf(place, sizeof place, NOTES "/witness.%s", getenv("GUARD_SOURCE") ?: "");
        mkdir(place, 0700);
        break;
    case FUSE_LOOKUP:
    case FUSE_MKNOD:
    case FUSE_MKDIR:
        if (body)
            named(body, request.name, strlen(request.name));
        break;
    case FUSE_READDIRPLUS:
        listed(body, size);
        break;
    case FUSE_OPEN:
        opened(error, body);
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
            size_t size = !header.error && count > 1 ? parts[1].iov_len : 0;
            pthread_mutex_lock(&lock);
            answered(header.error, size ? parts[1].iov_base : NULL, size);
            pthread_mutex_unlock(&lock);
        }
    }
    return syscall(SYS_writev, fd, parts, count);
}
