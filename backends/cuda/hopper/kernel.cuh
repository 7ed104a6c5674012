// The Hopper conv3d kernel: persistent blocks of three warpgroups.
//
//   x, cache --> [boxes] --> two warps --> [patches] --+
//                                                      +--> two math warpgroups --> [buffers] --> y
//   weights ------------------------------> [weights] --+
//
// Brackets are shared memory, and the copy engine moves everything into and out of it. For one time tap and
// 32 channels a patch is loaded once, and its nine spatial taps are nine start addresses for wgmma.
//
// Every branch on the lane ends in __syncwarp(), even where nothing needs ordering. Without one, ptxas no
// longer takes a warp's counters and descriptors for uniform, and keeps them in the sums' registers.
#pragma once

#include "../launch.cuh"
#include "epilogue.cuh"
#include "loaders.cuh"
#include "wgmma.cuh"

namespace convstep {

constexpr int kBlockThreads = (CS_MATH_WARPS + 4) * kWarp;

template <class Tile, class Type> class MathWarp {
public:
  CS_DEVICE MathWarp(const Params &p, Shared shared, int warp)
      : p(p), agenda(shared), weights(shared.weights()), patches(shared.patches()), epilogue(p, shared, warp),
        warp(warp) {}

  CS_DEVICE void run() {
    agenda.each([&](Span span) {
      if (span.begin > 0)
        resume(span.begin);

      if constexpr (Tile::kPairs)
        run_pair(span);
      else
        run_direct(span);
      if (parks(span))
        park(span.end);
    });
    announce_parking();
    epilogue.finish();
  }

private:
  static constexpr int kSums = Tile::kProducts, kStashed = Tile::kPairs ? kSums / 2 : 0;
  static constexpr int kSlices = Tile::kThin ? 1 : 3; // in half a filter row
  static_assert(kSums + kStashed <= CS_PARKED_WORDS);

  const Params &p;
  Agenda agenda;
  Ring weights, patches;
  Epilogue<Tile, Type> epilogue;
  const int warp;
  float sums[kSums];            // a tile's first product overwrites them
  uint32_t stash[kStashed + 1]; // a pair's other accumulator, in bf16

  bool has_parked = false;

  CS_DEVICE bool parks(Span span) const { return span.end < span.passes * p.schedule.chunks.value; }

  CS_DEVICE Origin output(int later_frames) const {
    Origin origin = agenda.origin();
    origin.frame += later_frames;
    return origin;
  }

  // Part of a filter row, as one group of products. Its slices of 16 channels count through the three taps
  // for the first half of the chunk, and then for the second. A thin tile takes all taps in one.
  template <int First, int End>
  CS_DEVICE void issue(const Operand &filters, const Operand &pixels, int row_tap, bool adds) {
    const typename Tile::Patch order = Tile::patch(0, p.line_pixels);
    begin_products();
    CS_UNROLL
    for (int slice = First; slice < End; slice++) {
      const int half = slice / kSlices, column_tap = slice % kSlices;
      const uint64_t w = filters.at(column_tap * Tile::kChannels, half);
      CS_UNROLL
      for (int block = 0; block < Tile::kBlocks + Tile::kThin; block++) {
        constexpr int kWidth = Tile::kThin ? 3 * Tile::kWidth : Tile::kWidth;
        const uint64_t x =
            pixels.at(row_tap * order.row_step + (column_tap + 8 * block) * order.column_step, half);
        wgmma<Type, kWidth>(sums + block * kWidth / 2, Tile::kWeightsFirst ? w : x,
                            Tile::kWeightsFirst ? x : w, adds || slice > 0);
      }
    }
    commit_products();
  }

  // Weights may have come from the other block of the cluster, so both hear that they have been read.
  CS_DEVICE void release(Barrier weights_read, Barrier patch_read, bool patch_too) const {
    weights_read.arrive_in_block_if(lane_index() < p.schedule.cluster_size, lane_index());
    patch_read.arrive_if(patch_too && lane_index() == 0);
  }

  // The main loop. Products are always in flight, so a slot is released once the next row's first have begun.
  // `last_chunk` counts the steps up to the first that takes the last chunk, which may be half empty.
  CS_DEVICE void multiply(int steps, int last_chunk, bool continues, bool completes, int later_frames) {
    const typename Tile::Patch order = Tile::patch(0, p.line_pixels);
    const int group = warp / 4;
    const int first_pixel =
        Tile::group_row(group) * order.row_step + Tile::group_column(group) * order.column_step;
    Barrier weights_read = {}, patch_read = {};
    pin(sums);
    bool first = true;
    do {
      if (completes && steps == 1)
        epilogue.prefetch(output(later_frames));
      const bool both_halves =
          (Tile::kPairs ? last_chunk != 0 : last_chunk > 0) || halves_of(p, p.schedule.chunks.value - 1) == 2;
      patches.wait_full();
      const Operand pixels(patches.data() + first_pixel * CS_CHUNK_BYTES,
                           Tile::kWeightsFirst ? order.column_step : order.row_step);
      CS_UNROLL
      for (int row_tap = 0; row_tap < 3; row_tap++) {
        weights.wait_full();
        const Operand filters(weights.data() + Tile::group_channel(group) * CS_CHUNK_BYTES, 8);
        const bool in_flight = row_tap > 0 || !first;
        issue<0, 1>(filters, pixels, row_tap, in_flight || continues);
        wait_for_products<1>();
        if (in_flight)
          release(weights_read, patch_read, row_tap == 0);
        if (both_halves)
          issue<1, 2 * kSlices>(filters, pixels, row_tap, true);
        else
          issue<1, kSlices>(filters, pixels, row_tap, true);
        weights_read = weights.empty();
        weights.advance();
      }
      patch_read = patches.empty();
      patches.advance();
      last_chunk--;
      first = false;
      announce_parking();
    } while (--steps > 0);
    wait_for_products<0>();
    pin(sums);
    release(weights_read, patch_read, true);
  }

  CS_DEVICE void run_direct(Span span) {
    multiply(span.end - span.begin, (p.schedule.chunks.value - 1) * span.passes - span.begin, span.begin > 0,
             !parks(span), 0);
    if (parks(span))
      return;
    if constexpr (Tile::kThin) {
      float outputs[Tile::kSums];
      add_column_taps(outputs);
      epilogue.write(outputs, output(0));
    } else {
      epilogue.write(sums, output(0));
    }
  }

  // An output takes tap k's product from k columns on: 4k lanes up, or in the next block's first lanes.
  CS_DEVICE void add_column_taps(float (&outputs)[Tile::kSums]) const {
    constexpr int kEach = Tile::kWidth / 2;
    CS_UNROLL
    for (int i = 0; i < Tile::kSums; i++) {
      const int first = i / kEach * 3 * kEach + i % kEach;
      outputs[i] = sums[first];
      CS_UNROLL
      for (int tap = 1; tap < 3; tap++) {
        const float offered =
            lane_index() < 4 * tap ? sums[first + (3 + tap) * kEach] : sums[first + tap * kEach];
        outputs[i] += __shfl_sync(kAllLanes, offered, lane_index() + 4 * tap);
      }
    }
  }

  // See Pass. The sums become m1, then m2, y0 and y1, while the stash holds m1 and then m1 - m2.
  CS_DEVICE void run_pair(Span span) {
    const int all = p.schedule.chunks.value;
#pragma unroll 1
    for (int pass = quotient(span.begin, p.schedule.chunks); pass * all < span.end; pass++) {
      const bool completes = (pass + 1) * all <= span.end;

      const bool writes = pass == 2 || pass == 3 || pass == CS_TRIPLE_PASSES - 1;
      const int first = max(span.begin - pass * all, 0);
      multiply(min(span.end - pass * all, all) - first, (pass % 2 ? 0 : all - 1) - first,
               (pass >= 2 && pass != CS_PAIR_PASSES) || first > 0, completes && writes,
               kPairPasses[pass].output);
      if (!completes)
        return;
      if (writes)
        epilogue.write(sums, output(kPairPasses[pass].output));
      if (pass == 0)
        each_pair([](float &low, float &high, uint32_t &kept) { kept = Bf16::round_pair(low, high); });
      else if (pass == 1)
        each_pair([](float &low, float &high, uint32_t &kept) {
          const float m1_low = Bf16::widen(kept), m1_high = Bf16::widen_high(kept);
          kept = Bf16::round_pair(m1_low - low, m1_high - high);
          low += m1_low;
          high += m1_high;
        });
      else if (pass == 2)
        each_pair([](float &low, float &high, uint32_t &kept) {
          low = Bf16::widen(kept);
          high = Bf16::widen_high(kept);
        });
    }
  }

  template <class F> CS_DEVICE void each_pair(F f) {
    CS_UNROLL
    for (int i = 0; i < kStashed; i++)
      f(sums[2 * i], sums[2 * i + 1], stash[i]);
  }

  CS_DEVICE uint4 *parked(int block) const {
    return static_cast<uint4 *>(p.parked) + (block * CS_MATH_WARPS + warp) * (CS_PARKED_WORDS / 4) * kWarp +
           lane_index();
  }

  CS_DEVICE bool uses_stash(int step) const {
    return step >= p.schedule.chunks.value && step < 3 * p.schedule.chunks.value;
  }

  CS_DEVICE void park(int step) {
    uint4 *to = parked(blockIdx.x);
    CS_UNROLL
    for (int i = 0; i < kSums; i += 4, to += kWarp)
      __stcg(reinterpret_cast<float4 *>(to), make_float4(sums[i], sums[i + 1], sums[i + 2], sums[i + 3]));
    if (uses_stash(step)) {
      CS_UNROLL
      for (int i = 0; i < kStashed; i += 4, to += kWarp)
        __stcg(to, make_uint4(stash[i], stash[i + 1], stash[i + 2], stash[i + 3]));
    }
    has_parked = true;
  }

  // A step later, when waiting for the parked sums to reach L2 no longer idles the tensor cores.
  CS_DEVICE void announce_parking() {
    if (!has_parked)
      return;
    __syncwarp();
    if (lane_index() == 0)
      raise_flag(p.flags + blockIdx.x * CS_MATH_WARPS + warp);
    __syncwarp();
    has_parked = false;
  }

  // Lowers the flag again, for a launch that follows on the same workspace.
  CS_DEVICE void resume(int step) {
    const int block = blockIdx.x - p.schedule.gang_size.value * p.schedule.cluster_size;
    unsigned *flag = p.flags + block * CS_MATH_WARPS + warp;
    const uint4 *from = parked(block);
    announce_parking();
    wait_for_flag(flag);
    __syncwarp();
    CS_UNROLL
    for (int i = 0; i < kSums; i += 4, from += kWarp) {
      const float4 v = __ldcg(reinterpret_cast<const float4 *>(from));
      sums[i] = v.x, sums[i + 1] = v.y, sums[i + 2] = v.z, sums[i + 3] = v.w;
    }
    if (uses_stash(step)) {
      CS_UNROLL
      for (int i = 0; i < kStashed; i += 4, from += kWarp) {
        const uint4 v = __ldcg(from);
        stash[i] = v.x, stash[i + 1] = v.y, stash[i + 2] = v.z, stash[i + 3] = v.w;
      }
    }
    __syncwarp();
    if (lane_index() == 0)
      *flag = 0;
    __syncwarp();
  }
};

template <class Tile, class Type>
__global__ __launch_bounds__(kBlockThreads, 1) void conv3d_hopper(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  const Shared shared = {p, shared_address(memory)};
  const int warp = warp_index();
  const bool gathers = !Tile::kPairs && p.loader == CS_LOAD_GATHER;

  if (threadIdx.x == 0) {
    const int makers = gathers ? kGatheringWarps : kTurningWarps;
    shared.agenda().init(1, kBlockThreads / kWarp);
    shared.weights().init(1, CS_MATH_WARPS * p.schedule.cluster_size);
    shared.boxes().init(1, kTurningWarps);
    shared.patches().init(makers, CS_MATH_WARPS + makers);
    for (int i = 0; i < CS_MATH_WARPS; i++)
      shared.residual(i).init(1);
    fence_async_proxy();
    prefetch_map(p.weight_map);
    if (!gathers) {
      prefetch_map(p.source_maps[CS_X]);
      if (p.conv.cached_frames)
        prefetch_map(p.source_maps[CS_CACHE]);
    }
  }
  __syncthreads();
  sync_cluster();
  if (warp < CS_MATH_WARPS || (warp < CS_MATH_WARPS + kGatheringWarps && !p.follows_preparation))
    wait_for_earlier_kernels();

  if (warp < CS_MATH_WARPS) {
    grow_registers<Tile::kMathRegisters>();
    MathWarp<Tile, Type>(p, shared, warp).run();
  } else {
    shrink_registers<Tile::kLoaderRegisters>();
    const int role = warp - CS_MATH_WARPS;
    if (role == kGatheringWarps) {
      stream_weights<Tile>(p, shared);
    } else if (gathers) {
      PatchMaker<Tile>(p, shared, role).gather_all();
    } else if (role < kTurningWarps) {
      PatchMaker<Tile>(p, shared, role).turn_all();
    } else if (!Tile::kPairs && p.loader == CS_LOAD_IN_PLACE) {
      Fetcher<Tile>(p, shared).fetch_patches();
    } else {
      Fetcher<Tile>(p, shared).fetch_boxes();
    }
  }
  __syncwarp();
  sync_cluster(); // no block leaves while the other may still signal it
}

// Launches the kernel if `tile` is this one.
template <class Type, int Channels, int Rows, int Columns, bool Pairs>
void launch_if_tile(const cs_tile &tile, const Params &p, cs_queue queue, cudaError_t &result) {
  const cs_schedule &s = p.schedule;
  if (tile.channels == Channels && tile.rows == Rows && tile.columns == Columns)
    result =
        launch(conv3d_hopper<Tile<Channels, Rows, Columns, Pairs>, Type>, p,
               {s.clusters.value * s.cluster_size, kBlockThreads, p.shared_bytes, s.cluster_size}, queue);
}

// Each of the three families has a source file of its own, so that they compile side by side.
#define CS_DEFINE_LAUNCH(name, Element, TILES, pairs)                                                        \
  cudaError_t name(const cs_tile *tile, const cs_hopper_params *params, cs_queue queue) {                    \
    using Type = convstep::Element;                                                                          \
    constexpr bool kPairs = pairs;                                                                           \
    cudaError_t result = cudaErrorInvalidValue;                                                              \
    TILES(CS_LAUNCH_IF_TILE)                                                                                 \
    return result;                                                                                           \
  }
#define CS_LAUNCH_IF_TILE(channels, rows, columns)                                                           \
  convstep::launch_if_tile<Type, channels, rows, columns, kPairs>(*tile, *params, queue, result);

} // namespace convstep
