/* A checked conv1d step, as every kernel receives it, and what its indices mean for one row. */
#ifndef CS_CONV1D_PROBLEM_H
#define CS_CONV1D_PROBLEM_H

#include "common.h"

/* The kernels for decoding stop at the filter that nearly all models have. Those for prompts take the rest.
 */
enum { CS_DECODE_TAPS = 4, CS_MAX_TAPS = 8 };

/* Strides in elements. `outer` steps over rows or slots, `inner` over tokens, columns or taps. */
typedef struct cs_channels {
  void *data;
  convstep_dtype dtype;
  int64_t outer, channel, inner;
} cs_channels;

typedef struct cs_indices {
  const void *data; /* null: left out */
  int64_t stride;
  convstep_dtype dtype;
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
  bool reads_state, writes_state; /* a state that is left out still has the type that tokens are rounded to */
  cs_indices has_history, sequence_ids;
  int64_t id_stride; /* the second dimension of `sequence_ids` */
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

CS_INLINE int64_t cs_index_at(cs_indices indices, int64_t offset) {
  return indices.dtype == CONVSTEP_I64 ? ((const int64_t *)indices.data)[offset]
                                       : ((const int32_t *)indices.data)[offset];
}

CS_INLINE int64_t cs_index(cs_indices indices, int64_t row) {
  return cs_index_at(indices, row * indices.stride);
}

CS_INLINE int64_t cs_sequence_id(const cs_conv1d *p, int64_t row, int token) {
  return cs_index_at(p->sequence_ids, row * p->sequence_ids.stride + token * p->id_stride);
}

/* If not, the row takes its slot's columns for zeros. */
CS_INLINE bool cs_has_history(const cs_conv1d *p, int64_t row) {
  const cs_indices flags = p->has_history;
  if (!flags.data)
    return p->reads_state;
  return (flags.dtype == CONVSTEP_BOOL ? ((const uint8_t *)flags.data)[row * flags.stride]
                                       : cs_index(flags, row)) != 0;
}

/* Negative for a slot that makes its row padding. */
CS_INLINE int64_t cs_row_slot(const cs_conv1d *p, int64_t row, cs_indices choices) {
  if (!p->slots.data)
    return row;
  const int64_t choice = choices.data ? cs_index(choices, row) : 0;
  if (choice < 0 || choice >= p->choice_count)
    return -1;
  const int64_t slot = cs_index_at(p->slots, row * p->slots.stride + choice * p->choice_stride);
  return slot < p->slot_count && slot != p->null_slot ? slot : -1;
}

/* A GPU divides 64 bits slowly, so only int64 positions pay for that. */
CS_INLINE int cs_ring_column(const cs_conv1d *p, int64_t row) {
  const int64_t position = cs_index(p->ring_positions, row);
  const int rest =
      p->ring_positions.dtype == CONVSTEP_I64 ? (int)(position % p->columns) : (int)position % p->columns;
  return rest < 0 ? rest + p->columns : rest;
}

typedef struct cs_tokens {
  int first, count;
} cs_tokens;

/* None for a row whose offsets do not lie inside x. */
CS_INLINE cs_tokens cs_row_tokens(const cs_conv1d *p, int64_t row) {
  cs_tokens tokens = {0, p->tokens};
  if (p->token_offsets.data) {
    const int64_t begin = cs_index(p->token_offsets, row), end = cs_index(p->token_offsets, row + 1);
    const bool inside = 0 <= begin && begin <= end && end <= p->tokens;
    tokens.first = inside ? (int)begin : 0;
    tokens.count = inside ? (int)end - (int)begin : 0;
  }
  return tokens;
}

/* Reads the row's indices. Whatever they hold, the result addresses nothing outside the tensors. */
CS_INLINE cs_row cs_resolve_row(const cs_conv1d *p, int64_t index) {
  const int lag = p->taps - 1;
  cs_row row = {false, 0, 0, 0, 0, 0, 0, 0, 0};
  row.read_slot = cs_row_slot(p, index, p->read_choice);
  row.write_slot =
      p->read_choice.data || p->write_choice.data ? cs_row_slot(p, index, p->write_choice) : row.read_slot;
  const cs_tokens tokens = cs_row_tokens(p, index);
  row.first_token = tokens.first;
  row.tokens = tokens.count;
  row.padding = row.read_slot < 0 || row.write_slot < 0 || row.tokens == 0;

  if (p->ring_positions.data) {
    row.token_column = cs_ring_column(p, index);
    row.history = row.token_column - lag + (row.token_column < lag ? p->columns : 0);
    return row;
  }
  int rewritten = p->history_first ? lag : p->columns;
  row.history = rewritten - lag;
  if (p->accepted_tokens.data) {
    const int64_t accepted = cs_index(p->accepted_tokens, index);
    rewritten = lag - 1 + row.tokens;
    row.padding = row.padding || accepted < 1 || accepted > p->columns - lag + 1 || rewritten > p->columns;
    row.history = row.padding ? 0 : (int)accepted - 1;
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

/* The first of a row's tokens that is still in its slot after the step. */
CS_INLINE int cs_first_stored_token(const cs_conv1d *p, const cs_row *row) {
  return (int)cs_max(cs_max(-row->token_column, row->tokens - p->columns), 0);
}

/* Whether tokens lose precision in the state's type. */
CS_INLINE bool cs_rounds_tokens(const cs_conv1d *p) {
  return p->state.dtype != p->x.dtype && p->state.dtype != CONVSTEP_F32;
}

CS_INLINE int64_t cs_count_tokens(const cs_conv1d *p) {
  return p->tokens * (p->token_offsets.data ? 1 : p->rows);
}

/* Whether the kernels for decoding, which walk each row from its slot to its slot, know all that is asked. */
CS_INLINE bool cs_is_decode(const cs_conv1d *p) {
  return p->taps <= CS_DECODE_TAPS && p->reads_state && p->writes_state && !p->has_history.data;
}

/* The step that serving spends its time in: four taps, one token a row, one 16-bit type, and a history
 * in the first three columns that moves up by one. */
CS_INLINE bool cs_is_common_decode(const cs_conv1d *p) {
  const convstep_dtype dtype = p->state.dtype;
  return p->taps == CS_DECODE_TAPS && p->tokens == 1 &&
         (p->history_first || p->columns == CS_DECODE_TAPS - 1) && !p->token_offsets.data &&
         !p->ring_positions.data && !p->accepted_tokens.data && !p->read_choice.data &&
         !p->write_choice.data && dtype != CONVSTEP_F32 && p->x.dtype == dtype;
}

#endif
