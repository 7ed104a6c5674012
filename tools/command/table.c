#include "table.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static void clear_progress(void) {
  if (isatty(STDERR_FILENO))
    (void)fputs("\r\033[K", stderr);
}

void show_progress(int done, int count, const char *what) {
  enum { PATIENCE_SECONDS = 5 };
  static time_t last;
  const time_t now = time(NULL);
  last = last ? last : now;
  clear_progress();
  if (isatty(STDERR_FILENO) || now - last >= PATIENCE_SECONDS) {
    (void)fprintf(stderr, "[%d/%d] %s%s", done + 1, count, what, isatty(STDERR_FILENO) ? "" : "\n");
    last = now;
  }
}

void mention_samples(void) {
  (void)fputs("convstep: large outputs were compared on a sample; --full compares everything\n", stderr);
}

static bool is_shown(const column *c) { return c->name && c->kind == SHOWN; }

table begin_table(const column *columns, bool json) {
  for (const column *c = columns; is_shown(c) && !json; c++)
    printf("%*s%s",
           c->format         ? c->width
           : is_shown(c + 1) ? -c->width
                             : 0,
           c->name, is_shown(c + 1) ? "  " : "\n");
  return (table){columns, json, 0};
}

static void print_json(const column *c, cell value) {
  printf("\"%s\": ", c->name);
  if (c->format ? !isfinite(value.number) : !value.text) {
    printf("null");
  } else if (c->format) {
    printf("%.6g", value.number);
  } else if (c->kind == JSON_LITERAL) {
    printf("%s", value.text);
  } else {
    putchar('"');
    for (const char *letter = value.text; *letter; letter++)
      printf(*letter == '"' || *letter == '\\' || (unsigned char)*letter < ' ' ? "\\u%04x" : "%c", *letter);
    putchar('"');
  }
}

static void print_cell(const column *c, cell value) {
  char number[64] = "-";
  if (c->format && !isnan(value.number))
    (void)snprintf(number, sizeof number, c->format, value.number);
  printf("%*s",
         c->format         ? c->width
         : is_shown(c + 1) ? -c->width
                           : 0,
         c->format || !value.text ? number : value.text);
}

void add_row(table *t, const cell *cells) {
  clear_progress();
  if (t->json)
    printf("%s\n  {", t->rows ? "," : "[");
  for (const column *c = t->columns; t->json && c->name; c++) {
    print_json(c, cells[c - t->columns]);
    printf("%s", c[1].name ? ", " : "}");
  }
  for (const column *c = t->columns; !t->json && is_shown(c); c++) {
    print_cell(c, cells[c - t->columns]);
    printf("%s", is_shown(c + 1) ? "  " : "\n");
  }
  t->rows++;
  (void)fflush(stdout);
}

void add_note(const table *t, const char *text) {
  while (!t->json && *text) {
    const size_t length = strcspn(text, "\n");
    printf("    %.*s\n", (int)length, text);
    text += length + (text[length] != '\0');
  }
}

void end_table(const table *t) {
  clear_progress();
  if (t->json)
    printf("%s\n]\n", t->rows ? "" : "[");
}
