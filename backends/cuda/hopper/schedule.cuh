// The order of a block's work. One warp works it out ahead of time, and posts it in a ring for the others,
// which have neither the registers nor the time.
#pragma once

#include "pipeline.cuh"

namespace convstep {

// Leaves the quotient in `number`, and returns the remainder.
CS_DEVICE int split_off(int &number, const cs_divisor &divisor) {
  const int whole = number;
  number = (whole + __umulhi(whole, divisor.multiplier)) >> divisor.shift;
  return whole - number * divisor.value;
}

CS_DEVICE int quotient(int number, const cs_divisor &divisor) {
  split_off(number, divisor);
  return number;
}

// The steps [begin, end) of one tile. Absent frames have no pass. No steps at all end the block's work.
struct Span {
  int passes, begin, end;
};

struct alignas(16) Work {
  Origin origin;
  Span span;
};
static_assert(sizeof(Work) == CS_WORK_BYTES);

template <class Tile> class Scheduler {
public:
  // Loaders run a few steps ahead of the weights, and a piece of work may be a single step.
  static constexpr int kLead = CS_MAX_RING_DEPTH / 2;

  CS_DEVICE Scheduler(const Params &p, Shared shared) : p(p), s(p.schedule), ring(shared.agenda()) {}

  CS_DEVICE void post() {
    const Work work = next();
    ring.wait_empty();
    if (lane_index() == 0)
      *shared_pointer<Work>(ring.data()) = work;
    arrive_together(ring.full());
    ring.advance();
  }

private:
  const Params &p;
  const cs_schedule &s;
  Ring ring;
  int round = 0;

  // A gang takes its share backwards. So it parks first and resumes last, and hardly ever waits.
  CS_DEVICE Work next() {
    const int cluster = blockIdx.x >> (s.cluster_size - 1), steps = s.steps.value;
    for (;;) {
      int tile = round * s.clusters.value + cluster, begin = 0, end = steps;
      if (round >= s.whole_rounds) {
        int gang = cluster;
        const int member = split_off(gang, s.gang_size);
        const int low = quotient(gang * s.gang_rounds * steps, s.gangs);
        const int high = quotient((gang + 1) * s.gang_rounds * steps, s.gangs);
        const int shared = quotient(high + steps - 1, s.steps) - 1 - (round - s.whole_rounds);
        tile = s.whole_rounds * s.clusters.value + shared * s.gang_size.value + member;
        begin = max(low - shared * steps, 0);
        end = min(high - shared * steps, steps);
        if (begin >= end)
          return {};
      }
      round++;
      if (tile >= s.tiles)
        continue;
      const Origin origin = locate(tile);
      const int passes = passes_of(origin.frame);
      const Span span = {passes, quotient(begin * passes, s.passes), quotient(end * passes, s.passes)};
      if (span.begin < span.end)
        return {origin, span};
    }
  }

  CS_DEVICE int passes_of(int frame) const {
    if constexpr (Tile::kPairs)
      return frame + 3 == p.conv.size.frame ? CS_TRIPLE_PASSES : CS_PAIR_PASSES;
    return CS_DIRECT_PASSES - max(p.conv.absent_frames - frame, 0);
  }

  // Tiles that read the same pixels are neighbours. The blocks of a cluster differ only in their pixels;
  // an odd one out lies past the last batch, where nothing is read or written.
  CS_DEVICE Origin locate(int rest) const {
    Origin origin;
    // Frames differ in their duties, so a cluster must not get the same one in every round.
    int frame = rest + (s.rotates_frames ? quotient(rest, s.clusters) : 0);
    origin.frame = s.first_frame + split_off(frame, s.frame_tiles) * (Tile::kPairs ? 2 : 1);
    rest = quotient(rest, s.frame_tiles);
    const int in_band = split_off(rest, s.band), pixels = split_off(rest, s.pixel_tiles);
    origin.channel = (rest * s.band.value + in_band) * Tile::kChannels;
    rest = pixels * s.cluster_size + (blockIdx.x & (s.cluster_size - 1));
    origin.column = split_off(rest, s.column_tiles) * Tile::kColumns;
    origin.row = split_off(rest, s.row_tiles) * Tile::kRows;
    origin.batch = rest;
    return origin;
  }
};

// A warp's place in the block's work.
class Agenda {
public:
  CS_DEVICE explicit Agenda(Shared shared) : ring(shared.agenda()) {}

  template <class Visit> CS_DEVICE void each(Visit visit) {
    for (;; ring.advance()) {
      ring.wait_full();
      const Span span = shared_pointer<Work>(ring.data())->span;
      if (span.end == 0)
        return;
      visit(span);
      arrive_together(ring.empty());
    }
  }

  // During a visit. It is read anew each time, and so takes no registers in between.
  CS_DEVICE Origin origin() const { return shared_pointer<Work>(ring.data())->origin; }

private:
  Ring ring;
};

// Calls visit(pass, chunk) for each step. The order keeps a frame's chunk in L2 between its uses. Direct
// tiles take all passes of a chunk together, because the tiles of the next two frames are at the same
// chunk. A pair must finish each pass, so every other one runs backwards.
template <class Tile, class Visit> CS_DEVICE void for_each_step(const Params &p, Span span, Visit visit) {
  const int chunks = p.schedule.chunks.value;
  if constexpr (Tile::kPairs) {
    int pass = span.begin, i = split_off(pass, p.schedule.chunks);
#pragma unroll 1
    for (int left = span.end - span.begin; left > 0; left--) {
      visit(pass_at<true>(pass), pass & 1 ? chunks - 1 - i : i);
      pass += ++i == chunks;
      i = i == chunks ? 0 : i;
    }
  } else {
    int chunk = span.passes == 3 ? span.begin / 3 : span.begin >> (span.passes - 1);
    int pass = span.begin - (chunk + 1) * span.passes + 3;
#pragma unroll 1
    for (int left = span.end - span.begin; left > 0; left--) {
      visit(pass_at<false>(pass), chunk);
      chunk += pass == 2;
      pass = pass == 2 ? 3 - span.passes : pass + 1;
    }
  }
}

// The same for all of the block's work: visit(origin, pass, chunk).
template <class Tile, class Visit>
CS_DEVICE void for_each_step(const Params &p, Agenda &agenda, Visit visit) {
  agenda.each([&](Span span) {
    const Origin origin = agenda.origin();
    for_each_step<Tile>(p, span, [&](const Pass &pass, int chunk) { visit(origin, pass, chunk); });
  });
}

} // namespace convstep
