// Decodes W4A8 weights: to the INT8 steps that the linear op multiplies by, or to floats without the rotation.
#pragma once

#include "w4a8/rotate.cuh"

namespace ck::w4a8 {

constexpr int kDecodeThreads = 128;
// A thread takes the same run of several rows, which share its index arithmetic and keep its loads in flight together.
constexpr int kRowsPerThread = 4;

struct DecodeParams {
  Stored weight;
  IndexDivisor runs_per_row;
  IndexDivisor runs_per_group;  // 1 where a run has several groups
  int rotation;
  void* out;
};

// `steps` are not rounded yet. All lanes of the warp take part.
template <class T, int kGroups>
CK_DEVICE Run to_weights(const Run& steps, float s_channel, bool corrected, const Floats<kGroups>& offsets,
                         int rotation) {
  const bool guarded = may_overflow<T>(kLargestStep * fabsf(s_channel) + peak_of(offsets));
  Run values = make_floats<kRun>([&](int i) { return unfused_product(nearest_integer(steps[i]), s_channel); });
  if (corrected) values = make_floats<kRun>([&](int i) { return values[i] + offsets[i * kGroups / kRun]; });
  if (!guarded) {
    values = round_to<T>(values);
  } else {
    values = make_floats<kRun>([&](int i) {
      const bool is_finite = fabsf(s_channel) <= FLT_MAX && fabsf(offsets[i * kGroups / kRun]) <= FLT_MAX;
      return is_finite ? clamp_magnitude(values[i], FLT_MAX) : values[i];
    });
    values = round_in_range<T>(values, FLT_MAX);
  }
  return rotated(values, rotation, guarded, Format<T>::kMax);
}

// A 16-byte store fills half of a 32-byte sector of the cache. So two lanes with consecutive runs trade halves, and
// fill a sector of the one and then a sector of the other. All lanes of the warp take part.
template <class T>
CK_DEVICE void store_in_pairs(T* own, const Pack<T, kRun>& pack, bool exists) {
  constexpr int kHalf = kVectorWidth<T>, kHalfWords = kVectorBytes / 4;
  const bool is_odd = threadIdx.x % 2;
  T* const start = is_odd ? own - kRun + kHalf : own;
#pragma unroll
  for (int sector = 0; sector < kRun / (2 * kHalf); ++sector) {
    Pack<T, kHalf> of_even, of_odd;
#pragma unroll
    for (int i = 0; i < kHalfWords; ++i) {
      const uint32_t low = pack.words[2 * sector * kHalfWords + i],
                     high = pack.words[(2 * sector + 1) * kHalfWords + i];
      const uint32_t traded = __float_as_uint(shuffle_xor(__uint_as_float(is_odd ? low : high), 1));
      of_even.words[i] = is_odd ? traded : low;
      of_odd.words[i] = is_odd ? high : traded;
    }
    if (exists) {
      of_even.store(start + 2 * sector * kHalf);
      of_odd.store(start + 2 * sector * kHalf + kRun);
    }
  }
}

// For fewer than 2^31 runs. A run has kGroups factors: 1, or 4 for groups of 4 and 8 columns.
// INT8 has no NaN, so there a NaN factor is reported by writing it over the row's s_channel.
template <int kBits, int kGroups, class Out>
__global__ void __launch_bounds__(kDecodeThreads, 4) decode_kernel(const DecodeParams params) {
  constexpr bool kToSteps = std::is_same_v<Out, int8_t>;
  const Stored& weight = params.weight;
  uint32_t top = blockIdx.x * kDecodeThreads + threadIdx.x;
  const uint32_t run = params.runs_per_row.split(top);
  top *= kRowsPerThread;
  // Rows past the end decode the last one, since the rotation needs whole warps.
  const auto row_at = [&](int step) { return min(top + step, weight.rows - 1); };
  const auto group_at = [&](int part) { return weight.group_of<kGroups>(run, part, params.runs_per_group); };

  Codes<kBits> codes[kRowsPerThread];
  uint32_t factors[kRowsPerThread][kGroups];
  float s_channels[kRowsPerThread];
#pragma unroll
  for (int step = 0; step < kRowsPerThread; ++step) {
    const uint32_t row = row_at(step);
    codes[step] = Codes<kBits>::load(weight.row_codes(row), weight.runs, run);
    s_channels[step] = kToSteps ? 0.0f : weight.s_channel[row];
#pragma unroll
    for (int part = 0; part < kGroups; ++part) {
      factors[step][part] = weight.s_rel.load_bits(weight.scale_index(row, group_at(part)));
    }
  }

  __shared__ float levels[1 << kBits];
  weight.fill_levels<kBits>(levels);

#pragma unroll
  for (int step = 0; step < kRowsPerThread; ++step) {
    const uint32_t row = row_at(step);
    const auto s_rel = make_floats<kGroups>([&](int part) { return weight.s_rel.from_bits(factors[step][part]); });
    float s_channel = s_channels[step];
#pragma unroll
    for (int part = 0; part < kGroups; ++part) s_channel = s_rel[part] == s_rel[part] ? s_channel : s_rel[part];
    // Storing them as INT8 rounds the steps.
    Run values = make_floats<kRun>(
        [&](int i) { return clamp_magnitude(levels[codes[step].get(i)] * s_rel[i * kGroups / kRun], kLargestStep); });
    if constexpr (kToSteps) {
      if (s_channel != s_channel) weight.s_channel[row] = s_channel;
    } else {
      const bool corrected = kBits == 4 && weight.correction.data;
      const auto offsets = make_floats<kGroups>([&](int part) {
        return corrected ? weight.correction.at(weight.correction_index(row, group_at(part))) : 0.0f;
      });
      values = to_weights<Out>(values, s_channel, corrected, offsets, params.rotation);
    }
    Out* const target = static_cast<Out*>(params.out) + (int64_t{row} * weight.runs + run) * kRun;
    const auto pack = Pack<Out, kRun>::encode(values);
    const bool exists = top + step < weight.rows;
    if (!kToSteps && weight.runs % 2 == 0) {
      store_in_pairs(target, pack, exists);
    } else if (exists) {
      pack.store(target);
    }
  }
}

}  // namespace ck::w4a8
