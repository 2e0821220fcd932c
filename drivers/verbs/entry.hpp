// The C boundary: no exception crosses it, and each failure takes the form that its verb has.
#pragma once

#include <cstddef>
#include <type_traits>

#include "base/error.hpp"
#include "shim/uncancellable.hpp"

#define UROCE_VERB extern "C" [[gnu::visibility("default")]]

namespace uroce::verbs {

// Returns 0 or the error, which is also left in errno. As on Linux, such a verb is no cancellation
// point.
template <class Body>
int status_of(Body body) {
    const shim::Uncancellable uncancellable;
    try {
        body();
        return 0;
    } catch (const Error& error) {
        return errno = error.code();
    } catch (const std::exception&) {
        return errno = ENOMEM;
    }
}

template <class Body>
auto pointer_from(Body body) {
    decltype(body()) result = nullptr;
    status_of([&] { result = body(); });
    return result;
}

// Our object, from the verbs structure that is its base.
template <class Ours, class Verbs>
Ours& ours(Verbs* object) {
    return *static_cast<Ours*>(reinterpret_cast<typename Ours::Base*>(object));
}

}  // namespace uroce::verbs
