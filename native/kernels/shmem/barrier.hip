// barrier: ends once every PE's stream has reached it. It takes one block.

#include <moeway/shmem.h>

namespace moeway::barrier {

MOEWAY_KERNEL(moeway_barrier, shmem::World) { args.barrier_all<shmem::Block>(); }

}  // namespace moeway::barrier
