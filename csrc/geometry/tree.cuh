// A binary tree of boxes over triangles, and the search of it. Node 0 is the root, and the leaves come last.
#pragma once

#include "geometry/items.cuh"
#include "geometry/vector.cuh"

namespace ck::geometry {

constexpr int64_t kMaxLeaves = int64_t{1} << 30;

struct Tree {
  const float* triangles;
  const int32_t* index;
  const uint2* child;
  const float* boxes;
  uint32_t inner_nodes;

  static Tree read(Call& call) {
    const Tensor triangles = call.tensor("triangles").dtype_is(DType::kFloat32);
    const int64_t count = triangles.extent(2);
    triangles.shape_is({count, 3, 3}).require(count >= 1 && count <= kMaxLeaves, "must hold from 1 to 2^30").packed();
    return {triangles.as<float>(), read_packed(call, "index", DType::kInt32, {count}).as<int32_t>(),
            read_packed(call, "child", DType::kInt32, {count - 1, 2}).aligned(8).as<uint2>(),
            read_packed(call, "box", DType::kFloat32, {2 * count - 1, 6}).aligned(kVectorBytes).as<float>(),
            static_cast<uint32_t>(count - 1)};
  }

  CK_DEVICE uint2 children(uint32_t node) const {
    const uint2 pair = child[node];
    return make_uint2(min(pair.x, 2 * inner_nodes), min(pair.y, 2 * inner_nodes));
  }

  // In two loads. The longer must be aligned, and so takes the last four numbers of an odd node.
  CK_DEVICE Box box(uint32_t node) const {
    const float* const first = boxes + 6 * uint64_t{node};
    const bool is_odd = node & 1;
    const Floats<4> four = load_floats<4>(first + (is_odd ? 2 : 0));
    const Floats<2> two = load_floats<2>(first + (is_odd ? 0 : 4));
    return {choose(is_odd, {two[0], two[1], four[0]}, {four[0], four[1], four[2]}),
            choose(is_odd, {four[1], four[2], four[3]}, {four[3], two[0], two[1]})};
  }

  CK_DEVICE Triangle triangle(int64_t leaf) const {
    return {Vector::load(triangles, 3 * leaf), Vector::load(triangles, 3 * leaf + 1),
            Vector::load(triangles, 3 * leaf + 2)};
  }
};

// Depth first, the nearer child before the other. A `Query` has its `best` cost so far, and says by `reach(box)` what
// anything in a box costs at least.
//
// Only the last few postponed nodes are stored, which keeps the stack in shared memory at full occupancy. An older one
// is found again from the root, by a bit for each level.
class Search {
 public:
  static constexpr int kNoLeaf = -1;

  CK_DEVICE explicit Search(const Tree& tree) : tree_(tree), visits_left_(2 * tree.inner_nodes + 1) {}

  // The lanes of a warp meet again after this, and so test their triangles together.
  template <class Query>
  CK_DEVICE int next_leaf(const Query& query) {
    while (visits_left_ && (postponed_ || !is_started_)) {
      bool is_wanted = take_postponed(query) < query.best;
      // The limits only ever stop a tree that mesh_bvh did not make.
      while (is_wanted && visits_left_ && level_ < kLevels) {
        --visits_left_;
        if (node_ >= tree_.inner_nodes) return node_ - tree_.inner_nodes;
        is_wanted = descend(query);
      }
    }
    return kNoLeaf;
  }

 private:
  static constexpr int kLevels = 64, kStored = 8;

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

  // Gives its reach. The first time, that is the root.
  template <class Query>
  CK_DEVICE float take_postponed(const Query& query) {
    if (is_started_) {
      level_ = kLevels - __clzll(postponed_);
      const uint64_t bit = uint64_t{1} << (level_ - 1);
      postponed_ ^= bit, turns_ ^= bit;
    }
    is_started_ = true;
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
  uint32_t visits_left_, node_ = 0, top_ = 0;
  int level_ = 0, held_ = 0;
  bool is_started_ = false;
};

// The original index of the triangle that last made `query.improve` true, or -1.
template <class Query>
CK_DEVICE int64_t find_best(const Tree& tree, Query& query) {
  Search search(tree);
  int found = Search::kNoLeaf;
  for (int leaf; (leaf = search.next_leaf(query)) != Search::kNoLeaf;) {
    if (query.improve(tree.triangle(leaf))) found = leaf;
  }
  return found == Search::kNoLeaf ? -1 : tree.index[found];
}

// Neighbouring threads can be given neighbouring queries, whose searches read the same nodes.
struct QueryOrder {
  const int64_t* order;

  static QueryOrder read(Call& call, int64_t count) {
    return {call.skip_none() ? nullptr : read_packed(call, "order", DType::kInt64, {count}).as<int64_t>()};
  }

  // Out of range for a thread that has none.
  CK_DEVICE int64_t own_query(int64_t count) const {
    const int64_t item = own_item();
    return order && item < count ? order[item] : item;
  }
};

}  // namespace ck::geometry
