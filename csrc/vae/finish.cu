// Adds a convolution's bias and residual in one pass, on the way to wherever its result belongs.
#include "vae/pixels.cuh"

namespace ck::vae {
namespace {

// `out` may be `sums` or `residual` itself.
struct Params {
  Video sums, residual, out;
  AnyFloats bias;
  Tiling tiling;
};

template <class T, int N>
__global__ void __launch_bounds__(kThreads) finish_kernel(const Params params) {
  const int width = params.out.width, lanes = params.tiling.lanes;
  const Place place = params.tiling.place(params.out.frames, params.out.height);
  if (place.is_idle) return;
  const auto at = [&](const Video& video, int pixel) {
    return video.row<T>(place.batch, place.frame, place.part, place.channel) + pixel * video.pixel_stride;
  };
  const Floats<N> bias = params.bias.data ? params.bias.load<N>(place.channel) : Floats<N>{};
  for (int first = place.lane; first < width; first += kAtOnce * lanes) {
    Pack<T, N> sums[kAtOnce] = {}, residuals[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * lanes >= width) continue;
      sums[i] = Pack<T, N>::load(at(params.sums, first + i * lanes));
      if (params.residual.data) residuals[i] = Pack<T, N>::load(at(params.residual, first + i * lanes));
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * lanes >= width) continue;
      const Floats<N> sum = sums[i].decode(), residual = residuals[i].decode();
      store_floats(at(params.out, first + i * lanes),
                   make_floats<N>([&](int j) { return sum[j] + bias[j] + residual[j]; }));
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
      launch(finish_kernel<decltype(element), run()>, out.rows() / out.extent(1) * params.tiling.tiles, kThreads,
             stream, params);
    });
  }
};

void finish_convolution(Call& call) {
  const Tensor sums = read_video(call, "sums");
  const auto like_sums = [&](const char* name) {
    return Tensor(read_video(call, name).dtype_is(sums.dtype).shaped_like(sums));
  };
  const AnyFloats bias = read_optional_floats(call, "bias", {sums.columns()});
  const Tensor residual = call.skip_none() ? Tensor{} : like_sums("residual"), out = like_sums("out").not_expanded();
  const bool in_vectors =
      sums.rows_aligned(kWidth) && residual.rows_aligned(kWidth) && out.rows_aligned(kWidth) && is_aligned(bias);
  call.run(
      Launch{{Video::of(sums), Video::of(residual), Video::of(out), bias, Tiling(sums.columns(), in_vectors)}, out});
}

const Binding kBinding("finish_convolution", finish_convolution);

}  // namespace
}  // namespace ck::vae
