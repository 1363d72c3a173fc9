#include "binding/call.h"
#include "rowwise/rope.cuh"

namespace ck::rowwise {
namespace {

struct Names {
  const char *x, *table, *weight, *out;
};

RopeOperands read_operands(Call& call, const Names& names) {
  const Tensor x = call.tensor(names.x).floats().has_rows();
  const Tensor table = call.tensor(names.table).floats();
  table.require(table.rank >= 3 && table.extent(0) == 2 && table.extent(1) == 2, "must be shaped (..., pairs, 2, 2)");
  table.require(2 * table.extent(2) <= x.columns(), "has more pairs than the tensor it rotates");
  table.without_last(3).broadcasts_to(x.without_last(1));
  std::optional<View> weight;
  if (!call.skip_none()) weight = call.tensor(names.weight).floats().shape_is({x.columns()});
  const Tensor out = call.tensor(names.out).dtype_is(x.dtype).shaped_like(x).not_expanded();
  return {x, table, weight, out};
}

// The four arguments for k are left out to rotate one tensor. An output may be its input.
void rope(Call& call) {
  const bool split_half = call.flag("split_half");
  const float eps = call.non_negative("epsilon");
  const RopeOperands q = read_operands(call, {"q", "q_table", "q_scale", "q_out"});
  std::optional<RopeOperands> k;
  if (call.has_more()) k = read_operands(call, {"k", "k_table", "k_scale", "k_out"});
  call.run(RopeLaunch(q, k, split_half, eps));
}

const Binding kBinding("rope", rope);

}  // namespace
}  // namespace ck::rowwise
