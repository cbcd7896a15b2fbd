/* round_trip WIDTH < raw > encoded: encodes one chunk, checks that it decodes, and prints its checksum and its bytes.
 * A width of 1 means one lane in the tiered code, which has no checksum. */

#include <stdio.h>
#include <stdlib.h>

#include "chunks.c"

static struct workspace work;
static uint8_t raw[MAX_CHUNK_SIZE], stored[MAX_CHUNK_SIZE], scratch[MAX_CHUNK_SIZE], placed[MAX_CHUNK_SIZE + 1];

int main(int count, char **arguments) {
    size_t size = fread(raw, 1, sizeof raw, stdin);
    struct encoding chunk = {.raw = raw, .size = size, .width = count == 2 ? (size_t)atoi(arguments[1]) : 0};
    if (chunk.width == 1) {
        chunk.stored = encode_lane(raw, size, stored, size, &work);
        if (!decode_tiers(stored, chunk.stored, &work, size)) return 1;
        memcpy(placed + 1, work.symbols, size);
    } else {
        if (!encode_chunks(&chunk, 1, stored, &work)) return 2;
        struct placement whole = {.address = placed + 1, .size = (int64_t)size, .runs = 1};
        struct decoding back = {.stored = stored, .stored_size = chunk.stored, .size = size, .placement_count = 1};
        memcpy(back.checksum, chunk.checksum, CHECKSUM_DIGITS);
        if (!decode_chunks(&back, 1, &whole, scratch, &work)) return 3;
        fwrite(chunk.checksum, 1, CHECKSUM_DIGITS, stdout);
    }
    fwrite(stored, 1, chunk.stored, stdout);
    return memcmp(placed + 1, raw, size) ? 4 : 0;
}
