// Packs fp32 conv3d weights for the direct kernels: as TF32 for an fp32 x, and as scaled fp16 for an fp16
// one. A block takes one output channel.
#include "conv3d.h"
#include "element.cuh"
#include "launch.cuh"

namespace convstep {
namespace {

constexpr int kThreads = 256, kRowWords = CS_K_BLOCK_BYTES / 4;

// Past the weight's channels it is zeros.
template <int TimeTaps> struct Filter {
  static constexpr int kTaps = TimeTaps * CS_MAX_SPATIAL_TAPS;
  const cs_weight &weight;
  int out_channel;

  CS_DEVICE float at(int channel, int index) const {
    const cs_tap tap = cs_tap_at({TimeTaps, CS_FILTER_SIDE, CS_FILTER_SIDE}, index);
    const int64_t offset = cs_offset(&weight.view, out_channel, channel, tap.frame, tap.row, tap.column);
    const bool exists = out_channel < weight.out_channels && channel < weight.in_channels;
    return exists ? static_cast<const float *>(weight.view.data)[offset] : 0;
  }

  // The power of two that takes the largest weight into [2^14, 2^15). All threads must call it.
  CS_DEVICE float fp16_scale() const {
    __shared__ uint32_t of_warps[kThreads / kWarp];
    uint32_t largest = __float_as_uint(0x1p-112F); // below this, the scale's inverse would be denormal
#pragma unroll 4
    for (int i = threadIdx.x; i < weight.in_channels * kTaps; i += kThreads)
      largest = max(largest, __float_as_uint(fabsf(at(i / kTaps, i % kTaps))));
    largest = __reduce_max_sync(kAllLanes, largest);
    if (lane_index() == 0)
      of_warps[threadIdx.x / kWarp] = largest;
    __syncthreads();
    largest = __reduce_max_sync(kAllLanes, of_warps[lane_index() % CS_COUNT(of_warps)]);
    constexpr uint32_t kBias = 127;
    return __uint_as_float((2 * kBias + 14 - (largest >> 23)) << 23);
  }
};

template <int TimeTaps>
__global__ __launch_bounds__(kThreads) void prepare_fp32(const __grid_constant__ cs_preparation p) {
  constexpr int kTaps = Filter<TimeTaps>::kTaps;
  const int out_channel = blockIdx.x;
  const Filter<TimeTaps> filter = {p.weight, out_channel};
  wait_for_earlier_kernels();
  for (int i = out_channel * kThreads + threadIdx.x; i < p.flag_count; i += gridDim.x * kThreads)
    p.flags[i] = 0;

  const bool narrows = p.packed.scales;
  const float scale = narrows ? filter.fp16_scale() : 1;
  if (narrows && threadIdx.x == 0 && out_channel < p.weight.out_channels)
    p.packed.scales[out_channel] = 1 / scale;

  // Sixteen lanes write a row: one tap of one K-block.
  const int word = threadIdx.x % kRowWords, rows = kTaps * static_cast<int>(p.packed.set / p.packed.k_block);
  uint16_t *to = p.packed.data + swizzled<CS_K_BLOCK_BYTES>(out_channel * CS_K_BLOCK_BYTES + word * 4) / 2;
  for (int row = threadIdx.x / kRowWords; row < rows; row += kThreads / kRowWords) {
    const int k_block = row / kTaps, tap = row % kTaps, i = k_block * kRowWords + word;
    store_word(to + tap / CS_MAX_SPATIAL_TAPS * p.packed.set + k_block * p.packed.k_block +
                   tap % CS_MAX_SPATIAL_TAPS * p.packed.tap,
               narrows ? F16::round_two(scale * filter.at(2 * i, tap), scale * filter.at(2 * i + 1, tap))
                       : round_to_tf32(__float_as_uint(filter.at(i, tap))));
  }
}

} // namespace
} // namespace convstep

cudaError_t cs_launch_fp32_preparation(const cs_preparation *p, cs_queue queue) {
  using namespace convstep;
  return launch(p->weight.taps.frames == 1 ? prepare_fp32<1> : prepare_fp32<CS_MAX_TIME_TAPS>, *p,
                {dim3(cs_round_up(p->weight.out_channels, CS_SWIZZLE_ROWS)), kThreads}, queue);
}
