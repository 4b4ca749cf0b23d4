/* Integers in files, at any alignment and in either byte order. */
#ifndef MILLRACE_TRANSPORT_BYTES_H
#define MILLRACE_TRANSPORT_BYTES_H

#include <endian.h>
#include <stdint.h>
#include <string.h>

enum mr_order { MR_LITTLE_ENDIAN, MR_BIG_ENDIAN };

#define MR_HOST_ORDER (BYTE_ORDER == BIG_ENDIAN ? MR_BIG_ENDIAN : MR_LITTLE_ENDIAN)

/* mr_getN(order, from) reads N bits. mr_putN(order, to, value) returns the place after them. */
#define MR_DEFINE_ACCESS(bits)                                                                     \
    static inline uint##bits##_t mr_get##bits(enum mr_order order, const uint8_t *from)            \
    {                                                                                              \
        uint##bits##_t value;                                                                      \
        memcpy(&value, from, sizeof value);                                                        \
        return order == MR_HOST_ORDER ? value : __builtin_bswap##bits(value);                      \
    }                                                                                              \
    static inline uint8_t *mr_put##bits(enum mr_order order, uint8_t *to, uint##bits##_t value)    \
    {                                                                                              \
        value = order == MR_HOST_ORDER ? value : __builtin_bswap##bits(value);                     \
        return mempcpy(to, &value, sizeof value);                                                  \
    }

MR_DEFINE_ACCESS(16)
MR_DEFINE_ACCESS(32)
MR_DEFINE_ACCESS(64)

#endif
