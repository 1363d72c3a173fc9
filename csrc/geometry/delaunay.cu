// Rounds of Bowyer-Watson insertion, with a warp for each point. ops/geometry/insertion_rounds.py describes the tables.
//
// One kernel finds and claims each point's cavity: the tetrahedra whose spheres hold it. The next fills the cavities
// that no earlier point has taken from or touched. Who wins depends on timing, but the final tetrahedra do not.
#include "core/reduce.cuh"
#include "geometry/items.cuh"
#include "geometry/predicates.cuh"
#include "platform/warp.cuh"

namespace ck::geometry {
namespace {

// A claim is the round and then the point's priority, so those of earlier rounds count for nothing.
constexpr int kPriorityBits = 20, kMaxSlots = (1 << kPriorityBits) / kWarpSize;
constexpr int kCoincides = -INT32_MAX;

struct Slot {
  int point;
  uint32_t claim;
  int tets, walls;  // no walls: nothing to insert
};

// A face of a cavity: opposite `corner` of `tet` within, and opposite `back` of `outside`.
struct Wall {
  int tet, corner, outside, back;
};

// A wall's tetrahedron is put together here, since the cavity's own are read until all are known.
struct alignas(16) Staged {
  union {
    Wall wall;
    int corners[4];
  };
  int neighbors[4];
};

struct Params {
  const int64_t* vertices;
  const int* waiting;
  int *corners, *neighbors;
  uint32_t* claims;
  unsigned long long* used;
  int *tet_at, *pyramid;
  Slot* slots;
  int* cavities;
  Staged* staged;
  int64_t count;
  int waiting_count, capacity, leaves, slot_count, room, rounds_done;
};

CK_DEVICE int lane() { return threadIdx.x % kWarpSize; }
CK_DEVICE int first_lane(uint32_t lanes) { return __ffs(lanes) - 1; }
CK_DEVICE int4 row(const int* table, int tet) { return reinterpret_cast<const int4*>(table)[tet]; }
CK_DEVICE int& entry(int* table, int64_t tet, int corner) { return table[4 * tet + corner]; }
CK_DEVICE int index_of(int4 four, int value) {
  return (four.y == value) + 2 * (four.z == value) + 3 * (four.w == value);
}

CK_DEVICE int lane_of_least(float value) {
  return first_lane(ballot(value == warp_reduce(value, kWarpSize, [](float a, float b) { return fminf(a, b); })));
}

// The nearest of some vertices that are in, from around the point on the Morton curve.
CK_DEVICE int nearby_vertex(const Params& params, const Predicates& predicates, int point) {
  const int leaf = params.leaves + point;
  const int level = first_lane(ballot(params.pyramid[max(leaf >> lane(), 1)] >= 0));
  const int first = params.leaves >> level;
  const int vertex = params.pyramid[min(max((leaf >> level) + lane() - kWarpSize / 2, first), 2 * first - 1)];
  return shuffle_idx(vertex,
                     lane_of_least(vertex < 0 ? INFINITY : static_cast<float>(predicates.squared_distance(vertex))));
}

// Such a walk never circles among Delaunay tetrahedra.
CK_DEVICE int locate(const Params& params, const Predicates& predicates, int tet) {
  for (;;) {
    const int beyond = entry(params.neighbors, tet, lane() % 4);
    // Scaled into float32's range.
    const float side = static_cast<float>(predicates.side(row(params.corners, tet), lane() % 4) * 0x1p-96);
    if (!ballot(side < 0)) return tet;
    tet = shuffle_idx(beyond, lane_of_least(side));
  }
}

// Raises a tetrahedron's claim, last seen as `seen`, and returns what it was.
CK_DEVICE uint32_t raise_claim(uint32_t* target, uint32_t seen, uint32_t claim) {
  for (uint32_t expected = claim; seen < claim && seen != expected;) seen = atomicCAS(target, expected = seen, claim);
  return seen;
}

// Where this lane's item goes in a list, which grows by those of all lanes.
CK_DEVICE int append(bool has_item, int& length) {
  const uint32_t lanes = ballot(has_item);
  const int index = length + __popc(lanes & ((1u << lane()) - 1));
  length += __popc(lanes);
  return index;
}

// A breadth-first search, with a lane for each face of eight tetrahedra. It ends at the claim of an earlier point.
CK_DEVICE Slot dig(const Params& params, int64_t slot, int point, uint32_t claim) {
  const Predicates predicates(params.vertices, point);
  const int start = locate(params, predicates, params.tet_at[nearby_vertex(params, predicates, point)]);
  if (ballot(predicates.squared_distance(entry(params.corners, start, lane() % 4)) == 0)) {
    if (lane() == 0) params.tet_at[point] = kCoincides;
    return {};
  }
  int* const cavity = params.cavities + slot * params.room;
  Staged* const staged = params.staged + slot * params.room;
  if (ballot(lane() == 0 && raise_claim(params.claims + start, 0, claim) > claim)) return {};
  if (lane() == 0) cavity[0] = start;
  int tets = 1, walls = 0;
  for (int done = 0; done < tets;) {
    sync_warp();
    const int index = done + lane() / 4;
    done = min(done + kWarpSize / 4, tets);
    Wall face = {-1, lane() % 4, -1, 0};
    if (index < done) face.tet = cavity[index], face.outside = entry(params.neighbors, face.tet, face.corner);
    bool is_wall = index < done;
    uint32_t seen = claim;
    if (face.outside >= 0) {
      const int4 corners = row(params.corners, face.outside);
      face.back = index_of(row(params.neighbors, face.outside), face.tet);
      seen = static_cast<volatile uint32_t*>(params.claims)[face.outside];
      is_wall = seen < claim && !predicates.is_in_sphere(corners);
      if (!is_wall) seen = raise_claim(params.claims + face.outside, seen, claim);
    }
    if (ballot(seen > claim)) return {};
    const bool is_new = !is_wall && seen < claim;
    const int tet_index = append(is_new, tets), wall_index = append(is_wall, walls);
    if (max(tets, walls) > params.room) {
      if (lane() == 0) params.tet_at[point] = -params.room;
      return {};
    }
    if (is_new) cavity[tet_index] = face.outside;
    if (is_wall) staged[wall_index].wall = face;
  }
  return {point, claim, tets, walls};
}

// A slot takes the first point that still waits, of every `slot_count`-th.
__global__ void __launch_bounds__(kThreads) dig_kernel(const Params params) {
  const int slot = static_cast<int>(global_thread() / kWarpSize);
  if (slot >= params.slot_count) return;
  const int position = lane() * params.slot_count + slot;
  const int point = position < params.waiting_count ? params.waiting[position] : -1;
  const int state = point < 0 ? 0 : params.tet_at[point];
  const uint32_t claim = ((params.rounds_done + 2) << kPriorityBits) - 1 - position;
  Slot dug = {};
  if (const int first = first_lane(ballot(state < 0 && -state < params.room)); first >= 0)
    dug = dig(params, slot, shuffle_idx(point, first), shuffle_idx(claim, first));
  if (lane() == 0) params.slots[slot] = dug;
}

// Turns around the wall's edge that lacks `corner`, through the cavity, to the link that the other wall there has left.
CK_DEVICE int across_edge(const Params& params, Wall wall, int corner) {
  const auto all_four = [](int4 tet) { return tet.x ^ tet.y ^ tet.z ^ tet.w; };
  int pivot = entry(params.corners, wall.tet, wall.corner), next = entry(params.neighbors, wall.tet, corner);
  const int edge = all_four(row(params.corners, wall.tet)) ^ pivot ^ entry(params.corners, wall.tet, corner);
  while (next >= 0) {
    const int4 tet = row(params.corners, next);
    next = entry(params.neighbors, next, index_of(tet, pivot));
    pivot ^= all_four(tet) ^ edge;
  }
  return ~next;
}

// Joins each wall to its point. Of two cavities that touch, the later one sees the other's claim beyond a wall.
__global__ void __launch_bounds__(kThreads) fill_kernel(const Params params) {
  const int64_t index = global_thread() / kWarpSize;
  if (index >= params.slot_count) return;
  const Slot slot = params.slots[index];
  if (!slot.walls) return;
  const int* const cavity = params.cavities + index * params.room;
  Staged* const staged = params.staged + index * params.room;

  bool loses = false;
  for (int i = lane(); i < slot.tets; i += kWarpSize) loses |= params.claims[cavity[i]] != slot.claim;
  for (int i = lane(); i < slot.walls; i += kWarpSize) {
    if (const int outside = staged[i].wall.outside; outside >= 0) loses |= params.claims[outside] > slot.claim;
  }
  if (ballot(loses)) return;

  int fresh = 0;
  if (lane() == 0 && slot.walls > slot.tets) {
    const unsigned long long more = slot.walls - slot.tets, used = atomicAdd(params.used, more);
    fresh = used + more <= static_cast<unsigned long long>(params.capacity) ? static_cast<int>(used) : -1;
  }
  if ((fresh = shuffle_idx(fresh, 0)) < 0) return;
  const auto place = [&](int i) { return i < slot.tets ? cavity[i] : fresh + (i - slot.tets); };

  for (int i = lane(); i < slot.walls; i += kWarpSize) {
    const Wall wall = staged[i].wall;
    entry(params.neighbors, wall.tet, wall.corner) = ~place(i);
    if (wall.outside >= 0) entry(params.neighbors, wall.outside, wall.back) = place(i);
  }
  const int corner = lane() % 4;
  for (int first = 0; first < slot.walls; first += kWarpSize / 4) {
    const int i = first + lane() / 4;
    const Wall wall = i < slot.walls ? staged[i].wall : Wall{};
    sync_warp();
    if (i >= slot.walls) continue;
    staged[i].corners[corner] = corner == wall.corner ? slot.point : entry(params.corners, wall.tet, corner);
    staged[i].neighbors[corner] = corner == wall.corner ? wall.outside : across_edge(params, wall, corner);
  }
  sync_warp();
  for (int i = lane() / 4; i < slot.walls; i += kWarpSize / 4) {
    const int tet = place(i), vertex = staged[i].corners[corner];
    entry(params.corners, tet, corner) = vertex, entry(params.neighbors, tet, corner) = staged[i].neighbors[corner];
    // Where points race for this entry or one of the pyramid, any of their values will do.
    params.tet_at[vertex] = tet;
  }
  for (int i = slot.walls + lane(); i < slot.tets; i += kWarpSize) entry(params.corners, cavity[i], 0) = -1;
  if (const int node = (params.leaves + slot.point) >> lane()) params.pyramid[node] = slot.point;
}

struct Launch {
  Params first;
  int rounds;

  Plan plan() const { return {"simt", "bowyer_watson"}; }
  void operator()(Stream stream) const {
    check(CK_RUNTIME(MemsetAsync)(first.claims, 0, sizeof(uint32_t) * first.capacity, stream), "clearing claims");
    for (Params params = first; params.rounds_done < rounds; ++params.rounds_done) {
      ForEachItem<Params>{nullptr, dig_kernel, params}(stream);
      ForEachItem<Params>{nullptr, fill_kernel, params}(stream);
    }
  }
};

void insert_points(Call& call) {
  const auto ints = [&](const char* name, std::initializer_list<int64_t> shape) {
    return read_contiguous(call, name, DType::kInt32, shape).aligned(16).data;
  };
  Params params = {};
  const Tensor vertices = read_rows(call, "vertices", 3).dtype_is(DType::kInt64);
  vertices.require(vertices.rows() <= 1 << 28, "must have at most 2^28 rows");
  params.vertices = vertices.as<int64_t>();
  const Tensor waiting = read_with_rank(call, "waiting", 1).dtype_is(DType::kInt32).contiguous();
  params.waiting = waiting.as<int>(), params.waiting_count = static_cast<int>(waiting.columns());
  const Tensor corners = read_rows(call, "corners", 4).dtype_is(DType::kInt32).aligned(16);
  params.corners = corners.as<int>(), params.capacity = static_cast<int>(corners.rows());
  params.neighbors = static_cast<int*>(ints("neighbors", {params.capacity, 4}));
  params.claims = static_cast<uint32_t*>(ints("claims", {params.capacity}));
  params.used = read_contiguous(call, "used", DType::kInt64, {1}).as<unsigned long long>();
  params.tet_at = static_cast<int*>(ints("tet_at", {vertices.rows()}));
  params.leaves = static_cast<int>(next_power_of_two(vertices.rows()));
  params.pyramid = static_cast<int*>(ints("pyramid", {2 * params.leaves}));
  const Tensor cavities = read_with_rank(call, "cavities", 2).dtype_is(DType::kInt32).contiguous();
  cavities.require(cavities.rows() <= kMaxSlots && cavities.columns() > 0, "must have columns, and at most 2^15 rows");
  params.cavities = cavities.as<int>(), params.count = cavities.rows() * kWarpSize;
  params.slot_count = static_cast<int>(cavities.rows()), params.room = static_cast<int>(cavities.columns());
  params.staged = static_cast<Staged*>(ints("staged", {params.slot_count, params.room, 8}));
  params.slots = static_cast<Slot*>(ints("slots", {params.slot_count, 4}));
  call.run(Launch{params, static_cast<int>(call.integer("rounds", 1, kWarpSize))});
}

const Binding kBinding("insert_points", insert_points);

}  // namespace
}  // namespace ck::geometry
