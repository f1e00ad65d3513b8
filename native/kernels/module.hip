// Every kernel, as one module. It is compiled for each GPU architecture and for the emulator.

// They take the world of the device library as an argument, so the module holds none.
#define MOEWAY_OWN_KERNELS

#include "mori/mori.hip"
#include "shmem/barrier.hip"
#include "shmem/requests.hip"
#include "verbs/combine.hip"
#include "verbs/dispatch.hip"
#include "verbs/dot.hip"
#include "verbs/roll_call.hip"
#include "verbs/route/route.hip"
