/* Rows of results, as an aligned table or as a JSON array of objects. Each row is printed as it comes. */
#ifndef TABLE_H
#define TABLE_H

#include <stdbool.h>

typedef struct column { // NOLINT(clang-analyzer-optin.performance.Padding): ordered for its initializers
  const char *name;     /* null ends the list */
  int width;
  const char *format;                           /* of a number; null for text */
  enum { SHOWN, JSON_ONLY, JSON_LITERAL } kind; /* the latter two come last; a literal is text that is JSON */
} column;

/* Null text and NaN stand for no value. */
typedef union cell {
  const char *text;
  double number;
} cell;

typedef struct table {
  const column *columns;
  bool json;
  int rows;
} table;

table begin_table(const column *columns, bool json);
void add_row(table *t, const cell *cells);
/* Indents each line of `text` under the latest row. JSON has its own column for that. */
void add_note(const table *t, const char *text);
void end_table(const table *t);

/* On stderr, for the commands that compared part of a large output. */
void mention_samples(void);

/* On stderr: for a terminal always, and else once a run has taken a few seconds. */
void show_progress(int done, int count, const char *what);

#endif
