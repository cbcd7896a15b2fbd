/* Deciding from samples how to cut and code a chunk. A poor choice costs size, and never loses a bit. */

#include "kernel.h"

#define MAX_PLANES 8
#define SAMPLED_WORDS 1024   /* About so many words decide the cut, */
#define SAMPLED_SYMBOLS 2048 /* and about so many the code. */
#define QUICK_TIERS 4        /* From a sample, it is not worth looking for more tiers than this. */
#define WORST_BITS 6         /* Exponents that take more than this are left to zstd. */

/* To find repeats, so many words are compared, at so many places, which lie so far apart. */
#define PROBED_WORDS 8
#define PROBES 64
#define PROBE_DISTANCE 256

/* An odd stride does not fall into step with rows, whose lengths are mostly powers of two. */
static size_t stride_for(size_t count, size_t samples) { return count / samples | 1; }

/* Samples every `stride`th word of `width` bytes, and adds to pairs[plane] the number of pairs of sampled words that
 * are equal in that plane. */
EXPORTED void count_pairs(size_t words, const uint8_t *raw, size_t width, size_t stride, uint64_t *restrict pairs) {
    for (size_t plane = 0; plane < width; plane++) {
        uint32_t seen[BYTE_VALUES] = {0};
        for (size_t i = 0; i < words; i += stride) {
            /* This byte makes a pair with each equal one before it. */
            pairs[plane] += seen[raw[i * width + plane]]++;
        }
    }
}

/* Whether the words in the middle of a chunk come again soon, at a round distance, as where rows repeat. */
static bool seems_to_repeat(const uint8_t *raw, size_t words, size_t width) {
    size_t middle = words / 2;
    size_t stop = smaller(words - PROBED_WORDS, middle + PROBES * PROBE_DISTANCE);
    for (size_t i = middle + PROBE_DISTANCE; i <= stop; i += PROBE_DISTANCE) {
        if (memcmp(raw + middle * width, raw + i * width, PROBED_WORDS * width) == 0) {
            return true;
        }
    }
    return false;
}

/* Chooses the cut for words of `cut->width`. Returns false if they repeat, or if their mantissas are not noise, as
 * where many are zero: zstd does better then. The test for noise is that of lanes.py. */
bool choose_cut(const uint8_t *raw, size_t words, struct cut *cut) {
    size_t width = cut->width;
    size_t stride = stride_for(words, SAMPLED_WORDS);
    size_t sampled = divide_up(words, stride);
    size_t negative = 0;
    uint8_t low_bits = 0;
    for (size_t i = 0; i < words; i += stride) {
        const uint8_t *word = raw + i * width;
        negative += word[width - 1] >> 7;
        low_bits |= word[0] | word[1];
    }
    /* A sign that hardly varies stays in the top byte, where it costs nothing. */
    cut->is_rotated = smaller(negative, sampled - negative) > sampled / 32;
    cut->low_is_zero = width == 4 && low_bits == 0;

    uint64_t pairs[MAX_PLANES] = {0};
    count_pairs(words, raw, width, stride, pairs);
    uint64_t all_pairs = sampled * (sampled - 1) / 2;
    uint64_t most_pairs_in_noise = all_pairs * 5 / 4 / BYTE_VALUES;
    for (size_t plane = cut->low_is_zero ? 2 : 0; plane < width - 1; plane++) {
        if (pairs[plane] > most_pairs_in_noise) {
            return false;
        }
    }
    return !seems_to_repeat(raw, words, width);
}

/* The byte values from the most frequent down, and how often each was sampled. */
struct ranking {
    uint8_t symbols[BYTE_VALUES];
    uint32_t counts[BYTE_VALUES];
    bool is_exact; /* Whether the sample was the whole lane. */
};

static void rank(const uint32_t counts[BYTE_VALUES], struct ranking *ranking) {
    size_t ranked = 0;
    for (size_t symbol = 0; symbol < BYTE_VALUES; symbol++) {
        if (counts[symbol]) {
            size_t place = ranked++;
            for (; place > 0 && counts[ranking->symbols[place - 1]] < counts[symbol]; place--) {
                ranking->symbols[place] = ranking->symbols[place - 1];
            }
            ranking->symbols[place] = (uint8_t)symbol;
        }
    }
    for (size_t symbol = 0; symbol < BYTE_VALUES; symbol++) {
        if (!counts[symbol]) {
            ranking->symbols[ranked++] = (uint8_t)symbol;
        }
    }
    for (size_t place = 0; place < BYTE_VALUES; place++) {
        ranking->counts[place] = counts[ranking->symbols[place]];
    }
}

/* Adds the best further tiers to `code`, for the symbols from `place` on, which were sampled `remaining` times.
 * Returns the bits that those samples then take. */
static size_t add_best_tiers(const struct ranking *ranking, size_t place, size_t remaining, struct tiered_code *code) {
    struct tiered_code best = *code;
    /* With no further tier they take a byte each, or one in all if they are equal. Only an exact count shows that. */
    bool are_equal = ranking->is_exact && remaining == ranking->counts[place];
    size_t fewest_bits = are_equal ? 0 : 8 * remaining;
    unsigned most_tiers = ranking->is_exact ? MAX_TIERS : QUICK_TIERS;
    for (unsigned bits = 1; bits <= MAX_TIER_BITS && code->tier_count < most_tiers && fewest_bits; bits++) {
        struct tiered_code tried = *code;
        struct tier *tier = &tried.tiers[tried.tier_count++];
        tier->bits = bits;
        size_t next_place = place;
        size_t escaped = remaining;
        for (unsigned number = 1; number < 1u << bits; number++) {
            tier->symbols[number] = ranking->symbols[next_place];
            escaped -= ranking->counts[next_place];
            next_place++;
        }
        size_t total_bits = bits * remaining + add_best_tiers(ranking, next_place, escaped, &tried);
        if (total_bits < fewest_bits) {
            fewest_bits = total_bits;
            best = tried;
        }
    }
    *code = best;
    return fewest_bits;
}

/* Chooses the code for the workspace's symbols from a sample, given their centres. Returns false if all are poor. */
bool choose_code_by_sample(const struct workspace *work, size_t count, struct tiered_code *code) {
    size_t stride = stride_for(count, SAMPLED_SYMBOLS);
    size_t sampled = divide_up(count, stride);
    uint32_t plain_counts[BYTE_VALUES] = {0};
    uint32_t centred_counts[BYTE_VALUES] = {0};
    for (size_t i = 0; i < count; i += stride) {
        plain_counts[work->symbols[i]]++;
        centred_counts[(uint8_t)(work->symbols[i] - work->centres[i / CENTRED_WORDS])]++;
    }

    struct ranking ranking = {.is_exact = false};
    struct tiered_code plain = {.is_centred = false};
    rank(plain_counts, &ranking);
    size_t plain_bits = add_best_tiers(&ranking, 0, sampled, &plain);

    struct tiered_code centred = {.is_centred = true};
    rank(centred_counts, &ranking);
    size_t centred_bits = add_best_tiers(&ranking, 0, sampled, &centred) + 8 * sampled / CENTRED_WORDS;

    *code = centred_bits < plain_bits ? centred : plain;
    return smaller(centred_bits, plain_bits) <= WORST_BITS * sampled;
}

/* Chooses the best code without centres for the workspace's symbols, from all of them. Returns its size in bits. */
size_t choose_code_exactly(const struct workspace *work, size_t count, struct tiered_code *code) {
    /* Neighbours are often equal. With a table each, they need not wait for one another's counts. */
    uint32_t counts[8][BYTE_VALUES] = {{0}};
    for (size_t i = 0; i < count; i++) {
        counts[i % 8][work->symbols[i]]++;
    }
    for (size_t table = 1; table < 8; table++) {
        for (size_t symbol = 0; symbol < BYTE_VALUES; symbol++) {
            counts[0][symbol] += counts[table][symbol];
        }
    }

    struct ranking ranking = {.is_exact = true};
    rank(counts[0], &ranking);
    *code = (struct tiered_code){.is_centred = false};
    return add_best_tiers(&ranking, 0, count, code);
}
