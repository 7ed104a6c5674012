// The producer warp that fetches pixels, where lines are contiguous but start at any address, as they do in
// an NCDHW tensor of odd width. TMA cannot describe those, so it fills unaligned boxes (box.cuh) with
// cp.async.
#pragma once

#include "box.cuh"
#include "k_steps.cuh"

namespace convstep {

template <class Tile> class UnalignedLoader {
public:
  static constexpr int kArrivals = 2 * kWarp; // at a full stage: each lane has two

  CS_DEVICE UnalignedLoader(const Params &p, Shared shared) : p(p), work(shared), boxes(shared.boxes()) {}

  CS_DEVICE void run() {
    wait_for_earlier_kernels();
    for_each_k_step<Tile>(p, work, [&](const Origin &origin, const Pass &pass, int k_block) {
      load(origin, cs_stream_frame(&p.conv, origin.frame + pass.frame), k_block);
    });
  }

private:
  using Box = UnalignedBox<Tile>;
  static constexpr int kLineLanes = 8, kChannelsAtOnce = kWarp / kLineLanes;

  const Params &p;
  WorkQueue work;
  Pipeline boxes;

  // Eight lanes take a line, and each copies the aligned vector around one of its pixels. Lanes that would
  // pass the frame's edge stay on its outermost pixel, so every vector has a pixel of the tensor in it.
  CS_DEVICE void load(const Origin &origin, cs_frame frame, int k_block) {
    const cs_conv3d &c = p.conv;
    const cs_volume &source = c.sources[frame.source];
    const int vec = lane_index() % kLineLanes, line = lane_index() / kLineLanes,
              channel = k_block * CS_K_BLOCK + line;
    const cs_range rows = part_inside(c.rows, origin.row, Box::kRows),
                   columns = part_inside(c.columns, origin.column, Box::kColumns);
    int channels = origin.batch < c.size.batch ? static_cast<int>(c.in_channels) - channel : 0;
    const uint16_t *top = Box::corner(c, origin, frame, channel) + rows.begin * source.row +
                          min(max(vec * kVecElements, columns.begin), columns.end - 1);
    const uint16_t *bottom =
        top + (Box::kRows - 1) * source.row + (CS_K_BLOCK - kChannelsAtOnce) * source.channel;
    const uint16_t *first = static_cast<const uint16_t *>(source.data), *last = p.last_elements[frame.source];
    const bool is_near_an_end =
        __any_sync(kAllLanes, (top < first + kVecElements) | (bottom + kVecElements > last));

    const auto each_line = [&](auto copy) {
      const uint16_t *pixel = top;
      uint32_t to = boxes.data() + rows.begin * Box::kRowBytes + line * Box::kLineBytes + vec * 16;
#pragma unroll 1
      for (int row = rows.begin; row < rows.end; row++, to += Box::kRowBytes, advance(pixel, source.row)) {
        const uint16_t *from = pixel;
        CS_UNROLL
        for (int i = 0; i < CS_BOX_CHANNELS;
             i += kChannelsAtOnce, advance(from, kChannelsAtOnce * source.channel))
          copy(to + i * Box::kLineBytes, vec_around(from), i < channels);
      }
    };
#pragma unroll 1
    for (int half = 0; half < halves_of(p, k_block); half++, boxes.advance()) {
      boxes.wait_empty();
      if (vec < Box::kLineVecs && !is_near_an_end)
        each_line(
            [](uint32_t to, const uint16_t *from, bool exists) { copy_async_or_zeros(to, from, exists); });
      else if (vec < Box::kLineVecs)
        each_line([&](uint32_t to, const uint16_t *from, bool exists) {
          if (exists && (from < first || from + kVecElements - 1 > last))
            copy_within(to, from, first, last);
          else
            copy_async_or_zeros(to, from, exists);
        });
      __syncwarp();
      boxes.full().arrive_after_copies();
      boxes.full().arrive_if(true); // for the stores of copy_within()
      advance(top, CS_BOX_CHANNELS * source.channel);
      channels -= CS_BOX_CHANNELS;
    }
  }

  static CS_DEVICE const uint16_t *vec_around(const uint16_t *element) {
    return reinterpret_cast<const uint16_t *>(reinterpret_cast<uintptr_t>(element) & ~uintptr_t{15});
  }

  // For a vector that straddles a tensor's first or last element: nothing outside [first, last] is read.
  static CS_DEVICE void copy_within(uint32_t to, const uint16_t *from, const uint16_t *first,
                                    const uint16_t *last) {
#pragma unroll 1
    for (int i = 0; i < kVecElements; i++, from++)
      store_shared_element(to + 2 * i, from >= first && from <= last ? load_element(from) : 0);
  }
};

} // namespace convstep
