// The faces around each vertex. An index out of range counts as 2^32 - 1.
#pragma once

#include "geometry/items.cuh"

namespace ck::geometry {

struct Span {
  uint32_t first, end;
};

// A vertex has the entries from `starts[vertex]` on, one for each corner at it.
struct Stars {
  const int32_t* starts;
  uint2* rims;   // the next and the last vertex of each face, ascending
  uint2* links;  // the same numbers, sorted one by one
  uint32_t vertex_count, corner_count;

  static Stars read(Call& call) {
    const Tensor starts = read_with_rank(call, "starts", 1).dtype_is(DType::kInt32).packed();
    const Tensor rims = read_rows(call, "rims", 2).dtype_is(DType::kInt32).aligned(8);
    starts.require(starts.numel() > 0, "must not be empty");
    return {starts.as<int32_t>(), rims.as<uint2>(),
            read_packed(call, "links", DType::kInt32, {rims.rows(), 2}).aligned(8).as<uint2>(),
            static_cast<uint32_t>(starts.numel() - 1), static_cast<uint32_t>(rims.rows())};
  }

  CK_DEVICE uint32_t vertex(int64_t index) const { return is_below(index, vertex_count) ? index : ~0u; }

  CK_DEVICE Span of(uint32_t vertex) const {
    if (vertex >= vertex_count) return {0, 0};
    return {min(static_cast<uint32_t>(starts[vertex]), corner_count),
            min(static_cast<uint32_t>(starts[vertex + 1]), corner_count)};
  }

  CK_DEVICE uint32_t& link(uint32_t place) const { return reinterpret_cast<uint32_t*>(links)[place]; }
};

}  // namespace ck::geometry
