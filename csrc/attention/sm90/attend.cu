// Attention on Hopper. A thread block is one warpgroup with one block of queries, so sparse attention costs no more
// than its blocks. Three of them share a multiprocessor, and the softmax of one runs beside the products of the others.
#include "attention/read_problem.h"
#include "core/sm90/barrier.cuh"
#include "core/sm90/wgmma.cuh"

namespace ck::attention {
namespace {

using namespace ck::sm90;

constexpr int kStages = 2;

template <int kDim>
struct Shared {
  // Of keys in a step, and of channels in one product.
  static constexpr int kBlocks = kDim == 256 ? 1 : 2, kChannels = kDim < 128 ? kDim : 128;

  uint8_t queries[kBlockBytes<kDim>];
  uint8_t keys[kStages][kBlocks][kBlockBytes<kDim>], values[kStages][kBlocks][kBlockBytes<kDim>];
  BlockFacts facts[kStages][kBlocks];
  uint64_t filled[kStages], has_queries;
  Itinerary itineraries[kWarpgroup / kWarp];  // the main loop has no registers for them
};

template <int kDim>
__global__ void __launch_bounds__(kWarpgroup, kDim == 256 ? 2 : 3) attend_kernel(const __grid_constant__ Problem problem) {
  constexpr int kBlocks = Shared<kDim>::kBlocks, kChannels = Shared<kDim>::kChannels, kBytes = kBlockBytes<kDim>;
  extern __shared__ __align__(128) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<kDim>*>(memory);
  const int head = blockIdx.x / problem.queries.count, block = blockIdx.x % problem.queries.count;
  const Itinerary start(problem, head, block);
  if (threadIdx.x % kWarp == 0) shared.itineraries[threadIdx.x / kWarp] = start;
  const int chosen = start.chosen_count, visits = chosen + problem.extra.count;
  const auto filled = [&](int stage) { return Barrier(shared_address(&shared.filled[stage])); };

  // The warps share out a step's copies. If it lacks its second block, old bytes stay there and count for nothing.
  const auto request = [&](int first) {
    const int stage = first / kBlocks % kStages, warp = threadIdx.x / kWarp, own = warp / 2;
    if (threadIdx.x % kWarp == 0) {
      Itinerary itinerary = shared.itineraries[warp];
      int index = itinerary.next(problem, head, block, first);
      if (kBlocks > 1 && first + 1 < visits) {
        const int second = itinerary.next(problem, head, block, first + 1);
        index = own ? second : index;
      }
      shared.itineraries[warp] = itinerary;
      const auto source = itinerary.locate<kDim>(problem, first + own, index);
      if (own >= kBlocks || first + own >= visits) {
        filled(stage).arrive();
      } else if (warp % 2) {
        filled(stage).arrive_expecting(kBytes);
        filled(stage).copy(shared_address(shared.values[stage][own]), source.values, kBytes);
      } else {
        filled(stage).arrive_expecting(kBytes + sizeof(BlockFacts));
        filled(stage).copy(shared_address(shared.keys[stage][own]), source.keys, kBytes);
        filled(stage).copy(shared_address(&shared.facts[stage][own]), source.facts, sizeof(BlockFacts));
      }
    }
    __syncwarp();
  };
  const Barrier has_queries(shared_address(&shared.has_queries));
  if (threadIdx.x == 0) {
    filled(0).initialize(kWarpgroup / kWarp), filled(1).initialize(kWarpgroup / kWarp), has_queries.initialize(1);
    publish_barriers();
    has_queries.arrive_expecting(kBytes);
    has_queries.copy(shared_address(shared.queries), problem.queries.codes + int64_t{blockIdx.x} * kBytes, kBytes);
  }
  __syncthreads();
  if (visits > 0) request(0);
  WarpRows<kDim> rows(problem, head, block);
  has_queries.wait(0);

#pragma unroll 1
  for (int first = 0; first < visits; first += kBlocks) {
    const int stage = first / kBlocks % kStages;
    filled(stage).wait(first / kBlocks / kStages % 2);
    int32_t scores[8 * kBlocks][4];
    const uint64_t queries = describe_tiles(shared_address(shared.queries), 8 * kDim);
    const uint64_t keys = describe_tiles(shared_address(shared.keys[stage]), 8 * kDim);
    begin_products();
    first_product(int8_t{}, scores, queries, keys);
#pragma unroll
    for (int step = 1; step < kDim / 32; ++step) {
      start_product(int8_t{}, scores, queries + step * 2 * kTileBytes / 16, keys + step * 2 * kTileBytes / 16, true);
    }
    commit_products();
    // Every warp is now done with the other stage.
    __syncthreads();
    if (first + kBlocks < visits) request(first + kBlocks);
    Visit known[kBlocks] = {};
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      if (i == 0 || first + i < visits) known[i] = Visit::of(shared.facts[stage][i], first + i >= chosen);
    }
    wait_for_products<0>();
    hold(scores);

    Weights<kBlocks> weights;
    rows.template weigh<kBlocks>(scores, known, weights);

#pragma unroll
    for (int channel = 0; channel < kDim; channel += kChannels) {
      int32_t products[kChannels / 8][4];
      const uint64_t values = describe_tiles(shared_address(shared.values[stage]) + channel * kBlockRows, 8 * kBlockRows);
      hold(weights);
      begin_products();
      first_product(uint8_t{}, products, weights[0], values);
#pragma unroll
      for (int step = 1; step < 2 * kBlocks; ++step) {
        start_product(uint8_t{}, products, weights[step], values + (step / 2 * kBytes + step % 2 * 2 * kTileBytes) / 16);
      }
      commit_products();
      wait_for_products<0>();
      hold(products), hold(weights);
#pragma unroll
      for (int tile = 0; tile < kChannels / 8; ++tile) rows.softmax.add(channel / 8 + tile, products[tile]);
    }
  }
  rows.finish();
}

void hopper_attend(Call& call) {
  Problem problem = {};
  const Codes queries = read_problem(call, problem);
  with_dim(queries.dim, [&](auto dim) {
    call.run(Launch<Problem>{{"sm90", "int8_attention"}, attend_kernel<dim()>, queries.heads * queries.blocks, kWarpgroup,
                             problem, sizeof(Shared<dim()>)});
  });
}

const Binding kBinding("hopper_attend", hopper_attend);

}  // namespace
}  // namespace ck::attention
