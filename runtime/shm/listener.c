#include "listener.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

static int fail_to_listen(const char *path)
{
    return mr_fail(MR_EIO, "cannot listen at '%s': %s", path, mr_strerror(errno));
}

static int remove_stale_socket(const struct sockaddr_un *address)
{
    struct stat file;
    if (lstat(address->sun_path, &file) < 0)
        return errno == ENOENT ? 0 : fail_to_listen(address->sun_path);
    if (!S_ISSOCK(file.st_mode))
        return mr_fail(MR_EINVAL, "'%s' exists, and is not a socket", address->sun_path);
    int fd = mr_wire_connect(address, MR_SECOND);
    if (fd < 0 && errno == ECONNREFUSED && unlink(address->sun_path) == 0)
        return 0;
    if (fd < 0 && errno != EAGAIN && errno != EPROTOTYPE && errno != EACCES)
        return fail_to_listen(address->sun_path);
    mr_wire_hang_up(&fd);
    return mr_fail(MR_EIO, "another program has the socket '%s'", address->sun_path);
}

int mr_listener_open(struct mr_listener *listener, const char *path, mode_t mode)
{
    *listener = (struct mr_listener){.fd = -1, .folder_fd = -1};
    int rc = mr_wire_address(path, &listener->address);
    if (rc == 0)
        rc = remove_stale_socket(&listener->address);
    if (rc < 0)
        return rc;
    /* The path may be relative, and the process may move. */
    listener->folder_fd = open(".", O_PATH | O_CLOEXEC);
    if (listener->folder_fd >= 0)
        listener->fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    /* Nobody can connect before the listen, and by then the file has its mode. */
    if (listener->fd < 0 ||
        bind(listener->fd, (const void *)&listener->address, sizeof listener->address) < 0 ||
        lstat(path, &listener->file) < 0 || chmod(path, mode) < 0 ||
        listen(listener->fd, SOMAXCONN) < 0)
        return fail_to_listen(path);
    return 0;
}

void mr_listener_close(struct mr_listener *listener)
{
    const char *path = listener->address.sun_path;
    struct stat now;
    if (listener->folder_fd < 0)
        return;
    if (fstatat(listener->folder_fd, path, &now, AT_SYMLINK_NOFOLLOW) == 0 &&
        now.st_dev == listener->file.st_dev && now.st_ino == listener->file.st_ino)
        unlinkat(listener->folder_fd, path, 0);
    mr_wire_hang_up(&listener->fd);
    close(listener->folder_fd);
    listener->folder_fd = -1;
}
