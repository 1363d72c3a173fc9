// Unpacks W4A8 weights to the INT8 that the GEMM multiplies by, or dequantizes them and undoes the rotation.
#pragma once

#include "platform/warp.cuh"
#include "quant/w4a8/rotate.cuh"

namespace ck::w4a8 {

constexpr int kDequantizeThreads = 128;
// A thread takes the same vector of several rows, which share its index arithmetic and keep its loads in flight
// together.
constexpr int kRowsPerThread = 4;
constexpr int kRowsPerScaleBlock = kDequantizeThreads / kWarpSize * kRowsPerThread;

struct DequantizeParams {
  PackedWeight weight;
  FastDivmod vecs_per_row;
  FastDivmod vecs_per_group;  // 1 where a vector has several groups
  int rotation_size;
  void* out;
  float* out_scales;      // with INT8
  uint32_t scale_blocks;  // the first blocks write those
};

// `int8_values` are not rounded yet. All lanes of the warp take part.
template <class T, int kGroups>
CK_DEVICE Vec to_weights(const Vec& int8_values, float s_channel, bool corrected, const Floats<kGroups>& offsets,
                         int rotation_size) {
  const bool guarded = may_overflow<T>(kInt8Max * fabsf(s_channel) + amax_of(offsets));
  Vec values = make_floats<kVec>([&](int i) { return unfused_mul(round_nearest(int8_values[i]), s_channel); });
  if (corrected) values = make_floats<kVec>([&](int i) { return values[i] + offsets[i * kGroups / kVec]; });
  if (!guarded) {
    values = round_to<T>(values);
  } else {
    values = make_floats<kVec>([&](int i) {
      const bool is_finite = fabsf(s_channel) <= FLT_MAX && fabsf(offsets[i * kGroups / kVec]) <= FLT_MAX;
      return is_finite ? clamp_magnitude(values[i], FLT_MAX) : values[i];
    });
    values = round_in_range<T>(values, FLT_MAX);
  }
  return rotated(values, rotation_size, guarded, Format<T>::kMax);
}

// A 16-byte store fills half of a 32-byte sector of the cache. So two lanes with consecutive vectors trade halves, and
// fill a sector of the one and then a sector of the other. All lanes of the warp take part.
template <class T>
CK_DEVICE void store_in_pairs(T* own, const Pack<T, kVec>& pack, bool valid) {
  constexpr int kHalf = kVectorWidth<T>, kHalfWords = kVectorBytes / 4;
  const bool is_odd = threadIdx.x % 2;
  T* const start = is_odd ? own - kVec + kHalf : own;
#pragma unroll
  for (int sector = 0; sector < kVec / (2 * kHalf); ++sector) {
    Pack<T, kHalf> of_even, of_odd;
#pragma unroll
    for (int i = 0; i < kHalfWords; ++i) {
      const uint32_t low = pack.words[2 * sector * kHalfWords + i],
                     high = pack.words[(2 * sector + 1) * kHalfWords + i];
      const uint32_t traded = __float_as_uint(shuffle_xor(__uint_as_float(is_odd ? low : high), 1));
      of_even.words[i] = is_odd ? traded : low;
      of_odd.words[i] = is_odd ? high : traded;
    }
    if (valid) {
      of_even.store(start + 2 * sector * kHalf);
      of_odd.store(start + 2 * sector * kHalf + kVec);
    }
  }
}

// INT8 has no NaN, so a row with one in s_rel gets it as its scale.
CK_DEVICE void write_scales(const PackedWeight& weight, float* scales) {
  const uint32_t first_row = blockIdx.x * kRowsPerScaleBlock + threadIdx.x / kWarpSize * kRowsPerThread;
  const auto row_at = [&](int r) { return min(first_row + r, weight.rows - 1); };
  const uint32_t lane = threadIdx.x % kWarpSize;
  auto results = make_floats<kRowsPerThread>([&](int r) { return weight.s_channel[row_at(r)]; });
#pragma unroll 2
  for (uint32_t group = lane; group < weight.groups; group += kWarpSize) {
    uint32_t bits[kRowsPerThread];
#pragma unroll
    for (int r = 0; r < kRowsPerThread; ++r) bits[r] = weight.s_rel.load_bits(weight.scale_index(row_at(r), group));
#pragma unroll
    for (int r = 0; r < kRowsPerThread; ++r) {
      if (const float s_rel = weight.s_rel.from_bits(bits[r]); s_rel != s_rel) results[r] = s_rel;
    }
  }
#pragma unroll
  for (int r = 0; r < kRowsPerThread; ++r) {
    const bool is_nan = ballot(results[r] != results[r]) != 0;
    if (lane == 0 && first_row + r < weight.rows)
      scales[first_row + r] = is_nan ? __uint_as_float(0x7fc00000u) : results[r];
  }
}

// For fewer than 2^31 vectors. A vector has kGroups scales: 1, or 4 for groups of 4 and 8 columns.
template <int kBits, int kGroups, class Out>
__global__ void __launch_bounds__(kDequantizeThreads, 4) dequantize_kernel(const DequantizeParams params) {
  constexpr bool kToInt8 = std::is_same_v<Out, int8_t>;
  const PackedWeight& weight = params.weight;
  if (kToInt8 && blockIdx.x < params.scale_blocks) return write_scales(weight, params.out_scales);
  uint32_t first_row = (blockIdx.x - params.scale_blocks) * kDequantizeThreads + threadIdx.x;
  const uint32_t vec = params.vecs_per_row.divmod(first_row);
  first_row *= kRowsPerThread;
  // Rows past the end read the last one, since the rotation needs whole warps.
  const auto row_at = [&](int r) { return min(first_row + r, weight.rows - 1); };
  const auto group_at = [&](int part) { return weight.group_of<kGroups>(vec, part, params.vecs_per_group); };

  Codes<kBits> codes[kRowsPerThread];
  uint32_t s_rel_bits[kRowsPerThread][kGroups];
  float s_channels[kRowsPerThread];
#pragma unroll
  for (int r = 0; r < kRowsPerThread; ++r) {
    const uint32_t row = row_at(r);
    codes[r] = Codes<kBits>::load(weight.row_codes(row), weight.vecs, vec);
    s_channels[r] = kToInt8 ? 0.0f : weight.s_channel[row];
#pragma unroll
    for (int part = 0; part < kGroups; ++part) {
      s_rel_bits[r][part] = weight.s_rel.load_bits(weight.scale_index(row, group_at(part)));
    }
  }

  __shared__ float levels[1 << kBits];
  weight.fill_levels<kBits>(levels);

#pragma unroll
  for (int r = 0; r < kRowsPerThread; ++r) {
    const uint32_t row = row_at(r);
    const auto s_rel = make_floats<kGroups>([&](int part) { return weight.s_rel.from_bits(s_rel_bits[r][part]); });
    float s_channel = s_channels[r];
#pragma unroll
    for (int part = 0; part < kGroups; ++part) s_channel = s_rel[part] == s_rel[part] ? s_channel : s_rel[part];
    // Storing them as INT8 rounds them.
    Vec values = make_floats<kVec>(
        [&](int i) { return clamp_magnitude(levels[codes[r].get(i)] * s_rel[i * kGroups / kVec], kInt8Max); });
    if constexpr (!kToInt8) {
      const bool corrected = kBits == 4 && weight.correction.data;
      const auto offsets = make_floats<kGroups>([&](int part) {
        return corrected ? weight.correction.at(weight.correction_index(row, group_at(part))) : 0.0f;
      });
      values = to_weights<Out>(values, s_channel, corrected, offsets, params.rotation_size);
    }
    Out* const target = static_cast<Out*>(params.out) + (int64_t{row} * weight.vecs + vec) * kVec;
    const auto pack = Pack<Out, kVec>::from_floats(values);
    const bool valid = first_row + r < weight.rows;
    if (!kToInt8 && weight.vecs % 2 == 0) {
      store_in_pairs(target, pack, valid);
    } else if (valid) {
      pack.store(target);
    }
  }
}

}  // namespace ck::w4a8
