#include "attention/exact/sm90/attention.cuh"

#include <algorithm>

#include "binding/call.h"

namespace ck::exact_attention {
namespace {

constexpr int kMaxHeadDim = 128, kVector = kVectorWidth<uint16_t>;
constexpr int64_t kMaxCount = 1 << 30;

struct Launch {
  View q, k, v;
  uint32_t num_sms;
  Params params;

  Plan plan() const { return {"sm90", "exact_attention_sm90"}; }

  template <class T, int kHeadDim>
  void start(Stream stream) const {
    const auto kernel = attention_kernel<T, kHeadDim>;
    constexpr int kSmemBytes = Pipeline<kHeadDim>::kSmemBytes;
    // The launch does this too, but the tensor maps need the context that it gives to a new thread.
    set_max_dynamic_smem(kernel, kSmemBytes);
    Params mapped = params;
    mapped.q = make_heads_tensor_map(q, params.consumers * kWarpgroupQueries);
    mapped.k = make_heads_tensor_map(k, kStepKeys), mapped.v = make_heads_tensor_map(v, kStepKeys);
    launch(kernel, std::min(params.tiles, num_sms), kThreads, stream, mapped, kSmemBytes);
  }

  template <class T>
  void start(Stream stream) const {
    params.head_dim > 96 ? start<T, 128>(stream) : params.head_dim > 64 ? start<T, 96>(stream) : start<T, 64>(stream);
  }

  void operator()(Stream stream) const {
    q.dtype == DType::kFloat16 ? start<Float16>(stream) : start<BFloat16>(stream);
  }
};

Tensor read_heads(Call& call, const char* name) {
  const Tensor x = call.tensor(name).dtype_in({DType::kFloat16, DType::kBFloat16});
  x.require(x.rank == 4 && x.numel() > 0, "must be (batch, heads, tokens, head_dim), each at least 1");
  x.require(x.columns() % kVector == 0 && x.columns() <= kMaxHeadDim, "head_dim must be a multiple of 8 up to 128");
  x.require(x.stride(0) == 1 && x.rows_aligned(kVector), "rows must be contiguous and aligned to 16 bytes");
  return x.require(x.extent(1) <= kMaxCount, "must have at most 2^30 tokens").not_expanded();
}

// That order balances causal tiles best, but reads all heads at once. So their K and V must fit an H100's L2, or
// several thread blocks must share each.
bool suits_longest_first(const View& k, int64_t num_sms) {
  constexpr int64_t kCachedBytes = 32 << 20, kMinSharers = 3;
  return 2 * k.numel() * info(k.dtype).bytes <= kCachedBytes || k.extent(3) * k.extent(2) * kMinSharers <= num_sms;
}

void exact_attention_sm90(Call& call) {
  const Tensor q = read_heads(call, "q"), k = read_heads(call, "k").dtype_is(q.dtype);
  const int64_t batch = q.extent(3), heads = q.extent(2), queries = q.extent(1);
  k.shape_is({batch, k.extent(2), k.extent(1), q.columns()})
      .require(heads % k.extent(2) == 0, "its heads must divide those of q");
  const Tensor v = read_heads(call, "v").dtype_is(q.dtype).shaped_like(k);
  const Tensor out = read_heads(call, "out").dtype_is(q.dtype).shaped_like(q);
  Params params = {};
  params.out = out.as<uint16_t>();
  params.out_batch_stride = out.stride(3), params.out_head_stride = out.stride(2),
  params.out_row_stride = out.stride(1);
  if (!call.skip_none())
    params.lse =
        call.tensor("lse").dtype_is(DType::kFloat32).shape_is({batch, heads, queries}).contiguous().as<float>();
  // Masked scores are -inf, and must stay so when they are scaled.
  params.scale = std::clamp(call.non_negative("scale") * kLog2E, FLT_MIN, FLT_MAX);
  params.is_causal = call.flag("is_causal");
  params.consumers = static_cast<int>(call.integer("consumers", 1, kMaxConsumers));
  const auto num_sms = static_cast<uint32_t>(call.integer("num_sms", 1, 1 << 16));

  const int64_t tiles_per_head = ceil_div(queries, params.consumers * kWarpgroupQueries);
  q.require(batch * heads * tiles_per_head <= kMaxCount, "must have at most 2^30 tiles of queries");
  params.queries = static_cast<int>(queries), params.keys = static_cast<int>(k.extent(1));
  params.head_dim = static_cast<int>(q.columns());
  params.tiles = static_cast<uint32_t>(batch * heads * tiles_per_head);
  params.heads = FastDivmod(heads), params.gqa_group = FastDivmod(heads / k.extent(2));
  params.longest_first = params.is_causal && suits_longest_first(k, num_sms);
  params.all_heads = FastDivmod(batch * heads), params.tiles_per_head = FastDivmod(tiles_per_head);
  call.run(Launch{q, k, v, num_sms, params});
}

const Binding kBinding("exact_attention_sm90", exact_attention_sm90);

}  // namespace
}  // namespace ck::exact_attention
