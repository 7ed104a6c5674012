// From a box to its half of a halo tile. Each of the two builder warps takes eight channels.
//
// A lone warp issues an instruction only every few cycles. So each lane works out its addresses once, and
// those of the loops below differ from them by constants.
#pragma once

#include "box.cuh"

namespace convstep {

// For a frame pair: words += others, or words -= others, in bf16.
CS_DEVICE void combine(uint32_t &word, uint32_t other, bool subtracts) {
  asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(word) : "r"(other), "r"(subtracts ? 0xbf80bf80 : 0x3f803f80));
}

CS_DEVICE void combine(Vec128 &vec, const Vec128 &other, bool subtracts) {
  CS_UNROLL
  for (int i = 0; i < 4; i++)
    combine(vec.word[i], other.word[i], subtracts);
}

// load(address) from a stage's box or, if Combines, the sum or difference of that from its two boxes.
template <class Box, bool Combines, class Load>
CS_DEVICE auto read_box(uint32_t address, bool subtracts, Load load) {
  auto value = load(address);
  if constexpr (Combines)
    combine(value, load(address + Box::kToSecond), subtracts);
  return value;
}

// The steps of a halo tile whose rows are written by a transposition. See cs_hopper_config.line_pixels.
template <class Tile> CS_DEVICE auto transposed_order() {
  return Tile::halo_tile(0, Tile::HaloTile::kRows + 1);
}

// A channels-last box needs no transposition. Both sides are swizzled, so lanes along the pixels share no
// bank.
template <class Tile, bool Combines>
CS_DEVICE void copy_box(uint32_t box, uint32_t halo_tile, int half, int warp, bool subtracts) {
  using Box = ChannelsLastBox<Tile>;
  constexpr int kBatch = Tile::kVecsInFlight;
  const uint32_t from = box + swizzled<Box::kPixelBytes>(lane_index() * Box::kPixelBytes + warp * 16);
  const uint32_t to =
      halo_tile + swizzled<CS_K_BLOCK_BYTES>(lane_index() * CS_K_BLOCK_BYTES + (2 * half + warp) * 16);
  const auto inside = [](int pixel) {
    return pixel + kWarp <= Box::kPixels || (pixel < Box::kPixels && pixel + lane_index() < Box::kPixels);
  };
  CS_UNROLL
  for (int first = 0; first < Box::kPixels; first += kBatch * kWarp) {
    Vec128 vecs[kBatch];
    CS_UNROLL
    for (int i = 0; i < kBatch; i++)
      if (const int pixel = first + i * kWarp; inside(pixel))
        vecs[i] = read_box<Box, Combines>(from + pixel * Box::kPixelBytes, subtracts,
                                          [](uint32_t at) { return load_shared(at); });
    CS_UNROLL
    for (int i = 0; i < kBatch; i++)
      if (const int pixel = first + i * kWarp; inside(pixel))
        store_shared(to + pixel * CS_K_BLOCK_BYTES, vecs[i]);
  }
}

// For planar boxes, two rows at a time. ldmatrix.trans and stmatrix move 16 columns as four 8 x 8 matrices.
// The two halo columns would need a matrix each for one pixel, so they go by elements.
template <class Tile> class PlanarTransposer {
public:
  CS_DEVICE explicit PlanarTransposer(int warp) {
    const int line = lane_index() % 8, right = lane_index() / 8 % 2, row = lane_index() / 16;
    const int channel = warp * kVecElements + line, halo_column = right * (Box::kColumns - 1);
    const auto order = transposed_order<Tile>();
    const auto pixel = [&](int column) {
      return (row * order.row_step + column * order.column_step) * CS_K_BLOCK_BYTES;
    };
    inner_from = Box(0).address(row, 1 + 8 * right, channel);
    halo_from = Box(0).address(row, halo_column, channel);
    inner_to = pixel(1 + 8 * right + line) + warp * 16;
    halo_to = pixel(halo_column) + channel * 2;
  }

  template <bool Combines>
  CS_DEVICE void move(uint32_t box, uint32_t halo_tile, int half, bool subtracts) const {
    constexpr int kRounds = Box::kRows / 2, kBatch = Tile::kVecsInFlight;
    constexpr int kPeriod = 4; // the halo tile's swizzle repeats after so many rounds, and after 8 columns
    const auto order = transposed_order<Tile>();
    const auto all_rows = [&](uint32_t from, uint32_t to, int column, auto load, auto store) {
      CS_UNROLL
      for (int first = 0; first < kRounds; first += kBatch) {
        decltype(load(0)) values[kBatch];
        CS_UNROLL
        for (int i = 0; i < min(kBatch, kRounds - first); i++)
          values[i] = read_box<Box, Combines>(box + from + (first + i) * 2 * Box::kRowBytes, subtracts, load);
        CS_UNROLL
        for (int i = first; i < min(first + kBatch, kRounds); i++)
          store(swizzled<CS_K_BLOCK_BYTES>(halo_tile + half * 32 + to +
                                           i % kPeriod * 2 * order.row_step * CS_K_BLOCK_BYTES) +
                    (i / kPeriod * 8 * order.row_step + column * order.column_step) * CS_K_BLOCK_BYTES,
                values[i - first]);
      }
    };
    CS_UNROLL
    for (int next = 0; next < Tile::kColumns; next += 16) {
      const int column = min(next, Tile::kColumns - 16); // of 24 columns, the middle 8 move twice
      all_rows(
          Box::further_right(inner_from, column), inner_to, column,
          [](uint32_t at) { return load_matrices<true>(at); },
          [](uint32_t at, const Vec128 &vec) { store_matrices<false>(at, vec); });
    }
    all_rows(
        halo_from, halo_to, 0, [](uint32_t at) -> uint32_t { return load_shared_element(at); },
        [](uint32_t at, uint32_t element) { store_shared_element(at, static_cast<uint16_t>(element)); });
  }

private:
  using Box = PlanarBox<Tile>;
  uint32_t inner_from, halo_from, inner_to, halo_to;
};

// The low bits of a line's address in the source, which give its skew, and their step from row to row.
struct Skew {
  uint32_t bytes, row_bytes;
};

// For unaligned boxes, a row at a time. ldmatrix cannot start a line between vectors, so lanes load their
// matrix fragments themselves: four lanes share a channel, and each takes ten successive pixels out of six
// words with funnel shifts. Word m of every lane makes up matrix m, which stmatrix.trans scatters to its
// pixels.
template <class Tile> class UnalignedTransposer {
public:
  CS_DEVICE explicit UnalignedTransposer(int warp) : warp(warp) {}

  // Of this lane's line in any box of a frame: channels that are 8 apart have the same skew.
  CS_DEVICE Skew skew_of(const cs_conv3d &p, const Origin &origin, cs_frame frame) const {
    const uint16_t *corner = Box::corner(p, origin, frame, warp * kVecElements + lane_index() / 4);
    return {static_cast<uint32_t>(reinterpret_cast<uintptr_t>(corner)),
            static_cast<uint32_t>(p.sources[frame.source].row) * 2};
  }

  template <bool Combines>
  CS_DEVICE void move(uint32_t box, uint32_t halo_tile, int half, Skew skew, Skew other,
                      bool subtracts) const {
    constexpr int kBatch = Combines || Box::kRows % 5 ? 2 + (!Combines && Box::kRows % 3 == 0) : 5;
    static_assert(Box::kRows % kBatch == 0);
    const int lane = fresh_lane_index();
    uint32_t from = box + (warp * kVecElements + lane / 4) * Box::kLineBytes + lane % 4 * kWords * 4;
    // Row i of matrix m is pixel 2m + i % 2 of the lanes whose index is i / 2 modulo 4.
    const int column = lane % 8 / 2 * 2 * kWords + lane % 2;
    Target first_four = target(box, halo_tile + half * 32, column + lane / 8 * 2),
           fifth = target(box, halo_tile + half * 32, column + 8);
#pragma unroll 1
    for (int top = 0; top < Box::kRows; top += kBatch) {
      uint32_t words[kBatch][kWords];
      CS_UNROLL
      for (int i = 0; i < kBatch; i++, from += Box::kRowBytes) {
        load_pixels(from, skew, words[i]);
        if constexpr (Combines) {
          uint32_t others[kWords];
          load_pixels(from + Box::kToSecond, other, others);
          CS_UNROLL
          for (int m = 0; m < kWords; m++)
            combine(words[i][m], others[m], subtracts);
        }
      }
      CS_UNROLL
      for (int i = 0; i < kBatch; i++) {
        store_matrices<true>(first_four.next(), {words[i][0], words[i][1], words[i][2], words[i][3]});
        store_matrix_transposed(fifth.next(), words[i][4]);
      }
    }
  }

private:
  using Box = UnalignedBox<Tile>;
  static constexpr int kWords = 5; // odd, so that the four lanes of a line start in different banks
  static_assert(4 * 2 * kWords >= Box::kColumns);
  const int warp;

  // Where one column's pixels go, row after row.
  struct Target {
    uint32_t address, step, swizzle_mask;

    CS_DEVICE uint32_t next() {
      const uint32_t here = address ^ (address >> 3 & swizzle_mask);
      address += step;
      return here;
    }
  };

  // The lanes make 40 columns, and stmatrix must put them all somewhere. Those past the halo tile's go to the
  // spare vectors of the box's lines.
  CS_DEVICE Target target(uint32_t box, uint32_t halo_tile, int column) const {
    const auto order = transposed_order<Tile>();
    if (column >= Box::kColumns)
      return {box + ((column - Box::kColumns) * kBuilderWarps + warp) * Box::kLineBytes + Box::kSpareVec, 0,
              0};
    return {halo_tile + column * order.column_step * CS_K_BLOCK_BYTES + warp * 16,
            static_cast<uint32_t>(order.row_step * CS_K_BLOCK_BYTES), kSwizzleMask<CS_K_BLOCK_BYTES>};
  }

  // Moves the skew on to the next row.
  static CS_DEVICE void load_pixels(uint32_t line, Skew &skew, uint32_t (&words)[kWords]) {
    uint32_t loaded[kWords + 1];
    CS_UNROLL
    for (int m = 0; m <= kWords; m++)
      loaded[m] = load_shared_word(line + (skew.bytes & 12) + 4 * m);
    CS_UNROLL
    for (int m = 0; m < kWords; m++)
      words[m] = __funnelshift_r(loaded[m], loaded[m + 1], skew.bytes * 8);
    skew.bytes += skew.row_bytes;
  }
};

} // namespace convstep
