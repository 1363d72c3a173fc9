// DeltaNet's short convolution, immediate or deferred. A thread has one channel of one token.
#include <algorithm>

#include "core/exponential.cuh"
#include "core/integer.h"
#include "decoding/control.cuh"

namespace ck::decoding {
namespace {

constexpr int kMaxTokens = 8, kTapsAtOnce = 4;

struct Params {
  Control control;
  AnyFloats proj, state, weight, bias, mixed, proj_buf, snapshots;
  int64_t count;
  int steps, channels, kept;
};

struct Channel {
  const Params& params;
  int64_t item, batch, channel;
  int half, pending;

  CK_DEVICE int64_t buffered(int in_half, int row) const {
    return in_half * params.count * kSlots + (batch * kSlots + row) * params.channels + channel;
  }

  // Rows count from 0. Back from -1 come the accepted rows of the step before, and then those of the state.
  CK_DEVICE AnyFloats source(int row) const {
    return row >= 0 ? params.proj : row + pending >= 0 ? params.proj_buf : params.state;
  }
  CK_DEVICE int64_t offset(int row) const {
    if (row >= 0) return (batch * params.steps + row) * params.channels + channel;
    return row + pending >= 0 ? buffered(1 - half, params.control.accepted(row + pending))
                              : (item + 1) * params.kept + row + pending;
  }
  CK_DEVICE float input(int row) const { return source(row).at(offset(row)); }

  CK_DEVICE void convolve(int step) const {
    const int kept = params.kept, steps = params.steps;
    const uint32_t bias = params.bias.data ? params.bias.load_bits(channel) : 0;
    float sum = 0;
#pragma unroll 1
    for (int last = kept, row = step; last >= 0; last -= kTapsAtOnce) {
      uint32_t inputs[kTapsAtOnce], weights[kTapsAtOnce];
      int rows[kTapsAtOnce];
#pragma unroll
      for (int i = 0; i < kTapsAtOnce; ++i) {
        weights[i] = params.weight.load_bits(channel * (kept + 1) + max(last - i, 0));
        inputs[i] = source(row).load_bits(offset(row)), rows[i] = row;
        if (last - i > 0) row = params.control.before(row, steps);
      }
#pragma unroll
      for (int i = 0; i < kTapsAtOnce; ++i) {
        const float x = source(rows[i]).from_bits(inputs[i]);
        if (i <= last) sum = fmaf(params.weight.from_bits(weights[i]), x, sum);
        if (params.snapshots.data && i < last && step < steps - 1)
          params.snapshots.set((step * params.count + item) * kept + last - i - 1, x);
      }
    }
    const bool is_deferred = params.control.words;
    params.mixed.set((half * params.count + item) * (is_deferred ? kSlots : steps) + step,
                     silu(sum + params.bias.from_bits(bias)));
    if (is_deferred) params.proj_buf.set(buffered(half, step), input(step));
  }
};

__global__ void __launch_bounds__(kWarp* kMaxTokens, 4) convolve_kernel(const Params params) {
  const int64_t item = int64_t{blockIdx.x} * kWarp + threadIdx.x;
  const bool exists = item < params.count;
  const Control& control = params.control;
  const Channel own = {params,           item, item / params.channels, item % params.channels, control.own_half(),
                       control.pending()};
#pragma unroll 1
  for (int step = threadIdx.y; exists && step < params.steps; step += blockDim.y) own.convolve(step);
  // The state moves towards its start, so a turn reads nothing that an earlier one wrote.
#pragma unroll 1
  for (int first = 0; first < params.kept; first += blockDim.y) {
    const int i = first + threadIdx.y;
    const float x = exists && i < params.kept ? own.input(i - params.kept + (control.words ? 0 : params.steps)) : 0;
    __syncthreads();
    if (exists && i < params.kept) params.state.set(item * params.kept + i, x);
  }
}

struct Launch {
  Params params;

  Plan plan() const { return {"simt", "convolve"}; }
  void operator()(Stream stream) const {
    const dim3 threads(kWarp, std::min(std::max(params.steps, params.kept), kMaxTokens));
    if (params.count) launch(convolve_kernel, ceil_div(params.count, kWarp), threads, stream, params);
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
