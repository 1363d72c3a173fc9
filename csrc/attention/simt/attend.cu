// Attention for the cards without mma.sync. Four warps take a block of queries, and meet one block of keys at a time.
#include "attention/itinerary.cuh"
#include "attention/query_rows.cuh"
#include "attention/read_problem.h"
#include "attention/simt/softmax.cuh"

namespace ck::attention {
namespace {

constexpr int kThreads = 4 * kWarp;

template <int kDim>
struct Shared {
  // For the widest heads, the values take the place of the keys. That keeps within the 48 KB that any card has.
  static constexpr int kPlaces = kDim == 256 ? 1 : 2;

  alignas(16) uint8_t queries[kBlockBytes<kDim>], places[kPlaces][kBlockBytes<kDim>];
  Itinerary itinerary;
};

template <int kDim>
CK_DEVICE void copy_block(uint8_t* target, const uint8_t* source) {
#pragma unroll 4
  for (int pass = 0; pass < kBlockBytes<kDim>; pass += kThreads * kChunkBytes) {
    const int offset = pass + threadIdx.x * kChunkBytes;
    Pack<uint8_t, kChunkBytes>::load(source + offset).store(target + offset);
  }
}

template <int kDim>
class Query {
 public:
  using Softmax = TileSoftmax<kDim>;
  Softmax softmax;

  CK_DEVICE Query(const Problem& problem, int head, int block) : problem_(problem), head_(head), block_(block) {}

  static CK_DEVICE int row() { return threadIdx.x / kWarp * kTileSize + tile_column(); }

  CK_DEVICE void add_bias(Scores& scores, const BlockFacts& facts, bool is_extra) const {
    const Bias bias = is_extra ? problem_.bias_of_extra_keys() : problem_.bias;
    if (!bias.data) return;
    // A block's facts come from memory, so they may not lead past the bias.
    const int start = min(max(facts.first_column, 0), bias.columns) + Softmax::first_key();
    const int live = min(facts.live - Softmax::first_key(), bias.columns - start);
    const int64_t offset =
        start + (is_extra ? index() * bias.columns : problem_.bias_row(opaque(head_), block_, row()));
    const AnyFloats terms = {const_cast<void*>(bias.data), bias.dtype};
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      float& score = scores[i / 4][i % 4];
      if (Softmax::key_step(i) >= live) continue;
      if (bias.dtype == DType::kUInt8) {
        score = static_cast<const uint8_t*>(bias.data)[offset + Softmax::key_step(i)] ? score : minus_infinity();
      } else {
        score = fmaf(terms.from_bits(terms.load_bits(offset + Softmax::key_step(i))), kLog2E, score);
      }
    }
  }

  CK_DEVICE void finish() const {
    const auto shares = Shares::of(softmax.reference(), softmax.total(), Softmax::kUnit, problem_.tail_of(index()));
    const Tokens& out = problem_.out;
    if (row() >= out.written_in(block_)) return;
    const int64_t offset = out.offset(problem_.first_head + head_, block_ * kBlockRows + row());
    const float* const extremes = problem_.extremes + int64_t{head_ / problem_.group} * 2 * kDim;
#pragma unroll
    for (int tile = 0; tile < kDim / kTileSize; ++tile) {
      const int channel = Softmax::channel(tile);
      if (channel >= out.channels) continue;
      const auto load = [&](const float* vector) { return load_floats<kTileSums>(vector + channel); };
      const auto below = load(extremes), above = load(extremes + kDim);
      const auto tail = problem_.tail_weights ? load(problem_.tail_values + index() * kDim) : Floats<kTileSums>{};
      store(offset + channel, make_floats<kTileSums>([&](int i) {
              const float own = decode_values(softmax.sums[tile][i] * shares.own, shares.total, below[i], above[i]);
              return fmaf(tail[i], shares.tail, own);
            }));
    }
  }

 private:
  CK_DEVICE int64_t index() const { return int64_t{head_} * problem_.queries.count + block_; }

  CK_DEVICE void store(int64_t offset, const Floats<kTileSums>& results) const {
    void* const data = problem_.out.data;
    if (problem_.dtype == DType::kFloat32) return store_results(static_cast<float*>(data) + offset, results);
    if (problem_.dtype == DType::kFloat16) return store_results(static_cast<Float16*>(data) + offset, results);
    store_results(static_cast<BFloat16*>(data) + offset, results);
  }

  const Problem& problem_;
  const int head_, block_;
};

template <int kDim>
__global__ void __launch_bounds__(kThreads, 2) attend_kernel(const Problem problem) {
  __shared__ Shared<kDim> shared;
  constexpr int kPlaces = Shared<kDim>::kPlaces;
  const int head = blockIdx.x / problem.queries.count, block = blockIdx.x % problem.queries.count;
  float scales[2];
  QueryRows<kDim>::stage(problem, head, block, shared.queries, scales);
  const int quad = tile_column() % 8 * 4;
  const float upper = from_lane(scales[0], quad), lower = from_lane(scales[1], quad);
  const float scale = tile_column() < 8 ? upper : lower;
  const int chosen = shared.itinerary.list(problem, head, block, 0);
  Query<kDim> query(problem, head, block);

#pragma unroll 1
  for (int visit = 0; visit < chosen + problem.extra.count; ++visit) {
    __syncthreads();
    if (visit > 0 && visit % Itinerary::kWindow == 0) shared.itinerary.list(problem, head, block, visit);
    const bool is_extra = visit >= chosen;
    const int index = shared.itinerary.at(visit);
    const auto source = is_extra ? Source<kDim>::of(problem.extra, index) : Source<kDim>::of(problem.keys, index);
    copy_block<kDim>(shared.places[0], source.keys);
    if (kPlaces > 1) copy_block<kDim>(shared.places[kPlaces - 1], source.values);
    __syncthreads();
    Scores scores;
    query.softmax.score(scores, shared.queries, query.row(), scale, shared.places[0], *source.facts,
                        source.facts->live);
    query.softmax.note_scales(scale, *source.facts);
    query.add_bias(scores, *source.facts, is_extra);
    if (kPlaces == 1) {
      __syncthreads();
      copy_block<kDim>(shared.places[0], source.values);
      __syncthreads();
    }
    query.softmax.add(scores, shared.places[kPlaces - 1]);
  }
  query.finish();
}

void simt_attend(Call& call) {
  Problem problem = {};
  const Codes queries = read_problem(call, problem);
  with_dim(queries.dim, [&](auto dim) {
    call.run(Launch<Problem>{
        {"simt", "int8_attention"}, attend_kernel<dim()>, queries.heads * queries.blocks, kThreads, problem});
  });
}

const Binding kBinding("simt_attend", simt_attend);

}  // namespace
}  // namespace ck::attention
