#include "plan.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>

typedef struct {
  const char *name;
  int channels, rows, columns;
  bool pairs;
} tile_row;

#define DIRECT(channels, rows, columns)                                                                      \
  {"hopper:" #channels "x" #rows "x" #columns, channels, rows, columns, false},
#define PAIRS(channels, rows, columns)                                                                       \
  {"hopper:pairs" #channels "x" #rows "x" #columns, channels, rows, columns, true},
static const tile_row variants[] = {CS_DIRECT_TILES(DIRECT) CS_PAIR_TILES(PAIRS)};

const char *cs_hopper_variant_name(int index) {
  return index < CS_COUNT(variants) ? variants[index].name : NULL;
}

/* ---- Loaders and shared memory ---- */

static void choose_port(const cs_conv3d *p, const cs_volume *volume, cs_tile tile, cs_port *port) {
  const cs_layout layout = cs_whole_layout_of(volume, p->out_channels, p->size);
  port->mapped = volume->data && layout != CS_STRIDED && (layout != CS_PLANAR || cs_takes_planar(tile));
  port->planar = layout == CS_STRIDED ? llabs(volume->channel) != 1 || tile.channels == CS_THIN_CHANNELS
                                      : layout == CS_PLANAR;
}

static cs_loader choose_loader(const cs_layout layouts[2], cs_tile tile) {
  const bool planar = layouts[CS_CACHE] == CS_PLANAR || layouts[CS_X] == CS_PLANAR;
  if (layouts[CS_CACHE] == CS_STRIDED || layouts[CS_X] == CS_STRIDED || (planar && !cs_takes_planar(tile)))
    return CS_LOAD_GATHER;
  return planar || tile.pairs ? CS_LOAD_BOXES : CS_LOAD_IN_PLACE;
}

static bool writes_across_columns(const cs_hopper_params *k) {
  return k->loader == CS_LOAD_GATHER || k->source_layouts[CS_CACHE] == CS_PLANAR ||
         k->source_layouts[CS_X] == CS_PLANAR;
}

static int patch_pixels(const cs_hopper_params *k, cs_tile tile) {
  return k->line_pixels * (tile.weights_first ? tile.columns + 2 : tile.rows + 2);
}

/* Every ring gets the two slots without which it could not run ahead. The rest goes round by need. */
static bool place_rings(const cs_device *device, cs_tile tile, cs_hopper_params *k) {
  /* An odd number of pixels to a column puts a row's pixels in different banks. */
  k->line_pixels = tile.weights_first ? tile.rows + 2 + writes_across_columns(k) : tile.columns + 2;
  const int box_bytes = cs_box_pixels(tile, writes_across_columns(k)) * CS_BOX_CHANNELS * 2;
  const int box = k->loader == CS_LOAD_BOXES ? (int)cs_round_up(box_bytes, CS_SLOT_ALIGNMENT) : 0;
  k->agenda =
      (cs_ring){CS_BARRIER_BYTES - CS_MAX_RING_DEPTH * CS_WORK_BYTES, CS_WORK_BYTES, CS_MAX_RING_DEPTH};
  k->weights = (cs_ring){0, 3 * tile.channels * CS_CHUNK_BYTES, 2};
  k->patches =
      (cs_ring){0, (int)cs_round_up((int64_t)patch_pixels(k, tile) * CS_CHUNK_BYTES, CS_SLOT_ALIGNMENT), 2};
  k->boxes = (cs_ring){0, box * (tile.pairs ? 2 : 1), 2};
  const int first = CS_BARRIER_BYTES + CS_MATH_WARPS * tile.buffers * tile.piece_bytes;
  /* A thin tile reads a few pixels past the end of a patch, and drops their products. */
  const int overrun = tile.channels == CS_THIN_CHANNELS ? 8 * CS_CHUNK_BYTES : 0;
  int room = device->shared_bytes - first - overrun -
             2 * (k->weights.slot_bytes + k->patches.slot_bytes + k->boxes.slot_bytes);
  if (room < 0)
    return false;

  cs_ring *pixels = k->loader == CS_LOAD_BOXES ? &k->boxes : &k->patches;
  /* Turning takes longest where it also writes the carry, and a third patch evens that out. */
  cs_ring *second = k->loader == CS_LOAD_BOXES && !tile.pairs ? &k->patches : &k->weights;
  cs_ring *const needs[] = {&k->weights, second,      pixels,      pixels,
                            &k->weights, &k->weights, &k->patches, pixels};
  for (int i = 0; i < CS_COUNT(needs); i++)
    if (needs[i]->slot_bytes <= room) {
      room -= needs[i]->slot_bytes;
      needs[i]->depth++;
    }
  if (k->loader == CS_LOAD_IN_PLACE)
    k->boxes.depth = k->patches.depth;
  k->weights.offset = first;
  /* Boxes come before patches, because their widest swizzle needs a multiple of 1024 bytes. */
  k->boxes.offset = first + k->weights.depth * k->weights.slot_bytes;
  k->patches.offset = k->boxes.offset + k->boxes.depth * k->boxes.slot_bytes;
  k->shared_bytes = device->shared_bytes - room;
  return true;
}

/* ---- The cost model, in cycles of one SM ---- */

static const double BYTES_PER_CYCLE = 128; /* of shared memory */
static const double GATHER_ROUND = 1500;   /* each gathering thread loads a pixel */
static const double HANDOVER = 7000;       /* parking a tile and resuming another */
static const double WHOLE_SECTORS = 0.7;   /* a factor: boxes that split no sector come quicker */
static const double OUT_OF_STEP = 1.04;    /* a factor: gangs find less of their halos in L2 */

/* Two planar boxes a step are bound by memory. Channel tiles that run together share DRAM's part. */
static const double PLANAR_PAIR_IN_L2 = 5000, PLANAR_PAIR_IN_DRAM = 2300;

/* `combines`: the step takes the sum or difference of two frames. */
static double step_cycles(const cs_hopper_params *k, cs_tile tile, bool combines) {
  const int pixels = tile.rows * tile.columns, width = tile.weights_first ? 8 * tile.columns : tile.channels;
  const double math = 18.0 * tile.channels * pixels / 128;
  const double operands = math / (width / 2.0) * (64 + width) * 32;
  const double patch = (double)patch_pixels(k, tile) * CS_CHUNK_BYTES;
  const double box_cost = writes_across_columns(k) && cs_fetches_sectors(tile) ? WHOLE_SECTORS : 1;
  const double boxes = box_cost * k->boxes.slot_bytes * (tile.pairs && !combines ? 2.0 : 4.0);
  const double traffic = operands + 3.0 * k->weights.slot_bytes + patch + boxes;
  const double memory = traffic / BYTES_PER_CYCLE;
  /* Below its limit shared memory still costs power, and with that clock speed. */
  const double cycles = fmax(math, memory) + 0.3 * memory;
  if (combines && writes_across_columns(k))
    return fmax(cycles, box_cost * PLANAR_PAIR_IN_L2 + PLANAR_PAIR_IN_DRAM / k->schedule.band.value);
  if (k->loader != CS_LOAD_GATHER)
    return cycles;
  return fmax(cycles, GATHER_ROUND * (double)cs_ceil_div((int64_t)(tile.rows + 2) * (tile.columns + 2),
                                                         CS_GATHERING_WARPS * 32L));
}

static double epilogue_cycles(const cs_hopper_params *k, cs_tile tile) {
  const double outputs = (double)tile.channels * tile.rows * tile.columns;
  const int by_element = !k->y.mapped + (k->conv.residual.data && !k->residual.mapped);
  const bool splits_sectors = k->y.mapped && k->y.planar && tile.columns % 16; /* which have 32 bytes */
  return 500 + outputs * (0.04 + 0.2 * by_element + 0.15 * splits_sectors);
}

/* The mean over the tiles of the frames [first, end). */
static double tile_cycles(const cs_hopper_params *k, cs_tile tile, int first, int end) {
  const int pairs = tile.pairs ? (end - first) / 2 : 0;
  double passes = (end - first - 2.0 * pairs) * CS_DIRECT_PASSES;
  for (int frame = first; frame < cs_min(end, k->conv.absent_frames); frame++)
    passes -= k->conv.absent_frames - frame;
  const double chunks = (double)cs_round_up(k->conv.in_channels, CS_BOX_CHANNELS) / CS_CHUNK;
  const double chunk_cycles =
      passes * step_cycles(k, tile, false) + (double)pairs * CS_PAIR_PASSES * step_cycles(k, tile, true);
  return (chunks * chunk_cycles + (end - first) * epilogue_cycles(k, tile)) / k->schedule.frame_tiles.value;
}

/* ---- The schedule ---- */

enum { L2_SHARE = 16 << 20, GANG_BLOCKS = 12 };

static int largest_factor(int number, int64_t most) {
  int factor = (int)cs_clamp(most, 1, number);
  while (number % factor)
    factor--;
  return factor;
}

static cs_divisor divisor(int64_t value) {
  const uint32_t shift = value > 1 ? 64 - (uint32_t)__builtin_clzll((uint64_t)value - 1) : 0;
  return (cs_divisor){(int)value, (uint32_t)((((INT64_C(1) << shift) - value) << 32) / value + 1), shift};
}

/* Fills in the schedule for `frames` frames from `first_frame` on, and returns its cycles. */
static double schedule(const cs_device *device, cs_tile tile, int first_frame, int frames,
                       cs_hopper_params *k) {
  const cs_conv3d *p = &k->conv;
  const int64_t rows = cs_ceil_div(p->size.row, tile.rows),
                columns = cs_ceil_div(p->size.column, tile.columns);
  const int64_t pixel_tiles = p->size.batch * rows * columns, frame_tiles = tile.pairs ? frames / 2 : frames;
  const int channel_tiles = (int)cs_ceil_div(p->out_channels, tile.channels);
  const int chunks = (int)cs_ceil_div(p->in_channels, CS_CHUNK);
  const int passes = !tile.pairs ? CS_DIRECT_PASSES : frames % 2 ? CS_TRIPLE_PASSES : CS_PAIR_PASSES;
  if (pixel_tiles * frame_tiles * channel_tiles > INT_MAX / 2)
    return INFINITY;
  /* Sharing weights is worth a few percent, so not a tile that is only there to make up a pair. */
  const int cluster_size =
      (pixel_tiles % 2 == 0 || pixel_tiles > 64) && tile.channels > CS_THIN_CHANNELS ? 2 : 1;
  const int tiles = (int)(cs_ceil_div(pixel_tiles, cluster_size) * frame_tiles * channel_tiles);
  const int clusters = (int)cs_min(tiles, device->processors / cluster_size);
  const int band = largest_factor(channel_tiles, L2_SHARE / (tile.channels * p->in_channels * 27 * 2));
  cs_schedule *s = &k->schedule;
  *s = (cs_schedule){.cluster_size = cluster_size,
                     .first_frame = first_frame,
                     .channel_tiles = divisor(channel_tiles),
                     .rotates_frames = clusters % frame_tiles == 0,
                     .tiles = tiles,
                     .whole_rounds = (int)cs_ceil_div(tiles, clusters),
                     .gang_size = divisor(1),
                     .gangs = divisor(clusters),
                     .clusters = divisor(clusters),
                     .chunks = divisor(chunks),
                     .passes = divisor(passes),
                     .steps = divisor((int64_t)chunks * passes),
                     .frame_tiles = divisor(frame_tiles),
                     .row_tiles = divisor(rows),
                     .column_tiles = divisor(columns),
                     .pixel_tiles = divisor(cs_ceil_div(pixel_tiles, cluster_size)),
                     .band = divisor(band)};

  const int gang_size = largest_factor(clusters, GANG_BLOCKS / cluster_size), gangs = clusters / gang_size;
  const int whole_rounds = tiles / clusters - 1,
            gang_rounds = (int)cs_ceil_div(tiles - whole_rounds * clusters, gang_size);
  const double each = tile_cycles(k, tile, first_frame, first_frame + frames);
  const double in_rounds = each * s->whole_rounds;
  const double shared_out = each * (whole_rounds + OUT_OF_STEP * gang_rounds / gangs) + HANDOVER;
  if (in_rounds <= shared_out)
    return in_rounds;
  s->whole_rounds = whole_rounds;
  s->gang_rounds = gang_rounds;
  s->gang_size = divisor(gang_size);
  s->gangs = divisor(gangs);
  return shared_out;
}

/* ---- The choice ---- */

/* Pairs are combined box by box, and their patches no longer hold the frames that cache_out needs. */
static bool can_pair(const cs_hopper_params *k) {
  const cs_layout layout = k->source_layouts[CS_X];
  return k->loader == CS_LOAD_BOXES && k->source_layouts[CS_CACHE] == layout &&
         (!k->conv.cache_out.data || k->carry_layout == layout);
}

static void plan_launch(const cs_device *device, int index, int first_frame, int frames,
                        cs_launch_plan *plan) {
  const tile_row *v = &variants[index];
  const cs_tile tile = cs_make_tile(v->channels, v->rows, v->columns, v->pairs);
  cs_hopper_params *k = &plan->params;
  plan->variant = index;
  plan->tile = tile;
  k->loader = choose_loader(k->source_layouts, tile);
  choose_port(&k->conv, &k->conv.y, tile, &k->y);
  choose_port(&k->conv, &k->conv.residual, tile, &k->residual);
  /* A thin tile sums in another order, so only the layer itself may decide for or against it. */
  const bool suits = (tile.channels == CS_THIN_CHANNELS) == (k->conv.out_channels <= CS_THIN_CHANNELS);
  const bool serves = suits && (!tile.pairs || can_pair(k)) && place_rings(device, tile, k);
  plan->cycles = serves ? schedule(device, tile, first_frame, frames, k) : INFINITY;
}

static bool has_planar_tensor(const cs_hopper_params *k) {
  const cs_conv3d *p = &k->conv;
  return k->source_layouts[CS_CACHE] == CS_PLANAR || k->source_layouts[CS_X] == CS_PLANAR ||
         cs_whole_layout_of(&p->y, p->out_channels, p->size) == CS_PLANAR ||
         cs_whole_layout_of(&p->residual, p->out_channels, p->size) == CS_PLANAR;
}

/* `plan` arrives with what does not depend on the tile. */
static void choose_launch(const cs_device *device, bool pairs, int forced, int first_frame, int frames,
                          cs_launch_plan *plan) {
  const bool is_forced = forced >= 0 && variants[forced].pairs == pairs;
  int best = is_forced ? forced : pairs ? CS_COUNT(variants) - 1 : 0;
  double least = INFINITY;
  for (int i = 0; i < CS_COUNT(variants) && !is_forced; i++) {
    if (variants[i].pairs != pairs)
      continue;
    plan_launch(device, i, first_frame, frames, plan);
    /* However well a tile fits the frame, that never makes up for losing the copy engine. */
    if (plan->cycles < least && (cs_takes_planar(plan->tile) || !has_planar_tensor(&plan->params))) {
      least = plan->cycles;
      best = i;
    }
  }
  plan_launch(device, best, first_frame, frames, plan);
}

const char *cs_plan_hopper(const cs_device *device, const cs_conv3d *p, int variant, cs_hopper_plan *plan) {
  enum { LAUNCH_CYCLES = 8000 };
  cs_launch_plan *direct = &plan->launches[0];
  cs_hopper_params *k = &direct->params;
  *k = (cs_hopper_params){.conv = *p, .carry_layout = cs_carry_layout(p)};
  k->source_layouts[CS_X] = cs_layout_of(&p->sources[CS_X], p->in_channels, p->size);
  k->source_layouts[CS_CACHE] =
      p->cached_frames ? cs_layout_of(&p->sources[CS_CACHE], p->in_channels, cs_source_size(p, CS_CACHE))
                       : k->source_layouts[CS_X];
  const int frames = (int)p->size.frame;
  plan->launch_count = 1;
  choose_launch(device, false, variant, 0, frames, direct);

  /* Frames that see an absent one stay direct: they have fewer passes already. */
  const int leading = p->absent_frames, paired = frames - leading;
  const bool wants_pairs = variant >= 0 && variants[variant].pairs;
  if (p->math == CONVSTEP_MATH_FAST && paired >= 2 && (variant < 0 || wants_pairs)) {
    cs_launch_plan pairs = *direct, lead = *direct;
    choose_launch(device, true, variant, leading, paired, &pairs);
    if (leading > 0)
      choose_launch(device, false, variant, 0, leading, &lead);
    const double cycles = pairs.cycles + (leading > 0 ? lead.cycles + LAUNCH_CYCLES : 0);
    if (cycles < (wants_pairs ? INFINITY : 0.95 * direct->cycles)) {
      *plan = (cs_hopper_plan){leading > 0 ? 2 : 1, {pairs, lead}};
      return NULL;
    }
  }
  if (wants_pairs)
    return "pairs need fast math, bf16, two frames with full history, and tensors of one aligned layout";
  if (!isinf(direct->cycles))
    return NULL;
  return variant < 0 ? "y has more than 2^30 tiles" : "that tile does not suit this layer";
}
