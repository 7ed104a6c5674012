/* The definition of each operation in fp32, one output at a time. */
#include <math.h>
#include <stdio.h>

#include "element.h"
#include "internal.h"

static float silu(float z) { return z / (1 + expf(-z)); }

/* ---- conv3d ---- */

static cs_volume dense_weight(const cs_weight *weight, void *data) {
  const cs_taps taps = weight->taps;
  return (cs_volume){data,
                     (int64_t)weight->in_channels * cs_count_taps(taps),
                     cs_count_taps(taps),
                     cs_spatial_taps(taps),
                     taps.columns,
                     1};
}

static size_t packed_bytes(const cs_kernel *kernel, const cs_weight *weight) {
  return (size_t)(weight->out_channels * dense_weight(weight, NULL).batch) * sizeof(uint16_t);
}

static convstep_status pack(const convstep_context *context, const cs_kernel *kernel, const cs_weight *weight,
                            void *buffer, void *stream) {
  uint16_t *next = buffer;
  for (int64_t o = 0; o < weight->out_channels; o++)
    for (int64_t i = 0; i < weight->in_channels; i++)
      for (int index = 0; index < cs_count_taps(weight->taps); index++) {
        const cs_tap tap = cs_tap_at(weight->taps, index);
        *next++ = *cs_at(&weight->view, o, i, tap.frame, tap.row, tap.column);
      }
  return CONVSTEP_OK;
}

static float convolve(const cs_conv3d *p, const cs_volume *weight, cs_coord at, int64_t o) {
  float sum = p->bias ? cs_load(p->bias, p->bias_dtype, o * p->bias_stride) : 0;
  for (int index = 0; index < cs_count_taps(p->weight.taps); index++) {
    const cs_tap tap = cs_tap_at(p->weight.taps, index);
    const cs_volume frame = cs_stream_volume(p, at.frame + tap.frame);
    const int h = cs_source_index(p->rows, (int)at.row + tap.row);
    const int w = cs_source_index(p->columns, (int)at.column + tap.column);
    if (!frame.data || h < 0 || w < 0)
      continue;
    const uint16_t *pixel = cs_at(&frame, at.batch, 0, 0, h, w);
    const uint16_t *filter = cs_at(weight, o, 0, tap.frame, tap.row, tap.column);
    for (int64_t i = 0; i < p->in_channels; i++)
      sum += cs_load(filter, p->dtype, i * weight->channel) * cs_load(pixel, p->dtype, i * frame.channel);
  }
  if (p->residual.data)
    sum += cs_load(cs_at(&p->residual, at.batch, o, at.frame, at.row, at.column), p->dtype, 0);
  return sum;
}

static convstep_status conv3d(const convstep_context *context, const cs_kernel *kernel,
                              const cs_problem *problem, const cs_plan *plan) {
  const cs_conv3d *p = &problem->conv3d;
  const cs_volume weight = p->weight.format ? dense_weight(&p->weight, p->weight.view.data) : p->weight.view;
  for (int64_t pixel = 0; pixel < cs_count_pixels(p->size); pixel++) {
    const cs_coord at = cs_position_of(pixel, p->size);
    for (int64_t o = 0; o < p->out_channels; o++)
      cs_store(p->y.data, p->y_dtype, cs_offset(&p->y, at.batch, o, at.frame, at.row, at.column),
               convolve(p, &weight, at, o));
  }
  const cs_coord carry = cs_input_size(p, CS_CARRY_FRAMES);
  for (int64_t pixel = 0; p->cache_out.data && pixel < cs_count_pixels(carry); pixel++) {
    const cs_coord at = cs_position_of(pixel, carry);
    const cs_volume frame = cs_stream_volume(p, p->size.frame + at.frame);
    for (int64_t i = 0; i < p->in_channels; i++)
      *cs_at(&p->cache_out, at.batch, i, at.frame, at.row, at.column) =
          frame.data ? *cs_at(&frame, at.batch, i, 0, at.row, at.column) : 0;
  }
  return CONVSTEP_OK;
}

/* ---- conv1d ---- */

static int64_t index_of(const cs_channels *tensor, int64_t outer, int64_t channel, int64_t inner) {
  return outer * tensor->outer + channel * tensor->channel + inner * tensor->inner;
}

static float value_of(const cs_channels *tensor, int64_t outer, int64_t channel, int64_t inner) {
  return cs_load(tensor->data, tensor->dtype, index_of(tensor, outer, channel, inner));
}

static void decode(const cs_conv1d *p, int64_t b, const cs_row *row, int64_t d) {
  const convstep_dtype stored = p->state.dtype;
  float u[CS_MAX_TAPS] = {0};
  for (int j = 1; j < p->taps; j++)
    u[j] = value_of(&p->state, row->read_slot, d, (row->history + j - 1) % p->columns);
  for (int i = 0; i < row->kept; i++)
    cs_move(p->state_out.data, stored, index_of(&p->state_out, row->write_slot, d, i), p->state.data, stored,
            index_of(&p->state, row->read_slot, d, row->kept_from + i));

  for (int t = 0; t < row->tokens; t++) {
    union {
      float single;
      uint16_t half;
    } token;
    cs_move(&token, stored, 0, p->x.data, p->x.dtype, index_of(&p->x, b, d, row->first_token + t));
    if (row->token_column + t >= 0)
      cs_move(p->state_out.data, stored,
              index_of(&p->state_out, row->write_slot, d, (row->token_column + t) % p->columns), &token,
              stored, 0);
    float sum = p->bias.data ? value_of(&p->bias, 0, d, 0) : 0;
    for (int j = 0; j < p->taps; j++) {
      u[j] = j + 1 < p->taps ? u[j + 1] : cs_load(&token, stored, 0);
      sum += value_of(&p->weight, 0, d, j) * u[j];
    }
    cs_store(p->y.data, p->y.dtype, index_of(&p->y, b, d, row->first_token + t), p->silu ? silu(sum) : sum);
  }
}

static convstep_status conv1d(const convstep_context *context, const cs_kernel *kernel,
                              const cs_problem *problem, const cs_plan *plan) {
  const cs_conv1d *p = &problem->conv1d;
  for (int64_t b = 0; b < p->rows; b++) {
    const cs_row row = cs_resolve_row(p, b);
    for (int64_t d = 0; d < p->channels; d++) {
      if (!row.padding)
        decode(p, b, &row, d);
      else if (p->zero_padding)
        for (int t = 0; t < row.tokens; t++)
          cs_store(p->y.data, p->y.dtype, index_of(&p->y, b, d, row.first_token + t), 0);
    }
  }
  return CONVSTEP_OK;
}

/* ---- norm_silu ---- */

static convstep_status norm_silu(const convstep_context *context, const cs_kernel *kernel,
                                 const cs_problem *problem, const cs_plan *plan) {
  const cs_norm *p = &problem->norm;
  for (int64_t pixel = 0; pixel < cs_count_pixels(p->size); pixel++) {
    const cs_coord at = cs_position_of(pixel, p->size);
    const uint16_t *x = cs_at(&p->x, at.batch, 0, at.frame, at.row, at.column);
    float squares = 0;
    for (int64_t c = 0; c < p->channels; c++)
      squares += cs_load(x, p->dtype, c * p->x.channel) * cs_load(x, p->dtype, c * p->x.channel);
    const float norm = sqrtf(squares) < 1e-12F ? 1e-12F : sqrtf(squares);
    for (int64_t c = 0; c < p->channels; c++) {
      const float gain = sqrtf((float)p->channels) * cs_load(p->gamma, p->gamma_dtype, c * p->gamma_stride);
      const float normed = cs_load(x, p->dtype, c * p->x.channel) / norm * gain;
      cs_store(p->y.data, p->y_dtype, cs_offset(&p->y, at.batch, c, at.frame, at.row, at.column),
               p->silu ? silu(normed) : normed);
    }
  }
  return CONVSTEP_OK;
}

/* ---- The backend ---- */

static convstep_status open_reference(convstep_context *context) {
  context->threads = 1;
  (void)snprintf(context->hardware, sizeof context->hardware, "plain C in fp32, on one thread");
  return CONVSTEP_OK;
}

static const cs_packing packing = {packed_bytes, pack};

static const cs_kernel *const kernels[] = {
    &(const cs_kernel){.name = "reference", .operation = CONVSTEP_CONV3D, .run = conv3d, .packing = &packing},
    &(const cs_kernel){.name = "reference", .operation = CONVSTEP_CONV1D, .run = conv1d},
    &(const cs_kernel){.name = "reference", .operation = CONVSTEP_NORM_SILU, .run = norm_silu}, NULL};

const cs_backend cs_reference_backend = {
    .id = CONVSTEP_BACKEND_REFERENCE, .name = "reference", .kernels = kernels, .open = open_reference};
