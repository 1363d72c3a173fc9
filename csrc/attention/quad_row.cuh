// A row of q or k in the registers of a quad, on its way from floats to a block of attention/layout.cuh.
#pragma once

#include "attention/layout.cuh"
#include "core/reduce.cuh"
#include "core/rounding.cuh"

namespace ck::attention {

template <int kDim>
class QuadRow {
 public:
  // Zeros past the last channel, and so for all of a row that has none.
  template <class T>
  CK_DEVICE void load(const T* row, int channels) {
    Pack<T, kRun> packs[kRuns] = {};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (first_channel(run) < channels) packs[run] = Pack<T, kRun>::load(row + first_channel(run));
    }
    x_ = make_floats<kOwn>([&](int i) { return packs[i / kRun].decode()[i % kRun]; });
  }

  CK_DEVICE void add(const float* row, float factor) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const auto terms = load_floats<kRun>(row + first_channel(run));
#pragma unroll
      for (int i = 0; i < kRun; ++i) x_[run * kRun + i] = fmaf(terms[i], factor, x_[run * kRun + i]);
    }
  }

  // A Hadamard rotation without its factor. It spreads outlying channels over all others. The signs keep a row of like
  // values from ending up in one channel.
  CK_DEVICE void rotate() {
    const float own_sign = threadIdx.x % 4 == 3 ? -1.0f : 1.0f;
    replace([&](int i) { return (i & i >> 1 & 1) ^ (i >> 2 & i >> 3 & 1) ^ (i >> 4 & i >> 5 & 1) ? -x_[i] : x_[i]; });
#pragma unroll
    for (int bit = 1; bit < kOwn; bit *= 2)
      replace([&](int i) { return i & bit ? x_[i ^ bit] - x_[i] : x_[i] + x_[i ^ bit]; });
    replace([&](int i) { return x_[i] * own_sign; });
#pragma unroll
    for (int bit = 1; bit < 4; bit *= 2) {
      const float sign = threadIdx.x & bit ? -1.0f : 1.0f;
      replace([&](int i) { return fmaf(x_[i], sign, shuffle_xor(x_[i], bit)); });
    }
  }

  // Over so many lanes. After the rotation a NaN is in every channel.
  CK_DEVICE float peak(int lanes) const {
    return reduce_lanes(MaxMagnitude{}(peak_of(x_), magnitude(x_[0])), lanes, MaxMagnitude{});
  }

  CK_DEVICE void store_codes(uint8_t* block, int row, float peak, float sign = 1.0f) const {
    const float to_codes = peak > 1e-30f ? copysignf(__fdividef(127.0f, peak), sign) : 0.0f;
    const auto word = [&](int first) {
      const auto code = [&](int i) { return __float_as_uint(fmaf(x_[first + i], to_codes, kIntegerRounder)); };
      return low_bytes(code(0), code(1), code(2), code(3));
    };
#pragma unroll
    for (int first = 0; first < kOwn; first += kChunkBytes) {
      *reinterpret_cast<uint4*>(block + own_chunk(row, first / kChunkBytes)) =
          make_uint4(word(first), word(first + 4), word(first + 8), word(first + 12));
    }
  }

  // Gives the row's scale. Both rotations have left out their factor, and the sign of `factor` goes into the codes.
  CK_DEVICE float store_query(uint8_t* block, int row, float factor) {
    rotate();
    const float own_peak = peak(4);
    store_codes(block, row, own_peak, factor);
    return own_peak * (fabsf(factor) * (kLog2E / 127.0f / kDim));
  }

  static CK_DEVICE void copy_codes(uint8_t* target, const uint8_t* block, int row) {
#pragma unroll
    for (int index = 0; index < kOwn / kChunkBytes; ++index)
      Pack<uint8_t, kChunkBytes>::load(block + own_chunk(row, index)).store(target + own_chunk(row, index));
  }

 private:
  static constexpr int kOwn = kDim / 4, kRuns = kOwn / kRun;

  static CK_DEVICE int first_channel(int run) { return (4 * run + threadIdx.x % 4) * kRun; }
  static CK_DEVICE int own_chunk(int row, int index) {
    return chunk_offset(row, 4 * index + threadIdx.x % 4, kDim / kChunkBytes);
  }

  template <class Element>
  CK_DEVICE void replace(Element element) {
    x_ = make_floats<kOwn>(element);
  }

  Floats<kOwn> x_;
};

}  // namespace ck::attention
