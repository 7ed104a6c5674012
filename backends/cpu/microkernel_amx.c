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

static inline __attribute__((always_inline)) void multiply_tile(float *sums, bool both, const uint32_t *patch,
                                                                const int32_t *offsets, int steps,
                                                                const uint32_t *weights) {
  float *lower = sums + (ptrdiff_t)SIDE * CHANNELS;
  _tile_loadd(0, sums, PANEL_BYTES);
  _tile_loadd(1, sums + SIDE, PANEL_BYTES);
  if (both) {
    _tile_loadd(2, lower, PANEL_BYTES);
    _tile_loadd(3, lower + SIDE, PANEL_BYTES);
  }
  for (int step = 0; step < steps; step++, weights += (ptrdiff_t)CS_BLOCK_WORDS * CHANNELS) {
    _tile_loadd(4, patch + offsets[step], ROW_BYTES);
    _tile_loadd(6, weights, PANEL_BYTES);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, weights + SIDE, PANEL_BYTES);
    _tile_dpbf16ps(1, 4, 7);
    if (both) {
      _tile_loadd(5, patch + offsets[step] + (ptrdiff_t)SIDE * CS_BLOCK_WORDS, ROW_BYTES);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
  }
  _tile_stored(0, sums, PANEL_BYTES);
  _tile_stored(1, sums + SIDE, PANEL_BYTES);
  if (both) {
    _tile_stored(2, lower, PANEL_BYTES);
    _tile_stored(3, lower + SIDE, PANEL_BYTES);
  }
}

static void multiply(float *sums, int pixels, const uint32_t *patch, const int32_t *offsets, int steps,
                     const uint32_t *weights) {
  int64_t p = 0;
  for (; p + 2L * SIDE <= pixels; p += 2L * SIDE)
    multiply_tile(sums + p * CHANNELS, true, patch + p * CS_BLOCK_WORDS, offsets, steps, weights);
  if (p < pixels)
    multiply_tile(sums + p * CHANNELS, false, patch + p * CS_BLOCK_WORDS, offsets, steps, weights);
}

const cs_microkernel cs_microkernel_amx = {.channels = CHANNELS,
                                           .pixel_granule = SIDE,
                                           .word_channels = 2,
                                           .macs_per_cycle = 300,
                                           .enter = enter,
                                           .leave = leave,
                                           .multiply = multiply};
