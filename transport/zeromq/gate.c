#include "gate.h"

#include <runtime/endpoint/endpoint.h>

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#define FDINFO "/proc/self/fdinfo"
#define SPARE_DESCRIPTORS 8
#define PATIENCE_NS (30 * MR_SECOND)

struct search {
    struct mr_gate *gate;
    uint64_t inode;
    bool has_seen_entries, has_found;
};

static int fail_to_look(void)
{
    return mr_fail(MR_EIO, "cannot read " FDINFO ": %s", mr_strerror(errno));
}

static uint64_t field(const char *line, const char *name, int base)
{
    const char *at = strstr(line, name);
    return at ? strtoull(at + strlen(name), NULL, base) : 0;
}

/* An entry of an epoll set is a line of the form "tfd: 9 events: 19 data: 7f00 pos:0 ino:2a". */
static int search_descriptor(struct search *search, const char *name)
{
    char path[sizeof FDINFO + NAME_MAX + 1], line[256];
    snprintf(path, sizeof path, FDINFO "/%s", name);
    FILE *file = fopen(path, "re");
    if (!file)
        return errno == ENOENT ? 0 : fail_to_look();
    while (!search->has_found && fgets(line, sizeof line, file)) {
        if (strncmp(line, "tfd:", 4) != 0)
            continue;
        search->has_seen_entries = true;
        search->has_found = field(line, "tfd:", 10) == (uint64_t)search->gate->listener &&
                            field(line, "ino:", 16) == search->inode &&
                            field(line, "events:", 16) & EPOLLIN;
        search->gate->epoll_fd = (int)strtol(name, NULL, 10);
        search->gate->epoll_data = field(line, "data:", 16);
    }
    fclose(file);
    return 0;
}

/* From the highest number down, since the set is new. */
static int search_all(struct search *search)
{
    struct dirent **entries;
    int count = scandir(FDINFO, &entries, NULL, versionsort), rc = 0;
    if (count < 0)
        return errno == ENOENT || errno == EACCES ? 0 : fail_to_look();
    while (count--) {
        if (rc == 0 && !search->has_found && *entries[count]->d_name != '.')
            rc = search_descriptor(search, entries[count]->d_name);
        free(entries[count]);
    }
    free(entries);
    return rc;
}

static int set_events(const struct mr_gate *gate, uint32_t events)
{
    struct epoll_event event = {.events = events | EPOLLONESHOT, .data.u64 = gate->epoll_data};
    if (epoll_ctl(gate->epoll_fd, EPOLL_CTL_MOD, gate->listener, &event) < 0)
        return mr_fail(MR_EIO, "cannot control the listener: %s", mr_strerror(errno));
    return 0;
}

/* libzmq's thread adds the entry a moment after the bind has returned. */
int mr_gate_install(struct mr_gate *gate, int listener)
{
    struct stat file;
    if (fstat(listener, &file) < 0)
        return mr_fail(MR_EIO, "cannot look at the listener: %s", mr_strerror(errno));
    *gate = (struct mr_gate){.listener = listener};
    struct search search = {.gate = gate, .inode = file.st_ino};
    for (uint64_t deadline_ns = mr_clock_ns() + PATIENCE_NS; mr_clock_ns() < deadline_ns;) {
        int rc = search_all(&search);
        if (rc < 0 || !search.has_seen_entries)
            return rc;
        if (search.has_found)
            return set_events(gate, 0) < 0 ? MR_EIO : 1;
        mr_poll_until(-1, 0, -1, mr_clock_ns() + MR_MS);
    }
    return mr_fail(MR_EIO, "libzmq has not begun to listen");
}

int mr_gate_open(struct mr_gate *gate)
{
    int rc = set_events(gate, EPOLLIN);
    gate->is_open = rc == 0;
    return rc;
}

/* The kernel gives out the lowest numbers first, so free ones are soonest found from the top. To
 * open some as a test could itself take the last from another thread. */
bool mr_has_spare_descriptors(void)
{
    int spare = 0;
    for (long fd = sysconf(_SC_OPEN_MAX) - 1; fd >= 0 && spare < SPARE_DESCRIPTORS; fd--)
        spare += fcntl((int)fd, F_GETFD) < 0;
    return spare == SPARE_DESCRIPTORS;
}
