/* conv3d against the reference: one table of cases, for every kernel. */
#include <stdio.h>

#include "kernels.h"

#define CASE(...)                                                                                            \
  {                                                                                                          \
#__VA_ARGS__, { __VA_ARGS__ }                                                                            \
  }
#define ALL_IN(how)                                                                                          \
  .x = (how), .cache = (how), .weight = (how), .residual = (how), .y = (how), .cache_out = (how)
#define REPLICATE CONVSTEP_FILL_REPLICATE
#define REFLECT CONVSTEP_FILL_REFLECT
#define NONE CONVSTEP_FILL_NONE
#define FP32 .dtype = CONVSTEP_F32
#define FP16_TO_FP32 .dtype = CONVSTEP_F16, .fp32_weight = true
#define COLUMNS(fill) .has_column_padding = true, .column_padding = (fill)

static const struct {
  const char *label;
  conv3d_case c;
} cases[] = {
    /* The contract's shapes. */
    CASE(1, 32, 32, 3, 16, 16),
    CASE(1, 48, 32, 1, 24, 20),
    CASE(2, 16, 24, 2, 17, 23),
    CASE(1, 64, 64, 5, 32, 32, .packed = true),
    /* Sizes of 1, ragged sizes, and the odd channel counts and widths of real decoders. */
    CASE(1, 1, 1, 1, 1, 1),
    CASE(3, 1, 9, 2, 1, 40),
    CASE(1, 3, 130, 1, 9, 53),
    CASE(1, 33, 3, 2, 19, 72),
    CASE(1, 40, 12, 17, 5, 8, ALL_IN(CHANNELS_LAST)),
    CASE(1, 8, 200, 1, 18, 40, ALL_IN(CHANNELS_LAST), .with_residual = true),
    CASE(1, 8, 200, 1, 18, 40, .with_residual = true),
    CASE(1, 200, 8, 1, 3, 106),
    /* The options. */
    CASE(1, 32, 40, 2, 18, 40, .dtype = CONVSTEP_F16, .with_residual = true),
    CASE(1, 32, 40, 2, 10, 35, .dtype = CONVSTEP_F16, .fp32_bias = true, ALL_IN(CHANNELS_LAST)),
    CASE(1, 24, 24, 1, 16, 32, .padding = REPLICATE, .no_bias = true, .no_carry = true),
    CASE(2, 24, 24, 2, 17, 33, .padding = REPLICATE, ALL_IN(CHANNELS_LAST), .residual_in_place = true),
    CASE(1, 20, 20, 2, 9, 27, .padding = REPLICATE, .residual_in_place = true, .fp32_bias = true),
    CASE(1, 40, 24, 2, 19, 24, .padding = REPLICATE),
    CASE(1, 24, 24, 2, 17, 33, .padding = REFLECT, ALL_IN(CHANNELS_LAST)),
    CASE(1, 24, 24, 1, 17, 40, .padding = REFLECT),
    CASE(1, 40, 24, 2, 16, 64, .padding = NONE, .with_residual = true),
    CASE(1, 24, 24, 1, 17, 38, .padding = NONE, .missing_frames = 2),
    CASE(1, 24, 24, 2, 17, 33, .padding = NONE, ALL_IN(CHANNELS_LAST), .math = CONVSTEP_MATH_FAST),
    CASE(1, 24, 24, 3, 17, 40, .padding = NONE, COLUMNS(REFLECT), .math = CONVSTEP_MATH_FAST),
    /* Each frame on its own. */
    CASE(2, 72, 40, 3, 9, 40, .per_frame = true, .with_residual = true),
    CASE(1, 64, 72, 2, 18, 33, .per_frame = true, ALL_IN(CHANNELS_LAST), .padding = REFLECT),
    CASE(1, 64, 64, 2, 16, 24, .per_frame = true, .math = CONVSTEP_MATH_FAST, .packed = true),
    /* An fp32 y, in both layouts, on the thin tile, and with more tiles than an H100 has SMs. */
    CASE(1, 44, 136, 2, 17, 33, FP32, ALL_IN(CHANNELS_LAST), .with_residual = true, .padding = REFLECT),
    CASE(2, 19, 27, 1, 18, 40, FP32, .residual_in_place = true, .missing_frames = 2, .packed = true),
    CASE(1, 36, 3, 2, 19, 35, FP32, ALL_IN(CHANNELS_LAST), .per_frame = true),
    CASE(1, 1, 1, 1, 1, 1, FP32),
    CASE(1, 20, 20, 2, 140, 253, FP32, ALL_IN(CHANNELS_LAST)),
    CASE(1, 72, 100, 2, 17, 33, FP16_TO_FP32, ALL_IN(CHANNELS_LAST), .residual_in_place = true),
    CASE(1, 35, 12, 3, 9, 40, FP16_TO_FP32, .with_residual = true, .padding = REPLICATE),
    /* Fast math, with frames left over and with a short cache. */
    CASE(1, 48, 40, 2, 18, 40, .math = CONVSTEP_MATH_FAST),
    CASE(1, 48, 40, 3, 11, 27, .math = CONVSTEP_MATH_FAST, ALL_IN(CHANNELS_LAST), .with_residual = true,
         .packed = true),
    CASE(1, 64, 32, 5, 9, 16, .math = CONVSTEP_MATH_FAST, .packed = true, .missing_frames = 2,
         .padding = REPLICATE),
    CASE(1, 64, 32, 4, 9, 16, .math = CONVSTEP_MATH_FAST, .packed = true, .missing_frames = 1,
         .history = REPLICATE, .residual_in_place = true),
    /* A residual that lies otherwise than y, and so comes in pieces of another shape. */
    CASE(1, 8, 72, 2, 9, 40, .math = CONVSTEP_MATH_FAST, .with_residual = true, .residual = CHANNELS_LAST),
    CASE(1, 8, 72, 2, 9, 40, .math = CONVSTEP_MATH_FAST, .with_residual = true, .y = CHANNELS_LAST),
    /* Unaligned lines, also in a frame of one row that is shorter than 16 bytes. */
    CASE(2, 40, 24, 3, 19, 37, .padding = NONE),
    CASE(1, 40, 24, 2, 11, 69, .x = SHIFTED),
    CASE(2, 17, 24, 2, 1, 3, .x = SHIFTED, .cache = SHIFTED),
    /* More weights than Hopper keeps in L2 at once, so that its schedule has several bands. */
    CASE(1, 648, 512, 1, 9, 16),
    /* More tiles than an H100 has SMs, so that stream-K splits some. */
    CASE(1, 96, 136, 2, 112, 168, .with_residual = true),
    CASE(1, 112, 72, 3, 120, 200, ALL_IN(CHANNELS_LAST), .missing_frames = 2),
    CASE(1, 16, 24, 2, 140, 253, .with_residual = true),
    CASE(1, 64, 12, 3, 130, 230, .with_residual = true),
    CASE(1, 96, 72, 3, 152, 232, .math = CONVSTEP_MATH_FAST),
};

static void check(conv3d_case c, const char *label) {
  check_everywhere(conv3d_trial(&c), c.data == INTEGERS && c.math == CONVSTEP_MATH_EXACT, label);
}

Test(conv3d, cases) {
  for (int i = 0; i < CS_COUNT(cases); i++)
    check(cases[i].c, cases[i].label);
}

Test(conv3d, small_integers_are_exact) {
  for (int i = 0; i < CS_COUNT(cases); i++) {
    conv3d_case c = cases[i].c;
    c.data = INTEGERS;
    if (c.math == CONVSTEP_MATH_EXACT)
      check(c, cases[i].label);
  }
}

Test(conv3d, first_chunks) {
  for (int i = 0; i < 2 * 2 * 3 * 2; i++) {
    const layout how = i / 12 ? CHANNELS_LAST : DENSE;
    char label[32];
    (void)snprintf(label, sizeof label, "first chunk %d", i);
    check((conv3d_case){1, 8, 24, 1 + i / 4 % 3, 3, 8, .missing_frames = 1 + i % 2, .history = i / 2 % 2,
                        ALL_IN(how), .data = INTEGERS},
          label);
  }
}

Test(conv3d, borders_of_tiny_frames) {
  const int64_t sides[][2] = {{1, 1}, {1, 7}, {2, 1}, {1, 8}};
  for (int i = 0; i < CS_COUNT(sides) * 4; i++) {
    const layout how = i % 2 ? CHANNELS_LAST : DENSE;
    char label[32];
    (void)snprintf(label, sizeof label, "tiny frame %d", i);
    check((conv3d_case){1, 8, 24, 2, sides[i / 4][0], sides[i / 4][1], .padding = i / 2 % 2, ALL_IN(how),
                        .data = INTEGERS},
          label);
  }
}

/* The last tile's frame ends at its first, at its last, and at neither pixel. */
Test(conv3d, every_padding_of_each_axis) {
  const int64_t sides[][2] = {{2, 2}, {17, 33}, {16, 32}};
  for (int i = 0; i < CS_COUNT(sides) * 32; i++) {
    const layout how = i % 2 ? CHANNELS_LAST : DENSE;
    char label[32];
    (void)snprintf(label, sizeof label, "padding %d", i);
    check((conv3d_case){1, 8, 24, 1, sides[i / 32][0], sides[i / 32][1], .padding = i / 2 % 4,
                        COLUMNS(i / 8 % 4), ALL_IN(how), .data = INTEGERS},
          label);
  }
}

Test(conv3d, one_size_above_65535) {
  check((conv3d_case){65537, 1, 2, 1, 1, 1}, "batch");
  check((conv3d_case){1, 1, 17, 1, 65537, 1}, "height");
  check((conv3d_case){1, 1, 2, 1, 1, 65544}, "width");
}

static void multiply(const convstep_tensor *view, float factor) {
  for (int64_t i = count_elements(view) - 1; i >= 0; i--)
    *(float *)element_at(view, i) *= factor;
}

/* Far outside fp16's range, and with filters of very different sizes in one weight. */
Test(conv3d, fp32_keeps_its_range) {
  for (int i = 0; i < 4; i++) {
    const float size = i % 2 ? 1e15F : 1e-15F;
    trial t = conv3d_trial(&(conv3d_case){1, 24, 24, 2, 9, 16, i / 2 ? CONVSTEP_F16 : CONVSTEP_F32,
                                          .no_bias = true, .fp32_weight = true});
    const convstep_conv3d_args *a = &t.args.conv3d;
    const convstep_tensor half_of_the_filters = slice(a->weight, 0, 0, 12);
    multiply(&half_of_the_filters, size);
    if (a->x.dtype == CONVSTEP_F32) {
      multiply(&a->x, size);
      multiply(&a->cache, size);
    }
    check_everywhere(t, false, i % 2 ? "large" : "tiny");
  }
}

static layout any_layout(uint64_t *random, layout usual) {
  return draw(random, 0, 2) ? usual : (layout)draw(random, DENSE, PAGED);
}

static convstep_fill any_padding(uint64_t *random, int64_t side) {
  const convstep_fill padding = (convstep_fill)draw(random, CONVSTEP_FILL_ZEROS, NONE);
  return padding == REFLECT && side < 2 ? REPLICATE : padding;
}

Test(conv3d, random_shapes_strides_and_options) {
  for (uint64_t seed = 1; seed <= 160; seed++) {
    uint64_t random = seed << 32;
    const int64_t unit = draw(&random, 0, 1) ? 8 : 1;
    const layout usual = (layout)draw(&random, DENSE, SLICED_LAST);
    const int64_t high[] = {2, 48 / unit, 48 / unit, 4, 19, 40 / unit};
    int64_t n[6];
    for (int i = 0; i < 6; i++)
      n[i] = draw(&random, 1, high[i]) * (i == 1 || i == 2 || i == 5 ? unit : 1);
    const uint64_t bits = mix(seed);
    conv3d_case c = {n[0],
                     n[1],
                     n[2],
                     n[3],
                     n[4],
                     n[5],
                     .dtype = seed > 120 ? CONVSTEP_F16 + bits % 2
                              : bits % 4 ? CONVSTEP_BF16
                                         : CONVSTEP_F16,
                     .history = bits >> 2 & 1,
                     .math = bits >> 4 & 1,
                     .no_bias = bits >> 5 & 1,
                     .fp32_bias = bits >> 6 & 1,
                     .packed = bits >> 7 & 1,
                     .with_residual = bits >> 8 & 1,
                     .residual_in_place = (bits >> 9 & 3) == 0,
                     .no_carry = (bits >> 11 & 3) == 0,
                     .has_column_padding = true,
                     .per_frame = (bits >> 13 & 7) == 0};
    c.fp32_weight = seed > 120 && !c.packed;
    c.missing_frames = (int)draw(&random, 0, 2);
    c.padding = any_padding(&random, c.height);
    c.column_padding = any_padding(&random, c.width);
    layout *const layouts[] = {&c.x, &c.cache, &c.weight, &c.residual, &c.y, &c.cache_out};
    for (int i = 0; i < CS_COUNT(layouts); i++)
      *layouts[i] = any_layout(&random, usual);
    char label[32];
    (void)snprintf(label, sizeof label, "seed %d", (int)seed);
    check(c, label);
  }
}
