#include "kernel.cuh"

CS_DEFINE_LAUNCH(cs_launch_hopper_pairs, Bf16, CS_PAIR_TILES, CS_PAIR_TILE)
