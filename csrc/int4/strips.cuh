// How the SVDQuant and AWQ kernels divide a matrix. Their scales are stored transposed, so a warp takes a strip of 256
// columns in 8 rows, whose scales are neighbours in memory. A thread has 8 columns, one word of codes, in each row.
#pragma once

#include "core/divide.cuh"
#include "core/rounding.cuh"

namespace ck::int4_groups {

constexpr int kWidth = 8;
constexpr int kStripRows = 8;
constexpr int kStripThreads = 128;
constexpr int kSvdquantGroup = 64;

class Strips {
 public:
  struct Corner {
    uint32_t row, column;
  };

  static int64_t count(int64_t rows, int64_t columns) { return ceil_div(rows, kStripRows) * across(columns); }

  // For a matrix that is not empty, and has fewer than 2^31 strips.
  Strips(int64_t rows, int64_t columns)
      : count_(static_cast<uint32_t>(count(rows, columns))), across_(across(columns)) {}

  int64_t blocks() const { return ceil_div(count_, kStripThreads / kWarp); }

  CK_DEVICE bool has_this_warp() const { return number() < count_; }

  CK_DEVICE Corner of_this_thread() const {
    uint32_t down = number();
    const uint32_t strip = across_.split(down);
    return {down * kStripRows, (strip * kWarp + threadIdx.x % kWarp) * kWidth};
  }

 private:
  static int64_t across(int64_t columns) { return ceil_div(columns, kWarp * kWidth); }
  static CK_DEVICE uint32_t number() { return blockIdx.x * (kStripThreads / kWarp) + threadIdx.x / kWarp; }

  uint32_t count_;
  IndexDivisor across_;
};

}  // namespace ck::int4_groups
