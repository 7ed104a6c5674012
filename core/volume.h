/* Batches of clips, as kernels address them. */
#ifndef CS_VOLUME_H
#define CS_VOLUME_H

#include "common.h"

/* A 5-D tensor by its strides, in elements. A dimension of size 1 has stride 0. Null data: left out. */
typedef struct cs_volume {
  void *data;
  int64_t batch, channel, frame, row, column;
} cs_volume;

/* A pixel's position in a batch of clips, or the size of such a batch. */
typedef struct cs_coord {
  int64_t batch, frame, row, column;
} cs_coord;

CS_INLINE int64_t cs_offset(const cs_volume *v, int64_t batch, int64_t channel, int64_t frame, int64_t row,
                            int64_t column) {
  return batch * v->batch + channel * v->channel + frame * v->frame + row * v->row + column * v->column;
}

/* An element of a 16-bit volume. */
CS_INLINE uint16_t *cs_at(const cs_volume *v, int64_t batch, int64_t channel, int64_t frame, int64_t row,
                          int64_t column) {
  return (uint16_t *)v->data + cs_offset(v, batch, channel, frame, row, column);
}

/* The same for any type. */
CS_INLINE void *cs_element_at(const cs_volume *v, convstep_dtype dtype, cs_coord at, int64_t channel) {
  return (char *)v->data +
         cs_offset(v, at.batch, channel, at.frame, at.row, at.column) * cs_element_bytes(dtype);
}

CS_INLINE int64_t cs_count_pixels(cs_coord size) { return size.batch * size.frame * size.row * size.column; }

/* The inverse of row-major order. */
CS_INLINE cs_coord cs_position_of(int64_t index, cs_coord size) {
  const int64_t line = index / size.column, frame = line / size.row;
  const cs_coord position = {frame / size.frame, frame % size.frame, line % size.row, index % size.column};
  return position;
}

#endif
