// Groups the corners of a mesh by their vertices. Each then counts those before it in its star, which is small.
#include "geometry/stars.cuh"

namespace ck::geometry {
namespace {

struct Params {
  Indices faces;
  uint32_t* tickets;  // the order in which the corners of a star were counted
  uint32_t* counts;
  uint2* unsorted;
  Stars stars;
  int64_t count;
};

__global__ void __launch_bounds__(kThreads) count_kernel(const Params params) {
  const int64_t corner = own_item();
  if (corner >= params.count) return;
  const int64_t vertex = params.faces[corner];
  params.tickets[corner] = is_below(vertex, params.stars.vertex_count) ? atomicAdd(params.counts + vertex + 1, 1u) : 0;
}

struct Corner {
  Span star = {0, 0};
  uint32_t place = 0;

  CK_DEVICE explicit Corner(const Params& params) {
    if (own_item() >= params.count) return;
    star = params.stars.of(params.stars.vertex(params.faces[own_item()]));
    place = star.first + params.tickets[own_item()];
  }
  CK_DEVICE bool exists() const { return place >= star.first && place < star.end; }
};

__global__ void __launch_bounds__(kThreads) group_kernel(const Params params) {
  const Corner own(params);
  if (!own.exists()) return;
  const uint32_t corner = static_cast<uint32_t>(own_item()), face = corner - corner % 3;
  params.unsorted[own.place] = make_uint2(params.stars.vertex(params.faces[face + (corner + 1) % 3]),
                                          params.stars.vertex(params.faces[face + (corner + 2) % 3]));
}

__global__ void __launch_bounds__(kThreads) sort_kernel(const Params params) {
  const Corner own(params);
  if (!own.exists()) return;
  const auto key = [](uint32_t high, uint32_t low) { return uint64_t{high} << 32 | low; };
  const uint2 rim = params.unsorted[own.place];
  const uint64_t next = key(rim.x, 2 * own.place), last = key(rim.y, 2 * own.place + 1);
  uint32_t rim_place = own.star.first, next_place = 2 * rim_place, last_place = next_place;
#pragma unroll 2
  for (uint32_t place = own.star.first; place < own.star.end; ++place) {
    const uint2 other = params.unsorted[place];
    rim_place +=
        place < own.place ? key(other.x, other.y) <= key(rim.x, rim.y) : key(other.x, other.y) < key(rim.x, rim.y);
    const uint64_t other_next = key(other.x, 2 * place), other_last = key(other.y, 2 * place + 1);
    next_place += (other_next < next) + (other_last < next), last_place += (other_next < last) + (other_last < last);
  }
  params.stars.rims[rim_place] = rim;
  params.stars.link(next_place) = rim.x, params.stars.link(last_place) = rim.y;
}

Params read_corners(Call& call) {
  const Tensor faces = read_rows(call, "faces", 3);
  Params params = {};
  params.faces = Indices::of(faces.require(faces.numel() <= INT32_MAX, "must have fewer than 2^31 corners"));
  params.count = faces.numel();
  params.tickets = read_packed(call, "tickets", DType::kInt32, {params.count}).as<uint32_t>();
  return params;
}

// `counts` starts as zeros, and has the count of vertex v at v + 1.
void count_corners(Call& call) {
  Params params = read_corners(call);
  const Tensor counts = read_with_rank(call, "counts", 1).dtype_is(DType::kInt32).packed();
  params.counts = counts.require(counts.numel() > 0, "must not be empty").as<uint32_t>();
  params.stars.vertex_count = static_cast<uint32_t>(counts.numel() - 1);
  call.run(ForEachItem<Params>{nullptr, count_kernel, params});
}

struct Launch {
  Params params;

  Plan plan() const { return kFollowUp; }
  void operator()(Stream stream) const {
    for (const auto kernel : {group_kernel, sort_kernel}) ForEachItem<Params>{nullptr, kernel, params}(stream);
  }
};

void sort_stars(Call& call) {
  Params params = read_corners(call);
  params.stars = Stars::read(call);
  params.unsorted = read_packed(call, "unsorted", DType::kInt32, {params.stars.corner_count, 2}).aligned(8).as<uint2>();
  call.run(Launch{params});
}

const Binding kCount("count_corners", count_corners), kSort("sort_stars", sort_stars);

}  // namespace
}  // namespace ck::geometry
