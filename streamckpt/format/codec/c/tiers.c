/* The tiered code of a lane of bytes. tiers.py decodes it too, in far fewer lines, and is the place to start.
 *
 * The first tier gives each symbol a code of a few bits. Code 0 is the escape: those symbols are compacted and go to
 * the next tier, and what escapes from the last is stored as bytes. A tier is stored as one plane of bits for each bit
 * of its codes, so that a whole vector of symbols is coded by comparisons, with no table to look up.
 */

#include "vectors.h"

#define CODE_HEADER_SIZE 2 /* Whether it is centred, and the number of tiers. */
#define FETCHED_PER_SYMBOL 2

struct shuffles shuffles;

__attribute__((constructor)) static void fill_shuffles(void) {
    memset(&shuffles, NO_BYTE, sizeof shuffles);
    for (unsigned mask = 0; mask < BYTE_VALUES; mask++) {
        uint8_t taken = 0;
        for (uint8_t place = 0; place < 8; place++) {
            if (mask >> place & 1) {
                shuffles.compact[mask][taken] = place;
                shuffles.spread[mask][place] = taken;
                taken++;
            }
        }
    }
}

static size_t plane_size(size_t count) { return divide_up(count, 8); }
static size_t centre_count(size_t count) { return divide_up(count, CENTRED_WORDS); }
static size_t symbol_count(unsigned bits) { return (1u << bits) - 1; }

/* The mask of the first `length` bytes, from 1 to 64. */
INLINED uint64_t mask_of_first(size_t length) { return UINT64_MAX >> (64 - length); }

/* The bits of a plane for `length` symbols, from number `first` on, which is a multiple of 8. */
INLINED uint64_t read_bits(const uint8_t *plane, size_t first, size_t length) {
    uint64_t mask = 0;
    memcpy(&mask, plane + first / 8, plane_size(length));
    return mask;
}

/* Fetches what is upcoming, at the pace of a loop that has come to symbol `first`. A faster pace would stall it. */
INLINED void fetch_ahead(uintptr_t upcoming, size_t first) {
    for (size_t offset = 0; offset < FETCHED_PER_SYMBOL * VECTOR_SIZE; offset += CACHE_LINE) {
        __builtin_prefetch((const void *)(upcoming + FETCHED_PER_SYMBOL * first + offset));
    }
}

/* ---- Centres ---- */

INLINED uint8_t mean_of(const uint8_t *symbols, size_t length) {
    uint16_t sum = 0;
    for (size_t i = 0; i < length; i++) {
        sum += symbols[i];
    }
    return (uint8_t)((sum + length / 2) / length);
}

/* Makes each centre the mean of its symbols. */
void find_centres(struct workspace *work, size_t count) {
    size_t first = 0;
    for (; first + CENTRED_WORDS <= count; first += CENTRED_WORDS) {
        work->centres[first / CENTRED_WORDS] = mean_of(work->symbols + first, CENTRED_WORDS);
    }
    if (first < count) {
        work->centres[first / CENTRED_WORDS] = mean_of(work->symbols + first, count - first);
    }
}

/* Adds `sign` times its centre to each symbol. */
static void shift_by_centres(uint8_t *symbols, size_t count, const uint8_t *centres, int sign) {
    for (size_t group = 0; group < centre_count(count); group++) {
        uint8_t shift = (uint8_t)(sign * centres[group]);
        for (size_t i = 0; i < CENTRED_WORDS; i++) {
            symbols[group * CENTRED_WORDS + i] += shift;
        }
    }
}

/* ---- Encoding ---- */

/* Codes `length` symbols from number `first` on. Writes those that escape to `escaped`, and returns how many. */
INLINED size_t pack_vector(struct tier tier, const uint8_t *symbols, size_t first, size_t length, uint8_t *planes,
                           size_t stride, uint8_t *escaped) {
    byte_vector bytes = load(symbols + first);
    uint64_t escapes = mask_of_first(length);
    for (unsigned bit = 0; bit < tier.bits; bit++) {
        byte_vector has_bit = {0};
        for (unsigned code = 1; code < 1u << tier.bits; code++) {
            if (code >> bit & 1) {
                has_bit |= (byte_vector)(bytes == tier.symbols[code]);
            }
        }
        uint64_t mask = mask_of(has_bit) & mask_of_first(length);
        memcpy(planes + bit * stride + first / 8, &mask, plane_size(length));
        escapes &= ~mask;
    }
    compact(escaped, symbols + first, escapes);
    return count_bits(escapes);
}

INLINED size_t pack(struct tier tier, unsigned bits, uint8_t *symbols, size_t count, uint8_t *planes,
                    uintptr_t upcoming) {
    tier.bits = bits;
    size_t escaped = 0;
    size_t first = 0;
    for (; first + VECTOR_SIZE <= count; first += VECTOR_SIZE) {
        escaped += pack_vector(tier, symbols, first, VECTOR_SIZE, planes, plane_size(count), symbols + escaped);
        fetch_ahead(upcoming, first);
    }
    if (first < count) {
        escaped += pack_vector(tier, symbols, first, count - first, planes, plane_size(count), symbols + escaped);
    }
    return escaped;
}

/* Writes a tier's planes, moves the symbols that escape to the front of `symbols`, and returns how many they are. */
static size_t pack_tier(struct tier tier, uint8_t *symbols, size_t count, uint8_t *planes, uintptr_t upcoming) {
    switch (tier.bits) {
    case 1: return pack(tier, 1, symbols, count, planes, upcoming);
    case 2: return pack(tier, 2, symbols, count, planes, upcoming);
    default: return pack(tier, 3, symbols, count, planes, upcoming);
    }
}

/* Codes the workspace's symbols, and uses them up. Returns the size of the lane, or 0 if it would exceed `room`. */
size_t encode_tiers(const struct tiered_code *code, struct workspace *work, size_t count, uint8_t *out, size_t room) {
    size_t centres = code->is_centred ? centre_count(count) : 0;
    size_t size = CODE_HEADER_SIZE + centres;
    if (size > room) {
        return 0;
    }
    out[0] = code->is_centred;
    out[1] = (uint8_t)code->tier_count;
    if (code->is_centred) {
        memcpy(out + CODE_HEADER_SIZE, work->centres, centres);
        shift_by_centres(work->symbols, count, work->centres, -1);
    }

    for (unsigned index = 0; index < code->tier_count; index++) {
        struct tier tier = code->tiers[index];
        size_t planes_start = size + 1 + symbol_count(tier.bits);
        size_t end = planes_start + tier.bits * plane_size(count);
        if (end > room) {
            return 0;
        }
        out[size] = (uint8_t)tier.bits;
        memcpy(out + size + 1, tier.symbols + 1, symbol_count(tier.bits));
        size_t escaped = pack_tier(tier, work->symbols, count, out + planes_start, work->upcoming);
        work->upcoming += FETCHED_PER_SYMBOL * count;
        count = escaped;
        size = end;
    }

    bool are_equal = count > 1 && memcmp(work->symbols, work->symbols + 1, count - 1) == 0;
    if (are_equal) {
        count = 1;
    }
    if (size + count > room) {
        return 0;
    }
    memcpy(out + size, work->symbols, count);
    return size + count;
}

/* Codes any lane of bytes, as well as it can. Returns its size, or 0 if that would exceed `room`. */
EXPORTED size_t encode_lane(const uint8_t *lane, size_t count, uint8_t *out, size_t room, struct workspace *work) {
    struct tiered_code code;
    memcpy(work->symbols, lane, count);
    if (choose_code_exactly(work, count, &code) / 8 > room) {
        return 0;
    }
    return encode_tiers(&code, work, count, out, room);
}

/* ---- Decoding ---- */

/* A tier as it lies in a lane. */
struct stored_tier {
    struct tier tier;
    const uint8_t *planes;
    size_t count;   /* Of its codes. */
    size_t escaped; /* How many of them are escapes. */
};

INLINED uint64_t escapes_of(const struct stored_tier *stored, unsigned bits, size_t first, size_t length) {
    uint64_t escapes = mask_of_first(length);
    for (unsigned bit = 0; bit < bits; bit++) {
        escapes &= ~read_bits(stored->planes + bit * plane_size(stored->count), first, length);
    }
    return escapes;
}

INLINED size_t count_escapes(const struct stored_tier *stored, unsigned bits) {
    size_t escaped = 0;
    size_t first = 0;
    for (; first + 64 <= stored->count; first += 64) {
        escaped += count_bits(escapes_of(stored, bits, first, 64));
    }
    if (first < stored->count) {
        escaped += count_bits(escapes_of(stored, bits, first, stored->count - first));
    }
    return escaped;
}

static size_t count_tier_escapes(const struct stored_tier *stored) {
    switch (stored->tier.bits) {
    case 1: return count_escapes(stored, 1);
    case 2: return count_escapes(stored, 2);
    default: return count_escapes(stored, 3);
    }
}

/* Decodes `length` symbols from number `first` on. Takes those that escaped from `escaped`, and returns how many. */
INLINED size_t unpack_vector(const struct stored_tier *stored, unsigned bits, uint8_t *symbols, size_t first,
                             size_t length, const uint8_t *escaped) {
    uint64_t escapes = escapes_of(stored, bits, first, length);
    /* What each code would mean. Each bit of the real codes then picks one of every two. */
    byte_vector meanings[1 << MAX_TIER_BITS];
    meanings[0] = spread(escaped, escapes);
    for (unsigned code = 1; code < 1u << bits; code++) {
        meanings[code] = (byte_vector){0} + stored->tier.symbols[code];
    }
    for (unsigned bit = bits; bit-- > 0;) {
        byte_vector has_bit = selection_of(read_bits(stored->planes + bit * plane_size(stored->count), first, length));
        for (unsigned code = 0; code < 1u << bit; code++) {
            meanings[code] ^= has_bit & (meanings[code] ^ meanings[code + (1u << bit)]);
        }
    }
    store(symbols + first, meanings[0]);
    return count_bits(escapes);
}

INLINED void unpack(struct stored_tier stored, unsigned bits, uint8_t *end, uintptr_t upcoming) {
    uint8_t *symbols = end - stored.count;
    const uint8_t *escaped = end - stored.escaped;
    size_t first = 0;
    for (; first + VECTOR_SIZE <= stored.count; first += VECTOR_SIZE) {
        escaped += unpack_vector(&stored, bits, symbols, first, VECTOR_SIZE, escaped);
        fetch_ahead(upcoming, first);
    }
    if (first < stored.count) {
        unpack_vector(&stored, bits, symbols, first, stored.count - first, escaped);
    }
}

/* Replaces the symbols that escaped from a tier by all of its symbols. Both end at `end`, so that the writing never
 * overtakes the reading. */
static void unpack_tier(struct stored_tier stored, uint8_t *end, uintptr_t upcoming) {
    switch (stored.tier.bits) {
    case 1: unpack(stored, 1, end, upcoming); break;
    case 2: unpack(stored, 2, end, upcoming); break;
    default: unpack(stored, 3, end, upcoming);
    }
}

/* The part of a lane that has not been read yet. */
struct reader {
    const uint8_t *next;
    size_t left;
};

/* The next `size` bytes, or NULL if the lane has fewer. All that the decoder reads has come through here. */
static const uint8_t *take(struct reader *reader, size_t size) {
    if (size > reader->left) {
        return NULL;
    }
    reader->next += size;
    reader->left -= size;
    return reader->next - size;
}

static bool take_tier(struct reader *reader, size_t count, struct stored_tier *stored) {
    const uint8_t *bits = take(reader, 1);
    if (!bits || *bits < 1 || *bits > MAX_TIER_BITS) {
        return false;
    }
    *stored = (struct stored_tier){.tier.bits = *bits, .count = count};
    const uint8_t *symbols = take(reader, symbol_count(stored->tier.bits));
    stored->planes = take(reader, stored->tier.bits * plane_size(count));
    if (!symbols || !stored->planes) {
        return false;
    }
    memcpy(stored->tier.symbols + 1, symbols, symbol_count(stored->tier.bits));
    stored->escaped = count_tier_escapes(stored);
    return true;
}

/* Decodes a lane of `count` bytes, at most MAX_CHUNK_SIZE, into the workspace. Returns false if it is malformed. */
EXPORTED bool decode_tiers(const uint8_t *lane, size_t size, struct workspace *work, size_t count) {
    struct reader reader = {lane, size};
    const uint8_t *header = take(&reader, CODE_HEADER_SIZE);
    if (!header || header[0] > 1 || header[1] > MAX_TIERS) {
        return false;
    }
    bool is_centred = header[0];
    unsigned tier_count = header[1];
    const uint8_t *centres = take(&reader, is_centred ? centre_count(count) : 0);
    if (!centres) {
        return false;
    }

    struct stored_tier tiers[MAX_TIERS];
    size_t escaped = count;
    for (unsigned index = 0; index < tier_count; index++) {
        if (!take_tier(&reader, escaped, &tiers[index])) {
            return false;
        }
        escaped = tiers[index].escaped;
    }

    uint8_t *end = work->symbols + count;
    if (reader.left == escaped) {
        memcpy(end - escaped, reader.next, escaped);
    } else if (reader.left == 1 && escaped > 1) {
        memset(end - escaped, *reader.next, escaped);
    } else {
        return false;
    }
    for (unsigned index = tier_count; index-- > 0;) {
        unpack_tier(tiers[index], end, work->upcoming);
        work->upcoming += FETCHED_PER_SYMBOL * tiers[index].count;
    }
    if (is_centred) {
        shift_by_centres(work->symbols, count, centres, +1);
    }
    return true;
}
