// Checks and starts Hopper's matrix product.
#pragma once

#include "gemm/arguments.h"
#include "gemm/sm90/gemm.cuh"

namespace ck::gemm::sm90 {

template <class Element, class Tile>
struct Launch {
  View a, weight;
  int cluster, multiprocessors;
  Epilogue epilogue;

  Plan plan() const { return {"sm90", std::is_same_v<Element, int8_t> ? "int8_gemm" : "float_gemm"}; }

  void operator()(Stream stream) const {
    const auto kernel = gemm_kernel<Element, Tile>;
    // First, since this also gives a new thread the context that the tensor maps need.
    allow_shared_memory(kernel, Tile::kSharedBytes);
    Params<Tile> params{map_rows(a, Tile::kRows),           map_rows(weight, Tile::kColumns / cluster),
                        {a.rows(), weight.rows(), cluster}, static_cast<int>(row_bytes(a)),
                        static_cast<uint32_t>(cluster),     epilogue};
    cudaLaunchAttribute clusters = {};
    clusters.id = cudaLaunchAttributeClusterDimension;
    clusters.val.clusterDim = {params.cluster, 1, 1};
    const dim3 blocks(std::min<uint32_t>(params.order.count(), multiprocessors / cluster) * cluster);
    const cudaLaunchConfig_t config = {blocks,    dim3(Tile::kThreads), Tile::kSharedBytes, stream,
                                       &clusters, cluster > 1};
    void* arguments[] = {&params};
    check(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), arguments), "launching a kernel");
  }
};

// Reads the rest: weight, cluster, multiprocessors, the tile and the epilogue.
template <class Element, class... Tiles>
void multiply(Call& call, const Tensor& a) {
  const Tensor given = call.tensor("weight").dtype_is(a.dtype), weight = as_operand(given);
  given.shape_is({weight.rows(), a.columns()});
  const auto cluster = static_cast<int>(call.integer("cluster", 1, 2));
  const auto multiprocessors = static_cast<int>(call.integer("multiprocessors", cluster, 1 << 16));
  with_tile<Tiles...>(call, [&](auto tile) {
    const Epilogue epilogue = read_epilogue(call, a.rows(), weight.rows(), std::is_same_v<Element, int8_t>);
    call.run(Launch<Element, decltype(tile)>{a, weight, cluster, multiprocessors, epilogue});
  });
}

}  // namespace ck::gemm::sm90
