/* group_norm_silu's two passes over one part of x. */
#include "../group_norm.h"
#include "line.h"

enum {
  SPAN = 512,    /* the most values of a line that are worked on at once */
  TALLIED = 32,  /* the most values of a tally */
  FOR_PIVOT = 4, /* of which so many make its pivot */
  AT_ONCE = 4    /* vectors on their way to y */
};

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
  return (line){cs_element_at(v, dtype, at, channel), v->channel, dtype};
}

FORCE_INLINE line along_pixels(const cs_volume *v, convstep_dtype dtype, cs_coord at, int64_t channel,
                               int64_t step) {
  return (line){cs_element_at(v, dtype, at, channel), step, dtype};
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

typedef double doubles __attribute__((vector_size(8 * LANES)));

/* Moments for each lane of a vector. */
typedef struct {
  doubles origins, sums, squares;
} lane_moments;

/* `count` vectors of `lanes` values, the first at `x` and each `step` elements after the last. */
typedef struct {
  line x;
  int64_t step;
  int count, lanes;
} column;

FORCE_INLINE floats load_from(column c, convstep_dtype dtype, bool is_whole, int i) {
  const line vector = line_at(c.x.data, dtype, i * c.step, c.x.stride);
  return is_whole ? load_vector(vector, 0) : load_lanes(vector, 0, c.lanes);
}

FORCE_INLINE void tally_typed(lane_moments *to, column c, convstep_dtype dtype, bool is_whole) {
  floats pivot = {0}, sum = {0}, squares = {0};
  for (int i = 0; i < FOR_PIVOT; i++)
    pivot += load_from(c, dtype, is_whole, (int)cs_min(i, c.count - 1)) * (1.0F / FOR_PIVOT);
  for (int i = 0; i < c.count; i++) {
    __builtin_prefetch(line_at(c.x.data, dtype, (i + 2 * TALLIED) * c.step, 0).data);
    const floats distance = load_from(c, dtype, is_whole, i) - pivot;
    sum += distance;
    squares = multiply_add(distance, distance, squares);
  }
  /* cs_moments_of(), for all lanes at once. */
  const doubles wide_sum = __builtin_convertvector(sum, doubles);
  const doubles distance = __builtin_convertvector(pivot, doubles) - to->origins;
  const doubles moved_sum = wide_sum + distance * c.count;
  to->sums += moved_sum;
  to->squares += __builtin_convertvector(squares, doubles) + distance * (wide_sum + moved_sum);
}

static void tally(lane_moments *to, const column *c) {
  if (c->x.stride != 1 || c->lanes < LANES)
    tally_typed(to, *c, c->x.dtype, false);
  else if (c->x.dtype == CONVSTEP_BF16)
    tally_typed(to, *c, CONVSTEP_BF16, true);
  else if (c->x.dtype == CONVSTEP_F16)
    tally_typed(to, *c, CONVSTEP_F16, true);
  else
    tally_typed(to, *c, CONVSTEP_F32, true);
}

static void measure_across_channels(const cs_group_norm_job *job, part a, int64_t channel, int channels) {
  const cs_group_norm *p = job->p;
  lane_moments of_channels[SPAN / LANES];
  memset(of_channels, 0, (size_t)cs_ceil_div(channels, LANES) * sizeof of_channels[0]);
  float origin = 0;
  for (int c = 0; c < channels; c++) {
    if (c == 0 || (channel + c) % p->group_channels == 0)
      origin = cs_origin_of(p, a.slab, (channel + c) / p->group_channels);
    of_channels[c / LANES].origins[c % LANES] = origin;
  }
  for (int64_t pixel = a.first; pixel < a.end;) {
    const int count = (int)cs_min(TALLIED, span_from(pixel, a.end, job->line_pixels));
    const line x = across_channels(&p->norm.x, p->norm.dtype, cs_slab_pixel(p, a.slab, pixel), channel);
    for (int c = 0; c < channels; c += LANES)
      tally(&of_channels[c / LANES],
            &(column){line_at(x.data, x.dtype, c, 1), job->x_step, count, (int)cs_min(LANES, channels - c)});
    pixel += count;
  }
  for (int c = 0; c < channels; c++) {
    const int64_t group = (channel + c) / p->group_channels;
    cs_moments *total = &job->statistics.moments[(a.slab * p->groups + group) * job->parts + a.index];
    const cs_moments own = {of_channels[c / LANES].sums[c % LANES],
                            of_channels[c / LANES].squares[c % LANES]};
    *total = (channel + c) % p->group_channels ? cs_add_moments(*total, own) : own;
  }
}

static cs_moments measure_along_rows(const cs_group_norm_job *job, part a) {
  const cs_group_norm *p = job->p;
  const float origin = cs_origin_of(p, a.slab, a.channel / p->group_channels);
  lane_moments of_lanes = {.origins = __builtin_convertvector(splat(origin), doubles)};
  cs_moments total = {0};
  for (int64_t pixel = a.first; pixel < a.end;) {
    const int64_t count = cs_min(a.end - pixel, job->line_pixels - pixel % job->line_pixels),
                  vectors = count / LANES;
    const line x =
        along_pixels(&p->norm.x, p->norm.dtype, cs_slab_pixel(p, a.slab, pixel), a.channel, job->x_step);
    for (int64_t i = 0; i < vectors; i += TALLIED)
      tally(&of_lanes, &(column){line_at(x.data, x.dtype, i * LANES * x.stride, x.stride), LANES * x.stride,
                                 (int)cs_min(TALLIED, vectors - i), LANES});
    for (int64_t i = vectors * LANES; i < count; i++)
      total =
          cs_add_moments(total, cs_moments_of((cs_tally){1, cs_load(x.data, x.dtype, i * x.stride)}, origin));
    pixel += count;
  }
  for (int lane = 0; lane < LANES; lane++)
    total = cs_add_moments(total, (cs_moments){of_lanes.sums[lane], of_lanes.squares[lane]});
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

/* What each value of a line is put through. There is room for a vector from any place. */
enum { ROOM = SPAN + LANES };

typedef struct {
  _Alignas(64) float center[ROOM], gain[ROOM], offset[ROOM], scale[ROOM], shift[ROOM];
} factors;

FORCE_INLINE floats normalize_vector(floats x, const factors *f, int i, bool modulates, bool activates) {
  floats value =
      multiply_add(x - load_floats(f->center + i), load_floats(f->gain + i), load_floats(f->offset + i));
  if (modulates)
    value = multiply_add(value, load_floats(f->scale + i), load_floats(f->shift + i));
  return activates ? silu(value) : value;
}

FORCE_INLINE void normalize_typed_line(line y, line x, convstep_dtype dtype, int count, const factors *f,
                                       bool modulates, bool activates) {
  const int whole = y.stride == 1 ? in_whole_vectors(x, count) : 0;
  x.dtype = y.dtype = dtype;
  int done = 0;
  for (; done + AT_ONCE * LANES <= whole; done += AT_ONCE * LANES) { /* to overlap their long chains */
    floats values[AT_ONCE];
    UNROLL
    for (int i = 0; i < AT_ONCE; i++)
      values[i] = normalize_vector(load_vector(x, done + i * LANES), f, done + i * LANES, modulates, false);
    if (activates) {
      UNROLL
      for (int i = 0; i < AT_ONCE; i++)
        values[i] = silu(values[i]);
    }
    UNROLL
    for (int i = 0; i < AT_ONCE; i++)
      store_vector(y, done + i * LANES, values[i]);
  }
  for (int i = done; i < whole; i += LANES)
    store_vector(y, i, normalize_vector(load_vector(x, i), f, i, modulates, activates));
  for (int i = whole; i < count; i += LANES)
    store_lanes(y, i, count, normalize_vector(load_lanes(x, i, count), f, i, modulates, activates));
}

static void normalize_line(const cs_group_norm *p, line y, line x, int count, const factors *f) {
  if (x.dtype == CONVSTEP_BF16)
    normalize_typed_line(y, x, CONVSTEP_BF16, count, f, p->scale.data, p->norm.silu);
  else if (x.dtype == CONVSTEP_F16)
    normalize_typed_line(y, x, CONVSTEP_F16, count, f, p->scale.data, p->norm.silu);
  else
    normalize_typed_line(y, x, CONVSTEP_F32, count, f, p->scale.data, p->norm.silu);
}

static void fill_line(float *to, float value, int count) {
  for (int i = 0; i < count; i += LANES)
    store(to + i, (words)splat(value));
}

static cs_coord coarse_pixel(const cs_group_norm *p, cs_coord at) {
  return (cs_coord){at.batch, at.frame, at.row / p->row_repeats, at.column / p->column_repeats};
}

static void normalize_across_channels(const cs_group_norm_job *job, part a, int64_t channel, int channels) {
  const cs_group_norm *p = job->p;
  const cs_norm *n = &p->norm;
  const cs_affine_maps maps = job->statistics.maps;
  /* Narrow pixels with no gaps between them make one line together. */
  const bool joins = job->x_step == channels && job->y_step == channels && n->y.channel == 1;
  const int most_pixels = joins ? SPAN / channels : 1;
  const int64_t map = a.slab * n->channels + channel;
  factors f = {0};
  for (int i = 0; i < most_pixels; i++) {
    widen_line(f.center + i * channels, line_at(maps.center, CONVSTEP_F32, map, 1), channels);
    widen_line(f.gain + i * channels, line_at(maps.gain, CONVSTEP_F32, map, 1), channels);
    widen_line(f.offset + i * channels, line_at(maps.offset, CONVSTEP_F32, map, 1), channels);
  }
  cs_coord at = cs_slab_pixel(p, a.slab, a.first);
  for (int64_t pixel = a.first; pixel < a.end;) {
    const int pixels = (int)cs_min(most_pixels, span_from(pixel, a.end, job->line_pixels));
    const line x = across_channels(&n->x, n->dtype, at, channel),
               y = across_channels(&n->y, n->dtype, at, channel);
    for (int i = 0; i < pixels; i++, step_to_next_pixel(&at, n->size))
      if (p->scale.data) {
        const cs_coord coarse = coarse_pixel(p, at);
        widen_line(f.scale + i * channels, across_channels(&p->scale, n->dtype, coarse, channel), channels);
        widen_line(f.shift + i * channels, across_channels(&p->shift, n->dtype, coarse, channel), channels);
      }
    normalize_line(p, y, x, pixels * channels, &f);
    pixel += pixels;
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
  _Alignas(64) float coarse[SPAN];
  const int repeats = (int)p->column_repeats, skipped = (int)at.column % repeats;
  widen_line(coarse, from, (skipped + count - 1) / repeats + 1);
  /* Each value overwrites what the one before it overshot. */
  for (int64_t source = 0, i = 0, end = repeats - skipped; i < count; source++, i = end, end += repeats)
    fill_line(to + i, coarse[source], (int)(cs_min(end, count) - i));
  store(to + count, splat_word(0));
}

static void normalize_along_rows(const cs_group_norm_job *job, part a) {
  const cs_group_norm *p = job->p;
  const cs_norm *n = &p->norm;
  const int64_t line_pixels = p->scale.data ? n->size.column : job->line_pixels;
  factors f;
  const int64_t map = a.slab * n->channels + a.channel;
  fill_line(f.center, job->statistics.maps.center[map], SPAN);
  fill_line(f.gain, job->statistics.maps.gain[map], SPAN);
  fill_line(f.offset, job->statistics.maps.offset[map], SPAN);
  for (int64_t pixel = a.first; pixel < a.end;) {
    const int count = span_from(pixel, a.end, line_pixels);
    const cs_coord at = cs_slab_pixel(p, a.slab, pixel);
    const bool repeats_last_row = count == line_pixels && at.row % p->row_repeats && pixel - count >= a.first;
    if (p->scale.data && !repeats_last_row) {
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
