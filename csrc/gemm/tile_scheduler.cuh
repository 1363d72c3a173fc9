// Grouped rasterization: blocks take the output's tiles along M within a group of rows, then along N. The tiles in
// progress then form a patch whose operands fit in L2.
#pragma once

#include <algorithm>

#include "core/integer.h"
#include "platform/device.cuh"

namespace ck::gemm {

struct TileCoord {
  int row, column;
};

template <int kM, int kN>
class TileScheduler {
 public:
  TileScheduler(int64_t m, int64_t n, int64_t group_rows = 2048)
      : tiles_m_(static_cast<uint32_t>(ceil_div(m, kM))), tiles_n_(static_cast<uint32_t>(ceil_div(n, kN))) {
    if (int64_t{tiles_m_} * tiles_n_ > INT32_MAX)
      throw GpuError("launching a kernel: the result has 2^31 tiles or more");
    group_m_ = static_cast<uint32_t>(ceil_div(tiles_m_, std::max<int64_t>(1, (m + group_rows / 2) / group_rows)));
  }

  __host__ __device__ uint32_t count() const { return tiles_m_ * tiles_n_; }

  CK_DEVICE TileCoord operator[](uint32_t index) const {
    const uint32_t first_tile_m = index / (group_m_ * tiles_n_) * group_m_, rest = index - first_tile_m * tiles_n_;
    const uint32_t group_size = min(group_m_, tiles_m_ - first_tile_m);
    return {static_cast<int>((first_tile_m + rest % group_size) * kM), static_cast<int>(rest / group_size * kN)};
  }

 private:
  uint32_t tiles_m_, tiles_n_, group_m_;
};

}  // namespace ck::gemm
