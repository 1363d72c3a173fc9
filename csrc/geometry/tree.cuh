// A binary tree of boxes over triangles, and the search of it. Node 0 is the root, and the leaves come last.
#pragma once

#include "geometry/items.cuh"
#include "geometry/vector.cuh"

namespace ck::geometry {

constexpr int64_t kMaxLeaves = int64_t{1} << 30;
// Keeps nvcc from spilling a search's registers. An MI300 has shared memory for fewer.
constexpr int kLeastBlocks = CK_CUDA_ARCH ? 4 : 1;

struct Tree {
  const float* triangles;
  const int32_t* index;
  const uint2* child;
  const float2* boxes;
  uint32_t inner_nodes;

  static Tree read(Call& call) {
    const Tensor triangles = call.tensor("triangles").dtype_is(DType::kFloat32);
    const int64_t count = triangles.extent(2);
    triangles.shape_is({count, 3, 3}).require(count >= 1 && count <= kMaxLeaves, "must hold from 1 to 2^30").packed();
    return {triangles.as<float>(), read_packed(call, "index", DType::kInt32, {count}).as<int32_t>(),
            read_packed(call, "child", DType::kInt32, {count - 1, 2}).aligned(8).as<uint2>(),
            read_packed(call, "box", DType::kFloat32, {2 * count - 1, 6}).aligned(8).as<float2>(),
            static_cast<uint32_t>(count - 1)};
  }

  CK_DEVICE uint2 children(uint32_t node) const {
    const uint2 pair = child[node];
    return make_uint2(min(pair.x, 2 * inner_nodes), min(pair.y, 2 * inner_nodes));
  }

  CK_DEVICE Box box(int64_t node) const {
    const float2 first = boxes[3 * node], second = boxes[3 * node + 1], third = boxes[3 * node + 2];
    return {{first.x, first.y, second.x}, {second.y, third.x, third.y}};
  }

  CK_DEVICE Triangle triangle(int64_t leaf) const {
    return {Vector::load(triangles, 3 * leaf), Vector::load(triangles, 3 * leaf + 1),
            Vector::load(triangles, 3 * leaf + 2)};
  }
};

// Depth first, the nearer child before the other. A `Query` has its `best` cost so far, and says by `reach(box)` what
// anything in a box costs at least.
//
// Only the last few postponed nodes are stored, which keeps the stack in shared memory. An older one
// is found again from the root, by a bit for each level.
class Search {
 public:
  CK_DEVICE explicit Search(const Tree& tree) : tree_(tree) {}

  // The original index of the triangle that last made `query.improve` true, or -1. There is one loop, with one step
  // for each turn: in nested ones, most lanes would wait for the slowest.
  template <class Query>
  CK_DEVICE int64_t find_best(Query& query) {
    int found = -1;
    bool is_wanted = query.reach(tree_.box(0)) < query.best;
    // The limits only ever stop a tree that mesh_bvh did not make.
    for (uint32_t turns_left = 2 * tree_.inner_nodes + 1; turns_left && (is_wanted || postponed_); --turns_left) {
      if (!is_wanted) is_wanted = take_postponed(query) < query.best;
      if (!is_wanted) continue;
      if (node_ < tree_.inner_nodes) {
        is_wanted = level_ < kLevels && descend(query);
      } else {
        if (query.improve(tree_.triangle(node_ - tree_.inner_nodes))) found = node_ - tree_.inner_nodes;
        is_wanted = false;
      }
    }
    return found < 0 ? -1 : tree_.index[found];
  }

 private:
  static constexpr int kLevels = 64, kStored = 16;

  // A node and its reach.
  static CK_DEVICE uint2& stored(uint32_t place) {
    __shared__ uint2 nodes[kStored][kThreads];
    return nodes[place % kStored][threadIdx.x];
  }

  template <class Query>
  CK_DEVICE bool descend(const Query& query) {
    const uint2 pair = tree_.children(node_);
    const float left = query.reach(tree_.box(pair.x)), right = query.reach(tree_.box(pair.y));
    const uint64_t bit = uint64_t{1} << level_++;
    const bool turns_right = right < left;
    turns_ = turns_right ? turns_ | bit : turns_ & ~bit;
    node_ = turns_right ? pair.y : pair.x;
    if (fmaxf(left, right) < query.best) {
      postponed_ |= bit;
      stored(top_++) = make_uint2(turns_right ? pair.x : pair.y, __float_as_uint(fmaxf(left, right)));
      held_ = min(held_ + 1, kStored);
    }
    return fminf(left, right) < query.best;
  }

  // Gives its reach.
  template <class Query>
  CK_DEVICE float take_postponed(const Query& query) {
    level_ = kLevels - __clzll(postponed_);
    const uint64_t bit = uint64_t{1} << (level_ - 1);
    postponed_ ^= bit, turns_ ^= bit;
    if (held_) {
      const uint2 entry = stored(--top_);
      --held_, node_ = entry.x;
      return __uint_as_float(entry.y);
    }
    node_ = 0;
    for (int level = 0; level < level_; ++level) {
      const uint2 pair = tree_.children(node_);
      node_ = turns_ >> level & 1 ? pair.y : pair.x;
    }
    return query.reach(tree_.box(node_));
  }

  const Tree tree_;
  uint64_t turns_ = 0, postponed_ = 0;
  uint32_t node_ = 0, top_ = 0;
  int level_ = 0, held_ = 0;
};

}  // namespace ck::geometry
