/* What the files of the C kernel share. docs/format.md describes the bytes, and kernel.py calls what is EXPORTED.
 *
 *   chunks.c     encodes and decodes whole chunks of floats
 *   planes.c     cuts words into lanes, and joins them again
 *   choose.c     decides from samples how to code a chunk
 *   tiers.c      the tiered code of one lane of bytes
 *   place.c      copies a raw chunk to where it belongs
 *   checksum.c   XXH3-128
 *   vectors.h    the few operations that differ between instruction sets
 *
 * build.py compiles all of them once for each instruction set. No floating point is used, so all give the same bytes.
 */

#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if !defined(__BYTE_ORDER__) || __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "This kernel needs a little-endian machine. NumPy will do its work."
#endif

#define EXPORTED __attribute__((visibility("default")))
/* For a function whose callers pass constants, so that each gets a loop of its own. */
#define INLINED static inline __attribute__((always_inline))

#define BYTE_VALUES 256
#define CACHE_LINE 64
#define MAX_CHUNK_SIZE (4 << 20)
#define MIN_CHUNK_SIZE 1024 /* Smaller chunks are left to Python. */
#define CHECKSUM_DIGITS 32

#define MAX_TIERS 8
#define MAX_TIER_BITS 3
#define CENTRED_WORDS 256 /* So many words share a centre. */

/* The symbols of one tier, by their codes. Code 0 has none: it says that the symbol is in the next tier. */
struct tier {
    unsigned bits;
    uint8_t symbols[1 << MAX_TIER_BITS];
};

/* How one lane is coded. */
struct tiered_code {
    bool is_centred; /* Whether each symbol is a byte less its centre. */
    unsigned tier_count;
    struct tier tiers[MAX_TIERS];
};

/* One thread's working memory. kernel.py knows that it begins with the symbols. */
struct workspace {
    uint8_t symbols[MAX_CHUNK_SIZE + CENTRED_WORDS]; /* With room for loops that run past the last symbol. */
    uint8_t centres[MAX_CHUNK_SIZE / CENTRED_WORDS];
    /* The address of what will be read next. The tiers' loops leave memory idle, so they fetch it into the cache on the
     * side. That is only a hint, for which any address is safe. */
    uintptr_t upcoming;
};

/* How the floats of a chunk are cut into lanes. The upper 16 bits of each are its middle byte and its top byte. */
struct cut {
    size_t width;     /* Of a word: 2 or 4. */
    bool is_rotated;  /* Whether the upper 16 bits are rotated left by one, which makes the exponent the top byte. */
    bool low_is_zero; /* Whether the lower 16 bits of all 32-bit words are zero, and so are not stored. */
};

/* As `Placement` in buffers.py. */
struct placement {
    int64_t offset;
    uint8_t *address;
    int64_t size;
    int64_t runs;
    int64_t step;
    int64_t address_step;
};

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }

/* planes.c */
EXPORTED bool split_words(struct cut cut, size_t words, const uint8_t *raw, uint8_t *low, uint8_t *middle,
                          uint8_t *top);
EXPORTED void join_words(struct cut cut, size_t words, uint8_t *raw, const uint8_t *low, const uint8_t *middle,
                         const uint8_t *top);

/* choose.c */
bool choose_cut(const uint8_t *raw, size_t words, struct cut *cut);
bool choose_code_by_sample(const struct workspace *work, size_t count, struct tiered_code *code);
size_t choose_code_exactly(const struct workspace *work, size_t count, struct tiered_code *code);

/* tiers.c */
void find_centres(struct workspace *work, size_t count);
size_t encode_tiers(const struct tiered_code *code, struct workspace *work, size_t count, uint8_t *out, size_t room);
EXPORTED size_t encode_lane(const uint8_t *lane, size_t count, uint8_t *out, size_t room, struct workspace *work);
EXPORTED bool decode_tiers(const uint8_t *lane, size_t size, struct workspace *work, size_t count);

/* place.c */
EXPORTED void place(const uint8_t *raw, size_t size, const struct placement *placements, size_t count);

/* checksum.c */
void checksum(const uint8_t *data, size_t size, char digits[CHECKSUM_DIGITS]);
