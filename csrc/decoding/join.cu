// Joins the parts of each row. Neighbouring lanes share a run of channels, and each takes a few of the parts.
#include <algorithm>

#include "core/integer.h"
#include "core/reduce.cuh"
#include "decoding/parts.cuh"

namespace ck::decoding {
namespace {

constexpr int kThreads = 128, kRun = Heads::kRun, kAtOnce = 4, kFewElements = 1 << 13;

struct Params {
  Parts parts;
  Results results;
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
    Floats<kRun> sums[kAtOnce] = {};
    const int64_t part = row * splits + first;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      scales[i] = first + i * lanes < splits ? parts.scales[part + i * lanes] : make_float2(-FLT_MAX, 0);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (scales[i].y != 0) sums[i] = load_floats<kRun>(parts.sums + (part + i * lanes) * parts.channels + channel);
    }
    float peak = own.peak;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) peak = fmaxf(peak, scales[i].x);
    own.raise_peak(peak);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) own.add(scales[i].x, sums[i], scales[i].y);
  }
  own.raise_peak(reduce_lanes(own.peak, lanes, [](float a, float b) { return fmaxf(a, b); }));
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) {
    own.total += shuffle_xor(own.total, distance);
    own.sums = make_floats<kRun>([&](int j) { return own.sums[j] + shuffle_xor(own.sums[j], distance); });
  }
  if (lane || !splits) return;
  params.results.out.store(Results::offset(parts, row) + channel, own.mean());
  if (channel == 0) params.results.set_lse(row, own.peak, own.total);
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
  const Results results = Results::read(call, parts);
  const int64_t rows = parts.batch * parts.heads * parts.steps;
  // With fewer lanes to a run, a warp reads whole lines.
  const int most_lanes = rows * parts.channels > kFewElements ? kWarp / 4 : kWarp;
  const int lane_bits = ceil_log2(std::min<int64_t>(ceil_div(parts.splits, kAtOnce), most_lanes));
  call.run(Launch{{parts, results, lane_bits, ceil_log2(parts.channels / kRun), rows}});
}

const Binding kBinding("join_parts", join_parts);

}  // namespace
}  // namespace ck::decoding
