// DeltaNet's short convolution, immediate or deferred. A thread has one channel of one batch item.
#include "core/exponential.cuh"
#include "core/integer.h"
#include "decoding/control.cuh"

namespace ck::decoding {
namespace {

constexpr int kThreads = 64;

struct Params {
  Control control;
  AnyFloats proj, state, weight, bias, mixed, proj_buf, snapshots;
  int64_t count;
  int steps, channels, kept;
};

__global__ void __launch_bounds__(kThreads, 1) convolve_kernel(const Params params) {
  const int64_t item = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (item >= params.count) return;
  const Control& control = params.control;
  const int steps = params.steps, kept = params.kept, half = control.own_half(), pending = control.pending();
  const int64_t batch = item / params.channels, channel = item % params.channels, state = item * kept;
  const auto input = [&](int row) {
    return row < 0 ? params.state.at(state + kept + row)
                   : params.proj.at((batch * steps + row) * params.channels + channel);
  };
  const auto buffered = [&](int in_half, int row) {
    return in_half * params.count * kSlots + (batch * kSlots + row) * params.channels + channel;
  };

#pragma unroll 1
  for (int i = 0; i < kept && pending; ++i) {
    const int row = i + pending - kept;
    params.state.set(state + i, row < 0 ? input(row) : params.proj_buf.at(buffered(1 - half, control.accepted(row))));
  }
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    float sum = params.bias.data ? params.bias.at(channel) : 0;
#pragma unroll 1
    for (int tap = kept, row = step; tap >= 0; --tap, row = control.before(row, steps)) {
      const float x = input(row);
      sum = fmaf(params.weight.at(channel * (kept + 1) + tap), x, sum);
      if (params.snapshots.data && tap > 0 && step < steps - 1)
        params.snapshots.set(step * params.count * kept + state + tap - 1, x);
    }
    params.mixed.set((half * params.count + item) * (control.words ? kSlots : steps) + step, silu(sum));
    if (control.words) params.proj_buf.set(buffered(half, step), input(step));
  }
#pragma unroll 1
  for (int i = 0; i < kept && !control.words; ++i) params.state.set(state + i, input(i + steps - kept));
}

struct Launch {
  Params params;

  Plan plan() const { return {"simt", "convolve"}; }
  void operator()(Stream stream) const {
    if (params.count) launch(convolve_kernel, ceil_div(params.count, kThreads), kThreads, stream, params);
  }
};

void convolve_tokens(Call& call) {
  const Tensor proj = read_with_rank(call, "proj", 3).floats().packed(),
               state = call.tensor("conv_state").floats().has_rows().packed();
  const int64_t batch = proj.extent(2), steps = proj.extent(1), channels = proj.columns(), kept = state.columns();
  state.shape_is({batch, channels, kept});
  Params params = {};
  params.proj = {proj.data, proj.dtype}, params.state = {state.data, state.dtype};
  params.weight = read_floats(call, "conv_w", {channels, kept + 1});
  params.bias = read_optional_floats(call, "conv_b", {channels});
  params.control = Control::read(call);
  proj.require(steps >= 1 && (steps <= kSlots || !params.control.words),
               "must have a token, and at most 16 if deferred");
  if (params.control.words) {
    params.mixed = read_floats(call, "qkv_buf", {2, batch, channels, kSlots});
    params.proj_buf = read_floats(call, "proj_buf", {2, batch, kSlots, channels});
  } else {
    params.mixed = read_floats(call, "mixed", {batch, channels, steps});
    params.snapshots = read_optional_floats(call, "snapshots", {steps - 1, batch, channels, kept});
  }
  params.count = batch * channels;
  params.steps = static_cast<int>(steps), params.channels = static_cast<int>(channels),
  params.kept = static_cast<int>(kept);
  call.run(Launch{params});
}

const Binding kBinding("convolve_tokens", convolve_tokens);

}  // namespace
}  // namespace ck::decoding
