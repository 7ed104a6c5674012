// The conv1d step. A thread takes `Width` adjacent channels of one row, and makes one pass over them.
//
// One kernel serves every convention. `Common` specialises it for the step that serving spends its time in
// (cs_is_common_decode), and `L` says how the state lies: see State.
#include <type_traits>

#include "conv1d.h"
#include "element.cuh"
#include "launch.cuh"

namespace convstep {
namespace {

constexpr int kMaxThreads = CS_CONV1D_THREADS, kLag = CS_DECODE_TAPS - 1;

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

// Unless the host has found every run Aligned, each is tested here: in a column slice only some rows are.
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

// A thread's channels of one slot.
template <class Bits, int Width, int L> class State;

// L = 0, for a pool that lies as (slots, L, D): each column is read and written on its own. At a Width of 1
// this takes any strides.
template <class Bits, int Width> class State<Bits, Width, 0> {
public:
  using Column = Run<Bits, Width>;

  CS_DEVICE State(const cs_conv1d &p, const cs_row &row, int channel)
      : from(address_of<Bits>(p.state, row.read_slot, channel, 0)),
        to(address_of<Bits>(p.state_out, row.write_slot, channel, 0)), from_step(p.state.inner),
        to_step(p.state_out.inner) {}

  CS_DEVICE Column get(int column) const { return load_run<Width, true>(from + column * from_step, 1); }
  CS_DEVICE void set(int column, const Column &values) { store_run<true>(to + column * to_step, 1, values); }
  CS_DEVICE void unpack() const {}
  CS_DEVICE void flush() const {}

private:
  const Bits *from;
  Bits *to;
  int64_t from_step, to_step;
};

// For a pool that lies as (slots, D, L): all columns are one run, which lives in registers between one read
// and one write.
template <class Bits, int Width, int L> class State {
public:
  using Column = Run<Bits, Width>;

  CS_DEVICE State(const cs_conv1d &p, const cs_row &row, int channel)
      : loaded(load_run<Width * L, true>(address_of<Bits>(p.state, row.read_slot, channel, 0), 1)),
        to(address_of<Bits>(p.state_out, row.write_slot, channel, 0)) {}

  // Separate from the constructor's load, so that the caller can start other loads before this stalls on it.
  CS_DEVICE void unpack() {
    CS_UNROLL
    for (int i = 0; i < L; i++)
      columns[i] = Column::of([&](int c) { return loaded[c * L + i]; });
  }

  // Registers cannot be indexed at run time, so these two select among all columns.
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
  using All = Run<Bits, Width * L>;
  const All loaded;
  Column columns[L];
  Bits *to;

  static CS_DEVICE void take_if(bool condition, Column &to, const Column &from) {
    CS_UNROLL
    for (int i = 0; i < CS_COUNT(to.words); i++)
      to.words[i] = condition ? from.words[i] : to.words[i];
  }
};

// A thread's weights and biases. A filter of fewer than four taps fills the last places. With a `period`, the
// channels wrap around: see cs_conv1d_params.
template <int Width> struct Filter {
  float taps[Width][CS_DECODE_TAPS], bias[Width];

  template <bool Common> CS_DEVICE void load(const cs_conv1d &p, int first, int period) {
    with_type(p.weight.dtype, [&](auto type) {
      using Type = decltype(type);
      using Bits = typename Type::Bits;
      const Bits *weights = address_of<Bits>(p.weight, 0, first, 0);
      if (!period && (Common || (p.taps == CS_DECODE_TAPS && p.weight.channel == CS_DECODE_TAPS &&
                                 p.weight.inner == 1 && cs_is_aligned(weights, 16)))) {
        const auto run = load_run<Width * CS_DECODE_TAPS, true>(weights, 1);
        each_tap([&](int c, int tap) { return Type::widen(run[c * CS_DECODE_TAPS + tap]); });
      } else if (Common) {
        each_tap([&](int c, int tap) {
          return Type::widen(load_run<CS_DECODE_TAPS, true>(
              address_of<Bits>(p.weight, 0, wrap(first, c, period), 0), 1)[tap]);
        });
      } else {
        each_tap([&](int c, int tap) {
          const int index = tap - (CS_DECODE_TAPS - p.taps);
          return index < 0 ? 0.0F : Type::widen(weights[c * p.weight.channel + index * p.weight.inner]);
        });
      }
    });
    CS_UNROLL
    for (int c = 0; c < Width; c++)
      bias[c] = 0;
    if (p.bias.data)
      with_type(p.bias.dtype, [&](auto type) {
        using Type = decltype(type);
        using Bits = typename Type::Bits;
        const auto wrapped = [&](int c) { return *address_of<Bits>(p.bias, 0, wrap(first, c, period), 0); };
        const auto run = period
                             ? Run<Bits, Width>::of(wrapped)
                             : load_run<Width, Common>(address_of<Bits>(p.bias, 0, first, 0), p.bias.channel);
        CS_UNROLL
        for (int c = 0; c < Width; c++)
          bias[c] = Type::widen(run[c]);
      });
  }

  static CS_DEVICE int wrap(int first, int c, int period) {
    const int channel = first % period + c;
    return channel < period ? channel : channel - period;
  }

  template <class F> CS_DEVICE void each_tap(F value) {
    CS_UNROLL
    for (int i = 0; i < Width * CS_DECODE_TAPS; i++)
      taps[i / CS_DECODE_TAPS][i % CS_DECODE_TAPS] = value(i / CS_DECODE_TAPS, i % CS_DECODE_TAPS);
  }
};

// A token in the state's type. Between equal types these are the input's own bits.
template <class Stored, int Width, bool Common>
CS_DEVICE Run<typename Stored::Bits, Width> load_token(const cs_channels &x, int64_t row, int channel,
                                                       int token) {
  return with_type(x.dtype, [&](auto type) {
    using Type = decltype(type);
    const auto run =
        load_run<Width, Common>(address_of<typename Type::Bits>(x, row, channel, token), x.channel);
    if constexpr (std::is_same_v<Type, Stored>)
      return run;
    else
      return Run<typename Stored::Bits, Width>::of([&](int i) { return Stored::round(Type::widen(run[i])); });
  });
}

template <bool Common, int Width>
CS_DEVICE void store_output(const cs_channels &y, int64_t row, int channel, int token,
                            const float (&values)[Width]) {
  with_type(y.dtype, [&](auto type) {
    using Type = decltype(type);
    const auto run = Run<typename Type::Bits, Width>::of([&](int i) { return Type::round(values[i]); });
    store_run<Common>(address_of<typename Type::Bits>(y, row, channel, token), y.channel, run);
  });
}

// Restates what the host has checked, so that the compiler folds away what cannot happen.
template <class Data, int Width, int L, bool Common> CS_DEVICE void assume(cs_conv1d &p) {
  p.ring_positions.dtype = CONVSTEP_I32;
  if constexpr (Width > 1) {
    p.x.dtype = p.y.dtype = Data::kDtype;
    p.x.channel = p.y.channel = 1;
    p.state.channel = p.state_out.channel = L ? L : 1;
    p.columns = L ? L : p.columns;
  }
  if constexpr (Common) {
    p.taps = CS_DECODE_TAPS;
    p.tokens = 1;
    p.columns = kLag;
    p.history_first = true;
    p.read_choice = p.write_choice = p.token_offsets = p.ring_positions = p.accepted_tokens = {};
    p.slots.dtype = CONVSTEP_I32;
    p.choice_count = 1;
    p.weight.dtype = p.bias.dtype = Data::kDtype;
    p.weight.channel = CS_DECODE_TAPS;
    p.bias.channel = 1;
  }
}

// Runs while the kernel before this one finishes, so it only prefetches to L2. The slot index that it reads
// may be stale: it serves as a hint, is checked against the pool's size, and is read again after the wait.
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
  const int64_t low_word = row * p.slots.stride * (p.slots.dtype == CONVSTEP_I64 ? 2 : 1);
  const int64_t slot = p.slots.data ? __ldcv(static_cast<const int32_t *>(p.slots.data) + low_word) : row;
  for (int column = 0; column < (L ? 1 : p.taps - 1) && slot >= 0 && slot < p.slot_count; column++)
    touch(p.state, slot, channel, column);
}

// Bandwidth comes from many threads with loads in flight, so the launch bounds cap the registers as far as
// the size of the state allows.
template <class Data, class Stored, int Width, int L, bool Common>
__global__ __launch_bounds__(kMaxThreads,
                             Width == 8 && !Common                    ? 5
                             : sizeof(typename Stored::Bits) * L <= 8 ? 8
                             : sizeof(typename Stored::Bits) * L <= 16
                                 ? 6
                                 : 4) void conv1d(const __grid_constant__ cs_conv1d_params params) {
  using Column = Run<typename Stored::Bits, Width>;
  cs_conv1d p = params.conv;
  assume<Data, Width, L, Common>(p);
  p.state.dtype = Stored::kDtype;
  const unsigned spans = (static_cast<unsigned>(p.channels / Width - 1) >> params.row_shift) + 1;
  const unsigned rows_here = blockDim.x >> params.row_shift,
                 in_span = threadIdx.x & ((1 << params.row_shift) - 1);
  const int64_t index = blockIdx.x / spans * rows_here + (threadIdx.x >> params.row_shift);
  const int channel = ((blockIdx.x % spans << params.row_shift) + in_span) * Width;
  const bool inside = index < p.rows && channel < p.channels;
  if (inside && params.prefetches)
    prefetch<L>(p, index, channel);
  wait_for_earlier_kernels();
  if (!inside)
    return;

  // Loads that do not depend on the row's indices start first, so that the latencies overlap.
  Column token = {};
  if (!p.token_offsets.data)
    token = load_token<Stored, Width, Common>(p.x, index, channel, 0);
  Filter<Width> filter;
  if constexpr (Common)
    filter.template load<Common>(p, channel, Width == 8 ? params.period : 0);
  const cs_row row = cs_resolve_row(&p, index);
  if (row.padding) {
    const float zeros[Width] = {};

#pragma unroll 1
    for (int t = 0; p.zero_padding && t < row.tokens; t++)
      store_output<Common>(p.y, index, channel, row.first_token + t, zeros);
    return;
  }

  State<typename Stored::Bits, Width, L> state(p, row, channel);
  const auto load_the_rest = [&] {
    if (p.token_offsets.data)
      token = load_token<Stored, Width, Common>(p.x, index, channel, row.first_token);
    if constexpr (!Common)
      filter.template load<Common>(p, channel, 0);
  };
  if constexpr (L > 0)
    load_the_rest();
  state.unpack();
  Column window[kLag] = {};
  int column = row.history;
  CS_UNROLL
  for (int i = 0; i < kLag; i++)
    if (i >= CS_DECODE_TAPS - p.taps) {
      window[i] = state.get(column);
      column = cs_next_column(&p, column);
    }
  if constexpr (L == 0)
    load_the_rest();

  // Move the columns that stay to the front. The newest of them are in `window` already.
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
                            ? load_token<Stored, Width, Common>(p.x, index, channel, row.first_token + t + 1)
                            : token;
    float outputs[Width];
    CS_UNROLL
    for (int c = 0; c < Width; c++) {
      float sum = filter.bias[c];
      CS_UNROLL
      for (int tap = 0; tap < CS_DECODE_TAPS; tap++)
        if (tap >= CS_DECODE_TAPS - p.taps)
          sum = fmaf(filter.taps[c][tap], Stored::widen((tap < kLag ? window[tap] : token)[c]), sum);
      outputs[c] = p.silu ? silu(sum) : sum;
    }
    store_output<Common>(p.y, index, channel, row.first_token + t, outputs);
    if (column >= 0)
      state.set(column, token);
    column = cs_next_column(&p, column);
    window[0] = window[1], window[1] = window[2], window[2] = token;
    token = next;
  }
  state.flush();
}

using Kernel = void (*)(cs_conv1d_params);

template <class Type, int Width> Kernel common_kernel(int interleave) {
  return interleave ? conv1d<Type, Type, Width, kLag, true> : conv1d<Type, Type, Width, 0, true>;
}

template <class Data, class Stored, int L = CS_MAX_INTERLEAVED_COLUMNS> Kernel wide_kernel(int interleave) {
  if constexpr (L > 1)
    return interleave == L ? conv1d<Data, Stored, 4, L, false> : wide_kernel<Data, Stored, L - 1>(interleave);
  else
    return conv1d<Data, Stored, 4, 0, false>;
}

template <class Stored> Kernel kernel_for(const cs_conv1d_params &p) {
  if (p.width == 1)
    return conv1d<void, Stored, 1, 0, false>;
  if constexpr (Stored::kDtype == CONVSTEP_F32) {
    if (p.conv.x.dtype != CONVSTEP_F32)
      return p.conv.x.dtype == CONVSTEP_BF16 ? wide_kernel<Bf16, F32>(p.interleave)
                                             : wide_kernel<F16, F32>(p.interleave);
  } else if (p.common) {
    return (p.width == 2   ? common_kernel<Stored, 2>
            : p.width == 4 ? common_kernel<Stored, 4>
                           : common_kernel<Stored, 8>)(p.interleave);
  } else if (p.width == 8) {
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
  const int64_t blocks = cs_ceil_div(p->conv.channels / p->width, 1 << p->row_shift) *
                         cs_ceil_div(p->conv.rows, p->threads >> p->row_shift);
  return launch(kernel, *p, {static_cast<unsigned>(blocks), p->threads}, queue);
}
