/* The convstep command: its arguments. */
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "request.h"
#include "staging.h"

static const char USAGE[] =
    "usage: convstep info | demo | check | bench [conv3d | conv1d] [SET | SHAPE]... [options]\n"
    "\n"
    "  info    the backends, their hardware and their kernels\n"
    "  demo    stream a clip and some tokens on the best backend\n"
    "  check   every kernel against the reference and the other backend; exits 1 on a miss\n"
    "  bench   speed, beside this machine's limit\n"
    "\n"
    "  SET     correctness (check's default), quick, benchmark, or regime (20 random shapes each)\n"
    "  SHAPE   B,Cin,Cout,Tc,H,W for conv3d, or B,D for conv1d\n"
    "\n"
    "  --backend auto|cuda|cpu|reference     --kernel NAME      --threads N\n"
    "  --dtype bf16|fp16                     --seed N           --json\n"
    "  --layout dense|channels-last          --variants         (each tile shape too)\n"
    "for conv3d:\n"
    "  --math exact|fast                     --packed           (weights packed beforehand)\n"
    "  --padding zeros|replicate             --residual\n";

/* `words` ends with null. */
static int choose(const char *option, const char *word, const char *const *words) {
  char choices[128] = "";
  for (int i = 0, length = 0; words[i]; i++) {
    if (strcasecmp(word, words[i]) == 0)
      return i;
    length += snprintf(choices + length, sizeof choices - (size_t)length, "%s%s", i ? ", " : "", words[i]);
  }
  fail("%s cannot be '%s': expected one of %s", option, word, choices);
}

#define CHOOSE(option, word, ...) choose(option, word, (const char *const[]){__VA_ARGS__, NULL})

static int number(const char *option, const char *text) {
  char *end = NULL;
  const long value = strtol(text, &end, 10);
  if (end == text || *end || value < 0 || value > INT32_MAX)
    fail("%s is '%s', expected a whole number from 0", option, text);
  return (int)value;
}

static const struct option options[] = {
    {"backend", 1, NULL, 'b'}, {"kernel", 1, NULL, 'k'},   {"threads", 1, NULL, 't'},
    {"dtype", 1, NULL, 'd'},   {"seed", 1, NULL, 's'},     {"json", 0, NULL, 'j'},
    {"layout", 1, NULL, 'l'},  {"variants", 0, NULL, 'v'}, {"math", 1, NULL, 'm'},
    {"packed", 0, NULL, 'w'},  {"padding", 1, NULL, 'p'},  {"residual", 0, NULL, 'r'},
    {"help", 0, NULL, 'h'},    {"version", 0, NULL, 'V'},  {0}};

/* Returns the seed, and marks each of the options that is given. */
static uint64_t read_options(int count, char **arguments, request *r, bool *given) {
  conv3d_case *c = &r->options;
  int seed = 0;
  for (int option, index = 0; (option = getopt_long(count, arguments, "h", options, &index)) != -1;
       given[index] = true)
    switch (option) {
    case 'b': r->backend = CHOOSE("--backend", optarg, "auto", "cuda", "cpu", "reference"); break;
    case 'k': r->kernel = optarg; break;
    case 't': r->threads = number("--threads", optarg); break;
    case 'd': c->dtype = CONVSTEP_BF16 + CHOOSE("--dtype", optarg, "bf16", "fp16"); break;
    case 's': seed = number("--seed", optarg); break;
    case 'j': r->json = true; break;
    case 'l': c->x = CHOOSE("--layout", optarg, "dense", "channels-last"); break;
    case 'v': r->variants = true; break;
    case 'm': c->math = CHOOSE("--math", optarg, "exact", "fast"); break;
    case 'w': c->packed = true; break;
    case 'p': c->padding = CHOOSE("--padding", optarg, "zeros", "replicate"); break;
    case 'r': c->with_residual = true; break;
    case 'h': exit(fputs(USAGE, stdout) < 0);
    case 'V': exit(printf("convstep %s\n", convstep_version()) < 0);
    default: fail("see `convstep --help`");
    }
  c->cache = c->weight = c->residual = c->y = c->cache_out = c->x;
  return (uint64_t)seed;
}

convstep_context *open_requested(const request *r) {
  convstep_context *context = open_context(r->backend, r->kernel, r->threads);
  if (!context && r->kernel && r->backend == CONVSTEP_BACKEND_AUTO)
    context = open_context(CONVSTEP_BACKEND_CPU, r->kernel, r->threads);
  if (!context)
    fail("%s", convstep_last_error());
  return context;
}

static const char *default_set(const request *r, bool benchmarks) {
  if (!benchmarks)
    return "correctness";
  convstep_context *context = open_requested(r);
  const bool on_gpu = describe_context(context).backend == CONVSTEP_BACKEND_CUDA;
  convstep_context_destroy(context);
  return on_gpu ? "benchmark" : "quick";
}

static void read_shapes(char **words, uint64_t seed, bool benchmarks, request *r) {
  unsigned operations = 0;
  for (; *words; words++) {
    const bool is_conv1d = strcasecmp(*words, "conv1d") == 0;
    if (is_conv1d || strcasecmp(*words, "conv3d") == 0) {
      operations |= 1U << (is_conv1d ? CONVSTEP_CONV1D : CONVSTEP_CONV3D);
    } else if (!add_shape_set(r, *words, seed)) {
      const char *problem = r->shape_count == MAX_SHAPES ? "there are too many"
                                                         : parse_shape(*words, &r->shapes[r->shape_count++]);
      if (problem)
        fail("'%s' is no set and no shape: %s", *words, problem);
    }
  }
  if (r->shape_count == 0)
    (void)add_shape_set(r, default_set(r, benchmarks), seed);
  int kept = 0;
  for (int i = 0; i < r->shape_count; i++)
    if (!operations || operations >> r->shapes[i].operation & 1)
      r->shapes[kept++] = r->shapes[i];
  if (kept == 0)
    fail("none of the shapes is for that operation");
  r->shape_count = kept;
}

int main(int count, char **arguments) {
  static request r;
  int (*const commands[])(const request *) = {run_info, run_demo, run_check, run_bench};
  const char *const options_taken[] = {"bktjv", "bkt", NULL, NULL}; /* null: all */
  bool given[CS_COUNT(options)] = {0};
  const uint64_t seed = read_options(count, arguments, &r, given);
  if (optind == count) {
    (void)fputs(USAGE, stderr);
    return 2;
  }
  const int command = CHOOSE("the command", arguments[optind], "info", "demo", "check", "bench");
  for (int i = 0; options_taken[command] && options[i].name; i++)
    if (given[i] && !strchr(options_taken[command], options[i].val))
      fail("%s has no use for --%s", arguments[optind], options[i].name);
  if (commands[command] == run_check || commands[command] == run_bench)
    read_shapes(arguments + optind + 1, seed, commands[command] == run_bench, &r);
  else if (optind + 1 < count)
    fail("%s takes no shapes, but got '%s'", arguments[optind], arguments[optind + 1]);
  return commands[command](&r);
}
