/* XXH3-128, with no seed, of more than 240 bytes. The constants are those of its specification.
 *
 * The xxhash package has no interface for C callers, and to call it from Python would take the GIL for each chunk.
 */

#include "vectors.h"

#define STRIPE_SIZE 64
#define STRIPES_IN_BLOCK 16
#define BLOCK_SIZE (STRIPE_SIZE * STRIPES_IN_BLOCK)
#define ACCUMULATORS 8
#define VECTORS_IN_STRIPE (STRIPE_SIZE / VECTOR_SIZE)

#define PRIME32_1 0x9E3779B1u
#define PRIME32_2 0x85EBCA77u
#define PRIME32_3 0xC2B2AE3Du
#define PRIME64_1 0x9E3779B185EBCA87u
#define PRIME64_2 0xC2B2AE3D27D4EB4Fu
#define PRIME64_3 0x165667B19E3779F9u
#define PRIME64_4 0x85EBCA77C2B2AE63u
#define PRIME64_5 0x27D4EB2F165667C5u
#define AVALANCHE_PRIME 0x165667919E3779F9u

static const uint64_t SECRET[24] = {
    0xBE4BA423396CFEB8, 0x1CAD21F72C81017C, 0xDB979083E96DD4DE, 0x1F67B3B7A4A44072,
    0x78E5C0CC4EE679CB, 0x2172FFCC7DD05A82, 0x8E2443F7744608B8, 0x4C263A81E69035E0,
    0xCB00C391BB52283C, 0xA32E531B8B65D088, 0x4EF90DA297486471, 0xD8ACDEA946EF1938,
    0x3F349CE33F76FAA8, 0x1D4F0BC7C7BBDCF9, 0x3159B4CD4BE0518A, 0x647378D9C97E9FC8,
    0xC3EBD33483ACC5EA, 0xEB6313FAFFA081C5, 0x49DAF0B751DD0D17, 0x9E68D429265516D3,
    0xFCA1477D58BE162B, 0xCE31D07AD1B8F88F, 0x280416958F3ACB45, 0x7E404BBBCAFBD7AF,
};

/* The bytes of the secret at which the keys of the later stages begin. */
#define SCRAMBLE_KEY 128
#define LAST_STRIPE_KEY 121
#define LOWER_HALF_KEY 11
#define UPPER_HALF_KEY 117

static const uint8_t *key_at(size_t offset) { return (const uint8_t *)SECRET + offset; }

/* Adds `count` stripes to the accumulators. The key moves on by 8 bytes with each. */
INLINED void add_stripes(uint64_t *accumulators, const uint8_t *data, size_t count, const uint8_t *key) {
    number_vector products[VECTORS_IN_STRIPE] = {0};
    number_vector sums[VECTORS_IN_STRIPE] = {0};
    for (size_t stripe = 0; stripe < count; stripe++) {
        for (size_t part = 0; part < VECTORS_IN_STRIPE; part++) {
            byte_vector bytes = load(data + stripe * STRIPE_SIZE + part * VECTOR_SIZE);
            byte_vector keyed = bytes ^ load(key + stripe * 8 + part * VECTOR_SIZE);
            products[part] += multiply_halves((number_vector)keyed);
            sums[part] += (number_vector)bytes;
        }
    }
    /* An accumulator gets the products of its own numbers, and the sum of its neighbour's. */
    for (size_t index = 0; index < ACCUMULATORS; index++) {
        size_t part = index / (VECTOR_SIZE / 8);
        size_t number = index % (VECTOR_SIZE / 8);
        accumulators[index] += products[part][number] + sums[part][number ^ 1];
    }
}

INLINED void scramble(uint64_t *accumulators) {
    for (size_t index = 0; index < ACCUMULATORS; index++) {
        uint64_t mixed = accumulators[index] ^ accumulators[index] >> 47;
        accumulators[index] = (mixed ^ load_number(key_at(SCRAMBLE_KEY + 8 * index))) * PRIME32_1;
    }
}

/* One half of the hash. */
static uint64_t merge(const uint64_t *accumulators, const uint8_t *key, uint64_t hash) {
    for (size_t index = 0; index < ACCUMULATORS; index += 2) {
        __uint128_t product = accumulators[index] ^ load_number(key + 8 * index);
        product *= accumulators[index + 1] ^ load_number(key + 8 * index + 8);
        hash += (uint64_t)product ^ (uint64_t)(product >> 64);
    }
    hash ^= hash >> 37;
    hash *= AVALANCHE_PRIME;
    return hash ^ hash >> 32;
}

static void write_hexadecimal(uint64_t number, char digits[16]) {
    for (int index = 0; index < 16; index++) {
        digits[index] = "0123456789abcdef"[number >> (60 - 4 * index) & 15];
    }
}

void checksum(const uint8_t *data, size_t size, char digits[CHECKSUM_DIGITS]) {
    uint64_t accumulators[ACCUMULATORS] = {
        PRIME32_3, PRIME64_1, PRIME64_2, PRIME64_3, PRIME64_4, PRIME32_2, PRIME64_5, PRIME32_1,
    };
    size_t done = 0;
    for (; size - done > BLOCK_SIZE; done += BLOCK_SIZE) {
        add_stripes(accumulators, data + done, STRIPES_IN_BLOCK, key_at(0));
        scramble(accumulators);
    }
    add_stripes(accumulators, data + done, (size - done - 1) / STRIPE_SIZE, key_at(0));
    add_stripes(accumulators, data + size - STRIPE_SIZE, 1, key_at(LAST_STRIPE_KEY));

    write_hexadecimal(merge(accumulators, key_at(UPPER_HALF_KEY), ~(size * PRIME64_2)), digits);
    write_hexadecimal(merge(accumulators, key_at(LOWER_HALF_KEY), size * PRIME64_1), digits + 16);
}
