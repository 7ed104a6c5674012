/* The portable conv3d kernel's plan and parameters: the contract between its host and its device code. */
#ifndef CS_MMA_PARAMS_H
#define CS_MMA_PARAMS_H

#include "../conv3d.h"
#include "../divisor.h"

#ifdef __cplusplus
extern "C" {
#endif

/* TILE(channels): a block makes 16 x 16 pixels of that many output channels. */
#define CS_MMA_TILES(TILE) TILE(64) TILE(48) TILE(16)
enum { CS_MMA_TILE_SIDE = 16, CS_MMA_FP32_CHANNELS = 48 /* the one tile that can write fp32 */ };

typedef struct cs_mma_plan {
  cs_layout source_layout; /* of both x and cache */
  cs_layout y_layout, carry_layout, residual_layout;
  int tile_channels, row_tiles, column_tiles, blocks;
  cs_divisor channel_tiles;
} cs_mma_plan;

typedef struct cs_mma_params {
  cs_conv3d conv;
  cs_filters filters;
  cs_mma_plan plan;
} cs_mma_params;

cudaError_t cs_launch_mma(const cs_mma_params *params, cs_queue queue);

#ifdef __cplusplus
}
#endif
#endif
