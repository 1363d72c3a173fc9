// Local attention in 16 bits on mma.sync. Each of four warps has 16 queries of a tile, and meets its halo in chunks.
#include "binding/packed.cuh"
#include "core/half_attention.cuh"
#include "local/boxes.cuh"
#include "platform/lanes.cuh"

namespace ck::local {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarp, kRun = 8, kMaxChannels = 128;

// (batch, tokens, heads, channels)
struct Tokens {
  uint16_t* data;
  int64_t batch_stride, token_stride, head_stride;

  static Tokens of(const Tensor& tensor) {
    tensor.require(tensor.columns() % kRun == 0 && tensor.stride(0) == 1 && tensor.rows_aligned(kRun),
                   "rows must be made of whole, aligned vectors of 8");
    return {tensor.as<uint16_t>(), tensor.stride(3), tensor.stride(2), tensor.stride(1)};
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

template <int kDim>
struct Chunk : KeyChunk<kDim> {
  static constexpr int kKeys = KeyChunk<kDim>::kKeys;

  uint16_t viewers[kWarps][kKeys];

  // Each warp fetches a quarter of the keys.
  CK_DEVICE void request(const Params& params, const Tile& tile, int first_key, const uint16_t* k, const uint16_t* v) {
    constexpr int kOwn = kKeys / kWarps, kRuns = kDim / kRun;
    const int lane = threadIdx.x % kWarp, first = threadIdx.x / kWarp * kOwn, channel = lane % kRuns * kRun;
    const Key key = tile.key(first_key + first + lane % kOwn);
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      if (lane < kOwn) viewers[warp][first + lane] = static_cast<uint16_t>(key.viewers >> 16 * warp);
    }
#pragma unroll
    for (int pass = 0; pass < kOwn; pass += kWarp / kRuns) {
      const int row = pass + lane / kRuns, token = from_lane(key.viewers ? key.token : -1, row);
      const bool exists = token >= 0 && channel < params.channels;
      copy_async(shared_address(&this->keys[first + row][channel]),
                 exists ? k + token * params.k.token_stride + channel : k, exists);
      copy_async(shared_address(&this->values[first + row][channel]),
                 exists ? v + token * params.v.token_stride + channel : v, exists);
    }
    commit_copies();
  }

  // Of a lane's two keys in a tile of 8, for its two rows: bits 0 and 16 for the first row, 8 and 24 for the second.
  CK_DEVICE uint32_t viewer_bits(int tile) const {
    const int lane = threadIdx.x % kWarp;
    return Pack<uint16_t, 2>::load(&viewers[threadIdx.x / kWarp][8 * tile + lane % 4 * 2]).words[0] >> lane / 4;
  }
};

template <class T, int kDim>
struct Rows : HalfRows<T, kDim> {
  using Base = HalfRows<T, kDim>;

  static CK_DEVICE int token(const Tile& tile, int half) {
    return tile.query_token(threadIdx.x / kWarp * 16 + Base::row(half));
  }

  CK_DEVICE void load(const Params& params, const Tile& tile, const uint16_t* q) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = token(tile, half);
      this->load_query(half, own < 0 ? nullptr : q + own * params.q.token_stride, params.channels);
    }
  }

  CK_DEVICE void meet(const Chunk<kDim>& chunk, float scale) {
    uint32_t seen = 0;
#pragma unroll
    for (int tile = 0; tile < Base::kTiles; ++tile) seen |= chunk.viewer_bits(tile);
    if (!any_lane(seen & 0x01010101u)) return;
    Base::meet(chunk, scale, [&](int half, int tile, int second) {
      return chunk.viewer_bits(tile) & 1u << (16 * second + 8 * half);
    });
  }

  CK_DEVICE void store(const Params& params, const Tile& tile, uint16_t* out) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float factor = __fdividef(1.0f, Base::row_sum(this->total[half]));
      const int own = token(tile, half);
#pragma unroll
      for (int run = 0; run < Base::kRuns; ++run) {
        if (own < 0 || run * kRun >= params.channels) continue;
        const float* const sums = &this->sums[run][2 * half];
        const Pack<uint16_t, 2> pair = {{Format<T>::encode(sums[0] * factor, sums[1] * factor)}};
        pair.store(out + own * params.out.token_stride + Base::channel(run));
      }
    }
  }
};

template <class T, int kDim>
__global__ void __launch_bounds__(kThreads) attend_kernel(const __grid_constant__ Params params) {
  constexpr int kKeys = Chunk<kDim>::kKeys;
  __shared__ Chunk<kDim> chunks[2];
  uint32_t batch = blockIdx.x;
  const int head = params.heads.split(batch);
  const Tile tile(params.boxes, batch);
  const uint16_t *const k = params.k.first(batch, head / params.group), *const v =
                                                                            params.v.first(batch, head / params.group);
  Rows<T, kDim> rows;
  rows.load(params, tile, params.q.first(batch, head));
  // The first turn only requests.
#pragma unroll 1
  for (int turn = 0; (turn - 1) * kKeys < tile.key_count(); ++turn) {
    wait_for_copies<0>();
    __syncthreads();
    if (turn * kKeys < tile.key_count()) chunks[turn & 1].request(params, tile, turn * kKeys, k, v);
    if (turn) rows.meet(chunks[~turn & 1], params.scale);
  }
  rows.store(params, tile, params.out.first(batch, head));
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
  boxes.choose_tile();
  call.run(Launch{params, q.dtype, q.extent(3)});
}

const Binding kBinding("attend_to_boxes", attend_to_boxes);

}  // namespace
}  // namespace ck::local
