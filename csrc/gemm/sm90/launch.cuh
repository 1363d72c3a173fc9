// The host's part of Hopper's GEMM, with any epilogue.
#pragma once

#include "gemm/arguments.h"
#include "gemm/sm90/gemm.cuh"

namespace ck::gemm::sm90 {

inline bool is_interleaved(const View& weight) { return weight.rows() % ColumnOrder::kPeriod == 0; }

template <class Element, class Tile, class Terms = Epilogue>
struct Launch {
  const char* name;
  View a, weight;
  uint32_t num_sms;
  Terms epilogue;

  Plan plan() const { return {"sm90", name}; }

  void operator()(Stream stream) const {
    const auto kernel = gemm_kernel<Element, Tile, Terms>;
    // The launch does this too, but the tensor maps need the context that it gives to a new thread.
    set_max_dynamic_smem(kernel, Tile::kSmemBytes);
    const ColumnOrder order{is_interleaved(weight)};
    const auto map_weight = order.is_interleaved ? make_interleaving_tensor_map : make_tensor_map;
    const Params<Tile, Terms> params{make_tensor_map(a, Tile::kM),
                                     map_weight(weight, Tile::kN),
                                     {a.rows(), weight.rows()},
                                     static_cast<int>(row_bytes(a)),
                                     order,
                                     epilogue};
    launch(kernel, std::min(params.scheduler.count(), num_sms), Tile::kThreads, stream, params, Tile::kSmemBytes);
  }
};

inline Tensor read_weight(Call& call, const Tensor& a) {
  if (a.dtype == DType::kInt8) require_no_overflow(a, a.columns());
  const Tensor given = call.tensor("weight").dtype_is(a.dtype), weight = as_operand(given);
  given.shape_is({weight.rows(), a.columns()});
  return weight;
}

// Reads num_sms, tile_m and tile_n, and calls `body` with the first and a value of the tile.
template <class Body>
void dispatch_launch(Call& call, Body body) {
  const auto num_sms = static_cast<uint32_t>(call.integer("num_sms", 1, 1 << 16));
  dispatch_tile<Tile<128, 256>, Tile<128, 128>, Tile<64, 128>, Tile<64, 64>>(call,
                                                                             [&](auto tile) { body(num_sms, tile); });
}

}  // namespace ck::gemm::sm90
