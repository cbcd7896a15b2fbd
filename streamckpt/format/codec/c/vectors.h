/* The operations that differ between instruction sets. All other code uses the compiler's generic vectors.
 *
 * A vector has VECTOR_SIZE bytes. A selection is a vector whose bytes are all ones or all zeros, and a mask is the same
 * as an integer with one bit for each byte.
 *
 *   mask_of(selection)             its mask
 *   selection_of(mask)             its selection
 *   compact(out, in, mask)         writes the bytes of the vector at `in` that `mask` has, end to end
 *   spread(in, mask)               the reverse: the bytes from `in` where `mask` says, and zeros elsewhere
 *   multiply_halves(numbers)       the lower 32 bits of each number times its upper 32 bits
 *   store_past_cache(out, bytes)   a store to an aligned address that is not about to be read
 *   end_stores_past_cache()        makes those stores visible to other threads
 *
 * `compact` and `spread` may touch a whole vector's length of memory, whatever the mask. `out` may be `in`,
 * or lie before it.
 */

#pragma once

#include "kernel.h"

#if defined(KERNEL_AVX512)
#define VECTOR_SIZE 64
#elif defined(KERNEL_AVX2)
#define VECTOR_SIZE 32
#else
#define VECTOR_SIZE 16
#endif

typedef uint8_t byte_vector __attribute__((vector_size(VECTOR_SIZE)));
typedef uint64_t number_vector __attribute__((vector_size(VECTOR_SIZE)));

#define EACH_BYTES_BIT 0x8040201008040201u /* Byte k of this number has bit k. */

INLINED byte_vector load(const uint8_t *in) {
    byte_vector bytes;
    memcpy(&bytes, in, VECTOR_SIZE);
    return bytes;
}

INLINED void store(uint8_t *out, byte_vector bytes) { memcpy(out, &bytes, VECTOR_SIZE); }

INLINED uint64_t load_number(const uint8_t *in) {
    uint64_t number;
    memcpy(&number, in, sizeof number);
    return number;
}

INLINED size_t count_bits(uint64_t mask) { return (size_t)__builtin_popcountll(mask); }

/* AVX2 and NEON compact and spread 8 bytes at a time, by shuffles that tiers.c works out for each mask of 8 bits. */
struct shuffles {
    uint8_t compact[BYTE_VALUES][8];
    uint8_t spread[BYTE_VALUES][8];
};
extern struct shuffles shuffles;
#define NO_BYTE 0x80 /* In a shuffle, this gives a zero. */

#if defined(KERNEL_AVX512) /* -------------------------------------------------------------------------------------- */
#include <immintrin.h>

INLINED uint64_t mask_of(byte_vector selection) { return _mm512_movepi8_mask((__m512i)selection); }

INLINED byte_vector selection_of(uint64_t mask) { return (byte_vector)_mm512_movm_epi8(mask); }

INLINED void compact(uint8_t *out, const uint8_t *in, uint64_t mask) {
    store(out, (byte_vector)_mm512_maskz_compress_epi8(mask, (__m512i)load(in)));
}

INLINED byte_vector spread(const uint8_t *in, uint64_t mask) {
    return (byte_vector)_mm512_maskz_expand_epi8(mask, (__m512i)load(in));
}

INLINED number_vector multiply_halves(number_vector numbers) {
    return (number_vector)_mm512_mul_epu32((__m512i)numbers, (__m512i)(numbers >> 32));
}

INLINED void store_past_cache(uint8_t *out, byte_vector bytes) { _mm512_stream_si512((void *)out, (__m512i)bytes); }

INLINED void end_stores_past_cache(void) { _mm_sfence(); }

#elif defined(KERNEL_AVX2) /* -------------------------------------------------------------------------------------- */
#include <immintrin.h>

INLINED uint64_t mask_of(byte_vector selection) { return (uint32_t)_mm256_movemask_epi8((__m256i)selection); }

INLINED byte_vector selection_of(uint64_t mask) {
    const number_vector byte_of_mask = {0, 0x0101010101010101, 0x0202020202020202, 0x0303030303030303};
    const byte_vector bit = (byte_vector)((number_vector){0} + EACH_BYTES_BIT);
    byte_vector bytes = (byte_vector)_mm256_shuffle_epi8(_mm256_set1_epi32((int)mask), (__m256i)byte_of_mask);
    return (byte_vector)((bytes & bit) == bit);
}

INLINED __m128i shuffle_eight(const uint8_t *in, const uint8_t *shuffle) {
    return _mm_shuffle_epi8(_mm_loadl_epi64((const void *)in), _mm_loadl_epi64((const void *)shuffle));
}

INLINED void compact(uint8_t *out, const uint8_t *in, uint64_t mask) {
    for (int first = 0; first < VECTOR_SIZE; first += 8) {
        uint8_t part = (uint8_t)(mask >> first);
        _mm_storel_epi64((void *)out, shuffle_eight(in + first, shuffles.compact[part]));
        out += count_bits(part);
    }
}

INLINED byte_vector spread(const uint8_t *in, uint64_t mask) {
    __m128i parts[4];
    for (int index = 0; index < 4; index++) {
        uint8_t part = (uint8_t)(mask >> 8 * index);
        parts[index] = shuffle_eight(in, shuffles.spread[part]);
        in += count_bits(part);
    }
    __m128i lower = _mm_unpacklo_epi64(parts[0], parts[1]);
    __m128i upper = _mm_unpacklo_epi64(parts[2], parts[3]);
    return (byte_vector)_mm256_set_m128i(upper, lower);
}

INLINED number_vector multiply_halves(number_vector numbers) {
    return (number_vector)_mm256_mul_epu32((__m256i)numbers, (__m256i)(numbers >> 32));
}

INLINED void store_past_cache(uint8_t *out, byte_vector bytes) { _mm256_stream_si256((void *)out, (__m256i)bytes); }

INLINED void end_stores_past_cache(void) { _mm_sfence(); }

#elif defined(KERNEL_NEON) /* -------------------------------------------------------------------------------------- */
#include <arm_neon.h>

INLINED uint64_t mask_of(byte_vector selection) {
    uint8x16_t bits = (uint8x16_t)((number_vector)selection & EACH_BYTES_BIT);
    return vaddv_u8(vget_low_u8(bits)) | (uint64_t)vaddv_u8(vget_high_u8(bits)) << 8;
}

INLINED byte_vector selection_of(uint64_t mask) {
    uint8x16_t bytes = vcombine_u8(vdup_n_u8((uint8_t)mask), vdup_n_u8((uint8_t)(mask >> 8)));
    return (byte_vector)vtstq_u8(bytes, vreinterpretq_u8_u64(vdupq_n_u64(EACH_BYTES_BIT)));
}

INLINED uint8x8_t shuffle_eight(const uint8_t *in, const uint8_t *shuffle) {
    return vtbl1_u8(vld1_u8(in), vld1_u8(shuffle));
}

INLINED void compact(uint8_t *out, const uint8_t *in, uint64_t mask) {
    vst1_u8(out, shuffle_eight(in, shuffles.compact[mask & 0xFF]));
    vst1_u8(out + count_bits(mask & 0xFF), shuffle_eight(in + 8, shuffles.compact[mask >> 8]));
}

INLINED byte_vector spread(const uint8_t *in, uint64_t mask) {
    uint8x8_t lower = shuffle_eight(in, shuffles.spread[mask & 0xFF]);
    uint8x8_t upper = shuffle_eight(in + count_bits(mask & 0xFF), shuffles.spread[mask >> 8]);
    return (byte_vector)vcombine_u8(lower, upper);
}

INLINED number_vector multiply_halves(number_vector numbers) {
    return (number_vector)vmull_u32(vmovn_u64((uint64x2_t)numbers), vshrn_n_u64((uint64x2_t)numbers, 32));
}

INLINED void store_past_cache(uint8_t *out, byte_vector bytes) { store(out, bytes); }

INLINED void end_stores_past_cache(void) {}

#else /* Portable C ------------------------------------------------------------------------------------------------- */

#define EACH_BYTE 0x0101010101010101u

INLINED uint64_t mask_of(byte_vector selection) {
    /* The multiplication adds up the 8 bytes of a number in its top byte. */
    number_vector masks = ((number_vector)selection & EACH_BYTES_BIT) * EACH_BYTE >> 56;
    return masks[0] | masks[1] << 8;
}

INLINED byte_vector selection_of(uint64_t mask) {
    number_vector bytes = {(mask & 0xFF) * EACH_BYTE, (mask >> 8 & 0xFF) * EACH_BYTE};
    return (byte_vector)((byte_vector)(bytes & EACH_BYTES_BIT) != 0);
}

INLINED void compact(uint8_t *out, const uint8_t *in, uint64_t mask) {
    for (int index = 0; index < VECTOR_SIZE; index++) {
        *out = in[index];
        out += mask >> index & 1;
    }
}

INLINED byte_vector spread(const uint8_t *in, uint64_t mask) {
    number_vector bytes = {0};
    for (int index = 0; index < VECTOR_SIZE; index++) {
        bytes[index / 8] |= (uint64_t)*in << 8 * (index % 8);
        in += mask >> index & 1;
    }
    return (byte_vector)bytes & selection_of(mask);
}

INLINED number_vector multiply_halves(number_vector numbers) {
    number_vector lower = numbers & UINT32_MAX;
    return (number_vector){lower[0] * (numbers[0] >> 32), lower[1] * (numbers[1] >> 32)};
}

INLINED void store_past_cache(uint8_t *out, byte_vector bytes) { store(out, bytes); }

INLINED void end_stores_past_cache(void) {}

#endif
