/* The files that endpoints claim, so that no input is also an output. */
#include "endpoint.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static bool is_in_conflict(const struct mr_file_claim *ours, const struct mr_file_claim *theirs)
{
    return ours->device == theirs->device && ours->inode == theirs->inode &&
           strcmp(ours->entry, theirs->entry) == 0 && !(ours->is_shared && theirs->is_shared);
}

static bool has_kept(const struct mr_endpoint *endpoint, const struct mr_file_claim *claim)
{
    for (size_t i = 0; i < endpoint->kept_claim_count; i++)
        if (is_in_conflict(claim, &endpoint->kept_claims[i]))
            return true;
    return false;
}

static int check_claim(const struct mr_endpoint *endpoint)
{
    const struct mr_file_claim *ours = &endpoint->claim;
    for (const struct mr_endpoint *other = endpoint->all->first; other; other = other->next)
        if (other != endpoint && (is_in_conflict(ours, &other->claim) || has_kept(other, ours)))
            return mr_fail(MR_EINVAL, "it is the same file as the %s %s", mr_kind_role(other->kind),
                           other->name);
    return has_kept(endpoint, ours) ? mr_fail(MR_EINVAL, "it names the same file twice") : 0;
}

int mr_endpoint_keep_claim(struct mr_endpoint *endpoint)
{
    struct mr_file_claim *kept =
        reallocarray(endpoint->kept_claims, endpoint->kept_claim_count + 1, sizeof *kept);
    if (!kept)
        return mr_fail(MR_ENOMEM, "no memory");
    kept[endpoint->kept_claim_count++] = endpoint->claim;
    endpoint->kept_claims = kept;
    return 0;
}

int mr_endpoint_claim_file(struct mr_endpoint *endpoint, const struct stat *file, bool is_shared)
{
    endpoint->claim = (struct mr_file_claim){file->st_dev, file->st_ino, "", is_shared};
    return check_claim(endpoint);
}

int mr_endpoint_claim_path(struct mr_endpoint *endpoint, const char *path)
{
    const char *slash = strrchr(path, '/'), *entry = slash ? slash + 1 : path;
    char folder_path[PATH_MAX];
    snprintf(folder_path, sizeof folder_path, "%.*s.", (int)(entry - path), path);
    struct stat folder;
    if (stat(folder_path, &folder) < 0 || eaccess(folder_path, W_OK | X_OK) < 0)
        return mr_fail(MR_EINVAL, "cannot make '%s': %s", path, mr_strerror(errno));
    endpoint->claim = (struct mr_file_claim){.device = folder.st_dev, .inode = folder.st_ino};
    snprintf(endpoint->claim.entry, sizeof endpoint->claim.entry, "%s", entry);
    return check_claim(endpoint);
}
