/* A checked conv1d step, as every kernel receives it, and what its indices mean for one row. */
#ifndef CS_CONV1D_PROBLEM_H
#define CS_CONV1D_PROBLEM_H

#include "common.h"

enum { CS_MAX_TAPS = 4 };

/* Strides in elements. `outer` steps over rows or slots, `inner` over tokens, columns or taps. */
typedef struct cs_channels {
  void *data;
  convstep_dtype dtype;
  int64_t outer, channel, inner;
} cs_channels;

typedef struct cs_indices {
  const int32_t *data; /* null: left out */
  int64_t stride;
} cs_indices;

typedef struct cs_conv1d {
  int64_t rows, channels, slot_count;
  int tokens;  /* of each row; with token_offsets, of all rows together */
  int taps;    /* W */
  int columns; /* L */
  cs_channels x, y, state, state_out, weight, bias;
  cs_indices slots, read_choice, write_choice, token_offsets, ring_positions, accepted_tokens;
  int64_t choice_count, choice_stride; /* the second dimension of `slots` */
  int64_t null_slot;                   /* negative if there is none */
  bool history_first, silu, zero_padding;
} cs_conv1d;

/* Every convention comes down to this, with columns counted modulo L:
 *   history is the K columns from `history` on;
 *   the `kept` columns from `kept_from` on move to column 0;
 *   token t goes to column `token_column` + t, unless that is negative. */
typedef struct cs_row {
  bool padding;
  int64_t read_slot, write_slot;
  int first_token, tokens;
  int history, kept_from, kept, token_column;
} cs_row;

CS_INLINE int32_t cs_index(cs_indices indices, int64_t row) { return indices.data[row * indices.stride]; }

/* Negative for a slot that makes its row padding. */
CS_INLINE int64_t cs_row_slot(const cs_conv1d *p, int64_t row, cs_indices choices) {
  if (!p->slots.data)
    return row;
  const int64_t choice = choices.data ? cs_index(choices, row) : 0;
  if (choice < 0 || choice >= p->choice_count)
    return -1;
  const int64_t slot = p->slots.data[row * p->slots.stride + choice * p->choice_stride];
  return slot < p->slot_count && slot != p->null_slot ? slot : -1;
}

CS_INLINE int cs_modulo(int value, int period) {
  const int rest = value % period;
  return rest < 0 ? rest + period : rest;
}

/* Reads the row's indices. Whatever they hold, the result addresses nothing outside the tensors. */
CS_INLINE cs_row cs_resolve_row(const cs_conv1d *p, int64_t index) {
  const int lag = p->taps - 1;
  cs_row row = {false, 0, 0, 0, p->tokens, 0, 0, 0, 0};
  row.read_slot = cs_row_slot(p, index, p->read_choice);
  row.write_slot =
      p->read_choice.data || p->write_choice.data ? cs_row_slot(p, index, p->write_choice) : row.read_slot;
  if (p->token_offsets.data) {
    const int begin = cs_index(p->token_offsets, index), end = cs_index(p->token_offsets, index + 1);
    const bool inside = 0 <= begin && begin <= end && end <= p->tokens;
    row.first_token = inside ? begin : 0;
    row.tokens = inside ? end - begin : 0;
  }
  row.padding = row.read_slot < 0 || row.write_slot < 0 || row.tokens == 0;

  if (p->ring_positions.data) {
    row.token_column = cs_modulo(cs_index(p->ring_positions, index), p->columns);
    row.history = row.token_column - lag + (row.token_column < lag ? p->columns : 0);
    return row;
  }
  int rewritten = p->history_first ? lag : p->columns;
  row.history = rewritten - lag;
  if (p->accepted_tokens.data) {
    const int accepted = cs_index(p->accepted_tokens, index);
    rewritten = lag - 1 + row.tokens;
    row.padding = row.padding || accepted < 1 || accepted > p->columns - lag + 1 || rewritten > p->columns;
    row.history = row.padding ? 0 : accepted - 1;
  }
  row.token_column = rewritten - row.tokens;
  row.kept = row.token_column > 0 ? row.token_column : 0;
  row.kept_from = row.history + lag - row.kept;
  return row;
}

/* The column after `column`, around the ring. */
CS_INLINE int cs_next_column(const cs_conv1d *p, int column) {
  return column + 1 == p->columns ? 0 : column + 1;
}

/* The step that serving spends its time in: four taps, one token a row, one 16-bit type, and a history
 * in the first three columns that moves up by one. */
CS_INLINE bool cs_is_common_decode(const cs_conv1d *p) {
  const convstep_dtype dtype = p->state.dtype;
  return p->taps == CS_MAX_TAPS && p->tokens == 1 && (p->history_first || p->columns == CS_MAX_TAPS - 1) &&
         !p->token_offsets.data && !p->ring_positions.data && !p->accepted_tokens.data &&
         !p->read_choice.data && !p->write_choice.data && dtype != CONVSTEP_F32 && p->x.dtype == dtype;
}

#endif
