// The Hopper kernel's loading warps, which fill the rings of weights and of patches.
#pragma once

#include "pipeline.cuh"

namespace convstep {

constexpr int kTurningWarps = 2, kGatheringWarps = 3;

// One thread. A slot holds the three taps of one filter row. In a cluster the blocks take turns to fetch
// for both.
template <class Tile> CS_DEVICE void stream_weights(const Params &p, Shared shared) {
  Ring ring = shared.weights();
  bool my_turn = blockIdx.x % 2;
  for_each_step<Tile>(p, [&](const Origin &origin, int pass, int chunk) {
    for (int row_tap = 0; row_tap < 3; row_tap++, my_turn = !my_turn, ring.advance()) {
      const Corner corner = {0, origin.channel, 3 * row_tap, chunk, pass_at<Tile::kPairs>(pass).set};
      ring.wait_empty();
      ring.full().arrive_expecting(3 * Tile::kChannels * CS_CHUNK_BYTES);
      if (p.schedule.cluster_size == 1)
        load_box(ring.data(), p.weight_map, corner, ring.full());
      else if (my_turn)
        load_box_for_both(ring.data(), p.weight_map, corner, ring.full());
    }
  });
}

// Sixteen channels of a patch as they lie in a source. Planar: [row][channel][column], with a margin on
// each side. Channels-last: 32 bytes a pixel, in the patch's order. For a pair of frames a slot holds two.
template <class Tile> struct Box {
  using Patch = typename Tile::Patch;
  static constexpr int kLineBytes = (Tile::kColumns + 2 * CS_BOX_MARGIN) * 2;
  static constexpr int kRowBytes = CS_BOX_CHANNELS * kLineBytes;
  static constexpr int kPixelBytes = CS_BOX_CHANNELS * 2;

  static CS_DEVICE int pixels(const Params &p) {
    return Tile::kWeightsFirst ? p.line_pixels * Patch::kColumns : Patch::kPixels;
  }

  static CS_DEVICE bool is_planar(const Params &p, cs_frame frame) {
    return Tile::kTakesPlanar && p.source_layouts[frame.source] == CS_PLANAR;
  }

  static CS_DEVICE int bytes(const Params &p, cs_frame frame) {
    return is_planar(p, frame) ? Patch::kRows * kRowBytes : pixels(p) * kPixelBytes;
  }

  static CS_DEVICE void fetch(const Params &p, uint32_t to, const Origin &o, cs_frame frame, int channel,
                              Barrier done) {
    const Corner corner = is_planar(p, frame)
                              ? Corner{o.column - CS_BOX_MARGIN, channel, o.row - 1, frame.index, o.batch}
                              : Tile::channels_last(o.batch, channel, frame.index, o.row - 1, o.column - 1);
    load_box(to, p.source_maps[frame.source], corner, done);
  }
};

// One thread. The copy engine's zero fill is the padding. When it writes patches in place, the box ring
// has no memory, and its barriers only say that a patch has landed.
template <class Tile> CS_DEVICE void fetch_pixels(const Params &p, Shared shared) {
  Ring boxes = shared.boxes(), patches = shared.patches();
  for_each_step<Tile>(p, [&](const Origin &origin, int index, int chunk) {
    const Pass pass = pass_at<Tile::kPairs>(index);
    const cs_frame frame = cs_stream_frame(p.conv.history, origin.frame + pass.frame);
    if (!Tile::kPairs && p.loader == CS_LOAD_IN_PLACE) {
      patches.wait_empty();
      boxes.full().arrive_expecting(Box<Tile>::pixels(p) * CS_CHUNK_BYTES);
      Box<Tile>::fetch(p, patches.data(), origin, frame, chunk * CS_CHUNK, boxes.full());
      patches.advance();
      boxes.advance();
      return;
    }
    for (int half = 0; half < halves_of(p, chunk); half++, boxes.advance()) {
      const int channel = chunk * CS_CHUNK + half * CS_BOX_CHANNELS;
      boxes.wait_empty();
      boxes.full().arrive_expecting(Box<Tile>::bytes(p, frame) * (Tile::kPairs ? 2 : 1));
      Box<Tile>::fetch(p, boxes.data(), origin, frame, channel, boxes.full());
      if constexpr (Tile::kPairs)
        Box<Tile>::fetch(p, boxes.data() + p.boxes.slot_bytes / 2, origin,
                         cs_stream_frame(p.conv.history, origin.frame + pass.other_frame), channel, boxes.full());
    }
  });
}

// The warps that finish each patch, and write cache_out from what passes through their hands.
template <class Tile> class PatchMaker {
public:
  CS_DEVICE PatchMaker(const Params &p, Shared shared, int thread)
      : p(p), boxes(shared.boxes()), patches(shared.patches()), thread(thread) {}

  CS_DEVICE void turn_all() {
    for_each_step<Tile>(p, [&](const Origin &origin, int index, int chunk) {
      const Pass pass = pass_at<Tile::kPairs>(index);
      const cs_frame frame = cs_stream_frame(p.conv.history, origin.frame + pass.frame);
      int carry = duty(origin, pass, chunk);
      if (!Tile::kPairs && p.loader == CS_LOAD_IN_PLACE) {
        boxes.wait_full();
        boxes.advance();
      } else {
        const bool from_box = p.carry_layout == p.source_layouts[frame.source] && !carries_zeros(p.conv);
        patches.wait_empty();
        for (int half = 0; half < halves_of(p, chunk); half++, boxes.advance()) {
          boxes.wait_full();
          if (Box<Tile>::is_planar(p, frame))
            turn_box(half, pass);
          else
            copy_box(half, pass);
          if (from_box && carry >= 0)
            save_box(origin, carry, chunk * CS_CHUNK + half * CS_BOX_CHANNELS);
          arrive_together(boxes.empty());
        }
        carry = from_box ? -1 : carry;
      }
      const bool replicates = p.conv.replicate_padding && touches_border(origin);
      if (replicates || carry >= 0)
        sync_threads<1, kThreads>();
      if (replicates)
        replicate_border(origin);
      publish<kThreads>(origin, carry, chunk);
    });
  }

  CS_DEVICE void gather_all() {
    constexpr int kGatherers = kGatheringWarps * kWarp;
    for_each_step<Tile>(p, [&](const Origin &origin, int index, int chunk) {
      const cs_frame frame = cs_stream_frame(p.conv.history, origin.frame + index);
      const cs_volume &source = p.conv.sources[frame.source];
      const uint16_t *first = cs_at(&source, origin.batch, chunk * CS_CHUNK, frame.index, 0, 0);
      const int channels = origin.batch < p.conv.size.batch ? p.conv.in_channels - chunk * CS_CHUNK : 0;
      patches.wait_empty();
#pragma unroll 1
      for (int pixel = thread; pixel < Patch::kPixels; pixel += kGatherers) {
        const int row = pixel / Patch::kColumns, column = pixel % Patch::kColumns;
        Gathered<kGroups> gathered;
        gathered.load(find_pixel(p.conv, source, first, origin, row, column), source.channel, channels);
        CS_UNROLL
        for (int group = 0; group < kGroups; group++)
          store_shared(patch().address(row, column, group), gathered.group(group));
      }
      const int carry = duty(origin, pass_at<false>(index), chunk);
      if (carry >= 0)
        sync_threads<2, kGatherers>();
      publish<kGatherers>(origin, carry, chunk);
    });
  }

private:
  using Patch = typename Tile::Patch;
  static constexpr int kThreads = kTurningWarps * kWarp;

  const Params &p;
  Ring boxes, patches;
  const int thread;

  CS_DEVICE Patch patch() const { return Tile::patch(p, patches.data()); }

  CS_DEVICE int duty(Origin origin, const Pass &pass, int chunk) const {
    const int t = origin.frame + pass.frame;
    origin.frame += pass.frame == 3; // the second of a pair
    return carry_frame(p.conv, origin, t, chunk, origin.channel / Tile::kChannels, p.schedule.channel_tiles);
  }

  // Hands the patch to the math warps, and reads it beside them for the carry.
  template <int Threads> CS_DEVICE void publish(const Origin &origin, int carry, int chunk) {
    fence_async_proxy();
    arrive_together(patches.full());
    if constexpr (!Tile::kPairs)
      for (int frame = carries_zeros(p.conv) ? 0 : carry; carry >= 0 && frame <= carry; frame++)
        save_carry<Threads>(p.conv, p.carry_layout, patch(), origin, frame, chunk, frame != carry, thread);
    arrive_together(patches.empty());
    patches.advance();
  }

  // Reads from the slot's box or, for a pair of frames, the sum or difference of its two boxes.
  template <class Load> CS_DEVICE Quad read(uint32_t address, const Pass &pass, Load load) const {
    Quad quad = load(address);
    if constexpr (Tile::kPairs) {
      const Quad other = load(address + p.boxes.slot_bytes / 2);
      const uint32_t sign = pass.subtracts ? 0xbf80bf80 : 0x3f803f80;
      CS_UNROLL
      for (int i = 0; i < 4; i++)
        asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(quad.word[i]) : "r"(other.word[i]), "r"(sign));
    }
    return quad;
  }

  // Each warp transposes eight channels, as 8 x 8 matrices: two rows of two 16-byte pieces at a time.
  CS_DEVICE void turn_box(int half, const Pass &pass) const {
    constexpr int kPieces = Box<Tile>::kLineBytes / 16, kRowPairs = Patch::kRows / 2;
    constexpr int kBatch = kRowPairs % 3 ? kRowPairs : 3;
    const int lane = lane_index(), warp = thread / kWarp, group = 2 * half + warp;
    const int line = lane % 8, second = lane / 8 % 2, row = lane / 16;
    // Lines an even number of pieces apart would share banks. So channels 4 to 7 read the two pieces in
    // the other order, and the lanes that receive those channels swap them back.
    const bool reads_swapped = kPieces % 2 == 0 && line >= 4, gets_swapped = kPieces % 2 == 0 && lane % 4 >= 2;
    const uint32_t lines = boxes.data() + row * Box<Tile>::kRowBytes + (warp * kGroup + line) * Box<Tile>::kLineBytes;

    const auto turn = [&](int left, int right, auto write) {
      const uint32_t from = lines + 16 * (second != reads_swapped ? right : left);
      CS_UNROLL
      for (int first = 0; first < kRowPairs; first += kBatch) {
        Quad quads[kBatch];
        CS_UNROLL
        for (int i = 0; i < kBatch; i++)
          quads[i] = read(from + (first + i) * 2 * Box<Tile>::kRowBytes, pass,
                          [](uint32_t address) { return load_matrices<true>(address); });
        CS_UNROLL
        for (int i = 0; i < kBatch; i++) {
          const uint32_t(&w)[4] = quads[i].word;
          write(2 * (first + i), gets_swapped ? Quad{w[1], w[0], w[3], w[2]} : quads[i]);
        }
      }
    };
#pragma unroll 1
    for (int left = 1; left < kPieces - 1; left += 2) {
      const int right = min(left + 1, kPieces - 2), column = 8 * (second ? right : left) + line - 7;
      turn(left, right, [&](int top, const Quad &quad) {
        store_matrices<false>(patch().address(top + row, column, group), quad);
      });
    }
    // Of each margin, only the pixel next to the tile is needed.
    const bool is_left = lane / 4 == 7, is_right = lane / 4 == 0;
    turn(0, kPieces - 1, [&](int top, const Quad &quad) {
      CS_UNROLL
      for (int i = 0; i < 2; i++)
        if (is_left || is_right)
          store_shared_word(patch().address(top + i, is_left ? 0 : Patch::kColumns - 1, group) + lane % 4 * 4,
                            is_left ? quad.word[2 * i] : quad.word[2 * i + 1]);
    });
  }

  // Each warp copies eight channels. Both sides are swizzled, so lanes along the pixels share no bank.
  CS_DEVICE void copy_box(int half, const Pass &pass) const {
    constexpr int kBatch = 4;
    const int warp = thread / kWarp, last = Box<Tile>::pixels(p) - 1;
    const uint32_t from = boxes.data() + swizzled<32>(lane_index() * Box<Tile>::kPixelBytes + warp * 16);
    const uint32_t to = patches.data() + swizzled<64>(lane_index() * CS_CHUNK_BYTES + (2 * half + warp) * 16);
#pragma unroll 1
    for (int first = 0; first <= last; first += kBatch * kWarp) {
      Quad quads[kBatch];
      CS_UNROLL
      for (int i = 0; i < kBatch; i++)
        if (const int pixel = first + i * kWarp; pixel + lane_index() <= last)
          quads[i] = read(from + pixel * Box<Tile>::kPixelBytes, pass, [](uint32_t at) { return load_shared(at); });
      CS_UNROLL
      for (int i = 0; i < kBatch; i++)
        if (const int pixel = first + i * kWarp; pixel + lane_index() <= last)
          store_shared(to + pixel * CS_CHUNK_BYTES, quads[i]);
    }
  }

  // To a cache_out that lies like the box, 16 bytes at a time: each thread walks down one line.
  CS_DEVICE void save_box(const Origin &origin, int frame, int first_channel) const {
    const cs_volume &out = p.conv.cache_out;
    const bool planar = p.carry_layout == CS_PLANAR;
    const int channel = planar ? thread / 4 : thread % 2 * kGroup, column = planar ? thread % 4 * 8 : thread / 2;
    if (column >= Tile::kColumns || origin.column + column >= p.conv.size.column ||
        first_channel + channel >= p.conv.in_channels)
      return;
    uint16_t *to = cs_at(&out, origin.batch, first_channel + channel, frame, origin.row, origin.column + column);
    const int rows = static_cast<int>(p.conv.size.row) - origin.row;
    const Patch order = patch();
#pragma unroll 1
    for (int top = 0; top < Tile::kRows; top += 4) {
      Quad quads[4];
      CS_UNROLL
      for (int i = 0; i < 4; i++) {
        const int row = top + i + 1, pixel = row * order.row_step + (column + 1) * order.column_step;
        quads[i] = load_shared(boxes.data() + (planar ? row * Box<Tile>::kRowBytes + channel * Box<Tile>::kLineBytes +
                                                            (CS_BOX_MARGIN + column) * 2
                                                      : swizzled<32>(pixel * Box<Tile>::kPixelBytes + channel * 2)));
      }
      CS_UNROLL
      for (int i = 0; i < 4; i++, to += out.row)
        if (top + i < rows)
          *reinterpret_cast<Quad *>(to) = quads[i];
    }
  }

  CS_DEVICE bool touches_border(const Origin &origin) const {
    return origin.row == 0 || origin.row + Tile::kRows >= p.conv.size.row || origin.column == 0 ||
           origin.column + Tile::kColumns >= p.conv.size.column;
  }

  // Overwrites the zeros just outside the frame with the nearest pixel inside.
  CS_DEVICE void replicate_border(const Origin &origin) const {
    const int top = origin.row == 0, bottom = min(static_cast<int>(p.conv.size.row) - origin.row, Patch::kRows - 1);
    const int left = origin.column == 0;
    const int right = min(static_cast<int>(p.conv.size.column) - origin.column, Patch::kColumns - 1);
    const auto fill = [&](int row, int column) {
      const int near_row = min(max(row, top), bottom), near_column = min(max(column, left), right);
      if (row >= 0 && row < Patch::kRows && column >= 0 && column < Patch::kColumns)
        store_shared(patch().address(row, column, thread % kGroups),
                     load_shared(patch().address(near_row, near_column, thread % kGroups)));
    };
#pragma unroll 1
    for (int i = thread / kGroups; i < 2 * Patch::kColumns; i += kThreads / kGroups)
      fill(i % 2 ? top - 1 : bottom + 1, i / 2);
#pragma unroll 1
    for (int i = 2 * top + thread / kGroups; i / 2 <= bottom; i += kThreads / kGroups)
      fill(i / 2, i % 2 ? left - 1 : right + 1);
  }
};

} // namespace convstep
