/* What the command line asks for. */
#ifndef REQUEST_H
#define REQUEST_H

#include "trial.h"

enum { MAX_SHAPES = 256, SHAPE_TEXT = 96 };

/* (B, Cin, Cout, Tc, H, W) or (B, D). */
typedef struct shape {
  convstep_operation operation;
  int64_t sizes[6];
} shape;

typedef struct request {
  convstep_backend backend;
  const char *kernel;
  int threads;
  bool json, variants;
  conv3d_case options; /* all but the sizes */
  int shape_count;
  shape shapes[MAX_SHAPES];
} request;

/* Takes "1,64,64,2,96,96", "(2048, 4096)" or "2048x4096". Returns what is wrong with the text, or null. */
const char *parse_shape(const char *text, shape *s);

/* Appends a named set's shapes; false if there is no such set. */
bool add_shape_set(request *r, const char *name, uint64_t seed);

const char *shape_text(const shape *s, char text[SHAPE_TEXT]);
const char *operation_name(convstep_operation operation);

/* FLOP for conv3d, bytes for conv1d. */
double work_of(const shape *s);

trial trial_for(const request *r, const shape *s);

/* Each returns the exit status. */
int run_info(const request *r);
int run_check(const request *r);
int run_bench(const request *r);
int run_demo(const request *r);

/* The context that the request names. Without a backend, a named kernel is looked for on each. */
convstep_context *open_requested(const request *r);

#endif
