// The warps of the portable conv3d kernel that multiply.
#pragma once

#include "epilogue.cuh"
#include "mma.cuh"
#include "pipeline.cuh"

namespace convstep::mma {

// A consumer's part of a tile.
struct Part {
  static constexpr unsigned kPlaces = kConsumerWarps / 2, kPanePlaces = kPlaces / CS_MMA_PANES;
  Origin first;
  int pane, row;           // where it lies in the tile
  int first_slice, slices; // it may have none
  int passes;
  uint32_t scratch;

  // Parts count through a tile's consumers, and then through the tiles. During the main loop there are no
  // registers for more than that index. So a part is made anew for each use, and the reduction keeps the
  // compiler from seeing that it comes out the same.
  CS_DEVICE Part(const cs_mma_params &params, unsigned index) {
    index = __reduce_min_sync(kAllLanes, index);
    const Tile tile(params, index / kConsumerWarps);
    const unsigned warp = index % kConsumerWarps, is_second = warp / kPlaces;
    pane = warp % kPlaces / kPanePlaces;
    row = warp % kPanePlaces * kWarpRows;
    // The two warps with the same pixels also share a tensor core, so an odd number of slices wastes nothing.
    const unsigned all_slices = (tile.channels + CS_MMA_SLICE - 1U) / CS_MMA_SLICE;
    first_slice = is_second * ((all_slices + 1) / 2);
    slices = (all_slices + 1 - is_second) / 2;
    first = tile.origin(pane);
    first.row += row;
    first.channel += first_slice * CS_MMA_SLICE;
    passes = params.conv.weight.taps.frames - cs_first_time_tap(&params.conv, tile.frame);
    scratch = shared_base() + kScratchOffset + warp * kWarp * kVecBytes;
  }
};

template <class Type, bool WritesFp32> class Consumer {
public:
  CS_DEVICE explicit Consumer(const cs_mma_params &params) : params(params) {}

  CS_DEVICE void run(int warp) {
    static_assert(kWarpSlices == 4 && CS_MMA_MAX_FP32_SLICES == 2 * 3);
    for (index = blockIdx.x * kConsumerWarps + warp; index / kConsumerWarps < params.plan.tiles;
         index += gridDim.x * kConsumerWarps) {
      const Part part(params, index);
      if (!WritesFp32 && part.slices > 3)
        make<4>(part);
      else if (part.slices > 2)
        make<3>(part);
      else if (part.slices > 1)
        make<2>(part);
      else if (part.slices > 0)
        make<1>(part);
      else
        each_filter_column(part, params.plan.k_blocks, [](uint32_t, uint32_t) {});
    }
  }

private:
  const cs_mma_params &params;
  unsigned index;   // of the part
  unsigned use = 0; // of the weights' pipeline, which goes through three stages in a K-step

  CS_DEVICE unsigned step() const { return use / CS_FILTER_SIDE; }

  template <int Slices> CS_DEVICE void make(const Part &part) {
    SliceSums sums[Slices] = {};
    if constexpr (!WritesFp32)
      start_sums<Type>(params, part.first, sums, part.scratch);
    each_filter_column(part, params.plan.whole_k_blocks, [&](uint32_t pixels, uint32_t filters) {
      multiply(sums, pixels, filters);
      multiply(sums, pixels + 2 * HaloTile::kPlaneBytes, filters ^ kHalfBit);
    });
    if (params.plan.whole_k_blocks < params.plan.k_blocks)
      each_filter_column({params, index}, 1,
                         [&](uint32_t pixels, uint32_t filters) { multiply(sums, pixels, filters); });
    const Part again(params, index);
    if constexpr (WritesFp32)
      write_fp32_sums(params, again.first, sums);
    else
      write_sums<Type>(params, again.first, sums, again.scratch);
  }

  // The main loop. Calls f with this lane's two addresses for ldmatrix.
  template <class F> CS_DEVICE void each_filter_column(const Part &part, int k_blocks, F f) {
    const unsigned end = use + CS_FILTER_SIDE * k_blocks * part.passes, lane = fresh_lane_index();
    uint32_t pixels =
        halo_tile_for(step()).pane(part.pane).address(part.row, lane % 16, lane / 16 * kVecElements);
    uint32_t filters = weights_for(use) + part.first_slice * kSliceBytes +
                       weight_offset(lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll 1
    while (use != end) {
      HaloTilePipeline::wait_until_full(step());
#pragma unroll 1
      do {
        WeightPipeline::wait_until_full(use);
        f(pixels, filters);
        // Or else the compiler keeps copies of these, and what it has made from them, through the multiplies.
        asm volatile("" : "+r"(use), "+r"(pixels), "+r"(filters));
        WeightPipeline::release(use);
        pixels += kVecBytes;
        filters ^= kStageBit;
      } while (++use % CS_FILTER_SIDE);
      HaloTilePipeline::release(step() - 1);
      pixels += (step() % kStages ? HaloTile::kBytes : -HaloTile::kBytes) - CS_FILTER_SIDE * kVecBytes;
    }
  }

  // Sixteen input channels through one column of the filter. A row of pixels is loaded once for all its taps.
  template <int Slices>
  CS_DEVICE void multiply(SliceSums (&sums)[Slices], uint32_t pixels, uint32_t filters) {
    const auto load_row = [&](int row) {
      const Vec128 vec = load_matrices<false>(pixels + row * HaloTile::kRowBytes);
      return Type::kDtype == CONVSTEP_F32 ? round_to_tf32(vec) : vec;
    };
    const auto load_weights = [&](int i) {
      return load_matrices<false>(filters + i % Slices * kSliceBytes + i / Slices * kTapBytes);
    };
    Vec128 rows[kWarpRows + CS_HALO], next = load_weights(0);
    CS_UNROLL
    for (int row = 0; row < kWarpRows; row++)
      rows[row] = load_row(row);
    CS_UNROLL
    for (int i = 0; i < CS_FILTER_SIDE * Slices; i++) {
      const int tap = i / Slices, slice = i % Slices;
      const Vec128 w = next;
      if (tap > 0 && slice == 0)
        rows[tap + kWarpRows - 1] = load_row(tap + kWarpRows - 1);
      if (i + 1 < CS_FILTER_SIDE * Slices)
        next = load_weights(i + 1);
      CS_UNROLL
      for (int k = 0; k < 2 * kWarpRows; k++)
        multiply_add<Type>(sums[slice][k % kWarpRows][k / kWarpRows], rows[k % kWarpRows + tap],
                           w.word[k / kWarpRows * 2], w.word[k / kWarpRows * 2 + 1]);
      // One fence for each row that is still to load. Any more cost time.
      if (Slices == kWarpSlices && slice == 1 && tap + 1 < CS_FILTER_SIDE)
        scheduling_fence();
    }
  }
};

} // namespace convstep::mma
