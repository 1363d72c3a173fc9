// Attention on mma.sync. Four warps take a block of queries and meet one block of keys at a time. In dense attention
// two blocks of queries share the copies, which halves the load on the L2 cache.
#include "attention/read_problem.h"
#include "core/async_copy.cuh"
#include "core/mma.cuh"

namespace ck::attention {
namespace {

constexpr int kGroupThreads = 4 * kWarp;

// Turing cannot copy ahead, so a second stage would only take the room of another thread block.
constexpr int stages_on(int arch) { return arch >= 800 ? 2 : 1; }
constexpr int shared_bytes(int dim, int groups, int arch) { return (groups + 2 * stages_on(arch)) * kBlockRows * dim; }
static_assert(shared_bytes(256, 2, 750) <= kTuringSharedBytes && shared_bytes(256, 2, 800) <= kRtxSharedBytes);

constexpr int kStages = stages_on(CK_CUDA_ARCH);

template <int kDim, int kThreads>
CK_DEVICE void copy_block(uint32_t target, const uint8_t* source) {
  const int own = threadIdx.x % kThreads * kChunkBytes;
#pragma unroll
  for (int pass = 0; pass < kBlockBytes<kDim>; pass += kThreads * kChunkBytes) {
    if constexpr (kStages > 1) {
      copy_async(target + own + pass, source + own + pass);
    } else {
      *static_cast<uint4*>(__cvta_shared_to_generic(target + own + pass)) = __ldg(reinterpret_cast<const uint4*>(source + own + pass));
    }
  }
}

// Four neighbouring tiles are 8 rows of the right operand over 64 bytes.
template <int kDim>
CK_DEVICE void multiply_keys(int32_t (&scores)[8][4], uint32_t queries, uint32_t keys) {
  const int lane = threadIdx.x % kWarp;
  queries += chunk_offset(threadIdx.x / kWarp % 4 * 16 + lane % 16, lane / 16, kDim / kChunkBytes);
#pragma unroll
  for (int chunk = 0; chunk < kDim / kChunkBytes; chunk += 4) {
    uint32_t first[4], second[4], operand[4];
    load_tiles(first, queries + chunk * kTileBytes), load_tiles(second, queries + (chunk + 2) * kTileBytes);
#pragma unroll
    for (int tile = 0; tile < 8; ++tile) {
      load_tiles(operand, keys + lane * kChunkBytes + (tile * kDim / kChunkBytes + chunk) * kTileBytes);
      multiply_add(int8_t{}, scores[tile], first, operand[0], operand[1]);
      multiply_add(int8_t{}, scores[tile], second, operand[2], operand[3]);
    }
  }
}

template <int kDim>
CK_DEVICE void multiply_values(Softmax<kDim>& softmax, const Weights<1>& weights, uint32_t values) {
#pragma unroll
  for (int tile = 0; tile < kDim / 8; ++tile) {
    uint32_t operand[4];
    int32_t products[4] = {};
    load_tiles(operand, values + threadIdx.x % kWarp * kChunkBytes + 4 * tile * kTileBytes);
    multiply_add(uint8_t{}, products, weights[0], operand[0], operand[1]);
    multiply_add(uint8_t{}, products, weights[1], operand[2], operand[3]);
    softmax.add(tile, products);
  }
}

// Registers for 12 warps on a multiprocessor, where the sums leave room for that.
template <int kDim, int kGroups>
constexpr int kLeastBlocks = kDim < 256 && kGroups == 1 ? 3 : 1;

template <int kDim, int kGroups>
__global__ void __launch_bounds__(kGroups* kGroupThreads, kLeastBlocks<kDim, kGroups>) attend_kernel(const Problem problem) {
  constexpr int kBytes = kBlockBytes<kDim>;
  extern __shared__ __align__(128) uint8_t shared[];
  const int per_head = (problem.queries.count + kGroups - 1) / kGroups, head = blockIdx.x / per_head;
  const int group = kGroups > 1 ? threadIdx.x / kGroupThreads : 0, wanted_block = blockIdx.x % per_head * kGroups + group;
  const int block = min(wanted_block, problem.queries.count - 1);
  const uint32_t queries = shared_address(shared) + group * kBytes;
  const auto stage_of = [&](int visit) { return shared_address(shared) + (kGroups + visit % kStages * 2) * kBytes; };
  Itinerary itinerary(problem, head, block);
  const int visits = itinerary.chosen_count + problem.extra.count;
  const BlockFacts* facts = nullptr;
  const auto request = [&](int visit) {
    const auto source = itinerary.locate<kDim>(problem, visit, itinerary.next(problem, head, block, visit));
    copy_block<kDim, kGroups * kGroupThreads>(stage_of(visit), source.keys);
    copy_block<kDim, kGroups * kGroupThreads>(stage_of(visit) + kBytes, source.values);
    if constexpr (kStages > 1) commit_copies();
    facts = source.facts;
  };
  if (visits > 0) {
    copy_block<kDim, kGroupThreads>(queries, problem.queries.codes + int64_t{head * problem.queries.count + block} * kBytes);
    if constexpr (kStages > 1) request(0);
  }
  WarpRows<kDim> rows(problem, head, block);

#pragma unroll 1
  for (int visit = 0; visit < visits; ++visit) {
    if constexpr (kStages == 1) __syncthreads(), request(visit);
    const Visit known[] = {Visit::of(*facts, visit >= itinerary.chosen_count)};
    if constexpr (kStages > 1) wait_for_copies<0>();
    __syncthreads();
    if (kStages > 1 && visit + 1 < visits) request(visit + 1);
    int32_t scores[8][4] = {};
    multiply_keys<kDim>(scores, queries, stage_of(visit));
    Weights<1> weights;
    rows.template weigh<1>(scores, known, weights);
    multiply_values(rows.softmax, weights, stage_of(visit) + kBytes);
  }
  if (wanted_block == block) rows.finish();
}

struct AttendLaunch {
  Problem problem;
  Codes queries;

  Plan plan() const { return {"mma", "int8_attention"}; }

  void operator()(Stream stream) const {
    const int groups = !problem.chosen && !problem.extra.count && queries.blocks > 1 && !getenv("CK_SINGLE") ? 2 : 1;
    with_dim(queries.dim, [&](auto dim) {
      const auto kernel = groups == 2 ? attend_kernel<dim(), 2> : attend_kernel<dim(), 1>;
      cudaFuncAttributes compiled;
      check(cudaFuncGetAttributes(&compiled, reinterpret_cast<const void*>(kernel)), "loading a kernel");
      launch(kernel, queries.heads * ceil_div(queries.blocks, groups), groups * kGroupThreads, stream, problem,
             shared_bytes(dim(), groups, 10 * compiled.ptxVersion));
    });
  }
};

void attend(Call& call) {
  Problem problem = {};
  const Codes queries = read_problem(call, problem);
  call.run(AttendLaunch{problem, queries});
}

const Binding kBinding("attend", attend);

}  // namespace
}  // namespace ck::attention
