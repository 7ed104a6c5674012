/* 32 pixels x 32 channels on AMX: four tiles of sums (0 to 3), two of pixels (4, 5), two of weights (6, 7).
 */
#include <immintrin.h>

#include "cpu.h"

enum { SIDE = 16, CHANNELS = 2 * SIDE, ROW_BYTES = 64, PANEL_BYTES = CHANNELS * 4 };

static void enter(void) {
  static const struct {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } shapes = {1,
              {0},
              {ROW_BYTES, ROW_BYTES, ROW_BYTES, ROW_BYTES, ROW_BYTES, ROW_BYTES, ROW_BYTES, ROW_BYTES},
              {SIDE, SIDE, SIDE, SIDE, SIDE, SIDE, SIDE, SIDE}};
  _tile_loadconfig(&shapes);
}

static void leave(void) { _tile_release(); }

static inline __attribute__((always_inline)) void multiply_tile(cs_product m, int64_t first, bool both) {
  float *upper = m.sums + first * CHANNELS, *lower = upper + (ptrdiff_t)SIDE * CHANNELS;
  const float *start = m.start ? m.start : upper;
  const int64_t start_bytes = m.start ? 0 : PANEL_BYTES;
  _tile_loadd(0, start, start_bytes);
  _tile_loadd(1, start + SIDE, start_bytes);
  if (both) {
    _tile_loadd(2, m.start ? start : lower, start_bytes);
    _tile_loadd(3, (m.start ? start : lower) + SIDE, start_bytes);
  }
  for (int step = 0; step < m.steps; step++, m.weights += (ptrdiff_t)CS_BLOCK_WORDS * CHANNELS) {
    const uint32_t *pixels = m.patch + m.offsets[step] + first * CS_BLOCK_WORDS;
    cs_prefetch_step(m.prefetcher);
    _tile_loadd(4, pixels, ROW_BYTES);
    _tile_loadd(6, m.weights, PANEL_BYTES);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, m.weights + SIDE, PANEL_BYTES);
    _tile_dpbf16ps(1, 4, 7);
    if (both) {
      _tile_loadd(5, pixels + (ptrdiff_t)SIDE * CS_BLOCK_WORDS, ROW_BYTES);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
  }
  _tile_stored(0, upper, PANEL_BYTES);
  _tile_stored(1, upper + SIDE, PANEL_BYTES);
  if (both) {
    _tile_stored(2, lower, PANEL_BYTES);
    _tile_stored(3, lower + SIDE, PANEL_BYTES);
  }
}

static void multiply(const cs_product *product) {
  int first = 0;
  for (; first + 2 * SIDE <= product->pixels; first += 2 * SIDE)
    multiply_tile(*product, first, true);
  if (first < product->pixels)
    multiply_tile(*product, first, false);
}

const cs_microkernel cs_microkernel_amx = {.channels = CHANNELS,
                                           .pixels = 2 * SIDE,
                                           .pixel_granule = SIDE,
                                           .word_channels = 2,
                                           .macs_per_cycle = 300,
                                           .enter = enter,
                                           .leave = leave,
                                           .multiply = multiply};
