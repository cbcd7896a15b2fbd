/* The AVX-512 instructions that the kernel uses, in plain C. With this folder on the include path, the kernel's code
 * for vectors of 64 bytes runs on any processor. */

#pragma once

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef uint8_t __m512i __attribute__((vector_size(64)));
typedef uint64_t model_numbers __attribute__((vector_size(64)));

static inline uint64_t _mm512_movepi8_mask(__m512i bytes) {
    uint64_t mask = 0;
    for (int i = 0; i < 64; i++) mask |= (uint64_t)(bytes[i] >> 7) << i;
    return mask;
}

static inline __m512i _mm512_movm_epi8(uint64_t mask) {
    __m512i result = {0};
    for (int i = 0; i < 64; i++) result[i] = mask >> i & 1 ? 0xFF : 0;
    return result;
}

static inline __m512i _mm512_maskz_compress_epi8(uint64_t mask, __m512i bytes) {
    __m512i result = {0};
    for (int i = 0, taken = 0; i < 64; i++) {
        if (mask >> i & 1) result[taken++] = bytes[i];
    }
    return result;
}

static inline __m512i _mm512_maskz_expand_epi8(uint64_t mask, __m512i bytes) {
    __m512i result = {0};
    for (int i = 0, taken = 0; i < 64; i++) {
        if (mask >> i & 1) result[i] = bytes[taken++];
    }
    return result;
}

static inline __m512i _mm512_mul_epu32(__m512i a, __m512i b) {
    return (__m512i)(((model_numbers)a & UINT32_MAX) * ((model_numbers)b & UINT32_MAX));
}

static inline void _mm512_stream_si512(void *out, __m512i bytes) {
    if ((uintptr_t)out % 64) abort(); /* As the processor would fault. */
    memcpy(out, &bytes, 64);
}

static inline void _mm_sfence(void) {}
