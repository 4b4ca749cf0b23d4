/* The layouts of DLPack 1.0, which are an ABI. Debian 12's header stops at 0.6, which has neither
 * the versioned tensor nor a way to say that one is read-only. */
#ifndef MILLRACE_PYTHON_DLPACK_H
#define MILLRACE_PYTHON_DLPACK_H

#include <stdint.h>

#define DLPACK_READ_ONLY 1U
#define DLPACK_IS_COPIED 2U

struct dlpack_tensor {
    void *data;
    int32_t device_type, device_id;
    int32_t ndim;
    uint8_t type_code, type_bits;
    uint16_t type_lanes;
    int64_t *shape, *strides; /* strides count elements */
    uint64_t byte_offset;
};

/* In a capsule named "dltensor". */
struct dlpack_legacy {
    struct dlpack_tensor tensor;
    void *context;
    void (*deleter)(struct dlpack_legacy *self);
};

/* In a capsule named "dltensor_versioned". */
struct dlpack_versioned {
    uint32_t major, minor;
    void *context;
    void (*deleter)(struct dlpack_versioned *self);
    uint64_t flags;
    struct dlpack_tensor tensor;
};

#endif
