// GroupNorm's statistics: from x to an affine map for each channel.
#include "../launch.cuh"
#include "walk.cuh"

namespace convstep {
namespace {

// ---- Sums, each in a fixed order ----

// Within each `team` neighbouring lanes. The whole warp must call it.
CS_DEVICE cs_moments add_over_lanes(cs_moments own, int team) {
#pragma unroll 1
  for (int distance = team / 2; distance > 0; distance /= 2)
    own = cs_add_moments(own, {__shfl_xor_sync(kAllLanes, own.sum, distance),
                               __shfl_xor_sync(kAllLanes, own.squares, distance)});
  return own;
}

// Every thread gets the total. Once for each block of kThreads.
CS_DEVICE cs_moments add_over_block(cs_moments own) {
  __shared__ cs_moments of_warps[kThreads / kWarp];
  own = add_over_lanes(own, kWarp);
  if (lane_index() == 0)
    of_warps[threadIdx.x / kWarp] = own;
  __syncthreads();
  cs_moments total = {};
  CS_UNROLL
  for (const cs_moments &each : of_warps)
    total = cs_add_moments(total, each);
  return total;
}

// Adds the first `left` of the values; the others are zeros. The mean of a tally's first values is its pivot.
CS_DEVICE void add_values(cs_tally &tally, const float (&values)[kLoads], int left, bool is_first) {
  if (is_first) {
    CS_UNROLL
    for (const float value : values)
      tally.pivot += value;
    tally.pivot = __fdividef(tally.pivot, static_cast<float>(min(left, kLoads)));
  }
  CS_UNROLL
  for (int i = 0; i < kLoads; i++)
    if (i < left) {
      const float distance = values[i] - tally.pivot;
      tally.sum += distance;
      tally.squares = fmaf(distance, distance, tally.squares);
    }
}

// A tally for each place in the thread's vectors.
template <class Type>
CS_DEVICE void tally_vectors(cs_tally (&tallies)[kElements<Type>], Vectors<Type> x, int steps) {
  CS_UNROLL
  for (cs_tally &tally : tallies)
    tally = {static_cast<float>(steps), 0, 0, 0};
#pragma unroll 1
  for (int left = steps; left > 0; left -= kLoads) {
    Vec128 held[kLoads];
    x.load(held, left);
    CS_UNROLL
    for (int j = 0; j < kElements<Type>; j++) {
      float values[kLoads];
      CS_UNROLL
      for (int i = 0; i < kLoads; i++)
        values[i] = element_of<Type>(held[i], j);
      add_values(tallies[j], values, left, left == steps);
    }
  }
}

template <class Type>
CS_DEVICE cs_moments measure_elements(const Params &p, const Part &part, Share share, float origin) {
  const Clip<Type> x(p.problem.norm.x, part.slab.batch, part.channel);
  cs_pixel_place place = part.place_of(p, share.pixel);
  cs_moments total = {};
#pragma unroll 1
  for (int left = share.steps; left > 0; left -= kLoads) {
    float values[kLoads];
    load_elements(values, p, x, place, left);
    cs_tally tally = {static_cast<float>(min(left, kLoads)), 0, 0, 0};
    add_values(tally, values, left, true);
    total = cs_add_moments(total, cs_moments_of(tally, origin));
  }
  return total;
}

template <class Type> CS_DEVICE float origin_of(const Params &p, const Slab &slab, int group) {
  const Clip<Type> x(p.problem.norm.x, slab.batch, group * p.group_channels.value);
  return Type::widen(*x.at({static_cast<unsigned>(slab.first_frame), 0, 0}));
}

// ---- The kernels ----

// From the end of x to its start. The kernel before has probably left the end in L2, and this one leaves the
// start there for normalize.
CS_DEVICE int block_backwards() { return gridDim.x - 1 - blockIdx.x; }

// A vector may span two groups or more. So the tallies meet in shared memory, where a team adds up a group's.
template <class Type>
__global__ __launch_bounds__(kThreads, 4) void measure_channels_last(const __grid_constant__ Params p) {
  constexpr int kWidth = kElements<Type>;
  __shared__ __align__(16) cs_tally of_threads[kWidth][kThreads + 1]; // one more, to spread over the banks
  const Part part = part_of(p, block_backwards());
  const Share share = share_channels_last<Type>(p, part);
  const Vectors<Type> x(p, part.start_in<Type>(p, p.problem.norm.x), p.x_step, share);
  wait_for_earlier_kernels();

  cs_tally tallies[kWidth];
  tally_vectors(tallies, x, share.steps);
  CS_UNROLL
  for (int j = 0; j < kWidth; j++)
    of_threads[j][threadIdx.x] = tallies[j];
  __syncthreads();

  const int groups = static_cast<int>(p.problem.groups), member = threadIdx.x & (p.team - 1);
#pragma unroll 1
  for (int first = 0; first < groups * p.team; first += p.threads) {
    const int group = (first + threadIdx.x) / p.team,
              count = group < groups ? p.step_pixels.value * p.group_channels.value : 0;
    const float origin = count ? origin_of<Type>(p, part.slab, group) : 0;
    cs_moments total = {};
#pragma unroll 2
    for (int index = member; index < count; index += p.team) {
      int pixel = index;
      const unsigned channel = group * p.group_channels.value + cs_split_off(&pixel, p.group_channels);
      const cs_tally tally = of_threads[channel % kWidth][pixel * p.lanes.value + channel / kWidth];
      total = cs_add_moments(total, cs_moments_of(tally, origin));
    }
    total = add_over_lanes(total, p.team);
    if (count && member == 0)
      p.statistics.moments[int64_t{part.slab.index * groups + group} * p.group_parts + part.index] = total;
  }
}

// The parts of a group's channels are neighbouring blocks.
template <class Type>
__global__ __launch_bounds__(kThreads, 4) void measure_planes(const __grid_constant__ Params p) {
  const Part part = part_of(p, block_backwards());
  auto *start = part.start_in<Type>(p, p.problem.norm.x);
  const PlaneCut<Type> cut(part, start, p.has_vectors);
  const Share vectors = cut.share_vectors(), elements = cut.share_elements();
  wait_for_earlier_kernels();

  const float origin = origin_of<Type>(p, part.slab, cs_quotient(part.channel, p.group_channels));
  cs_tally tallies[kElements<Type>];
  tally_vectors(tallies, Vectors<Type>(p, start, 1, vectors), vectors.steps);
  cs_moments total = {};
  CS_UNROLL
  for (const cs_tally &tally : tallies)
    total = cs_add_moments(total, cs_moments_of(tally, origin));
  if (elements.steps)
    total = cs_add_moments(total, measure_elements<Type>(p, part, elements, origin));
  total = add_over_block(total);
  if (threadIdx.x == 0)
    p.statistics.moments[block_backwards()] = total;
}

template <class Type>
__global__ __launch_bounds__(kThreads) void map_group(const __grid_constant__ Params p) {
  const cs_norm &n = p.problem.norm;
  const int groups = static_cast<int>(p.problem.groups), group = blockIdx.x % groups;
  const Slab slab(p, blockIdx.x / groups);
  const cs_moments *parts = p.statistics.moments + int64_t{blockIdx.x} * p.group_parts;
  wait_for_earlier_kernels();

  const float origin = origin_of<Type>(p, slab, group);
  cs_moments total = {};
#pragma unroll 1
  for (int64_t first = threadIdx.x; first < p.group_parts; first += kLoads * kThreads) {
    cs_moments held[kLoads] = {};
    CS_UNROLL
    for (int i = 0; i < kLoads; i++)
      if (first + i * kThreads < p.group_parts)
        held[i] = parts[first + i * kThreads];
    CS_UNROLL
    for (const cs_moments &each : held)
      total = cs_add_moments(total, each);
  }
  total = add_over_block(total);
#pragma unroll 1
  for (int member = threadIdx.x; member < p.group_channels.value; member += kThreads) {
    const int channel = group * p.group_channels.value + member;
    const float gamma = parameter_at<Type>(n.gamma, CS_NO_GAMMA, slab.batch, channel);
    const float beta = parameter_at<Type>(n.beta, CS_NO_BETA, slab.batch, channel);
    cs_set_map(p.statistics.maps, slab.index * n.channels + channel,
               cs_standardizer_of(&p.problem, total, origin), gamma, beta);
  }
}

template <class Type> cudaError_t launch_statistics(const Params &p, cs_queue queue) {
  const cudaError_t error = launch(p.channels_last ? measure_channels_last<Type> : measure_planes<Type>, p,
                                   {static_cast<unsigned>(p.blocks), p.threads}, queue);
  const auto groups = static_cast<unsigned>(p.problem.slabs * p.problem.groups);
  return error != cudaSuccess ? error : launch(map_group<Type>, p, {groups, kThreads}, queue);
}

} // namespace
} // namespace convstep

cudaError_t cs_launch_group_statistics(const cs_group_norm_params *p, cs_queue queue) {
  using namespace convstep;
  const convstep_dtype dtype = p->problem.norm.dtype;
  return (dtype == CONVSTEP_BF16  ? launch_statistics<Bf16>
          : dtype == CONVSTEP_F16 ? launch_statistics<F16>
                                  : launch_statistics<F32>)(*p, queue);
}
