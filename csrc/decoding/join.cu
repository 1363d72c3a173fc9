// Joins the parts of each row, and any earlier result. A thread has one channel.
#include "core/integer.h"
#include "decoding/parts.cuh"

namespace ck::decoding {
namespace {

// `out` may be `earlier` itself. Both are (batch, steps, heads * channels).
struct Params {
  Parts parts;
  AnyFloats earlier, earlier_lse, out, lse;
};

__global__ void __launch_bounds__(kMaxChannels) join_kernel(const Params params) {
  const Parts& parts = params.parts;
  if (static_cast<int>(threadIdx.x) >= parts.channels) return;
  const int64_t row = blockIdx.x;
  const unsigned step = blockIdx.x % parts.steps, head = blockIdx.x / parts.steps;
  const int64_t place =
      ((int64_t{head / parts.heads} * parts.steps + step) * parts.heads + head % parts.heads) * parts.channels +
      threadIdx.x;
  const float2* const scales = parts.scales + row * parts.splits;
  const float* const sums = parts.sums + row * parts.splits * parts.channels + threadIdx.x;
  const float earlier_peak = params.earlier.data ? params.earlier_lse.at(row) * kLog2E : -INFINITY;
  float peak = fmaxf(earlier_peak, -FLT_MAX);
#pragma unroll 8
  for (int split = 0; split < parts.splits; ++split) peak = fmaxf(peak, scales[split].x);
  float total = power_of_two(earlier_peak - peak), sum = params.earlier.data ? total * params.earlier.at(place) : 0;
#pragma unroll 8
  for (int split = 0; split < parts.splits; ++split) {
    const float weight = power_of_two(scales[split].x - peak);
    const float own = scales[split].y == 0 ? 0 : sums[split * parts.channels];
    total = fmaf(weight, scales[split].y, total), sum = fmaf(weight, own, sum);
  }
  params.out.set(place, total == 0 ? 0 : sum / total);
  if (params.lse.data && threadIdx.x == 0) params.lse.set(row, (peak + log2f(total)) / kLog2E);
}

struct Launch {
  Params params;

  Plan plan() const { return kFollowUp; }
  void operator()(Stream stream) const {
    const Parts& parts = params.parts;
    launch(join_kernel, parts.batch * parts.heads * parts.steps, static_cast<unsigned>(round_up(parts.channels, kWarp)),
           stream, params);
  }
};

void join_parts(Call& call) {
  Params params = {};
  const Parts& parts = params.parts = Parts::read(call);
  const int64_t width = int64_t{parts.heads} * parts.channels;
  params.earlier = read_optional_floats(call, "earlier", {parts.batch, parts.steps, width});
  params.earlier_lse = (params.earlier.data ? read_floats : read_optional_floats)(
      call, "earlier_lse", {parts.batch, parts.heads, parts.steps});
  params.out = read_floats(call, "out", {parts.batch, parts.steps, width});
  params.lse = read_optional_floats(call, "lse", {parts.batch, parts.heads, parts.steps});
  call.run(Launch{params});
}

const Binding kBinding("join_parts", join_parts);

}  // namespace
}  // namespace ck::decoding
