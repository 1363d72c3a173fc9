// Split-KV attention on mma.sync. A block has the query rows of one KV head. Warps without rows only load.
#include "binding/launch_mma.cuh"
#include "core/reduce.cuh"
#include "core/scheduling.cuh"
#include "decoding/mma/loaders.cuh"

namespace ck::decoding {
namespace {

// A split's accumulator is as large as a key for each row, so a short cache uses fewer splits than there are blocks.
constexpr int kMinKeysPerSplit = 32;
// The registers hold the accumulator of so many channels. Two warps share the rows of a larger head_dim.
constexpr int kValueWidth = 128, kWarpRows = 16;

struct Params : Problem {
  Output output;  // written directly if there is only one split
};

// Over the quad that shares a row.
CK_DEVICE float sum_over_quad(float x) { return warp_reduce(x, 4, Sum{}); }

template <class T, int kHeadDim>
struct Rows : FlashWarp<T, kHeadDim, kValueWidth, 2, RowSums::kExact> {
  using Base = FlashWarp<T, kHeadDim, kValueWidth, 2, RowSums::kExact>;
  static constexpr int kWarpsPerRow = kHeadDim / kValueWidth;

  int first, first_channel, ends[2];
  float offset[2] = {};  // the zero point's term, which a page's scores and `row_max` lack

  CK_DEVICE Rows(const BlockWork& work) {
    // Where few warps have rows, blocks that share an SM should not all use the same tensor core.
    const int warp = (threadIdx.x / kWarpSize + (blockIdx.x * 0x9e3779b9u >> 30)) % kWarps;
    first = warp / kWarpsPerRow * kWarpRows, first_channel = warp % kWarpsPerRow * kValueWidth;
#pragma unroll
    for (int half = 0; half < 2; ++half) ends[half] = work.end_for(row_in_block(half)) - Base::channel(0);
  }

  CK_DEVICE int row_in_block(int half) const { return first + Base::row(half); }

  // Rows past the block's repeat its last, and are not stored.
  CK_DEVICE const uint16_t* source(const BlockWork& work, int half) const {
    return static_cast<const uint16_t*>(work.problem.q.data) +
           work.query_offset(min(row_in_block(half), work.rows - 1));
  }

  CK_DEVICE void load(const BlockWork& work) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint16_t* const row = source(work, half);
#pragma unroll
      for (int vec = 0; vec < Base::kVecs; ++vec) {
        const bool valid = vec * Base::kVec < work.problem.splits.head_dim;
        this->query(half, vec) = valid ? Pack<uint16_t, 2>::load(row + Base::channel(vec)).words[0] : 0;
      }
    }
  }

  // q · (zero_point + scale * code) is q · zero_point + (q * scale) · code.
  CK_DEVICE void load_for_int8(const BlockWork& work) {
    const float* const zero_points = work.qparams(work.problem.k_qparams, work.begin);
    const uint16_t* const sources[2] = {source(work, 0), source(work, 1)};
    const uint32_t zero = work.problem.capacity % kPageRows;
    float shift[2] = {};
#pragma unroll
    for (int vec = 0; vec < Base::kVecs; ++vec) {
      if (vec % 16 == 0) limit_reordering(__float_as_uint(shift[0] + shift[1]) & zero);
      const Floats<2> zero_point = load_floats<2>(zero_points + Base::channel(vec));
      const Floats<2> scale = load_floats<2>(zero_points + kHeadDim + Base::channel(vec));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float2 q = Format<T>::to_floats(Pack<uint16_t, 2>::load(sources[half] + Base::channel(vec)).words[0]);
        shift[half] = fmaf(q.x, zero_point[0], fmaf(q.y, zero_point[1], shift[half]));
        this->query(half, vec) = Format<T>::from_floats(q.x * scale[0], q.y * scale[1]);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) offset[half] = sum_over_quad(shift[half]) * work.problem.scale;
  }

  // Likewise, PV follows from the accumulator over V's codes.
  CK_DEVICE void dequantize_acc(const BlockWork& work) {
    const float* const zero_points = work.qparams(work.problem.v_qparams, work.begin) + first_channel;
#pragma unroll
    for (int vec = 0; vec < Base::kAccVecs; ++vec) {
      const Floats<2> zero_point = load_floats<2>(zero_points + Base::channel(vec));
      const Floats<2> scale = load_floats<2>(zero_points + kHeadDim + Base::channel(vec));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& value = this->acc_at(i / 2, vec, i % 2);
        value = fmaf(value, scale[i % 2], this->row_sum(i / 2) * zero_point[i % 2]);
      }
    }
  }

  CK_DEVICE void store(const BlockWork& work, const Output& output) {
    const Splits& splits = work.problem.splits;
    const int channel = first_channel + Base::channel(0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (row_in_block(half) >= work.rows) continue;
      const float row_sum = this->row_sum(half), row_max = this->row_max[half] + offset[half];
      const int64_t split_index = work.split_index(row_in_block(half));
      const auto store_vecs = [&](auto* target, float inverse_sum) {
#pragma unroll
        for (int vec = 0; vec < Base::kAccVecs; ++vec) {
          if (first_channel + vec * Base::kVec < splits.head_dim)
            store_floats<2>(target + channel + vec * Base::kVec,
                            {{this->acc_at(half, vec, 0) * inverse_sum, this->acc_at(half, vec, 1) * inverse_sum}});
        }
      };
      if (splits.count == 1) {
        if (channel == 0) output.set_lse(split_index, row_max, row_sum);
        store_vecs(static_cast<T*>(output.out.data) + Output::offset(splits, split_index),
                   row_sum == 0 ? 0 : __fdividef(1.0f, row_sum));
      } else {
        if (channel == 0) splits.stats[split_index] = make_float2(row_max, row_sum);
        if (row_sum != 0) store_vecs(splits.acc + split_index * splits.head_dim, 1);
      }
    }
  }
};

// ops/decoding/split_kv.py assumes this occupancy.
template <class Loader>
constexpr int kMinBlocksPerSm = CK_CUDA_ARCH == 900 && Loader::kHeadDim == kValueWidth ? 3 : 2;

template <class T, class Loader>
__global__ void __launch_bounds__(kThreads, kMinBlocksPerSm<Loader>)
    split_kv_kernel(const __grid_constant__ Params params) {
  const BlockWork work(params, Loader::kKeys, kMinKeysPerSplit / Loader::kKeys, Loader::kIsInt8);
  Loader loader;
  loader.start_loading(work);
  Rows<T, Loader::kHeadDim> rows(work);
  const bool has_work = rows.first < work.rows && work.begin < work.end;
  if (has_work) Loader::kIsInt8 ? rows.load_for_int8(work) : rows.load(work);
#pragma unroll 1
  for (int start = work.begin; start < work.end; start += Loader::kKeys) {
    const KvTile<Loader::kHeadDim>& kv = loader.next_tile(work, start);
    const auto is_visible = [&](int half, int tile, int second) { return start + 8 * tile + second < rows.ends[half]; };
    if (has_work) rows.process_tile(kv, params.scale, is_visible, rows.first_channel);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) rows.row_sum(half) = sum_over_quad(rows.row_sum(half));
  if (Loader::kIsInt8 && has_work) rows.dequantize_acc(work);
  rows.store(work, params.output);
}

struct Launch {
  Params problem;

  Plan plan() const { return {"mma", "split_kv_mma"}; }

  template <class T>
  auto for_floats() const {
    return problem.splits.head_dim > kValueWidth ? split_kv_kernel<T, FloatLoader<256>>
                                                 : split_kv_kernel<T, FloatLoader<128>>;
  }
  void operator()(Stream stream) const {
    const auto kernel = problem.cache_dtype == DType::kInt8      ? split_kv_kernel<BFloat16, Int8Loader>
                        : problem.cache_dtype == DType::kFloat16 ? for_floats<Float16>()
                                                                 : for_floats<BFloat16>();
    launch_mma(kernel, problem.blocks(), kThreads, stream, problem);
  }
};

void require_mma_operands(const Tensor& q, const Tensor& k, const Tensor& v) {
  q.dtype_in({DType::kFloat16, DType::kBFloat16});
  if (k.dtype != DType::kInt8) return;
  q.dtype_is(DType::kBFloat16)
      .require(q.columns() == Int8Loader::kHeadDim, "must have a head_dim of 256 for an int8 cache");
  for (const Tensor& codes : {k, v})
    codes.require(codes.stride(1) == Int8Loader::kHeadDim, "the rows of a head must be contiguous");
}

void split_kv_mma(Call& call) {
  Params problem = {Problem::read(call, require_mma_operands), {}};
  problem.output = Output::read(call, problem.splits);
  if (problem.output.out.dtype != problem.q_dtype) throw WrongType("out: must have the dtype of q");
  if (problem.cache_dtype == DType::kInt8 && problem.splits.count < problem.capacity / kPageRows)
    throw WrongValue("split_acc: must have a split for each page of an int8 cache");
  problem.set_block_rows(kWarps * kWarpRows / (problem.splits.head_dim > kValueWidth ? 2 : 1));
  call.run(Launch{problem});
}

const Binding kBinding("split_kv_mma", split_kv_mma);

}  // namespace
}  // namespace ck::decoding
