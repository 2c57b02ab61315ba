#include "common/offsets.h"

#include "loops/tiles.h"

namespace nerv {
namespace {

struct AllZero {
  ItemGrid<1, 1> grid;
  View<const int64_t> offsets;
  Fault fault{"offset"};

  NERV_HD void operator()(int64_t tile, void*) const {
    block_for(grid.items(tile), [&](int item) { fault.within(offsets(0, grid.item(tile, item).row), 1); });
  }
};

}  // namespace

void Offsets::check_all_zero(const Tensor& offsets) {
  const AllZero op{{offsets.numel(), 1}, offsets.view<const int64_t>()};
  for_tiles(op, op.grid.tiles());
}

}  // namespace nerv
