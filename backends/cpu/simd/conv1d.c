/* conv1d decoding on a span of channels. The common decode step has one fused loop, which takes the even
 * and the odd channels as two vectors. Everything else goes column by column through small
 * arrays. Both go through convolve() and silu(), so they give the same bits. */
#include "column.h"
#include "decode_state.h"

enum { BIAS = CS_DECODE_TAPS, PART = 256 };

/* One vector of channels: its taps, of which fewer than four are the last ones, and then its bias. */
typedef struct {
  floats at[CS_DECODE_TAPS + 1];
} filter;

FORCE_INLINE floats convolve(const filter *f, const floats window[CS_DECODE_TAPS], int taps) {
  floats sum = f->at[BIAS];
  UNROLL
  for (int tap = 0; tap < CS_DECODE_TAPS; tap++)
    if (tap >= CS_DECODE_TAPS - taps)
      sum = multiply_add(f->at[tap], window[tap], sum);
  return sum;
}

/* Lane i of the filter is channel `first` + i * `spacing`. */
static void read_filter(const cs_conv1d *p, int64_t first, int spacing, int count, filter *f) {
  *f = (filter){0};
  for (int tap = 0; tap < p->taps + (p->bias.data != NULL); tap++) {
    column from = tap < p->taps ? column_of(&p->weight, 0, first, tap) : column_of(&p->bias, 0, first, 0);
    from.stride *= spacing;
    /* A NaN keeps only the upper half of its payload, so that no sum's can overflow when it is rounded. */
    const floats value = read_lanes(from, 0, count);
    f->at[CS_DECODE_TAPS - p->taps + tap] = (floats)choose(
        (ints)((words)value & 0x7fffffff) > 0x7f800000, ((words)value | 0x400000) & 0xffff0000, (words)value);
  }
}

/* ---- Any step, for at most PART channels ---- */

static void step_part(const cs_conv1d *p, const filter *filters, int64_t b, const cs_row *row, int64_t first,
                      int count) {
  floats ring[CS_DECODE_TAPS][PART / LANES], outputs[PART / LANES];
  int at = row->history;
  for (int tap = CS_DECODE_TAPS - p->taps; tap < LAG; tap++, at = cs_next_column(p, at))
    read_column(ring[tap], column_of(&p->state, row->read_slot, first, at), count);
  for (int i = 0; i < row->kept; i++)
    move_column(column_of(&p->state_out, row->write_slot, first, i),
                column_of(&p->state, row->read_slot, first, row->kept_from + i), count);

  at = row->token_column;
  for (int t = 0; t < row->tokens; t++, at = cs_next_column(p, at)) {
    _Alignas(64) char stored[PART * sizeof(float)];
    const column token = {stored, p->state.dtype, 1};
    move_column(token, column_of(&p->x, b, first, row->first_token + t), count);
    if (at >= 0)
      move_column(column_of(&p->state_out, row->write_slot, first, at), token, count);
    read_column(ring[(t + LAG) % CS_DECODE_TAPS], token, count);
    for (int v = 0; v * LANES < count; v++) {
      floats window[CS_DECODE_TAPS] = {0};
      for (int tap = CS_DECODE_TAPS - p->taps; tap < CS_DECODE_TAPS; tap++)
        window[tap] = ring[(t + tap) % CS_DECODE_TAPS][v];
      const floats sum = convolve(&filters[v], window, p->taps);
      outputs[v] = p->silu ? silu(sum) : sum;
    }
    write_column(column_of(&p->y, b, first, row->first_token + t), outputs, count);
  }
}

static void step_any(const cs_conv1d *p, filter *filters, int64_t first_row, int64_t rows, int64_t first,
                     int count) {
  for (int done = 0; done < count; done += LANES)
    read_filter(p, first + done, 1, count - done, &filters[done / LANES]);
  for (int64_t b = first_row; b < first_row + rows; b++) {
    const cs_row row = cs_resolve_row(p, b);
    if (row.padding)
      pad_row(p, b, &row, first, count);
    for (int done = 0; !row.padding && done < count; done += PART)
      step_part(p, filters + done / LANES, b, &row, first + done, (int)cs_min(PART, count - done));
  }
}

/* ---- The common decode step ---- */

typedef struct {
  const uint16_t *x, *state;
  uint16_t *y, *state_out;
} row_pointers;

static row_pointers pointers_of(const cs_conv1d *p, int64_t b, int64_t slot, int64_t first) {
  return (row_pointers){(uint16_t *)column_of(&p->x, b, first, 0).data,
                        (uint16_t *)column_of(&p->state, slot, first, 0).data,
                        (uint16_t *)column_of(&p->y, b, first, 0).data,
                        (uint16_t *)column_of(&p->state_out, slot, first, 0).data};
}

/* What a row's loop is compiled for. */
typedef struct {
  convstep_dtype dtype;
  bool interleaved, bypasses_caches;
  int64_t from_step, to_step; /* between the state's three vectors; the first counts only if planar */
} form;

/* A round of the loop takes this many pairs of vectors. Under AVX2 two fill a cache line: stores that bypass
 * the caches are slow unless they write it in one go. */
enum { PAIRS = LANES == 8 ? 2 : 1, ROUND = PAIRS * PAIR };

/* Sums the even and the odd channels of a pair of vectors, and gives their next state. */
FORCE_INLINE void advance_pair(floats sums[2], words moved[LAG], const filter *filters, const uint16_t *x,
                               const uint16_t *state, form f) {
  const words token = load(x);
  floats even[CS_DECODE_TAPS], odd[CS_DECODE_TAPS];
  if (f.interleaved)
    shift_interleaved(even, odd, moved, state, token, f.dtype);
  else
    shift_planar(even, odd, moved, state, f.from_step, token, f.dtype);
  even[LAG] = widen_half(token, false, f.dtype);
  odd[LAG] = widen_half(token, true, f.dtype);
  sums[0] = convolve(&filters[0], even, CS_DECODE_TAPS);
  sums[1] = convolve(&filters[1], odd, CS_DECODE_TAPS);
}

typedef struct {
  floats of[PAIRS][2];
} round_sums;

/* The round that starts at channel `c`. `next` is the row to prefetch: the hardware would not find a slot, or
 * the same span one row on. */
FORCE_INLINE round_sums advance(const filter *filters, row_pointers row, row_pointers next, int64_t c,
                                form f) {
  const int64_t spacing = f.interleaved ? LAG : 1, at = spacing * c;
  round_sums sums;
  words moved[PAIRS][LAG];
  __builtin_prefetch(next.x + c, 0, 2);
  UNROLL
  for (int i = 0; i < LAG; i++)
    __builtin_prefetch(next.state + at + i * (f.interleaved ? ROUND : f.from_step), 0, 2);
  UNROLL
  for (int64_t i = 0; i < PAIRS; i++)
    advance_pair(sums.of[i], moved[i], filters + 2 * i, row.x + c + i * PAIR,
                 row.state + at + i * PAIR * spacing, f);
  UNROLL
  for (int64_t i = 0; i < PAIRS * LAG; i++)
    (f.bypasses_caches ? stream : store)(row.state_out + at + i / LAG * PAIR * spacing + i % LAG * f.to_step,
                                         moved[i / LAG][i % LAG]);
  return sums;
}

FORCE_INLINE void finish(uint16_t *y, round_sums sums, bool activates, form f) {
  words outputs[PAIRS];
  if (activates) {
    UNROLL
    for (int i = 0; i < 2 * PAIRS; i++)
      sums.of[i / 2][i % 2] = silu(sums.of[i / 2][i % 2]);
  }
  UNROLL
  for (int i = 0; i < PAIRS; i++) {
    const floats even = sums.of[i][0], odd = sums.of[i][1];
    outputs[i] = f.dtype == CONVSTEP_BF16 ? join(round_to_bf16(even), round_to_bf16(odd))
                                          : join(narrow(even, f.dtype), narrow(odd, f.dtype));
  }
  UNROLL
  for (int64_t i = 0; i < PAIRS; i++)
    (f.bypasses_caches ? stream : store)(y + i * PAIR, outputs[i]);
}

/* Each round finishes the sums of the round before. From load to store in one is a chain of instructions too
 * long for a processor to overlap enough of them. */
FORCE_INLINE void decode_row(const cs_conv1d *p, const filter *filters, row_pointers row, row_pointers next,
                             int count, convstep_dtype dtype, bool interleaved, bool bypasses_caches) {
  const form f = {dtype, interleaved, bypasses_caches, p->state.inner,
                  interleaved ? PAIR : p->state_out.inner};
  const bool activates = p->silu;
  round_sums sums = advance(filters, row, next, 0, f);
  for (int64_t c = ROUND; c < count; c += ROUND) {
    const round_sums earlier = sums;
    filters += ROUND / LANES;
    sums = advance(filters, row, next, c, f);
    finish(row.y + c - ROUND, earlier, activates, f);
  }
  finish(row.y + count - ROUND, sums, activates, f);
}

FORCE_INLINE void decode_as(const cs_conv1d *p, const filter *filters, row_pointers row, row_pointers next,
                            int count, convstep_dtype dtype, bool bypasses_caches) {
  if (p->state.channel == 1)
    decode_row(p, filters, row, next, count, dtype, false, false);
  else if (bypasses_caches && cs_is_aligned(row.y, sizeof(words)) &&
           cs_is_aligned(row.state_out, sizeof(words)))
    decode_row(p, filters, row, next, count, dtype, true, true);
  else
    decode_row(p, filters, row, next, count, dtype, true, false);
}

static void step_common(const cs_conv1d *p, filter *filters, int64_t first_row, int64_t rows, int64_t first,
                        int count, bool bypasses_caches) {
  for (int i = 0; i < count / LANES; i++)
    read_filter(p, first + (int64_t)i / 2 * PAIR + i % 2, 2, LANES, &filters[i]);
  for (int64_t b = first_row; b < first_row + rows; b++) {
    const cs_row row = cs_resolve_row(p, b);
    if (row.padding) {
      pad_row(p, b, &row, first, count);
      continue;
    }
    const int64_t after = cs_min(b + 1, p->rows - 1);
    const row_pointers here = pointers_of(p, b, row.read_slot, first);
    const row_pointers next = pointers_of(p, after, cs_max(cs_row_slot(p, after, p->read_choice), 0), first);
    if (p->x.dtype == CONVSTEP_BF16)
      decode_as(p, filters, here, next, count, CONVSTEP_BF16, bypasses_caches);
    else
      decode_as(p, filters, here, next, count, CONVSTEP_F16, bypasses_caches);
  }
  end_streaming();
}

static bool has_common_layout(const cs_conv1d *p) {
  const bool planar = p->state.channel == 1 && p->state_out.channel == 1;
  const bool interleaved = p->state.channel == LAG && p->state.inner == 1 && p->state_out.channel == LAG &&
                           p->state_out.inner == 1;
  return p->x.channel == 1 && p->y.channel == 1 && (planar || interleaved);
}

void NAMED(cs_conv1d)(const cs_conv1d *p, int64_t first_row, int64_t rows, int64_t first_channel,
                      int channels, bool bypasses_caches) {
  filter filters[CS_CONV1D_SPAN / LANES];
  const int fused = cs_is_common_decode(p) && has_common_layout(p) ? channels / ROUND * ROUND : 0;
  if (fused > 0)
    step_common(p, filters, first_row, rows, first_channel, fused, bypasses_caches);
  if (fused < channels)
    step_any(p, filters, first_row, rows, first_channel + fused, channels - fused);
}
