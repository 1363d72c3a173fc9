// Integer arithmetic for launch plans.
#pragma once

#include <cstdint>

namespace ck {

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }

constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

constexpr int ceil_log2(int64_t value) {
  int bits = 0;
  while ((int64_t{1} << bits) < value) ++bits;
  return bits;
}

constexpr int64_t next_power_of_two(int64_t value) { return int64_t{1} << ceil_log2(value); }

}  // namespace ck
