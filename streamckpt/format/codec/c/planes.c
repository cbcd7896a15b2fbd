/* Cutting 16-bit and 32-bit words into lanes, and joining them again. The compiler vectorizes these loops.
 *
 * The lanes are `low` (16 bits, of 32-bit words only), `middle` and `top`. No buffer overlaps another, and each may
 * have any alignment. The callers check the sizes.
 */

#include "kernel.h"

INLINED uint16_t load_half(const uint8_t *in) {
    uint16_t half;
    memcpy(&half, in, 2);
    return half;
}

INLINED uint16_t rotate_left(uint16_t half) { return (uint16_t)(half << 1) | half >> 15; }
INLINED uint16_t rotate_right(uint16_t half) { return half >> 1 | (uint16_t)(half << 15); }

INLINED bool split(struct cut cut, size_t words, const uint8_t *restrict raw, uint8_t *restrict low,
                   uint8_t *restrict middle, uint8_t *restrict top) {
    uint16_t dropped_bits = 0;
    for (size_t i = 0; i < words; i++) {
        if (cut.low_is_zero) {
            dropped_bits |= load_half(raw + 4 * i);
        } else if (cut.width == 4) {
            uint16_t lower = load_half(raw + 4 * i);
            memcpy(low + 2 * i, &lower, 2);
        }
        uint16_t upper = load_half(raw + cut.width * i + cut.width - 2);
        if (cut.is_rotated) {
            upper = rotate_left(upper);
        }
        middle[i] = (uint8_t)upper;
        top[i] = upper >> 8;
    }
    return dropped_bits == 0;
}

INLINED void join(struct cut cut, size_t words, uint8_t *restrict raw, const uint8_t *restrict low,
                  const uint8_t *restrict middle, const uint8_t *restrict top) {
    for (size_t i = 0; i < words; i++) {
        if (cut.width == 4) {
            uint16_t lower = cut.low_is_zero ? 0 : load_half(low + 2 * i);
            memcpy(raw + 4 * i, &lower, 2);
        }
        uint16_t upper = (uint16_t)(middle[i] | top[i] << 8);
        if (cut.is_rotated) {
            upper = rotate_right(upper);
        }
        memcpy(raw + cut.width * i + cut.width - 2, &upper, 2);
    }
}

/* Calls `loop` with `cut` as a constant, so that the compiler makes one loop without branches for each cut. */
#define WITH_ROTATION(loop, width, low_is_zero, ...)                              \
    (cut.is_rotated ? loop((struct cut){width, true, low_is_zero}, __VA_ARGS__) \
                    : loop((struct cut){width, false, low_is_zero}, __VA_ARGS__))
#define WITH_CONSTANT_CUT(loop, ...)                               \
    (cut.width == 2    ? WITH_ROTATION(loop, 2, false, __VA_ARGS__) \
     : cut.low_is_zero ? WITH_ROTATION(loop, 4, true, __VA_ARGS__)  \
                       : WITH_ROTATION(loop, 4, false, __VA_ARGS__))

/* Returns false if the cut takes the lower halves for zero, and one is not. */
EXPORTED bool split_words(struct cut cut, size_t words, const uint8_t *raw, uint8_t *low, uint8_t *middle,
                          uint8_t *top) {
    return WITH_CONSTANT_CUT(split, words, raw, low, middle, top);
}

EXPORTED void join_words(struct cut cut, size_t words, uint8_t *raw, const uint8_t *low, const uint8_t *middle,
                         const uint8_t *top) {
    WITH_CONSTANT_CUT(join, words, raw, low, middle, top);
}
