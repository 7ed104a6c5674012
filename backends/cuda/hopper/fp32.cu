#include "kernel.cuh"

CS_DEFINE_LAUNCH(cs_launch_hopper_tf32, F32, CS_FP32_TILES, CS_FP32_TILE)
CS_DEFINE_LAUNCH(cs_launch_hopper_f16_to_fp32, F16, CS_FP32_TILES, CS_FP32_TILE)
