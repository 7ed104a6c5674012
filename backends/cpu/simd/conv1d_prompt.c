/* conv1d over a prompt, for a span of channels. Vectors lie along whichever of channels and time is
 * contiguous. Either way the taps are added in the order that decoding has, so a token gets the same bits. */
#include "column.h"

enum { SPAN = CS_PROMPT_SPAN, VECTORS = SPAN / LANES, STRETCH = 1024, TOKENS_AHEAD = 2, CACHE_LINE = 64 };

typedef floats line[VECTORS]; /* a value for each channel of the span */

typedef struct {
  const cs_conv1d *p;
  int64_t first, b; /* the first channel, and the row */
  int channels;
  line filter[CS_MAX_TAPS + 1]; /* the bias, and then the taps */
  line window[CS_MAX_TAPS]; /* a ring, whose first W - 1 lines start as the values before the first token */
} span;

FORCE_INLINE void read_tokens(const cs_conv1d *p, floats *to, column from, int count) {
  read_column(to, from, count);
  for (int v = 0; cs_rounds_tokens(p) && v * LANES < count; v++)
    to[v] = widen(narrow(to[v], p->state.dtype), p->state.dtype);
}

/* y[i] from inputs[tap][i]. The filter is that of each channel of the span, or of `channel` alone if that is
 * not negative. */
FORCE_INLINE void respond_as(const span *s, column y, const float *const *inputs, int channel, int count,
                             int taps, bool activates) {
  floats filter[CS_MAX_TAPS + 1] = {0};
  for (int i = 0; channel >= 0 && i <= taps; i++)
    filter[i] = splat(s->filter[i][channel / LANES][channel % LANES]);
  for (int v = 0, done = 0; done < count; v++, done += LANES) {
    floats sum = channel < 0 ? s->filter[0][v] : filter[0];
    UNROLL
    for (int tap = 0; tap < CS_MAX_TAPS; tap++)
      if (tap < taps)
        sum = multiply_add(channel < 0 ? s->filter[1 + tap][v] : filter[1 + tap],
                           load_floats(inputs[tap] + done), sum);
    write_lanes(y, done, activates ? silu(sum) : sum, count - done);
  }
}

FORCE_INLINE void respond(const span *s, column y, const float *const *inputs, int channel, int count) {
  const cs_conv1d *p = s->p;
  const bool usual = p->taps == CS_DECODE_TAPS && p->silu && y.stride == 1;
  if (usual && y.dtype == CONVSTEP_BF16)
    respond_as(s, (column){y.data, CONVSTEP_BF16, 1}, inputs, channel, count, CS_DECODE_TAPS, true);
  else if (usual && y.dtype == CONVSTEP_F32)
    respond_as(s, (column){y.data, CONVSTEP_F32, 1}, inputs, channel, count, CS_DECODE_TAPS, true);
  else
    respond_as(s, y, inputs, channel, count, p->taps, p->silu);
}

/* The hardware would not find the same span a few tokens on. */
static void prefetch_token(const span *s, const cs_channels *t, int token) {
  const column c = column_of(t, s->b, s->first, token);
  for (int done = 0; c.stride == 1 && done < s->channels * cs_element_bytes(c.dtype); done += CACHE_LINE)
    __builtin_prefetch(c.data + done, 0, 2);
}

static void walk_by_token(span *s, int begin, int end) {
  static const line zeros;
  const cs_conv1d *p = s->p;
  const int lag = p->taps - 1;
  for (int t = begin; t < end; t++) {
    if (t + TOKENS_AHEAD < end) {
      prefetch_token(s, &p->x, t + TOKENS_AHEAD);
      prefetch_token(s, &p->y, t + TOKENS_AHEAD);
    }
    read_tokens(p, s->window[(t - begin + lag) % p->taps], column_of(&p->x, s->b, s->first, t), s->channels);
    const int64_t id = p->sequence_ids.data ? cs_sequence_id(p, s->b, t) : 0;
    const float *inputs[CS_MAX_TAPS];
    for (int tap = 0, at = (t - begin) % p->taps; tap < CS_MAX_TAPS; tap++, at = at == lag ? 0 : at + 1) {
      const bool sees =
          !p->sequence_ids.data || cs_sequence_id(p, s->b, (int)cs_clamp(t - lag + tap, 0, t)) == id;
      inputs[tap] = (const float *)(sees ? s->window[at] : zeros);
    }
    const column y = column_of(&p->y, s->b, s->first, t);
    if (id < 0)
      clear_column(y, s->channels);
    else
      respond(s, y, inputs, -1, s->channels);
  }
}

static column tokens_of(const cs_channels *t, int64_t outer, int64_t channel, int first) {
  return (column){column_of(t, outer, channel, first).data, t->dtype, t->inner};
}

/* Widens a stretch of tokens behind its history, and then filters it. Short rows go several channels at a
 * time, since a load that straddles two recent stores has to wait for them. */
static void walk_by_channel(span *s, int begin, int end) {
  enum { LEAD = (CS_MAX_TAPS + LANES - 1) / LANES, ROOM = LEAD + STRETCH / LANES };
  const cs_conv1d *p = s->p;
  const int lag = p->taps - 1, length = (int)cs_min(STRETCH, end - begin);
  const int64_t pitch = LEAD + cs_ceil_div(length, LANES);
  const int group = (int)(ROOM / pitch);
  floats stretches[ROOM];
  for (int first = 0; first < s->channels; first += group)
    for (int t = begin; t < end; t += length) {
      const int count = (int)cs_min(length, end - t), channels = (int)cs_min(group, s->channels - first);
      for (int i = 0, c = first; i < channels; i++, c++) {
        floats *tokens = stretches + i * pitch + LEAD;
        float *history = (float *)tokens - lag;
        for (int j = 0; j < lag; j++)
          history[j] = s->window[j][c / LANES][c % LANES];
        read_tokens(p, tokens, tokens_of(&p->x, s->b, s->first + c, t), count);
        for (int j = 0; j < lag && t + count < end; j++)
          memcpy((float *)s->window[j] + c, history + count + j, sizeof(float));
      }
      for (int i = 0, c = first; i < channels; i++, c++) {
        const float *inputs[CS_MAX_TAPS];
        for (int tap = 0; tap < CS_MAX_TAPS; tap++)
          inputs[tap] = (const float *)(stretches + i * pitch + LEAD) - lag + tap;
        respond(s, tokens_of(&p->y, s->b, s->first + c, t), inputs, c, count);
      }
    }
}

/* Reads the row's history into the window, and writes its new state while x still holds the tokens. */
static void exchange_state(span *s, const cs_row *row) {
  const cs_conv1d *p = s->p;
  const bool has_history = cs_has_history(p, s->b);
  for (int i = 0, at = row->history; i < p->taps - 1; i++, at = cs_next_column(p, at))
    if (has_history)
      read_column(s->window[i], column_of(&p->state, row->read_slot, s->first, at), s->channels);
    else
      memset(s->window[i], 0, sizeof(line));
  if (!p->writes_state)
    return;
  for (int i = 0; i < row->kept; i++) {
    const column to = column_of(&p->state_out, row->write_slot, s->first, i);
    if (has_history)
      move_column(to, column_of(&p->state, row->read_slot, s->first, row->kept_from + i), s->channels);
    else
      clear_column(to, s->channels);
  }
  for (int t = cs_first_stored_token(p, row); t < row->tokens; t++)
    move_column(column_of(&p->state_out, row->write_slot, s->first, (row->token_column + t) % p->columns),
                column_of(&p->x, s->b, s->first, row->first_token + t), s->channels);
}

/* Only a row's first part meets the state: the others start far enough in to find their history in x. */
static void walk_part(span *s, const cs_row *row, int part, int parts) {
  enum { SHORTEST_PART = 64, SHORTEST_VECTOR = 8 };
  const cs_conv1d *p = s->p;
  const int64_t length = cs_round_up(cs_ceil_div(row->tokens, parts), SHORTEST_PART);
  if (part * length >= row->tokens)
    return;
  const int begin = row->first_token + (int)(part * length);
  const int end = row->first_token + (int)cs_min((part + 1) * length, row->tokens);
  if (part == 0)
    exchange_state(s, row);
  for (int i = 0; part > 0 && i < p->taps - 1; i++)
    read_tokens(p, s->window[i], column_of(&p->x, s->b, s->first, begin - (p->taps - 1) + i), s->channels);
  if (p->x.inner == 1 && end - begin >= SHORTEST_VECTOR && !p->sequence_ids.data)
    walk_by_channel(s, begin, end);
  else
    walk_by_token(s, begin, end);
}

void NAMED(cs_conv1d_prompt)(const cs_conv1d *p, int64_t first_row, int64_t rows, int64_t first_channel,
                             int channels, int part, int parts) {
  span s = {.p = p, .first = first_channel, .channels = channels};
  if (p->bias.data)
    read_column(s.filter[0], column_of(&p->bias, 0, first_channel, 0), channels);
  for (int tap = 0; tap < p->taps; tap++)
    read_column(s.filter[1 + tap], column_of(&p->weight, 0, first_channel, tap), channels);
  for (s.b = first_row; s.b < first_row + rows; s.b++) {
    const cs_row row = cs_resolve_row(p, s.b);
    if (!row.padding)
      walk_part(&s, &row, part, parts);
    else if (part == 0)
      pad_row(p, s.b, &row, first_channel, channels);
  }
}
