// Extends an earlier result by the keys of the step itself. A warp has one row, and a lane a run of its channels.
#include "core/integer.h"
#include "core/reduce.cuh"
#include "decoding/parts.cuh"

namespace ck::decoding {
namespace {

constexpr int kWarps = 4, kRun = Heads::kRun, kAtOnce = 4;

// `merged` may be `earlier` itself. Both are (batch, steps, heads * channels).
struct Params {
  Heads q, k, v;
  AnyFloats earlier, earlier_lse, merged;
  const uint32_t* mask;  // none: a chain
  uint32_t rows, heads, group, steps;
  int channels;
  float scale;
};

template <class T>
__global__ void __launch_bounds__(kWarps* kWarp) merge_kernel(const Params params) {
  const uint32_t own_row = blockIdx.x * kWarps + threadIdx.x / kWarp, row = min(own_row, params.rows - 1);
  const int step = row % params.steps, head = row / params.steps % params.heads,
            batch = row / params.steps / params.heads;
  const bool has_channels = static_cast<int>(threadIdx.x % kWarp * kRun) < params.channels;
  const int channel = has_channels ? threadIdx.x % kWarp * kRun : 0, end = params.mask ? params.steps : step + 1;
  const auto load = [&](const Heads& source, int head, int row) {
    return Pack<T, kRun>::load(static_cast<const T*>(source.data) + source.offset(batch, head, row) + channel);
  };
  const Pack<T, kRun> stored_query = load(params.q, head, step);
  const uint32_t mask = params.mask ? params.mask[step] : ~0u, earlier_lse = params.earlier_lse.load_bits(row);

  Weighted own;
#pragma unroll 1
  for (int first = 0; first < end; first += kAtOnce) {
    Pack<T, kRun> keys[kAtOnce], values[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      keys[i] = load(params.k, head / params.group, min(first + i, end - 1));
      values[i] = load(params.v, head / params.group, min(first + i, end - 1));
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const Floats<kRun> query = stored_query.decode(), key = keys[i].decode();
      float score = 0;
#pragma unroll
      for (int j = 0; j < kRun; ++j) score = fmaf(query[j], key[j], score);
      score = reduce_lanes(has_channels ? score : 0, kWarp, Sum{}) * params.scale;
      if (first + i < end && mask >> (first + i) % 32 & 1) own.meet(score, values[i].decode());
    }
  }
  if (!has_channels || own_row != row) return;
  const int64_t place = ((int64_t{batch} * params.steps + step) * params.heads + head) * params.channels + channel;
  own.meet(params.earlier_lse.from_bits(earlier_lse) * kLog2E, params.earlier.load<kRun>(place));
  params.merged.store(place, own.mean());
}

struct Launch {
  Params params;
  DType dtype;

  Plan plan() const { return {"simt", "own_keys"}; }
  void operator()(Stream stream) const {
    with_float_type(dtype, [&](auto element) {
      launch(merge_kernel<decltype(element)>, ceil_div(params.rows, kWarps), kWarps * kWarp, stream, params);
    });
  }
};

void merge_own_keys(Call& call) {
  const Tensor q = read_with_rank(call, "q", 4).floats();
  q.require(q.numel() > 0 && q.columns() <= kMaxChannels, "must not be empty, nor have more than 256 channels");
  const int64_t batch = q.extent(3), heads = q.extent(2), steps = q.extent(1), channels = q.columns();
  const Tensor k = read_with_rank(call, "k", 4).dtype_is(q.dtype);
  k.shape_is({batch, k.extent(2), steps, channels})
      .require(k.extent(2) > 0 && heads % k.extent(2) == 0, "its heads must divide those of q");
  Params params = {};
  params.q = Heads::of(q), params.k = Heads::of(k);
  params.v = Heads::of(call.tensor("v").dtype_is(q.dtype).shaped_like(k));
  if (!call.skip_none()) {
    params.mask =
        read_packed(call, "mask", DType::kInt32, {steps}).require(steps <= 32, "has bits for 32 rows").as<uint32_t>();
  }
  const auto read_result = [&](const char* name) {
    const Tensor rows = call.tensor(name).floats().shape_is({batch, steps, heads * channels});
    return AnyFloats{rows.packed().aligned(kVectorBytes).data, rows.dtype};
  };
  params.earlier = read_result("earlier");
  params.earlier_lse = read_floats(call, "earlier_lse", {batch, heads, steps});
  params.merged = read_result("merged");
  params.rows = static_cast<uint32_t>(q.rows()), params.heads = static_cast<uint32_t>(heads);
  params.group = static_cast<uint32_t>(heads / k.extent(2)), params.steps = static_cast<uint32_t>(steps);
  params.channels = static_cast<int>(channels), params.scale = kLog2E / sqrtf(static_cast<float>(channels));
  call.run(Launch{params, q.dtype});
}

const Binding kBinding("merge_own_keys", merge_own_keys);

}  // namespace
}  // namespace ck::decoding
