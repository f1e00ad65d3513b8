// The kernels of dispatch, for each wire format, without and with products.

#include "dispatch.h"

namespace moeway::dispatch {

MOEWAY_KERNEL(moeway_dispatch, RowsArgs) { run_tiles<Dispatch<Unchanged, void, false>>(args); }
MOEWAY_KERNEL(moeway_dispatch_numbers, RowsArgs) { run_tiles<Dispatch<Unchanged, void>>(args); }
MOEWAY_KERNEL(moeway_dispatch_fp8, RowsArgs) { run_tiles<Dispatch<Quantised, E4M3>>(args); }
MOEWAY_KERNEL(moeway_dispatch_fp4, RowsArgs) { run_tiles<Dispatch<Quantised, E2M1>>(args); }
MOEWAY_KERNEL(moeway_dispatch_mxfp8, RowsArgs) { run_tiles<Dispatch<Quantised, MxE4M3>>(args); }
MOEWAY_KERNEL(moeway_dispatch_mxfp4, RowsArgs) { run_tiles<Dispatch<Quantised, MxE2M1>>(args); }
MOEWAY_KERNEL(moeway_dispatch_products, RowsArgs) {
  run_tiles<WithProducts<Unchanged, void>>(args);
}
MOEWAY_KERNEL(moeway_products_fp8, RowsArgs) { run_tiles<WithProducts<Quantised, E4M3>>(args); }
MOEWAY_KERNEL(moeway_products_fp4, RowsArgs) { run_tiles<WithProducts<Quantised, E2M1>>(args); }
MOEWAY_KERNEL(moeway_products_mxfp8, RowsArgs) { run_tiles<WithProducts<Quantised, MxE4M3>>(args); }
MOEWAY_KERNEL(moeway_products_mxfp4, RowsArgs) { run_tiles<WithProducts<Quantised, MxE2M1>>(args); }

}  // namespace moeway::dispatch
