// Joins the parts of each row. Neighbouring lanes share a run of channels, and each takes a few of the parts.
#include <algorithm>

#include "core/integer.h"
#include "core/reduce.cuh"
#include "decoding/parts.cuh"

namespace ck::decoding {
namespace {

constexpr int kThreads = 128, kRun = Heads::kRun, kAtOnce = 4;

struct Params {
  Parts parts;
  AnyFloats out;  // (batch, steps, heads * channels)
  float* lse;
  int lane_bits, run_bits;
  int64_t rows;
};

__global__ void __launch_bounds__(kThreads) join_kernel(const Params params) {
  const Parts& parts = params.parts;
  const int64_t run = (int64_t{blockIdx.x} * kThreads + threadIdx.x) >> params.lane_bits, row = run >> params.run_bits;
  const int lanes = 1 << params.lane_bits, lane = threadIdx.x & (lanes - 1);
  const int channel = (run & ((1 << params.run_bits) - 1)) * kRun;
  const int splits = row < params.rows && channel < parts.channels ? parts.splits : 0;

  Weighted own;
#pragma unroll 1
  for (int first = lane; first < splits; first += kAtOnce * lanes) {
    float2 scales[kAtOnce];
    Floats<kRun> sums[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int64_t part = row * splits + min(first + i * lanes, splits - 1);
      scales[i] = parts.scales[part], sums[i] = load_floats<kRun>(parts.sums + part * parts.channels + channel);
    }
    float peak = own.peak;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) peak = fmaxf(peak, scales[i].x);
    own.raise_peak(peak);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * lanes < splits && scales[i].y != 0) own.add(scales[i].x, sums[i], scales[i].y);
    }
  }
  own.raise_peak(reduce_lanes(own.peak, lanes, [](float a, float b) { return fmaxf(a, b); }));
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) {
    own.total += shuffle_xor(own.total, distance);
    own.sums = make_floats<kRun>([&](int j) { return own.sums[j] + shuffle_xor(own.sums[j], distance); });
  }
  if (lane || !splits) return;

  const uint32_t step = static_cast<uint32_t>(row) % parts.steps, head = static_cast<uint32_t>(row) / parts.steps;
  const int64_t place = (int64_t{head / parts.heads} * parts.steps + step) * parts.heads + head % parts.heads;
  params.out.store(place * parts.channels + channel, own.mean());
  if (channel == 0) params.lse[row] = (own.peak + log2f(own.total)) / kLog2E;
}

struct Launch {
  Params params;

  Plan plan() const { return kFollowUp; }
  void operator()(Stream stream) const {
    launch(join_kernel, ceil_div(params.rows << params.run_bits << params.lane_bits, kThreads), kThreads, stream,
           params);
  }
};

void join_parts(Call& call) {
  const Parts parts = Parts::read(call);
  const Tensor out = call.tensor("out").floats().packed().aligned(kVectorBytes);
  out.shape_is({parts.batch, parts.steps, int64_t{parts.heads} * parts.channels});
  const Tensor lse = read_packed(call, "lse", DType::kFloat32, {parts.batch, parts.heads, parts.steps});
  const int lane_bits = ceil_log2(std::min<int64_t>(ceil_div(parts.splits, kAtOnce), kWarp));
  call.run(Launch{
      {parts, {out.data, out.dtype}, lse.as<float>(), lane_bits, ceil_log2(parts.channels / kRun), lse.numel()}});
}

const Binding kBinding("join_parts", join_parts);

}  // namespace
}  // namespace ck::decoding
