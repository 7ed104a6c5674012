// The Hopper kernel's loading warps, which fill the rings of weights and of patches.
#pragma once

#include "schedule.cuh"

namespace convstep {

constexpr int kTurningWarps = 2, kGatheringWarps = CS_GATHERING_WARPS;

// One warp, which also keeps the agenda filled. A slot holds the three taps of one filter row. In a cluster
// the blocks take turns to fetch for both.
template <class Tile> CS_DEVICE void stream_weights(const Params &p, Shared shared) {
  Scheduler<Tile> scheduler(p, shared);
  Agenda agenda(shared);
  Ring ring = shared.weights();
  bool my_turn = blockIdx.x % 2;
#pragma unroll 1
  for (int i = 0; i < scheduler.kLead; i++)
    scheduler.post();
  wait_for_earlier_kernels();
  agenda.each([&](Span span) {
    const int channel = agenda.origin().channel,
              row = p.weight_rows == 1 ? channel : channel / CS_SWIZZLE_ROWS;
    for_each_step<Tile>(p, span, [&](const Pass &pass, int chunk) {
#pragma unroll 1
      for (int row_tap = 0; row_tap < 3; row_tap++, my_turn = !my_turn, ring.advance()) {
        const Corner corner = {0, row, 3 * row_tap, chunk, pass.set};
        ring.wait_empty();
        if (lane_index() == 0) {
          ring.full().arrive_expecting(3 * Tile::kChannels * CS_CHUNK_BYTES);
          if (p.schedule.cluster_size == 1)
            load_box(ring.data(), p.weight_map, corner, ring.full());
          else if (my_turn)
            load_box_for_both(ring.data(), p.weight_map, corner, ring.full());
        }
        __syncwarp();
      }
    });
    scheduler.post();
  });
}

// Sixteen channels of a patch as they lie in a source. Planar: [row][channel][column], with margins.
// Channels-last: 32 bytes a pixel, in the patch's order. For a pair of frames a slot holds two.
template <class Tile> struct Box {
  static constexpr int kMargin = cs_box_margin(Tile::kShape);
  static constexpr int kLineBytes = cs_box_columns(Tile::kShape) * 2,
                       kRowBytes = CS_BOX_CHANNELS * kLineBytes;
  static constexpr int kPixelBytes = CS_BOX_CHANNELS * 2;
  static constexpr int kPlanarPixels = cs_box_pixels(Tile::kShape, true),
                       kPixels = cs_box_pixels(Tile::kShape, false);

  static constexpr CS_DEVICE int bytes(bool planar) {
    return (planar ? kPlanarPixels : kPixels) * kPixelBytes;
  }
  static constexpr CS_DEVICE int second(bool planar) {
    return (bytes(planar) + CS_SLOT_ALIGNMENT - 1) & -CS_SLOT_ALIGNMENT;
  }

  // In a planar box's first row, with columns counted from the tile's own.
  static CS_DEVICE uint32_t offset_of(int channel, int column) {
    return swizzled<kLineBytes>(channel * kLineBytes + (kMargin + column) * 2);
  }

  // A swizzle is its own inverse.
  static CS_DEVICE uint32_t further_right(uint32_t offset, int columns) {
    return swizzled<kLineBytes>(swizzled<kLineBytes>(offset) + columns * 2);
  }

  static CS_DEVICE bool is_planar(const Params &p, cs_frame frame) {
    return Tile::kTakesPlanar && p.source_layouts[Tile::kPairs ? CS_X : frame.source] == CS_PLANAR;
  }

  static CS_DEVICE void fetch(const Params &p, uint32_t to, const Origin &o, cs_frame frame, bool planar,
                              int channel, Barrier done) {
    const Corner corner = planar
                              ? Corner{o.column - kMargin, channel, o.row - 1, frame.index, o.batch}
                              : Tile::channels_last(o.batch, channel, frame.index, o.row - 1, o.column - 1);
    load_box(to, p.source_maps[frame.source], corner, done);
  }
};

// The frame of cache_out that this step's pixels go to, or a negative number. All channel tiles load the
// same pixels, and take turns to save them.
template <class Tile> CS_DEVICE int carry_of(const Params &p, Origin origin, const Pass &pass, int chunk) {
  const int t = origin.frame + pass.frame;
  origin.frame += pass.output;
  const bool has_turn = split_off(chunk, p.schedule.channel_tiles) * Tile::kChannels == origin.channel;
  return has_turn ? carry_frame(p.conv, origin, t) : -1;
}

// A warp's pixels share cache lines, so one channel a lane brings most of the next chunk into L2.
CS_DEVICE void prefetch_next_chunk(const uint16_t *pixel, int64_t stride, int channels, int lane) {
  if (pixel && CS_CHUNK + lane < channels)
    prefetch_to_l2(pixel + (CS_CHUNK + lane) * stride);
}

// Whether cache_out lies like the boxes of a source, and is written from them rather than from patches.
template <class Tile> CS_DEVICE bool carries_boxes(const Params &p, bool planar) {
  return Tile::kPairs || (planar && p.carry_layout == CS_PLANAR && !carries_zeros(p.conv));
}

// One warp. It asks for boxes, and copies those to cache_out that belong there: each once the next has been
// asked for, while the turning warps read it too. The copy engine's zero fill is the padding.
template <class Tile> class Fetcher {
public:
  CS_DEVICE Fetcher(const Params &p, Shared shared)
      : p(p), agenda(shared), boxes(shared.boxes()), patches(shared.patches()), landing(shared.boxes()) {}

  // The box ring has no memory here, and its barriers only say that a patch has landed.
  CS_DEVICE void fetch_patches() {
    for_each_step<Tile>(p, agenda, [&](const Origin &origin, const Pass &pass, int chunk) {
      patches.wait_empty();
      if (lane_index() == 0) {
        boxes.full().arrive_expecting(Tile::Patch::kPixels * CS_CHUNK_BYTES);
        Box::fetch(p, patches.data(), origin, cs_stream_frame(&p.conv, origin.frame + pass.frame), false,
                   chunk * CS_CHUNK, boxes.full());
      }
      __syncwarp();
      patches.advance();
      boxes.advance();
    });
  }

  CS_DEVICE void fetch_boxes() {
    Origin duty = {0, -1}; // the last box's place in cache_out, if its frame is not negative
    for_each_step<Tile>(p, agenda, [&](const Origin &origin, const Pass &pass, int chunk) {
      const cs_frame frame = cs_stream_frame(&p.conv, origin.frame + pass.frame);
      const cs_frame other = cs_stream_frame(&p.conv, origin.frame + pass.other_frame);
      const bool planar = Box::is_planar(p, frame);
      const int carry = carries_boxes<Tile>(p, planar) ? carry_of<Tile>(p, origin, pass, chunk) : -1;
#pragma unroll 1
      for (int half = 0; half < halves_of(p, chunk); half++, boxes.advance()) {
        const int channel = chunk * CS_CHUNK + half * CS_BOX_CHANNELS;
        boxes.wait_empty();
        if (lane_index() == 0) {
          boxes.full().arrive_expecting(Box::bytes(planar) * (pass.other_sign ? 2 : 1));
          Box::fetch(p, boxes.data(), origin, frame, planar, channel, boxes.full());
          if (pass.other_sign)
            Box::fetch(p, boxes.data() + Box::second(planar), origin, other, planar, channel, boxes.full());
        }
        __syncwarp();
        save(duty);
        duty = {origin.batch, carry, origin.row, origin.column, channel};
        landing.catch_up(boxes);
      }
    });
    save(duty);
  }

private:
  using Patch = typename Tile::Patch;
  using Box = convstep::Box<Tile>;

  const Params &p;
  Agenda agenda;
  Ring boxes, patches, landing;

  // Sixteen bytes at a time: each lane walks down two lines of the box.
  CS_DEVICE void save(const Origin &at) const {
    constexpr int kBatch = 8;
    if (at.frame < 0)
      return;
    const cs_volume &out = p.conv.cache_out;
    const bool planar = !Tile::kPairs || (Tile::kTakesPlanar && p.carry_layout == CS_PLANAR);
    const int rows = min(static_cast<int>(p.conv.size.row) - at.row, Tile::kRows);
    const Patch steps = Tile::patch(0, Patch::kRows);
    const int step = planar ? Box::kRowBytes : steps.row_step * Box::kPixelBytes;
    landing.wait_full();
#pragma unroll 1
    for (int part = 0; part < 2; part++) {
      // Planar lines that are four channels apart share no bank.
      const int lane = fresh_lane_index();
      const int channel = planar ? 8 * part + lane / 4 % 2 * 4 + lane / 8 : lane % 2 * kGroup;
      const int column = planar ? lane % 4 * 8 : 16 * part + lane / 2;
      const bool inside = column < min(Tile::kColumns, static_cast<int>(p.conv.size.column) - at.column) &&
                          at.channel + channel < static_cast<int>(p.conv.in_channels);
      uint16_t *to = cs_at(&out, at.batch, at.channel + channel, at.frame, at.row, at.column + column);
      uint32_t from = planar ? Box::offset_of(channel, column)
                             : (column + 1) * steps.column_step * Box::kPixelBytes + channel * 2;
#pragma unroll 1
      for (int top = 0; inside && top < rows; top += kBatch) {
        Vec128 quads[kBatch];
        CS_UNROLL
        for (int row = 0; row < kBatch; row++) {
          from += step;
          quads[row] = load_shared(landing.data() + (planar ? from : swizzled<32>(from)));
        }
        CS_UNROLL
        for (int row = 0; row < kBatch; row++, advance(to, out.row))
          if (top + row < rows)
            store_past_caches(to, quads[row]);
      }
      __syncwarp();
    }
  }
};

// Moves a box into its half of a patch. Each of two warps takes eight channels. A lone warp gets one
// instruction through in about five cycles, so addresses are worked out once, and differ by constants.
template <class Tile> class Turner {
public:
  CS_DEVICE explicit Turner(int warp) : warp(warp) {
    const int line = lane_index() % 8, right = lane_index() / 8 % 2, row = lane_index() / 16;
    const Patch patch = Tile::patch(0, Patch::kRows + 1);
    const int channel = warp * kGroup + line;
    inner_from = row * Box::kRowBytes + Box::offset_of(channel, 8 * right);
    halo_from = row * Box::kRowBytes + Box::offset_of(channel, right ? Tile::kColumns : -1);
    inner_to =
        (row * patch.row_step + (1 + 8 * right + line) * patch.column_step) * CS_CHUNK_BYTES + warp * 16;
    halo_to = (row * patch.row_step + right * (Patch::kColumns - 1) * patch.column_step) * CS_CHUNK_BYTES +
              warp * 16 + line * 2;
  }

  template <bool Combines>
  CS_DEVICE void move(bool planar, uint32_t box, uint32_t patch, int half, bool subtracts) const {
    if (planar)
      turn<Combines>(box, patch, half, subtracts);
    else
      copy<Combines>(box, patch, half, subtracts);
  }

  // Transposes two rows at a time: 16 columns by four 8 x 8 matrices, or both halo columns by elements.
  template <bool Combines> CS_DEVICE void turn(uint32_t box, uint32_t patch, int half, bool subtracts) const {
    constexpr int kRowPairs = Patch::kRows / 2, kBatch = Tile::kQuadsInFlight;
    const Patch steps = Tile::patch(0, Patch::kRows + 1);
    const auto each_row_pair = [&](uint32_t from, uint32_t to, int column, auto load, auto store) {
      CS_UNROLL
      for (int first = 0; first < kRowPairs; first += kBatch) {
        decltype(load(0)) values[kBatch];
        CS_UNROLL
        for (int i = 0; i < min(kBatch, kRowPairs - first); i++)
          values[i] = read<Combines, true>(box + from + (first + i) * 2 * Box::kRowBytes, subtracts, load);
        CS_UNROLL
        for (int i = first; i < min(first + kBatch, kRowPairs); i++)
          store(swizzled<CS_CHUNK_BYTES>(patch + half * 32 + to +
                                         i % kSwizzlePairs * 2 * steps.row_step * CS_CHUNK_BYTES) +
                    (i / kSwizzlePairs * 8 * steps.row_step + column * steps.column_step) * CS_CHUNK_BYTES,
                values[i - first]);
      }
    };
    CS_UNROLL
    for (int next = 0; next < Tile::kColumns; next += 16) {
      const int column = min(next, Tile::kColumns - 16);
      each_row_pair(
          Box::further_right(inner_from, column), inner_to, column,
          [](uint32_t at) { return load_matrices<true>(at); },
          [](uint32_t at, const Vec128 &quad) { store_matrices<false>(at, quad); });
    }
    each_row_pair(
        halo_from, halo_to, 0, [](uint32_t at) -> uint32_t { return load_shared_element(at); },
        [](uint32_t at, uint32_t element) { store_shared_element(at, static_cast<uint16_t>(element)); });
  }

  // Both sides are swizzled, so lanes along the pixels share no bank.
  template <bool Combines> CS_DEVICE void copy(uint32_t box, uint32_t patch, int half, bool subtracts) const {
    constexpr int kBatch = Tile::kQuadsInFlight;
    const uint32_t from = box + swizzled<32>(lane_index() * Box::kPixelBytes + warp * 16);
    const uint32_t to = patch + swizzled<64>(lane_index() * CS_CHUNK_BYTES + (2 * half + warp) * 16);
    const auto inside = [](int pixel) {
      return pixel + kWarp <= Box::kPixels || (pixel < Box::kPixels && pixel + lane_index() < Box::kPixels);
    };
    CS_UNROLL
    for (int first = 0; first < Box::kPixels; first += kBatch * kWarp) {
      Vec128 quads[kBatch];
      CS_UNROLL
      for (int i = 0; i < kBatch; i++)
        if (const int pixel = first + i * kWarp; inside(pixel))
          quads[i] = read<Combines, false>(from + pixel * Box::kPixelBytes, subtracts,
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
  uint32_t inner_from, halo_from, inner_to, halo_to;

  static CS_DEVICE void combine(uint32_t &pair, uint32_t other, bool subtracts) {
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(pair) : "r"(other), "r"(subtracts ? 0xbf80bf80 : 0x3f803f80));
  }

  static CS_DEVICE void combine(Vec128 &quad, const Vec128 &other, bool subtracts) {
    CS_UNROLL
    for (int i = 0; i < 4; i++)
      combine(quad.word[i], other.word[i], subtracts);
  }

  // From the slot's box or, for a pair of frames, the sum or difference of its two boxes.
  template <bool Combines, bool Planar, class Load>
  static CS_DEVICE auto read(uint32_t address, bool subtracts, Load load) {
    auto value = load(address);
    if constexpr (Combines)
      combine(value, load(address + Box::second(Planar)), subtracts);
    return value;
  }
};

// The warps that finish each patch, and write cache_out from it where the boxes cannot serve.
template <class Tile> class PatchMaker {
public:
  CS_DEVICE PatchMaker(const Params &p, Shared shared, int warp)
      : p(p), agenda(shared), boxes(shared.boxes()), patches(shared.patches()), warp(warp) {}

  CS_DEVICE void turn_all() {
    const Turner<Tile> turner(warp);
    const bool in_place = !Tile::kPairs && p.loader == CS_LOAD_IN_PLACE;
    for_each_step<Tile>(p, agenda, [&](const Origin &origin, const Pass &pass, int chunk) {
      const cs_frame frame = cs_stream_frame(&p.conv, origin.frame + pass.frame);
      const bool planar = Box::is_planar(p, frame);
      if (in_place) {
        boxes.wait_full();
        boxes.advance();
      } else {
        patches.wait_empty();
#pragma unroll 1
        for (int half = 0; half < halves_of(p, chunk); half++, boxes.advance()) {
          boxes.wait_full();
          if (pass.other_sign)
            turner.template move<true>(planar, boxes.data(), patches.data(), half, pass.other_sign < 0);
          else
            turner.template move<false>(planar, boxes.data(), patches.data(), half, false);
          arrive_together(boxes.empty());
        }
      }
      const bool replicates = cs_copies_border(p.conv.rows) && touches_border(agenda.origin());
      if (replicates) {
        sync_threads<1, kThreads>();
        replicate_border(agenda.origin());
        __syncwarp();
      }
      if (!in_place || replicates)
        fence_async_proxy();
      publish<kThreads>(carries_boxes<Tile>(p, planar) ? -1 : carry_of<Tile>(p, origin, pass, chunk), chunk);
    });
  }

  CS_DEVICE void gather_all() {
    constexpr int kGatherers = kGatheringWarps * kWarp;
    for_each_step<Tile>(p, agenda, [&](const Origin &origin, const Pass &pass, int chunk) {
      const cs_frame frame = cs_stream_frame(&p.conv, origin.frame + pass.frame);
      const cs_volume &source = p.conv.sources[frame.source];

      const uint16_t *first = cs_at(&source, origin.batch, chunk * CS_CHUNK, frame.index, 0, 0);
      const int channels = origin.batch < p.conv.size.batch ? p.conv.in_channels - chunk * CS_CHUNK : 0;
      patches.wait_empty();
#pragma unroll 1
      for (int pixel = thread_index(); pixel < Patch::kPixels; pixel += kGatherers) {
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
      publish<kGatherers>(carry_of<Tile>(p, origin, pass, chunk), chunk);
    });
  }

private:
  using Patch = typename Tile::Patch;
  using Box = convstep::Box<Tile>;
  static constexpr int kThreads = kTurningWarps * kWarp;

  const Params &p;
  Agenda agenda;
  Ring boxes, patches;
  const int warp;

  CS_DEVICE int thread_index() const { return warp * kWarp + fresh_lane_index(); }
  CS_DEVICE Patch patch() const { return Tile::patch(patches.data(), p.line_pixels); }

  // Hands the patch to the math warps, and reads it beside them for the carry.
  template <int Threads> CS_DEVICE void publish(int carry, int chunk) {
    arrive_together(patches.full());
    if (!Tile::kPairs && carry >= 0) {
      const Origin origin = agenda.origin();
      sync_threads<1, Threads>();
#pragma unroll 1
      for (int frame = carries_zeros(p.conv) ? 0 : carry; frame <= carry; frame++) {
        save_patch<Threads>(p.conv, p.conv.cache_out, p.carry_layout, p.conv.in_channels, patch(),
                            {origin.batch, frame, origin.row, origin.column, chunk * CS_CHUNK},
                            frame != carry, thread_index());
        __syncwarp();
      }
      sync_threads<1, Threads>(); // racecheck does not see lane 0's arrival stand for the whole warp
    }
    arrive_together(patches.empty());
    patches.advance();
  }

  CS_DEVICE bool touches_border(const Origin &origin) const {
    return origin.row == 0 || origin.row + Tile::kRows >= p.conv.size.row || origin.column == 0 ||
           origin.column + Tile::kColumns >= p.conv.size.column;
  }

  // Overwrites the zeros just outside the frame with the nearest pixel inside.
  CS_DEVICE void replicate_border(const Origin &origin) const {
    const int thread = thread_index(), top = origin.row == 0,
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
