// Attention on Hopper. A warpgroup takes one block of queries. Three of them share a multiprocessor, and the softmax of
// one runs beside the products of the others.
#include "attention/read_problem.h"
#include "attention/sm90/feeds.cuh"

namespace ck::attention {
namespace {

template <class Feed>
__global__ void __launch_bounds__(Feed::kGroups* kWarpgroup, groups_that_fit(Feed::kDim) / Feed::kGroups)
    attend_kernel(const __grid_constant__ Params params) {
  constexpr int kDim = Feed::kDim, kBlocks = blocks_in_step(kDim), kChannels = kDim < 128 ? kDim : 128;
  extern __shared__ __align__(128) uint8_t memory[];
  const Problem& problem = params.problem;
  Feed feed(params, *reinterpret_cast<typename Feed::Shared*>(memory));
  if (!feed.has_block()) return;
  WarpRows<kDim> rows;
  rows.start(problem, feed.head, feed.block);
  feed.wait_for_queries();

#pragma unroll 1
  for (int step = 0; step * kBlocks < feed.visits(); ++step) {
    const Stage<kDim>& stage = feed.wait_for(step);
    int32_t scores[8 * kBlocks][4];
    const uint64_t queries = describe_tiles(feed.queries(), 8 * kDim);
    const uint64_t keys = describe_tiles(shared_address(stage.keys), 8 * kDim);
    begin_products();
    first_product(int8_t{}, scores, queries, keys);
#pragma unroll
    for (int depth = 1; depth < kDim / 32; ++depth) {
      start_product(int8_t{}, scores, queries + depth * 2 * kTileBytes / 16, keys + depth * 2 * kTileBytes / 16, true);
    }
    commit_products();
    feed.request_ahead(step);
    // If the last step lacks its second block, old bytes stay there and count for nothing.
    Visit known[kBlocks] = {};
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const int visit = step * kBlocks + i;
      if (i == 0 || visit < feed.visits()) known[i] = Visit::of(stage.facts[i], feed.is_extra(visit));
    }
    wait_for_products<0>();
    hold(scores);

    Weights<kBlocks> weights;
    rows.template weigh<kBlocks>(problem, scores, known, weights);

#pragma unroll
    for (int channel = 0; channel < kDim; channel += kChannels) {
      int32_t products[kChannels / 8][4];
      const uint64_t values = describe_tiles(shared_address(stage.values) + channel * kBlockRows, 8 * kBlockRows);
      hold(weights);
      begin_products();
      first_product(uint8_t{}, products, weights[0], values);
#pragma unroll
      for (int depth = 1; depth < 2 * kBlocks; ++depth) {
        const int offset = depth / 2 * kBlockBytes<kDim> + depth % 2 * 2 * kTileBytes;
        start_product(uint8_t{}, products, weights[depth], values + offset / 16);
      }
      commit_products();
      wait_for_products<0>();
      hold(products), hold(weights);
      if (channel + kChannels == kDim) feed.release(step);
#pragma unroll
      for (int tile = 0; tile < kChannels / 8; ++tile) rows.softmax.add(channel / 8 + tile, products[tile]);
    }
  }
  rows.finish(problem);
}

template <class Feed>
void run(Call& call, const Params& params, int64_t thread_blocks) {
  call.run(Launch<Params>{{"sm90", "int8_attention"},
                          attend_kernel<Feed>,
                          thread_blocks,
                          Feed::kGroups * kWarpgroup,
                          params,
                          sizeof(typename Feed::Shared)});
}

void hopper_attend(Call& call) {
  const int64_t multiprocessors = call.integer("multiprocessors", 1, 4096);
  Params params = {};
  const Codes queries = read_problem(call, params.problem);
  const int tune = getenv("CK_TUNE") ? atoi(getenv("CK_TUNE")) : 0;
  with_dim(queries.dim, [&](auto dim) {
    if (!params.problem.is_dense() || tune == 1)
      return run<OwnFeed<dim()>>(call, params, queries.heads * queries.blocks);
    params.sharing =
        Sharing::plan(queries.heads, queries.blocks, groups_that_fit(dim()), tune == 2 ? 1 : multiprocessors);
    run<SharedFeed<dim()>>(call, params, params.sharing.thread_blocks);
  });
}

const Binding kBinding("hopper_attend", hopper_attend);

}  // namespace
}  // namespace ck::attention
