// roll call: a round that moves no rows. It leaves every member with the fault that any of them
// holds, so that their hosts raise it together. It takes one block.

#include "../common/team.h"

namespace moeway::roll_call {

MOEWAY_KERNEL(moeway_roll_call, Call) {
  const Team team(copy_to_shared(args));
  team.post(kFirst, {});
  team.await(kFirst);
  team.conclude({}, /*replaces=*/true);
}

}  // namespace moeway::roll_call
