// TMA tensor maps. The driver's function comes through cudart, so libcuda is not linked.
#pragma once

#include <cuda.h>

#include <cstring>

#include "core/view.h"
#include "platform/runtime.h"

namespace ck::sm90 {

// The width of a TMA box, and of its swizzle.
constexpr int kSwizzleBytes = 128;

// CUtensorMap with the alignment that the hardware asks for. MSVC cannot pass CUDA 13's, of 128 bytes, by value.
struct alignas(64) TensorMap {
  unsigned char opaque[sizeof(CUtensorMap)];
};

inline auto* find_map_encoder() {
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found;
  constexpr const char* kName = "cuTensorMapEncodeTiled";
#if CUDART_VERSION >= 13000
  check(cudaGetDriverEntryPointByVersion(kName, &function, 12000, cudaEnableDefault, &found), kName);
#else
  // The runtimes of torch's older CUDA 12 builds lack the newer function.
  check(cudaGetDriverEntryPoint(kName, &function, cudaEnableDefault, &found), kName);
#endif
  if (found != cudaDriverEntryPointSuccess) throw GpuError(std::string(kName) + ": the driver lacks it");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

// Of bytes, with the innermost axis first. The calling thread must have a current context.
template <int kRank>
TensorMap encode_tensor_map(void* data, const cuuint64_t (&extents)[kRank], const cuuint64_t (&strides)[kRank - 1],
                            const cuuint32_t (&box)[kRank]) {
  static auto* const encode = find_map_encoder();
  const cuuint32_t element_strides[] = {1, 1, 1, 1, 1};
  CUtensorMap encoded;
  const CUresult status = encode(&encoded, CU_TENSOR_MAP_DATA_TYPE_UINT8, kRank, data, extents, strides, box,
                                 element_strides, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw GpuError("describing a matrix: driver error " + std::to_string(status));
  TensorMap map;
  std::memcpy(&map, &encoded, sizeof(map));
  return map;
}

// For a matrix from Tensor::as_matrix.
inline TensorMap make_tensor_map(const View& matrix, cuuint32_t box_rows) {
  const cuuint64_t size = info(matrix.dtype).bytes;
  return encode_tensor_map<2>(matrix.data, {matrix.columns() * size, static_cast<cuuint64_t>(matrix.rows())},
                              {matrix.strides[0] * size}, {kSwizzleBytes, box_rows});
}

// The same for a multiple of 32 rows, of which row 8a + 2b + c arrives as row 8b + 2a + c.
inline TensorMap make_interleaving_tensor_map(const View& matrix, cuuint32_t box_rows) {
  const cuuint64_t size = info(matrix.dtype).bytes, stride = matrix.strides[0] * size;
  return encode_tensor_map<5>(matrix.data,
                              {matrix.columns() * size, 2, 4, 4, static_cast<cuuint64_t>(matrix.rows() / 32)},
                              {stride, 8 * stride, 2 * stride, 32 * stride}, {kSwizzleBytes, 2, 4, 4, box_rows / 32});
}

// For (batch, heads, rows, columns) with aligned rows and no expanded axis. A box lies within one head.
inline TensorMap make_heads_tensor_map(const View& heads, cuuint32_t box_rows) {
  const cuuint64_t size = info(heads.dtype).bytes;
  const auto extent = [&](int back) { return static_cast<cuuint64_t>(heads.extent(back)); };
  // An axis of extent 1 needs a valid stride too.
  const auto stride = [&](int back) { return (extent(back) == 1 ? extent(0) : heads.stride(back)) * size; };
  return encode_tensor_map<4>(heads.data, {extent(0) * size, extent(1), extent(2), extent(3)},
                              {stride(1), stride(2), stride(3)}, {kSwizzleBytes, box_rows, 1, 1});
}

}  // namespace ck::sm90
