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
  for_each_pass<Tile>(p, [&](const Origin &origin, const Pass &pass, Chunks chunks) {
    const int row = p.weight_rows == 1 ? origin.channel : origin.channel / CS_SWIZZLE_ROWS;
    chunks.each([&](int chunk) {
#pragma unroll 1
      for (int row_tap = 0; row_tap < 3; row_tap++, my_turn = !my_turn, ring.advance()) {
        const Corner corner = {0, row, 3 * row_tap, chunk, pass.set};
        ring.wait_empty();
        ring.full().arrive_expecting(3 * Tile::kChannels * CS_CHUNK_BYTES);
        if (p.schedule.cluster_size == 1)
          load_box(ring.data(), p.weight_map, corner, ring.full());
        else if (my_turn)
          load_box_for_both(ring.data(), p.weight_map, corner, ring.full());
      }
    });
  });
}

// Sixteen channels of a patch as they lie in a source. Planar: [row][channel][column], with margins.
// Channels-last: 32 bytes a pixel, in the patch's order. For a pair of frames a slot holds two.
template <class Tile> struct Box {
  using Patch = typename Tile::Patch;
  static constexpr int kLineBytes = cs_box_columns(Tile::kShape) * 2,
                       kRowBytes = CS_BOX_CHANNELS * kLineBytes;
  static constexpr int kPixelBytes = CS_BOX_CHANNELS * 2;
  // Direct tiles use channels-last boxes only beside planar ones, whose patches have a spare row.
  static constexpr int kPixels =
      Patch::kPixels + (Tile::kWeightsFirst && !Tile::kPairs ? Patch::kColumns : 0);

  static constexpr CS_DEVICE int bytes(bool planar) {
    return planar ? Patch::kRows * kRowBytes : kPixels * kPixelBytes;
  }
  static constexpr CS_DEVICE int second(bool planar) { return (bytes(planar) + 511) / 512 * 512; }

  static CS_DEVICE bool is_planar(const Params &p, cs_frame frame) {
    return Tile::kTakesPlanar && p.source_layouts[frame.source] == CS_PLANAR;
  }

  static CS_DEVICE void fetch(const Params &p, uint32_t to, const Origin &o, cs_frame frame, bool planar,
                              int channel, Barrier done) {
    const Corner corner = planar
                              ? Corner{o.column - CS_BOX_MARGIN, channel, o.row - 1, frame.index, o.batch}
                              : Tile::channels_last(o.batch, channel, frame.index, o.row - 1, o.column - 1);
    load_box(to, p.source_maps[frame.source], corner, done);
  }
};

// One thread. The copy engine's zero fill is the padding. When it writes patches in place, the box ring
// has no memory, and its barriers only say that a patch has landed.
template <class Tile> CS_DEVICE void fetch_pixels(const Params &p, Shared shared) {
  using Box = Box<Tile>;
  Ring boxes = shared.boxes(), patches = shared.patches();
  for_each_pass<Tile>(p, [&](const Origin &origin, const Pass &pass, Chunks chunks) {
    const cs_frame frame = cs_stream_frame(p.conv.history, origin.frame + pass.frame);
    const cs_frame other = cs_stream_frame(p.conv.history, origin.frame + pass.other_frame);
    const bool planar = Box::is_planar(p, frame);
    chunks.each([&](int chunk) {
      if (!Tile::kPairs && p.loader == CS_LOAD_IN_PLACE) {
        patches.wait_empty();
        boxes.full().arrive_expecting(Tile::Patch::kPixels * CS_CHUNK_BYTES);
        Box::fetch(p, patches.data(), origin, frame, false, chunk * CS_CHUNK, boxes.full());
        patches.advance();
        boxes.advance();
        return;
      }
#pragma unroll 1
      for (int half = 0; half < halves_of(p, chunk); half++, boxes.advance()) {
        const int channel = chunk * CS_CHUNK + half * CS_BOX_CHANNELS;
        boxes.wait_empty();
        boxes.full().arrive_expecting(Box::bytes(planar) * (Tile::kPairs ? 2 : 1));
        Box::fetch(p, boxes.data(), origin, frame, planar, channel, boxes.full());
        if constexpr (Tile::kPairs)
          Box::fetch(p, boxes.data() + Box::second(planar), origin, other, planar, channel, boxes.full());
      }
    });
  });
}

// Moves a box into its half of a patch. Each of two warps takes eight channels. A lone warp gets one
// instruction through in about five cycles, so addresses are worked out once, and differ by constants.
template <class Tile> class Turner {
public:
  CS_DEVICE explicit Turner(int warp) : warp(warp) {
    const int line = lane_index() % 8, right = lane_index() / 8 % 2, row = lane_index() / 16;
    const Patch patch = Tile::patch(0, Patch::kRows + 1);
    const int lines = row * Box::kRowBytes + (warp * kGroup + line) * Box::kLineBytes;
    inner_from = lines + (CS_BOX_MARGIN + 8 * right) * 2;
    halo_from = lines + (right ? CS_BOX_MARGIN + Tile::kColumns : CS_BOX_MARGIN - 1) * 2;
    CS_UNROLL
    for (int i = 0; i < kSwizzlePairs; i++) {
      inner_to[i] = patch.address(2 * i + row, 1 + 8 * right + line, warp);
      halo_to[i] = patch.address(2 * i + row, right ? Patch::kColumns - 1 : 0, warp) + line * 2;
    }
  }

  // Transposes two rows at a time: 16 columns by four 8 x 8 matrices, or both halo columns by elements.
  CS_DEVICE void turn(uint32_t box, uint32_t patch, int half, bool subtracts) const {
    constexpr int kRowPairs = Patch::kRows / 2, kBatch = Tile::kQuadsInFlight;
    const Patch steps = Tile::patch(0, Patch::kRows + 1);
    const auto each_row_pair = [&](uint32_t from, const uint32_t(&to)[kSwizzlePairs], int column, auto load,
                                   auto store) {
      CS_UNROLL
      for (int first = 0; first < kRowPairs; first += kBatch) {
        decltype(load(0)) values[kBatch];
        CS_UNROLL
        for (int i = 0; i < min(kBatch, kRowPairs - first); i++)
          values[i] = read<true>(box + from + (first + i) * 2 * Box::kRowBytes + column * 2, subtracts, load);
        CS_UNROLL
        for (int i = first; i < min(first + kBatch, kRowPairs); i++)
          store(patch + (to[i % kSwizzlePairs] ^ half * 32) +
                    (i / kSwizzlePairs * 8 * steps.row_step + column * steps.column_step) * CS_CHUNK_BYTES,
                values[i - first]);
      }
    };
    CS_UNROLL
    for (int column = 0; column < Tile::kColumns; column += 16)
      each_row_pair(
          inner_from, inner_to, min(column, Tile::kColumns - 16),
          [](uint32_t at) { return load_matrices<true>(at); },
          [](uint32_t at, const Quad &quad) { store_matrices<false>(at, quad); });
    each_row_pair(
        halo_from, halo_to, 0, [](uint32_t at) -> uint32_t { return load_shared_element(at); },
        [](uint32_t at, uint32_t element) { store_shared_element(at, static_cast<uint16_t>(element)); });
  }

  // Both sides are swizzled, so lanes along the pixels share no bank.
  CS_DEVICE void copy(uint32_t box, uint32_t patch, int half, bool subtracts) const {
    constexpr int kBatch = Tile::kQuadsInFlight;
    const uint32_t from = box + swizzled<32>(lane_index() * Box::kPixelBytes + warp * 16);
    const uint32_t to = patch + swizzled<64>(lane_index() * CS_CHUNK_BYTES + (2 * half + warp) * 16);
    const auto inside = [](int pixel) {
      return pixel + kWarp <= Box::kPixels || (pixel < Box::kPixels && pixel + lane_index() < Box::kPixels);
    };
    CS_UNROLL
    for (int first = 0; first < Box::kPixels; first += kBatch * kWarp) {
      Quad quads[kBatch];
      CS_UNROLL
      for (int i = 0; i < kBatch; i++)
        if (const int pixel = first + i * kWarp; inside(pixel))
          quads[i] = read<false>(from + pixel * Box::kPixelBytes, subtracts,
                                 [](uint32_t at) { return load_shared(at); });
      CS_UNROLL
      for (int i = 0; i < kBatch; i++)
        if (const int pixel = first + i * kWarp; inside(pixel))
          store_shared(to + pixel * CS_CHUNK_BYTES, quads[i]);
    }
  }

private:
  using Patch = typename Tile::Patch;
  using Box = convstep::Box<Tile>;
  static constexpr int kSwizzlePairs = 4; // the swizzle repeats after eight rows or columns

  const int warp;
  uint32_t inner_from, halo_from, inner_to[kSwizzlePairs], halo_to[kSwizzlePairs];

  static CS_DEVICE void combine(uint32_t &pair, uint32_t other, bool subtracts) {
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(pair) : "r"(other), "r"(subtracts ? 0xbf80bf80 : 0x3f803f80));
  }

  static CS_DEVICE void combine(Quad &quad, const Quad &other, bool subtracts) {
    CS_UNROLL
    for (int i = 0; i < 4; i++)
      combine(quad.word[i], other.word[i], subtracts);
  }

  // From the slot's box or, for a pair of frames, the sum or difference of its two boxes.
  template <bool Planar, class Load> static CS_DEVICE auto read(uint32_t address, bool subtracts, Load load) {
    auto value = load(address);
    if constexpr (Tile::kPairs)
      combine(value, load(address + Box::second(Planar)), subtracts);
    return value;
  }
};

// The warps that finish each patch, and write cache_out from what passes through their hands.
template <class Tile> class PatchMaker {
public:
  CS_DEVICE PatchMaker(const Params &p, Shared shared, int thread)
      : p(p), boxes(shared.boxes()), patches(shared.patches()), thread(thread) {}

  CS_DEVICE void turn_all() {
    const Turner<Tile> turner(thread / kWarp);
    const bool in_place = !Tile::kPairs && p.loader == CS_LOAD_IN_PLACE;
    for_each_pass<Tile>(p, [&](const Origin &origin, const Pass &pass, Chunks chunks) {
      const cs_frame frame = cs_stream_frame(p.conv.history, origin.frame + pass.frame);
      const bool planar = Box::is_planar(p, frame),
                 replicates = p.conv.replicate_padding && touches_border(origin);
      const bool saves_boxes =
          Tile::kPairs || (planar && p.carry_layout == CS_PLANAR && !carries_zeros(p.conv));
      const int carry = carry_of(origin, pass);
      chunks.each([&](int chunk) {
        const bool saves = carry >= 0 && has_turn(origin, chunk);
        if (in_place) {
          boxes.wait_full();
          boxes.advance();
        } else {
          patches.wait_empty();
#pragma unroll 1
          for (int half = 0; half < halves_of(p, chunk); half++, boxes.advance()) {
            boxes.wait_full();
            if (planar)
              turner.turn(boxes.data(), patches.data(), half, pass.subtracts);
            else
              turner.copy(boxes.data(), patches.data(), half, pass.subtracts);
            if (saves && saves_boxes)
              save_box(origin, !Tile::kPairs || planar, carry, chunk * CS_CHUNK + half * CS_BOX_CHANNELS);
            arrive_together(boxes.empty());
          }
        }
        if (replicates) {
          sync_threads<1, kThreads>();
          replicate_border(origin);
          __syncwarp();
        }
        if (!in_place || replicates)
          fence_async_proxy();
        publish<kThreads>(origin, saves && !saves_boxes ? carry : -1, chunk);
      });
    });
  }

  CS_DEVICE void gather_all() {
    constexpr int kGatherers = kGatheringWarps * kWarp;
    for_each_pass<Tile>(p, [&](const Origin &origin, const Pass &pass, Chunks chunks) {
      const cs_frame frame = cs_stream_frame(p.conv.history, origin.frame + pass.frame);
      const cs_volume &source = p.conv.sources[frame.source];
      const int carry = carry_of(origin, pass);
      chunks.each([&](int chunk) {
        const uint16_t *first = cs_at(&source, origin.batch, chunk * CS_CHUNK, frame.index, 0, 0);
        const int channels = origin.batch < p.conv.size.batch ? p.conv.in_channels - chunk * CS_CHUNK : 0;
        patches.wait_empty();
#pragma unroll 1
        for (int pixel = thread; pixel < Patch::kPixels; pixel += kGatherers) {
          const int row = pixel / Patch::kColumns, column = pixel % Patch::kColumns;
          Gathered gathered;
          const uint16_t *from = find_pixel(p.conv, source, first, origin, row, column);
          gathered.load(from, source.channel, channels);
          prefetch_next_chunk(from, source.channel, channels, lane_index());
          CS_UNROLL
          for (int group = 0; group < kGroups; group++)
            store_shared(patch().address(row, column, group), gathered.group(group));
        }
        __syncwarp();
        fence_async_proxy();
        publish<kGatherers>(origin, carry >= 0 && has_turn(origin, chunk) ? carry : -1, chunk);
      });
    });
  }

private:
  using Patch = typename Tile::Patch;
  using Box = convstep::Box<Tile>;
  static constexpr int kThreads = kTurningWarps * kWarp;

  const Params &p;
  Ring boxes, patches;
  const int thread;

  CS_DEVICE Patch patch() const { return Tile::patch(patches.data(), p.line_pixels); }

  CS_DEVICE int carry_of(Origin origin, const Pass &pass) const {
    const int t = origin.frame + pass.frame;
    origin.frame += pass.frame == 3; // the second of a pair
    return carry_frame(p.conv, origin, t);
  }

  // All channel tiles load the same patches, and take turns to save them.
  CS_DEVICE bool has_turn(const Origin &origin, int chunk) const {
    return split_off(chunk, p.schedule.channel_tiles) * Tile::kChannels == origin.channel;
  }

  // Hands the patch to the math warps, and reads it beside them for the carry.
  template <int Threads> CS_DEVICE void publish(const Origin &origin, int carry, int chunk) {
    arrive_together(patches.full());
    if (!Tile::kPairs && carry >= 0) {
      sync_threads<1, Threads>();
#pragma unroll 1
      for (int frame = carries_zeros(p.conv) ? 0 : carry; frame <= carry; frame++) {
        save_carry<Threads>(p.conv, p.carry_layout, patch(), origin, frame, chunk, frame != carry, thread);
        __syncwarp();
      }
    }
    arrive_together(patches.empty());
    patches.advance();
  }

  // To a cache_out that lies like the box, 16 bytes at a time: each thread walks down one line.
  CS_DEVICE void save_box(const Origin &origin, bool planar, int frame, int first_channel) const {
    constexpr int kBatch = Tile::kQuadsInFlight / 4 * 4;
    const cs_volume &out = p.conv.cache_out;
    const int channel = planar ? thread / 4 : thread % 2 * kGroup,
              column = planar ? thread % 4 * 8 : thread / 2;
    if (column >= min(Tile::kColumns, static_cast<int>(p.conv.size.column) - origin.column) ||
        first_channel + channel >= static_cast<int>(p.conv.in_channels))
      return;
    uint16_t *to =
        cs_at(&out, origin.batch, first_channel + channel, frame, origin.row, origin.column + column);
    const int rows = min(static_cast<int>(p.conv.size.row) - origin.row, Tile::kRows);
    const Patch steps = Tile::patch(0, Patch::kRows);
    const int step = planar ? Box::kRowBytes : steps.row_step * Box::kPixelBytes;
    uint32_t from = planar ? channel * Box::kLineBytes + (CS_BOX_MARGIN + column) * 2
                           : (column + 1) * steps.column_step * Box::kPixelBytes + channel * 2;
#pragma unroll 1
    for (int top = 0; top < rows; top += kBatch) {
      Quad quads[kBatch];
      CS_UNROLL
      for (int row = 0; row < kBatch; row++) {
        from += step;
        quads[row] = load_shared(boxes.data() + (planar ? from : swizzled<32>(from)));
      }
      CS_UNROLL
      for (int row = 0; row < kBatch; row++, to += out.row)
        if (top + row < rows)
          *reinterpret_cast<Quad *>(to) = quads[row];
    }
  }

  CS_DEVICE bool touches_border(const Origin &origin) const {
    return origin.row == 0 || origin.row + Tile::kRows >= p.conv.size.row || origin.column == 0 ||
           origin.column + Tile::kColumns >= p.conv.size.column;
  }

  // Overwrites the zeros just outside the frame with the nearest pixel inside.
  CS_DEVICE void replicate_border(const Origin &origin) const {
    const int top = origin.row == 0,
              bottom = min(static_cast<int>(p.conv.size.row) - origin.row, Patch::kRows - 1);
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
