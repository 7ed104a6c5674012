// From a consumer warp's accumulators to y, a round of subtiles at a time (see Staging::kPerRound):
//
//   fp32 outputs --> each fusion in turn --> 16 bits --> staging buffer --> TMA store, or element by element
//
// A fusion may change the outputs, as the bias does, or only observe them, as sums for a norm would. The main
// loop knows of none. To add one, list it in each_fusion() below. It is a class in fusions.cuh with two
// members:
//
//   prefetch(tile)               during the tile's last K-step: start loading what apply() will need
//   apply(outputs, tile, first)  for the round from subtile `first` on, whose buffers it may use
#pragma once

#include "fusions.cuh"

namespace convstep {

template <class Tile, class Type> class Epilogue {
public:
  CS_DEVICE Epilogue(const Params &p, Shared shared, int warp)
      : p(p), staging(p, shared, warp), bias(p, shared, warp), residual(p, shared, warp) {}

  CS_DEVICE void prefetch(const Origin &tile) {
    each_fusion([&](auto &fusion) { fusion.prefetch(tile); });
  }

  CS_DEVICE void write(float (&outputs)[Tile::kOutputs], const Origin &tile) {
    CS_UNROLL
    for (int first = 0; first < Buffers::kSubtiles; first += Buffers::kPerRound) {
      each_fusion([&](auto &fusion) { fusion.apply(outputs, tile, first); });
      Buffers::each_subtile(p.config.y, first,
                            [&](auto layout, int subtile) { store(layout, outputs, tile, subtile); });
    }
  }

  // Before the block exits, TMA must have read the staging buffers.
  CS_DEVICE void drain() const { wait_for_tma_stores<0>(); }

private:
  using Buffers = Staging<Tile>;

  const Params &p;
  const Buffers staging;
  AddBias<Tile, Type> bias;
  AddResidual<Tile, Type> residual;

  template <class F> CS_DEVICE void each_fusion(F f) {
    f(bias);
    f(residual);
  }

  template <class Layout>
  CS_DEVICE void store(Layout, const float (&outputs)[Tile::kOutputs], const Origin &tile,
                       int subtile) const {
    staging.claim(subtile);
    CS_UNROLL
    for (int vec = 0; vec < Layout::kVecs; vec++) {
      Vec128 rounded = {};
      CS_UNROLL
      for (int i = 0; i < kVecElements; i += 2)
        if (const int high = Layout::accumulator_of(subtile, vec, i + 1); high < Tile::kOutputs)
          rounded.word[i / 2] =
              Type::round_two(outputs[Layout::accumulator_of(subtile, vec, i)], outputs[high]);
      Layout::store(staging.buffer(subtile), vec, rounded);
    }
    fence_async_proxy();
    __syncwarp();
    if (!p.config.y.uses_tma)
      staging.template copy_elements<Layout, false>(p.conv.y, tile, subtile);
    else if (lane_index() == 0)
      tma_store(staging.buffer(subtile), p.y_map, staging.template corner<Layout>(tile, subtile));
    __syncwarp();
  }
};

} // namespace convstep
