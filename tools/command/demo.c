/* convstep demo: streams that go in a chunk or a token at a time, held against the reference's one step. */
#include <inttypes.h>
#include <stdio.h>

#include "meter.h"
#include "request.h"
#include "sample.h"
#include "staging.h"

enum { CHUNK_FRAMES = 4, CHUNKS = 4, TOKENS = 16 };
enum { BYTES_PER_CHANNEL = 16 }; /* of a token: x and three columns of state in, and as much out */

typedef struct {
  staged whole;
  convstep_tensor spare_cache;
  void *workspace;
  size_t workspace_bytes;
} stream;

/* The two caches take turns, so that the last chunk writes the trial's own. */
static step_args chunk_at(const stream *s, int64_t index) {
  step_args args = s->whole.args;
  convstep_conv3d_args *a = &args.conv3d;
  const convstep_tensor caches[2] = {s->spare_cache, a->cache_out};
  a->x = slice(a->x, 2, index * CHUNK_FRAMES, CHUNK_FRAMES);
  a->y = slice(a->y, 2, index * CHUNK_FRAMES, CHUNK_FRAMES);
  a->cache = index ? caches[(index + 1) % 2] : a->cache;
  a->cache_out = caches[index % 2];
  a->workspace = s->workspace;
  a->workspace_bytes = s->workspace_bytes;
  return args;
}

static void stream_clip(const void *argument) {
  const stream *s = argument;
  for (int i = 0; i < CHUNKS; i++) {
    const step_args args = chunk_at(s, i);
    must(run_step(s->whole.context, CONVSTEP_CONV3D, &args));
  }
}

static void stream_tokens(const void *argument) {
  const stream *s = argument;
  for (int t = 0; t < TOKENS; t++) {
    convstep_conv1d_args a = s->whole.args.conv1d;
    a.x = slice(a.x, 2, t, 1);
    a.y = slice(a.y, 2, t, 1);
    a.state = t ? a.state_out : a.state;
    must(convstep_conv1d_step(s->whole.context, &a));
  }
}

static bool show(const stream *s, void (*run)(const void *), const sample *want, const char *kernel,
                 double work) {
  const trial *t = s->whole.source;
  const double seconds = meter_for(describe_context(s->whole.context).backend)->time(run, s);
  fetch(&s->whole, false);
  sample got = observe(t, want);
  const cs_verdict v = compare(&got, want);
  const bool right = v.ok, is_conv3d = t->operation == CONVSTEP_CONV3D;
  printf("  kernel  %s\n  error   %.2e against the fp32 reference, carry %s: %s\n  speed   %.4g %s, %.3g ms "
         "in all\n",
         kernel, v.error, v.carry_exact ? "bit-exact" : "differs", right ? "ok" : "MISS",
         work / seconds / (is_conv3d ? 1e12 : 1e9), is_conv3d ? "TFLOP/s" : "GB/s", seconds * 1e3);
  char text[CS_EXPLANATION_BYTES];
  if (!right)
    puts(explain(&v, want, text));
  sample_free(&got);
  return right;
}

static bool show_conv3d(const convstep_context *context, bool on_gpu) {
  const int64_t channels = on_gpu ? 128 : 64, side = on_gpu ? 256 : 64,
                frames = (int64_t)CHUNKS * CHUNK_FRAMES;
  printf("\nconv3d: %d chunks of %d frames, %" PRId64 " x %" PRId64 " pixels, %" PRId64 " channels\n", CHUNKS,
         CHUNK_FRAMES, side, side, channels);
  trial t = conv3d_trial(&(conv3d_case){1, channels, channels, frames, side, side, .packed = true});
  sample want = expect(&t);
  stream s = {.spare_cache = t.args.conv3d.cache_out, .workspace_bytes = CONVSTEP_MAX_SCRATCH_BYTES};
  must(stage(context, &t, &s.whole));
  must(convstep_alloc(context, (size_t)count_elements(&s.spare_cache) * 2, &s.spare_cache.data));
  must(convstep_alloc(context, s.workspace_bytes, &s.workspace));
  const step_args first = chunk_at(&s, 0);
  convstep_plan plan;
  must(plan_step(context, CONVSTEP_CONV3D, &first, &plan));
  const bool right = show(&s, stream_clip, &want, plan.kernel, work_of(&t));
  must(convstep_free(context, s.workspace));
  must(convstep_free(context, s.spare_cache.data));
  unstage(&s.whole);
  sample_free(&want);
  trial_free(&t);
  return right;
}

static bool show_conv1d(const convstep_context *context, bool on_gpu) {
  const int64_t rows = on_gpu ? 2048 : 256, channels = 8192;
  printf("\nconv1d: %d tokens for each of %" PRId64 " sequences, %" PRId64 " channels\n", TOKENS, rows,
         channels);
  trial t = conv1d_trial(&(conv1d_case){rows, channels, .tokens = TOKENS, .x = CHANNELS_LAST});
  sample want = expect(&t);
  stream s = {0};
  must(stage(context, &t, &s.whole));
  const bool right = show(&s, stream_tokens, &want, s.whole.plan.kernel,
                          (double)(TOKENS * rows * channels * BYTES_PER_CHANNEL));
  unstage(&s.whole);
  sample_free(&want);
  trial_free(&t);
  return right;
}

int run_demo(const request *r) {
  convstep_context *context = open_requested(r);
  const convstep_context_info about = describe_context(context);
  const bool on_gpu = about.backend == CONVSTEP_BACKEND_CUDA;
  printf("convstep %s on %s: %s\n", convstep_version(), about.backend_name, about.hardware);
  const bool clip = show_conv3d(context, on_gpu), tokens = show_conv1d(context, on_gpu);
  convstep_context_destroy(context);
  return !(clip && tokens);
}
