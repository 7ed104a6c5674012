/* 12 pixels x 32 channels on vdpbf16ps, which multiplies a word's two channels at once. */
#include <immintrin.h>

#include "cpu.h"

enum { GRANULE = 4, PIXELS = 3 * GRANULE, VECTORS = 2, CHANNELS = 16 * VECTORS };

static inline __attribute__((always_inline)) void multiply_tile(cs_product m, int64_t first, int64_t pixels) {
  float *sums = m.sums + first * CHANNELS;
  const float *start = m.start ? m.start : sums;
  const int64_t start_step = m.start ? 0 : CHANNELS;
  __m512 held[PIXELS * VECTORS];
#pragma GCC unroll 24
  for (int64_t i = 0; i < pixels * VECTORS; i++)
    held[i] = _mm512_load_ps(start + i / VECTORS * start_step + i % VECTORS * 16);
  for (int step = 0; step < m.steps; step++) {
    const uint32_t *words = m.inputs + m.offsets[step] + first * CS_BLOCK_WORDS;
    const uint32_t *weights = m.weights + (ptrdiff_t)step * VECTORS * CS_SQUARE_WORDS;
    cs_prefetch_step(m.prefetcher);
    for (int word = 0; word < CS_BLOCK_WORDS; word++, weights += 16) {
      const __m512i low = _mm512_load_si512(weights), high = _mm512_load_si512(weights + CS_SQUARE_WORDS);
#pragma GCC unroll 12
      for (int64_t p = 0; p < pixels; p++) {
        const __m512i pair = _mm512_set1_epi32((int)words[p * CS_BLOCK_WORDS + word]);
        held[2 * p] = _mm512_dpbf16_ps(held[2 * p], (__m512bh)low, (__m512bh)pair);
        held[2 * p + 1] = _mm512_dpbf16_ps(held[2 * p + 1], (__m512bh)high, (__m512bh)pair);
      }
    }
  }
#pragma GCC unroll 24
  for (int64_t i = 0; i < pixels * VECTORS; i++)
    _mm512_store_ps(sums + 16 * i, held[i]);
}

static void multiply(const cs_product *product) {
  int first = 0;
  for (; first + PIXELS <= product->pixels; first += PIXELS)
    multiply_tile(*product, first, PIXELS);
  if (product->pixels - first == GRANULE)
    multiply_tile(*product, first, GRANULE);
  else if (first < product->pixels)
    multiply_tile(*product, first, PIXELS - GRANULE);
}

const cs_microkernel cs_microkernel_avx512bf16 = {.channels = CHANNELS,
                                                  .pixels = PIXELS,
                                                  .pixel_granule = GRANULE,
                                                  .word_channels = 2,
                                                  .macs_per_cycle = 32,
                                                  .multiply = multiply};
