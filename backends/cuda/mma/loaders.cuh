// The portable conv3d kernel's loading warps. During a step they fill the next one's patch, ask for weights
// two phases ahead, and write cache_out.
#pragma once

#include "block.cuh"

namespace convstep::mma {

// What a step's patch is made from.
struct Chunk {
  const cs_volume &source;
  const uint16_t *first; // at the frame's first pixel
  int channels;
};

// For any strides. A thread holds two pixels from the end of one phase to the start of the next.
class Gatherer {
public:
  CS_DEVICE explicit Gatherer(int warp)
      : thread(warp * kWarp + lane_index()), row(min(thread, kPixels - 1) / Patch::kColumns),
        column(min(thread, kPixels - 1) % Patch::kColumns) {}

  CS_DEVICE void prepare(const cs_conv3d &p, const Origin &origin, const Chunk &chunk, int phase) {
    CS_UNROLL
    for (int i = 0; i < kHeld; i++)
      held[i].load(find_pixel(p, chunk.source, chunk.first, origin, row_of(phase, i), column),
                   chunk.source.channel, chunk.channels);
  }

  CS_DEVICE void fill(const cs_conv3d &, const Origin &, const Chunk &, Patch patch, int phase) const {
    CS_UNROLL
    for (int i = 0; i < kHeld * kGroups; i++)
      if (thread < kPixels)
        store_shared(patch.address(row_of(phase, i / kGroups), column, i % kGroups),
                     held[i / kGroups].group(i % kGroups));
  }

private:
  static constexpr int kHeld = 2, kRows = Patch::kRows / kPhases / kHeld, kPixels = kRows * Patch::kColumns;
  static_assert(kPixels <= kLoadingWarps * kWarp && kRows * kHeld * kPhases == Patch::kRows);
  const int thread, row, column;
  Gathered held[kHeld];

  CS_DEVICE int row_of(int phase, int i) const { return (phase * kHeld + i) * kRows + row; }
};

// For planar sources. A thread holds eight channels of half a row, and of the halo pixel on that side.
class Turner {
public:
  CS_DEVICE explicit Turner(int warp)
      : row((warp * kWarp + lane_index()) / (2 * kGroups)), group(lane_index() / 2 % kGroups),
        side(lane_index() % 2) {}

  CS_DEVICE void prepare(const cs_conv3d &p, const Origin &origin, const Chunk &chunk, int phase) {
    const Nearest h(p, origin.row - 1 + phase * kRows + row, p.size.row),
        w(p, origin.column - 1 + halo_column(p, origin), p.size.column);
    const uint16_t *line = chunk.first + h.index * chunk.source.row + group * kGroup * chunk.source.channel;
    const uint16_t *run = line + origin.column + side * kRun, *pixel = line + w.index;
    const int channels = h.counts & row < kRows ? chunk.channels - group * kGroup : 0;
    const int run_channels = has_run(p, origin) ? channels : 0, pixel_channels = w.counts ? channels : 0;
    CS_UNROLL
    for (int c = 0; c < kGroup; c++, advance(run, chunk.source.channel)) {
      const Vec128 quad = c < run_channels ? load_quad(run) : Vec128{};
      CS_UNROLL
      for (int pair = 0; pair < kRun / 2; pair++)
        pairs[pair][c] = quad.word[pair];
    }
    CS_UNROLL
    for (int c = 0; c < kGroup; c++, advance(pixel, chunk.source.channel))
      halo[c] = c < pixel_channels ? load_element(pixel) : 0;
  }

  CS_DEVICE void fill(const cs_conv3d &p, const Origin &origin, const Chunk &, Patch patch, int phase) const {
    if (row >= kRows)
      return;
    const int patch_row = phase * kRows + row;
    // The two sides store a pair's pixels in opposite order, and so to different banks.
    CS_UNROLL
    for (int i = 0; i < kRun; i++)
      store_shared(patch.address(patch_row, 1 + side * kRun + (i ^ side), group),
                   join_halves(pairs[i / 2], i % 2 != side));
    store_shared(patch.address(patch_row, halo_column(p, origin), group), join_halves(halo, false));
  }

private:
  static constexpr int kRows = Patch::kRows / kPhases, kRun = kSide / 2;
  static_assert(kRows * 2 * kGroups <= kLoadingWarps * kWarp);
  const int row, group, side;
  uint32_t pairs[kRun / 2][kGroup], halo[kGroup];

  CS_DEVICE bool has_run(const cs_conv3d &p, const Origin &origin) const {
    return origin.column + side * kRun < static_cast<int>(p.size.column);
  }

  // A frame may end halfway through the tile.
  CS_DEVICE int halo_column(const cs_conv3d &p, const Origin &origin) const {
    return side * (has_run(p, origin) ? kSide + 1 : kRun + 1);
  }
};

// For channels-last sources: four lanes copy a pixel. What the first phase asks for lands within the step.
class Copier {
public:
  CS_DEVICE explicit Copier(int warp) : warp(warp) {}

  CS_DEVICE void prepare(const cs_conv3d &, const Origin &, const Chunk &, int) const {}

  CS_DEVICE void fill(const cs_conv3d &p, const Origin &origin, const Chunk &chunk, Patch patch,
                      int phase) const {
    if (phase > 0)
      return;
    const int group = lane_index() % kGroups;
#pragma unroll 1
    for (int column = lane_index() / kGroups; column < Patch::kColumns; column += kWarp / kGroups) {
      const Nearest w(p, origin.column - 1 + column, p.size.column);
      const uint16_t *first = chunk.first + w.index * chunk.source.column + group * kGroup;
      CS_UNROLL
      for (int top = 0; top < Patch::kRows; top += kLoadingWarps) {
        const Nearest h(p, origin.row - 1 + top + warp, p.size.row);
        copy_async_or_zeros(patch.address(top + warp, column, group), first + h.index * chunk.source.row,
                            h.counts & w.counts & group * kGroup < chunk.channels);
      }
    }
  }

private:
  static_assert(Patch::kRows % kLoadingWarps == 0);
  const int warp;
};

template <int Channels, class Filler> class LoadingWarp {
public:
  CS_DEVICE LoadingWarp(const cs_mma_params &params, Shared<Channels> shared, int warp)
      : params(params), p(params.conv), shared(shared), origin(locate(params)), warp(warp), filler(warp) {}

  CS_DEVICE void run() {
    Step step(p, origin), next = step;
    filler.prepare(p, origin, chunk_of(next), 0);
    // The first round only fills.
    for (bool multiplies = false; step.channels(p) > 0; multiplies = true, step = next, next = next.next()) {
#pragma unroll 1
      for (int phase = 0; phase < kPhases; phase++) {
        if (multiplies) {
          wait_for_copies<1>();
          meet();
        }
        if (phase > 0 || multiplies)
          request_weights(phase > 0 ? next : step, phase > 0 ? phase - 1 : kPhases - 1);
        filler.fill(p, origin, chunk_of(next), shared.patch(next.buffer), phase);
        commit_copies();
        const bool last = phase == kPhases - 1;
        filler.prepare(p, origin, chunk_of(last ? next.next() : next), last ? 0 : phase + 1);
        __syncwarp();
        if (multiplies && phase == 1)
          carry(step);
      }
    }
    wait_for_copies<0>();
    meet();
  }

private:
  const cs_mma_params &params;
  const cs_conv3d &p;
  const Shared<Channels> shared;
  const Origin origin;
  const int warp;
  Filler filler;

  CS_DEVICE Chunk chunk_of(Step step) const {
    const cs_frame frame = cs_stream_frame(&p, origin.frame + step.tap);
    const cs_volume &source = p.sources[frame.source];
    return {source, cs_at(&source, origin.batch, step.chunk * CS_CHUNK, frame.index, 0, 0), step.channels(p)};
  }

  // Channels past the last repeat it. No sum of theirs is written.
  CS_DEVICE void request_weights(Step step, int phase) const {
    constexpr int kAtOnce = kLoadingWarps * kWarp / kGroups;
    if (step.channels(p) <= 0)
      return;
    const cs_filters &f = params.filters;
    const int thread = warp * kWarp + lane_index(), group = thread % kGroups;
    const uint16_t *first = f.data + step.tap * f.set + step.chunk * f.chunk + phase * f.tap +
                            (f.swizzled ? group ^ thread / 8 % 4 : group) * kGroup;
    CS_UNROLL
    for (int done = 0; done < Channels; done += kAtOnce) {
      const int channel = done + thread / kGroups;
      const uint16_t *from =
          first + min(origin.channel + channel, static_cast<int>(p.out_channels) - 1) * f.out_channel;
      CS_UNROLL
      for (int row_tap = 0; row_tap < 3; row_tap++, advance(from, 3 * f.tap))
        copy_async(shared.weights(phase, row_tap, thread / kGroups, group) + done * CS_CHUNK_BYTES, from);
    }
  }

  // All channel tiles load the same patches, and take turns to save them.
  CS_DEVICE void carry(Step step) const {
    const int frame = carry_frame(p, origin, origin.frame + step.tap);
    if (frame < 0 || step.chunk % params.channel_tiles * Channels != origin.channel)
      return;
#pragma unroll 1
    for (int each = carries_zeros(p) ? 0 : frame; each <= frame; each++) {
      save<kLoadingWarps>(p, p.cache_out, params.carry_layout, p.in_channels, shared.patch(step.buffer),
                          {origin.batch, each, origin.row, origin.column, step.chunk * CS_CHUNK},
                          each != frame, warp);
      __syncwarp();
    }
  }
};

} // namespace convstep::mma
