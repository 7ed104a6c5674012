// The filter transform, and before it the search for the weight's exponents. A block takes one output
// channel.
#include "../launch.cuh"
#include "range.cuh"

namespace convstep::staged {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarp, kSpatialTaps = CS_MAX_SPATIAL_TAPS;
constexpr int kVector = sizeof(Vec128) / sizeof(uint16_t);

// A float for each warp, then the weights.
extern __shared__ Vec128 shared[];
constexpr int kReductionBytes = kWarps * sizeof(float);

// One output channel's weights, in shared memory.
struct Filter {
  uint16_t *values = reinterpret_cast<uint16_t *>(shared) + kReductionBytes / 2;
  int channels, taps, channel_step, tap_step;

  // Past the layer's last output channel, all weights are zeros.
  CS_DEVICE Filter(const cs_filter_params &p, int out_channel)
      : channels(out_channel < p.weight.out_channels ? p.weight.in_channels : 0),
        taps(p.filters.time_taps * kSpatialTaps) {
    const cs_volume &view = p.weight.view;
    const bool by_channel = p.loader == CS_WEIGHTS_DENSE || p.loader == CS_WEIGHTS_STRIDED;
    channel_step = by_channel ? taps : 1;
    tap_step = by_channel ? 1 : p.filters.in_channels;
    if (p.loader == CS_WEIGHTS_DENSE)
      for (int i = threadIdx.x * kVector; i < channels * taps; i += kThreads * kVector)
        copy_async(shared_address(values + i), cs_at(&view, out_channel, 0, 0, 0, 0) + i);
    else if (p.loader == CS_WEIGHTS_STRIDED)
      for (int i = threadIdx.x; i < channels * taps; i += kThreads)
        values[i] = *unpacked_at(view, out_channel, i / taps, i % taps);
    else
      for (int tap = warp_index(); tap < taps; tap += kWarps)
        for (int channel = lane_index() * kVector; channel < channels; channel += kWarp * kVector)
          copy_async(shared_address(values + tap * tap_step + channel),
                     p.loader == CS_WEIGHTS_PACKED ? packed_at(p.packed, out_channel, channel, tap)
                                                   : unpacked_at(view, out_channel, channel, tap));
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
  }

  CS_DEVICE uint32_t bits(int channel, int tap) const {
    return channel < channels ? values[channel * channel_step + tap * tap_step] : 0;
  }

  // Calls f with the bits of each of a channel's magnitudes.
  template <class F> CS_DEVICE void for_each_magnitude(int channel, F f) const {
    for (int first = 0; first < taps; first += kSpatialTaps) {
      CS_UNROLL
      for (int tap = 0; tap < kSpatialTaps; tap++)
        f(values[channel * channel_step + (first + tap) * tap_step] & kMagnitude);
    }
  }

  CS_DEVICE uint32_t largest_magnitude(int channel) const {
    uint32_t largest = 0;
    for_each_magnitude(channel, [&](uint32_t magnitude) { largest = max(largest, magnitude); });
    return largest;
  }

  static CS_DEVICE const uint16_t *unpacked_at(const cs_volume &view, int out_channel, int channel, int tap) {
    return cs_at(&view, out_channel, channel, tap / kSpatialTaps, tap / CS_FILTER_SIDE % CS_FILTER_SIDE,
                 tap % CS_FILTER_SIDE);
  }

  static CS_DEVICE const uint16_t *packed_at(const cs_filters &f, int out_channel, int channel, int tap) {
    return f.data + tap / kSpatialTaps * f.set + channel / CS_K_BLOCK * f.k_block +
           tap % kSpatialTaps * f.tap +
           swizzled<CS_K_BLOCK_BYTES>(out_channel * CS_K_BLOCK_BYTES + channel % CS_K_BLOCK * 2) / 2;
  }
};

// In a fixed order, and with the result in every thread.
template <class T, class F> CS_DEVICE T reduce_block(T value, F combine) {
  T *by_warp = reinterpret_cast<T *>(shared);
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  if (lane_index() == 0)
    by_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = by_warp[0];
  for (int warp = 1; warp < kWarps; warp++)
    value = combine(value, by_warp[warp]);
  return value;
}

// An output channel gets the exponent of its largest weight, which transform_filters() then adjusts. An input
// channel gets the largest exponent that any of its weights has after that scaling.
__global__ __launch_bounds__(kThreads) void find_exponents(const __grid_constant__ cs_filter_params p) {
  const int out_channel = gridDim.x - 1 - blockIdx.x; // backwards: the transform starts with what is in L2
  wait_for_earlier_kernels();
  const Filter filter(p, out_channel);
  uint32_t largest = 0;
  for (int channel = threadIdx.x; channel < filter.channels; channel += kThreads)
    largest = max(largest, filter.largest_magnitude(channel));
  const int out_exponent =
      exponent_of(reduce_block(largest, [](uint32_t a, uint32_t b) { return max(a, b); }));
  if (threadIdx.x == 0)
    p.filters.out_exponents[out_channel] = out_exponent;
  for (int channel = threadIdx.x; channel < filter.channels; channel += kThreads)
    if (const uint32_t magnitude = filter.largest_magnitude(channel))
      atomicMax(p.filters.in_exponents + channel, exponent_of(magnitude) - out_exponent + kBias);
}

__global__ __launch_bounds__(kThreads) void transform_filters(const __grid_constant__ cs_filter_params p) {
  const cs_transformed_filters &f = p.filters;
  const int out_channel = f.first_channel + blockIdx.x;
  wait_for_earlier_kernels();
  const int largest = f.out_exponents[out_channel];
  const Filter filter(p, out_channel);
  const auto to_unit = [&](int channel) { return power_of_two(kBias - f.in_exponents[channel] - largest); };

  float total = 0;
  for (int channel = threadIdx.x; channel < filter.channels; channel += kThreads) {
    const float factor = to_unit(channel);
    filter.for_each_magnitude(channel, [&](uint32_t magnitude) { total += factor * Bf16::widen(magnitude); });
  }
  total = reduce_block(total, [](float a, float b) { return a + b; });
  const int excess = exponent_of(__float_as_uint(total) >> 16) + 1 - CS_PRODUCT_SHIFT;
  if (threadIdx.x == 0)
    f.out_exponents[out_channel] = largest + excess;

  const int64_t mode_stride = int64_t{f.out_channels} * cs_filter_depth(&f);
  for (int i = 2 * threadIdx.x; i < cs_filter_depth(&f); i += 2 * kThreads) {
    const int channel = i % f.in_channels, first_tap = i / f.in_channels * kSpatialTaps;
    const Float2 factors = {to_unit(channel), to_unit(channel + 1)};
    Float2 g[CS_MODES];
    CS_UNROLL
    for (int tap = 0; tap < kSpatialTaps; tap++) {
      const Float2 weights = {Bf16::widen(filter.bits(channel, first_tap + tap)),
                              Bf16::widen(filter.bits(channel + 1, first_tap + tap))};
      g[tap / CS_FILTER_SIDE * kIn + tap % CS_FILTER_SIDE] = power_of_two(-excess) * (factors * weights);
    }
    CS_UNROLL
    for (int column = 0; column < CS_FILTER_SIDE; column++)
      transform_filter<kIn>(g + column);
    uint16_t *to = f.modes + int64_t{blockIdx.x} * cs_filter_depth(&f) + i;
    CS_UNROLL
    for (int mode = 0; mode < CS_MODES; mode++, to = opaque(to + mode_stride)) {
      if (mode % kIn == 0)
        transform_filter<1>(g + mode);
      word_at(to) = round<F16>(g[mode]);
    }
  }
}

Grid grid_for(const cs_filter_params &p, int out_channels) {
  return {dim3(out_channels), kThreads, kReductionBytes + cs_filter_depth(&p.filters) * kSpatialTaps * 2};
}

} // namespace
} // namespace convstep::staged

using namespace convstep::staged;

cudaError_t cs_launch_filter_exponents(const cs_filter_params *p, cs_queue queue) {
  return launch(find_exponents, *p, grid_for(*p, cs_round_up(p->weight.out_channels, CS_GROUP_CHANNELS)),
                queue);
}

cudaError_t cs_launch_filter_transform(const cs_filter_params *p, cs_queue queue) {
  return launch(transform_filters, *p, grid_for(*p, p->filters.out_channels), queue);
}
