// Local attention in 16 bits on mma.sync. A block has a tile of queries, and meets its halo in chunks.
#include "binding/packed.cuh"
#include "core/half_attention.cuh"
#include "core/scheduling.cuh"
#include "local/boxes.cuh"

namespace ck::local {
namespace {

constexpr int kRun = 8, kMaxChannels = 128;

// As many as the registers hold.
constexpr int warp_queries(int channels) { return channels > 64 ? 16 : 32; }
template <int kDim>
constexpr int kWarpQueries = warp_queries(kDim);

// (batch, tokens, heads, channels)
struct Tokens {
  uint16_t* data;
  int64_t batch_stride, head_stride;
  uint32_t token_bytes;

  static Tokens of(const Tensor& tensor) {
    tensor.require(tensor.columns() % kRun == 0 && tensor.stride(0) == 1 && tensor.rows_aligned(kRun),
                   "rows must be made of whole, aligned vectors of 8");
    tensor.require(tensor.extent(2) == 1 || tensor.stride(2) <= INT32_MAX, "tokens must be less than 4 GB apart");
    return {tensor.as<uint16_t>(), tensor.stride(3), tensor.stride(1), static_cast<uint32_t>(2 * tensor.stride(2))};
  }
  CK_DEVICE uint16_t* at(uint16_t* first, uint32_t token) const {
    return reinterpret_cast<uint16_t*>(reinterpret_cast<char*>(first) + uint64_t{token} * token_bytes);
  }
  CK_DEVICE uint16_t* first(int batch, int head) const { return data + batch * batch_stride + head * head_stride; }
};

struct Params {
  Tokens q, k, v, out;
  IndexDivisor heads;
  int group, channels;
  float scale;
  Boxes boxes;
};

// In shared memory. A turn takes a chunk from each of kParts even parts of the halo: most warps see only some of it,
// and so have about equal work between two barriers. Where they see more than half, that needs the second backwards.
template <int kDim>
struct Halo {
  using Chunk = KeyChunk<kDim>;
  static constexpr int kParts = (kDim > 64 ? 32 : 64) / Chunk::kKeys, kKeys = Chunk::kKeys, kTurnKeys = kParts * kKeys;
  // Each thread looks one key up, which lasts for some turns. The keys of twice as many are listed.
  static constexpr int kLookupTurns = kThreads / kTurnKeys, kListed = 2 * kThreads;

  Chunk chunks[2][kParts];
  QuerySets sets;
  // No registers are free for these.
  uint16_t *k, *v, *out;
  Tile::Origin origin;
  __align__(16) int tokens[kListed];
  __align__(8) uint32_t viewers[kWarps][kListed];

  static CK_DEVICE int turns(const Tile& tile) { return (tile.key_count() + kTurnKeys - 1) / kTurnKeys; }
  static CK_DEVICE int entry(unsigned turn, int part) { return turn * kTurnKeys % kListed + part * kKeys; }

  // A warp's queries and results pass through its share of the chunks that the turn would use, to move in whole lines.
  using Staging = uint16_t[kWarpQueries<kDim>][Chunk::kPitch];
  static_assert(kWarps * sizeof(Staging) == kParts * sizeof(Chunk));

  CK_DEVICE Staging& staging(unsigned turn) {
    return reinterpret_cast<Staging*>(chunks[turn % 2])[threadIdx.x / kWarp];
  }

  CK_DEVICE void look_up(const Boxes& boxes, int first_turn) {
    const Tile tile(boxes, origin);
    const int turn = first_turn + threadIdx.x / kTurnKeys, part = threadIdx.x / kKeys % kParts;
    const int chunk = part && boxes.are_views_wide ? 2 * turns(tile) - 1 - turn : part * turns(tile) + turn;
    const Key key = tile.key(chunk * kKeys + threadIdx.x % kKeys, sets);
    const int own = entry(first_turn, 0) + threadIdx.x;
    tokens[own] = key.token;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) viewers[warp][own] = key.viewers.words[warp];
  }

  CK_DEVICE void request(const Params& params, unsigned turn) {
    constexpr int kRuns = kDim / kRun, kOwn = kTurnKeys * kRuns / kThreads;
    const uint32_t first = threadIdx.x / kRuns * kOwn;
    const int channel = threadIdx.x % kRuns * kRun;
    const bool has_channel = channel < params.channels;
    uint16_t *const keys = k + (has_channel ? channel : 0), *const values = v + (has_channel ? channel : 0);
    const auto own = Pack<int, kOwn>::load(&tokens[entry(turn, 0) + first]);
    Chunk& chunk = chunks[turn % 2][first / kKeys];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int token = own.words[i], row = first % kKeys + i;
      const bool exists = token >= 0 && has_channel;
      copy_async(shared_address(&chunk.keys[row][channel]), params.k.at(keys, max(token, 0)), exists);
      copy_async(shared_address(&chunk.values[row][channel]), params.v.at(values, max(token, 0)), exists);
    }
    commit_copies();
  }
};

template <class T, int kDim>
struct Rows : HalfRows<T, kDim, kDim, kWarpQueries<kDim> / 8, Totals::kRounded> {
  static constexpr int kOwn = kWarpQueries<kDim> / 8;
  using Base = HalfRows<T, kDim, kDim, kOwn, Totals::kRounded>;

  using Staging = typename Halo<kDim>::Staging;

  // Hands `move(staged, token, channel)` the lane's share of the runs, with a token of -1 for those that do not exist.
  // The staging area has the first rows of all lanes, then their second rows, and so on.
  template <class Move>
  static CK_DEVICE void for_each_run(Staging& staging, const Params& params, const Tile& tile, Move move) {
    const int lane = threadIdx.x % kWarp, channel = lane % Base::kRuns * kRun;
    const int own_token =
        tile.query_token(threadIdx.x / kWarp * kWarpQueries<kDim> + lane % 8 * kOwn + lane / 8 % kOwn);
#pragma unroll
    for (int first = 0; first < kWarpQueries<kDim>; first += kWarp / Base::kRuns) {
      const int row = first + lane / Base::kRuns, token = from_lane(own_token, row);
      move(&staging[row][channel], channel < params.channels ? token : -1, channel);
    }
  }

  static CK_DEVICE void request(Staging& staging, const Params& params, const Tile& tile, uint16_t* q) {
    for_each_run(staging, params, tile, [&](uint16_t* staged, int token, int channel) {
      copy_async(shared_address(staged), token < 0 ? q : params.q.at(q + channel, token), token >= 0);
    });
    commit_copies();
  }

  CK_DEVICE void load(const Staging& staging) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int i = 0; i < Base::kBlocks * kDim / 16; ++i) {
      const int block = i % Base::kBlocks, step = i / Base::kBlocks;
      load_tiles(this->queries[block][step],
                 shared_address(&staging[16 * block + lane % 16][16 * step + lane / 16 * kRun]));
    }
  }

  CK_DEVICE void meet(const Halo<kDim>& halo, unsigned turn, int part, float scale) {
    const uint32_t* const viewers = &halo.viewers[threadIdx.x / kWarp][halo.entry(turn, part)];
    if (!any_lane(viewers[threadIdx.x % halo.kKeys])) return;
    // One instruction turns a lane's bits into conditions, if they are opaque and start at bit 1.
    int own_bits[Base::kTiles][2];
#pragma unroll
    for (int i = 0; i < 2 * Base::kTiles; ++i) {
      const uint32_t all = Pack<uint32_t, 2>::load(viewers + Base::channel(i / 2)).words[i % 2];
      own_bits[i / 2][i % 2] = opaque(__funnelshift_r(all, all, Base::row(0) - 1));
    }
    Base::meet(halo.chunks[turn % 2][part], scale,
               [&](int own, int tile, int second) { return own_bits[tile][second] & 2 << own; });
  }

  CK_DEVICE void store(Staging& staging, const Params& params, const Tile& tile, uint16_t* out) {
#pragma unroll
    for (int own = 0; own < kOwn; ++own) {
      const float factor = __fdividef(1.0f, this->total(own));
#pragma unroll
      for (int run = 0; run < Base::kRuns; ++run) {
        const uint32_t pair = Format<T>::encode(this->sum(own, run, 0) * factor, this->sum(own, run, 1) * factor);
        Pack<uint16_t, 2>{{pair}}.store(&staging[8 * own + threadIdx.x % kWarp / 4][Base::channel(run)]);
      }
    }
    sync_lanes();
    for_each_run(staging, params, tile, [&](const uint16_t* staged, int token, int channel) {
      if (token >= 0) Pack<uint16_t, kRun>::load(staged).store(params.out.at(out + channel, token));
    });
  }
};

// RTX cards have shared memory for two blocks, which may then use more registers.
constexpr int kResidentBlocks = CK_CUDA_ARCH == 900 ? 3 : 2;

template <class T, int kDim>
__global__ void __launch_bounds__(kThreads, kResidentBlocks) attend_kernel(const __grid_constant__ Params params) {
  __shared__ Halo<kDim> halo;
  uint32_t batch = blockIdx.x;
  const int head = params.heads.split(batch);
  const Tile::Origin origin = Tile::locate(params.boxes, batch);
  const Tile tile(params.boxes, origin);
  const int turns = halo.turns(tile);
  if (threadIdx.x == 0) {
    halo.k = params.k.first(batch, head / params.group), halo.v = params.v.first(batch, head / params.group);
    halo.out = params.out.first(batch, head), halo.origin = origin;
  }
  Rows<T, kDim> rows;
  rows.request(halo.staging(1), params, tile, params.q.first(batch, head));
  halo.sets.fill(params.boxes, kWarpQueries<kDim>);
  __syncthreads();
  halo.look_up(params.boxes, 0);
  __syncthreads();
  halo.request(params, 0);
  wait_for_copies<1>();
  sync_lanes();
  rows.load(halo.staging(1));
  // A key is looked up two turns ahead, and requested one.
#pragma unroll 1
  for (int turn = 0; turn < turns; ++turn) {
    wait_for_copies<0>();
    __syncthreads();
    if (turn + 1 < turns) halo.request(params, turn + 1);
    if (turn + 2 < turns && (turn + 2) % halo.kLookupTurns == 0) halo.look_up(params.boxes, turn + 2);
#pragma unroll
    for (int part = 0; part < halo.kParts; ++part) rows.meet(halo, turn, part, params.scale);
  }
  rows.store(halo.staging(turns), params, {params.boxes, halo.origin}, halo.out);
}

struct Launch {
  const Params& params;
  DType dtype;
  int64_t batch;

  Plan plan() const { return {"mma", "boxes"}; }

  template <class T>
  void start(Stream stream) const {
    const auto kernel = params.channels > 64   ? attend_kernel<T, 128>
                        : params.channels > 32 ? attend_kernel<T, 64>
                                               : attend_kernel<T, 32>;
    launch(kernel, batch * params.boxes.tile_count() * params.heads.divisor, kThreads, stream, params);
  }
  void operator()(Stream stream) const { dtype == DType::kFloat16 ? start<Float16>(stream) : start<BFloat16>(stream); }
};

Axis read_axis(Call& call) {
  Axis axis = {};
  axis.queries = static_cast<int>(call.integer("queries", 1, kMaxExtent));
  axis.border = static_cast<Border>(call.integer("border", 0, 2));
  axis.keys =
      static_cast<int>(call.integer("keys", axis.queries, axis.border == Border::kCausal ? kMaxExtent : axis.queries));
  axis.widest = static_cast<int>(call.integer("size", 1, axis.border == Border::kCuts ? 2 * axis.keys : axis.keys));
  return axis;
}

// After the tensors and the scale come the three axes, and then nothing or a height and width for each plane of keys.
void attend_to_boxes(Call& call) {
  const Tensor q = read_with_rank(call, "q", 4).dtype_in({DType::kFloat16, DType::kBFloat16});
  q.require(q.numel() > 0 && q.columns() <= kMaxChannels, "must not be empty, nor have more than 128 channels");
  const Tensor k = read_with_rank(call, "k", 4).dtype_is(q.dtype);
  k.shape_is({q.extent(3), k.extent(2), k.extent(1), q.columns()})
      .require(k.extent(1) > 0 && q.extent(1) % k.extent(1) == 0, "its heads must divide those of q");
  Params params = {};
  params.q = Tokens::of(q), params.k = Tokens::of(k),
  params.v = Tokens::of(call.tensor("v").dtype_is(q.dtype).shaped_like(k));
  params.out = Tokens::of(call.tensor("out").dtype_is(q.dtype).shaped_like(q).packed());
  params.heads = IndexDivisor(q.extent(1)), params.group = static_cast<int>(q.extent(1) / k.extent(1));
  params.channels = static_cast<int>(q.columns()), params.scale = call.finite("scale") * kLog2E;

  Boxes& boxes = params.boxes;
  boxes.time = read_axis(call), boxes.height = read_axis(call), boxes.width = read_axis(call);
  q.require(q.extent(2) == 1.0 * boxes.time.queries * boxes.height.queries * boxes.width.queries,
            "must have the axes' tokens");
  k.require(k.extent(2) == 1.0 * boxes.time.keys * boxes.height.keys * boxes.width.keys && k.extent(2) <= kMaxExtent,
            "must have the axes' tokens, and at most 2^29");
  if (call.has_more()) boxes.window_planes = boxes.time.keys;
  k.require(boxes.window_planes <= kMaxPlanes, "must have at most 256 planes if each has its own window");
  for (int plane = 0; plane < boxes.window_planes; ++plane) {
    boxes.windows[plane].height = static_cast<int>(call.integer("height", 1, boxes.height.widest));
    boxes.windows[plane].width = static_cast<int>(call.integer("width", 1, boxes.width.widest));
  }
  boxes.choose_tile(ceil_log2(kWarps * warp_queries(params.channels)));
  call.run(Launch{params, q.dtype, q.extent(3)});
}

const Binding kBinding("attend_to_boxes", attend_to_boxes);

}  // namespace
}  // namespace ck::local
