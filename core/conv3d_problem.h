/* A checked conv3d step, as every kernel receives it. */
#ifndef CS_CONV3D_PROBLEM_H
#define CS_CONV3D_PROBLEM_H

#include "common.h"

/* A 5-D tensor by its strides, in elements. A dimension of size 1 has stride 0. Null data: left out. */
typedef struct cs_volume {
  void *data;
  int64_t batch, channel, frame, row, column;
} cs_volume;

/* A position in, or a size of, a batch of clips. */
typedef struct cs_box {
  int64_t batch, frame, row, column;
} cs_box;

CS_INLINE int64_t cs_offset(const cs_volume *v, int64_t batch, int64_t channel, int64_t frame, int64_t row,
                            int64_t column) {
  return batch * v->batch + channel * v->channel + frame * v->frame + row * v->row + column * v->column;
}

/* An element of a 16-bit volume. */
CS_INLINE uint16_t *cs_at(const cs_volume *v, int64_t batch, int64_t channel, int64_t frame, int64_t row,
                          int64_t column) {
  return (uint16_t *)v->data + cs_offset(v, batch, channel, frame, row, column);
}

CS_INLINE int64_t cs_box_count(cs_box size) { return size.batch * size.frame * size.row * size.column; }

/* The inverse of row-major order. */
CS_INLINE cs_box cs_position_of(int64_t index, cs_box size) {
  const int64_t line = index / size.column, frame = line / size.row;
  const cs_box position = {frame / size.frame, frame % size.frame, line % size.row, index % size.column};
  return position;
}

/* The dimensions are (Cout, Cin, kt, kh, kw), unless `format` says that a kernel has packed them. */
typedef struct cs_weight {
  cs_volume plain;
  int64_t out_channels, in_channels;
  convstep_dtype dtype;
  convstep_math math; /* the most that a packed weight serves */
  const void *format; /* null: plain; else the cs_packing that wrote plain.data */
} cs_weight;

enum { CS_ABSENT = -1, CS_CACHE = 0, CS_X = 1 };

typedef struct cs_frame {
  int source; /* CS_ABSENT stands for zeros, and only ever in front of the stream */
  int index;
} cs_frame;

typedef struct cs_conv3d {
  cs_box size; /* of x and y */
  int64_t in_channels, out_channels;
  convstep_dtype dtype, y_dtype, bias_dtype;
  cs_volume sources[2]; /* by CS_CACHE and CS_X */
  int cached_frames;
  cs_frame history[2];
  cs_weight weight;
  const void *bias;
  int64_t bias_stride;
  cs_volume residual, y, cache_out;
  bool replicate_padding;
  convstep_math math;
} cs_conv3d;

/* Where frame `t` of the stream lies. Output frame t reads stream frames t to t + 2. */
CS_INLINE cs_frame cs_stream_frame(const cs_frame history[2], int64_t t) {
  const cs_frame in_x = {CS_X, (int)(t - 2)};
  return t < 2 ? history[t] : in_x;
}

CS_INLINE int cs_absent_frames(const cs_frame history[2]) {
  return (history[0].source == CS_ABSENT) + (history[1].source == CS_ABSENT);
}

/* Stream frame `t` as a volume of its own; null data if it is absent. */
CS_INLINE cs_volume cs_stream_volume(const cs_conv3d *p, int64_t t) {
  const cs_frame frame = cs_stream_frame(p->history, t);
  cs_volume volume = p->sources[frame.source == CS_CACHE ? CS_CACHE : CS_X];
  volume.data = frame.source == CS_ABSENT ? NULL : cs_at(&volume, 0, 0, frame.index, 0, 0);
  return volume;
}

#endif
