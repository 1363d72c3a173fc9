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
    const Tensor sums = read_with_rank(call, "sums", 5).dtype_is(DType::kFloat32).packed().aligned(8);
    sums.require(sums.numel() > 0 && sums.columns() <= kMaxChannels,
                 "must not be empty, nor have more than 256 channels");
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

}  // namespace ck::decoding
