/* group_norm_silu's two passes over one part of x. */
#include "../group_norm.h"
#include "line.h"

/* The most values of a line that are worked on at once, and the most that a lane tallies. */
enum { SPAN = 512, TALLIED = 16 };

typedef struct {
  int64_t slab, channel, index; /* the channel is 0 if the part has them all */
  int64_t first, end;           /* of its pixels */
} part;

static part part_of(const cs_group_norm_job *job, int64_t item) {
  const int64_t channels = job->across_channels ? 1 : job->p->norm.channels;
  const int64_t index = item % job->parts, first = index * job->part_pixels;
  return (part){item / job->parts / channels, item / job->parts % channels, index, first,
                cs_min(first + job->part_pixels, job->p->slab_pixels)};
}

FORCE_INLINE line across_channels(const cs_volume *v, convstep_dtype dtype, cs_coord at, int64_t channel) {
  return line_at(v->data, dtype, cs_offset_at(v, at, channel), v->channel);
}

FORCE_INLINE line along_pixels(const cs_volume *v, convstep_dtype dtype, cs_coord at, int64_t channel,
                               int64_t step) {
  return line_at(v->data, dtype, cs_offset_at(v, at, channel), step);
}

FORCE_INLINE void step_to_next_pixel(cs_coord *at, cs_coord size) {
  if (++at->column < size.column)
    return;
  at->column = 0;
  at->row = at->row + 1 < size.row ? at->row + 1 : 0;
  at->frame += at->row == 0;
}

/* How many pixels from `pixel` on are worked on at once, given lines of `line_pixels`. */
static int span_from(int64_t pixel, int64_t end, int64_t line_pixels) {
  return (int)cs_min(cs_min(SPAN, end - pixel), line_pixels - pixel % line_pixels);
}

/* ---- Moments ---- */

/* Adds the tallies of `count` pixels to their channels' moments. */
static void tally_pixels(float values[][SPAN], int count, int channels, const float *origins, double *sums,
                         double *squares) {
  for (int c = 0; c < channels; c += LANES) {
    floats pivot = {0}, sum = {0}, square = {0};
    for (int i = 0; i < count; i++)
      pivot += load_floats(values[i] + c);
    pivot /= (float)count;
    for (int i = 0; i < count; i++) {
      const floats distance = load_floats(values[i] + c) - pivot;
      sum += distance;
      square = multiply_add(distance, distance, square);
    }
    for (int lane = 0; lane < LANES; lane++) {
      const cs_moments moments =
          cs_moments_of((cs_tally){(float)count, pivot[lane], sum[lane], square[lane]}, origins[c + lane]);
      sums[c + lane] += moments.sum;
      squares[c + lane] += moments.squares;
    }
  }
}

static void measure_across_channels(const cs_group_norm_job *job, part a, int64_t channel, int channels) {
  const cs_group_norm *p = job->p;
  _Alignas(64) float values[TALLIED][SPAN], origins[SPAN] = {0};
  _Alignas(64) double sums[SPAN] = {0}, squares[SPAN] = {0};
  for (int c = 0; c < channels; c++)
    origins[c] = c && (channel + c) % p->group_channels
                     ? origins[c - 1]
                     : cs_origin_of(p, a.slab, (channel + c) / p->group_channels);
  cs_coord at = cs_slab_pixel(p, a.slab, a.first);
  for (int64_t pixel = a.first; pixel < a.end; pixel += TALLIED) {
    const int count = (int)cs_min(TALLIED, a.end - pixel);
    for (int i = 0; i < count; i++, step_to_next_pixel(&at, p->norm.size))
      widen_line(values[i], across_channels(&p->norm.x, p->norm.dtype, at, channel), channels);
    tally_pixels(values, count, channels, origins, sums, squares);
  }
  for (int c = 0; c < channels; c++) {
    const int64_t group = (channel + c) / p->group_channels;
    cs_moments *total = &job->statistics.moments[(a.slab * p->groups + group) * job->parts + a.index];
    const cs_moments own = {sums[c], squares[c]};
    *total = (channel + c) % p->group_channels ? cs_add_moments(*total, own) : own;
  }
}

/* Pairs of vectors are added first, so that no chain of additions is long. */
static cs_tally tally_line(line x, int count) {
  _Alignas(64) float values[SPAN + 2 * LANES];
  floats total = {0}, sum = {0}, squares = {0};
  for (int i = 0; i < count; i += LANES) {
    const floats value = load_lanes(x, i, count);
    store(values + i, (words)value);
    total += value;
  }
  const float pivot = add_lanes(total) / (float)count;
  store(values + count, (words)splat(pivot)); /* so that what follows the line adds nothing */
  store(values + count + LANES, (words)splat(pivot));
  for (int i = 0; i < count; i += 2 * LANES) {
    const floats a = load_floats(values + i) - pivot, b = load_floats(values + i + LANES) - pivot;
    sum += a + b;
    squares += multiply_add(a, a, b * b);
  }
  return (cs_tally){(float)count, pivot, add_lanes(sum), add_lanes(squares)};
}

static cs_moments measure_along_rows(const cs_group_norm_job *job, part a) {
  const cs_group_norm *p = job->p;
  const float origin = cs_origin_of(p, a.slab, a.channel / p->group_channels);
  cs_moments total = {0};
  for (int64_t pixel = a.first; pixel < a.end;) {
    const int count = span_from(pixel, a.end, job->line_pixels);
    const line x =
        along_pixels(&p->norm.x, p->norm.dtype, cs_slab_pixel(p, a.slab, pixel), a.channel, job->x_step);
    total = cs_add_moments(total, cs_moments_of(tally_line(x, count), origin));
    pixel += count;
  }
  return total;
}

void NAMED(cs_measure_groups)(const void *argument, int64_t item, int worker) {
  const cs_group_norm_job *job = argument;
  const part a = part_of(job, item);
  const int64_t channels = job->p->norm.channels;
  if (job->across_channels)
    for (int64_t channel = 0; channel < channels; channel += SPAN)
      measure_across_channels(job, a, channel, (int)cs_min(SPAN, channels - channel));
  else
    job->statistics.moments[item] = measure_along_rows(job, a);
}

/* ---- y ---- */

/* What each value of a line is put through. The last two have room for a vector from any place. */
typedef struct {
  _Alignas(64) float center[SPAN], gain[SPAN], offset[SPAN], scale[SPAN + LANES], shift[SPAN + LANES];
} factors;

FORCE_INLINE void normalize_typed_line(line y, line x, convstep_dtype dtype, int count, const factors *f,
                                       bool modulates, bool activates) {
  x.dtype = y.dtype = dtype;
  for (int i = 0; i < count; i += LANES) {
    floats value = multiply_add(load_lanes(x, i, count) - load_floats(f->center + i),
                                load_floats(f->gain + i), load_floats(f->offset + i));
    if (modulates)
      value = multiply_add(value, load_floats(f->scale + i), load_floats(f->shift + i));
    store_lanes(y, i, count, activates ? silu(value) : value);
  }
}

FORCE_INLINE void normalize_line(const cs_group_norm *p, line y, line x, int count, const factors *f) {
  if (x.dtype == CONVSTEP_BF16)
    normalize_typed_line(y, x, CONVSTEP_BF16, count, f, p->scale.data, p->norm.silu);
  else if (x.dtype == CONVSTEP_F16)
    normalize_typed_line(y, x, CONVSTEP_F16, count, f, p->scale.data, p->norm.silu);
  else
    normalize_typed_line(y, x, CONVSTEP_F32, count, f, p->scale.data, p->norm.silu);
}

/* With a `step` of 0, all values get the same map. */
static void read_maps(factors *f, cs_affine_maps maps, int64_t index, int64_t step, int count) {
  for (int i = 0; i < count; i += LANES) {
    store(f->center + i, (words)(step ? load_lanes(line_at(maps.center, CONVSTEP_F32, index, 1), i, count)
                                      : splat(maps.center[index])));
    store(f->gain + i, (words)(step ? load_lanes(line_at(maps.gain, CONVSTEP_F32, index, 1), i, count)
                                    : splat(maps.gain[index])));
    store(f->offset + i, (words)(step ? load_lanes(line_at(maps.offset, CONVSTEP_F32, index, 1), i, count)
                                      : splat(maps.offset[index])));
  }
}

static cs_coord coarse_pixel(const cs_group_norm *p, cs_coord at) {
  return (cs_coord){at.batch, at.frame, at.row / p->row_repeats, at.column / p->column_repeats};
}

static void normalize_across_channels(const cs_group_norm_job *job, part a, int64_t channel, int channels) {
  const cs_group_norm *p = job->p;
  const cs_norm *n = &p->norm;
  factors f;
  read_maps(&f, job->statistics.maps, a.slab * n->channels + channel, 1, channels);
  cs_coord at = cs_slab_pixel(p, a.slab, a.first);
  for (int64_t pixel = a.first; pixel < a.end; pixel++, step_to_next_pixel(&at, n->size)) {
    if (p->scale.data && (pixel == a.first || at.column % p->column_repeats == 0)) {
      widen_line(f.scale, across_channels(&p->scale, n->dtype, coarse_pixel(p, at), channel), channels);
      widen_line(f.shift, across_channels(&p->shift, n->dtype, coarse_pixel(p, at), channel), channels);
    }
    normalize_line(p, across_channels(&n->y, n->dtype, at, channel),
                   across_channels(&n->x, n->dtype, at, channel), channels, &f);
  }
}

/* `count` values of a row of scale or shift, as the pixels from `at` on see it. */
static void upsample_row(float *to, const cs_group_norm *p, const cs_volume *v, cs_coord at, int64_t channel,
                         int count) {
  const line from = along_pixels(v, p->norm.dtype, coarse_pixel(p, at), channel, v->column);
  if (p->column_repeats == 1) {
    widen_line(to, from, count);
    return;
  }
  int64_t end = p->column_repeats - at.column % p->column_repeats;
  for (int64_t source = 0, i = 0; i < count; source++, i = end, end += p->column_repeats)
    for (; i < cs_min(end, count); i += LANES) /* the next value overwrites what this one overshoots */
      store(to + i, (words)splat(cs_load(from.data, from.dtype, source * from.stride)));
  store(to + count, splat_word(0));
}

static void normalize_along_rows(const cs_group_norm_job *job, part a) {
  const cs_group_norm *p = job->p;
  const cs_norm *n = &p->norm;
  const int64_t line_pixels = p->scale.data ? n->size.column : job->line_pixels;
  factors f;
  read_maps(&f, job->statistics.maps, a.slab * n->channels + a.channel, 0, (int)cs_min(SPAN, line_pixels));
  for (int64_t pixel = a.first; pixel < a.end;) {
    const int count = span_from(pixel, a.end, line_pixels);
    const cs_coord at = cs_slab_pixel(p, a.slab, pixel);
    if (p->scale.data) {
      upsample_row(f.scale, p, &p->scale, at, a.channel, count);
      upsample_row(f.shift, p, &p->shift, at, a.channel, count);
    }
    normalize_line(p, along_pixels(&n->y, n->dtype, at, a.channel, job->y_step),
                   along_pixels(&n->x, n->dtype, at, a.channel, job->x_step), count, &f);
    pixel += count;
  }
}

void NAMED(cs_normalize_groups)(const void *argument, int64_t item, int worker) {
  const cs_group_norm_job *job = argument;
  const part a = part_of(job, item);
  const int64_t channels = job->p->norm.channels;
  if (job->across_channels)
    for (int64_t channel = 0; channel < channels; channel += SPAN)
      normalize_across_channels(job, a, channel, (int)cs_min(SPAN, channels - channel));
  else
    normalize_along_rows(job, a);
}
