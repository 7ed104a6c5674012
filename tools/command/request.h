/* What the command line asks for. */
#ifndef REQUEST_H
#define REQUEST_H

#include "trial.h"

enum { MAX_SHAPES = 256, SHAPE_TEXT = 96 };

/* (B, Cin, Cout, Tc, H, W), (B, D), or (B, C, T, H, W) for a norm. */
typedef struct shape {
  convstep_operation operation;
  int64_t sizes[6];
} shape;

typedef struct request {
  convstep_backend backend;
  const char *kernel;
  int threads;
  bool json, variants, full;
  /* All but the sizes. */
  conv3d_case conv3d;
  conv1d_case conv1d;
  norm_case norm;
  int upsampling; /* of group_norm_silu's scale and shift; 0: there are none */
  int shape_count;
  shape shapes[MAX_SHAPES];
} request;

/* Takes "1,64,64,2,96,96", "(2048, 4096)" or "2048x4096". Returns what is wrong with the text, or null. */
const char *parse_shape(const char *text, shape *s);

/* Appends a shape, for the caller to fill in. */
shape *next_shape(request *r);

/* Appends a named set's shapes; false if there is no such set. */
bool add_shape_set(request *r, const char *name, uint64_t seed);

const char *shape_text(const shape *s, char text[SHAPE_TEXT]);
const char *operation_name(convstep_operation operation);

trial trial_for(const request *r, const shape *s);

/* Undoes a step, so that the next kernel neither starts from its results nor passes on them. */
void renew_trial(const request *r, const shape *s, trial *t);

/* FLOP for conv3d, and else the bytes read and written. */
double work_of(const trial *t);

/* Leaves optind at the first word that is no option. Returns the seed. */
uint64_t read_options(int count, char **arguments, request *r);

/* Ends the process if an option was given that is not in `taken`, a list such as "--json --threads". */
void refuse_other_options(const char *command, const char *taken);

/* The place of `word` among the others, in any letter case. Ends the process if it is none of them. */
#define CHOOSE(option, word, ...) choose(option, word, (const char *const[]){__VA_ARGS__, NULL})
int choose(const char *option, const char *word, const char *const *words);

extern const char USAGE[];

/* Ends the process with `status`, or with a message if its output could not be written. */
_Noreturn void finish(int status);

/* Each returns the exit status. */
int run_info(const request *r);
int run_check(const request *r);
int run_bench(const request *r);
int run_demo(const request *r);

/* The context that the request names. Without a backend, a named kernel is looked for on each. */
convstep_context *open_requested(const request *r);

#endif
