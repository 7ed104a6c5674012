/* The Hopper conv3d kernel's row: its workspace, its tensor maps and its launches. */
#include "plan.h"

enum { MAP_RANK = 5 };
typedef enum { BATCH, CHANNEL, FRAME, ROW, COLUMN } axis;

typedef struct {
  int64_t size, stride;
  int box;
} dimension;

static bool encode(const cs_device *device, void *data, const dimension dimensions[MAP_RANK],
                   CUtensorMap *map) {
  cuuint64_t sizes[MAP_RANK], strides[MAP_RANK];
  cuuint32_t box[MAP_RANK], steps[MAP_RANK];
  for (int i = 0; i < MAP_RANK; i++) {
    sizes[i] = (cuuint64_t)dimensions[i].size;
    strides[i] = dimensions[i].size == 1 ? 16 : (cuuint64_t)dimensions[i].stride * 2;
    box[i] = (cuuint32_t)dimensions[i].box;
    steps[i] = 1;
  }
  const unsigned row_bytes = box[0] * 2; /* as swizzled<>() in ptx.cuh */
  const CUtensorMapSwizzle swizzle = row_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                     : row_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                                       : CU_TENSOR_MAP_SWIZZLE_NONE;
  return device->encode_tensor_map(map, CU_TENSOR_MAP_DATA_TYPE_UINT16, MAP_RANK, data, sizes, strides + 1,
                                   box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                   CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

/* A box's extent, and the order of its three dimensions in shared memory, innermost first. */
typedef struct {
  int channels, rows, columns;
  const axis *order;
} box_shape;

static const axis BY_CHANNEL_ROW[] = {CHANNEL, ROW, COLUMN}, BY_CHANNEL_COLUMN[] = {CHANNEL, COLUMN, ROW};
static const axis BY_COLUMN_ROW[] = {COLUMN, ROW, CHANNEL}, BY_COLUMN_CHANNEL[] = {COLUMN, CHANNEL, ROW};

static bool map_volume(const cs_device *device, const cs_volume *v, int64_t channels, cs_coord size,
                       box_shape box, CUtensorMap *map) {
  const dimension by_axis[] = {[BATCH] = {size.batch, v->batch, 1},
                               [CHANNEL] = {channels, v->channel, box.channels},
                               [FRAME] = {size.frame, v->frame, 1},
                               [ROW] = {size.row, v->row, box.rows},
                               [COLUMN] = {size.column, v->column, box.columns}};
  const dimension ordered[] = {by_axis[box.order[0]], by_axis[box.order[1]], by_axis[box.order[2]],
                               by_axis[FRAME], by_axis[BATCH]};
  return encode(device, v->data, ordered, map);
}

/* See Box in loaders.cuh. */
static bool map_source(const cs_device *device, const cs_tile *tile, cs_hopper_params *k, int source) {
  const cs_coord size = cs_source_size(&k->conv, source);
  if (size.frame == 0 || k->loader == CS_LOAD_GATHER)
    return true;
  box_shape box = {CS_BOX_CHANNELS, tile->rows + 2, cs_box_columns(*tile), BY_COLUMN_CHANNEL};
  if (k->source_layouts[source] == CS_CHANNELS_LAST)
    box = (box_shape){k->loader == CS_LOAD_IN_PLACE ? CS_CHUNK : CS_BOX_CHANNELS,
                      tile->weights_first ? k->line_pixels : tile->rows + 2, tile->columns + 2,
                      tile->weights_first ? BY_CHANNEL_ROW : BY_CHANNEL_COLUMN};
  return map_volume(device, &k->conv.sources[source], k->conv.in_channels, size, box,
                    &k->source_maps[source]);
}

/* See Piece in epilogue.cuh. */
static bool map_port(const cs_device *device, const cs_tile *tile, const cs_conv3d *p,
                     const cs_volume *volume, cs_port *port) {
  const axis *planar = tile->weights_first ? BY_COLUMN_ROW : BY_COLUMN_CHANNEL;
  const axis *channels_last = tile->weights_first ? BY_CHANNEL_ROW : BY_CHANNEL_COLUMN;
  const cs_extent piece = cs_piece_extent(*tile, port->planar);
  const box_shape box = {piece.channels, piece.rows, piece.columns, port->planar ? planar : channels_last};
  return !port->mapped || map_volume(device, volume, p->out_channels, p->size, box, &port->map);
}

static cudaError_t launch(cs_launch_plan *plan, const cs_filters *f, cs_queue queue) {
  const cs_tile *tile = &plan->tile;
  cs_hopper_params *k = &plan->params;
  const int rows = k->weight_rows = f->swizzled ? CS_SWIZZLE_ROWS : 1, row_elements = rows * CS_CHUNK;
  const dimension filters[] = {
      {row_elements, 1, row_elements},
      {cs_ceil_div(k->conv.out_channels, rows), rows * f->out_channel, tile->channels / rows},
      {9, f->tap, 3},
      {k->schedule.chunks.value, f->chunk, 1},
      {tile->pairs ? CS_FAST_SETS : CS_DIRECT_SETS, f->set, 1}};
  if (!encode(queue.device, f->data, filters, &k->weight_map) ||
      !map_source(queue.device, tile, k, CS_CACHE) || !map_source(queue.device, tile, k, CS_X) ||
      !map_port(queue.device, tile, &k->conv, &k->conv.y, &k->y) ||
      !map_port(queue.device, tile, &k->conv, &k->conv.residual, &k->residual))
    return cudaErrorInvalidValue;
  if (tile->pairs)
    return cs_launch_hopper_pairs(tile, k, queue);
  return k->conv.dtype == CONVSTEP_BF16 ? cs_launch_hopper_bf16(tile, k, queue)
                                        : cs_launch_hopper_f16(tile, k, queue);
}

/* The workspace: packed weights, then flags and parked sums if a launch shares tiles out. */
typedef struct {
  int sets, flag_count;
  size_t flags, parked, bytes;
} workspace_layout;

static workspace_layout lay_out(const cs_conv3d *p, const cs_hopper_plan *plan) {
  workspace_layout w = {.sets = plan->launches[0].tile.pairs ? CS_FAST_SETS : CS_DIRECT_SETS};
  for (int i = 0; i < plan->launch_count; i++) {
    const cs_schedule *s = &plan->launches[i].params.schedule;
    if (s->gang_rounds)
      w.flag_count = (int)cs_max(w.flag_count, (int64_t)s->clusters.value * s->cluster_size * CS_MATH_WARPS);
  }
  w.flags = cs_filters_bytes(&p->weight, w.sets);
  w.parked = w.flags + (size_t)cs_round_up(w.flag_count * (int64_t)sizeof(unsigned), CS_ALIGNMENT);
  w.bytes = w.parked + (size_t)w.flag_count * 32 * CS_PARKED_WORDS * sizeof(float);
  return w;
}

static const char *unavailable(const convstep_context *context, const cs_kernel *kernel) {
  return ((const cs_device *)context->state)->capability == 90 ? NULL : "it needs compute capability 9.0";
}

static const char *plan(const convstep_context *context, const cs_kernel *kernel, const cs_problem *problem,
                        cs_plan *plan) {
  if (cs_why_unsupported(&problem->conv3d))
    return cs_why_unsupported(&problem->conv3d);
  cs_hopper_plan launches;
  const char *reason = cs_plan_hopper(context->state, &problem->conv3d, plan->variant, &launches);
  if (!reason)
    *plan = (cs_plan){lay_out(&problem->conv3d, &launches).bytes, launches.launches[0].variant};
  return reason;
}

static convstep_status run(const convstep_context *context, const cs_kernel *kernel,
                           const cs_problem *problem, const cs_plan *plan) {
  const cs_conv3d *p = &problem->conv3d;
  cs_hopper_plan launches;
  (void)cs_plan_hopper(context->state, p, plan->variant, &launches);
  const workspace_layout w = lay_out(p, &launches);
  unsigned *flags = w.flag_count ? (unsigned *)(problem->workspace + w.flags) : NULL;

  cs_visit visit;
  cs_filters filters;
  CS_TRY(cs_cuda_enter(context, problem->stream, &visit));
  cudaError_t error =
      cs_prepare_filters(&p->weight, w.sets, problem->workspace, flags, w.flag_count, visit.queue, &filters);
  for (int i = 0; i < launches.launch_count && error == cudaSuccess; i++) {
    launches.launches[i].params.follows_preparation = i == 0 && w.bytes > 0;
    launches.launches[i].params.flags = flags;
    launches.launches[i].params.parked = flags ? problem->workspace + w.parked : NULL;
    error = launch(&launches.launches[i], &filters, visit.queue);
  }
  return cs_cuda_leave(&visit, "conv3d", error);
}

const cs_kernel cs_cuda_conv3d_hopper = {.name = "hopper",
                                         .operation = CONVSTEP_CONV3D,
                                         .unavailable = unavailable,
                                         .plan = plan,
                                         .run = run,
                                         .variant_name = cs_hopper_variant_name,
                                         .packing = &cs_cuda_packing};
