// Neighborhood attention in 16 bits on mma.sync. A block has a tile of queries, and loops over its halo in KV tiles.
#include "attention/neighborhood/arguments.h"
#include "binding/launch_mma.cuh"
#include "core/flash_attention.cuh"
#include "core/scheduling.cuh"

namespace ck::neighborhood {
namespace {

// In shared memory. An iteration takes a KV tile from each of kParts equal parts of the halo: most warps attend to only
// some of it, and so have about equal work between two barriers. Where they attend to more than half, that needs the
// second part in reverse.
template <int kHeadDim>
struct Halo {
  using Kv = KvTile<kHeadDim>;
  static constexpr int kParts = (kHeadDim > 64 ? 32 : 64) / Kv::kKeys, kKeys = Kv::kKeys, kKeysPerIter = kParts * kKeys;
  // Each thread looks up one key, which lasts for kItersPerLookup iterations. The list is double-buffered.
  static constexpr int kItersPerLookup = kThreads / kKeysPerIter, kListed = 2 * kThreads;

  Kv kv_tiles[2][kParts];
  QueryMasks masks;
  // No registers are free for these.
  uint16_t *k, *v, *out;
  Tile::Origin origin;
  __align__(16) int tokens[kListed];
  __align__(8) uint32_t query_mask[kWarps][kListed];

  static CK_DEVICE int iters(const Tile& tile) { return (tile.key_count() + kKeysPerIter - 1) / kKeysPerIter; }
  static CK_DEVICE int entry(unsigned iter, int part) { return iter * kKeysPerIter % kListed + part * kKeys; }

  // Q and the output are staged in the warp's slice of that iteration's KV tiles, so that global accesses are
  // coalesced.
  using Staging = uint16_t[kWarpQueries<kHeadDim>][Kv::kPitch];
  static_assert(kWarps * sizeof(Staging) == kParts * sizeof(Kv));

  CK_DEVICE Staging& staging(unsigned iter) {
    return reinterpret_cast<Staging*>(kv_tiles[iter % 2])[threadIdx.x / kWarpSize];
  }

  CK_DEVICE void look_up(const Windows& windows, int first_iter) {
    const Tile tile(windows, origin);
    const int iter = first_iter + threadIdx.x / kKeysPerIter, part = threadIdx.x / kKeys % kParts;
    const int kv_tile = part && windows.warps_overlap ? 2 * iters(tile) - 1 - iter : part * iters(tile) + iter;
    const Key key = tile.key(kv_tile * kKeys + threadIdx.x % kKeys, masks);
    const int own = entry(first_iter, 0) + threadIdx.x;
    tokens[own] = key.token;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) query_mask[warp][own] = key.query_mask.words[warp];
  }

  CK_DEVICE void issue_load(const Params& params, unsigned iter) {
    constexpr int kVecs = kHeadDim / kVec, kKeysPerThread = kKeysPerIter * kVecs / kThreads;
    const uint32_t first = threadIdx.x / kVecs * kKeysPerThread;
    const int channel = threadIdx.x % kVecs * kVec;
    const bool has_channel = channel < params.head_dim;
    uint16_t *const keys = k + (has_channel ? channel : 0), *const values = v + (has_channel ? channel : 0);
    const auto own = Pack<int, kKeysPerThread>::load(&tokens[entry(iter, 0) + first]);
    Kv& kv_tile = kv_tiles[iter % 2][first / kKeys];
#pragma unroll
    for (int i = 0; i < kKeysPerThread; ++i) {
      const int token = own.words[i], row = first % kKeys + i;
      const bool valid = token >= 0 && has_channel;
      cp_async(smem_address(&kv_tile.keys[row][channel]), params.k.at(keys, max(token, 0)), valid);
      cp_async(smem_address(&kv_tile.values[row][channel]), params.v.at(values, max(token, 0)), valid);
    }
    cp_async_commit();
  }
};

template <class T, int kHeadDim>
struct Rows : FlashWarp<T, kHeadDim, kHeadDim, kWarpQueries<kHeadDim> / 8, RowSums::kRounded> {
  static constexpr int kRowsPerLane = kWarpQueries<kHeadDim> / 8;
  using Base = FlashWarp<T, kHeadDim, kHeadDim, kRowsPerLane, RowSums::kRounded>;

  using Staging = typename Halo<kHeadDim>::Staging;

  // Calls `move(staged, token, channel)` for each of the lane's vectors, with a token of -1 if it is out of bounds. The
  // staging area has the first rows of all lanes, then their second rows, and so on.
  template <class Move>
  static CK_DEVICE void for_each_vec(Staging& staging, const Params& params, const Tile& tile, Move move) {
    const int lane = threadIdx.x % kWarpSize, channel = lane % Base::kVecs * kVec;
    const int own_token = tile.query_token(threadIdx.x / kWarpSize * kWarpQueries<kHeadDim> + lane % 8 * kRowsPerLane +
                                           lane / 8 % kRowsPerLane);
#pragma unroll
    for (int first = 0; first < kWarpQueries<kHeadDim>; first += kWarpSize / Base::kVecs) {
      const int row = first + lane / Base::kVecs, token = shuffle_idx(own_token, row);
      move(&staging[row][channel], channel < params.head_dim ? token : -1, channel);
    }
  }

  static CK_DEVICE void issue_load(Staging& staging, const Params& params, const Tile& tile, uint16_t* q) {
    for_each_vec(staging, params, tile, [&](uint16_t* staged, int token, int channel) {
      cp_async(smem_address(staged), token < 0 ? q : params.q.at(q + channel, token), token >= 0);
    });
    cp_async_commit();
  }

  CK_DEVICE void load(const Staging& staging) {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int i = 0; i < Base::kFragsM * kHeadDim / 16; ++i) {
      const int block = i % Base::kFragsM, step = i / Base::kFragsM;
      ldmatrix_x4(this->queries[block][step],
                  smem_address(&staging[16 * block + lane % 16][16 * step + lane / 16 * kVec]));
    }
  }

  CK_DEVICE void process_tile(const Halo<kHeadDim>& halo, unsigned iter, int part, float scale) {
    const uint32_t* const query_mask = &halo.query_mask[threadIdx.x / kWarpSize][halo.entry(iter, part)];
    if (!warp_any(query_mask[threadIdx.x % halo.kKeys])) return;
    // One instruction turns a lane's bits into predicates, if they are opaque and start at bit 1.
    int own_bits[Base::kFragsN][2];
#pragma unroll
    for (int i = 0; i < 2 * Base::kFragsN; ++i) {
      const uint32_t all = Pack<uint32_t, 2>::load(query_mask + Base::channel(i / 2)).words[i % 2];
      own_bits[i / 2][i % 2] = opaque(__funnelshift_r(all, all, Base::row(0) - 1));
    }
    Base::process_tile(halo.kv_tiles[iter % 2][part], scale,
                       [&](int r, int tile, int second) { return own_bits[tile][second] & 2 << r; });
  }

  CK_DEVICE void store(Staging& staging, const Params& params, const Tile& tile, uint16_t* out) {
#pragma unroll
    for (int r = 0; r < kRowsPerLane; ++r) {
      const float inverse_sum = __fdividef(1.0f, this->row_sum(r));
#pragma unroll
      for (int vec = 0; vec < Base::kVecs; ++vec) {
        const uint32_t pair =
            Format<T>::from_floats(this->acc_at(r, vec, 0) * inverse_sum, this->acc_at(r, vec, 1) * inverse_sum);
        Pack<uint16_t, 2>{{pair}}.store(&staging[8 * r + threadIdx.x % kWarpSize / 4][Base::channel(vec)]);
      }
    }
    sync_warp();
    for_each_vec(staging, params, tile, [&](const uint16_t* staged, int token, int channel) {
      if (token >= 0) Pack<uint16_t, kVec>::load(staged).store(params.out.at(out + channel, token));
    });
  }
};

// RTX cards have shared memory for two blocks per SM, which may then use more registers.
constexpr int kMinBlocksPerSm = CK_CUDA_ARCH == 900 ? 3 : 2;

template <class T, int kHeadDim>
__global__ void __launch_bounds__(kThreads, kMinBlocksPerSm) attention_kernel(const __grid_constant__ Params params) {
  __shared__ Halo<kHeadDim> halo;
  uint32_t batch = blockIdx.x;
  const int head = params.heads.divmod(batch);
  const Tile::Origin origin = Tile::locate(params.windows, batch);
  const Tile tile(params.windows, origin);
  const int iters = halo.iters(tile);
  if (threadIdx.x == 0) {
    halo.k = params.k.first(batch, head / params.gqa_group), halo.v = params.v.first(batch, head / params.gqa_group);
    halo.out = params.out.first(batch, head), halo.origin = origin;
  }
  Rows<T, kHeadDim> rows;
  rows.issue_load(halo.staging(1), params, tile, params.q.first(batch, head));
  halo.masks.fill(params.windows, kWarpQueries<kHeadDim>);
  __syncthreads();
  halo.look_up(params.windows, 0);
  __syncthreads();
  halo.issue_load(params, 0);
  cp_async_wait<1>();
  sync_warp();
  rows.load(halo.staging(1));
  // A key is looked up two iterations ahead, and its load is issued one ahead.
#pragma unroll 1
  for (int iter = 0; iter < iters; ++iter) {
    cp_async_wait<0>();
    __syncthreads();
    if (iter + 1 < iters) halo.issue_load(params, iter + 1);
    if (iter + 2 < iters && (iter + 2) % halo.kItersPerLookup == 0) halo.look_up(params.windows, iter + 2);
#pragma unroll
    for (int part = 0; part < halo.kParts; ++part) rows.process_tile(halo, iter, part, params.scale);
  }
  rows.store(halo.staging(iters), params, {params.windows, halo.origin}, halo.out);
}

struct Launch : Arguments {
  Plan plan() const { return {"mma", "neighborhood_attention_mma"}; }

  template <class T>
  void start(Stream stream) const {
    const auto kernel = params.head_dim > 64   ? attention_kernel<T, 128>
                        : params.head_dim > 32 ? attention_kernel<T, 64>
                                               : attention_kernel<T, 32>;
    launch_mma(kernel, blocks, kThreads, stream, params);
  }
  void operator()(Stream stream) const { dtype == DType::kFloat16 ? start<Float16>(stream) : start<BFloat16>(stream); }
};

void neighborhood_attention_mma(Call& call) { call.run(Launch{read_arguments(call)}); }

const Binding kBinding("neighborhood_attention_mma", neighborhood_attention_mma);

}  // namespace
}  // namespace ck::neighborhood
