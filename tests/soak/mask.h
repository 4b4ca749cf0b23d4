/* What the mask stage does to a message's last part, for those who check it. */
#ifndef MILLRACE_TESTS_SOAK_MASK_H
#define MILLRACE_TESTS_SOAK_MASK_H

/* The output starts with two words, the version and its mask. The input follows, with each word
 * XORed with the mask. */
#define MASK_HEADER_BYTES 16
#define MASK_OF(version) (((uint64_t)(version) + 1) * 0x9e3779b97f4a7c15)
#define MASK_FILTERS(size) ((size) % 32 == 31)

#endif
