// The conv1d step. A thread takes a few adjacent channels of one row, and makes one pass over them.
#include <type_traits>

#include "conv1d.h"
#include "element.cuh"
#include "launch.cuh"

namespace convstep {
namespace {

constexpr int kMaxThreads = CS_CONV1D_THREADS, kLag = CS_MAX_TAPS - 1;

// Adjacent elements, which stay packed in registers and move in the widest accesses that their size allows.
template <class Bits, int Count, int Bytes = sizeof(Bits) * Count>
struct alignas(Bytes % 16 ? Bytes & -Bytes : 16) Run {
  static constexpr int kPerWord = Count > 1 ? 4 / sizeof(Bits) : 1;
  std::conditional_t<kPerWord == 2, uint32_t, Bits> words[Count / kPerWord];

  CS_DEVICE Bits operator[](int i) const {
    return static_cast<Bits>(words[i / kPerWord] >> i % kPerWord * 16);
  }

  // Of element(0), element(1) and so on.
  template <class F> static CS_DEVICE Run of(F element) {
    Run run;
    CS_UNROLL
    for (int i = 0; i < Count; i += kPerWord)
      run.words[i / kPerWord] = kPerWord == 2 ? __byte_perm(element(i), element(i + 1), 0x5410) : element(i);
    return run;
  }
};

template <class Bits>
CS_DEVICE Bits *address_of(const cs_channels &t, int64_t outer, int channel, int inner) {
  return static_cast<Bits *>(t.data) + outer * t.outer + channel * t.channel + inner * t.inner;
}

// Where Aligned is false, alignment is looked at row by row: a column slice has it for some rows only.
template <int Count, bool Aligned, class Bits>
CS_DEVICE Run<Bits, Count> load_run(const Bits *from, int64_t stride) {
  using Wide = Run<Bits, Count>;
  if (!Aligned && (stride != 1 || !cs_is_aligned(from, alignof(Wide))))
    return Wide::of([&](int i) { return from[i * stride]; });
  return *reinterpret_cast<const Wide *>(from);
}

template <bool Aligned, class Bits, int Count>
CS_DEVICE void store_run(Bits *to, int64_t stride, const Run<Bits, Count> &run) {
  using Wide = Run<Bits, Count>;
  if (Aligned || (stride == 1 && cs_is_aligned(to, alignof(Wide)))) {
    *reinterpret_cast<Wide *>(to) = run;
  } else {
    CS_UNROLL
    for (int i = 0; i < Count; i++)
      to[i * stride] = run[i];
  }
}

// A thread's state, as (slots, L, D): each column is read and written on its own. With one lane this takes
// any strides.
template <class Bits, int Lanes, int L> class State;

template <class Bits, int Lanes> class State<Bits, Lanes, 0> {
public:
  using Column = Run<Bits, Lanes>;

  CS_DEVICE State(const cs_conv1d &p, const cs_row &row, int channel)
      : from(address_of<Bits>(p.state, row.read_slot, channel, 0)),
        to(address_of<Bits>(p.state_out, row.write_slot, channel, 0)), from_step(p.state.inner),
        to_step(p.state_out.inner) {}

  CS_DEVICE Column get(int column) const { return load_run<Lanes, true>(from + column * from_step, 1); }
  CS_DEVICE void set(int column, const Column &values) { store_run<true>(to + column * to_step, 1, values); }
  CS_DEVICE void unpack() const {}
  CS_DEVICE void flush() const {}

private:
  const Bits *from;
  Bits *to;
  int64_t from_step, to_step;
};

// As (slots, D, L): all columns are one run, which lives in registers between one read and one write.
template <class Bits, int Lanes, int L> class State {
public:
  using Column = Run<Bits, Lanes>;

  CS_DEVICE State(const cs_conv1d &p, const cs_row &row, int channel)
      : loaded(load_run<Lanes * L, true>(address_of<Bits>(p.state, row.read_slot, channel, 0), 1)),
        to(address_of<Bits>(p.state_out, row.write_slot, channel, 0)) {}

  // Apart from the load, so that other loads can start before this waits for it.
  CS_DEVICE void unpack() {
    CS_UNROLL
    for (int i = 0; i < L; i++)
      columns[i] = Column::of([&](int lane) { return loaded[lane * L + i]; });
  }

  // Registers cannot be indexed at run time, so these look at every column.
  CS_DEVICE Column get(int column) const {
    Column values = columns[0];
    CS_UNROLL
    for (int i = 1; i < L; i++)
      take_if(i == column, values, columns[i]);
    return values;
  }

  CS_DEVICE void set(int column, const Column &values) {
    CS_UNROLL
    for (int i = 0; i < L; i++)
      take_if(i == column, columns[i], values);
  }

  CS_DEVICE void flush() const {
    store_run<true>(to, 1, All::of([&](int i) { return columns[i % L][i / L]; }));
  }

private:
  using All = Run<Bits, Lanes * L>;
  const All loaded;
  Column columns[L];
  Bits *to;

  static CS_DEVICE void take_if(bool condition, Column &to, const Column &from) {
    CS_UNROLL
    for (int i = 0; i < CS_COUNT(to.words); i++)
      to.words[i] = condition ? from.words[i] : to.words[i];
  }
};

// Fewer than four taps are the last ones.
template <int Lanes> struct Filter {
  float taps[Lanes][CS_MAX_TAPS], bias[Lanes];

  template <bool Plain> CS_DEVICE void load(const cs_conv1d &p, int first, int period) {
    with_type(p.weight.dtype, [&](auto type) {
      using Type = decltype(type);
      using Bits = typename Type::Bits;
      const Bits *weights = address_of<Bits>(p.weight, 0, first, 0);
      if (!period && (Plain || (p.taps == CS_MAX_TAPS && p.weight.channel == CS_MAX_TAPS &&
                                p.weight.inner == 1 && cs_is_aligned(weights, 16)))) {
        const auto run = load_run<Lanes * CS_MAX_TAPS, true>(weights, 1);
        each_tap([&](int lane, int tap) { return Type::widen(run[lane * CS_MAX_TAPS + tap]); });
      } else if (Plain) {
        each_tap([&](int lane, int tap) {
          return Type::widen(load_run<CS_MAX_TAPS, true>(
              address_of<Bits>(p.weight, 0, wrap(first, lane, period), 0), 1)[tap]);
        });
      } else {
        each_tap([&](int lane, int tap) {
          const int index = tap - (CS_MAX_TAPS - p.taps);
          return index < 0 ? 0.0F : Type::widen(weights[lane * p.weight.channel + index * p.weight.inner]);
        });
      }
    });
    CS_UNROLL
    for (int lane = 0; lane < Lanes; lane++)
      bias[lane] = 0;
    if (p.bias.data)
      with_type(p.bias.dtype, [&](auto type) {
        using Type = decltype(type);
        using Bits = typename Type::Bits;
        const auto wrapped = [&](int lane) {
          return *address_of<Bits>(p.bias, 0, wrap(first, lane, period), 0);
        };
        const auto run = period
                             ? Run<Bits, Lanes>::of(wrapped)
                             : load_run<Lanes, Plain>(address_of<Bits>(p.bias, 0, first, 0), p.bias.channel);
        CS_UNROLL
        for (int lane = 0; lane < Lanes; lane++)
          bias[lane] = Type::widen(run[lane]);
      });
  }

  static CS_DEVICE int wrap(int first, int lane, int period) {
    const int channel = first % period + lane;
    return channel < period ? channel : channel - period;
  }

  template <class F> CS_DEVICE void each_tap(F value) {
    CS_UNROLL
    for (int i = 0; i < Lanes * CS_MAX_TAPS; i++)
      taps[i / CS_MAX_TAPS][i % CS_MAX_TAPS] = value(i / CS_MAX_TAPS, i % CS_MAX_TAPS);
  }
};

// A token in the state's type. Between equal types these are the input's own bits.
template <class Stored, int Lanes, bool Plain>
CS_DEVICE Run<typename Stored::Bits, Lanes> load_token(const cs_channels &x, int64_t row, int channel,
                                                       int token) {
  return with_type(x.dtype, [&](auto type) {
    using Type = decltype(type);
    const auto run =
        load_run<Lanes, Plain>(address_of<typename Type::Bits>(x, row, channel, token), x.channel);
    if constexpr (std::is_same_v<Type, Stored>)
      return run;
    else
      return Run<typename Stored::Bits, Lanes>::of([&](int i) { return Stored::round(Type::widen(run[i])); });
  });
}

template <bool Plain, int Lanes>
CS_DEVICE void store_output(const cs_channels &y, int64_t row, int channel, int token,
                            const float (&values)[Lanes]) {
  with_type(y.dtype, [&](auto type) {
    using Type = decltype(type);
    const auto run = Run<typename Type::Bits, Lanes>::of([&](int i) { return Type::round(values[i]); });
    store_run<Plain>(address_of<typename Type::Bits>(y, row, channel, token), y.channel, run);
  });
}

// Restates what the host has checked, so that the compiler folds away what cannot happen.
template <class Data, int Lanes, int L, bool Plain> CS_DEVICE void assume(cs_conv1d &p) {
  if constexpr (Lanes > 1) {
    p.x.dtype = p.y.dtype = Data::kDtype;
    p.x.channel = p.y.channel = 1;
    p.state.channel = p.state_out.channel = L ? L : 1;
    p.columns = L ? L : p.columns;
  }
  if constexpr (Plain) {
    p.taps = CS_MAX_TAPS;
    p.tokens = 1;
    p.columns = kLag;
    p.history_first = true;
    p.read_choice = p.write_choice = p.token_offsets = p.ring_positions = p.accepted_tokens = {};
    p.choice_count = 1;
    p.weight.dtype = p.bias.dtype = Data::kDtype;
    p.weight.channel = CS_MAX_TAPS;
    p.bias.channel = 1;
  }
}

// While the kernel before this one finishes. Its results may not be there yet, the slot index among them,
// so all this may do is ask L2 for lines inside the tensors.
template <int L> CS_DEVICE void prefetch(const cs_conv1d &p, int64_t row, int channel) {
  const auto touch = [](const cs_channels &t, int64_t outer, int channel, int inner) {
    if (t.dtype == CONVSTEP_F32)
      prefetch_to_l2(address_of<uint32_t>(t, outer, channel, inner));
    else
      prefetch_to_l2(address_of<uint16_t>(t, outer, channel, inner));
  };
  touch(p.weight, 0, channel, 0);
  if (p.bias.data)
    touch(p.bias, 0, channel, 0);
  touch(p.x, row, channel, 0);
  const int64_t slot = p.slots.data ? __ldcv(p.slots.data + row * p.slots.stride) : row;
  for (int column = 0; column < (L ? 1 : p.taps - 1) && slot >= 0 && slot < p.slot_count; column++)
    touch(p.state, slot, channel, column);
}

// Bandwidth comes from many threads with loads in flight, so registers are capped where the state allows.
template <class Data, class Stored, int Lanes, int L, bool Plain>
__global__ __launch_bounds__(kMaxThreads,
                             Lanes == 8 && !Plain                     ? 5
                             : sizeof(typename Stored::Bits) * L <= 8 ? 8
                             : sizeof(typename Stored::Bits) * L <= 16
                                 ? 6
                                 : 4) void conv1d(const __grid_constant__ cs_conv1d_params params) {
  using Column = Run<typename Stored::Bits, Lanes>;
  cs_conv1d p = params.conv;
  assume<Data, Lanes, L, Plain>(p);
  p.state.dtype = Stored::kDtype;
  const unsigned spans = (static_cast<unsigned>(p.channels / Lanes - 1) >> params.row_shift) + 1;
  const unsigned rows_here = blockDim.x >> params.row_shift,
                 in_span = threadIdx.x & ((1 << params.row_shift) - 1);
  const int64_t index = blockIdx.x / spans * rows_here + (threadIdx.x >> params.row_shift);
  const int channel = ((blockIdx.x % spans << params.row_shift) + in_span) * Lanes;
  const bool inside = index < p.rows && channel < p.channels;
  if (inside && params.prefetches)
    prefetch<L>(p, index, channel);
  wait_for_earlier_kernels();
  if (!inside)
    return;

  // What does not hang on the row's indices is asked for first, so that the latencies overlap.
  Column token = {};
  if (!p.token_offsets.data)
    token = load_token<Stored, Lanes, Plain>(p.x, index, channel, 0);
  Filter<Lanes> filter;
  if constexpr (Plain)
    filter.template load<Plain>(p, channel, Lanes == 8 ? params.period : 0);
  const cs_row row = cs_resolve_row(&p, index);
  if (row.padding) {
    const float zeros[Lanes] = {};

#pragma unroll 1
    for (int t = 0; p.zero_padding && t < row.tokens; t++)
      store_output<Plain>(p.y, index, channel, row.first_token + t, zeros);
    return;
  }

  State<typename Stored::Bits, Lanes, L> state(p, row, channel);
  const auto load_the_rest = [&] {
    if (p.token_offsets.data)
      token = load_token<Stored, Lanes, Plain>(p.x, index, channel, row.first_token);
    if constexpr (!Plain)
      filter.template load<Plain>(p, channel, 0);
  };
  if constexpr (L > 0)
    load_the_rest();
  state.unpack();
  Column window[kLag] = {};
  int column = row.history;
  CS_UNROLL
  for (int i = 0; i < kLag; i++)
    if (i >= CS_MAX_TAPS - p.taps) {
      window[i] = state.get(column);
      column = cs_next_column(&p, column);
    }
  if constexpr (L == 0)
    load_the_rest();

  // Of the columns that stay, the newest are in the window already.
  const int from_window = min(row.kept, p.taps - 1);

#pragma unroll 1
  for (int i = 0; i < row.kept - from_window; i++)
    state.set(i, state.get(row.kept_from + i));
  CS_UNROLL
  for (int i = 0; i < kLag; i++)
    if (i >= kLag - from_window)
      state.set(row.kept - kLag + i, window[i]);

  column = row.token_column;
#pragma unroll 1
  for (int t = 0; t < row.tokens; t++) {
    const Column next = t + 1 < row.tokens
                            ? load_token<Stored, Lanes, Plain>(p.x, index, channel, row.first_token + t + 1)
                            : token;
    float outputs[Lanes];
    CS_UNROLL
    for (int lane = 0; lane < Lanes; lane++) {
      float sum = filter.bias[lane];
      CS_UNROLL
      for (int tap = 0; tap < CS_MAX_TAPS; tap++)
        if (tap >= CS_MAX_TAPS - p.taps)
          sum = fmaf(filter.taps[lane][tap], Stored::widen((tap < kLag ? window[tap] : token)[lane]), sum);
      outputs[lane] = p.silu ? silu(sum) : sum;
    }
    store_output<Plain>(p.y, index, channel, row.first_token + t, outputs);
    if (column >= 0)
      state.set(column, token);
    column = cs_next_column(&p, column);
    window[0] = window[1], window[1] = window[2], window[2] = token;
    token = next;
  }
  state.flush();
}

using Kernel = void (*)(cs_conv1d_params);

template <class Type, int Lanes> Kernel plain_kernel(int interleave) {
  return interleave ? conv1d<Type, Type, Lanes, kLag, true> : conv1d<Type, Type, Lanes, 0, true>;
}

template <class Data, class Stored, int L = CS_MAX_INTERLEAVED_COLUMNS> Kernel wide_kernel(int interleave) {
  if constexpr (L > 1)
    return interleave == L ? conv1d<Data, Stored, 4, L, false> : wide_kernel<Data, Stored, L - 1>(interleave);
  else
    return conv1d<Data, Stored, 4, 0, false>;
}

template <class Stored> Kernel kernel_for(const cs_conv1d_params &p) {
  if (p.lanes == 1)
    return conv1d<void, Stored, 1, 0, false>;
  if constexpr (Stored::kDtype == CONVSTEP_F32) {
    if (p.conv.x.dtype != CONVSTEP_F32)
      return p.conv.x.dtype == CONVSTEP_BF16 ? wide_kernel<Bf16, F32>(p.interleave)
                                             : wide_kernel<F16, F32>(p.interleave);
  } else if (p.plain) {
    return (p.lanes == 2   ? plain_kernel<Stored, 2>
            : p.lanes == 4 ? plain_kernel<Stored, 4>
                           : plain_kernel<Stored, 8>)(p.interleave);
  } else if (p.lanes == 8) {
    return conv1d<Stored, Stored, 8, kLag, false>;
  }
  return wide_kernel<Stored, Stored>(p.interleave);
}

} // namespace
} // namespace convstep

cudaError_t cs_launch_conv1d(const cs_conv1d_params *p, cs_queue queue) {
  using namespace convstep;
  const convstep_dtype stored = p->conv.state.dtype;
  const Kernel kernel = stored == CONVSTEP_BF16  ? kernel_for<Bf16>(*p)
                        : stored == CONVSTEP_F16 ? kernel_for<F16>(*p)
                                                 : kernel_for<F32>(*p);
  const int64_t blocks = cs_ceil_div(p->conv.channels / p->lanes, 1 << p->row_shift) *
                         cs_ceil_div(p->conv.rows, p->threads >> p->row_shift);
  return launch(kernel, *p, {static_cast<unsigned>(blocks), p->threads}, queue);
}
