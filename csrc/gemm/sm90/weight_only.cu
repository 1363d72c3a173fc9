// A 16-bit input of few rows times an FP8, NVFP4 or MXFP8 weight, which is dequantized in registers. The weight gets
// the very values of its dequantizer.
//
// The weight is mma's left operand, so that each dequantized fragment serves all the rows of a tile. It needs nothing
// of Hopper but its shared memory.
#include "binding/call.h"
#include "core/cp_async.cuh"
#include "core/mma.cuh"
#include "quant/block_scaled/mxfp8.cuh"
#include "quant/block_scaled/nvfp4.cuh"

namespace ck::weight_only {
namespace {

using block_scaled::kQuarterRows;
using block_scaled::kTileBlocks;
using block_scaled::kTileRows;

// Few rows give few tiles, so the warps of a block also share K: each takes 32 outputs and 32 of a stage's columns.
constexpr int kTileN = 64, kTileK = 128, kWarpN = 32, kSplits = 4, kStages = 4;
constexpr int kThreads = kTileN / kWarpN * kSplits * 32;
// A lane's adjacent columns. They fill two mmas, in an order of K that both operands share.
constexpr int kVec = 8;
constexpr int kScaleTileBytes = kTileRows * kTileBlocks;

// FP8 under one scale, as a QuantFormat whose blocks have no scales.
template <class F>
struct PerTensor {
  static constexpr int kBlockSize = 0;
  static constexpr int kPerByte = 1;

  const float* tensor_scale;

  struct Quantizer {
    float tensor_scale;

    template <class T, int N>
    CK_DEVICE Floats<N> dequantize(const Pack<uint8_t, N>& codes, uint32_t) const {
      const Pack<F, N> values = {{codes.words[0], codes.words[1]}};
      return typename fp8::DequantizeFp8<F, T>::Map{tensor_scale}(values.to_floats());
    }
  };

  CK_DEVICE Quantizer prepare() const { return {*tensor_scale}; }
};

struct Problem {
  const uint16_t* x;
  const uint8_t *codes, *block_scales;
  const void* bias;  // may be null
  void* out;
  int m, n, k;
  FastDivmod tiles_m;
};

template <class QuantFormat>
struct Params : Problem {
  QuantFormat format;
};

template <class QuantFormat, int kTileM>
struct alignas(128) Stage {
  static constexpr int kCodeBytes = kTileK / QuantFormat::kPerByte;
  static constexpr int kBlockSize = QuantFormat::kBlockSize;
  static constexpr int kScaleBytes = kBlockSize ? kTileK / std::max(kBlockSize, 1) * kTileRows : 0;

  // Odd rows of x swap their halves of 64 bytes, and the codes' rows are padded: no read has a bank conflict.
  uint16_t x[kTileM][kTileK];
  uint8_t codes[kTileN][kCodeBytes * 5 / 4];
  uint8_t scales[std::max(kScaleBytes, kVectorBytes)];

  CK_DEVICE uint16_t* input(int row, int column) { return &x[row][column ^ row % 2 * 32]; }

  // Rows beyond the matrices are zeros.
  CK_DEVICE void load(const Problem& problem, int first_m, int first_n, int step) {
    constexpr int kInputLanes = kTileK / kVec, kCodeLanes = kCodeBytes / kVectorBytes;
#pragma unroll
    for (int first = 0; first < kTileM; first += kThreads / kInputLanes) {
      const int row = first + threadIdx.x / kInputLanes, column = threadIdx.x % kInputLanes * kVec;
      const bool valid = row < problem.m - first_m;
      const int64_t offset = valid ? int64_t{first_m + row} * problem.k + column : 0;
      cp_async(smem_address(input(row, column)), problem.x + offset + step * kTileK, valid);
    }
#pragma unroll
    for (int first = 0; first < kTileN; first += kThreads / kCodeLanes) {
      const int row = first + threadIdx.x / kCodeLanes, byte = threadIdx.x % kCodeLanes * kVectorBytes;
      const bool valid = row < problem.n - first_n;
      const int64_t offset = valid ? int64_t{first_n + row} * (problem.k / QuantFormat::kPerByte) + byte : 0;
      cp_async(smem_address(&codes[row][byte]), problem.codes + offset + step * kCodeBytes, valid);
    }
    if (const int byte = threadIdx.x * kVectorBytes; byte < kScaleBytes) {
      const int64_t steps_before = int64_t{first_n / kTileRows} * (problem.k / kTileK) + step;
      cp_async(smem_address(&scales[byte]), problem.block_scales + steps_before * kScaleBytes + byte);
    }
  }

  // `row` counts within the 128 of a tile of scales.
  CK_DEVICE uint32_t scale(int row, int column) const {
    if constexpr (kBlockSize == 0) {
      return 0;
    } else {
      const int block = column / kBlockSize, line = row % kQuarterRows * block_scaled::kQuarters + row / kQuarterRows;
      return scales[block / kTileBlocks * kScaleTileBytes + line * kTileBlocks + block % kTileBlocks];
    }
  }
};

template <class QuantFormat, int kTileM>
union Shared {
  Stage<QuantFormat, kTileM> stages[kStages];
  float sums[kSplits][kTileM][kTileN + 4];
};

template <class QuantFormat, class T, int kTileM>
__global__ void __launch_bounds__(kThreads) weight_only_kernel(const Params<QuantFormat> params) {
  extern __shared__ __align__(128) char storage[];
  auto& shared = *reinterpret_cast<Shared<QuantFormat, kTileM>*>(storage);
  uint32_t tile_n = blockIdx.x;
  const int first_m = params.tiles_m.divmod(tile_n) * kTileM, first_n = tile_n * kTileN, steps = params.k / kTileK;
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int split = warp % kSplits, own_n = warp / kSplits * kWarpN + g, column = split * 32 + t * kVec;

  const auto fetch = [&](int step) {
    if (step < steps) shared.stages[step % kStages].load(params, first_m, first_n, step);
    cp_async_commit();
  };
  for (int step = 0; step < kStages - 1; ++step) fetch(step);

  const auto quantizer = params.format.prepare();
  float acc[kWarpN / 16][kTileM / 8][4] = {};
  for (int step = 0; step < steps; ++step) {
    cp_async_wait<kStages - 2>();
    __syncthreads();
    auto& stage = shared.stages[step % kStages];
    Pack<T, kVec> weights[kWarpN / 8];
#pragma unroll
    for (int i = 0; i < kWarpN / 8; ++i) {
      const int row = own_n + 8 * i;
      const auto codes =
          Pack<uint8_t, kVec / QuantFormat::kPerByte>::load(&stage.codes[row][column / QuantFormat::kPerByte]);
      const uint32_t scale = stage.scale(first_n % kTileRows + row, column);
      weights[i] = Pack<T, kVec>::from_floats(quantizer.template dequantize<T, kVec>(codes, scale));
    }
    fetch(step + kStages - 1);
#pragma unroll
    for (int j = 0; j < kTileM / 8; ++j) {
      const auto x = Pack<uint16_t, kVec>::load(stage.input(8 * j + g, column));
#pragma unroll
      for (int word = 0; word < 4; word += 2) {
#pragma unroll
        for (int i = 0; i < kWarpN / 16; ++i) {
          const auto &upper = weights[2 * i].words, &lower = weights[2 * i + 1].words;
          mma(T{}, acc[i][j], {upper[word], lower[word], upper[word + 1], lower[word + 1]}, x.words[word],
              x.words[word + 1]);
        }
      }
    }
  }

  __syncthreads();
#pragma unroll
  for (int i = 0; i < kWarpN / 16; ++i) {
#pragma unroll
    for (int j = 0; j < kTileM / 8; ++j) {
#pragma unroll
      for (int c = 0; c < 4; ++c) shared.sums[split][8 * j + 2 * t + c % 2][own_n + 16 * i + c / 2 * 8] = acc[i][j][c];
    }
  }
  __syncthreads();
  constexpr int kLanes = kTileN / kVec;
  const int output = threadIdx.x % kLanes * kVec;
  if (output >= params.n - first_n) return;
  const T* const bias = static_cast<const T*>(params.bias);
  const auto addend = bias ? load_floats<kVec>(bias + first_n + output) : Floats<kVec>{};
  for (int row = threadIdx.x / kLanes; row < min(kTileM, params.m - first_m); row += kThreads / kLanes) {
    Floats<kVec> total = addend;
#pragma unroll
    for (int part = 0; part < kSplits; ++part) {
      const auto sums = load_floats<kVec>(&shared.sums[part][row][output]);
      total = make_floats<kVec>([&](int i) { return total[i] + sums[i]; });
    }
    store_floats(static_cast<T*>(params.out) + int64_t{first_m + row} * params.n + first_n + output, total);
  }
}

template <class QuantFormat>
struct Launch {
  Params<QuantFormat> params;
  DType dtype;

  Plan plan() const { return {"sm90", "weight_only_gemm_sm90"}; }

  template <int kTileM>
  void start(Stream stream) const {
    static_assert(sizeof(Shared<QuantFormat, kTileM>) <= 227 * 1024);
    Params<QuantFormat> tiled = params;
    tiled.tiles_m = FastDivmod(ceil_div(params.m, kTileM));
    const auto kernel = dtype == DType::kFloat16 ? weight_only_kernel<QuantFormat, Float16, kTileM>
                                                 : weight_only_kernel<QuantFormat, BFloat16, kTileM>;
    launch(kernel, ceil_div(params.n, kTileN) * tiled.tiles_m.divisor, dim3(kThreads), stream, tiled,
           sizeof(Shared<QuantFormat, kTileM>));
  }

  void operator()(Stream stream) const { params.m <= 32 ? start<32>(stream) : start<128>(stream); }
};

Tensor packed(const Tensor& tensor) { return tensor.contiguous().aligned(kVectorBytes); }

Tensor matrix(Call& call, const char* name) {
  const Tensor tensor = call.tensor(name);
  return packed(
      tensor.require(tensor.rank == 2 && tensor.numel() > 0, "must be a matrix that is not empty").has_rows());
}

// Uint8 codes are NVFP4, and e4m3 without a tensor's scale is MXFP8.
void weight_only_gemm_sm90(Call& call) {
  const Tensor x = matrix(call, "x").dtype_in({DType::kFloat16, DType::kBFloat16});
  x.require(x.columns() % kTileK == 0, "the width must be a multiple of 128");
  const Tensor codes = matrix(call, "codes").dtype_in({DType::kFloat8E4M3, DType::kFloat8E5M2, DType::kUInt8});
  const bool is_nvfp4 = codes.dtype == DType::kUInt8;
  codes.columns_are(x.columns() / (is_nvfp4 ? 2 : 1))
      .require(codes.rows() % kVec == 0, "the height must be a multiple of 8");
  Problem problem = {};
  problem.x = x.as<uint16_t>(), problem.codes = codes.as<uint8_t>();
  problem.m = static_cast<int>(x.rows()), problem.n = static_cast<int>(codes.rows());
  problem.k = static_cast<int>(x.columns());

  const bool is_mxfp8 = call.skip_none();
  codes.require(!is_mxfp8 || codes.dtype == DType::kFloat8E4M3, "must be e4m3 without a scale");
  const float* const scale =
      is_mxfp8 ? nullptr : call.tensor("scale").dtype_is(DType::kFloat32).numel_is(1).as<float>();
  const bool has_blocks = !call.skip_none();
  if (has_blocks) {
    const int blocks = problem.k / (is_nvfp4 ? block_scaled::Nvfp4::kBlockSize : block_scaled::Mxfp8::kBlockSize);
    const Tensor scales = packed(call.tensor("block_scales").dtype_is(DType::kUInt8));
    problem.block_scales = scales.numel_is(block_scaled::scale_count(problem.n, blocks)).as<uint8_t>();
  }
  codes.require(has_blocks == (is_nvfp4 || is_mxfp8), "NVFP4 and MXFP8 have block scales, and FP8 has none");
  if (!call.skip_none()) problem.bias = packed(call.tensor("bias").dtype_is(x.dtype).numel_is(problem.n)).data;
  problem.out = packed(call.tensor("out").dtype_is(x.dtype).shape_is({problem.m, problem.n})).data;

  const auto run = [&](auto format) { call.run(Launch<decltype(format)>{{problem, format}, x.dtype}); };
  if (is_nvfp4) return run(block_scaled::Nvfp4{scale, true});
  if (is_mxfp8) return run(block_scaled::Mxfp8{});
  dispatch_fp8_type(codes.dtype, [&](auto code) { run(PerTensor<decltype(code)>{scale}); });
}

const Binding kBinding("weight_only_gemm_sm90", weight_only_gemm_sm90);

}  // namespace
}  // namespace ck::weight_only
