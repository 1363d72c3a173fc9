// Attention on mma.sync. Four warps take kOwn blocks of queries, and meet one block of keys at a time. Dense attention
// without a bias takes two, which halves the reads from the L2 cache and from shared memory.
#include "attention/itinerary.cuh"
#include "attention/read_problem.h"
#include "attention/warp_rows.cuh"
#include "core/async_copy.cuh"
#include "core/mma.cuh"

namespace ck::attention {
namespace {

constexpr int kThreads = 4 * kWarp;

// Turing cannot copy ahead, so a second stage would only take the room of another thread block.
constexpr int stages_on(int arch) { return arch >= 800 ? 2 : 1; }
constexpr int shared_bytes(int dim, int own, int arch) {
  return (own + 2 * stages_on(arch)) * kBlockRows * dim + 2 * sizeof(BlockFacts) + (own == 1 ? sizeof(Itinerary) : 0);
}
static_assert(shared_bytes(256, 1, 750) <= kTuringSharedBytes && shared_bytes(256, 1, 800) <= kRtxSharedBytes);

constexpr int kStages = stages_on(CK_CUDA_ARCH);

template <int kBytes>
CK_DEVICE void copy_bytes(uint32_t target, const void* source) {
  const int own = threadIdx.x * kChunkBytes;
  const auto* const chunks = static_cast<const uint8_t*>(source) + own;
#pragma unroll
  for (int pass = 0; pass < kBytes; pass += kThreads * kChunkBytes) {
    if (pass + kThreads * kChunkBytes > kBytes && own + pass >= kBytes) break;
    if constexpr (kStages > 1) {
      copy_async(target + own + pass, chunks + pass);
    } else {
      *static_cast<uint4*>(__cvta_shared_to_generic(target + own + pass)) =
          __ldg(reinterpret_cast<const uint4*>(chunks + pass));
    }
  }
}

// Each load takes 16 rows over 32 bytes.
template <int kDim, int kOwn>
CK_DEVICE void multiply_keys(Exponents<1> (&exponents)[kOwn], uint32_t queries, uint32_t keys) {
  constexpr int kChunks = kDim / kChunkBytes;
  const int lane = threadIdx.x % kWarp;
  queries += chunk_offset(threadIdx.x / kWarp * 16 + lane % 16, lane / 16, kChunks);
  keys += chunk_offset(lane / 16 * 8 + lane % 8, lane / 8 % 2, kChunks);
#pragma unroll
  for (int chunk = 0; chunk < kChunks; chunk += 2) {
    uint32_t left[kOwn][4], right[4];
    limit_hoisting();
#pragma unroll
    for (int own = 0; own < kOwn; ++own) load_tiles(left[own], queries + own * kBlockBytes<kDim> + chunk * kTileBytes);
#pragma unroll
    for (int tile = 0; tile < 8; tile += 2) {
      load_tiles(right, keys + (tile * kChunks + chunk) * kTileBytes);
#pragma unroll
      for (int i = 0; i < 2 * kOwn; ++i) {
        multiply_add(int8_t{}, exponents[i / 2].scores[tile + i % 2], left[i / 2], right[i % 2 * 2],
                     right[i % 2 * 2 + 1]);
      }
    }
  }
}

template <int kDim, int kOwn>
CK_DEVICE void multiply_values(WarpRows<kDim, kOwn == 1> (&rows)[kOwn], const Weights (&weights)[kOwn][1],
                               uint32_t values) {
  // Where the assemblers of both CUDA 12.9 and 13.0 then spill nothing.
  constexpr int kPause = kOwn == 1 || CK_CUDA_ARCH < 1000 ? kDim / 16 : 3;
  values += weights[kOwn - 1][0].zero;
#pragma unroll
  for (int tile = 0; tile < kDim / 8; ++tile) {
    uint32_t right[4];
    if (tile % 4 == 0) limit_hoisting();
    if (kDim * kOwn == 256 && tile == kPause) limit_reordering(weights[0][0].zero);
    load_tiles(right, values + threadIdx.x % kWarp * kChunkBytes + 4 * tile * kTileBytes);
#pragma unroll
    for (int own = 0; own < kOwn; ++own) {
      int32_t products[4] = {};
      multiply_add(uint8_t{}, products, weights[own][0].words[0], right[0], right[1]);
      multiply_add(uint8_t{}, products, weights[own][0].words[1], right[2], right[3]);
      rows[own].softmax.add(tile, products, weights[own][0]);
    }
  }
}

// RTX cards lack the shared memory for three thread blocks of 128 channels.
template <int kDim, int kOwn>
constexpr int kLeastBlocks = kOwn == 1 && kDim <= (CK_CUDA_ARCH == 900 ? 128 : 64) ? 3 : 1;

template <int kDim, int kOwn>
__global__ void __launch_bounds__(kThreads, kLeastBlocks<kDim, kOwn>)
    attend_kernel(const __grid_constant__ Problem problem) {
  constexpr int kBytes = kBlockBytes<kDim>;
  constexpr bool kIsDense = kOwn > 1;
  extern __shared__ __align__(128) uint8_t shared[];
  auto* const staged_facts = reinterpret_cast<BlockFacts*>(shared + (kOwn + 2 * kStages) * kBytes);
  auto& itinerary = *reinterpret_cast<Itinerary*>(staged_facts + 2);
  const int per_head = (problem.queries.count + kOwn - 1) / kOwn;
  const int head = blockIdx.x / per_head, first = blockIdx.x % per_head * kOwn;
  const int chosen = kIsDense ? problem.keys.count : itinerary.list(problem, head, first, 0);
  const int visits = chosen + (kIsDense ? 0 : problem.extra.count), first_key_block = problem.first_key_block(head);
  const auto stage_of = [&](uint32_t visit) { return shared_address(shared) + (kOwn + visit % kStages * 2) * kBytes; };
  const auto request = [&](uint32_t visit) {
    if (!kIsDense && visit > 0 && visit % Itinerary::kWindow == 0) itinerary.list(problem, head, first, visit);
    const auto source = kIsDense
                            ? Source<kDim>::of(problem.keys, first_key_block + visit)
                            : Source<kDim>::of(visit >= chosen ? problem.extra : problem.keys, itinerary.at(visit));
    copy_bytes<kBytes>(stage_of(visit), source.keys);
    copy_bytes<kBytes>(stage_of(visit) + kBytes, source.values);
    copy_bytes<sizeof(BlockFacts)>(shared_address(&staged_facts[visit % kStages]), source.facts);
    if constexpr (kStages > 1) commit_copies();
  };
  if (kStages > 1 && visits > 0) request(0);
  WarpRows<kDim, !kIsDense> rows[kOwn];
#pragma unroll
  for (int own = 0; own < kOwn; ++own)
    rows[own].start(problem, head, min(first + own, problem.queries.count - 1), shared + own * kBytes);

#pragma unroll 1
  for (int visit = 0; visit < visits; ++visit) {
    if constexpr (kStages > 1) {
      wait_for_copies<0>();
      __syncthreads();
      if (visit + 1 < visits) request(visit + 1);
    } else {
      __syncthreads();
      request(visit);
      __syncthreads();
    }
    Exponents<1> exponents[kOwn] = {};
    multiply_keys<kDim>(exponents, shared_address(shared), stage_of(visit));
    const Visit known[] = {Visit::of(staged_facts[visit % kStages], visit >= chosen)};
    Weights weights[kOwn][1];
#pragma unroll
    for (int own = 0; own < kOwn; ++own) rows[own].weigh(problem, known, exponents[own], weights[own]);
    multiply_values<kDim, kOwn>(rows, weights, stage_of(visit) + kBytes);
  }
#pragma unroll
  for (int own = 0; own < kOwn; ++own) {
    if (first + own < problem.queries.count) rows[own].finish(problem);
  }
}

struct AttendLaunch {
  Problem problem;
  Codes queries;

  Plan plan() const { return {"mma", "int8_attention"}; }

  template <int kDim, int kOwn>
  void start(Stream stream) const {
    const auto kernel = attend_kernel<kDim, kOwn>;
    cudaFuncAttributes compiled;
    check(cudaFuncGetAttributes(&compiled, reinterpret_cast<const void*>(kernel)), "loading a kernel");
    launch(kernel, queries.heads * ceil_div(queries.blocks, kOwn), kThreads, stream, problem,
           shared_bytes(kDim, kOwn, 10 * compiled.ptxVersion));
  }

  void operator()(Stream stream) const {
    const bool takes_two = problem.is_dense() && !problem.bias.data && queries.blocks > 1;
    with_dim(queries.dim,
             [&](auto dim) { takes_two ? start<dim(), dim() == 256 ? 1 : 2>(stream) : start<dim(), 1>(stream); });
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
