// Memory that is set aside, so that running out refuses new objects and stops nothing that runs.
#pragma once

namespace uroce::objects {

// Throws ENOMEM if an allocation has used the reserve up, and it cannot be had again.
void require_spare_memory();

}  // namespace uroce::objects
