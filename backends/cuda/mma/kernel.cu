// The portable conv3d kernel, on mma.sync and cp.async.
//
// A block makes 16 x 16 pixels of one frame, and each of four math warps four rows of them. A step is one
// chunk and time tap, in three phases, one for each column tap. Within a phase, a row of pixels is loaded
// into registers once and serves all three row taps. Two more warps do all the loading, since every other
// instruction in a math warp delays its products.
#include "../launch.cuh"
#include "loaders.cuh"
#include "mma.cuh"

namespace convstep::mma {
namespace {

template <class Type, int Channels> class MathWarp {
public:
  CS_DEVICE MathWarp(const cs_mma_params &params, Shared<Channels> shared, int warp)
      : params(params), p(params.conv), shared(shared), warp(warp) {}

  CS_DEVICE void run() {
    const Origin origin = locate(params);
    start_from_bias(origin);
    for (Step step(p, origin); step.channels(p) > 0; step = step.next()) {
      CS_UNROLL
      for (int phase = 0; phase < kPhases; phase++) {
        const int fresh = fresh_lane_index();
        uint32_t pixels = shared.patch(step.buffer).address(warp * kRows, phase + fresh % 16, fresh / 16);
        uint32_t weights = shared.weights(phase, 0, fresh / 16 * 8 + fresh % 8, fresh / 8 % 2);
        meet();
        multiply(pixels, weights);
        // The swizzle is an exclusive or, so one address bit tells the halves of a chunk apart.
        if (step.channels(p) > CS_CHUNK / 2)
          multiply(pixels ^ 32, weights ^ 32);
      }
    }
    if (p.residual.data)
      add_residual(origin);
    meet();
    write_output(origin);
  }

private:
  static constexpr int kRows = kSide / kMathWarps;

  const cs_mma_params &params;
  const cs_conv3d &p;
  const Shared<Channels> shared;
  const int warp, lane = lane_index();
  // [row][j][2 * half + e] is channel 8 j + 2 (lane % 4) + e, at column lane / 4 + 8 half.
  float sums[kRows][Channels / 8][4];

  CS_DEVICE void start_from_bias(const Origin &origin) {
    CS_UNROLL
    for (int i = 0; i < Channels / 4; i++) {
      const int j = i / 2, e = i % 2, channel = origin.channel + 8 * j + lane % 4 * 2 + e;
      const float bias = p.bias && channel < p.out_channels
                             ? load_parameter<Type>(p.bias, p.bias_dtype, channel * p.bias_stride)
                             : 0;
      CS_UNROLL
      for (int row = 0; row < kRows; row++)
        sums[row][j][e] = sums[row][j][2 + e] = bias;
    }
  }

  CS_DEVICE void multiply(uint32_t pixels, uint32_t weights) {
    Vec128 rows[kRows + 2];
    CS_UNROLL
    for (int row = 0; row < kRows + 2; row++)
      rows[row] = load_matrices<false>(pixels + row * Patch::kColumns * CS_CHUNK_BYTES);
    CS_UNROLL
    for (int i = 0; i < 3 * Channels / 16; i++) {
      const int row_tap = i / (Channels / 16), j = i % (Channels / 16) * 2;
      const Vec128 w = load_matrices<false>(weights + (row_tap * Channels + 8 * j) * CS_CHUNK_BYTES);
      CS_UNROLL
      for (int row = 0; row < kRows; row++) {
        multiply_add<Type>(sums[row][j], rows[row + row_tap], w.word[0], w.word[1]);
        multiply_add<Type>(sums[row][j + 1], rows[row + row_tap], w.word[2], w.word[3]);
      }
    }
  }

  CS_DEVICE void add_residual(const Origin &origin) {
    const int first = origin.channel + lane % 4 * 2, channels = static_cast<int>(p.out_channels) - first;
    CS_UNROLL
    for (int i = 0; i < 2 * kRows; i++) {
      const int row = i / 2, half = i % 2;
      const int h = origin.row + warp * kRows + row, w = origin.column + 8 * half + lane / 4;
      const uint16_t *element = cs_at(&p.residual, origin.batch, first, origin.frame, h, w);
      const int present = h < p.size.row && w < p.size.column ? channels : 0;
      CS_UNROLL
      for (int k = 0; k < Channels / 4; advance(element, (k++ % 2 ? 7 : 1) * p.residual.channel))
        if (k / 2 * 8 + k % 2 < present)
          sums[row][k / 2][2 * half + k % 2] += Type::widen(*element);
    }
    __syncwarp();
  }

  // Through the patches, which are free by now, and hold a chunk of output channels each.
  CS_DEVICE void write_output(Origin to) {
    CS_UNROLL
    for (int i = 0; i < kRows * Channels / 4; i++) {
      const int half = i % 2, row = i / 2 % kRows, j = i / 2 / kRows;
      const uint32_t group =
          shared.patch(j / kGroups).address(1 + warp * kRows + row, 1 + 8 * half + lane / 4, j % kGroups);
      store_shared_word(group + lane % 4 * 4,
                        Type::round_pair(sums[row][j][2 * half], sums[row][j][2 * half + 1]));
    }
    sync_threads<2, kMathWarps * kWarp>();
    const int end = min(static_cast<int>(p.out_channels), to.channel + Channels);
#pragma unroll 1
    for (int buffer = 0; to.channel < end; buffer++, to.channel += CS_CHUNK)
      save<kMathWarps>(p, p.y, params.y_layout, end, shared.patch(buffer), to, false, warp);
  }
};

template <class Type, int Channels>
__global__ __launch_bounds__(kThreads, 2) void conv3d_mma(const __grid_constant__ cs_mma_params params) {
  extern __shared__ __align__(1024) uint8_t memory[];
  const Shared<Channels> shared = {shared_address(memory)};
  const int warp = warp_index();
  wait_for_earlier_kernels();
  if (warp < kMathWarps)
    MathWarp<Type, Channels>(params, shared, warp).run();
  else if (params.source_layout == CS_PLANAR)
    LoadingWarp<Channels, Turner>(params, shared, warp - kMathWarps).run();
  else if (params.source_layout == CS_CHANNELS_LAST)
    LoadingWarp<Channels, Copier>(params, shared, warp - kMathWarps).run();
  else
    LoadingWarp<Channels, Gatherer>(params, shared, warp - kMathWarps).run();
}

template <int Channels> cudaError_t launch_tile(const cs_mma_params &p, cs_queue queue) {
  return launch(p.conv.dtype == CONVSTEP_BF16 ? conv3d_mma<Bf16, Channels> : conv3d_mma<F16, Channels>, p,
                {p.blocks, kThreads, Shared<Channels>::kBytes}, queue);
}

} // namespace
} // namespace convstep::mma

cudaError_t cs_launch_mma(const cs_mma_params *p, cs_queue queue) {
#define CS_LAUNCH(channels)                                                                                  \
  if (p->tile_channels == (channels))                                                                        \
    return convstep::mma::launch_tile<channels>(*p, queue);
  CS_MMA_TILES(CS_LAUNCH)
  return cudaErrorInvalidValue;
}
