#pragma once

#include <new>

namespace uroce {

// Moving messages allocates nothing, but explanations, events, captures and fault rules do. On the
// data path each goes through here, so that a lack of memory costs that one thing and not the
// daemon. Returns whether `action` finished.
template <class Action>
bool best_effort(const Action& action) {
    try {
        action();
        return true;
    } catch (const std::bad_alloc&) {
        return false;
    }
}

}  // namespace uroce
