// The portable conv3d kernel, on mma.sync and cp.async.
//
// A block of four warps makes 16 x 16 pixels of one frame, and a warp four rows of them. A step is one time
// tap and chunk, in three phases, one for each column tap. Within a phase, a row of pixels is loaded into
// registers once and serves all three row taps. Meanwhile a third of the next step's patch comes in.
#include "launch.cuh"
#include "mma.cuh"
#include "patch.cuh"

namespace convstep {
namespace {

constexpr int kThreads = 128, kSide = CS_MMA_TILE_SIDE, kWarpRows = 4, kPhases = 3, kWeightStages = 3;

// Each row is swizzled on its own, so that rows differ by constants.
struct SquarePatch {
  static constexpr int kRows = kSide + 2, kColumns = kSide + 2, kPixels = kRows * kColumns;
  uint32_t base;

  CS_DEVICE uint32_t address(int row, int column, int group) const {
    return base + row * kColumns * CS_CHUNK_BYTES +
           swizzled<CS_CHUNK_BYTES>(column * CS_CHUNK_BYTES + group * 16);
  }
};

constexpr int kPatchBytes = (SquarePatch::kPixels * CS_CHUNK_BYTES + 511) / 512 * 512;
constexpr int kPhaseRows = SquarePatch::kRows / kPhases, kPhasePixels = kPhaseRows * SquarePatch::kColumns;
static_assert(kPhasePixels * kPhases == SquarePatch::kPixels && kPhasePixels <= kThreads);

constexpr __host__ __device__ int weight_stage_bytes(int channels) { return 3 * channels * CS_CHUNK_BYTES; }

template <class Type, int Channels> class Block {
public:
  CS_DEVICE Block(const cs_mma_params &params, uint32_t shared)
      : params(params), p(params.conv), shared(shared), chunks(cs_ceil_div(p.in_channels, CS_CHUNK)) {
    unsigned rest = blockIdx.x;
    const auto take = [&](unsigned count) {
      const int digit = rest % count;
      rest /= count;
      return digit;
    };
    origin.channel = take(params.channel_tiles) * Channels;
    origin.frame = take(p.size.frame);
    origin.column = take(params.column_tiles) * kSide;
    origin.row = take(params.row_tiles) * kSide;
    origin.batch = rest;
  }

  CS_DEVICE void run() {
    Step step = {max(cs_absent_frames(p.history) - origin.frame, 0), 0, 0};
    request_weights(step, 0);
    const float bias[] = {load_bias(lane), load_bias(kWarp + lane)};
    aim_at(step);
    CS_UNROLL
    for (int phase = 0; phase < kPhases; phase++) {
      request_pixels(step, phase);
      deliver_pixels(step, phase);
    }
    commit_copies();
    request_weights(step, 1);
    commit_copies();
    start_from(bias);

    while (step.tap < 3) {
      const Step next = after(step);
      const bool more = next.tap < 3;
      if (more && next.chunk == 0)
        aim_at(next);

#pragma unroll 1
      for (int phase = 0; phase < kPhases; phase++) {
        // Two groups a phase, pixels first: only the newest weights may still be under way.
        wait_for_copies<1>();
        __syncthreads();
        if (more)
          request_pixels(next, phase);
        commit_copies();
        if (more || phase == 0)
          request_weights(phase == 0 ? step : next, phase == 0 ? 2 : phase - 1);
        commit_copies();
        multiply(step, phase);
        if (more)
          deliver_pixels(next, phase);
      }
      carry(step);
      step = next;
    }
    write_output();
  }

private:
  struct Step {
    int tap, chunk, buffer;
  };

  const cs_mma_params &params;
  const cs_conv3d &p;
  const uint32_t shared;
  const int chunks, thread = threadIdx.x, warp = thread / kWarp, lane = thread % kWarp;
  Origin origin;
  // The frame being loaded: this thread's pixel for each phase, or null for zeros.
  const uint16_t *pixels[kPhases];
  int64_t channel_stride;
  bool gathers;
  Gathered gathered;
  float sums[kWarpRows][Channels / 8][4];

  CS_DEVICE Step after(Step step) const {
    const bool last = step.chunk + 1 == chunks;
    return {step.tap + last, last ? 0 : step.chunk + 1, step.buffer ^ 1};
  }

  CS_DEVICE SquarePatch patch(Step step) const { return {shared + step.buffer * kPatchBytes}; }

  CS_DEVICE uint32_t weights(int phase, int row_tap, int channel, int group) const {
    return shared + 2 * kPatchBytes + phase * weight_stage_bytes(Channels) +
           row_tap * Channels * CS_CHUNK_BYTES +
           swizzled<CS_CHUNK_BYTES>(channel * CS_CHUNK_BYTES + group * 16);
  }

  CS_DEVICE uint32_t own_pixel(Step step, int phase, int group) const {
    return patch(step).address(phase * kPhaseRows + thread / SquarePatch::kColumns,
                               thread % SquarePatch::kColumns, group);
  }

  CS_DEVICE void aim_at(Step step) {
    const cs_frame frame = cs_stream_frame(p.history, origin.frame + step.tap);
    const cs_volume &source = p.sources[frame.source];
    channel_stride = source.channel;
    gathers = params.source_layouts[frame.source] != CS_CHANNELS_LAST;
    CS_UNROLL
    for (int phase = 0; phase < kPhases; phase++) {
      const int pixel = phase * kPhasePixels + min(thread, kPhasePixels - 1);
      pixels[phase] = find_pixel(p, source, cs_at(&source, origin.batch, 0, frame.index, 0, 0), origin,
                                 pixel / SquarePatch::kColumns, pixel % SquarePatch::kColumns);
    }
  }

  // Channels past the last repeat it. Their sums are never written.
  CS_DEVICE void request_weights(Step step, int phase) const {
    const cs_filters &f = params.filters;
    const uint16_t *first = f.data + step.tap * f.set + step.chunk * f.chunk + phase * f.tap;
    CS_UNROLL
    for (int done = 0; done < Channels; done += kThreads / kGroups) {
      const int channel = done + thread / kGroups, group = thread % kGroups;
      const int stored_group = f.swizzled ? group ^ thread / 8 % 4 : group;
      const uint16_t *from =
          first + min(origin.channel + channel, static_cast<int>(p.out_channels) - 1) * f.out_channel +
          stored_group * kGroup;
      CS_UNROLL
      for (int row_tap = 0; row_tap < 3; row_tap++)
        if (done + kThreads / kGroups <= Channels || channel < Channels)
          copy_async(weights(phase, row_tap, channel, group), from + 3 * row_tap * f.tap);
    }
  }

  CS_DEVICE void request_pixels(Step step, int phase) {
    const int channels = static_cast<int>(p.in_channels) - step.chunk * CS_CHUNK;
    const uint16_t *pixel = phase == 0 ? pixels[0] : phase == 1 ? pixels[1] : pixels[2];
    const uint16_t *from = pixel ? pixel + step.chunk * CS_CHUNK * channel_stride : nullptr;
    if (gathers) {
      gathered.load(from, channel_stride, channels);

      return;
    }
    CS_UNROLL
    for (int group = 0; group < kGroups; group++)
      if (thread < kPhasePixels)
        copy_async_or_zeros(own_pixel(step, phase, group), from + group * kGroup,
                            from && group * kGroup < channels);
  }

  CS_DEVICE void deliver_pixels(Step step, int phase) const {
    if (!gathers || thread >= kPhasePixels)
      return;
    CS_UNROLL
    for (int group = 0; group < kGroups; group++)
      store_shared(own_pixel(step, phase, group), gathered.group(group));
  }

  CS_DEVICE void multiply(Step step, int column_tap) {
    CS_UNROLL
    for (int half = 0; half < 2; half++) {
      if (half && step.chunk * CS_CHUNK + 16 >= static_cast<int>(p.in_channels))
        break;
      Quad rows[kWarpRows + 2];
      CS_UNROLL
      for (int row = 0; row < kWarpRows + 2; row++)
        rows[row] = load_matrices<false>(
            patch(step).address(warp * kWarpRows + row, column_tap + lane % 16, 2 * half + lane / 16));
      CS_UNROLL
      for (int row_tap = 0; row_tap < 3; row_tap++) {
        CS_UNROLL
        for (int j = 0; j < Channels / 8; j += 2) {
          const Quad w = load_matrices<false>(
              weights(column_tap, row_tap, lane / 16 * 8 + lane % 8, 2 * half + lane / 8 % 2) +
              8 * j * CS_CHUNK_BYTES);
          CS_UNROLL
          for (int row = 0; row < kWarpRows; row++) {
            mma<Type>(sums[row][j], rows[row + row_tap], w.word[0], w.word[1]);
            mma<Type>(sums[row][j + 1], rows[row + row_tap], w.word[2], w.word[3]);
          }
        }
      }
    }
  }

  CS_DEVICE void carry(Step step) const {
    const int frame = carry_frame(p, origin, origin.frame + step.tap);
    // All channel tiles load the same patches, and take turns to save them.
    if (frame < 0 || step.chunk % params.channel_tiles * Channels != origin.channel)
      return;
#pragma unroll 1
    for (int each = carries_zeros(p) ? 0 : frame; each <= frame; each++)
      save_carry<kThreads>(p, params.carry_layout, patch(step), origin, each, step.chunk, each != frame,
                           thread);
  }

  // sums[row][j][2 * half + e] is this channel, at column lane / 4 + 8 * half.
  CS_DEVICE int channel_of(int j, int e) const { return origin.channel + 8 * j + lane % 4 * 2 + e; }

  CS_DEVICE float load_bias(int in_tile) const {
    const int channel = origin.channel + in_tile;
    return p.bias && channel < p.out_channels
               ? load_parameter<Type>(p.bias, p.bias_dtype, channel * p.bias_stride)
               : 0;
  }

  CS_DEVICE void start_from(const float (&bias_by_lane)[2]) {
    CS_UNROLL
    for (int i = 0; i < Channels / 4; i++) {
      const int j = i / 2, e = i % 2;
      const float bias = __shfl_sync(kAllLanes, bias_by_lane[j / 4], j % 4 * 8 + lane % 4 * 2 + e);
      CS_UNROLL
      for (int row = 0; row < kWarpRows; row++)
        sums[row][j][e] = sums[row][j][2 + e] = bias;
    }
  }

  CS_DEVICE void write_output() {
    const int channels = static_cast<int>(p.out_channels) - channel_of(0, 0);
    CS_UNROLL
    for (int i = 0; i < 2 * kWarpRows; i++) {
      const int row = i / 2, half = i % 2;
      const int h = origin.row + warp * kWarpRows + row, w = origin.column + 8 * half + lane / 4;
      if (h >= p.size.row || w >= p.size.column)
        continue;
      const auto each_sum = [&](const cs_volume &volume, auto visit) {
        uint16_t *pixel = cs_at(&volume, origin.batch, channel_of(0, 0), origin.frame, h, w);
        CS_UNROLL
        for (int k = 0; k < Channels / 4; k++)
          if (const int channel = k / 2 * 8 + k % 2; channel < channels)
            visit(sums[row][k / 2][2 * half + k % 2], pixel[channel * volume.channel]);
      };
      if (p.residual.data)
        each_sum(p.residual, [](float &sum, uint16_t residual) { sum += Type::widen(residual); });
      each_sum(p.y, [](float sum, uint16_t &y) { y = Type::round(sum); });
    }
  }
};

template <class Type, int Channels>
__global__
__launch_bounds__(kThreads,
                  Channels > 16 ? 2 : 3) void conv3d_mma(const __grid_constant__ cs_mma_params params) {
  extern __shared__ __align__(1024) uint8_t shared[];
  wait_for_earlier_kernels();
  Block<Type, Channels>(params, shared_address(shared)).run();
}

} // namespace
} // namespace convstep

cudaError_t cs_launch_mma(const cs_mma_params *p, cs_queue queue) {
  using namespace convstep;
  const Grid grid = {p->blocks, kThreads,
                     2 * kPatchBytes + kWeightStages * weight_stage_bytes(p->tile_channels)};
#define CS_LAUNCH(channels)                                                                                  \
  if (p->tile_channels == (channels))                                                                        \
    return launch(p->conv.dtype == CONVSTEP_BF16 ? conv3d_mma<Bf16, channels> : conv3d_mma<F16, channels>,   \
                  *p, grid, queue);
  CS_MMA_TILES(CS_LAUNCH)
  return cudaErrorInvalidValue;
}
