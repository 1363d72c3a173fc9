// A maximum preflow, by synchronous push-relabel in integers. A step reads only what earlier steps wrote, so the flow
// does not depend on the order of threads.
#include "geometry/fixed_point.cuh"
#include "geometry/worklist.cuh"

namespace ck::geometry {
namespace {

struct alignas(8) Arc {
  int32_t head, reverse;
};

// The source's arcs are full from the start, and the sink's are negative balances.
template <class Amount>
struct Network {
  const int32_t* offsets;
  const Arc* arcs;
  Amount *residual, *balance;
  int32_t* height;  // at most the distance to a negative balance, or `nodes` if none can be reached
  int nodes;
};

// Makes the heights exact, by a breadth-first search against the arcs.
template <class Amount>
struct GlobalRelabel : Network<Amount> {
  static constexpr int kLanes = 8;
  static constexpr bool kCommits = false;
  Amount negligible;

  CK_DEVICE void seed(int node, Queue next) const {
    const bool drains = -this->balance[node] > negligible;
    this->height[node] = drains ? 0 : this->nodes;
    if (drains) next.append(node);
  }

  CK_DEVICE void visit(int node, int lane, Queue next) const {
    const uint32_t unreached = this->nodes, above = this->height[node] + 1, end = this->offsets[node + 1];
    for (uint32_t index = this->offsets[node] + lane; index < end; index += kLanes) {
      const Arc arc = this->arcs[index];
      uint32_t* const height = reinterpret_cast<uint32_t*>(this->height + arc.head);
      if (*height == unreached && this->residual[arc.reverse] > negligible &&
          atomicCAS(height, unreached, above) == unreached)
        next.append(arc.head);
    }
  }
};

template <class Amount>
struct PushRelabel : Network<Amount> {
  static constexpr int kLanes = 1, kArcsAtOnce = 8;
  static constexpr bool kCommits = true;
  // What a step has done to a node, until it is committed.
  Amount* inflow;
  int32_t* raised;
  uint32_t* is_queued;

  CK_DEVICE bool is_active(int node) const {
    return this->balance[node].is_positive() && this->height[node] < this->nodes;
  }

  CK_DEVICE void enqueue(int node, Queue next) const {
    if (atomicCAS(is_queued + node, 0u, 1u) == 0) next.append(node);
  }

  CK_DEVICE void seed(int node, Queue next) const {
    raised[node] = 0;
    if (is_active(node)) next.append(node);
  }

  CK_DEVICE void visit(int node, int, Queue next) const {
    const uint32_t begin = this->offsets[node], end = this->offsets[node + 1];
    if (!is_active(node)) return;
    const int own = this->height[node];
    Amount excess = this->balance[node];
    int lowest = this->nodes - 1;
    for (uint32_t first = begin; first < end && excess.is_positive(); first += kArcsAtOnce) {
      // These loads overlap, which those between the pushes cannot.
      int heights[kArcsAtOnce];
#pragma unroll
      for (int i = 0; i < kArcsAtOnce; ++i) heights[i] = this->height[this->arcs[min(first + i, end - 1)].head];
#pragma unroll
      for (int i = 0; i < kArcsAtOnce; ++i) {
        if (first + i >= end) continue;
        if (heights[i] == own - 1) {
          push(first + i, excess, next);
        } else if (heights[i] == own + 1 || this->residual[first + i].is_positive()) {
          // A neighbor just above may be opening this arc right now, so it counts as open.
          lowest = min(lowest, heights[i]);
        }
      }
    }
    this->balance[node] = excess;
    if (!excess.is_positive()) return;
    raised[node] = lowest + 1;
    enqueue(node, next);
  }

  // Only the higher end of an edge touches its two arcs.
  CK_DEVICE void push(uint32_t index, Amount& excess, Queue next) const {
    const Amount room = this->residual[index], amount = excess > room ? room : excess;
    if (!amount.is_positive()) return;
    const Arc arc = this->arcs[index];
    excess = excess - amount;
    this->residual[index] = room - amount;
    this->residual[arc.reverse] = this->residual[arc.reverse] + amount;
    inflow[arc.head].atomic_add(amount);
    enqueue(arc.head, next);
  }

  CK_DEVICE void commit(int node) const {
    const Amount balance = this->balance[node] + inflow[node];
    this->height[node] = max(this->height[node], raised[node]);
    this->balance[node] = balance, inflow[node] = {}, is_queued[node] = 0;
  }
};

Tensor read_amounts(Call& call, const char* name) {
  const Tensor amounts = read_with_rank(call, name, 2).dtype_is(DType::kInt64).contiguous();
  const int64_t words = amounts.columns();
  return amounts.require(words == 1 || words == 2 || words == 6, "must have 1, 2 or 6 columns");
}

// The arguments that both passes start with.
struct Arguments {
  Network<void> network;
  Worklist worklist;
  int64_t words, length;
  int first, end;

  explicit Arguments(Call& call) {
    const Tensor balance = read_amounts(call, "balance");
    const int nodes = static_cast<int>(balance.rows());
    words = balance.columns();
    network.balance = balance.data, network.nodes = worklist.nodes = nodes;
    network.offsets = read_contiguous(call, "offsets", DType::kInt32, {int64_t{nodes} + 1}).as<int32_t>();
    const Tensor arcs = read_rows(call, "arcs", 2).dtype_is(DType::kInt32).aligned(8);
    network.arcs = arcs.as<Arc>();
    network.residual = read_contiguous(call, "residual", DType::kInt64, {arcs.rows(), words}).data;
    network.height = read_contiguous(call, "height", DType::kInt32, {nodes}).as<int32_t>();
    worklist.queues = read_contiguous(call, "queues", DType::kInt32, {2, nodes}).as<int32_t>();
    worklist.progress = read_contiguous(call, "progress", DType::kInt32, {4}).as<int32_t>();
    length = call.integer("length", 0, nodes);
    first = static_cast<int>(call.integer("first", 0, INT32_MAX - kGridSteps));
    end = static_cast<int>(call.integer("end", first, INT32_MAX - kGridSteps));
  }

  template <class Amount>
  Network<Amount> typed(Amount) const {
    return {
        network.offsets, network.arcs, static_cast<Amount*>(network.residual), static_cast<Amount*>(network.balance),
        network.height,  network.nodes};
  }
};

template <class Pass>
struct Launch {
  const char* name;
  const Arguments& arguments;
  Pass pass;

  Plan plan() const { return name ? Plan{"simt", name} : kAuxiliary; }
  void operator()(Stream stream) const {
    take_steps(Steps<Pass>{pass, arguments.worklist, arguments.first, arguments.end}, arguments.length, stream);
  }
};

void global_relabel(Call& call) {
  const Arguments arguments(call);
  const Word negligible = call.integer("negligible", 0, INT64_MAX);
  dispatch_words(arguments.words, [&](auto zero) {
    using Pass = GlobalRelabel<decltype(zero)>;
    call.run(Launch<Pass>{nullptr, arguments, {arguments.typed(zero), {{negligible}}}});
  });
}

void push_relabel(Call& call) {
  const Arguments arguments(call);
  const int nodes = arguments.network.nodes;
  const Tensor inflow = read_contiguous(call, "inflow", DType::kInt64, {nodes, arguments.words});
  int32_t* const raised = read_contiguous(call, "raised", DType::kInt32, {nodes}).as<int32_t>();
  uint32_t* const is_queued = read_contiguous(call, "is_queued", DType::kInt32, {nodes}).as<uint32_t>();
  dispatch_words(arguments.words, [&](auto zero) {
    using Amount = decltype(zero);
    const PushRelabel<Amount> pass = {arguments.typed(zero), static_cast<Amount*>(inflow.data), raised, is_queued};
    call.run(Launch<PushRelabel<Amount>>{"push_relabel", arguments, pass});
  });
}

struct Capacities {
  void* amounts;
  const float* values;
  Indices rows;
  int unit, infinity;  // exponents
  int64_t row_count, count;
};

template <class Amount>
__global__ void __launch_bounds__(kThreads) add_kernel(const Capacities params) {
  const int64_t item = global_thread();
  if (item >= params.count || !in_range(params.rows[item], params.row_count)) return;
  const uint32_t bits = __float_as_uint(params.values[item]);
  const int biased = bits >> 23 & 0xff;
  const Word significand = (bits & 0x7fffff) | (biased ? 0x800000 : 0);
  const int exponent = biased == 0xff ? params.infinity - 23 : max(biased, 1) - 150;
  const Amount amount = Amount::shifted(significand, exponent - params.unit);
  static_cast<Amount*>(params.amounts)[params.rows[item]].atomic_add(bits >> 31 ? -amount : amount);
}

void add_capacities(Call& call) {
  const Tensor amounts = read_amounts(call, "amounts");
  const Tensor values = read_with_rank(call, "values", 1).dtype_is(DType::kFloat32).contiguous();
  const Indices rows = Indices::of(call.tensor("rows").shape_is({values.numel()}));
  const int unit = static_cast<int>(call.integer("unit", -149, 127));
  const int infinity = static_cast<int>(call.integer("infinity", unit, unit + 64 * amounts.columns() - 2));
  const Capacities params = {amounts.data, values.as<float>(), rows, unit, infinity, amounts.rows(), values.numel()};
  dispatch_words(amounts.columns(),
                 [&](auto zero) { call.run(ForEachItem<Capacities>{nullptr, add_kernel<decltype(zero)>, params}); });
}

const Binding kAdd("add_capacities", add_capacities), kRelabel("global_relabel", global_relabel),
    kPush("push_relabel", push_relabel);

}  // namespace
}  // namespace ck::geometry
