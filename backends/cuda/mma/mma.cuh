// mma.sync, the tensor-core instruction of one warp.
#pragma once

#include "../element.cuh"

namespace convstep {

// sum (16 pixels x 8 channels) += pixels (16 x 16) * weights (16 x 8). In TF32 the same registers hold half
// as many input channels.
template <class Type>
CS_DEVICE void multiply_add(float (&sum)[4], const Vec128 &pixels, uint32_t low, uint32_t high) {
#define CS_MMA(k, type)                                                                                      \
  asm("mma.sync.aligned.m16n8k" #k ".row.col.f32." type "." type ".f32 "                                     \
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                                \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                                               \
      : "r"(pixels.word[0]), "r"(pixels.word[1]), "r"(pixels.word[2]), "r"(pixels.word[3]), "r"(low),        \
        "r"(high))
  if constexpr (Type::kDtype == CONVSTEP_BF16)
    CS_MMA(16, "bf16");
  else if constexpr (Type::kDtype == CONVSTEP_F16)
    CS_MMA(16, "f16");
  else
    CS_MMA(8, "tf32");
#undef CS_MMA
}

} // namespace convstep
