// The producer warp that fetches pixels, where TMA can describe their sources. TMA reads zeros outside a
// tensor, which takes care of zero padding, of channels past the last, and of dummy tiles.
#pragma once

#include "box.cuh"
#include "carry_duty.cuh"

namespace convstep {

template <class Tile> class TmaLoader {
public:
  CS_DEVICE TmaLoader(const Params &p, Shared shared)
      : p(p), work(shared), boxes(shared.boxes()), halo_tiles(shared.halo_tiles()), previous(shared.boxes()) {
  }

  CS_DEVICE void run() {
    prefetch_first_k_step();
    if (Tile::uses(p, CS_LOAD_HALO_TILES))
      load_halo_tiles();
    else
      load_boxes();
  }

private:
  using PlanarBox = convstep::PlanarBox<Tile>;
  using ChannelsLastBox = convstep::ChannelsLastBox<Tile>;

  const Params &p;
  WorkQueue work;
  Pipeline boxes, halo_tiles;
  Pipeline previous; // trails `boxes` by one stage

  // A channels-last map's dimensions are ordered so that its pixels land in the halo tile's order.
  CS_DEVICE Corner corner(const Origin &o, cs_frame frame, int channel) const {
    const int top = o.row - cs_leading_padding(p.conv.rows),
              left = o.column - cs_leading_padding(p.conv.columns);
    if (is_planar<Tile>(p, frame))
      return {o.column - PlanarBox::kMargin, channel, top, frame.index, o.batch};
    return {channel, Tile::kWeightsAreA ? top : left, Tile::kWeightsAreA ? left : top, frame.index, o.batch};
  }

  CS_DEVICE void load(uint32_t to, const Origin &origin, int later_frames, int channel) const {
    const cs_frame frame = cs_stream_frame(&p.conv, origin.frame + later_frames);
    wait_for_earlier_kernels(); // this late, so that the code up to here is fetched meanwhile
    tma_load(to, p.source_maps[frame.source], corner(origin, frame, channel), boxes.full());
  }

  // Brings the first pixels from DRAM to L2 while the kernel before this one, often the packing, finishes.
  CS_DEVICE void prefetch_first_k_step() const {
    const Span span = work.wait();
    for_each_k_step<Tile>(
        p, Span{span.passes, span.begin, min(span.begin + 1, span.end)}, [&](const Pass &pass, int k_block) {
          const Origin origin = work.origin();
          const int channels = Tile::uses(p, CS_LOAD_HALO_TILES) ? CS_K_BLOCK : CS_BOX_CHANNELS;
#pragma unroll 1
          for (int i = 0; i < (pass.other_sign ? 2 : 1) * CS_K_BLOCK; i += channels) {
            const cs_frame frame =
                cs_stream_frame(&p.conv, origin.frame + (i < CS_K_BLOCK ? pass.frame : pass.other_frame));
            if (lane_index() == 0)
              tma_prefetch(p.source_maps[frame.source],
                           corner(origin, frame, k_block * CS_K_BLOCK + i % CS_K_BLOCK));
            __syncwarp();
          }
        });
  }

  // The box pipeline has no memory here. Its barriers only tell the builders that a halo tile has landed.
  CS_DEVICE void load_halo_tiles() {
    for_each_k_step<Tile>(p, work, [&](const Origin &origin, const Pass &pass, int k_block) {
      halo_tiles.wait_empty();
      if (lane_index() == 0) {
        boxes.full().arrive_expecting(Tile::HaloTile::kPixels * CS_K_BLOCK_BYTES);
        load(halo_tiles.data(), origin, pass.frame, k_block * CS_K_BLOCK);
      }
      __syncwarp();
      halo_tiles.advance();
      boxes.advance();
    });
  }

  // A box that belongs in cache_out is copied there once the next box has been asked for, so that TMA is
  // never idle. It cannot be overwritten meanwhile, since only this warp refills its stage.
  CS_DEVICE void load_boxes() {
    Window carry = {&p.conv.cache_out}; // the previous box's place there, if it has any channels
    work.each([&](Span span) {
      const Origin origin = work.origin();
      const Window share = carry_window<typename Tile::HaloTile>(p.conv, origin);
      for_each_k_step<Tile>(p, span, [&](const Pass &pass, int k_block) {
        const bool planar = is_planar<Tile>(p, cs_stream_frame(&p.conv, origin.frame + pass.frame));
        const int frame =
            carries_from_boxes<Tile>(p, planar) ? carry_frame<Tile>(p, origin, pass, k_block) : -1;
#pragma unroll 1
        for (int half = 0; half < halves_of(p, k_block); half++, boxes.advance()) {
          const int channel = k_block * CS_K_BLOCK + half * CS_BOX_CHANNELS;
          load_stage(origin, pass, planar, channel);
          carry_previous(carry);
          carry = share.moved(frame, channel);
          carry.channels = frame < 0 ? 0 : carry.channels;
          previous.move_to(boxes);
        }
      });
    });
    carry_previous(carry);
  }

  CS_DEVICE void load_stage(const Origin &origin, const Pass &pass, bool planar, int channel) const {
    boxes.wait_empty();
    if (lane_index() == 0) {
      boxes.full().arrive_expecting((planar ? PlanarBox::kBytes : ChannelsLastBox::kBytes) *
                                    (pass.other_sign ? 2 : 1));
      load(boxes.data(), origin, pass.frame, channel);
      if (pass.other_sign)
        load(boxes.data() + (planar ? PlanarBox::kToSecond : ChannelsLastBox::kToSecond), origin,
             pass.other_frame, channel);
    }
    __syncwarp();
  }

  CS_DEVICE void carry_previous(const Window &to) const {
    if (to.channels == 0)
      return;
    previous.wait_full();
    if (Tile::kTakesPlanar && (!Tile::kPairs || p.config.carry_layout == CS_PLANAR))
      write_carry<kWarp>(p.conv, CS_PLANAR, PlanarBox(previous.data()), to, fresh_lane_index());
    else if (Tile::kPairs)
      write_carry<kWarp>(p.conv, CS_CHANNELS_LAST, ChannelsLastBox(previous.data()), to, fresh_lane_index());
  }
};

} // namespace convstep
