/* How the conv1d kernels read and write their operands, whatever the type and the stride. */
#ifndef CS_COLUMN_H
#define CS_COLUMN_H

#include "element.h"
#include "vector.h"

/* Elements at equal distances: a token's channels, or a channel's tokens. */
typedef struct {
  char *data;
  convstep_dtype dtype;
  int64_t stride;
} column;

/* The channels from one place on. */
static inline column column_of(const cs_channels *t, int64_t outer, int64_t channel, int64_t inner) {
  const int64_t index = outer * t->outer + channel * t->channel + inner * t->inner;
  return (column){(char *)t->data + index * cs_element_bytes(t->dtype), t->dtype, t->channel};
}

/* Lanes past `count` are zeros. */
FORCE_INLINE floats read_lanes(column from, int first, int count) {
  if (from.stride == 1 && count >= LANES)
    return from.dtype == CONVSTEP_F32 ? load_floats((const float *)from.data + first)
                                      : widen(load_halves((const uint16_t *)from.data + first), from.dtype);
  uint32_t bits[LANES] = {0};
  for (int i = 0; i < cs_min(count, LANES); i++) {
    const int64_t index = (first + i) * from.stride;
    bits[i] = from.dtype == CONVSTEP_F32 ? cs_float_bits(((const float *)from.data)[index])
                                         : (uint32_t)((const uint16_t *)from.data)[index] << 16;
  }
  return from.dtype == CONVSTEP_F32 ? (floats)load(bits) : widen(load(bits), from.dtype);
}

static inline void read_column(floats *to, column from, int count) {
  int done = 0;
  if (from.stride == 1 && from.dtype == CONVSTEP_BF16)
    for (; done + LANES <= count; done += LANES)
      *to++ = (floats)load_halves((const uint16_t *)from.data + done);
  for (; done < count; done += LANES)
    *to++ = read_lanes(from, done, count - done);
}

FORCE_INLINE void write_lanes(column to, int first, floats values, int count) {
  if (to.stride == 1 && count >= LANES && to.dtype == CONVSTEP_F32) {
    store((float *)to.data + first, (words)values);
  } else if (to.stride == 1 && count >= LANES) {
    store_halves((uint16_t *)to.data + first, narrow(values, to.dtype));
  } else if (to.dtype == CONVSTEP_F32) {
    for (int i = 0; i < cs_min(count, LANES); i++)
      ((float *)to.data)[(first + i) * to.stride] = values[i];
  } else {
    const words bits = narrow(values, to.dtype) >> 16;
    for (int i = 0; i < cs_min(count, LANES); i++)
      ((uint16_t *)to.data)[(first + i) * to.stride] = (uint16_t)bits[i];
  }
}

static inline void write_column(column to, const floats *from, int count) {
  for (int done = 0; done < count; done += LANES)
    write_lanes(to, done, *from++, count - done);
}

static inline void clear_column(column to, int count) {
  for (int i = 0; i < count; i++)
    cs_store(to.data, to.dtype, i * to.stride, 0);
}

/* Between equal types this copies bits. */
static inline void move_column(column to, column from, int count) {
  if (to.dtype != from.dtype) {
    for (int done = 0; done < count; done += LANES)
      write_lanes(to, done, read_lanes(from, done, count - done), count - done);
  } else if (to.stride == 1 && from.stride == 1) {
    memmove(to.data, from.data, (size_t)count * (size_t)cs_element_bytes(to.dtype));
  } else {
    for (int i = 0; i < count; i++)
      cs_move(to.data, to.dtype, i * to.stride, from.data, to.dtype, i * from.stride);
  }
}

static inline void pad_row(const cs_conv1d *p, int64_t b, const cs_row *row, int64_t first, int count) {
  for (int t = 0; p->zero_padding && t < row->tokens; t++)
    clear_column(column_of(&p->y, b, first, row->first_token + t), count);
}

#endif
