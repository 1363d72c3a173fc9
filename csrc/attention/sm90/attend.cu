// Attention on Hopper. A warpgroup takes one block of queries. Three of them share a multiprocessor, and the softmax of
// one runs beside the products of the others.
#include "attention/read_problem.h"
#include "attention/sm90/feeds.cuh"
#include "attention/warp_rows.cuh"

namespace ck::attention {
namespace {

// From one 32 bytes of depth to the next, in a description of tiles.
constexpr int kDepthStep = 2 * kTileBytes / 16;

template <int kDim, int kTiles>
CK_DEVICE void start_scores(int32_t (&scores)[kTiles][4], const uint8_t* queries, const Stage<kDim>& stage) {
  const uint64_t left = describe_tiles(shared_address(queries), 8 * kDim);
  const uint64_t right = describe_tiles(shared_address(stage.keys), 8 * kDim);
  begin_products();
  first_product(int8_t{}, scores, left, right);
#pragma unroll
  for (int depth = 1; depth < kDim / 32; ++depth)
    start_product(int8_t{}, scores, left + depth * kDepthStep, right + depth * kDepthStep, true);
  commit_products();
}

// Piece by piece: each is one block of keys and at most 128 channels.
template <class Feed, int kDim, int kBlocks>
CK_DEVICE void add_values(Softmax<kDim>& softmax, Weights (&weights)[kBlocks], const Stage<kDim>& stage,
                          const Feed& feed, int step, uint32_t zero) {
  constexpr int kChannels = kDim < 128 ? kDim : 128, kParts = kDim / kChannels, kPieces = kBlocks * kParts;
  int32_t products[kChannels / 8][4];
#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) {
    Weights& own = weights[piece / kParts];
    const uint64_t values =
        describe_tiles(shared_address(stage.values) + piece * kChannels * kBlockRows, 8 * kBlockRows);
    hold(own.words);
    begin_products();
    // If the assembler knew that these overwrite the last piece's, it would keep both in registers.
    piece == 0 ? first_product(uint8_t{}, products, own.words[0], values)
               : start_product(uint8_t{}, products, own.words[0], values, zero);
    start_product(uint8_t{}, products, own.words[1], values + kDepthStep, true);
    commit_products();
    wait_for_products<0>();
    hold(products), hold(own.words);
    if (piece == kPieces - 1) feed.release(step);
#pragma unroll
    for (int tile = 0; tile < kChannels / 8; ++tile)
      softmax.add(piece % kParts * (kChannels / 8) + tile, products[tile], own);
  }
}

template <class Feed>
__global__ void __launch_bounds__(Feed::kGroups* kWarpgroup, groups_that_fit(Feed::kDim) / Feed::kGroups)
    attend_kernel(const __grid_constant__ Params params) {
  constexpr int kDim = Feed::kDim, kBlocks = blocks_in_step(kDim);
  extern __shared__ __align__(128) uint8_t memory[];
  const Problem& problem = params.problem;
  Feed feed(params, *reinterpret_cast<typename Feed::Shared*>(memory));
  if (!feed.has_block()) return;
  WarpRows<kDim> rows;
  rows.start(problem, feed.head, feed.block, feed.queries());
  publish_shared();
  feed.sync_group();

#pragma unroll 1
  for (int step = 0; step * kBlocks < feed.visits(); ++step) {
    const Stage<kDim>& stage = feed.wait_for(step);
    Exponents<kBlocks> exponents;
    start_scores(exponents.scores, feed.queries(), stage);
    feed.request_ahead(step);
    // If the last step lacks its second block, old bytes stay there and count for nothing.
    Visit known[kBlocks] = {};
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const int visit = step * kBlocks + i;
      if (i == 0 || visit < feed.visits()) known[i] = Visit::of(stage.facts[i], feed.is_extra(visit));
    }
    wait_for_products<0>();
    hold(exponents.scores);
    Weights weights[kBlocks];
    rows.weigh(problem, known, exponents, weights);
    add_values(rows.softmax, weights, stage, feed, step, params.zero);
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
  with_dim(queries.dim, [&](auto dim) {
    if (!params.problem.is_dense()) return run<OwnFeed<dim()>>(call, params, queries.heads * queries.blocks);
    params.sharing = Sharing::plan(queries.heads, queries.blocks, groups_that_fit(dim()), multiprocessors);
    run<SharedFeed<dim()>>(call, params, params.sharing.thread_blocks);
  });
}

const Binding kBinding("hopper_attend", hopper_attend);

}  // namespace
}  // namespace ck::attention
