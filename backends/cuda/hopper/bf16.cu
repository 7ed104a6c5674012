#include "kernel.cuh"

CS_DEFINE_LAUNCH(cs_launch_hopper_bf16, Bf16, CS_DIRECT_TILES, CS_DIRECT_TILE)
