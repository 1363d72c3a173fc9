// The kernel that every row-wise op shares. A group of threads takes one row and hands it to the op, a functor that
// reduces over the row and writes its results chunk by chunk.
#pragma once

#include <algorithm>

#include "core/pack.cuh"
#include "core/reduce.cuh"
#include "core/row_index.cuh"

namespace ck::rowwise {

enum class Form {
  kVector,  // the row stays in registers, and all float tensors have its dtype
  kMixed,   // likewise, but the others may have any float dtype or one value per row
  kScalar,  // any strides, alignment and width; the row is read again for each pass
};

// On Hopper, two chunks leave too few loads in flight: adaln and INT8 lose a tenth of their bandwidth.
constexpr int kChunksPerThread = 4;
// Narrow rows share a block, or the rate at which blocks start would be the limit.
constexpr int kSharedBlockThreads = 128;

// Converting operands takes more than the 64 registers that a full block leaves each thread.
template <Form kForm>
constexpr int kMaxThreads = kForm == Form::kMixed ? 640 : kMaxBlockThreads;

// One row of a tensor.
struct Span {
  AnyFloats memory;
  int64_t offset;
  int64_t step;
};

// Tensor 0 is the one whose rows are reduced.
template <class Op>
struct Params {
  RowIndex<Op::kTensors> index;
  AnyFloats memory[Op::kTensors];
  int64_t steps[Op::kTensors];
  int columns;
  Op op;
};

// One thread's share of a row.
template <class T, Form kForm>
class Row {
 public:
  using Element = T;
  static constexpr int kWidth = kForm == Form::kScalar ? 1 : kVectorWidth<T>;
  using Values = Floats<kWidth>;

  struct Chunk {
    int slot;
    unsigned column;
  };

  // A row whose loads are in flight, where the form has registers for it.
  struct Prefetched {
    Span span;
    Pack<T, kWidth> packs[kChunksPerThread];
  };

  const uint32_t number;
  const int columns;

  // Threads past the last row touch no memory but still take part in reductions.
  CK_DEVICE Row(uint32_t number, bool exists, int columns, const Span& input)
      : number(number), columns(columns), end_(exists ? columns : 0), input_(fetch<kForm != Form::kScalar>(input)) {}

  CK_DEVICE bool is_first_thread() const { return threadIdx.x == 0 && end_ > 0; }

  template <class Body>
  CK_DEVICE void for_each_chunk(Body body) const {
    if constexpr (kForm == Form::kScalar) {
      for (unsigned column = threadIdx.x; column < end_; column += blockDim.x) body(Chunk{0, column});
    } else {
#pragma unroll
      for (int slot = 0; slot < kChunksPerThread; ++slot) {
        const unsigned column = (threadIdx.x + slot * blockDim.x) * kWidth;
        if (column < end_) body(Chunk{slot, column});
      }
    }
  }

  CK_DEVICE Values input(Chunk chunk) const {
    if constexpr (kForm == Form::kScalar) {
      return load_floats<1>(start(input_.span) + chunk.column * input_.span.step);
    } else {
      return input_.packs[chunk.slot].decode();
    }
  }

  CK_DEVICE Prefetched prefetch(const Span& span) const { return fetch<kForm == Form::kVector>(span); }

  CK_DEVICE Values load(const Prefetched& row, Chunk chunk) const {
    if constexpr (kForm == Form::kVector) {
      return row.packs[chunk.slot].decode();
    } else {
      return load(row.span, chunk);
    }
  }

  CK_DEVICE Values load(const Span& span, Chunk chunk) const {
    if constexpr (kForm == Form::kVector) {
      return load_floats<kWidth>(start(span) + chunk.column);
    } else {
      if (kForm == Form::kMixed && span.step == 0) {
        const float value = span.memory.at(span.offset);
        return make_floats<kWidth>([&](int) { return value; });
      }
      return span.memory.load<kWidth>(span.offset + chunk.column * span.step);
    }
  }

  CK_DEVICE void store(const Span& span, Chunk chunk, const Values& values) const {
    if constexpr (kForm == Form::kVector) {
      store_floats(start(span) + chunk.column, values);
    } else {
      span.memory.store(span.offset + chunk.column * span.step, values);
    }
  }

  // Combines `term(x)` over the whole row. All threads of the block must call it.
  template <class Combine, class Term>
  CK_DEVICE float reduce(Combine combine, Term term) {
    float partial = 0.0f;
    for_each_chunk([&](Chunk chunk) {
      const Values x = input(chunk);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) partial = combine(partial, term(x[i]));
    });
    return reducer_(partial, combine);
  }

  // True in all threads that reduce together, if it is in any.
  CK_DEVICE bool any(bool condition) const { return reducer_.any(condition); }

 private:
  static CK_DEVICE T* start(const Span& span) { return static_cast<T*>(span.memory.data) + span.offset; }

  template <bool kIntoRegisters>
  CK_DEVICE Prefetched fetch(const Span& span) const {
    Prefetched row = {span, {}};
    if constexpr (kIntoRegisters) {
      for_each_chunk([&](Chunk chunk) { row.packs[chunk.slot] = Pack<T, kWidth>::load(start(span) + chunk.column); });
    }
    return row;
  }

  const unsigned end_;
  const Prefetched input_;
  RowReducer reducer_;
};

template <class Op, class T, Form kForm>
__global__ void __launch_bounds__(kMaxThreads<kForm>) row_kernel(const Params<Op> params) {
  const uint32_t number = blockIdx.x * blockDim.y + threadIdx.y;
  const bool exists = number < params.index.rows;
  int64_t offsets[Op::kTensors];
  params.index.locate(exists ? number : 0, offsets);
  Span spans[Op::kTensors];
#pragma unroll
  for (int i = 0; i < Op::kTensors; ++i) spans[i] = {params.memory[i], offsets[i], params.steps[i]};
  Row<T, kForm> row(number, exists, params.columns, spans[0]);
  params.op(row, spans);
}

// An op over the rows of `whole`, to which all its tensors broadcast. Op states kTensors, and kScalarOnly if it has a
// vector kernel of its own.
template <class Op>
class Launch {
 public:
  Launch(const View& whole, const std::array<View, Op::kTensors>& views, const Op& op)
      : whole_(whole), views_(views), op_(op), width_(kVectorBytes / info(views[0].dtype).bytes) {
    obstacle_ = find_obstacle();
    form_ = obstacle_ || Op::kScalarOnly ? Form::kScalar : is_uniform() ? Form::kVector : Form::kMixed;
  }

  Plan plan() const {
    if (form_ == Form::kScalar) return {"simt", "scalar", "vector", obstacle_};
    if (form_ == Form::kMixed) return {"simt", "mixed", "vector", "an operand has another dtype or one value per row"};
    return {"simt", "vector"};
  }

  void operator()(Stream stream) const {
    if (whole_.numel() == 0) return;
    Params<Op> params{RowIndex<Op::kTensors>({whole_, views_}), {}, {}, static_cast<int>(whole_.columns()), op_};
    for (int i = 0; i < Op::kTensors; ++i) {
      params.memory[i] = {views_[i].data, views_[i].dtype};
      params.steps[i] = views_[i].stride(0);
    }
    const dim3 threads = block_shape();
    with_float_type(views_[0].dtype, [&](auto element) {
      launch(kernel<decltype(element)>(), ceil_div(params.index.rows, threads.y), threads, stream, params);
    });
  }

 private:
  template <class T>
  auto kernel() const -> void (*)(Params<Op>) {
    if constexpr (Op::kScalarOnly) {
      return row_kernel<Op, T, Form::kScalar>;
    } else {
      if constexpr (Op::kTensors > 1) {
        if (form_ == Form::kMixed) return row_kernel<Op, T, Form::kMixed>;
      }
      return form_ == Form::kScalar ? row_kernel<Op, T, Form::kScalar> : row_kernel<Op, T, Form::kVector>;
    }
  }

  const char* find_obstacle() const {
    if (whole_.columns() % width_ != 0) return "a row is not a multiple of 16 bytes";
    const int threads = is_uniform() ? kMaxThreads<Form::kVector> : kMaxThreads<Form::kMixed>;
    if (whole_.columns() > threads * kChunksPerThread * width_) return "a row does not fit in registers";
    for (int i = 0; i < Op::kTensors; ++i) {
      if (i > 0 && views_[i].stride(0) == 0) continue;
      if (views_[i].stride(0) != 1) return "a tensor's last axis is strided";
      if (!views_[i].rows_aligned(width_)) return "a tensor's rows are not aligned to 16 bytes";
    }
    return nullptr;
  }

  bool is_uniform() const {
    return std::all_of(views_.begin(), views_.end(),
                       [&](const View& view) { return view.dtype == views_[0].dtype && view.stride(0) == 1; });
  }

  dim3 block_shape() const {
    const int64_t per_thread = form_ == Form::kScalar ? 8 : kChunksPerThread * width_;
    const int64_t wanted = std::min<int64_t>(ceil_div(whole_.columns(), per_thread), kMaxBlockThreads);
    const auto threads = static_cast<int>(wanted > kWarp ? round_up(wanted, kWarp) : next_power_of_two(wanted));
    return dim3(threads, std::max(1, kSharedBlockThreads / threads));
  }

  View whole_;
  std::array<View, Op::kTensors> views_;
  Op op_;
  int width_;
  const char* obstacle_;
  Form form_;
};

}  // namespace ck::rowwise
