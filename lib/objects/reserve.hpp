// Memory that is set aside, for when an allocation fails. That one then succeeds, so running
// traffic goes on, and only new objects fail.
#pragma once

namespace uroce::objects {

// Throws ENOMEM if an allocation has used the reserve up, and it cannot be had again.
void require_spare_memory();

}  // namespace uroce::objects
