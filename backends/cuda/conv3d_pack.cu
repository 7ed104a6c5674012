// Packs conv3d weights. A warp takes the 32 x 27 values of one output channel and chunk, which are
// contiguous in a dense weight, and turns them through shared memory into a 64-byte row for each tap.
#include "conv3d.h"
#include "element.cuh"
#include "launch.cuh"

namespace convstep {
namespace {

constexpr int kWarps = CS_SWIZZLE_ROWS, kTaps = 27;

// The value of `set` for a channel whose 27 taps start at `taps`.
CS_DEVICE uint32_t value_of(const uint16_t *taps, int set, int tap) {
  if (set < CS_DIRECT_SETS)
    return taps[9 * set + tap];
  const float outer = Bf16::widen(taps[tap]) + Bf16::widen(taps[18 + tap]),
              middle = Bf16::widen(taps[9 + tap]);
  return Bf16::round((set == CS_SUM_SET ? outer + middle : outer - middle) / 2);
}

__global__ __launch_bounds__(kWarps *kWarp) void prepare(const __grid_constant__ cs_preparation p) {
  __shared__ uint16_t filters[kWarps][CS_CHUNK * kTaps];
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int out_channel = blockIdx.x * kWarps + warp, chunk = blockIdx.y;
  wait_for_earlier_kernels();
  if (blockIdx.x == 0 && chunk == 0)
    for (int i = threadIdx.x; i < p.flag_count; i += blockDim.x)
      p.flags[i] = 0;
  if (p.sets == 0)
    return;

  const cs_volume &plain = p.weight.view;
  const uint16_t *from = cs_at(&plain, out_channel, chunk * CS_CHUNK, 0, 0, 0);
  const int channels = out_channel < p.weight.out_channels ? p.weight.in_channels - chunk * CS_CHUNK : 0;
  uint16_t *filter = filters[warp];
  if (plain.channel == kTaps && plain.frame == 9 && plain.row == 3 && plain.column == 1) {
    CS_UNROLL
    for (int i = lane; i < lane + CS_CHUNK * kTaps; i += kWarp)
      filter[i] = i < channels * kTaps ? __ldg(from + i) : 0;
  } else {
    CS_UNROLL
    for (int tap = 0; tap < kTaps; tap++)
      filter[lane * kTaps + tap] =
          lane < channels ? __ldg(from + cs_offset(&plain, 0, lane, tap / 9, tap / 3 % 3, tap % 3)) : 0;
  }
  __syncwarp();

  uint16_t *to = p.packed.data + chunk * p.packed.chunk +
                 swizzled<CS_CHUNK_BYTES>(out_channel * CS_CHUNK_BYTES + lane % 4 * 16) / 2;
  for (int row = lane / 4; row < 9 * p.sets; row += kWarp / 4) {
    const int set = row / 9, tap = row % 9, first = lane % 4 * 8;
    Vec128 quad;
    CS_UNROLL
    for (int i = 0; i < 4; i++) {
      const uint16_t *taps = filter + (first + 2 * i) * kTaps;
      quad.word[i] = value_of(taps, set, tap) | value_of(taps + kTaps, set, tap) << 16;
    }
    *reinterpret_cast<Vec128 *>(to + set * p.packed.set + tap * p.packed.tap) = quad;
  }
}

} // namespace
} // namespace convstep

cudaError_t cs_launch_preparation(const cs_preparation *p, cs_queue queue) {
  using namespace convstep;
  const dim3 blocks(cs_ceil_div(p->weight.out_channels, kWarps),
                    cs_ceil_div(p->weight.in_channels, CS_CHUNK));
  return launch(prepare, *p, {p->sets ? blocks : dim3(1), kWarps * kWarp}, queue);
}
