/* A checked conv3d step, as every kernel receives it. Core has resolved the options, so a kernel only asks
 * which taps there are, where a frame of the stream lies, and which pixel a tap reads. */
#ifndef CS_CONV3D_PROBLEM_H
#define CS_CONV3D_PROBLEM_H

#include "volume.h"

/* ---- Weights ---- */

enum { CS_FILTER_SIDE = 3, CS_MAX_TIME_TAPS = 3, CS_HALO = CS_FILTER_SIDE - 1 };
enum { CS_MAX_SPATIAL_TAPS = CS_FILTER_SIDE * CS_FILTER_SIDE };
enum { CS_MAX_CONV3D_TAPS = CS_MAX_TIME_TAPS * CS_MAX_SPATIAL_TAPS };

/* A filter's taps, by their extent along each axis. */
typedef struct cs_taps {
  int frames, rows, columns;
} cs_taps;

/* Through this tap, output (t, h, w) reads stream frame t + frame at padded pixel (h + row, w + column). */
typedef struct cs_tap {
  int frame, row, column;
} cs_tap;

CS_INLINE int cs_spatial_taps(cs_taps taps) { return taps.rows * taps.columns; }
CS_INLINE int cs_count_taps(cs_taps taps) { return taps.frames * cs_spatial_taps(taps); }

/* Taps are listed in the order of a dense weight, so the first cs_spatial_taps() are those of frame 0. */
CS_INLINE cs_tap cs_tap_at(cs_taps taps, int index) {
  const cs_tap tap = {index / cs_spatial_taps(taps), index / taps.columns % taps.rows, index % taps.columns};
  return tap;
}

typedef struct cs_weight {
  cs_volume view; /* as (Cout, Cin, kt, kh, kw); once packed, only its address counts */
  int out_channels, in_channels;
  cs_taps taps;
  convstep_dtype dtype;
  convstep_math math;     /* the most that a packed weight serves */
  convstep_dtype x_dtype; /* the weight's own, or fp16 for an fp32 weight that is not packed */
  const void *format;     /* the cs_packing that wrote it, or null */
  size_t transformed;     /* how far past view.data the transformed filters lie; 0 if none were packed */
} cs_weight;

/* Whether an unpacked weight's taps all lie view.column apart, in the order of cs_tap_at(). */
CS_INLINE bool cs_has_even_taps(const cs_weight *w) {
  return w->view.row == w->taps.columns * w->view.column &&
         (w->taps.frames == 1 || w->view.frame == w->taps.rows * w->view.row);
}

/* ---- Padding ---- */

/* The rows or the columns of x and cache. Padded positions count from the first one that output 0 reads. */
typedef struct cs_axis {
  int size;
  convstep_fill padding;
  bool doubled; /* each pixel is read twice, as if upsampled; the padding is then zeros or replicated */
} cs_axis;

/* The padded position of the axis's first pixel. */
CS_INLINE int cs_leading_padding(cs_axis axis) { return axis.padding != CONVSTEP_FILL_NONE; }

CS_INLINE int cs_output_size(cs_axis axis) {
  return (axis.size << axis.doubled) + 2 * cs_leading_padding(axis) - CS_HALO;
}

/* Whether the padding is made of the frame's own pixels. */
CS_INLINE bool cs_copies_border(cs_axis axis) {
  return axis.padding == CONVSTEP_FILL_REPLICATE || axis.padding == CONVSTEP_FILL_REFLECT;
}

/* The pixel at a padded position, or -1 for a zero. A tile that overhangs the frame may ask for positions
 * past the padding: they get the padding's answer. */
CS_INLINE int cs_source_index(cs_axis axis, int padded) {
  const int index = (padded - cs_leading_padding(axis)) >> axis.doubled;
  const int inward = axis.padding == CONVSTEP_FILL_REFLECT;
  if (index >= 0 && index < axis.size)
    return index;
  return !cs_copies_border(axis) ? -1 : index < 0 ? inward : axis.size - 1 - inward;
}

typedef struct cs_range {
  int begin, end;
} cs_range;

/* The pixels that a tile with `count` outputs from `first` on copies to cache_out: those under the filter's
 * centre, and at either end of the axis the border that an unpadded source brings. */
CS_INLINE cs_range cs_carried_range(cs_axis axis, int first, int count) {
  const int border = !cs_leading_padding(axis);
  const cs_range range = {first ? first + border : 0,
                          first + count < cs_output_size(axis) ? first + count + border : axis.size};
  return range;
}

/* ---- Phases ---- */

/* Sets of y's axes are made of these. Where an upsampling or a shuffle has doubled some, y's pixels fall into
 * phases, by whether they are even or odd along each. Phases count along the columns first. */
enum { CS_COLUMNS = 1, CS_ROWS = 2, CS_FRAMES = 4 };

CS_INLINE int cs_count_phases(int doubled) {
  return 1 << ((doubled & 1) + (doubled >> 1 & 1) + (doubled >> 2));
}

/* The pixels of one phase. Along its `undoubled` axes, a residual has the same pixels for both phases. */
CS_INLINE cs_volume cs_phase_view(cs_volume v, convstep_dtype dtype, int doubled, int undoubled, int phase) {
  int64_t strides[] = {v.column, v.row, v.frame}, first = 0;
  for (int axis = 0; axis < 3; axis++) {
    if ((doubled & ~undoubled) >> axis & 1) {
      first += (phase & 1) * strides[axis];
      strides[axis] *= 2;
    }
    phase >>= doubled >> axis & 1;
  }
  const cs_volume view = {
      cs_skip(v.data, dtype, first), v.batch, v.channel, strides[2], strides[1], strides[0]};
  return view;
}

/* ---- The step ---- */

enum { CS_ABSENT = -1, CS_CACHE = 0, CS_X = 1 };

typedef struct cs_frame {
  int source; /* CS_ABSENT stands for zeros, and only ever in front of the stream */
  int index;
} cs_frame;

enum { CS_CARRY_FRAMES = CS_MAX_TIME_TAPS - 1 };

typedef struct cs_conv3d {
  cs_coord size; /* of y, before any shuffle */
  cs_axis rows, columns;
  int64_t in_channels, out_channels;
  /* The first is that of x and the caches. The residual has the weight's, as y has outside the reference. */
  convstep_dtype dtype, y_dtype, bias_dtype;
  cs_volume sources[2]; /* by CS_CACHE and CS_X */
  int cached_frames;
  /* The stream is the history, one frame fewer than the filter has time taps, followed by x. */
  int history_frames, absent_frames;
  cs_frame history[CS_CARRY_FRAMES];
  cs_weight weight;
  const void *bias;
  int64_t bias_stride;
  cs_volume residual, y, cache_out;
  convstep_math math;
  /* Sets of axes: those that a pixel shuffle doubles, and those along which the residual is half of y. Both
   * are empty unless the kernel has said that it takes them (cs_kernel.takes). */
  int shuffled, small_residual;
} cs_conv3d;

CS_INLINE cs_frame cs_stream_frame(const cs_conv3d *p, int t) {
  const cs_frame in_x = {CS_X, t - p->history_frames};
  return in_x.index < 0 ? p->history[t] : in_x;
}

/* Stream frame `t` as a volume of its own; null data if it is absent. */
CS_INLINE cs_volume cs_stream_volume(const cs_conv3d *p, int64_t t) {
  const cs_frame frame = cs_stream_frame(p, (int)t);
  cs_volume volume = p->sources[frame.source == CS_CACHE ? CS_CACHE : CS_X];
  const cs_coord first = {0, frame.index, 0, 0};
  volume.data = frame.source == CS_ABSENT ? NULL : cs_element_at(&volume, p->dtype, first, 0);
  return volume;
}

/* The time taps of output frame `t` before this one meet absent frames, and kernels skip them. */
CS_INLINE int cs_first_time_tap(const cs_conv3d *p, int t) {
  return p->absent_frames > t ? p->absent_frames - t : 0;
}

/* The residual's pixel for one of y's. */
CS_INLINE cs_coord cs_residual_pixel(const cs_conv3d *p, cs_coord at) {
  const int small = p->small_residual;
  const cs_coord pixel = {at.batch, at.frame >> !!(small & CS_FRAMES), at.row >> !!(small & CS_ROWS),
                          at.column >> !!(small & CS_COLUMNS)};
  return pixel;
}

/* The size of x, of cache or of cache_out, given its number of frames. */
CS_INLINE cs_coord cs_input_size(const cs_conv3d *p, int64_t frames) {
  const cs_coord size = {p->size.batch, frames, p->rows.size, p->columns.size};
  return size;
}

#endif
