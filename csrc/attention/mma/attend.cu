// Attention on mma.sync. A group of four warps takes kOwn blocks of queries, and meets one block of keys at a time.
// Only dense attention can have several blocks of queries in a thread block.
#include "attention/read_problem.h"
#include "core/async_copy.cuh"
#include "core/mma.cuh"

namespace ck::attention {
namespace {

constexpr int kGroupThreads = 4 * kWarp;

// Turing cannot copy ahead, so a second stage would only take the room of another thread block.
constexpr int stages_on(int arch) { return arch >= 800 ? 2 : 1; }
constexpr int shared_bytes(int dim, int blocks, int arch) { return (blocks + 2 * stages_on(arch)) * kBlockRows * dim; }
static_assert(shared_bytes(256, 2, 750) <= kTuringSharedBytes);
static_assert(shared_bytes(256, 2, 800) + 2 * sizeof(BlockFacts) <= kRtxSharedBytes);

constexpr int kStages = stages_on(CK_CUDA_ARCH);

template <int kBytes, int kThreads>
CK_DEVICE void copy_bytes(uint32_t target, const void* source) {
  const int own = threadIdx.x % kThreads * kChunkBytes;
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

// Four neighbouring tiles are 8 rows of the right operand over 64 bytes.
template <int kDim, int kOwn>
CK_DEVICE void multiply_keys(int32_t (&scores)[kOwn][8][4], uint32_t queries, uint32_t keys) {
  const int lane = threadIdx.x % kWarp;
  queries += chunk_offset(threadIdx.x / kWarp % 4 * 16 + lane % 16, lane / 16, kDim / kChunkBytes);
#pragma unroll
  for (int chunk = 0; chunk < kDim / kChunkBytes; chunk += 4) {
    uint32_t left[kOwn][2][4], right[4];
    limit_hoisting();
#pragma unroll
    for (int i = 0; i < 2 * kOwn; ++i) {
      load_tiles(left[i / 2][i % 2], queries + i / 2 * kBlockBytes<kDim> + (chunk + i % 2 * 2) * kTileBytes);
    }
#pragma unroll
    for (int tile = 0; tile < 8; ++tile) {
      load_tiles(right, keys + lane * kChunkBytes + (tile * kDim / kChunkBytes + chunk) * kTileBytes);
#pragma unroll
      for (int i = 0; i < 2 * kOwn; ++i) {
        multiply_add(int8_t{}, scores[i / 2][tile], left[i / 2][i % 2], right[i % 2 * 2], right[i % 2 * 2 + 1]);
      }
    }
  }
}

template <int kDim, int kOwn>
CK_DEVICE void multiply_values(WarpRows<kDim> (&rows)[kOwn], const Weights<1> (&weights)[kOwn], uint32_t values) {
#pragma unroll
  for (int tile = 0; tile < kDim / 8; ++tile) {
    uint32_t right[4];
    if (tile % 4 == 0) limit_hoisting();
    load_tiles(right, values + threadIdx.x % kWarp * kChunkBytes + 4 * tile * kTileBytes);
#pragma unroll
    for (int own = 0; own < kOwn; ++own) {
      int32_t products[4] = {};
      multiply_add(uint8_t{}, products, weights[own][0], right[0], right[1]);
      multiply_add(uint8_t{}, products, weights[own][1], right[2], right[3]);
      rows[own].softmax.add(tile, products);
    }
  }
}

// Registers for 12 warps on a multiprocessor, where the sums leave room for that.
template <int kDim, int kGroups, int kOwn>
constexpr int kLeastBlocks = kDim * kOwn < 256 && kGroups == 1 ? 3 : 1;

template <int kDim, int kGroups, int kOwn>
__global__ void __launch_bounds__(kGroups* kGroupThreads, kLeastBlocks<kDim, kGroups, kOwn>)
    attend_kernel(const __grid_constant__ Problem problem) {
  constexpr int kBytes = kBlockBytes<kDim>, kBlocks = kGroups * kOwn, kThreads = kGroups * kGroupThreads;
  extern __shared__ __align__(128) uint8_t shared[];
  __shared__ BlockFacts staged_facts[kStages];
  const int per_head = (problem.queries.count + kBlocks - 1) / kBlocks, head = blockIdx.x / per_head;
  const int group = kGroups > 1 ? threadIdx.x / kGroupThreads : 0,
            first = blockIdx.x % per_head * kBlocks + group * kOwn;
  const auto block_of = [&](int own) { return min(first + own, problem.queries.count - 1); };
  const uint32_t queries = shared_address(shared) + group * kOwn * kBytes;
  const auto stage_of = [&](int visit) { return shared_address(shared) + (kBlocks + visit % kStages * 2) * kBytes; };
  Itinerary itinerary(problem, head, block_of(0));
  const int chosen = kBlocks > 1 ? problem.keys.count : itinerary.chosen_count,
            visits = chosen + (kBlocks > 1 ? 0 : problem.extra.count);
  const auto request = [&](int visit) {
    const auto source = kBlocks > 1
                            ? Source<kDim>::of(problem.keys, problem.first_key_block(head) + visit)
                            : itinerary.locate<kDim>(problem, visit, itinerary.next(problem, head, first, visit));
    copy_bytes<kBytes, kThreads>(stage_of(visit), source.keys);
    copy_bytes<kBytes, kThreads>(stage_of(visit) + kBytes, source.values);
    if constexpr (kStages > 1) {
      copy_bytes<sizeof(BlockFacts), kThreads>(shared_address(&staged_facts[visit % kStages]), source.facts);
      commit_copies();
    }
    return source.facts;
  };
  if (visits > 0) {
#pragma unroll
    for (int own = 0; own < kOwn; ++own) {
      copy_bytes<kBytes, kGroupThreads>(
          queries + own * kBytes,
          problem.queries.codes + int64_t{head * problem.queries.count + block_of(own)} * kBytes);
    }
    if constexpr (kStages > 1) request(0);
  }
  WarpRows<kDim> rows[kOwn];
#pragma unroll
  for (int own = 0; own < kOwn; ++own) rows[own].start(problem, head, block_of(own));

#pragma unroll 1
  for (int visit = 0; visit < visits; ++visit) {
    Visit known[1];
    if constexpr (kStages > 1) {
      wait_for_copies<0>();
      __syncthreads();
      if (visit + 1 < visits) request(visit + 1);
      known[0] = Visit::of(staged_facts[visit % kStages], visit >= chosen);
    } else {
      __syncthreads();
      known[0] = Visit::of(*request(visit), visit >= chosen);
      __syncthreads();
    }
    int32_t scores[kOwn][8][4] = {};
    multiply_keys<kDim>(scores, queries, stage_of(visit));
    Weights<1> weights[kOwn];
#pragma unroll
    for (int own = 0; own < kOwn; ++own) rows[own].template weigh<1>(problem, scores[own], known, weights[own]);
    multiply_values(rows, weights, stage_of(visit) + kBytes);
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

  template <int kDim, int kGroups, int kOwn>
  void start(Stream stream) const {
    const auto kernel = attend_kernel<kDim, kGroups, kOwn>;
    cudaFuncAttributes compiled;
    check(cudaFuncGetAttributes(&compiled, reinterpret_cast<const void*>(kernel)), "loading a kernel");
    launch(kernel, queries.heads * ceil_div(queries.blocks, kGroups * kOwn), kGroups * kGroupThreads, stream, problem,
           shared_bytes(kDim, kGroups * kOwn, 10 * compiled.ptxVersion));
  }

  void operator()(Stream stream) const {
    const int tune = getenv("CK_TUNE") ? atoi(getenv("CK_TUNE")) : 0;
    with_dim(queries.dim, [&](auto dim) {
      if (!problem.is_dense() || queries.blocks == 1 || tune == 1) return start<dim(), 1, 1>(stream);
      if constexpr (dim() == 128) {
        if (tune == 2) return start<dim(), 3, 1>(stream);
      }
      start<dim(), dim() == 256 ? 2 : 1, dim() == 256 ? 1 : 2>(stream);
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
