// Decodes W4A8 weights: to the INT8 steps that the linear op multiplies by, or to floats without the rotation.
#pragma once

#include "core/rotation.cuh"
#include "w4a8/format.cuh"

namespace ck::w4a8 {

constexpr int kDecodeThreads = 256;

struct DecodeParams {
  Stored weight;
  IndexDivisor runs_per_row;
  IndexDivisor runs_per_group;  // 1 where a run has several groups
  int rotation;
  void* out;
};

// For fewer than 2^31 runs. INT8 has no NaN, so there a NaN factor is reported by writing it over the row's s_channel.
template <int kBits, class Out>
__global__ void __launch_bounds__(kDecodeThreads) decode_kernel(const DecodeParams params) {
  constexpr int kQuads = kRun / 4;
  constexpr bool kToSteps = std::is_same_v<Out, int8_t>;
  const Stored& weight = params.weight;
  const uint32_t index = blockIdx.x * kDecodeThreads + threadIdx.x;
  // Threads past the end decode the first run, since the rotation needs whole warps.
  const bool exists = index < weight.rows * weight.runs;
  uint32_t row = exists ? index : 0;
  const uint32_t run = params.runs_per_row.split(row);
  const auto codes = Codes<kBits>::load(weight.row_codes(row), weight.runs, run);

  const auto per_quad = [&](auto of_group) {
    if (kBits == 4 && weight.group_size < kRun) {
      return make_floats<kQuads>([&](int quad) { return of_group((run * kQuads + quad) >> (weight.group_size / 8)); });
    }
    uint32_t group = run;
    params.runs_per_group.split(group);
    const float value = of_group(group);
    return make_floats<kQuads>([&](int) { return value; });
  };
  const auto s_rel = per_quad([&](uint32_t group) { return weight.s_rel.load(weight.scale_index(row, group)); });
  float s_channel = kToSteps ? 0.0f : weight.s_channel[row];

  __shared__ float levels[1 << kBits];
  if (threadIdx.x < (1 << kBits)) {
    const int uniform = static_cast<int>(threadIdx.x) - (1 << (kBits - 1));
    levels[threadIdx.x] = weight.codebook ? weight.codebook[threadIdx.x] : static_cast<float>(uniform);
  }
  __syncthreads();

  Run values = make_floats<kRun>([&](int i) { return to_steps(levels[codes.get(i)], s_rel[i / 4]); });
  const float any_nan = fabsf(s_rel[0]) + fabsf(s_rel[1]) + fabsf(s_rel[2]) + fabsf(s_rel[3]);
  if constexpr (kToSteps) {
    if (any_nan != any_nan) weight.s_channel[row] = any_nan;
  } else {
    if (any_nan != any_nan) s_channel = any_nan;
    values = make_floats<kRun>([&](int i) { return unfused_product(values[i], s_channel); });
    if (kBits == 4 && weight.correction.data) {
      const auto offsets =
          per_quad([&](uint32_t group) { return weight.correction.at(weight.correction_index(row, group)); });
      values = make_floats<kRun>([&](int i) { return values[i] + offsets[i / 4]; });
    }
    values = round_in_range<Out>(values);
    rotate(values, params.rotation);
    values = saturate<Out>(values);
  }
  if (exists) store_floats(static_cast<Out*>(params.out) + int64_t{index} * kRun, values);
}

}  // namespace ck::w4a8
