/* The tag of a detector's message. The source dectris: sets it, and the stages and sinks that work
 * on pixels read it. A writer may set it too. For hosts and stages alike.
 *
 * A message's first part is its metadata, as JSON, and its last part is its pixels, row by row. The
 * start and the end of a series have no pixels, so that part is empty. */
#ifndef MILLRACE_FRAME_H
#define MILLRACE_FRAME_H

#include "format.h"

#define MR_SERIES_START ((uint64_t)0x7553e71e << 32)
#define MR_SERIES_END ((uint64_t)0x7653e71e << 32)
#define MR_IS_START_OR_END(tag) ((tag) == MR_SERIES_START || (tag) == MR_SERIES_END)

/* How the detector compressed the pixels. */
enum mr_frame_encoding {
    MR_UNCOMPRESSED,
    MR_BSLZ4, /* as by HDF5's bitshuffle filter */
    MR_LZ4,   /* as by HDF5's LZ4 filter, or as one bare LZ4 block */
};

#define MR_FRAME_MOST_WIDTH 65535

/* An image. `bytes` is the size of its pixels once decompressed, and `element` is MR_U8, MR_U16 or
 * MR_U32. */
#define MR_FRAME_TAG(bytes, width, element, encoding)                                              \
    ((uint64_t)(0x70 | (encoding)) << 56 | (uint64_t)(element) << 48 | (uint64_t)(width) << 32 |   \
     (uint32_t)(bytes))

#define MR_FRAME_BYTES(tag) ((uint32_t)(tag))
#define MR_FRAME_WIDTH(tag) ((uint32_t)((tag) >> 32) & 0xffff)
#define MR_FRAME_ELEMENT(tag) ((uint32_t)((tag) >> 48) & 0xff)
#define MR_FRAME_ENCODING(tag) ((uint32_t)((tag) >> 56) & 3)
#define MR_FRAME_ROW_BYTES(tag) (MR_FRAME_WIDTH(tag) * MR_NUMBER_BYTES(MR_FRAME_ELEMENT(tag)))
#define MR_FRAME_HEIGHT(tag) (MR_FRAME_BYTES(tag) / MR_FRAME_ROW_BYTES(tag))

#define MR_IS_PIXEL_TYPE(element) ((element) == MR_U8 || (element) == MR_U16 || (element) == MR_U32)

/* Whether the tag describes an image. The macros above mean nothing for another. */
#define MR_IS_FRAME(tag)                                                                           \
    ((tag) >> 58 == 0x70 >> 2 && MR_FRAME_ENCODING(tag) <= MR_LZ4 &&                               \
     MR_IS_PIXEL_TYPE(MR_FRAME_ELEMENT(tag)) && MR_FRAME_WIDTH(tag) && MR_FRAME_BYTES(tag) &&      \
     MR_FRAME_BYTES(tag) % MR_FRAME_ROW_BYTES(tag) == 0)

/* No stage changes a tag, so it is the size of the last part that tells whether the pixels have
 * been decompressed yet. Whoever sets the tag must therefore add a zero byte to compressed pixels
 * that happen to have exactly MR_FRAME_BYTES. */
#define MR_FRAME_IS_DECOMPRESSED(tag, size) ((size) == MR_FRAME_BYTES(tag))

#endif
