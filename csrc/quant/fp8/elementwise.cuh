// The elementwise kernel that conversions of contiguous tensors share.
#pragma once

#include <algorithm>

#include "core/integer.h"
#include "core/pack.cuh"
#include "core/view.h"

namespace ck::fp8 {

// On Hopper, tiles twice as large are 1 to 4% slower.
constexpr int kThreads = 128;
constexpr int kChunksPerThread = 2;

// Op names its In and Out types. Its `prepare()` runs once per thread and returns the map from Floats to Floats.
template <class Op>
struct Params {
  static constexpr int kWidth = std::min(kVectorWidth<typename Op::In>, kVectorWidth<typename Op::Out>);
  static constexpr int kTile = kThreads * kChunksPerThread * kWidth;

  const typename Op::In* source;
  typename Op::Out* target;
  int64_t count;
  bool aligned;
  Op op;
};

template <class Op>
__global__ void __launch_bounds__(kThreads) convert_kernel(const Params<Op> params) {
  constexpr int kWidth = Params<Op>::kWidth, kTile = Params<Op>::kTile;
  const int64_t first = int64_t{blockIdx.x} * kTile, remaining = params.count - first;
  const auto* const source = params.source + first;
  auto* const target = params.target + first;
  if (params.aligned && remaining >= kTile) {
    Pack<typename Op::In, kWidth> packs[kChunksPerThread];
#pragma unroll
    for (int i = 0; i < kChunksPerThread; ++i) {
      packs[i] = Pack<typename Op::In, kWidth>::load(source + (i * kThreads + threadIdx.x) * kWidth);
    }
    const auto map = params.op.prepare();
#pragma unroll
    for (int i = 0; i < kChunksPerThread; ++i) {
      store_floats(target + (i * kThreads + threadIdx.x) * kWidth, map(packs[i].to_floats()));
    }
  } else {
    const auto map = params.op.prepare();
    const int end = remaining < kTile ? static_cast<int>(remaining) : kTile;
    // Element by element, a last tile would take longer than all the others together on a small tensor.
    const int whole = params.aligned ? end / kWidth * kWidth : 0;
    for (int i = threadIdx.x * kWidth; i < whole; i += kThreads * kWidth) {
      store_floats(target + i, map(load_floats<kWidth>(source + i)));
    }
    for (int i = whole + threadIdx.x; i < end; i += kThreads) store_floats(target + i, map(load_floats<1>(source + i)));
  }
}

template <class Op>
class Launch {
 public:
  Launch(const View& source, const View& target, const Op& op)
      : params_{static_cast<const typename Op::In*>(source.data), static_cast<typename Op::Out*>(target.data),
                source.numel(), is_aligned(source) && is_aligned(target), op} {}

  Plan plan() const {
    if (params_.aligned) return {"simt", "vector"};
    return {"simt", "scalar", "vector", "a tensor is not aligned to 16 bytes"};
  }

  void operator()(Stream stream) const {
    if (params_.count == 0) return;
    launch(convert_kernel<Op>, ceil_div(params_.count, Params<Op>::kTile), dim3(kThreads), stream, params_);
  }

 private:
  static bool is_aligned(const View& view) {
    return reinterpret_cast<uintptr_t>(view.data) % (Params<Op>::kWidth * info(view.dtype).bytes) == 0;
  }

  Params<Op> params_;
};

}  // namespace ck::fp8
