// Neighborhood attention in 16 bits on the WMMA of RDNA3 and RDNA4. A block has a tile of queries, and loops over its
// halo in KV tiles. The scores and PV are computed transposed, so that a lane keeps to one query of each 16.
#include "attention/neighborhood/arguments.h"
#include "core/scheduling.cuh"
#include "core/simt/half_tile.cuh"

namespace ck::neighborhood {
namespace {

#if CK_WMMA
constexpr int kKeys = 32;
using Vec = Pack<uint16_t, kVec>;

// In shared memory. The padding avoids bank conflicts.
template <int kHeadDim>
struct Halo {
  __align__(16) uint16_t keys[kKeys][kHeadDim + kVec], values[kHeadDim][kKeys + kVec];
  QueryMasks masks;
  // Each thread looks up one key.
  __align__(16) int tokens[kThreads];
  __align__(16) uint32_t query_mask[kWarps][kThreads];

  CK_DEVICE void look_up(const Tile& tile, int first_key) {
    const Key key = tile.key(first_key + threadIdx.x, masks);
    tokens[threadIdx.x] = key.token;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) query_mask[warp][threadIdx.x] = key.query_mask.words[warp];
  }
};

// A thread's part of the next KV tile, which waits in registers: 8 channels of some adjacent keys.
template <int kHeadDim>
class RegisterStage {
 public:
  // What no query attends to becomes zero.
  CK_DEVICE void load(const Params& params, const int* tokens, uint16_t* k, uint16_t* v) {
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i) {
      const int token = tokens[first_key() + i];
      const bool valid = token >= 0 && channel() < params.head_dim;
      keys_[i] = valid ? Vec::load(params.k.at(k + channel(), token)) : Vec{};
      values_[i] = valid ? Vec::load(params.v.at(v + channel(), token)) : Vec{};
    }
  }

  // Transposes V.
  CK_DEVICE void store(Halo<kHeadDim>& halo) const {
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i) keys_[i].store(&halo.keys[first_key() + i][channel()]);
#pragma unroll
    for (int c = 0; c < kVec; ++c) {
      Pack<uint16_t, kOwnKeys> row = {};
#pragma unroll
      for (int i = 0; i < kOwnKeys; ++i)
        row.words[i / 2] |= (values_[i].words[c / 2] >> c % 2 * 16 & 0xffffu) << i % 2 * 16;
      row.store(&halo.values[channel() + c][first_key()]);
    }
  }

 private:
  static constexpr int kOwnKeys = kKeys * kHeadDim / kVec / kThreads, kThreadsPerVec = kKeys / kOwnKeys;

  static CK_DEVICE int first_key() { return threadIdx.x % kThreadsPerVec * kOwnKeys; }
  static CK_DEVICE int channel() { return threadIdx.x / kThreadsPerVec * kVec; }

  Vec keys_[kOwnKeys], values_[kOwnKeys];
};

// A warp's queries, with their online softmax.
template <class T, int kHeadDim>
class Queries {
 public:
  CK_DEVICE Queries(const Params& params, const Tile& tile, uint16_t* q) {
#pragma unroll
    for (int r = 0; r < kOwn; ++r) {
      const int token = own_token(tile, r);
      row_max_[r] = -FLT_MAX;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int channel = step * kTileSize + tile_row();
        const bool valid = token >= 0 && channel < params.head_dim;
        queries_[r][step] = HalfFragment::from_halves(valid ? Vec::load(params.q.at(q + channel, token)) : Vec{});
      }
    }
  }

  // 16 keys from `first` on. `query_mask` has the warp's word for each of them.
  CK_DEVICE void attend(const Halo<kHeadDim>& halo, int first, const uint32_t* query_mask, float scale) {
    if (!warp_any(query_mask[tile_column()])) return;
    FloatTile scores[kOwn] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const auto keys = HalfFragment::load(&halo.keys[first + wmma_row()][step * kTileSize]);
#pragma unroll
      for (int r = 0; r < kOwn; ++r) scores[r] = wmma<T>(keys, queries_[r][step], scores[r]);
      if (step % 2) limit_hoisting();
    }
    const auto masks = Pack<uint32_t, kTileAcc>::load(query_mask + tile_row());
    HalfFragment probs[kOwn];
#pragma unroll
    for (int r = 0; r < kOwn; ++r) {
      probs[r] =
          softmax(r, make_floats<kTileAcc>([&](int i) {
                    return masks.words[i] >> (r * kTileSize + tile_column()) & 1 ? scores[r][i] * scale : -INFINITY;
                  }));
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const auto values = HalfFragment::load(&halo.values[step * kTileSize + wmma_row()][first]);
#pragma unroll
      for (int r = 0; r < kOwn; ++r) acc_[r][step] = wmma<T>(values, probs[r], acc_[r][step]);
      if (step % 2) limit_hoisting();
    }
  }

  CK_DEVICE void store(const Params& params, const Tile& tile, uint16_t* out) const {
#pragma unroll
    for (int r = 0; r < kOwn; ++r) {
      const int token = own_token(tile, r);
      const float inverse_sum = 1.0f / (row_sum_[r] + shuffle_xor(row_sum_[r], kTileSize));
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int channel = step * kTileSize + tile_row();
        if (token < 0 || channel >= params.head_dim) continue;
        store_floats(reinterpret_cast<T*>(params.out.at(out + channel, token)),
                     make_floats<kTileAcc>([&](int i) { return acc_[r][step][i] * inverse_sum; }));
      }
    }
  }

 private:
  static constexpr int kOwn = kWarpQueries<kHeadDim> / kTileSize, kSteps = kHeadDim / kTileSize;
  // Lazy rescaling: a probability may reach 2 to this power, so that most keys leave the row max as it is.
  static constexpr float kRescaleThreshold = 8;

  static CK_DEVICE int own_token(const Tile& tile, int r) {
    return tile.query_token(threadIdx.x / kWarpSize * kWarpQueries<kHeadDim> + r * kTileSize + tile_column());
  }

  // The two lanes of a query share its max, and each has a part of its sum.
  CK_DEVICE HalfFragment softmax(int r, const Floats<kTileAcc>& scores) {
    float own_max = row_max_[r];
#pragma unroll
    for (int i = 0; i < kTileAcc; ++i) own_max = fmaxf(own_max, scores[i]);
    if (warp_any(own_max - row_max_[r] > kRescaleThreshold)) {
      const float new_max = fmaxf(own_max, shuffle_xor(own_max, kTileSize)), rescale = fast_exp2(row_max_[r] - new_max);
      row_max_[r] = new_max, row_sum_[r] *= rescale;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) acc_[r][step] *= rescale;
    }
    const auto probs = Pack<T, kTileAcc>::from_floats(
        make_floats<kTileAcc>([&](int i) { return fast_exp2(scores[i] - row_max_[r]); }));
    const auto rounded = probs.to_floats();
#pragma unroll
    for (int i = 0; i < kTileAcc; ++i) row_sum_[r] += rounded[i];
    return HalfFragment::from_halves(__builtin_bit_cast(Vec, probs));
  }

  HalfFragment queries_[kOwn][kSteps];
  FloatTile acc_[kOwn][kSteps] = {};
  float row_max_[kOwn], row_sum_[kOwn] = {};
};

template <class T, int kHeadDim>
CK_DEVICE void attend_tile(const Params& params) {
  __shared__ Halo<kHeadDim> halo;
  uint32_t batch = blockIdx.x;
  const int head = params.heads.divmod(batch), kv_head = head / params.gqa_group;
  const Tile tile(params.windows, Tile::locate(params.windows, batch));
  uint16_t *const k = params.k.first(batch, kv_head), *const v = params.v.first(batch, kv_head);
  Queries<T, kHeadDim> queries(params, tile, params.q.first(batch, head));
  RegisterStage<kHeadDim> next;
  halo.masks.fill(params.windows, kWarpQueries<kHeadDim>);
#pragma unroll 1
  for (int first_key = 0; first_key < tile.key_count(); first_key += kKeys) {
    const int entry = first_key % kThreads;
    __syncthreads();
    if (entry == 0) {
      halo.look_up(tile, first_key);
      __syncthreads();
      next.load(params, halo.tokens, k, v);
    }
    next.store(halo);
    __syncthreads();
    if (entry + kKeys < kThreads) next.load(params, halo.tokens + entry + kKeys, k, v);
#pragma unroll 1
    for (int first = 0; first < kKeys; first += kTileSize)
      queries.attend(halo, first, &halo.query_mask[threadIdx.x / kWarpSize][entry + first], params.scale);
  }
  queries.store(params, tile, params.out.first(batch, head));
}
#endif

template <class T, int kHeadDim>
__global__ void __launch_bounds__(kThreads) wmma_attention_kernel([[maybe_unused]] const Params params) {
#if CK_WMMA
  attend_tile<T, kHeadDim>(params);
#elif defined(CK_HIP)
  __builtin_trap();
#else
  __trap();
#endif
}

struct Launch : Arguments {
  Plan plan() const { return {"simt", "neighborhood_attention_simt"}; }

  template <class T>
  void start(Stream stream) const {
    void (*const kernels[])(Params) = {wmma_attention_kernel<T, 32>, wmma_attention_kernel<T, 64>,
                                       wmma_attention_kernel<T, 128>};
    launch(kernels[(params.head_dim > 32) + (params.head_dim > 64)], blocks, kThreads, stream, params);
  }
  void operator()(Stream stream) const { dtype == DType::kFloat16 ? start<Float16>(stream) : start<BFloat16>(stream); }
};

void neighborhood_attention_simt(Call& call) { call.run(Launch{read_arguments(call)}); }

const Binding kBinding("neighborhood_attention_simt", neighborhood_attention_simt);

}  // namespace
}  // namespace ck::neighborhood
