// From a math warp's sums to y. The warp rounds a piece at a time into a buffer of its own, in y's order,
// and the copy engine takes it from there. A residual comes in through the same buffers.
#pragma once

#include "../element.cuh"
#include "pipeline.cuh"

namespace convstep {

// How a piece lies in its buffer, and which of a thread's sums make up each of its quads.
template <class Tile, bool Planar> struct Piece {
  static constexpr bool kWeightsFirst = Tile::kWeightsFirst;
  static constexpr cs_extent kExtent = cs_piece_extent(Tile::kShape, Planar);
  static constexpr int kChannels = kExtent.channels, kRows = kExtent.rows, kColumns = kExtent.columns;
  static constexpr int kPaddedColumns = Planar ? (kColumns + 7) / 8 * 8 : kColumns;
  static constexpr bool kCutByColumns = kWeightsFirst && !Planar; // else by channels
  static constexpr int kBytes = kChannels * kRows * kPaddedColumns * 2, kQuads = kBytes / 16 / kWarp;
  // The three dimensions, innermost first:
  //                weights first              pixels first
  //   planar       column, row, channel       column, channel, row
  //   otherwise    channel, row, column       channel, column, row
  static constexpr int kInner = Planar ? kPaddedColumns : kChannels;
  static constexpr int kMiddle = kWeightsFirst ? kRows : Planar ? kChannels : kColumns;

  template <class T> struct Ordered { T inner, middle, outer; };

  template <class T> static CS_DEVICE Ordered<T> in_order(T channel, T row, T column) {
    const T other = Planar ? channel : column;
    return {Planar ? column : channel, kWeightsFirst ? row : other, kWeightsFirst ? other : row};
  }

  static CS_DEVICE uint32_t offset_of(Ordered<int> at) {
    return swizzled<kInner * 2>(((at.outer * kMiddle + at.middle) * kInner + at.inner) * 2);
  }

  static CS_DEVICE uint32_t offset_of(int channel, int row, int column) {
    return offset_of(in_order(channel, row, column));
  }

  // With weights first a thread holds whole runs along W, which need no matrix instruction.
  static constexpr bool kOwnsRuns = kWeightsFirst && Planar;
  static constexpr int kRuns = kChannels / 4; // of a thread, in eight columns

  static CS_DEVICE uint32_t quad_offset(int quad) {
    const int lane = lane_index(), line = lane % 8, odd = lane / 8 % 2, upper = lane / 16;
    if constexpr (kOwnsRuns)
      return offset_of(quad % kRuns / 2 * 8 + lane / 4, lane % 4 * 2 + quad % 2, quad / kRuns * 8);
    if constexpr (kWeightsFirst)
      return offset_of(8 * odd, line, 2 * quad + upper);
    const int channel = quad / Tile::kBlocks * 16 + 8 * upper, column = quad % Tile::kBlocks * 8;
    return Planar ? offset_of(channel + line, odd, column) : offset_of(channel, odd, column + line);
  }

  // At or past Tile::kSums for the columns that only pad a planar piece.
  static constexpr CS_DEVICE int sum_index(int piece, int quad, int i) {
    if constexpr (kOwnsRuns)
      return (quad / kRuns * 8 + i) * 4 + piece * kRuns + quad % kRuns;
    if constexpr (kWeightsFirst)
      return piece * kColumns * 4 + 8 * quad + i;
    return quad % Tile::kBlocks * (Tile::kWidth / 2) + piece * kChannels / 2 + quad / Tile::kBlocks * 8 + i;
  }

  static CS_DEVICE Vec128 load(uint32_t buffer, int quad) {
    const uint32_t address = buffer + quad_offset(quad);
    return kOwnsRuns ? load_shared(address) : load_matrices<kWeightsFirst != Planar>(address);
  }

  static CS_DEVICE void store(uint32_t buffer, int quad, const Vec128 &values) {
    if constexpr (kOwnsRuns)
      store_shared(buffer + quad_offset(quad), values);
    else
      store_matrices<kWeightsFirst != Planar>(buffer + quad_offset(quad), values);
  }
};

template <class Tile, class Type> class Epilogue {
public:
  CS_DEVICE Epilogue(const Params &p, Shared shared, int warp) : p(p), shared(shared), warp(warp) {}

  // Call shortly before write(). The residual's first pieces go to the buffers, and the rest to L2.
  CS_DEVICE void prefetch(const Origin &tile) {
    bias = load_bias(tile, 0);
    if (p.residual.mapped && lane_index() == 0) {
      fetch_residual(tile, 0);
      for (int piece = kBuffers; piece < kPieces; piece++)
        prefetch_box(p.residual.map, residual_corner(tile, piece));
    }
    __syncwarp();
  }

  CS_DEVICE void write(float (&sums)[Tile::kSums], const Origin &tile) {
    CS_UNROLL
    for (int first = 0; first < kPieces; first += kTogether) {
      add_bias(sums, first);
      if (first + kTogether < kPieces)
        bias = load_bias(tile, first + kTogether);
      if (p.conv.residual.data)
        each_piece(p.residual, first, [&](auto layout, int piece) {
          await_residual(tile, piece);
          add_residual(layout, sums, tile, piece);
        });
      each_piece(p.y, first, [&](auto layout, int piece) {
        claim_buffer(piece);
        send(layout, sums, tile, piece);
      });
    }
  }

  CS_DEVICE void finish() const { wait_for_stores<0>(); }

private:
  static constexpr int kPieces = Tile::kShape.pieces, kBuffers = Tile::kShape.buffers;
  static constexpr int kBufferBytes = Tile::kShape.piece_bytes;
  // So many pieces hold the same outputs in either layout, and share their bias.
  static constexpr int kTogether = Tile::kWeightsFirst ? kPieces : 1;

  const Params &p;
  const Shared shared;
  const int warp;
  uint32_t residual_parity = 0;
  uint32_t bias = 0; // of this lane's channel of a piece, as it lies in memory

  CS_DEVICE uint32_t load_bias(const Origin &tile, int piece) const {
    const int channel = origin_of<Piece<Tile, false>>(tile, piece).channel + lane_index();
    const int64_t index = channel * p.conv.bias_stride;
    if (!p.conv.bias || channel >= static_cast<int>(p.conv.out_channels))
      return 0;
    return p.conv.bias_dtype == CONVSTEP_F32 ? static_cast<const uint32_t *>(p.conv.bias)[index]
                                             : static_cast<const uint16_t *>(p.conv.bias)[index];
  }

  // Lane l's sum 4j + 2h + e is row l / 4 + 8h and column 8j + 2 (l % 4) + e of its warp's 16 rows.
  CS_DEVICE void add_bias(float (&sums)[Tile::kSums], int piece) const {
    using Layout = Piece<Tile, false>;
    const float by_lane = p.conv.bias_dtype == CONVSTEP_F32 ? F32::widen(bias) : Type::widen(bias);
    float values[Tile::kWeightsFirst ? 2 : Layout::kChannels / 4];
    CS_UNROLL
    for (int i = 0; i < CS_COUNT(values); i++)
      values[i] = __shfl_sync(kAllLanes, by_lane,
                              Tile::kWeightsFirst ? 8 * i + lane_index() / 4
                                                  : i / 2 * 8 + lane_index() % 4 * 2 + i % 2);
    CS_UNROLL
    for (int i = 0; i < 8 * Layout::kQuads * kTogether; i++)
      sums[Layout::sum_index(piece, i / 8, i % 8)] +=
          values[Tile::kWeightsFirst ? i / 2 % 2 : i / 8 / Tile::kBlocks * 4 + i / 4 % 2 * 2 + i % 2];
  }

  // Calls f(layout, piece) for the pieces that go together.
  template <class F> static CS_DEVICE void each_piece(const cs_port &port, int first, F f) {
    const auto in = [&](auto layout) {
      CS_UNROLL
      for (int i = 0; i < kTogether; i++)
        f(layout, first + i);
    };
    if (port.planar)
      in(Piece<Tile, true>{});
    else
      in(Piece<Tile, false>{});
  }

  CS_DEVICE uint32_t buffer(int piece) const {
    return shared.buffers() + (warp * kBuffers + piece % kBuffers) * kBufferBytes;
  }

  template <class Layout> CS_DEVICE Origin origin_of(Origin at, int piece) const {
    const int group = warp / 4, member = warp % 4;
    at.channel += Tile::group_channel(group) + (Tile::kWeightsFirst ? 16 * member : 0) +
                  (Layout::kCutByColumns ? 0 : piece * Layout::kChannels);
    at.row += Tile::group_row(group) + (Tile::kWeightsFirst ? 0 : 2 * member);
    at.column += Tile::group_column(group) + (Layout::kCutByColumns ? piece * Layout::kColumns : 0);
    return at;
  }

  template <class Layout> CS_DEVICE Corner corner(const Origin &tile, int piece) const {
    const Origin o = origin_of<Layout>(tile, piece);
    const auto [inner, middle, outer] = Layout::in_order(o.channel, o.row, o.column);
    return {inner, middle, outer, o.frame, o.batch};
  }

  CS_DEVICE Corner residual_corner(const Origin &tile, int piece) const {
    return p.residual.planar ? corner<Piece<Tile, true>>(tile, piece)
                             : corner<Piece<Tile, false>>(tile, piece);
  }

  // One lane: fills all buffers, from piece `first` on.
  CS_DEVICE void fetch_residual(const Origin &tile, int first) const {
    const int count = min(kBuffers, kPieces - first);
    wait_for_stores<0>();
    shared.residual(warp).arrive_expecting(count * Piece<Tile, false>::kBytes);
    for (int piece = first; piece < first + count; piece++)
      load_box(buffer(piece), p.residual.map, residual_corner(tile, piece), shared.residual(warp));
  }

  // Until the copy engine has sent what the piece's buffer held.
  CS_DEVICE void claim_buffer(int piece) const {
    if (piece == 0)
      wait_for_stores<0>();
    else if (piece >= kBuffers)
      wait_for_stores<kBuffers - 1>();
    __syncwarp();
  }

  // Until the piece's buffer is free, and holds its residual if the copy engine brings that.
  CS_DEVICE void await_residual(const Origin &tile, int piece) {
    if (!p.residual.mapped) {
      claim_buffer(piece);
    } else if (piece % kBuffers == 0) {
      if (piece > 0 && lane_index() == 0)
        fetch_residual(tile, piece);
      shared.residual(warp).wait(residual_parity);
      residual_parity ^= 1;
      __syncwarp();
    }
  }

  // Between a piece's buffer and a tensor that the copy engine cannot describe, a few lines at a time.
  template <class Layout, bool Inward>
  CS_DEVICE void move_elements(const cs_volume &volume, const Origin &tile, int piece) const {
    const Origin o = origin_of<Layout>(tile, piece);
    const cs_conv3d &c = p.conv;
    const auto size = Layout::in_order(
        o.batch < c.size.batch ? min(static_cast<int>(c.out_channels) - o.channel, Layout::kChannels) : 0,
        min(static_cast<int>(c.size.row) - o.row, Layout::kRows),
        min(static_cast<int>(c.size.column) - o.column, Layout::kColumns));
    const auto stride = Layout::in_order(volume.channel, volume.row, volume.column);
    constexpr int kLineLanes = Layout::kInner > 16 ? kWarp : 16, kLines = kWarp / kLineLanes, kBatch = 4;
    const int lane = fresh_lane_index(), inner = lane % kLineLanes, first_line = lane / kLineLanes;
    uint16_t *start = cs_at(&volume, o.batch, o.channel, o.frame, o.row, o.column) + inner * stride.inner;
#pragma unroll 1
    for (int outer = 0; outer < size.outer; outer++, start += stride.outer) {
      uint16_t *element = start + first_line * stride.middle;
#pragma unroll 1
      for (int first = 0; first < size.middle; first += kBatch * kLines) {
        const auto in_batch = [&](int i) {
          return inner < size.inner && first + i * kLines + first_line < size.middle;
        };
        const auto address = [&](int i) {
          return buffer(piece) + Layout::offset_of({inner, first + i * kLines + first_line, outer});
        };
        uint16_t values[kBatch];
        CS_UNROLL
        for (int i = 0; i < kBatch; i++, advance(element, Inward ? kLines * stride.middle : 0))
          if (in_batch(i))
            values[i] = Inward ? __ldca(element) : load_shared_element(address(i));
        CS_UNROLL
        for (int i = 0; i < kBatch; i++, advance(element, Inward ? 0 : kLines * stride.middle))
          if (Inward && in_batch(i))
            store_shared_element(address(i), values[i]);
          else if (in_batch(i))
            __stwb(element, values[i]);

        __syncwarp();
      }
    }
  }

  template <class Layout>
  CS_DEVICE void add_residual(Layout, float (&sums)[Tile::kSums], const Origin &tile, int piece) const {
    if (!p.residual.mapped)
      move_elements<Layout, true>(p.conv.residual, tile, piece);
    CS_UNROLL
    for (int quad = 0; quad < Layout::kQuads; quad++) {
      const Vec128 residual = Layout::load(buffer(piece), quad);
      CS_UNROLL
      for (int i = 0; i < 8; i++)
        if (const int index = Layout::sum_index(piece, quad, i); index < Tile::kSums)
          sums[index] += i % 2 ? Type::widen_high(residual.word[i / 2]) : Type::widen(residual.word[i / 2]);
    }
    if (kTogether > kBuffers)
      fence_async_proxy(); // the next piece's residual comes into the same buffer
    __syncwarp();
  }

  template <class Layout>
  CS_DEVICE void send(Layout, const float (&sums)[Tile::kSums], const Origin &tile, int piece) const {
    CS_UNROLL
    for (int quad = 0; quad < Layout::kQuads; quad++) {
      Vec128 rounded = {};
      CS_UNROLL
      for (int i = 0; i < 8; i += 2)
        if (const int high = Layout::sum_index(piece, quad, i + 1); high < Tile::kSums)
          rounded.word[i / 2] = Type::round_pair(sums[Layout::sum_index(piece, quad, i)], sums[high]);
      Layout::store(buffer(piece), quad, rounded);
    }
    fence_async_proxy();
    __syncwarp();
    if (!p.y.mapped)
      move_elements<Layout, false>(p.conv.y, tile, piece);
    else if (lane_index() == 0)
      store_box(buffer(piece), p.y.map, corner<Layout>(tile, piece));
    __syncwarp();
  }
};

} // namespace convstep
