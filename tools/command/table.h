/* Rows of results, as an aligned table or as a JSON array of objects. Each row is printed as it comes. */
#ifndef TABLE_H
#define TABLE_H

#include <stdbool.h>

typedef struct column {
  const char *name; /* null ends the list */
  int width;
  const char *format; /* of a number; null for text */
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
void end_table(const table *t);

/* On stderr: for a terminal always, and else once a run has taken a few seconds. */
void show_progress(int done, int count, const char *what);

#endif
