/* A libFuzzer target. An input is a byte that chooses what to try, a raw size of 3 bytes, a checksum, and data.
 * Every buffer has exactly its size, so that the sanitizer sees the first byte too far. */

#include <assert.h>
#include <sanitizer/asan_interface.h>
#include <stdlib.h>

#include "chunks.c"

#define HEAD_SIZE (4 + CHECKSUM_DIGITS)

static struct workspace work;

/* Forbids the symbols that a lane of `count` bytes has no business with. */
static void fence_workspace(size_t count) {
    static size_t allowed = sizeof work.symbols;
    ASAN_POISON_MEMORY_REGION(work.symbols, allowed);
    allowed = count + CENTRED_WORDS;
    ASAN_UNPOISON_MEMORY_REGION(work.symbols, allowed);
}

/* Returns whether the chunk was accepted. If so, what was placed has the checksum. If not, nothing was placed. */
static bool try_decoding(const uint8_t *stored, size_t stored_size, size_t size, const char *expected) {
    uint8_t *scratch = malloc(size);
    uint8_t *placed = calloc(size, 1);
    struct placement whole = {.address = placed, .size = (int64_t)size, .runs = 1};
    struct decoding chunk = {.stored = stored, .stored_size = stored_size, .size = size, .placement_count = 1};
    memcpy(chunk.checksum, expected, CHECKSUM_DIGITS);
    bool is_accepted = decode_chunks(&chunk, 1, &whole, scratch, &work);
    if (is_accepted) {
        char found[CHECKSUM_DIGITS];
        checksum(placed, size, found);
        assert(memcmp(found, expected, CHECKSUM_DIGITS) == 0);
    } else {
        assert(placed[0] == 0 && memcmp(placed, placed + 1, size - 1) == 0);
    }
    free(scratch);
    free(placed);
    return is_accepted;
}

static void try_encoding(const uint8_t *raw, size_t size, size_t width) {
    uint8_t *stored = malloc(size);
    struct encoding chunk = {.raw = raw, .size = size, .width = width};
    if (width == 1) {
        size_t stored_size = encode_lane(raw, size, stored, size, &work);
        assert(!stored_size || (decode_tiers(stored, stored_size, &work, size) && !memcmp(work.symbols, raw, size)));
    } else if (encode_chunks(&chunk, 1, stored, &work)) {
        assert(chunk.stored < size && try_decoding(stored, chunk.stored, size, chunk.checksum));
    }
    free(stored);
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t input_size) {
    if (input_size <= HEAD_SIZE) return 0;
    size_t size = (size_t)(input[1] | input[2] << 8 | input[3] << 16) % MAX_CHUNK_SIZE + 1;
    const uint8_t *data = input + HEAD_SIZE;
    size_t data_size = input_size - HEAD_SIZE;
    unsigned choice = input[0] % 5;
    fence_workspace(choice < 2 ? size : data_size);
    if (choice == 0) {
        try_decoding(data, data_size, size, (const char *)input + 4);
    } else if (choice == 1) {
        decode_tiers(data, data_size, &work, size);
    } else {
        try_encoding(data, data_size, 1u << (choice - 2));
    }
    return 0;
}
