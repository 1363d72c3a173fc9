// Rotates and encodes a W4A8 weight. A block takes one row, and goes over it twice: the codes depend on the row's
// scale, which depends on the scales of all its groups. The second time, the row comes from the cache.
#pragma once

#include "w4a8/modes.cuh"
#include "w4a8/rotate.cuh"

namespace ck::w4a8 {

constexpr int kMaxEncodeThreads = 256;
// Between the passes, each run or smaller group keeps its scale in shared memory.
constexpr int kMaxScalesInRow = 4096;

struct EncodeParams {
  AnyFloats weight;
  int64_t row_stride;
  Stored out;
  int rotation;
  bool scale_search;
  bool stochastic;
  uint32_t noise_key;
};

// The dtypes share one copy of the rotation, which is most of the kernel's code.
CK_DEVICE Run rotated_run(const AnyFloats& weight, int64_t offset, bool exists, int rotation) {
  const auto by_dtype = [&](auto step) {
    return weight.dtype == DType::kBFloat16  ? step(BFloat16{})
           : weight.dtype == DType::kFloat16 ? step(Float16{})
                                             : step(0.0f);
  };
  const Run values = exists ? weight.load<kRun>(offset) : Run{};
  const float peak = peak_of(values);
  const bool guarded = by_dtype([&](auto element) { return may_overflow<decltype(element)>(peak); });
  const Run turned = rotated(values, rotation, guarded, FLT_MAX);
  return by_dtype([&](auto element) { return round_in_range<decltype(element)>(turned, guarded ? FLT_MAX : 0.0f); });
}

// Hands `body` each run of the block's row. The lanes of the last warp that lie past the row get zeros.
template <class Body>
CK_DEVICE void for_each_run(const EncodeParams& params, Body body) {
#pragma unroll 1
  for (uint32_t run = threadIdx.x; run / kWarp * kWarp < params.out.runs; run += blockDim.x) {
    const bool exists = run < params.out.runs;
    body(run, exists, rotated_run(params.weight, blockIdx.x * params.row_stride + run * kRun, exists, params.rotation));
  }
}

// N is the group size, or kRun for the larger powers of two up to a warp's columns.
template <class Mode, int N>
__global__ void __launch_bounds__(kMaxEncodeThreads, 2) encode_kernel(const EncodeParams params) {
  constexpr int kParts = kRun / N;
  constexpr int kMaxLevels = 16;
  const Stored& out = params.out;
  const uint32_t row = blockIdx.x;
  const int lanes = out.group_size / N;
  const auto group_of = [&](const Run& values, int part) {
    return Group<N>{make_floats<N>([&](int i) { return values[part * N + i]; }), lanes};
  };

  __shared__ float sigmas[kMaxScalesInRow];
  __shared__ float table[2 * kMaxLevels];
  const Options options{table, table + kMaxLevels, params.scale_search, out.s_rel.is_fp8};
  if (out.codebook) {
    const uint32_t level = threadIdx.x, count = 1 << Mode::kBits;
    if (level < count) table[level] = out.codebook[level];
    if (level + 1 < count) table[kMaxLevels + level] = 0.5f * (out.codebook[level] + out.codebook[level + 1]);
    __syncthreads();
  }

  float peak = 0.0f;
  for_each_run(params, [&](uint32_t run, bool exists, const Run& values) {
    // NaN if any value is not finite, and otherwise zero.
    float poison = 0.0f;
#pragma unroll
    for (int i = 0; i < kRun; ++i) poison = fmaf(values[i], 0.0f, poison);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const Fit fit = Mode::fit(group_of(values, part), options);
      sigmas[run * kParts + part] = fit.sigma;
      if (exists) peak = MaxMagnitude{}(peak, magnitude(fminf(fit.top_level * fit.sigma, FLT_MAX) + poison));
    }
  });
  const float s_channel = MaxMagnitude{}(RowReducer{}(peak, MaxMagnitude{}) / kLargestStep, kMinScale);
  if (threadIdx.x == 0) out.s_channel[row] = s_channel;
  // A row with NaN or infinity has NaN as its scale, and zeros for all the rest.
  const bool is_finite = s_channel == s_channel;

  const FloatDivisor step(s_channel);
  const int lane_bits = 31 - __clz(lanes);
  for_each_run(params, [&](uint32_t run, bool exists, const Run& values) {
    Codes<Mode::kBits> codes;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const float sigma = sigmas[run * kParts + part];
      Scales scales{sigma, step, out.s_rel.rounded(fminf(sigma / s_channel, FLT_MAX)), 0.0f};
      const auto emit = [&](int i, uint32_t code) { codes.set(part * N + i, code); };
      const Group<N> group = group_of(values, part);
      Mode::prepare(group, options, scales);
      if (params.stochastic) {
        Mode::encode(group, options, scales, AtRandom{{params.noise_key, row}, run * kRun + part * N}, emit);
      } else {
        Mode::encode(group, options, scales, ToNearest{}, emit);
      }
      if (exists && (run & (lanes - 1)) == 0) {
        const uint32_t number = (run * kParts + part) >> lane_bits;
        out.s_rel.store(out.scale_index(row, number), is_finite ? scales.s_rel : 0.0f);
        if constexpr (std::is_same_v<Mode, Offset>) {
          const float limit = out.correction.dtype == DType::kFloat16    ? Format<Float16>::kMax
                              : out.correction.dtype == DType::kBFloat16 ? Format<BFloat16>::kMax
                                                                         : FLT_MAX;
          const float offset = fminf(fmaxf(Offset::correction(scales), -limit), limit);
          out.correction.store(out.correction_index(row, number), Floats<1>{is_finite ? offset : 0.0f});
        }
      }
    }
    if (exists) (is_finite ? codes : Codes<Mode::kBits>{}).store(out.row_codes(row), out.runs, run);
  });
}

}  // namespace ck::w4a8
