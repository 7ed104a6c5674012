// The tensor cores' limit: their instructions alone, on random operands that stay where they are. Zeros
// would take less power, and so run faster than any real data can.
#include "hopper/ptx.cuh"
#include "hopper/wgmma.cuh"
#include "meter.h"
#include "mma/mma.cuh"

namespace convstep {
namespace {

constexpr int kThreads = 256, kWgmmaRounds = 128, kMmaRounds = 4096, kWidth = 256, kTaps = 16, kChains = 16;

__device__ float sink; // keeps the sums alive

// Two bf16 values with any sign and mantissa, between 1/2 and 2.
CS_DEVICE uint32_t random_word(uint32_t seed) {
  seed = (seed ^ seed >> 15) * 0x9e3779b1;
  return ((seed ^ seed >> 13) * 0x85ebca6b & 0x80ff80ff) | 0x3f003f00;
}

__global__ __launch_bounds__(kThreads) void wgmma_loop() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  __shared__ __align__(1024) uint32_t operands[2 * kWidth + kTaps][16];
  for (int i = threadIdx.x; i < sizeof operands / 4; i += kThreads)
    operands[i / 16][i % 16] = random_word(i + 1);
  fence_async_proxy();
  __syncthreads();
  float sums[kWidth / 2] = {};
  const Operand rows(shared_address(operands), 8);
  pin(sums);
  // Unrolled, this loop takes minutes to compile.
#pragma unroll 1
  for (int round = 0; round < kWgmmaRounds; round++) {
    wgmma_fence();
    CS_UNROLL
    for (int tap = 0; tap < kTaps; tap++)
      wgmma<Bf16, kWidth>(sums, rows.at(kWidth + tap % 4 * 64, tap / 4 % 2), rows.at(tap, tap % 2), true);
    wgmma_commit();
    wgmma_wait<1>();
  }
  wgmma_wait<0>();
  pin(sums);
  sink = sums[0];
#endif
}

__global__ __launch_bounds__(kThreads) void mma_loop() {
  float sums[kChains][4] = {};
  Vec128 operands[4];
  for (int i = 0; i < 16; i++)
    operands[i / 4].word[i % 4] = random_word(threadIdx.x * 16 + i + 1);
  for (int round = 0; round < kMmaRounds; round++) {
    CS_UNROLL
    for (int i = 0; i < kChains; i++)
      multiply_add<Bf16>(sums[i], operands[i % 4], operands[i / 4].word[0], operands[i / 4].word[1]);
  }
  float total = 0;
  for (const auto &sum : sums)
    total += sum[0];
  sink = total;
}

} // namespace
} // namespace convstep

using namespace convstep;

double launch_wgmma_loop(int processors) {
  wgmma_loop<<<processors, kThreads>>>();
  return 2.0 * 64 * kWidth * 16 * kTaps * kWgmmaRounds * (kThreads / 128) * processors;
}

double launch_mma_loop(int processors) {
  mma_loop<<<processors, kThreads>>>();
  return 2.0 * 16 * 8 * 16 * kChains * kMmaRounds * (kThreads / kWarp) * processors;
}
