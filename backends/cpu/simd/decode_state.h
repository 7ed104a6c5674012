/* The state of the common decode step, for a pair of vectors: the even and the odd channels of some words.
 * shift_planar and shift_interleaved give its columns as floats, and the next state as it is to be stored. */
#ifndef CS_DECODE_STATE_H
#define CS_DECODE_STATE_H

#include "vector.h"

enum { LAG = CS_DECODE_TAPS - 1, PAIR = 2 * LANES };

FORCE_INLINE void shift_planar(floats *even, floats *odd, words moved[LAG], const uint16_t *state,
                               int64_t step, words token, convstep_dtype dtype) {
  UNROLL
  for (int tap = 0; tap < LAG; tap++) {
    const words values = load(state + tap * step);
    even[tap] = widen_half(values, false, dtype);
    odd[tap] = widen_half(values, true, dtype);
    if (tap > 0)
      moved[tap - 1] = values;
  }
  moved[LAG - 1] = token;
}

/* For the channels a and b of a word, an interleaved state is (a0 a1) (a2 b0) (b1 b2). It moves on by one
 * element, and every third is then the token's: (a1 a2) (xa b1) (b2 xb). */

#if LANES == 8

/* AVX2 is slow to cross a vector's two pieces, and to blend under a mask in a register. So each piece takes
 * eight channels of its own, whose state is that piece of three vectors. Three has no factor in common with
 * the four words or the eight elements of a piece, so every third of them has a place of its own. */

/* Indices for shuffle_bytes that put one element of a piece in the upper half of a word, and zeros below. */
#define ELEMENT_BYTES(element) (0x0100U + 0x0202U * ((element) % 8))
#define RAISED(lane, first) (ELEMENT_BYTES(6 * (lane) + (first)) << 16 | 0x8080)
/* Place j of the next state belongs to channel 3 j + 2, modulo 8, in the one vector where it is a token's. */
#define TOKEN_PLACES(lane, unused) (ELEMENT_BYTES(6 * (lane) + 2) | ELEMENT_BYTES(6 * (lane) + 5) << 16)

FORCE_INLINE __m256i shuffle_bytes(__m256i value, words indices) {
  return _mm256_shuffle_epi8(value, (__m256i)indices);
}

FORCE_INLINE void shift_interleaved(floats *even, floats *odd, words moved[LAG], const uint16_t *state,
                                    words token, convstep_dtype dtype) {
  enum { ELEMENTS = 8, STEP = LAG * sizeof(piece) };
  const __m256i a = (__m256i)load_pieces((const char *)state, STEP, 2),
                b = (__m256i)load_pieces((const char *)(state + ELEMENTS), STEP, 2),
                c = (__m256i)load_pieces((const char *)(state + (ptrdiff_t)2 * ELEMENTS), STEP, 2);

  const __m256i spread = shuffle_bytes((__m256i)token, (words){EACH_LANE(TOKEN_PLACES, 0)});
  const __m256i next_a = _mm256_blend_epi16(_mm256_alignr_epi8(b, a, 2), spread, 0x24),
                next_b = _mm256_blend_epi16(_mm256_alignr_epi8(c, b, 2), spread, 0x49),
                next_c = _mm256_blend_epi16(_mm256_bsrli_epi128(c, 2), spread, 0x92);
  moved[0] = (words)_mm256_permute2x128_si256(next_a, next_b, 0x20);
  moved[1] = (words)_mm256_blend_epi32(next_c, next_a, 0xf0);
  moved[2] = (words)_mm256_permute2x128_si256(next_b, next_c, 0x31);

  const __m256i thirds[] = {_mm256_blend_epi32(_mm256_blend_epi32(a, b, 0x44), c, 0x22),
                            _mm256_blend_epi32(_mm256_blend_epi32(a, b, 0x99), c, 0x44),
                            _mm256_blend_epi32(_mm256_blend_epi32(a, b, 0x22), c, 0x99)};
  UNROLL
  for (int i = 0; i < 2 * LAG; i++) {
    const words raised = (words)shuffle_bytes(thirds[i / 2], (words){EACH_LANE(RAISED, i)});
    (i < LAG ? even : odd)[i % LAG] = dtype == CONVSTEP_BF16 ? (floats)raised : widen(raised, dtype);
  }
}

#else

/* Three and LANES have no common factor, so every third word of three vectors has a lane of its own:
 * two blends collect them, and one permutation puts them in order. */
#define BLEND_THIRDS(lane, vector_and_phase) (((vector_and_phase) + (lane)) % 3 ? (lane) : LANES + (lane))
#define SPREAD_OF(lane, phase) ((3 * (lane) + (phase)) % LANES)
#define THIRD_OF(v, phase)                                                                                   \
  SHUFFLE(words, SHUFFLE(words, (v)[0], (v)[1], EACH_LANE(BLEND_THIRDS, LANES + 3 - (phase))), (v)[2],       \
          EACH_LANE(BLEND_THIRDS, 2 * LANES + 3 - (phase)))
#define IN_ORDER(value, phase) SHUFFLE(words, value, value, EACH_LANE(SPREAD_OF, phase))

FORCE_INLINE void split_thirds(words v[3]) {
  const words first = THIRD_OF(v, 0), second = THIRD_OF(v, 1), third = THIRD_OF(v, 2);
  v[0] = IN_ORDER(first, 0);
  v[1] = IN_ORDER(second, 1);
  v[2] = IN_ORDER(third, 2);
}

/* The token's elements keep their half of a word. */
#define TOKEN_WORD(lane, index) (((index)*LANES + (lane)) / 3)
#define TOKEN_BITS(lane, index)                                                                              \
  (((index)*LANES + (lane)) % 3 == 0 ? 0 : ((index)*LANES + (lane)) % 3 == 1 ? 0xffff : -0x10000)
#define WITH_TOKEN(moved, token, index)                                                                      \
  choose((ints){EACH_LANE(TOKEN_BITS, index)}, SHUFFLE(words, token, token, EACH_LANE(TOKEN_WORD, index)),   \
         moved)
#define NEXT_LANE(lane, unused) (((lane) + 1) % LANES)

FORCE_INLINE void shift_interleaved(floats *even, floats *odd, words moved[LAG], const uint16_t *state,
                                    words token, convstep_dtype dtype) {
  words v[] = {load(state), load(state + PAIR), load(state + (ptrdiff_t)2 * PAIR)};
  moved[0] = WITH_TOKEN(load(state + 1), token, 0);
  moved[1] = WITH_TOKEN(load(state + PAIR + 1), token, 1);
  /* Loading this one from an element further on would pass the state's end. */
  moved[2] = WITH_TOKEN(v[2] >> 16 | SHUFFLE(words, v[2], v[2], EACH_LANE(NEXT_LANE, 0)) << 16, token, 2);
  split_thirds(v);
  UNROLL
  for (int tap = 0; tap < LAG; tap++) {
    even[tap] = widen_half(v[tap / 2], tap % 2, dtype);
    odd[tap] = widen_half(v[(LAG + tap) / 2], (LAG + tap) % 2, dtype);
  }
}

#endif
#endif
