// What collapsing each edge of a mesh would do to the faces around it.
#include "geometry/items.cuh"
#include "geometry/vector.cuh"

namespace ck::geometry {
namespace {

constexpr float kLeastArea = 1e-6f, kEquilateral = 3.46410162f;

// `starts`, `corners` and `links` are those of `_Stars` in ops/geometry/collapse.py.
struct Params {
  const float* vertices;
  Indices faces, edges;
  const float* positions;
  float cos_threshold;
  const int64_t *starts, *corners, *links;
  int32_t* flips;
  float* skinny;
  uint8_t* link_ok;
  int64_t vertex_count, corner_count, count;
};

struct Span {
  int64_t first, end;
};

CK_DEVICE Span star_of(const Params& params, int64_t vertex) {
  if (!is_below(vertex, params.vertex_count)) return {0, 0};
  return {max(params.starts[vertex], int64_t{0}), min(params.starts[vertex + 1], params.corner_count)};
}

struct Shape {
  Vector normal;
  float area, sides;

  CK_DEVICE Shape(Vector a, Vector b, Vector c)
      : normal((b - a).cross(c - a)),
        area(sqrtf(normal.squared())),
        sides((b - a).squared() + (c - b).squared() + (a - c).squared()) {}

  CK_DEVICE bool has_normal() const { return area > kLeastArea * sides; }
};

struct Tally {
  int moved = 0, shared_twice = 0, flips = 0;
  float skinny = 0;

  CK_DEVICE void add_star(const Params& params, int64_t vertex, int64_t other_end, Vector position) {
    for (Span star = star_of(params, vertex); star.first < star.end; ++star.first) {
      if (!is_below(params.corners[star.first], params.corner_count)) continue;
      const uint32_t corner = static_cast<uint32_t>(params.corners[star.first]), face = corner - corner % 3;
      const int64_t next = params.faces[face + (corner + 1) % 3], last = params.faces[face + (corner + 2) % 3];
      if (next == other_end || last == other_end || vertex == other_end) {
        ++shared_twice;
      } else if (is_below(next, params.vertex_count) && is_below(last, params.vertex_count)) {
        const Vector b = Vector::load(params.vertices, next), c = Vector::load(params.vertices, last);
        add_face(Shape(b, c, Vector::load(params.vertices, vertex)), Shape(b, c, position), params.cos_threshold);
      }
    }
  }

  CK_DEVICE void add_face(const Shape& before, const Shape& after, float cos_threshold) {
    const float quality = kEquilateral * after.area / fmaxf(after.sides, 1e-20f);
    ++moved;
    skinny += quality > 1 ? 0 : 1 - quality;
    flips += before.has_normal() && after.has_normal() &&
             before.normal.dot(after.normal) < cos_threshold * before.area * after.area;
  }
};

// Both lists are sorted, and may repeat a neighbour.
CK_DEVICE int count_common_neighbors(const Params& params, int64_t a, int64_t b) {
  const Span of_a = star_of(params, a), of_b = star_of(params, b);
  int common = 0;
  int64_t counted = -1;
  for (int64_t i = 2 * of_a.first, j = 2 * of_b.first; i < 2 * of_a.end && j < 2 * of_b.end;) {
    const int64_t from_a = static_cast<uint32_t>(params.links[i]), from_b = static_cast<uint32_t>(params.links[j]);
    if (from_a == from_b && from_a != counted && from_a != a && from_a != b) ++common, counted = from_a;
    i += from_a <= from_b, j += from_b <= from_a;
  }
  return common;
}

__global__ void __launch_bounds__(kThreads) collapse_kernel(const Params params) {
  const int64_t edge = own_item();
  if (edge >= params.count) return;
  const int64_t a = params.edges[2 * edge], b = params.edges[2 * edge + 1];
  const Vector position = Vector::load(params.positions, edge);
  Tally tally;
  tally.add_star(params, a, b, position), tally.add_star(params, b, a, position);
  params.flips[edge] = tally.flips;
  params.skinny[edge] = tally.skinny / max(tally.moved, 1);
  params.link_ok[edge] = count_common_neighbors(params, a, b) <= tally.shared_twice / 2;
}

void edge_collapse_checks(Call& call) {
  const Tensor vertices = read_rows(call, "vertices", 3).dtype_is(DType::kFloat32), faces = read_rows(call, "faces", 3);
  faces.require(faces.numel() <= INT32_MAX, "must have fewer than 2^31 corners");
  const Tensor edges = read_rows(call, "edges", 2);
  const int64_t count = edges.rows();
  const Params params = {vertices.as<float>(),
                         Indices::of(faces),
                         Indices::of(edges),
                         read_packed(call, "positions", DType::kFloat32, {count, 3}).as<float>(),
                         call.finite("cos_threshold"),
                         read_packed(call, "starts", DType::kInt64, {vertices.rows() + 1}).as<int64_t>(),
                         read_packed(call, "corners", DType::kInt64, {faces.numel()}).as<int64_t>(),
                         read_packed(call, "links", DType::kInt64, {2 * faces.numel()}).as<int64_t>(),
                         read_packed(call, "flips", DType::kInt32, {count}).as<int32_t>(),
                         read_packed(call, "skinny", DType::kFloat32, {count}).as<float>(),
                         read_packed(call, "link_ok", DType::kUInt8, {count}).as<uint8_t>(),
                         vertices.rows(),
                         faces.numel(),
                         count};
  call.run(ForEachItem<Params>{"collapse", collapse_kernel, params});
}

const Binding kBinding("edge_collapse_checks", edge_collapse_checks);

}  // namespace
}  // namespace ck::geometry
