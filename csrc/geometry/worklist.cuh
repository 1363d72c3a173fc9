// Runs a graph algorithm in synchronous steps, each of which visits the nodes that the one before has queued.
//
// A `Pass` has:
//   seed(node, next)         what step 0 does for every node
//   visit(node, lane, next)  what later steps do, with `kLanes` threads for a node
//   commit(node)             if `kCommits`: what is done for the queued nodes once all visits of a step are over
#pragma once

#include <algorithm>

#include "geometry/items.cuh"

namespace ck::geometry {

struct Queue {
  int32_t *nodes, *length;

  CK_DEVICE void append(int node) const { nodes[atomicAdd(length, 1)] = node; }
};

struct Worklist {
  int32_t* queues;    // two, used in turn
  int32_t* progress;  // the lengths of three queues (read, written, cleared), then the steps that had work
  int nodes;

  CK_DEVICE Queue queue(int step) const { return {queues + int64_t{nodes} * (step % 2), progress + step % 3}; }
  CK_DEVICE int length(int step) const { return step ? *queue(step).length : nodes; }
};

// A step with few nodes costs less than a launch, so one block takes many such steps in a row.
constexpr int kLoneThreads = 512, kMostLoneItems = 2 * kLoneThreads;
// Otherwise the host looks at the length this often. The grid is for a queue that grows meanwhile.
constexpr int kGridSteps = 16, kGrowth = 8, kMostBlocks = 2048;

template <class Pass>
struct Steps {
  Pass pass;
  Worklist worklist;
  int first, end;

  CK_DEVICE void visit(int step, int64_t thread, int threads) const {
    const int length = worklist.length(step);
    const Queue next = worklist.queue(step + 1);
    if (thread == 0) {
      *worklist.queue(step + 2).length = 0;
      if (length) worklist.progress[3] = step + 1;
    }
    if (step == 0) {
      for (int64_t node = thread; node < length; node += threads) pass.seed(static_cast<int>(node), next);
      return;
    }
    const int32_t* const nodes = worklist.queue(step).nodes;
    for (int64_t item = thread; item < int64_t{length} * Pass::kLanes; item += threads)
      pass.visit(nodes[item / Pass::kLanes], static_cast<int>(item % Pass::kLanes), next);
  }

  CK_DEVICE void commit(int step, int64_t thread, int threads) const {
    const Queue next = worklist.queue(step + 1);
    for (int64_t item = thread, length = *next.length; item < length; item += threads) pass.commit(next.nodes[item]);
  }
};

template <class Pass>
__global__ void __launch_bounds__(kThreads, 1) visit_kernel(const Steps<Pass> steps) {
  steps.visit(steps.first, global_thread(), gridDim.x * kThreads);
}

template <class Pass>
__global__ void __launch_bounds__(kThreads) commit_kernel(const Steps<Pass> steps) {
  steps.commit(steps.first, global_thread(), gridDim.x * kThreads);
}

template <class Pass>
__global__ void __launch_bounds__(kLoneThreads, 1) lone_block_kernel(const Steps<Pass> steps) {
  for (int step = steps.first; step < steps.end; ++step) {
    const int length = steps.worklist.length(step);
    if (length == 0 || length > kMostLoneItems / Pass::kLanes) return;
    steps.visit(step, threadIdx.x, kLoneThreads);
    __syncthreads();
    if constexpr (Pass::kCommits) {
      steps.commit(step, threadIdx.x, kLoneThreads);
      __syncthreads();
    }
  }
}

// Takes at least one of the steps. `length` is that of the first one's queue.
template <class Pass>
void take_steps(Steps<Pass> steps, int64_t length, Stream stream) {
  if (length <= kMostLoneItems / Pass::kLanes) return launch(lone_block_kernel<Pass>, 1, kLoneThreads, stream, steps);
  const int64_t items = std::min<int64_t>(length * kGrowth, steps.worklist.nodes) * Pass::kLanes;
  const int64_t blocks = std::min<int64_t>(ceil_div(items, kThreads), kMostBlocks);
  for (const int end = std::min(steps.end, steps.first + kGridSteps); steps.first < end; ++steps.first) {
    launch(visit_kernel<Pass>, blocks, kThreads, stream, steps);
    if constexpr (Pass::kCommits) launch(commit_kernel<Pass>, blocks, kThreads, stream, steps);
  }
}

}  // namespace ck::geometry
