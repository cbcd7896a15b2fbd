/* Whole chunks of 16-bit and 32-bit floats: raw lanes for the mantissas, and the tiered code for the exponents.
 *
 * Every other chunk is left to lanes.py. So is one that seems damaged, and that file then says what is wrong with it.
 */

#include "kernel.h"

#define ROTATED 0x80 /* This is added to the count of lanes. */
#define MAX_LANES 3

enum method { RAW = 0, TIERS = 2, ZEROS = 3 };

struct __attribute__((packed)) lane_header {
    uint8_t width;
    uint8_t method;
    uint32_t size;
};

/* Where the lanes of a chunk begin. The headers come first, and the top lane reaches to the end. */
struct lane_starts {
    size_t low;
    size_t middle;
    size_t top;
};

#define MAX_HEADERS_SIZE (1 + MAX_LANES * sizeof(struct lane_header))

static size_t lane_count(struct cut cut) { return cut.width == 4 ? 3 : 2; }

static struct lane_starts lane_starts(struct cut cut, size_t words) {
    struct lane_starts starts;
    starts.low = 1 + lane_count(cut) * sizeof(struct lane_header);
    starts.middle = starts.low + (cut.low_is_zero ? 0 : (cut.width - 2) * words);
    starts.top = starts.middle + words;
    return starts;
}

/* Writes the headers of a chunk that takes `stored` bytes in all. */
static void write_headers(struct cut cut, size_t words, size_t stored, uint8_t *out) {
    struct lane_starts starts = lane_starts(cut, words);
    struct lane_header headers[MAX_LANES] = {
        {2, cut.low_is_zero ? ZEROS : RAW, (uint32_t)(starts.middle - starts.low)},
        {1, RAW, (uint32_t)words},
        {1, TIERS, (uint32_t)(stored - starts.top)},
    };
    size_t count = lane_count(cut);
    out[0] = (uint8_t)(count + (cut.is_rotated ? ROTATED : 0));
    memcpy(out + 1, headers + MAX_LANES - count, count * sizeof(struct lane_header));
}

/* ---- Encoding ---- */

/* One chunk of a batch. */
struct encoding {
    const uint8_t *raw;
    size_t size;
    size_t width;                   /* Of its floats: 2 or 4. */
    size_t stored;                  /* The result: its encoded size, */
    char checksum[CHECKSUM_DIGITS]; /* and the checksum of its raw bytes. */
};

static bool fits_kernel(size_t size, size_t width) {
    return size >= MIN_CHUNK_SIZE && size <= MAX_CHUNK_SIZE && size % width == 0;
}

/* Returns false if the chunk is left to lanes.py. It writes less than the raw size. */
static bool encode_chunk(struct encoding *chunk, uint8_t *out, struct workspace *work) {
    struct cut cut = {.width = chunk->width};
    if ((cut.width != 2 && cut.width != 4) || !fits_kernel(chunk->size, cut.width)) {
        return false;
    }
    size_t words = chunk->size / cut.width;

    checksum(chunk->raw, chunk->size, chunk->checksum); /* It comes first, to bring the chunk into the cache. */
    if (!choose_cut(chunk->raw, words, &cut)) {
        return false;
    }
    struct lane_starts starts = lane_starts(cut, words);
    if (!split_words(cut, words, chunk->raw, out + starts.low, out + starts.middle, work->symbols)) {
        return false;
    }
    find_centres(work, words);
    struct tiered_code code;
    if (!choose_code_by_sample(work, words, &code)) {
        return false;
    }
    work->upcoming = (uintptr_t)chunk->raw + chunk->size; /* The next chunk, as a rule. */
    size_t room = smaller(words, chunk->size - 1 - starts.top);
    size_t top_size = encode_tiers(&code, work, words, out + starts.top, room);
    if (top_size == 0) {
        return false;
    }
    chunk->stored = starts.top + top_size;
    write_headers(cut, words, chunk->stored, out);
    return true;
}

/* Encodes chunks end to end into `out`, which has room for their raw bytes, up to the first that it leaves to lanes.py.
 * Returns how many it has encoded. */
EXPORTED size_t encode_chunks(struct encoding *chunks, size_t count, uint8_t *out, struct workspace *work) {
    size_t done = 0;
    while (done < count && encode_chunk(&chunks[done], out, work)) {
        out += chunks[done].stored;
        done++;
    }
    return done;
}

/* ---- Decoding ---- */

/* One chunk of a batch. */
struct decoding {
    const uint8_t *stored;
    size_t stored_size;
    size_t size; /* Of its raw bytes. */
    size_t placement_count;
    char checksum[CHECKSUM_DIGITS];
};

/* Decodes into `raw`. Returns false unless the chunk has just the headers that `encode_chunk` would give it. */
static bool decode_lanes(const uint8_t *stored, size_t stored_size, uint8_t *raw, size_t size, struct workspace *work) {
    if (stored_size < MAX_HEADERS_SIZE) {
        return false;
    }
    struct cut cut = {.width = (stored[0] & ~ROTATED) == 3 ? 4 : 2, .is_rotated = stored[0] & ROTATED};
    cut.low_is_zero = cut.width == 4 && stored[1 + offsetof(struct lane_header, method)] == ZEROS;
    size_t words = size / cut.width;
    struct lane_starts starts = lane_starts(cut, words);
    if (!fits_kernel(size, cut.width) || starts.top > stored_size) {
        return false;
    }
    uint8_t headers[MAX_HEADERS_SIZE];
    write_headers(cut, words, stored_size, headers);
    if (memcmp(headers, stored, starts.low) != 0) {
        return false;
    }
    work->upcoming = (uintptr_t)stored; /* The mantissas. */
    if (!decode_tiers(stored + starts.top, stored_size - starts.top, work, words)) {
        return false;
    }
    join_words(cut, words, raw, stored + starts.low, stored + starts.middle, work->symbols);
    return true;
}

/* Decodes a chunk into `scratch`, unless it is stored raw. Only once its checksum has matched does it carry out the
 * placements. Returns false, with nothing placed, if the chunk is left to lanes.py. */
static bool decode_chunk(const struct decoding *chunk, const struct placement *placements, uint8_t *scratch,
                         struct workspace *work) {
    if (!fits_kernel(chunk->size, 1)) {
        return false;
    }
    const uint8_t *raw = chunk->stored;
    if (chunk->stored_size != chunk->size) {
        if (!decode_lanes(chunk->stored, chunk->stored_size, scratch, chunk->size, work)) {
            return false;
        }
        raw = scratch;
    }
    char found[CHECKSUM_DIGITS];
    checksum(raw, chunk->size, found);
    if (memcmp(found, chunk->checksum, CHECKSUM_DIGITS) != 0) {
        return false;
    }
    place(raw, chunk->size, placements, chunk->placement_count);
    return true;
}

/* Decodes, checks and places chunks, up to the first that it leaves to lanes.py, and returns how many it has done.
 * Their placements lie end to end. `scratch` has room for the largest. */
EXPORTED size_t decode_chunks(const struct decoding *chunks, size_t count, const struct placement *placements,
                              uint8_t *scratch, struct workspace *work) {
    size_t done = 0;
    while (done < count && decode_chunk(&chunks[done], placements, scratch, work)) {
        placements += chunks[done].placement_count;
        done++;
    }
    return done;
}

/* ---- For kernel.py, before it calls any of the above ---- */

/* It rises with each change of an exported function or struct, so that a stale build is not used. */
EXPORTED const int interface_version = 1;

EXPORTED const size_t workspace_size = sizeof(struct workspace);

/* Whether the processor and the operating system can run another build. Only the portable build is asked. */
EXPORTED bool can_run(const char *name) {
#if defined(__x86_64__)
    bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2") &&
                    __builtin_cpu_supports("popcnt");
    if (strcmp(name, "avx2") == 0) {
        return has_avx2;
    }
    if (strcmp(name, "avx512") == 0) {
        return has_avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
               __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vbmi2");
    }
#elif defined(__aarch64__)
    if (strcmp(name, "neon") == 0) {
        return true;
    }
#endif
    return strcmp(name, "portable") == 0;
}
