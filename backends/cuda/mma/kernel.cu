// The portable conv3d kernel, on mma.sync and cp.async.
//
// A block makes 16 x 16 pixels of one frame, and each of its four consumer warps four rows of them. A K-step
// has three phases, one for each column of the filter. Within a phase, a row of pixels is loaded into
// registers once and serves all three rows of the filter. Two producer warps do all the loading, since every
// other instruction in a consumer delays its MMAs.
#include "../fp32_output.cuh"
#include "../launch.cuh"
#include "mma.cuh"
#include "producer.cuh"

namespace convstep::mma {
namespace {

template <class Type, int Channels, bool WritesFp32> class Consumer {
public:
  CS_DEVICE Consumer(const cs_mma_params &params, Shared<Channels> shared, int warp)
      : params(params), p(params.conv), shared(shared), warp(warp) {}

  CS_DEVICE void run() {
    start_from_bias(locate(params));
    // Only the last K-block can be half empty, so a count is all that the loop needs to know of its K-steps.
    const int passes = p.weight.taps.frames - cs_first_time_tap(&p, locate(params).frame);
    const int k_blocks = (static_cast<int>(p.in_channels) + CS_K_BLOCK - 1) / CS_K_BLOCK;
    const int half_empty = (p.in_channels - 1) % CS_K_BLOCK < CS_K_BLOCK / 2 ? passes : 0;
    for (int left = k_blocks * passes, stage = 0; left > 0; left--, stage ^= 1) {
      CS_UNROLL
      for (int phase = 0; phase < kPhases; phase++) {
        const int fresh = fresh_lane_index();
        uint32_t pixels =
            shared.halo_tile(stage).address(warp * kRows, phase + fresh % 16, fresh / 16 * kVecElements);
        uint32_t weights = shared.weights(phase, 0, fresh / 16 * 8 + fresh % 8, fresh / 8 % 2 * kVecElements);
        sync_block();
        multiply(pixels, weights);
        // The swizzle is an exclusive or, so one address bit tells the halves of a K-block apart.
        if (left > half_empty)
          multiply(pixels ^ 32, weights ^ 32);
      }
    }
    const Origin origin = locate(params);
    if constexpr (WritesFp32) {
      sync_block();
      write_fp32(origin);
    } else {
      if (p.residual.data)
        add_residual(origin);
      sync_block();
      write_output(origin);
    }
  }

private:
  static constexpr int kRows = kSide / kConsumerWarps;

  const cs_mma_params &params;
  const cs_conv3d &p;
  const Shared<Channels> shared;
  const int warp, lane = lane_index();
  // [row][j][2 * half + e] is channel 8 j + 2 (lane % 4) + e, at column lane / 4 + 8 half.
  float accumulators[kRows][Channels / 8][4];

  // For an fp32 y the sums may have to be scaled, so the bias is added afterwards.
  CS_DEVICE void start_from_bias(const Origin &origin) {
    CS_UNROLL
    for (int i = 0; i < Channels / 4; i++) {
      const int j = i / 2, e = i % 2, channel = origin.channel + 8 * j + lane % 4 * 2 + e;
      const float bias = !WritesFp32 && p.bias && channel < p.out_channels
                             ? load_parameter<Type>(p.bias, p.bias_dtype, channel * p.bias_stride)
                             : 0;
      CS_UNROLL
      for (int row = 0; row < kRows; row++)
        accumulators[row][j][e] = accumulators[row][j][2 + e] = bias;
    }
  }

  // Sixteen input channels through one column of the filter.
  CS_DEVICE void multiply(uint32_t pixels, uint32_t weights) {
    Vec128 rows[kRows + CS_HALO];
    CS_UNROLL
    for (int row = 0; row < kRows + CS_HALO; row++) {
      rows[row] = load_matrices<false>(pixels + row * HaloTile::kColumns * CS_K_BLOCK_BYTES);
      if constexpr (Type::kDtype == CONVSTEP_F32)
        rows[row] = round_to_tf32(rows[row]);
    }
    CS_UNROLL
    for (int i = 0; i < CS_FILTER_SIDE * Channels / 16; i++) {
      const int row_tap = i / (Channels / 16), j = i % (Channels / 16) * 2;
      const Vec128 w = load_matrices<false>(weights + (row_tap * Channels + 8 * j) * CS_K_BLOCK_BYTES);
      CS_UNROLL
      for (int row = 0; row < kRows; row++) {
        multiply_add<Type>(accumulators[row][j], rows[row + row_tap], w.word[0], w.word[1]);
        multiply_add<Type>(accumulators[row][j + 1], rows[row + row_tap], w.word[2], w.word[3]);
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
          accumulators[row][k / 2][2 * half + k % 2] += Type::widen(*element);
    }
    __syncwarp();
  }

  CS_DEVICE void write_fp32(Origin first) {
    first.row += warp * kRows;
    Fp32Output<Channels, kRows, kSide>(p, first).write(
        [&](int row, int half, int j, int e) -> float & { return accumulators[row][j][2 * half + e]; },
        params.filters.scales, params.plan.residual_layout == CS_CHANNELS_LAST,
        params.plan.y_layout == CS_CHANNELS_LAST);
  }

  // By way of the two halo tiles, which are free by now and take 32 output channels each.
  CS_DEVICE void write_output(const Origin &origin) {
    CS_UNROLL
    for (int i = 0; i < kRows * Channels / 4; i++) {
      const int half = i % 2, row = i / 2 % kRows, j = i / 2 / kRows;
      const uint32_t vec =
          shared.halo_tile(j / kVecsPerPixel)
              .address(warp * kRows + row, 8 * half + lane / 4, j % kVecsPerPixel * kVecElements);
      store_shared_word(vec + lane % 4 * 4,
                        Type::round_two(accumulators[row][j][2 * half], accumulators[row][j][2 * half + 1]));
    }
    sync_threads<2, kConsumerWarps * kWarp>();
    const int channels = min(static_cast<int>(p.out_channels) - origin.channel, Channels);
#pragma unroll 1
    for (int done = 0; done < channels; done += CS_K_BLOCK) {
      const Window window = {
          &p.y,
          cs_at(&p.y, origin.batch, origin.channel + done, origin.frame, origin.row, origin.column),
          {0, min(static_cast<int>(p.size.row) - origin.row, kSide)},
          {0, min(static_cast<int>(p.size.column) - origin.column, kSide)},
          channels - done,
          false};
      store_window<kConsumerWarps * kWarp>(shared.halo_tile(done / CS_K_BLOCK), window, params.plan.y_layout,
                                           warp * kWarp + lane);
    }
  }
};

template <class Type, int Channels, bool WritesFp32>
__global__ __launch_bounds__(kThreads, 2) void conv3d_mma(const __grid_constant__ cs_mma_params params) {
  using Bits = typename Type::Bits;
  extern __shared__ __align__(1024) uint8_t memory[];
  const Shared<Channels> shared = {shared_address(memory)};
  const int warp = warp_index();
  wait_for_earlier_kernels();
  if (warp < kConsumerWarps)
    Consumer<Type, Channels, WritesFp32>(params, shared, warp).run();
  else if (!WritesFp32 && params.plan.source_layout == CS_PLANAR)
    Producer<Bits, Channels, PlanarLoader>(params, shared, warp - kConsumerWarps).run();
  else if (params.plan.source_layout == CS_CHANNELS_LAST)
    Producer<Bits, Channels, ChannelsLastLoader>(params, shared, warp - kConsumerWarps).run();
  else
    Producer<Bits, Channels, StridedLoader<Bits>>(params, shared, warp - kConsumerWarps).run();
}

// x is fp16, or else of the type `Other`.
template <class Other, int Channels, bool WritesFp32>
cudaError_t launch_tile(const cs_mma_params &p, cs_queue queue) {
  return launch(p.conv.dtype == CONVSTEP_F16 ? conv3d_mma<F16, Channels, WritesFp32>
                                             : conv3d_mma<Other, Channels, WritesFp32>,
                p, {p.plan.blocks, kThreads, Shared<Channels>::kBytes}, queue);
}

} // namespace
} // namespace convstep::mma

cudaError_t cs_launch_mma(const cs_mma_params *p, cs_queue queue) {
  using namespace convstep;
  if (cs_writes_fp32(&p->conv))
    return mma::launch_tile<F32, CS_MMA_FP32_CHANNELS, true>(*p, queue);
#define CS_LAUNCH(channels)                                                                                  \
  if (p->plan.tile_channels == (channels))                                                                   \
    return mma::launch_tile<Bf16, channels, false>(*p, queue);
  CS_MMA_TILES(CS_LAUNCH)
  return cudaErrorInvalidValue;
}
