/* What a checked build is linked with, in place of the sanitizers' libraries. It is compiled by
 * itself, with no instrumentation, and uses nothing of the C library. Its functions are hidden, so
 * they do not disturb a sanitizer that the process has. */
#include <millrace/detail/checked.h>

#define HIDDEN __attribute__((visibility("hidden")))

const struct mr_checker_calls *mr_checker; /* NULL while constructors run */

#define TELL(call, ...) (mr_checker ? mr_checker->call(__VA_ARGS__) : (void)0)

/* ---- -fsanitize=thread ---- */

#define IGNORED(name)                                                                              \
    HIDDEN void name(void)                                                                         \
    {                                                                                              \
    }

IGNORED(__tsan_init)
IGNORED(__tsan_func_entry)
IGNORED(__tsan_func_exit)

#define ACCESS(name, size, how)                                                                    \
    HIDDEN void __tsan_##name(const void *address)                                                 \
    {                                                                                              \
        TELL(access, address, size, how, MR_FRAME);                                                \
    }

#define ACCESSES(size)                                                                             \
    ACCESS(read##size, size, MR_READS)                                                             \
    ACCESS(write##size, size, MR_WRITES)                                                           \
    ACCESS(unaligned_read##size, size, MR_READS)                                                   \
    ACCESS(unaligned_write##size, size, MR_WRITES)

ACCESSES(1)
ACCESSES(2)
ACCESSES(4)
ACCESSES(8)
ACCESSES(16)

HIDDEN void __tsan_read_range(const void *address, size_t size)
{
    TELL(access, address, size, MR_READS, MR_FRAME);
}

HIDDEN void __tsan_write_range(const void *address, size_t size)
{
    TELL(access, address, size, MR_WRITES, MR_FRAME);
}

static unsigned atomic_access(bool writes, int order)
{
    unsigned access = MR_IS_ATOMIC | (writes ? MR_WRITES : MR_READS);
    if (order != __ATOMIC_RELAXED && order != __ATOMIC_RELEASE)
        access |= MR_ACQUIRES;
    if (writes && order >= __ATOMIC_RELEASE)
        access |= MR_RELEASES;
    return access;
}

#define ORDER __ATOMIC_SEQ_CST

#define ATOMIC(bits, name, writes, operation, ...)                                                 \
    HIDDEN uint##bits##_t __tsan_atomic##bits##_##name(uint##bits##_t *word, __VA_ARGS__)          \
    {                                                                                              \
        TELL(access, word, sizeof *word, atomic_access(writes, order), MR_FRAME);                  \
        uint##bits##_t result = operation;                                                         \
        TELL(after_atomic, word);                                                                  \
        return result;                                                                             \
    }

#define CHANGE(bits, name, builtin)                                                                \
    ATOMIC(bits, name, true, builtin(word, value, ORDER), uint##bits##_t value, int order)

#define SWAP_IF(expected) __atomic_compare_exchange_n(word, expected, value, false, ORDER, ORDER)

#define ATOMICS(bits)                                                                              \
    ATOMIC(bits, load, false, __atomic_load_n(word, ORDER), int order)                             \
    CHANGE(bits, store, __atomic_exchange_n)                                                       \
    CHANGE(bits, exchange, __atomic_exchange_n)                                                    \
    CHANGE(bits, fetch_add, __atomic_fetch_add)                                                    \
    CHANGE(bits, fetch_sub, __atomic_fetch_sub)                                                    \
    CHANGE(bits, fetch_and, __atomic_fetch_and)                                                    \
    CHANGE(bits, fetch_or, __atomic_fetch_or)                                                      \
    CHANGE(bits, fetch_xor, __atomic_fetch_xor)                                                    \
    ATOMIC(bits, compare_exchange_strong, true, SWAP_IF(old), uint##bits##_t *old,                 \
           uint##bits##_t value, int order)                                                        \
    ATOMIC(bits, compare_exchange_weak, true, SWAP_IF(old), uint##bits##_t *old,                   \
           uint##bits##_t value, int order)                                                        \
    ATOMIC(bits, compare_exchange_val, true, (SWAP_IF(&old), old), uint##bits##_t old,             \
           uint##bits##_t value, int order)

ATOMICS(32)
ATOMICS(64)

/* ---- The two functions of the C library that a GPU has ---- */

HIDDEN void *memcpy(void *to, const void *from, size_t size)
{
    TELL(access, from, size, MR_READS, MR_FRAME);
    TELL(access, to, size, MR_WRITES, MR_FRAME);
    for (size_t i = 0; i < size; i++)
        ((uint8_t *)to)[i] = ((const uint8_t *)from)[i];
    return to;
}

HIDDEN void *memset(void *to, int value, size_t size)
{
    TELL(access, to, size, MR_WRITES, MR_FRAME);
    for (size_t i = 0; i < size; i++)
        ((uint8_t *)to)[i] = (uint8_t)value;
    return to;
}

HIDDEN void *__tsan_memcpy(void *, const void *, size_t) __attribute__((alias("memcpy")));
HIDDEN void *__tsan_memset(void *, int, size_t) __attribute__((alias("memset")));

/* ---- -fsanitize-coverage=trace-pc ---- */

HIDDEN void __sanitizer_cov_trace_pc(void)
{
    TELL(tick, MR_FRAME);
}

/* ---- -fsanitize=alignment,bounds,integer-divide-by-zero ---- */

struct type {
    uint16_t kind, details; /* of an integer: twice the logarithm of its bits, plus 1 if signed */
    char name[];
};

struct place {
    const char *file;
    uint32_t line, column;
};

struct mismatch {
    struct place place;
    const struct type *type;
    uint8_t log_alignment;
};

struct overrun {
    struct place place;
    const struct type *array, *index;
};

HIDDEN void __ubsan_handle_type_mismatch_v1(const struct mismatch *data, const void *address)
{
    TELL(misaligned, address, (size_t)1 << data->log_alignment, data->type->name, MR_FRAME);
}

HIDDEN void __ubsan_handle_out_of_bounds(const struct overrun *data, uint64_t index)
{
    unsigned bits = 1U << data->index->details / 2;
    unsigned spare = data->index->details % 2 && bits < 64 ? 64 - bits : 0;
    TELL(bad_index, (int64_t)(index << spare) >> spare, data->array->name, MR_FRAME);
}

HIDDEN void __ubsan_handle_divrem_overflow(void)
{
    TELL(bad_division, MR_FRAME);
}
