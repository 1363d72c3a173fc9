// The parameters that the kernels of neighborhood attention share, and how a binding reads them.
#pragma once

#include "attention/neighborhood/windows.cuh"
#include "binding/contiguous.cuh"
#include "core/exponential.cuh"

namespace ck::neighborhood {

constexpr int kVec = 8, kMaxHeadDim = 128;

// As many as the registers hold.
constexpr int warp_queries(int head_dim) { return head_dim > 64 ? 16 : 32; }
template <int kHeadDim>
constexpr int kWarpQueries = warp_queries(kHeadDim);

// (batch, tokens, heads, head_dim)
struct Tokens {
  uint16_t* data;
  int64_t batch_stride, head_stride;
  uint32_t token_bytes;

  static Tokens of(const Tensor& tensor) {
    tensor.require(tensor.columns() % kVec == 0 && tensor.stride(0) == 1 && tensor.rows_aligned(kVec),
                   "rows must be made of whole, aligned vectors of 8");
    tensor.require(tensor.extent(2) == 1 || tensor.stride(2) <= INT32_MAX, "tokens must be less than 4 GB apart");
    return {tensor.as<uint16_t>(), tensor.stride(3), tensor.stride(1), static_cast<uint32_t>(2 * tensor.stride(2))};
  }
  CK_DEVICE uint16_t* at(uint16_t* first, uint32_t token) const {
    return reinterpret_cast<uint16_t*>(reinterpret_cast<char*>(first) + uint64_t{token} * token_bytes);
  }
  CK_DEVICE uint16_t* first(int batch, int head) const { return data + batch * batch_stride + head * head_stride; }
};

struct Params {
  Tokens q, k, v, out;
  FastDivmod heads;
  int gqa_group, head_dim;
  float scale;
  Windows windows;
};

struct Arguments {
  Params params;
  DType dtype;
  int64_t blocks;  // one for each tile of each head
};

struct AxisNames {
  const char *queries, *border, *keys, *window;
};

inline Axis read_axis(Call& call, const AxisNames& names) {
  Axis axis = {};
  axis.queries = static_cast<int>(call.integer(names.queries, 1, kMaxExtent));
  axis.border = static_cast<Border>(call.integer(names.border, 0, 2));
  axis.keys = static_cast<int>(
      call.integer(names.keys, axis.queries, axis.border == Border::kCausal ? kMaxExtent : axis.queries));
  axis.max_window =
      static_cast<int>(call.integer(names.window, 1, axis.border == Border::kClipped ? 2 * axis.keys : axis.keys));
  return axis;
}

// After the tensors and the scale come the three axes, and then nothing or a height and width for each plane of keys.
inline Arguments read_arguments(Call& call) {
  const Tensor q = read_with_rank(call, "q", 4).dtype_in({DType::kFloat16, DType::kBFloat16});
  q.require(q.numel() > 0 && q.columns() <= kMaxHeadDim, "must not be empty, nor have a head_dim over 128");
  const Tensor k = read_with_rank(call, "k", 4).dtype_is(q.dtype);
  k.shape_is({q.extent(3), k.extent(2), k.extent(1), q.columns()})
      .require(k.extent(1) > 0 && q.extent(1) % k.extent(1) == 0, "its heads must divide those of q");
  Params params = {};
  params.q = Tokens::of(q), params.k = Tokens::of(k),
  params.v = Tokens::of(call.tensor("v").dtype_is(q.dtype).shaped_like(k));
  params.out = Tokens::of(call.tensor("out").dtype_is(q.dtype).shaped_like(q).contiguous());
  params.heads = FastDivmod(q.extent(1)), params.gqa_group = static_cast<int>(q.extent(1) / k.extent(1));
  params.head_dim = static_cast<int>(q.columns()), params.scale = call.finite("scale") * kLog2E;

  Windows& windows = params.windows;
  windows.time = read_axis(call, {"time_queries", "time_border", "time_keys", "time_window"});
  windows.height = read_axis(call, {"height_queries", "height_border", "height_keys", "height_window"});
  windows.width = read_axis(call, {"width_queries", "width_border", "width_keys", "width_window"});
  q.require(q.extent(2) == 1.0 * windows.time.queries * windows.height.queries * windows.width.queries,
            "must have the axes' tokens");
  k.require(
      k.extent(2) == 1.0 * windows.time.keys * windows.height.keys * windows.width.keys && k.extent(2) <= kMaxExtent,
      "must have the axes' tokens, and at most 2^29");
  if (call.has_more()) windows.window_planes = windows.time.keys;
  k.require(windows.window_planes <= kMaxPlanes, "must have at most 256 planes if each has its own window");
  for (int plane = 0; plane < windows.window_planes; ++plane) {
    windows.plane_windows[plane].height = static_cast<int>(call.integer("plane_windows", 1, windows.height.max_window));
    windows.plane_windows[plane].width = static_cast<int>(call.integer("plane_windows", 1, windows.width.max_window));
  }
  windows.choose_tile(ceil_log2(kWarps * warp_queries(params.head_dim)));
  return {params, q.dtype, q.extent(3) * windows.tile_count() * q.extent(1)};
}

}  // namespace ck::neighborhood
