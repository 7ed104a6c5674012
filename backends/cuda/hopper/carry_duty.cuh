// Which of the Hopper kernel's warps calls write_carry(), and when.
#pragma once

#include "../carry.cuh"
#include "k_steps.cuh"

namespace convstep {

// The frame of cache_out that a K-step's pixels go to, or a negative number. A pass that combines two
// frames carries only `pass.frame`.
template <class Tile>
CS_DEVICE int carry_frame(const Params &p, Origin origin, const Pass &pass, int k_block) {
  const int t = origin.frame + pass.frame;
  origin.frame += pass.output;
  return carry_frame<Tile::kChannels>(p.conv, origin, t, k_block, p.config.schedule.channel_tiles);
}

// As a rule the builders write the carry from the halo tile. The pixel loader does so from the boxes where
// that spares transposing them back, and for frame pairs, whose halo tiles no longer hold the frames
// themselves.
template <class Tile> CS_DEVICE bool carries_from_boxes(const Params &p, bool planar) {
  return Tile::kPairs || (planar && p.config.carry_layout == CS_PLANAR);
}

} // namespace convstep
