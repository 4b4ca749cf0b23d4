/* Files of CURVE keys: ZeroMQ certificates, or Z85 text with a key on each line. No error shows
 * anything that a file holds. */
#ifndef MILLRACE_TRANSPORT_KEYS_H
#define MILLRACE_TRANSPORT_KEYS_H

#include <stdbool.h>
#include <stddef.h>

#define MR_KEY_DIGITS 40

/* In Z85, which has one spelling for each key. */
struct mr_key {
    char text[MR_KEY_DIGITS + 1];
};

/* Start it zeroed. */
struct mr_keys {
    struct mr_key *keys;
    size_t count;
};

/* Reads a file's one key: of a certificate's two, the secret or the public. */
int mr_key_read(const char *path, bool is_secret, struct mr_key *out);

/* Adds the public keys of a file, or of a folder's *.key files. Having none is an error. */
int mr_keys_read(const char *path, struct mr_keys *keys);

bool mr_keys_have(const struct mr_keys *keys, const struct mr_key *key);
void mr_keys_free(struct mr_keys *keys);

#endif
