// Attention to a cache is split along its slots. Each part leaves its weighted sum, its largest score and its total
// weight. Where that is zero, the sum may be left unwritten.
#pragma once

#include "binding/packed.cuh"
#include "core/exponential.cuh"

namespace ck::decoding {

constexpr int kMaxChannels = 256, kPageRows = 512;

struct Parts {
  float* sums;     // (batch, heads, steps, splits, channels)
  float2* scales;  // (batch, heads, steps, splits), in powers of two
  int heads, steps, splits, channels;
  int64_t batch;

  static Parts read(Call& call) {
    const Tensor sums = read_with_rank(call, "sums", 5).dtype_is(DType::kFloat32).packed().aligned(kVectorBytes);
    sums.require(sums.numel() > 0 && sums.columns() <= kMaxChannels && sums.columns() % 8 == 0,
                 "must not be empty, and have up to 256 channels in runs of 8");
    const int64_t* const shape = sums.shape;
    return {sums.as<float>(),
            read_packed(call, "scales", DType::kFloat32, {shape[0], shape[1], shape[2], shape[3], 2})
                .aligned(8)
                .as<float2>(),
            static_cast<int>(shape[1]),
            static_cast<int>(shape[2]),
            static_cast<int>(shape[3]),
            static_cast<int>(shape[4]),
            shape[0]};
  }
};

struct Results {
  AnyFloats out;  // (batch, steps, heads * channels)
  float* lse;     // (batch, heads, steps)

  static Results read(Call& call, const Parts& parts) {
    const Tensor out = call.tensor("out").floats().packed().aligned(kVectorBytes);
    out.shape_is({parts.batch, parts.steps, int64_t{parts.heads} * parts.channels});
    return {{out.data, out.dtype},
            read_packed(call, "lse", DType::kFloat32, {parts.batch, parts.heads, parts.steps}).as<float>()};
  }

  static CK_DEVICE int64_t offset(const Parts& parts, uint32_t row) {
    const uint32_t step = row % parts.steps, head = row / parts.steps;
    return ((int64_t{head / parts.heads} * parts.steps + step) * parts.heads + head % parts.heads) * parts.channels;
  }

  CK_DEVICE void set_lse(int64_t row, float peak, float total) const {
    lse[row] = (peak + log2f(total)) * (1 / kLog2E);
  }
};

// (batch, heads, rows, channels), read 8 channels at a time.
struct Heads {
  static constexpr int kRun = 8;

  void* data;
  int64_t batch_stride, head_stride, row_stride;

  static Heads of(const Tensor& tensor) {
    tensor.require(tensor.columns() % kRun == 0 && tensor.stride(0) == 1 && tensor.rows_aligned(kRun),
                   "rows must be made of whole, aligned vectors of 8");
    return {tensor.data, tensor.stride(3), tensor.stride(2), tensor.stride(1)};
  }

  CK_DEVICE int64_t offset(int batch, int head, int row) const {
    return batch * batch_stride + head * head_stride + row * row_stride;
  }
};

// A run of one row's softmax so far. Scores are in powers of two, and weights relative to the peak.
struct Weighted {
  static constexpr int kRun = Heads::kRun;

  Floats<kRun> sums = {};
  float peak = -FLT_MAX, total = 0;

  CK_DEVICE void raise_peak(float to) {
    const float factor = power_of_two(peak - to);
    sums = make_floats<kRun>([&](int j) { return sums[j] * factor; });
    total *= factor, peak = to;
  }

  // For a score up to the peak. `values` are the sums of a part if `count` is its total.
  CK_DEVICE void add(float score, const Floats<kRun>& values, float count = 1) {
    const float weight = power_of_two(score - peak);
    sums = make_floats<kRun>([&](int j) { return fmaf(weight, values[j], sums[j]); });
    total = fmaf(weight, count, total);
  }

  CK_DEVICE void meet(float score, const Floats<kRun>& values) { raise_peak(fmaxf(peak, score)), add(score, values); }

  // Zeros for a row without keys.
  CK_DEVICE Floats<kRun> mean() const {
    const float factor = total == 0 ? 0 : __fdividef(1.0f, total);
    return make_floats<kRun>([&](int j) { return sums[j] * factor; });
  }
};

}  // namespace ck::decoding
