// Stands in for csrc/core/async_copy.cuh. A copy lands only when it is waited for, and leaves NaN until then.
#pragma once

#include <vector>

#include "platform/device.cuh"

#define __grid_constant__

namespace ck {

// Shared memory is static here, and so within 2 GB of any other static variable.
inline char shared_base;
inline uint32_t shared_address(const void* pointer) { return static_cast<const char*>(pointer) - &shared_base; }
inline char* shared_pointer(uint32_t address) { return &shared_base + static_cast<int32_t>(address); }

inline std::vector<std::pair<uint4*, uint4>> copies_in_flight[kMaxBlockThreads];

inline void copy_async(uint32_t target, const void* source, bool exists) {
  auto* const place = reinterpret_cast<uint4*>(shared_pointer(target));
  *place = {~0u, ~0u, ~0u, ~0u};
  copies_in_flight[threadIdx.x].emplace_back(place, exists ? *static_cast<const uint4*>(source) : uint4{});
}

inline void commit_copies() {}

template <int kPending>
void wait_for_copies() {
  static_assert(kPending == 0);
  for (const auto& [place, bytes] : std::exchange(copies_in_flight[threadIdx.x], {})) *place = bytes;
}

}  // namespace ck
