// The order in which blocks take the tiles of a result: down a band of rows, then across. The tiles in progress then
// form a patch, whose operands the L2 cache holds.
#pragma once

#include <algorithm>

#include "core/integer.h"
#include "platform/device.cuh"

namespace ck::gemm {

struct Corner {
  int row, column;
};

template <int kRows, int kColumns>
class TileOrder {
 public:
  TileOrder(int64_t rows, int64_t columns)
      : down_(static_cast<uint32_t>(ceil_div(rows, kRows))),
        across_(static_cast<uint32_t>(ceil_div(columns, kColumns))) {
    if (int64_t{down_} * across_ > INT32_MAX) throw GpuError("launching a kernel: the result has 2^31 tiles or more");
    band_ = static_cast<uint32_t>(ceil_div(down_, std::max<int64_t>(1, (rows + kBandRows / 2) / kBandRows)));
  }

  __host__ __device__ uint32_t count() const { return down_ * across_; }

  CK_DEVICE Corner operator[](uint32_t index) const {
    const uint32_t top = index / (band_ * across_) * band_, rest = index - top * across_;
    const uint32_t height = min(band_, down_ - top);
    return {static_cast<int>((top + rest % height) * kRows), static_cast<int>(rest / height * kColumns)};
  }

 private:
  static constexpr int kBandRows = 2048;

  uint32_t down_, across_, band_;
};

}  // namespace ck::gemm
