// GroupNorm from given statistics, SiLU and padding. A block writes one row.
#include "core/exponential.cuh"
#include "vae/pixels.cuh"

namespace ck::vae {
namespace {

struct Params {
  Video x, out;
  Tiling tiling;
  const float* stats;  // none without a norm
  AnyFloats weight, bias;
  int groups, left, top;
  bool silu, zero_pad;
};

// Negative where there are zeros.
CK_DEVICE int source_of(int index, int length, bool zero_pad) {
  if (is_below(index, length)) return index;
  return zero_pad ? -1 : index < 0 ? -index : 2 * (length - 1) - index;
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads) pad_kernel(const Params params) {
  const Video &x = params.x, &out = params.out;
  const Place place = params.tiling.place(out.frames, out.height);
  if (place.is_idle) return;
  const int frame = place.frame - (out.frames - x.frames),
            y = source_of(place.part - params.top, x.height, params.zero_pad);
  const int lanes = params.tiling.lanes;
  T* const target = out.row<T>(place.batch, place.frame, place.part, place.channel);
  if (frame < 0 || y < 0) {
    for (int pixel = place.lane; pixel < out.width; pixel += lanes)
      Pack<T, N>{}.store(target + pixel * out.pixel_stride);
    return;
  }

  Floats<N> mean = {}, factor = {}, bias = {};
  if (params.stats) {
    const float* const stats = params.stats + 2 * (int64_t{place.batch} * x.frames + frame) * params.groups;
    const int size = params.tiling.channels / params.groups;
    factor = params.weight.load<N>(place.channel);
    if (params.bias.data) bias = params.bias.load<N>(place.channel);
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const int group = (place.channel + j) / size;
      mean[j] = stats[2 * group], factor[j] *= stats[2 * group + 1];
    }
  }

  const T* const row = x.row<T>(place.batch, frame, y, place.channel);
  for (int first = place.lane; first < out.width; first += kAtOnce * lanes) {
    Pack<T, N> pixels[kAtOnce] = {};
    int sources[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      sources[i] = source_of(min(first + i * lanes, out.width - 1) - params.left, x.width, params.zero_pad);
      if (sources[i] >= 0) pixels[i] = Pack<T, N>::load(row + sources[i] * x.pixel_stride);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * lanes >= out.width) continue;
      Floats<N> values = pixels[i].decode();
      if (params.stats && sources[i] >= 0)
        values = make_floats<N>([&](int j) { return fmaf(values[j] - mean[j], factor[j], bias[j]); });
      if (params.silu) values = make_floats<N>([&](int j) { return silu(values[j]); });
      store_floats(target + (first + i * lanes) * out.pixel_stride, values);
    }
  }
}

struct Launch {
  Params params;
  View out;

  Plan plan() const { return params.tiling.plan(); }
  void operator()(Stream stream) const {
    if (out.numel() == 0) return;
    params.tiling.with_types(out.dtype, [&](auto element, auto run) {
      launch(pad_kernel<decltype(element), run()>, out.rows() / out.extent(1) * params.tiling.tiles, kThreads, stream,
             params);
    });
  }
};

void pad_frames(Call& call) {
  const Tensor x = read_video(call, "x"), out = read_video(call, "out").dtype_is(x.dtype).not_expanded();
  const int64_t channels = x.columns();
  out.require(out.extent(4) == x.extent(4) && out.columns() == channels && out.extent(3) >= x.extent(3) &&
                  out.extent(2) >= x.extent(2) && out.extent(1) >= x.extent(1),
              "must have the shape of x with padding");
  const float* stats = nullptr;
  int64_t groups = 0;
  if (!call.skip_none()) {
    const Tensor given = read_with_rank(call, "stats", 3).dtype_is(DType::kFloat32).packed();
    groups = given.extent(1), stats = given.as<float>();
    given.shape_is({x.extent(4) * x.extent(3), groups, 2})
        .require(groups > 0 && channels % groups == 0, "its groups must divide the channels");
  }
  const AnyFloats weight =
      groups ? read_floats(call, "weight", {channels}) : read_optional_floats(call, "weight", {channels});
  const AnyFloats bias = read_optional_floats(call, "bias", {channels});
  const int64_t sides = out.extent(1) - x.extent(1), ends = out.extent(2) - x.extent(2);
  const int64_t left = call.integer("left", 0, sides), top = call.integer("top", 0, ends);
  const bool silu = call.flag("silu"), zero_pad = call.flag("zero_pad");
  const auto mirrors = [](int64_t before, int64_t both, int64_t length) {
    return both == 0 || std::max(before, both - before) < length;
  };
  out.require(zero_pad || (mirrors(left, sides, x.extent(1)) && mirrors(top, ends, x.extent(2))),
              "its border is too wide to be mirrored");
  const bool in_vectors = x.rows_aligned(kWidth) && out.rows_aligned(kWidth) && is_aligned(weight) && is_aligned(bias);
  call.run(Launch{{Video::of(x), Video::of(out), Tiling(channels, in_vectors), stats, weight, bias,
                   static_cast<int>(groups), static_cast<int>(left), static_cast<int>(top), silu, zero_pad},
                  out});
}

const Binding kBinding("pad_frames", pad_frames);

}  // namespace
}  // namespace ck::vae
