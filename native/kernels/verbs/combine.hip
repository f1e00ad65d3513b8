// The kernels of combine, for each wire format and each way to round.

#include "combine.h"

namespace moeway::combine {

MOEWAY_KERNEL(moeway_combine, RowsArgs) { run_tiles<Combine<Unchanged, void, false>>(args); }
MOEWAY_KERNEL(moeway_combine_fp8, RowsArgs) { run_tiles<Combine<Quantised, E4M3, false>>(args); }
MOEWAY_KERNEL(moeway_combine_fp4, RowsArgs) { run_tiles<Combine<Quantised, E2M1, false>>(args); }
MOEWAY_KERNEL(moeway_combine_mxfp8, RowsArgs) {
  run_tiles<Combine<Quantised, MxE4M3, false>>(args);
}
MOEWAY_KERNEL(moeway_combine_mxfp4, RowsArgs) {
  run_tiles<Combine<Quantised, MxE2M1, false>>(args);
}
MOEWAY_KERNEL(moeway_twice, RowsArgs) { run_tiles<Combine<Unchanged, void, true>>(args); }
MOEWAY_KERNEL(moeway_twice_fp8, RowsArgs) { run_tiles<Combine<Quantised, E4M3, true>>(args); }
MOEWAY_KERNEL(moeway_twice_fp4, RowsArgs) { run_tiles<Combine<Quantised, E2M1, true>>(args); }
MOEWAY_KERNEL(moeway_twice_mxfp8, RowsArgs) { run_tiles<Combine<Quantised, MxE4M3, true>>(args); }
MOEWAY_KERNEL(moeway_twice_mxfp4, RowsArgs) { run_tiles<Combine<Quantised, MxE2M1, true>>(args); }

}  // namespace moeway::combine
