// The portable conv3d kernel's producer warps. While the consumers multiply one K-step, these fill the next
// one's halo tile, fetch weights two phases ahead, and write cache_out.
#pragma once

#include "../carry.cuh"
#include "loaders.cuh"

namespace convstep::mma {

template <class Bits, int Channels, class Loader> class Producer {
public:
  CS_DEVICE Producer(const cs_mma_params &params, Shared<Channels> shared, int warp)
      : params(params), p(params.conv), shared(shared), origin(locate(params)), warp(warp), loader(warp) {}

  CS_DEVICE void run() {
    KStep step(p, origin), next = step;
    loader.load(p, origin, k_block_of(next), 0);
    // The first round is the prologue: it fills the first halo tile, and the consumers do not run yet.
    for (bool consumed = false; step.channels(p) > 0; consumed = true, step = next, next = next.next(p)) {
#pragma unroll 1
      for (int phase = 0; phase < kPhases; phase++) {
        if (consumed) {
          wait_for_copies<1>();
          sync_block();
        }
        // Into the place that the consumers have just left.
        if (phase > 0 || consumed)
          fetch_weights(phase > 0 ? next : step, phase > 0 ? phase - 1 : kPhases - 1);
        loader.store(p, origin, k_block_of(next), shared.halo_tile(next.stage), phase);
        commit_copies();
        const bool last = phase == kPhases - 1;
        loader.load(p, origin, k_block_of(last ? next.next(p) : next), last ? 0 : phase + 1);
        __syncwarp();
        if (consumed && phase == 1)
          carry(step);
      }
    }
    wait_for_copies<0>();
    sync_block();
  }

private:
  const cs_mma_params &params;
  const cs_conv3d &p;
  const Shared<Channels> shared;
  const Origin origin;
  const int warp;
  Loader loader;

  CS_DEVICE int thread_index() const { return warp * kWarp + lane_index(); }

  CS_DEVICE KBlock k_block_of(KStep step) const {
    const cs_frame frame = cs_stream_frame(&p, origin.frame + step.time_tap);
    const cs_volume &source = p.sources[frame.source];
    return {source, cs_at(&source, origin.batch, step.k_block * CS_K_BLOCK, frame.index, 0, 0),
            step.channels(p)};
  }

  // One column of the filter. Output channels past the last one repeat it, and their results are dropped.
  CS_DEVICE void fetch_weights(KStep step, int phase) const {
    constexpr int kAtOnce = kProducerWarps * kWarp / kVecsPerPixel;
    if (step.channels(p) <= 0)
      return;
    const cs_filters &f = params.filters;
    const int out_channel = thread_index() / kVecsPerPixel, vec = thread_index() % kVecsPerPixel;
    const uint16_t *first = f.data + step.time_tap * f.set + step.k_block * f.k_block + phase * f.tap +
                            (f.swizzled ? vec ^ out_channel / 2 % 4 : vec) * kVecElements;
    CS_UNROLL
    for (int done = 0; done < Channels; done += kAtOnce) {
      const uint16_t *from =
          first +
          min(origin.channel + done + out_channel, static_cast<int>(p.out_channels) - 1) * f.out_channel;
      CS_UNROLL
      for (int row_tap = 0; row_tap < CS_FILTER_SIDE; row_tap++, advance(from, CS_FILTER_SIDE * f.tap))
        copy_async(shared.weights(phase, row_tap, out_channel, vec * kVecElements) + done * CS_K_BLOCK_BYTES,
                   from);
    }
  }

  CS_DEVICE void carry(KStep step) const {
    const int frame = carry_frame<Channels>(p, origin, origin.frame + step.time_tap, step.k_block,
                                            params.plan.channel_tiles);
    if (frame >= 0)
      write_carry<kProducerWarps * kWarp, Bits>(
          p, params.plan.carry_layout, shared.halo_tile(step.stage),
          carry_window<HaloTile>(p, origin).moved(frame, step.k_block * CS_K_BLOCK), thread_index());
  }
};

} // namespace convstep::mma
